"""The review of a net that gives each pixel a class."""

from __future__ import annotations

from typing import Any, ClassVar, Self

import numpy as np

from flowlayers.model.masks import best_labels
from flowlayers.model.model import Fields
from flowlayers.model.previews import overlays
from flowlayers.model.reviews.findings import Findings, Row, class_rows, means, share
from flowlayers.model.reviews.records import Records
from flowlayers.model.task import Task

MOST_EXAMPLES = 6


class MaskFindings(Findings):
    """Counts the pixels of all records together, at the size of their masks.

    A mistake's `loss` is the share of its pixels that are wrong. Its `pictures` are the image, the true mask over it,
    and the guess over it. `examples` are the first few records in the same form, whether they are good or bad.
    """

    most_mistakes: ClassVar[int] = 12

    def __init__(self, task: Task, classes: list[str]) -> None:
        super().__init__(task, classes)
        self._counts = np.zeros((3, len(classes)), np.int64)
        """The pixels at which each class is true, is guessed, and is both."""
        self._examples: list[Row] = []

    def add(self, scores: np.ndarray, targets: np.ndarray, batch: Fields, records: Records) -> None:
        for row, own_scores in enumerate(scores):
            if (true := records.mask(batch, row)) is None:
                true = targets[row].reshape(own_scores.shape[1:]).astype(np.int64)
            self._add_record(true, best_labels(own_scores, true.shape), batch, row, records)

    def _add_record(self, true: np.ndarray, guess: np.ndarray, batch: Fields, row: int, records: Records) -> None:
        counts = true != self.task.ignore
        right = true == guess
        for total, labels in zip(self._counts, (true[counts], guess[counts], true[right & counts]), strict=True):
            total += np.bincount(labels, minlength=len(total))
        wrong = float((~right & counts).sum() / max(counts.sum(), 1))

        def describe(_: int = 0) -> Row:
            pictures = overlays(records.pixels(batch, row), np.where(counts, true, -1), guess)
            return {"record": records.name(batch, row), "pictures": pictures}

        if len(self._examples) < MOST_EXAMPLES:
            self._examples.append({"loss": wrong, **describe()})
        self._keep_worst(np.array([wrong]), np.flatnonzero([wrong]), describe)

    def merge(self, other: Self) -> None:
        super().merge(other)
        self._counts += other._counts
        self._examples = [*self._examples, *other._examples][:MOST_EXAMPLES]

    def table(self) -> list[Row]:
        """`records` counts pixels. A class's Dice coefficient is its F1."""
        rows, (true, guessed, both) = class_rows(self.classes, *self._counts), self._counts.tolist()
        for k, row in enumerate(rows):
            row |= {"iou": share(both[k], true[k] + guessed[k] - both[k]), "dice": row["f1"]}
        return rows

    def metrics(self) -> dict[str, float]:
        true, _, both = self._counts.sum(1).tolist()
        return {"accuracy": both / max(true, 1), **means(self.table(), mean_iou="iou", mean_dice="dice")}

    def to_json(self) -> dict[str, Any]:
        return super().to_json() | {"examples": self._examples}
