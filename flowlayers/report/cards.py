"""Records as small pictures with captions."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from flowlayers.model.previews import label_colors
from flowlayers.report.markup import Content, Markup, png, tag

_LONGEST_RECORD, _MOST_KEYS = 19, 40


def card(entry: Mapping[str, Any], *caption: Content) -> Markup:
    """Shows the entry's `picture`. The caption ends with the end of its `record`, which has its key or file name."""
    record = entry["record"]
    return tag("figure", png(entry["picture"], record), tag("figcaption", caption, _name(record)), title=record)


def guess_card(entry: Mapping[str, Any], label: str, guess: str, *more: Content) -> Markup:
    return card(entry, tag("b", label), tag("span", guess, class_="wrong"), *more)


def mask_cards(entries: Sequence[Mapping[str, Any]]) -> Markup:
    """Shows each entry's `pictures` side by side: the image, the true mask over it, and the guess over it."""

    def one(entry: Mapping[str, Any]) -> Markup:
        names = ("the image", "its mask", "the guess")
        pictures = (png(picture, name, title=name) for picture, name in zip(entry["pictures"], names, strict=True))
        share = f"{entry['loss']:.1%} of the pixels differ" + (f", in {entry['phase']}" if "phase" in entry else "")
        caption = tag("span", share), _name(entry["record"].partition(" with ")[0], 2 * _LONGEST_RECORD)
        return tag("figure", tag("div", pictures), tag("figcaption", caption), title=entry["record"])

    return tag("div", map(one, entries), class_="cards masks")


def mask_legend(classes: Sequence[str]) -> Markup:
    colors = (f"--color:#{color.tobytes().hex()}" for color in label_colors(len(classes)))
    keys = [*zip(classes[:_MOST_KEYS], colors, strict=False), ("ignored", "--color:white;--edge:#aab2be")]
    return tag("p", (tag("span", tag("i", style=style), name, class_="key") for name, style in keys))


def _name(record: str, most: int = _LONGEST_RECORD) -> Markup:
    record = (
        record.rpartition(" (")[0] if record.endswith(")") and " (" in record else record
    )  # A table's line follows.
    return tag("small", (record if len(record) <= most else f"…{record[1 - most :]}").rpartition(", ")[2])
