"""The fully connected layer, and the base that it shares with convolutions."""

from __future__ import annotations

import math
from dataclasses import KW_ONLY, replace
from typing import ClassVar

from flowlayers.layers import validation
from flowlayers.layers.call import Call
from flowlayers.layers.layer import Layer, Learned, register
from flowlayers.layers.parameter import Constant, Slot, Xavier
from flowlayers.tensor.shapes import Shape
from flowlayers.tensor.tensor import Tensor


class Linear(Layer):
    """The base for layers that have a weight and a bias."""

    _: KW_ONLY
    weight: Learned = True
    bias: Learned = True

    separable: ClassVar[tuple[int, ...]] = (0,)


@register
class InnerProduct(Linear):
    """y = x·weightᵀ + bias, with x flattened from `axis` on. The weight is (units, inputs), or `transposed`.

    With `per_pixel` it mixes only the channels of images: (N, C, H, W) gives (N, units, H, W).
    """

    units: int
    axis: int = 1
    transposed: bool = False
    per_pixel: bool = False

    def shape(self, x: Shape) -> Shape:
        units = validation.whole("units", self.units)
        if self.per_pixel:
            validation.images(x)
            validation.require(self.axis == 1, "per_pixel works on the channels, so axis must be 1")
            return (x[0], units, *x[2:])
        return (*x[: validation.axis_of(x, self.axis)], units)

    def slots(self, x: Shape) -> dict[str, Slot]:
        shape = (self.units, self._inputs(x))
        weight = Slot(shape[::-1], Xavier(), units=(1,)) if self.transposed else Slot(shape, Xavier())
        return {"weight": weight, "bias": Slot((self.units,), Constant(0))}

    def forward(self, call: Call, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        rows = (x.transpose(0, 2, 3, 1) if self.per_pixel else x).reshape(-1, self._inputs(x.shape))
        y = rows @ (weight if self.transposed else weight.T)
        y = y if bias is None else y + bias
        if self.per_pixel:
            return y.reshape(x.shape[0], *x.shape[2:], -1).transpose(0, 3, 1, 2)
        return y.reshape(self.shape(x.shape))

    def narrowed(self, features: int) -> Layer:
        return replace(self, units=features)

    def _inputs(self, x: Shape) -> int:
        return x[1] if self.per_pixel else math.prod(x[self.axis :])
