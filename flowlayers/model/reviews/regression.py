"""The review of a net that gives each record some numbers."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Self

import numpy as np

from flowlayers.model.model import Fields
from flowlayers.model.reviews.findings import Findings, Row, means, shown
from flowlayers.model.reviews.records import Records
from flowlayers.model.task import Task

MOST_POINTS, MOST_NUMBERS_SHOWN = 400, 6


class NumberFindings(Findings):
    """Keeps each record's numbers and guesses. A mistake's `loss` is the record's mean absolute error."""

    def __init__(self, task: Task, classes: list[str]) -> None:
        super().__init__(task, classes)
        self._parts = [np.zeros((2, 0, len(classes)), np.float32)]
        """For each batch: the true numbers and the guesses."""

    def add(self, scores: np.ndarray, targets: np.ndarray, batch: Fields, records: Records) -> None:
        guesses = scores.reshape(len(scores), -1)
        true = targets.reshape(guesses.shape).astype(np.float32)
        self._parts.append(np.stack([true, guesses]))

        def describe(row: int) -> Row:
            return {"label": text_of(true[row]), "guess": text_of(guesses[row]), **shown(batch, row, records)}

        self._keep_worst(np.abs(guesses - true).mean(1), np.arange(len(true)), describe)

    def merge(self, other: Self) -> None:
        super().merge(other)
        self._parts += other._parts

    def table(self) -> list[Row]:
        """R² is 1 - the mean squared error / the variance of the true numbers."""
        true, guesses = np.concatenate(self._parts, 1).astype(np.float64)
        absolute, squared = np.abs(guesses - true).mean(0).tolist(), np.square(guesses - true).mean(0).tolist()
        variances = np.where(np.ptp(true, 0) > 0, true.var(0), 0).tolist()
        return [
            {"label": k, "name": name, "records": len(true), "mae": absolute[k], "rmse": squared[k] ** 0.5}
            | {"r2": 1 - squared[k] / variances[k] if variances[k] else None}
            for k, name in enumerate(self.classes)
        ]

    def metrics(self) -> dict[str, float]:
        return means(self.table(), mae="mae", r2="r2")

    def to_json(self) -> dict[str, Any]:
        """`points` has, for each of the first few numbers, [true, guess] for evenly spaced records."""
        pairs = np.concatenate(self._parts, 1)
        some = pairs[:, :: -(-pairs.shape[1] // MOST_POINTS), :MOST_NUMBERS_SHOWN]
        return super().to_json() | {"points": some.transpose(2, 1, 0).tolist()}


def text_of(numbers: Iterable[float]) -> str:
    """Lists the first few numbers for a caption."""
    texts = [f"{number:.5g}" for number in numbers]
    return ", ".join(texts[:MOST_NUMBERS_SHOWN] + (["…"] if len(texts) > MOST_NUMBERS_SHOWN else []))
