"""Softmax."""

from __future__ import annotations

from typing import Any, ClassVar

import numpy as np

from flowlayers.layers import checks
from flowlayers.layers.call import Call
from flowlayers.layers.layer import Layer, register
from flowlayers.tensor.shapes import Shape
from flowlayers.tensor.tensor import Tensor


@register
class Softmax(Layer):
    """eˣ / Σeˣ along `axis`."""

    axis: int = 1

    separable: ClassVar[tuple[int, ...]] = (0, 1)

    def shape(self, x: Shape) -> Shape:
        checks.axis_of(x, self.axis)
        return x

    def _mixes(self, axis: int, x: Shape) -> bool:
        return super()._mixes(axis) or axis == self.axis % len(x)

    def forward(self, call: Call, x: Tensor) -> Tensor:
        powers: Any = np.exp(x - x.max(self.axis, keepdims=True))
        powers.stored()
        return powers / powers.sum(self.axis, keepdims=True)

    def backward(self, call: Call, dy: Tensor, x: Tensor) -> Tensor:
        y = call.output
        return y * (dy - (dy * y).sum(self.axis, keepdims=True))

    def curvature(self, call: Call, h: Tensor, x: Tensor) -> Tensor:
        y = call.output
        return y * y * (h * (1 - 2 * y) + (h * y * y).sum(self.axis, keepdims=True))
