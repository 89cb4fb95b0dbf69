"""Elementwise layers with no parameters."""

from __future__ import annotations

from typing import Any

import numpy as np

from flowlayers.layers import checks
from flowlayers.layers.call import Call
from flowlayers.layers.elementwise import Elementwise
from flowlayers.layers.layer import register
from flowlayers.tensor.shapes import Shape
from flowlayers.tensor.tensor import Tensor


def sigmoid(x: Any) -> Any:
    return 1 / (1 + np.exp(-x))


@register
class ReLU(Elementwise):
    """x where it is positive, else slope·x."""

    slope: float = 0.0

    def forward(self, call: Call, x: Tensor, **_: Tensor) -> Tensor:
        fused = self.slope == 0 and call.owns_input and call.program.rectify_in_place(x)
        return x if fused else self.value(x)

    def value(self, x: Any) -> Any:
        return np.where(x <= 0, self.slope * x if self.slope else 0, x)

    def derivative(self, x: Any, y: Any) -> Any:
        # Where y has the sign of x, asking y lets x go unstored.
        return np.where((y if self.slope >= 0 else x) > 0, 1, self.slope)


@register
class Sigmoid(Elementwise):
    """1 / (1 + e⁻ˣ)."""

    def value(self, x: Any) -> Any:
        return sigmoid(x)

    def derivative(self, x: Any, y: Any) -> Any:
        return y * (1 - y)


@register
class Tanh(Elementwise):
    """outer·tanh(inner·x). LeNet-5 takes 1.7159 and 2/3."""

    outer: float = 1.0
    inner: float = 1.0

    def shape(self, x: Shape) -> Shape:
        checks.require(self.outer != 0, "outer must not be 0")
        return x

    def value(self, x: Any) -> Any:
        return self.outer * np.tanh(self.inner * x)

    def derivative(self, x: Any, y: Any) -> Any:
        return self.inner * self.outer - self.inner / self.outer * y * y


@register
class Power(Elementwise):
    """(shift + scale·x)^power."""

    power: float = 1.0
    scale: float = 1.0
    shift: float = 0.0

    def value(self, x: Any) -> Any:
        return (self.shift + self.scale * x) ** self.power

    def derivative(self, x: Any, y: Any) -> Any:
        return self.power * self.scale * (self.shift + self.scale * x) ** (self.power - 1) if self.power else 0


@register
class Threshold(Elementwise):
    """x where it is above `threshold`, else `fill`."""

    threshold: float = 0.0
    fill: float = 0.0

    def value(self, x: Any) -> Any:
        return np.where(x <= self.threshold, self.fill, x)

    def derivative(self, x: Any, y: Any) -> Any:
        return np.where(x > self.threshold, 1, 0)


@register
class Binarize(Elementwise):
    """`high` where x is above `threshold`, else `low`. No gradient passes."""

    threshold: float = 0.0
    low: float = 0.0
    high: float = 1.0

    def value(self, x: Any) -> Any:
        return np.where(x > self.threshold, self.high, np.where(x <= self.threshold, self.low, x))

    def derivative(self, x: Any, y: Any) -> None:
        return None


@register
class RangeLookup(Elementwise):
    """The value of the first of the (bound, value) `rows` whose bound exceeds x, else `otherwise`. No gradient."""

    rows: tuple[tuple[float, float], ...]
    otherwise: float = 0.0

    def shape(self, x: Shape) -> Shape:
        pairs = all(np.shape(row) == (2,) for row in self.rows)
        checks.require(pairs and 0 < len(self.rows) <= 256, "rows must be 1 to 256 (bound, value) pairs")
        for entry in (entry for row in self.rows for entry in row):
            checks.number("each bound and value", entry)
        return x

    def value(self, x: Any) -> Any:
        y = np.where(x <= np.inf, self.otherwise, x)
        for bound, value in reversed(self.rows):
            y = np.where(x < bound, value, y)
        return y

    def derivative(self, x: Any, y: Any) -> None:
        return None
