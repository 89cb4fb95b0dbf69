"""The records that a classifier got most wrong."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from flowlayers.report.confusion import review_of
from flowlayers.report.markup import Content, Markup, Omitted, note, png, tag
from flowlayers.report.run import Run

_LONGEST_RECORD = 21


def mistakes(run: Run) -> Content:
    review = review_of(run)
    if not review["mistakes"]:
        raise Omitted(f"The net made no mistake in the {review['phase']} phase at step {review['step']:,}.")
    text = f"The {review['phase']} records whose true class got the least probability, the worst first."
    return note(text), tag("div", (_card(each, review["classes"]) for each in review["mistakes"]), class_="cards")


def _card(mistake: Mapping[str, Any], names: Sequence[str]) -> Markup:
    label, guess, record = names[mistake["label"]], names[mistake["guess"]], mistake["record"]
    end = record if len(record) <= _LONGEST_RECORD else f"…{record[1 - _LONGEST_RECORD :]}"
    caption = (
        tag("b", label),
        tag("span", f"taken for {guess}, {mistake['probability']:.0%}", class_="wrong"),
        tag("small", end.rpartition(", ")[2]),
    )
    picture = png(mistake["picture"], label) if mistake["picture"] else ""
    return tag("figure", picture, tag("figcaption", caption), title=record)
