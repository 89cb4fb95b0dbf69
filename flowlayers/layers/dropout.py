"""Dropout."""

from __future__ import annotations

from typing import Any, ClassVar

import numpy as np

from flowlayers.layers import checks
from flowlayers.layers.call import Call
from flowlayers.layers.layer import Layer, register
from flowlayers.tensor.shapes import Shape
from flowlayers.tensor.tensor import Tensor


@register
class Dropout(Layer):
    """In training, zeroes a share `ratio` of the values and divides the rest by 1 - ratio."""

    ratio: float = 0.5

    separable: ClassVar[tuple[int, ...]] = (0, 1)

    def shape(self, x: Shape) -> Shape:
        checks.require(0 <= self.ratio < 1, f"ratio must be at least 0 and under 1, but is {self.ratio}")
        return x

    def forward(self, call: Call, x: Tensor) -> Tensor:
        if not call.training:
            return x
        draws: Any = call.uniform(x.shape)
        call.saved["mask"] = np.where(draws < self.ratio, 0, 1 / (1 - self.ratio))
        return x * call.saved["mask"]

    def backward(self, call: Call, dy: Tensor, x: Tensor) -> Tensor:
        return dy * call.saved["mask"] if call.training else dy

    def curvature(self, call: Call, h: Tensor, x: Tensor) -> Tensor:
        return h * call.saved["mask"] ** 2 if call.training else h
