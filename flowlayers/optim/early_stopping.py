"""Ending a run when evaluations stop improving."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from flowlayers.checks import whole
from flowlayers.errors import SettingError


def direction(metric: str) -> int:
    """1 where higher is better, as for an accuracy, and -1 for anything else."""
    return 1 if metric.endswith("accuracy") else -1


@dataclass(frozen=True)
class EarlyStopping:
    """Ends the run once `patience` evaluations in a row have not beaten the best `metric` by more than `threshold`.

    Higher is better for an accuracy, and lower for anything else. A Job watches its validation stream, or else its
    test stream.
    """

    patience: int = 3
    threshold: float = 0.0
    metric: str = "loss"

    def __post_init__(self) -> None:
        whole("EarlyStopping: patience", self.patience)
        if not self.threshold >= 0:
            raise SettingError(f"EarlyStopping: threshold must be from 0 up, but is {self.threshold}")

    def _is_due(self, values: Sequence[float]) -> bool:
        best = 0
        for at, value in enumerate(values):
            if direction(self.metric) * (value - values[best]) > self.threshold:
                best = at
        return len(values) - 1 - best >= self.patience
