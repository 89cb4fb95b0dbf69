"""Optimizers: settings, and the rule for one weight. The model keeps their state.

In the formulas w is the weight, g its gradient after clipping and decay, and η the rate after its schedule and the
parameter's multiplier.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from flowlayers.errors import SettingError
from flowlayers.optim.schedules import Schedule

Values = Mapping[str, Any]


@dataclass(frozen=True)
class Optimizer:
    """Gradients are first scaled so that their joint L2 norm is at most `clip_norm`.

    Then weight_decay·w + l1_decay·sign(w), times the parameter's `decay`, is added. An optimizer of your own is a
    frozen dataclass that derives from this one, and defines `rule`.
    """

    rate: float
    _: KW_ONLY
    schedule: Schedule | None = None
    weight_decay: float = 0.0
    l1_decay: float = 0.0
    clip_norm: float | None = None

    def __post_init__(self) -> None:
        built_in = next(kind for kind in type(self).__mro__ if kind.__module__ == __name__)
        for field in dataclasses.fields(built_in):
            value, name = getattr(self, field.name), f"{type(self).__name__}: {field.name}"
            if field.name == "schedule" or (field.name == "clip_norm" and value is None):
                if value is not None and not callable(value):
                    raise SettingError(f"{name} must be a schedule such as fl.optim.Cosine(), but is {value!r}")
            elif not isinstance(value, int | float | np.number) or not 0 <= value < math.inf:
                raise SettingError(f"{name} must be a number from 0 up, but is {value!r}")
            elif field.name in ("momentum", "rho", "beta1", "beta2", "inertia") and value >= 1:
                raise SettingError(f"{name} must be under 1, but is {value}")
            elif field.name in ("clip_norm", "every", "samples", "mu") and value == 0:
                raise SettingError(f"{name} must be above 0")

    def state(self) -> dict[str, float]:
        """The arrays kept for each parameter, and their starting values."""
        return {}

    def scalars(self, updates: int) -> dict[str, float]:
        """Numbers that change with each update, and reach `rule` beside the state."""
        return {}

    def rule(self, g: Any, rate: Any, old: Values) -> tuple[Any, Values]:
        """What to take off the weight, and the new state. `old` has the state, the scalars, and the "weight"."""
        raise NotImplementedError(f"{type(self).__name__} has no rule method")


@dataclass(frozen=True)
class SGD(Optimizer):
    """v = momentum·v + ηg; w -= v."""

    momentum: float = 0.0

    def state(self) -> dict[str, float]:
        return {"velocity": 0.0} if self.momentum else {}

    def rule(self, g: Any, rate: Any, old: Values) -> tuple[Any, Values]:
        velocity = rate * g + self.momentum * old.get("velocity", 0)
        return velocity, {"velocity": velocity}


@dataclass(frozen=True)
class Nesterov(SGD):
    """v = momentum·v + ηg; w -= momentum·v + ηg."""

    momentum: float = 0.9

    def rule(self, g: Any, rate: Any, old: Values) -> tuple[Any, Values]:
        velocity, new = super().rule(g, rate, old)
        return self.momentum * velocity + rate * g, new


@dataclass(frozen=True)
class AdaGrad(Optimizer):
    """h += g², from `initial`; w -= ηg / (√h + epsilon)."""

    epsilon: float = 1e-8
    initial: float = 0.0

    def state(self) -> dict[str, float]:
        return {"sum of squares": self.initial}

    def rule(self, g: Any, rate: Any, old: Values) -> tuple[Any, Values]:
        squares = old["sum of squares"] + g * g
        return rate * g / (np.sqrt(squares) + self.epsilon), {"sum of squares": squares}


@dataclass(frozen=True)
class RMSProp(Optimizer):
    """h = rho·h + (1 - rho)·g²; w -= ηg / (√h + epsilon)."""

    rho: float = 0.99
    epsilon: float = 1e-8

    def state(self) -> dict[str, float]:
        return {"mean square": 0.0}

    def rule(self, g: Any, rate: Any, old: Values) -> tuple[Any, Values]:
        square = _blend(old["mean square"], g * g, self.rho)
        return rate * g / (np.sqrt(square) + self.epsilon), {"mean square": square}


@dataclass(frozen=True)
class AdaDelta(Optimizer):
    """u = g·√((s + epsilon) / (h + epsilon)); w -= ηu. h and s are running means of g² and u², as in RMSProp."""

    rate: float = 1.0
    rho: float = 0.95
    epsilon: float = 1e-6

    def state(self) -> dict[str, float]:
        return {"mean square": 0.0, "mean square step": 0.0}

    def rule(self, g: Any, rate: Any, old: Values) -> tuple[Any, Values]:
        square = _blend(old["mean square"], g * g, self.rho)
        step = g * np.sqrt((old["mean square step"] + self.epsilon) / (square + self.epsilon))
        return rate * step, {
            "mean square": square,
            "mean square step": _blend(old["mean square step"], step * step, self.rho),
        }


@dataclass(frozen=True)
class Adam(Optimizer):
    """w -= η·√(1 - beta2ᵗ) / (1 - beta1ᵗ)·m / (√v + epsilon), for running means m of g and v of g²."""

    rate: float = 1e-3
    beta1: float = 0.9
    beta2: float = 0.999
    epsilon: float = 1e-8

    def state(self) -> dict[str, float]:
        return {"first moment": 0.0, "second moment": 0.0}

    def scalars(self, updates: int) -> dict[str, float]:
        root = math.sqrt(1 - self.beta2 ** (updates + 1))
        epsilon = self.epsilon * root if isinstance(self, AdamW) else self.epsilon
        return {"correction": root / (1 - self.beta1 ** (updates + 1)), "epsilon": epsilon}

    def rule(self, g: Any, rate: Any, old: Values) -> tuple[Any, Values]:
        first, second = _blend(old["first moment"], g, self.beta1), _blend(old["second moment"], g * g, self.beta2)
        step = rate * old["correction"] * first / (np.sqrt(second) + old["epsilon"])
        return step, {"first moment": first, "second moment": second}


@dataclass(frozen=True)
class AdamW(Adam):
    """Adam with w -= η·weight_decay·w apart from the gradient, and with epsilon added after v's correction."""


@dataclass(frozen=True)
class LevenbergMarquardt(Optimizer):
    """d = inertia·d + (1 - inertia)·g; w -= ηd / (h + mu), where h is the diagonal Gauss-Newton curvature.

    Every `every` steps, h is measured anew, as its mean over the next `samples` records or so.
    """

    mu: float = 0.02
    inertia: float = 0.0
    every: int = 100
    samples: int = 100

    def state(self) -> dict[str, float]:
        return {"direction": 0.0}

    def rule(self, g: Any, rate: Any, old: Values) -> tuple[Any, Values]:
        direction = _blend(old["direction"], g, self.inertia)
        return rate * direction / (np.maximum(old["curvature"], 0) + self.mu), {"direction": direction}


def rate_at(optimizer: Optimizer, step: int) -> float:
    return optimizer.rate * (optimizer.schedule(step) if optimizer.schedule else 1)


def _blend(old: Any, new: Any, keep: float) -> Any:
    return keep * old + (1 - keep) * new
