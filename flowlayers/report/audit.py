"""The sections on a fine-tuning's data: the labels that may be wrong, and the held-out images that were trained on."""

from __future__ import annotations

from typing import Any

from flowlayers.report.cards import card, guess_card, mask_cards
from flowlayers.report.markup import Content, NothingToShow, note, table, tag
from flowlayers.report.run import Run


def wrong_labels(run: Run) -> Content:
    audit = run.audit
    if not (entries := audit["wrong_labels"]):
        raise NothingToShow(f"No label stands out against the others. {_coverage(audit)}")
    if audit["task"] == "segmentation":
        text = "The masks, from all parts of the data, that the trained net contradicts most. "
        return note(text, _coverage(audit)), mask_cards(entries)
    text = (
        "Each record was guessed from the features and labels of all the others. These guesses contradict their labels "
        "most, so the label is wrong or the image is a hard one. "
    )
    cards = (
        guess_card(each, each["label"], f"looks like {each['guess']}", tag("small", each["phase"])) for each in entries
    )
    return note(text, _coverage(audit)), tag("div", cards, class_="cards")


def duplicates(run: Run) -> Content:
    audit = run.audit
    held_out = sum(seen for phase, (seen, _) in audit["records"].items() if phase != "train")
    if not held_out:
        raise NothingToShow("The run held out no records.")
    if not (pairs := audit["duplicates"]):
        raise NothingToShow(f"None of the {held_out:,} held-out images nearly repeats a training image.")
    text = (
        f"{audit['leaks']:,} of the {held_out:,} held-out images nearly repeat a training image, so the metrics are "
        "better than those on new images would be. The likeness is the correlation of the two images' detail. "
    )
    shown = (
        tag("div", (card(each, tag("b", each["phase"])) for each in pair["records"]))
        for pair in pairs
        if pair["records"][0]["picture"]
    )
    rows = ((*(each["record"] for each in pair["records"]), f"{pair['likeness']:.3f}") for pair in pairs)
    return (
        note(text, _coverage(audit)),
        tag("div", shown, class_="cards twins"),
        table(("held out", "trained on", "likeness"), "<<>", rows),
    )


def _coverage(audit: dict[str, Any]) -> str:
    seen, total = map(sum, zip(*audit["records"].values(), strict=True))
    return (
        f"All {total:,} records were looked at." if seen == total else f"{seen:,} of {total:,} records were looked at."
    )
