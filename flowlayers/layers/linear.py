"""The fully connected layer, the base that it shares with convolutions, and the product of two inputs."""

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


@register
class MatMul(Layer):
    """a @ b: (..., I, K) and (..., K, J) give (..., I, J). Among the leading axes, one of size 1 is broadcast."""

    takes: ClassVar[tuple[int, int | None]] = (2, 2)
    separable: ClassVar[tuple[int, ...]] = (0,)

    def shape(self, a: Shape, b: Shape) -> Shape:
        validation.require(len(a) == len(b) >= 2, "expects inputs with the same number of axes, and at least two")
        validation.require(a[-1] == b[-2], f"cannot multiply rows of {a[-1]} values by columns of {b[-2]}")
        leading = list(zip(a[:-2], b[:-2], strict=True))
        fits = all(min(sizes) in (1, max(sizes)) for sizes in leading)
        validation.require(fits, "expects equal sizes, or 1, on each axis before the last two")
        return (*map(max, leading), a[-2], b[-1])

    def forward(self, call: Call, a: Tensor, b: Tensor) -> Tensor:
        return a @ b
