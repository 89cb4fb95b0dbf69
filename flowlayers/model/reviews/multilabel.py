"""The review of a net that gives each record any number of classes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Self

import numpy as np

from flowlayers.model.model import Fields
from flowlayers.model.reviews.findings import Findings, Row, class_rows, means, shown
from flowlayers.model.reviews.records import Records
from flowlayers.model.task import Task


class LabelFindings(Findings):
    """A class is guessed if its probability is over a half, and is true if its target is.

    Average precision ranks all records, so their scores are kept: 6 bytes for each class of each record.
    """

    def __init__(self, task: Task, classes: list[str]) -> None:
        super().__init__(task, classes)
        empty = np.zeros((0, len(classes)), bool)
        self._parts = [(empty.astype(np.float32), empty, empty)]
        """For each batch: the logits, whether each class is true, and whether it counts."""

    def add(self, scores: np.ndarray, targets: np.ndarray, batch: Fields, records: Records) -> None:
        logits = scores.reshape(len(scores), -1)
        targets = targets.reshape(logits.shape)
        true, counts = targets > 0.5, targets != self.task.ignore
        self._parts.append((logits, true, counts))
        losses = (np.logaddexp(0, np.where(true, -logits, logits)) * counts).sum(1)

        def describe(row: int) -> Row:
            label, guess = (names_of(self.classes, each[row] & counts[row]) for each in (true, logits > 0))
            return {"label": label, "guess": guess, **shown(batch, row, records)}

        self._keep_worst(losses, np.flatnonzero((((logits > 0) != true) & counts).any(1)), describe)

    def merge(self, other: Self) -> None:
        super().merge(other)
        self._parts += other._parts

    def table(self) -> list[Row]:
        logits, true, counts = map(np.concatenate, zip(*self._parts, strict=True))
        true, guessed = true & counts, (logits > 0) & counts
        rows = class_rows(self.classes, true.sum(0), guessed.sum(0), (true & guessed).sum(0))
        for row, own_logits, own_true, own_counts in zip(rows, logits.T, true.T, counts.T, strict=True):
            row["average_precision"] = average_precision(own_logits[own_counts], own_true[own_counts])
        return rows

    def metrics(self) -> dict[str, float]:
        """`accuracy` is the share of the records whose classes are all right."""
        right = np.concatenate([(((logits > 0) == true) | ~counts).all(1) for logits, true, counts in self._parts])
        averages = means(self.table(), macro_f1="f1", mean_average_precision="average_precision")
        return {"accuracy": float(right.mean()), **averages}


def average_precision(scores: np.ndarray, true: np.ndarray) -> float | None:
    """Returns the mean, over the true records, of the precision among all records that score at least as high."""
    if not true.any():
        return None
    own = np.sort(scores[true])
    true_above, all_above = (len(each) - np.searchsorted(each, own) for each in (own, np.sort(scores)))
    return float((true_above / all_above).mean())


def names_of(classes: Sequence[str], chosen: np.ndarray) -> str:
    """Lists the chosen classes for a caption."""
    return ", ".join(classes[label] for label in np.flatnonzero(chosen).tolist()) or "nothing"
