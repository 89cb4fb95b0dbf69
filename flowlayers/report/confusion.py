"""Which classes were taken for which."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from flowlayers.model.review import Review
from flowlayers.report.classes import COLUMNS, ClassFigures, class_figures, weakest
from flowlayers.report.markup import Content, Markup, Omitted, drawing, note, png, shortened, table, tag
from flowlayers.report.run import Run
from flowlayers.report.style import RIGHT, WRONG

MOST_NAMED, _MOST_CELLS, _MOST_ROWS = 24, 250, 50
_LONGEST_NAME, _LETTER = 18, 7


def review_of(run: Run) -> dict[str, Any]:
    if not isinstance(run.opened, str) and Review.of(run.model, "test") is None and not run.facts.get("review"):
        raise Omitted("The net does not give each record one class.")
    if not (review := run.fact("review")) or not review["confusion"]:
        raise Omitted(
            "The run has evaluated no classifier on a test or validation stream" + ("." if run.finished else " yet.")
        )
    return dict(review)


def confusion(run: Run) -> Content:
    review = review_of(run)
    figures, pairs = class_figures(review), review["confusion"]
    right, records = sum(each.correct for each in figures), sum(each.records for each in figures)
    text = (
        f"{right:,} of {records:,} {review['phase']} records were right at step {review['step']:,}, by the layer "
        f"“{review['scores']}”. A row is a true class, and a column a guess. "
    )
    if len(figures) <= MOST_NAMED:
        listed = table(COLUMNS, "<>>>", (each.cells() for each in figures))
        sides = tag("div", _named(figures, pairs), class_="wide"), tag("div", listed)
        return note(text, "Shades are shares of a row."), tag("div", sides, class_="pair")
    span = math.ceil(len(figures) / _MOST_CELLS)
    text += f"The {len(figures):,} classes run in the order of their labels" + f", {span} to a cell" * (span > 1) + "."
    names, wrong = review["classes"], sorted((pair for pair in pairs if pair[0] != pair[1]), key=lambda pair: -pair[2])
    commonest = ((names[label], names[guess], f"{count:,}") for label, guess, count in wrong[:_MOST_ROWS])
    parts = (
        ("All classes", _overview(len(figures), span, pairs)),
        ("The weakest classes", table(COLUMNS, "<>>>", (each.cells() for each in weakest(figures)[:_MOST_ROWS]))),
        ("The commonest confusions", table(("class", "taken for", "records"), "<<>", commonest)),
    )
    return note(text), tag("div", (tag("div", tag("h3", title), part) for title, part in parts), class_="charts")


def _shades(shares: np.ndarray, right: np.ndarray) -> np.ndarray:
    """RGB from white at a share of 0. The root keeps rare confusions visible."""
    return np.rint(255 + (np.where(right[..., None], RIGHT, WRONG) - 255) * np.sqrt(shares)[..., None]).astype(np.uint8)


def _counts(size: int, span: int, pairs: Sequence[Sequence[int]]) -> tuple[np.ndarray, np.ndarray]:
    """The matrix with `span` classes to a cell: all records, and those that were right."""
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


def _named(figures: Sequence[ClassFigures], pairs: Sequence[Sequence[int]]) -> Markup:
    counts, _ = _counts(len(figures), 1, pairs)
    shares = counts / np.maximum(counts.sum(1, keepdims=True), 1)
    shades, names = _shades(shares, np.eye(len(figures), dtype=bool)), [each.name for each in figures]
    width = max(min(520 // len(names), 64), _LETTER * len(str(counts.max())) + 8, 26)
    height, reach = max(min(320 // len(names), 48), 24), _LETTER * min(max(map(len, names)), _LONGEST_NAME)
    left, top = reach + 16, round(0.72 * reach) + 20

    def parts() -> Iterator[Markup]:
        for k, name in enumerate(names):
            label = shortened(name, _LONGEST_NAME), tag("title", name)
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
