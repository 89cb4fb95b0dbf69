"""The review of a net that gives each record one class: its confusion matrix, in memory that does not grow."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from flowlayers.model.model import Fields
from flowlayers.model.reviews.findings import Findings, Row, class_rows, means, shown
from flowlayers.model.reviews.records import Records
from flowlayers.model.task import Task


class ClassFindings(Findings):
    """The guess is the class with the highest score. As in the accuracy, a tie counts as a mistake.

    A mistake's `loss` is -log of the true label's probability, and its `probability` is that of the guess.
    """

    def __init__(self, task: Task, classes: list[str]) -> None:
        super().__init__(task, classes)
        self.confusion: Counter[tuple[int, int]] = Counter()
        """The number of records for each (label, guess)."""

    def add(self, scores: np.ndarray, targets: np.ndarray, batch: Fields, records: Records) -> None:
        scores, rows = scores.reshape(len(scores), -1).astype(np.float64), np.arange(len(scores))
        labels = targets.reshape(scores.shape).argmax(1) if self.task.is_soft else targets.reshape(-1).astype(np.int64)
        counts = (labels != self.task.ignore) | self.task.is_soft
        labels = np.where(counts, labels, 0)
        other_scores = scores.copy()
        other_scores[rows, labels] = -np.inf
        guesses = np.where(scores[rows, labels] > other_scores.max(1), labels, other_scores.argmax(1))
        self.confusion.update(zip(labels[counts].tolist(), guesses[counts].tolist(), strict=True))
        if self.task.is_softmax:
            logs = np.log(np.maximum(scores, np.finfo(np.float32).tiny))
        else:
            logs = scores - scores.max(1, keepdims=True)
            logs -= np.log(np.exp(logs).sum(1, keepdims=True))

        def describe(row: int) -> Row:
            guess = int(guesses[row])
            facts = {"label": int(labels[row]), "guess": guess, "probability": math.exp(logs[row, guess])}
            return facts | shown(batch, row, records)

        self._keep_worst(-logs[rows, labels], rows[counts & (guesses != labels)], describe)

    def merge(self, other: Self) -> None:
        super().merge(other)
        self.confusion += other.confusion

    def pairs(self) -> list[list[int]]:
        """Lists [label, guess, count], with indices into `classes`."""
        return [[*pair, count] for pair, count in sorted(self.confusion.items())]

    def table(self) -> list[Row]:
        return table_of(self.classes, self.pairs())

    def metrics(self) -> dict[str, float]:
        return means(self.table(), macro_f1="f1")

    def to_json(self) -> dict[str, Any]:
        """Leaves out the table, which follows from the confusions and may have thousands of rows."""
        head = {"task": self.task.kind, "scores": self.task.scores, "classes": self.classes}
        return head | {"confusion": self.pairs(), "mistakes": self.mistakes}


def table_of(classes: Sequence[str], pairs: Sequence[Sequence[int]]) -> list[Row]:
    """Returns the metrics of each class, from a list of [label, guess, count]."""
    labels, guesses, counts = np.array(pairs, np.int64).reshape(-1, 3).T
    sums = (labels, counts), (guesses, counts), (labels, counts * (labels == guesses))
    return class_rows(classes, *(np.bincount(numbers, weights, len(classes)) for numbers, weights in sums))
