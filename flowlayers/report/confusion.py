"""Draws a classifier's confusion matrix, beside the metrics of each class."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from flowlayers.model.reviews.classification import table_of
from flowlayers.report.markup import Content, Markup, drawing, ellipsize, note, png, table, tag
from flowlayers.report.metric_table import tabulated, weakest
from flowlayers.report.style import RIGHT, WRONG

MOST_NAMED, _MOST_CELLS, _MOST_ROWS = 24, 250, 50
_LONGEST_NAME, _LETTER = 18, 7
_KIND = "classification"


def confusion_matrix(review: Mapping[str, Any]) -> Content:
    names, pairs = review["classes"], review["confusion"]
    classes = table_of(names, pairs)
    right, records = (sum(each[key] for each in classes) for key in ("correct", "records"))
    text = (
        f"{right:,} of {records:,} {review['phase']} records were right at step {review['step']:,}, by the layer "
        f"“{review['scores']}”. A row is a true class, and a column a guess. "
    )
    if len(classes) <= MOST_NAMED:
        listed = table(*tabulated(_KIND, classes))
        sides = tag("div", _named(names, pairs), class_="wide"), tag("div", listed)
        return note(text, "Shades are shares of a row."), tag("div", sides, class_="pair")
    span = math.ceil(len(classes) / _MOST_CELLS)
    text += f"The {len(classes):,} classes run in the order of their labels"
    text += f", {span} to a cell." if span > 1 else "."
    wrong = sorted((pair for pair in pairs if pair[0] != pair[1]), key=lambda pair: -pair[2])
    commonest = ((names[label], names[guess], f"{count:,}") for label, guess, count in wrong[:_MOST_ROWS])
    parts = (
        ("All classes", _overview(len(classes), span, pairs)),
        ("The weakest classes", table(*tabulated(_KIND, weakest(_KIND, classes)[:_MOST_ROWS]))),
        ("The commonest confusions", table(("class", "taken for", "records"), "<<>", commonest)),
    )
    return note(text), tag("div", (tag("div", tag("h3", title), part) for title, part in parts), class_="charts")


def _shades(shares: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Returns RGB colours that start from white at a share of 0. The square root keeps rare confusions visible."""
    return np.rint(255 + (np.where(right[..., None], RIGHT, WRONG) - 255) * np.sqrt(shares)[..., None]).astype(np.uint8)


def _counts(size: int, span: int, pairs: Sequence[Sequence[int]]) -> tuple[np.ndarray, np.ndarray]:
    """Returns the confusion matrix with `span` classes to a cell, for all records and for the correct ones."""
    labels, guesses, counts = np.array(pairs).T
    cells = np.zeros((2, *(math.ceil(size / span),) * 2), np.int64)
    for plane, chosen in zip(cells, (counts, counts * (labels == guesses)), strict=True):
        np.add.at(plane, (labels // span, guesses // span), chosen)
    return cells[0], cells[1]


def _overview(size: int, span: int, pairs: Sequence[Sequence[int]]) -> Content:
    counts, right = _counts(size, span, pairs)
    is_right = 2 * right > counts
    fullest = np.where(is_right, counts.max(), counts[~is_right].max(initial=1))
    image = png(_shades(counts / fullest, is_right), "the confusion matrix", class_="matrix")
    return image, note("Blue cells are mostly right, and red ones wrong. Each colour is deepest in its fullest cell.")


def _named(names: Sequence[str], pairs: Sequence[Sequence[int]]) -> Markup:
    """Draws the confusion matrix with class names and counts, for a small number of classes."""
    counts, _ = _counts(len(names), 1, pairs)
    shares = counts / np.maximum(counts.sum(1, keepdims=True), 1)
    shades = _shades(shares, np.eye(len(names), dtype=bool))
    width = max(min(520 // len(names), 64), _LETTER * len(str(counts.max())) + 8, 26)
    height, reach = max(min(320 // len(names), 48), 24), _LETTER * min(max(map(len, names)), _LONGEST_NAME)
    left, top = reach + 16, round(0.72 * reach) + 20

    def parts() -> Iterator[Markup]:
        for k, name in enumerate(names):
            label = ellipsize(name, _LONGEST_NAME), tag("title", name)
            yield tag("text", label, x=left - 8, y=top + (k + 0.5) * height + 4, text_anchor="end")
            yield tag("text", label, transform=f"translate({left + (k + 0.5) * width},{top - 8}) rotate(-45)")
        for (row, column), count in np.ndenumerate(counts):
            x, y, fill = left + column * width, top + row * height, f"#{shades[row, column].tobytes().hex()}"
            cell = [tag("rect", x=x, y=y, width=width, height=height, fill=fill)]
            if count:
                ink = "light" if shares[row, column] > 0.55 else "dark"
                cell.append(tag("title", f"{names[row]} taken for {names[column]}: {count:,}"))
                cell.append(tag("text", str(count), x=x + width / 2, y=y + height / 2 + 4, class_=ink))
            yield tag("g", cell, class_="cell")

    across = left + width * len(names) + max(0.72 * reach - width / 2, 0) + 8
    return drawing("the confusion matrix", across, top + height * len(names) + 1, parts())
