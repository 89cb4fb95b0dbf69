"""Schedules: each maps the number of finished updates to a factor on the optimizer's rate. Any function will do.

Where `steps` is None, a Job fills in its own length.
"""

from __future__ import annotations

import bisect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from flowlayers.errors import SettingError

Schedule = Callable[[int], float]


@dataclass(frozen=True)
class _Checked:
    def __post_init__(self) -> None:
        name = type(self).__name__
        for field in ("every", "steps"):
            if (value := getattr(self, field, None)) is not None and not value > 0:
                raise SettingError(f"{name}: {field} must be above 0, but is {value}")
        if list(at := getattr(self, "at", ())) != sorted(at):
            raise SettingError(f"{name}: the steps in `at` must rise, but are {at}")
        if len(getattr(self, "factors", at)) != len(at):
            raise SettingError(f"{name}: expects one factor for each step in `at`")


@dataclass(frozen=True)
class Step(_Checked):
    """gamma^⌊step / every⌋."""

    gamma: float
    every: int

    def __call__(self, step: int) -> float:
        return self.gamma ** (step // self.every)


@dataclass(frozen=True)
class MultiStep(_Checked):
    """Multiplies the factor by gamma at each step in `at`."""

    gamma: float
    at: Sequence[int]

    def __call__(self, step: int) -> float:
        return self.gamma ** bisect.bisect_right(self.at, step)


@dataclass(frozen=True)
class Piecewise(_Checked):
    """The factor is 1 at first, and `factors[k]` from step `at[k]` on."""

    at: Sequence[int]
    factors: Sequence[float]

    def __call__(self, step: int) -> float:
        return (1.0, *self.factors)[bisect.bisect_right(self.at, step)]


@dataclass(frozen=True)
class Exponential(_Checked):
    """gamma^(step / every)."""

    gamma: float
    every: float = 1

    def __call__(self, step: int) -> float:
        return self.gamma ** (step / self.every)


@dataclass(frozen=True)
class Inverse:
    """(1 + gamma·step)^-power."""

    gamma: float
    power: float = 1.0

    def __call__(self, step: int) -> float:
        return (1 + self.gamma * step) ** -self.power


@dataclass(frozen=True)
class Sigmoid:
    """1 / (1 + e^(-gamma·(step - midpoint))). With a negative gamma the factor falls."""

    gamma: float
    midpoint: int

    def __call__(self, step: int) -> float:
        return (1 + math.tanh(self.gamma * (step - self.midpoint) / 2)) / 2


@dataclass(frozen=True)
class Polynomial(_Checked):
    """Falls from 1 to `final` as (1 - step / steps)^power, and then stays there. Power 1 is a straight line."""

    power: float = 1.0
    steps: int | None = None
    final: float = 0.0

    def __call__(self, step: int) -> float:
        return self.final + (1 - self.final) * (1 - _progress(self, step)) ** self.power


@dataclass(frozen=True)
class Cosine(_Checked):
    """Falls from 1 to `final` along half a cosine wave, and then stays there."""

    steps: int | None = None
    final: float = 0.0

    def __call__(self, step: int) -> float:
        return self.final + (1 - self.final) * (1 + math.cos(math.pi * _progress(self, step))) / 2


@dataclass(frozen=True)
class WarmUp(_Checked):
    """Rises in a straight line to 1 over `steps`. The schedule `then` starts from its own step 0 after that."""

    steps: int
    then: Schedule | None = None

    def __call__(self, step: int) -> float:
        if step < self.steps:
            return (step + 1) / self.steps
        return self.then(step - self.steps) if self.then else 1.0


def with_total_steps(schedule: Schedule | None, steps: int) -> Schedule | None:
    """Returns the schedule with its length set so that it ends at `steps`, if the user left the length open."""
    if isinstance(schedule, WarmUp):
        return replace(schedule, then=with_total_steps(schedule.then, max(1, steps - schedule.steps)))
    if isinstance(schedule, Polynomial | Cosine) and schedule.steps is None:
        return replace(schedule, steps=steps)
    return schedule


def _progress(schedule: Any, step: int) -> float:
    if schedule.steps is None:
        raise SettingError(f"{type(schedule).__name__}: needs `steps` when it is used outside a Job")
    return min(1.0, step / schedule.steps)
