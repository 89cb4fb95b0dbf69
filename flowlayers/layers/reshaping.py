"""The same values, in NCHW order, under another shape."""

from __future__ import annotations

import math
from typing import ClassVar

from flowlayers.layers import checks
from flowlayers.layers.call import Call
from flowlayers.layers.layer import Layer, register
from flowlayers.tensor.shapes import Shape
from flowlayers.tensor.tensor import Tensor


class _Reshaping(Layer):
    separable: ClassVar[tuple[int, ...]] = (0,)

    def forward(self, call: Call, x: Tensor) -> Tensor:
        return x.reshape(*self.shape(x.shape))

    def backward(self, call: Call, dy: Tensor, x: Tensor) -> Tensor:
        return dy.reshape(*x.shape)

    curvature = backward


@register
class Flatten(_Reshaping):
    """Merges the axes from `axis` to `end_axis`, both included."""

    axis: int = 1
    end_axis: int = -1

    def shape(self, x: Shape) -> Shape:
        first, last = checks.axis_of(x, self.axis), checks.axis_of(x, self.end_axis)
        checks.require(first <= last, f"axis {self.axis} comes after end_axis {self.end_axis}")
        return (*x[:first], math.prod(x[first : last + 1]), *x[last + 1 :])


@register
class Reshape(_Reshaping):
    """`sizes` has every axis, the batch too. A 0 keeps the input's size on that axis, and one -1 takes what is left."""

    sizes: tuple[int, ...]

    def shape(self, x: Shape) -> Shape:
        checks.require(len(self.sizes) <= checks.MOST_AXES, f"sizes has over {checks.MOST_AXES} axes, the limit")
        sizes = [checks.whole("each size", size, -1) for size in self.sizes]
        checks.require(sizes.count(-1) <= 1 and 0 not in sizes[len(x) :], f"{self.sizes} leaves a size open")
        sizes = [size or x[axis] for axis, size in enumerate(sizes)]
        shape = tuple(math.prod(x) // -math.prod(sizes) if size == -1 else size for size in sizes)
        checks.require(math.prod(shape) == math.prod(x), f"cannot lay {math.prod(x)} values out as {self.sizes}")
        return shape
