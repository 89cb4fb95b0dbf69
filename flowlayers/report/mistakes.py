"""The records that a classifier got most wrong."""

from __future__ import annotations

from flowlayers.report.confusion import review_of
from flowlayers.report.markup import Content, Markup, Omitted, note, png, table, tag
from flowlayers.report.run import Run

_LONGEST_RECORD = 19


def mistakes(run: Run) -> Content:
    review = review_of(run)
    if not (worst := review["mistakes"]):
        raise Omitted(f"The net made no mistake in the {review['phase']} phase at step {review['step']:,}.")
    text = f"The {review['phase']} records whose true class got the least probability, the worst first."
    names = review["classes"]
    rows = [(m["record"], names[m["label"]], names[m["guess"]], f"{m['probability']:.1%}") for m in worst]
    if worst[0]["picture"] is None:
        return note(text), table(("record", "class", "taken for", "with probability"), "<<<>", rows)
    cards = (_card(mistake["picture"], *row) for mistake, row in zip(worst, rows, strict=True))
    return note(text), tag("div", cards, class_="cards")


def _card(picture: str, record: str, label: str, guess: str, probability: str) -> Markup:
    """It shows the end of the record's description, where the key or the file's name is, and the whole on hovering."""
    end = record if len(record) <= _LONGEST_RECORD else f"…{record[1 - _LONGEST_RECORD :]}"
    caption = (
        tag("b", label),
        tag("span", f"taken for {guess}", class_="wrong"),
        tag("small", f"{probability} sure"),
        tag("small", end.rpartition(", ")[2]),
    )
    return tag("figure", png(picture, label), tag("figcaption", caption), title=record)
