"""Activation functions, Softmax and Dropout: layers that keep the shape and have no parameters."""

from __future__ import annotations

from typing import Any, ClassVar

import numpy as np

from flowlayers.layers import validation
from flowlayers.layers.call import Call
from flowlayers.layers.elementwise import Elementwise
from flowlayers.layers.layer import Layer, register
from flowlayers.tensor.functions import relu, sigmoid
from flowlayers.tensor.shapes import Shape
from flowlayers.tensor.tensor import Tensor, stop_gradient


@register
class ReLU(Elementwise):
    """x where it is positive, else slope·x."""

    slope: float = 0.0

    def value(self, x: Any) -> Any:
        return np.where(x <= 0, self.slope * x, x) if self.slope else relu(x)

    def derivative(self, x: Any, y: Any) -> Any:
        """For subclasses, which may ask for the slope at a result `y` of their own. Sigmoid and Tanh have it too."""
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
        validation.require(self.outer != 0, "outer must not be 0")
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
        return (self.shift + self.scale * x.astype(float)) ** self.power


@register
class Threshold(Elementwise):
    """x where it is above `threshold`, else `fill`."""

    threshold: float = 0.0
    fill: float = 0.0

    def value(self, x: Any) -> Any:
        return np.where(x <= self.threshold, self.fill, x)


@register
class Binarize(Elementwise):
    """`high` where x is above `threshold`, else `low`. No gradient passes."""

    threshold: float = 0.0
    low: float = 0.0
    high: float = 1.0

    def value(self, x: Any) -> Any:
        return stop_gradient(np.where(x > self.threshold, self.high, np.where(x <= self.threshold, self.low, x)))


@register
class RangeLookup(Elementwise):
    """The value of the first of the (bound, value) `rows` whose bound exceeds x, else `otherwise`. No gradient."""

    rows: tuple[tuple[float, float], ...]
    otherwise: float = 0.0

    def shape(self, x: Shape) -> Shape:
        pairs = all(np.shape(row) == (2,) for row in self.rows)
        validation.require(pairs and 0 < len(self.rows) <= 256, "rows must be 1 to 256 (bound, value) pairs")
        for entry in (entry for row in self.rows for entry in row):
            validation.number("each bound and value", entry)
        return x

    def value(self, x: Any) -> Any:
        y = np.where(x <= np.inf, self.otherwise, x)
        for bound, value in reversed(self.rows):
            y = np.where(x < bound, value, y)
        return stop_gradient(y)


@register
class Softmax(Layer):
    """eˣ / Σeˣ along `axis`."""

    axis: int = 1

    separable: ClassVar[tuple[int, ...]] = (0, 1)

    def shape(self, x: Shape) -> Shape:
        validation.axis_of(x, self.axis)
        return x

    def forward(self, call: Call, x: Tensor) -> Tensor:
        powers = np.exp(x - stop_gradient(x.max(self.axis, keepdims=True)))
        return powers / powers.sum(self.axis, keepdims=True)

    def curvature(self, call: Call, h: Tensor, x: Tensor) -> Tensor:
        y = call.output
        return y * y * (h * (1 - 2 * y) + (h * y * y).sum(self.axis, keepdims=True))


@register
class Dropout(Layer):
    """In training, zeroes a share `ratio` of the values and divides the rest by 1 - ratio."""

    ratio: float = 0.5

    separable: ClassVar[tuple[int, ...]] = (0, 1)

    def shape(self, x: Shape) -> Shape:
        validation.require(0 <= self.ratio < 1, f"ratio must be at least 0 and under 1, but is {self.ratio}")
        return x

    def forward(self, call: Call, x: Tensor) -> Tensor:
        if not call.training:
            return x
        return x * np.where(call.uniform(x.shape) < self.ratio, 0, 1 / (1 - self.ratio))
