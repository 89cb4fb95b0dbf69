"""The sections on a classifier: recall and precision by class, the confusion matrix, and the worst mistakes."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from flowlayers.model.review import Review
from flowlayers.report.markup import Content, Markup, NothingToShow, drawing, ellipsize, note, png, table, tag
from flowlayers.report.run import Run
from flowlayers.report.style import RIGHT, WRONG

COLUMNS = ("class", "records", "recall", "precision")
MOST_NAMED, _MOST_CELLS, _MOST_ROWS = 24, 250, 50
_LONGEST_NAME, _LETTER = 18, 7
_LONGEST_RECORD = 19


@dataclass(frozen=True)
class ClassMetrics:
    """One class's counts. `recall` is correct / records, and `precision` is correct / the records guessed to be it.

    Either is None if its denominator is 0.
    """

    label: int
    name: str
    records: int
    correct: int
    recall: float | None
    precision: float | None

    def cells(self) -> tuple[str, ...]:
        """Returns the text of a table row, in the order of `COLUMNS`."""
        shares = ("-" if share is None else f"{share:.1%}" for share in (self.recall, self.precision))
        return (self.name, f"{self.records:,}", *shares)


def class_metrics(review: Mapping[str, Any]) -> list[ClassMetrics]:
    """Returns the metrics of every class of the net, from the result of `Review.to_json`."""
    labels, guesses, counts = np.array(review["confusion"], np.int64).reshape(-1, 3).T
    records, guessed, correct = (
        np.bincount(numbers, weights, len(review["classes"])).astype(int).tolist()
        for numbers, weights in ((labels, counts), (guesses, counts), (labels, counts * (labels == guesses)))
    )
    return [
        ClassMetrics(k, name, records[k], correct[k], _share(correct[k], records[k]), _share(correct[k], guessed[k]))
        for k, name in enumerate(review["classes"])
    ]


def weakest(classes: Iterable[ClassMetrics]) -> list[ClassMetrics]:
    """Returns the classes that have records, sorted from the lowest recall up."""
    return sorted((each for each in classes if each.records), key=lambda each: (each.recall, -each.records))


def _share(part: int, whole: int) -> float | None:
    return part / whole if whole else None


def _review_of(run: Run) -> dict[str, Any]:
    if (
        not isinstance(run.model_or_reason, str)
        and Review.of(run.model, "test") is None
        and not run.details.get("review")
    ):
        raise NothingToShow("The net does not give each record one class.")
    if not (review := run.detail("review")) or not review["confusion"]:
        raise NothingToShow(
            "The run has evaluated no classifier on a test or validation stream" + ("." if run.finished else " yet.")
        )
    return dict(review)


def confusion(run: Run) -> Content:
    review = _review_of(run)
    classes, pairs = class_metrics(review), review["confusion"]
    right, records = sum(each.correct for each in classes), sum(each.records for each in classes)
    text = (
        f"{right:,} of {records:,} {review['phase']} records were right at step {review['step']:,}, by the layer "
        f"“{review['scores']}”. A row is a true class, and a column a guess. "
    )
    if len(classes) <= MOST_NAMED:
        listed = table(COLUMNS, "<>>>", (each.cells() for each in classes))
        sides = tag("div", _named(classes, pairs), class_="wide"), tag("div", listed)
        return note(text, "Shades are shares of a row."), tag("div", sides, class_="pair")
    span = math.ceil(len(classes) / _MOST_CELLS)
    text += f"The {len(classes):,} classes run in the order of their labels"
    text += f", {span} to a cell." if span > 1 else "."
    names, wrong = review["classes"], sorted((pair for pair in pairs if pair[0] != pair[1]), key=lambda pair: -pair[2])
    commonest = ((names[label], names[guess], f"{count:,}") for label, guess, count in wrong[:_MOST_ROWS])
    parts = (
        ("All classes", _overview(len(classes), span, pairs)),
        ("The weakest classes", table(COLUMNS, "<>>>", (each.cells() for each in weakest(classes)[:_MOST_ROWS]))),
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


def _named(classes: Sequence[ClassMetrics], pairs: Sequence[Sequence[int]]) -> Markup:
    """Draws the confusion matrix with class names and counts, for a small number of classes."""
    counts, _ = _counts(len(classes), 1, pairs)
    shares = counts / np.maximum(counts.sum(1, keepdims=True), 1)
    shades, names = _shades(shares, np.eye(len(classes), dtype=bool)), [each.name for each in classes]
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


def mistakes(run: Run) -> Content:
    review = _review_of(run)
    if not (worst := review["mistakes"]):
        raise NothingToShow(f"The net made no mistake in the {review['phase']} phase at step {review['step']:,}.")
    text = f"The {review['phase']} records whose true class got the least probability, the worst first."
    names = review["classes"]
    rows = [(m["record"], names[m["label"]], names[m["guess"]], f"{m['probability']:.1%}") for m in worst]
    if worst[0]["picture"] is None:
        return note(text), table(("record", "class", "taken for", "with probability"), "<<<>", rows)
    cards = (_card(mistake["picture"], *row) for mistake, row in zip(worst, rows, strict=True))
    return note(text), tag("div", cards, class_="cards")


def _card(picture: str, record: str, label: str, guess: str, probability: str) -> Markup:
    """Shows one mistake. The caption has the end of the record's description, with its key or file name."""
    end = record if len(record) <= _LONGEST_RECORD else f"…{record[1 - _LONGEST_RECORD :]}"
    caption = (
        tag("b", label),
        tag("span", f"taken for {guess}", class_="wrong"),
        tag("small", f"{probability} sure"),
        tag("small", end.rpartition(", ")[2]),
    )
    return tag("figure", png(picture, label), tag("figcaption", caption), title=record)
