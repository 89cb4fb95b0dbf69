"""HTML and SVG, built so that every plain string is escaped."""

from __future__ import annotations

import base64
import html
from collections.abc import Iterable, Sequence

import numpy as np

from flowlayers.model.previews import as_png

_VOID = ("img", "meta")
_MOST_UNSCROLLED = 24


class Markup(str):
    """Text that is already HTML, and is not escaped again. String operations on it give a plain `str`."""


Content = str | Iterable["Content"]


class NothingToShow(Exception):
    """A section has nothing to show. The message is a sentence that says why."""


def tag(name: str, /, *children: Content, **attributes: object) -> Markup:
    """Returns an element. In attribute names `_` becomes `-`, and a trailing one is dropped, as in `class_`."""
    values = {key: f"{value:.1f}" if isinstance(value, float) else str(value) for key, value in attributes.items()}
    listed = "".join(f' {key.rstrip("_").replace("_", "-")}="{html.escape(value)}"' for key, value in values.items())
    return Markup(f"<{name}{listed}>" + ("" if name in _VOID else f"{_joined(children)}</{name}>"))


def _joined(content: Content) -> str:
    if isinstance(content, str):
        return content if isinstance(content, Markup) else html.escape(content)
    return "".join(map(_joined, content))


def drawing(label: str, width: float, height: float, *children: Content) -> Markup:
    """An SVG at its own size, which the style may scale."""
    box = f"0 0 {width:.1f} {height:.1f}"
    return tag("svg", children, viewBox=box, width=width, height=height, role="img", aria_label=label)


def png(image: np.ndarray | str, label: str, **attributes: object) -> Markup:
    """An image from (H, W, 3) pixels, or from a file in base64."""
    encoded = image if isinstance(image, str) else base64.b64encode(as_png(image)).decode()
    return tag("img", src=f"data:image/png;base64,{encoded}", alt=label, **attributes)


def note(*text: Content) -> Markup:
    return tag("p", text, class_="note")


def table(head: Sequence[str], sides: str, rows: Iterable[Sequence[Content]]) -> Markup:
    """A table that scrolls when it is long. `sides` has "<" for a column of text, ">" for numbers, "=" for bars."""
    kinds = [{"<": "text", ">": "number", "=": "bars"}[side] for side in sides]

    def row(cell: str, cells: Sequence[Content]) -> Markup:
        return tag("tr", (tag(cell, each, class_=kind) for each, kind in zip(cells, kinds, strict=True)))

    body = [row("td", cells) for cells in rows]
    whole = tag("table", tag("thead", row("th", head)), tag("tbody", body))
    if len(body) <= _MOST_UNSCROLLED:
        return tag("div", whole, class_="scroll")
    return tag(
        "div", tag("div", whole, class_="scroll long", tabindex=0), tag("small", f"Scroll for all {len(body):,} rows.")
    )


def bar(shares: dict[str, float]) -> Markup:
    """Returns a stacked bar. `shares` maps CSS classes to fractions of the full width."""
    return tag(
        "div", (tag("i", class_=kind, style=f"width:{share:.2%}") for kind, share in shares.items()), class_="bar"
    )


def legend_entry(kind: str, *text: Content) -> Markup:
    """An entry of a legend."""
    return tag("span", tag("i", class_=kind), text, class_="key")


def legend(meanings: dict[str, str]) -> Markup:
    return tag("p", (legend_entry(kind, text) for kind, text in meanings.items()))


def ellipsize(text: str, most: int) -> str:
    """Cuts the middle out of a text longer than `most`, since names tend to differ at their ends."""
    return text if len(text) <= most else f"{text[: most // 2]}…{text[len(text) - (most - 1) // 2 :]}"


def format_shape(shape: Sequence[int]) -> str:
    return "\N{MULTIPLICATION SIGN}".join(map(str, shape))
