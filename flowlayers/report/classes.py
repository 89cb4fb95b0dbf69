"""How well each class was told, from a review's confusion counts."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

COLUMNS = ("class", "records", "recall", "precision")


@dataclass(frozen=True)
class ClassFigures:
    """`recall` is the share of the class's records that were right, and `precision` that of the guesses of it.

    Each is None where there is nothing to take a share of.
    """

    label: int
    name: str
    records: int
    correct: int
    recall: float | None
    precision: float | None

    def cells(self) -> tuple[str, ...]:
        """The text for `COLUMNS`."""
        shares = ("-" if share is None else f"{share:.1%}" for share in (self.recall, self.precision))
        return (self.name, f"{self.records:,}", *shares)


def class_figures(review: Mapping[str, Any]) -> list[ClassFigures]:
    """For every class of the net, from what `Review.to_json` gave."""
    labels, guesses, counts = np.array(review["confusion"], np.int64).reshape(-1, 3).T
    records, guessed, correct = (
        np.bincount(numbers, weights, len(review["classes"])).astype(int).tolist()
        for numbers, weights in ((labels, counts), (guesses, counts), (labels, counts * (labels == guesses)))
    )
    return [
        ClassFigures(k, name, records[k], correct[k], _share(correct[k], records[k]), _share(correct[k], guessed[k]))
        for k, name in enumerate(review["classes"])
    ]


def weakest(figures: Iterable[ClassFigures]) -> list[ClassFigures]:
    """The classes that have records, from the lowest recall up."""
    return sorted((each for each in figures if each.records), key=lambda each: (each.recall, -each.records))


def _share(part: int, whole: int) -> float | None:
    return part / whole if whole else None
