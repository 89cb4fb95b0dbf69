"""What the reviews of all tasks have in common: a table of metrics, their means, and the worst records."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from statistics import fmean
from typing import Any, ClassVar, Self

import numpy as np

from flowlayers.model.model import Fields
from flowlayers.model.previews import thumbnail
from flowlayers.model.reviews.records import Records
from flowlayers.model.task import Task

Row = dict[str, Any]


class Findings(ABC):
    """Accumulates what one evaluation shows. `classes` has a name for each channel of the scores."""

    most_mistakes: ClassVar[int] = 24

    def __init__(self, task: Task, classes: list[str]) -> None:
        self.task, self.classes = task, classes
        self.mistakes: list[Row] = []
        """The records with the highest `loss`, in falling order."""

    @abstractmethod
    def add(self, scores: np.ndarray, targets: np.ndarray, batch: Fields, records: Records) -> None: ...

    @abstractmethod
    def table(self) -> list[Row]:
        """Returns the metrics of each class or number. One whose denominator is 0 is None."""

    @abstractmethod
    def metrics(self) -> dict[str, float]:
        """Returns the metrics of the whole, under their names in metrics.jsonl."""

    def merge(self, other: Self) -> None:
        """Adds what another rank has found."""
        self.mistakes = self._worst([*self.mistakes, *other.mistakes])

    def to_json(self) -> dict[str, Any]:
        return {"task": self.task.kind, "scores": self.task.scores, "table": self.table(), "mistakes": self.mistakes}

    def _keep_worst(self, losses: np.ndarray, rows: np.ndarray, describe: Callable[[int], Row]) -> None:
        """Keeps those of `rows` that are among the worst so far. Only those are described, as pictures take time."""
        for row in rows[np.argsort(-losses[rows], kind="stable")].tolist():
            if len(self.mistakes) == self.most_mistakes and losses[row] <= self.mistakes[-1]["loss"]:
                break
            self.mistakes = self._worst([*self.mistakes, {"loss": float(losses[row]), **describe(row)}])

    def _worst(self, mistakes: Iterable[Row]) -> list[Row]:
        return sorted(mistakes, key=lambda each: (each["loss"], each["record"]), reverse=True)[: self.most_mistakes]


def merged(findings: Sequence[Findings]) -> Findings:
    """Combines the findings of all ranks into the first one's."""
    for other in findings[1:]:
        findings[0].merge(other)
    return findings[0]


def shown(batch: Fields, row: int, records: Records) -> Row:
    """Returns a record's name, and its picture as a PNG in base64."""
    pixels = records.pixels(batch, row)
    return {"record": records.name(batch, row), "picture": None if pixels is None else thumbnail(pixels)}


def class_rows(classes: Sequence[str], records: np.ndarray, guessed: np.ndarray, correct: np.ndarray) -> list[Row]:
    """Returns each class's recall, precision and F1, from how often it is true, is guessed, and is both."""
    counts = zip(classes, *(each.astype(int).tolist() for each in (records, guessed, correct)), strict=True)
    return [
        {"label": label, "name": name, "records": true, "correct": both}
        | {"recall": share(both, true), "precision": share(both, said), "f1": share(2 * both, true + said)}
        for label, (name, true, said, both) in enumerate(counts)
    ]


def means(table: Sequence[Row], **columns: str) -> dict[str, float]:
    """Returns the mean of some columns, each under a new name, over the rows that have a value."""
    values = {name: [row[column] for row in table if row[column] is not None] for name, column in columns.items()}
    return {name: fmean(each) for name, each in values.items() if each}


def share(part: float, whole: float) -> float | None:
    return part / whole if whole else None
