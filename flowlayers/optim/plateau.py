"""Emitter the rate when evaluations stop improving."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from flowlayers.errors import SettingError
from flowlayers.optim.early_stopping import direction


@dataclass(frozen=True)
class Plateau:
    """Multiplies the rate by `factor`, at `most` that many times, when `metric` stalls.

    It has stalled when, of the last `window` evaluations, the newer half beats the older by less than `threshold`.
    After a cut the window fills anew. Higher is better for an accuracy, and lower for anything else. A Job watches its
    validation stream, or else its test stream.
    """

    factor: float = 0.1
    window: int = 4
    threshold: float = 0.0
    metric: str = "loss"
    most: int | None = None

    def __post_init__(self) -> None:
        if not 0 < self.factor <= 1 or self.window < 2:
            raise SettingError("Plateau: factor must be above 0 and at most 1, and window at least 2")

    def _multiplier(self, values: Sequence[float]) -> float:
        """The factor on the rate after the evaluations `values`."""
        sign, half = direction(self.metric), self.window // 2
        cuts = last_cut = 0
        for end in range(self.window, len(values) + 1):
            recent = values[end - self.window : end]
            stalled = sign * (fmean(recent[half:]) - fmean(recent[:half])) < self.threshold
            if stalled and end - last_cut >= self.window and cuts != self.most:
                cuts, last_cut = cuts + 1, end
        return self.factor**cuts
