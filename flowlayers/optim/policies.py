"""What a Job can do between updates: stop early, cut the rate on a plateau, and average the weights."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from flowlayers.checks import finite, whole
from flowlayers.errors import SettingError


def direction(metric: str) -> int:
    """Returns 1 if a higher value of `metric` is better, as for an accuracy, and otherwise -1."""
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


def should_stop(stopping: EarlyStopping, values: Sequence[float]) -> bool:
    """Returns whether to stop, given the watched metric of every evaluation so far."""
    best = 0
    for at, value in enumerate(values):
        if direction(stopping.metric) * (value - values[best]) > stopping.threshold:
            best = at
    return len(values) - 1 - best >= stopping.patience


@dataclass(frozen=True)
class Plateau:
    """Multiplies the rate by `factor` when `metric` stalls, up to `most` times.

    It has stalled when the mean of the newer half of the last `window` evaluations beats that of the older half by less
    than `threshold`. After a cut, `window` more evaluations must pass before the next. Higher is better for an
    accuracy, and lower for anything else. A Job watches its validation stream, or else its test stream.
    """

    factor: float = 0.1
    window: int = 4
    threshold: float = 0.0
    metric: str = "loss"
    most: int | None = None

    def __post_init__(self) -> None:
        if not 0 < self.factor <= 1 or self.window < 2:
            raise SettingError("Plateau: factor must be above 0 and at most 1, and window at least 2")


def rate_multiplier(plateau: Plateau, values: Sequence[float]) -> float:
    """Returns the factor on the rate, given the watched metric of every evaluation so far."""
    sign, half = direction(plateau.metric), plateau.window // 2
    cuts = last_cut = 0
    for end in range(plateau.window, len(values) + 1):
        recent = values[end - plateau.window : end]
        stalled = sign * (fmean(recent[half:]) - fmean(recent[:half])) < plateau.threshold
        if stalled and end - last_cut >= plateau.window and cuts != plateau.most:
            cuts, last_cut = cuts + 1, end
    return plateau.factor**cuts


@dataclass(frozen=True)
class Polyak:
    """Evaluations and the final model use the mean of the last `size` sets of weights, taken `every` steps apart.

    Training itself goes on from the live weights.
    """

    size: int
    every: int = 1

    def __post_init__(self) -> None:
        whole("Polyak: size", self.size)
        whole("Polyak: every", self.every)


@dataclass(frozen=True)
class EMA:
    """Evaluations and the final model use an exponential moving average of the weights and the running statistics.

    Those of k updates ago count decay^k times as much as the latest, and the starting weights do not count. Training
    itself goes on from the live weights.
    """

    decay: float = 0.999

    def __post_init__(self) -> None:
        if not 0 <= finite("EMA: decay", self.decay) < 1:
            raise SettingError(f"EMA: decay must be at least 0 and under 1, but is {self.decay}")
