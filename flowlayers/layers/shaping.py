"""Layers that reshape, reorder, cut and join. Values are in NCHW order, however they lie in memory."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from flowlayers.layers import validation
from flowlayers.layers.call import Call
from flowlayers.layers.layer import Layer, Span, register
from flowlayers.tensor.shapes import Shape, resized
from flowlayers.tensor.tensor import Tensor


class _Reshaping(Layer):
    separable: ClassVar[tuple[int, ...]] = (0,)

    def forward(self, call: Call, x: Tensor) -> Tensor:
        return x.reshape(*self.shape(x.shape))


@register
class Flatten(_Reshaping):
    """Merges the axes from `axis` to `end_axis`, both included."""

    axis: int = 1
    end_axis: int = -1

    def shape(self, x: Shape) -> Shape:
        first, last = validation.axis_of(x, self.axis), validation.axis_of(x, self.end_axis)
        validation.require(first <= last, f"axis {self.axis} comes after end_axis {self.end_axis}")
        return (*x[:first], math.prod(x[first : last + 1]), *x[last + 1 :])


@register
class Reshape(_Reshaping):
    """`sizes` has every axis, the batch too. A 0 keeps the input's size on that axis, and one -1 takes what is left."""

    sizes: tuple[int, ...]

    def shape(self, x: Shape) -> Shape:
        validation.require(
            len(self.sizes) <= validation.MOST_AXES, f"sizes has over {validation.MOST_AXES} axes, the limit"
        )
        sizes = [validation.whole("each size", size, -1) for size in self.sizes]
        validation.require(sizes.count(-1) <= 1 and 0 not in sizes[len(x) :], f"{self.sizes} leaves a size open")
        sizes = [size or x[axis] for axis, size in enumerate(sizes)]
        shape = tuple(math.prod(x) // -math.prod(sizes) if size == -1 else size for size in sizes)
        validation.require(math.prod(shape) == math.prod(x), f"cannot lay {math.prod(x)} values out as {self.sizes}")
        return shape


@register
class Permute(Layer):
    """Reorders the axes: axis k of the output is `axes[k]` of the input. `axes` has every axis, the batch too."""

    axes: tuple[int, ...]

    separable: ClassVar[tuple[int, ...]] = (0, 1)

    def shape(self, x: Shape) -> Shape:
        is_list = isinstance(self.axes, Sequence) or np.ndim(self.axes) == 1
        order = [validation.axis_of(x, axis) for axis in self.axes] if is_list else []
        fits = sorted(order) == list(range(len(x)))
        validation.require(fits, f"axes must name each of the input's {len(x)} axes once, but is {self.axes}")
        return tuple(x[axis] for axis in order)

    def forward(self, call: Call, x: Tensor) -> Tensor:
        return x.transpose(self.axes)


@register
class Slice(Layer):
    """Cuts `axis` into equal `parts`, or before each of the rising `points`. The parts are views, not copies."""

    parts: int | None = None
    points: tuple[int, ...] | None = None
    axis: int = 1

    separable: ClassVar[tuple[int, ...]] = (0, 1)

    @property
    def gives(self) -> int:
        label = self.name or "Slice"
        validation.require((self.parts is None) != (self.points is None), f"{label}: takes either parts or points")
        parts = self.parts if self.points is None else len(self.points) + 1
        return validation.whole(f"{label}: parts", parts, most=validation.MOST_OUTPUTS)

    def shape(self, x: Shape) -> list[Shape]:
        axis = validation.axis_of(x, self.axis)
        return [resized(x, axis, stop - start) for start, stop in self._bounds(x)]

    def forward(self, call: Call, x: Tensor) -> list[Tensor]:
        return [x.along(self.axis, start, stop) for start, stop in self._bounds(x.shape)]

    def _bounds(self, x: Shape) -> list[Span]:
        size = x[self.axis]
        hint = "; for the batch axis, give fl.Input a batch_size" if self.axis % len(x) == 0 else ""
        if self.points is None:
            validation.require(size % self.gives == 0, f"cannot cut {size} into {self.parts} equal parts{hint}")
            return list(itertools.pairwise(range(0, size + 1, size // self.gives)))
        bounds = list(itertools.pairwise((0, *(validation.whole("each point", point) for point in self.points), size)))
        rising = all(start < stop for start, stop in bounds)
        validation.require(rising, f"points {self.points} must rise, and stay under {size}{hint}")
        return bounds


@register
class Concat(Layer):
    """Joins the inputs along `axis`."""

    axis: int = 1

    takes: ClassVar[tuple[int, int | None]] = (1, None)
    separable: ClassVar[tuple[int, ...]] = (0, 1)

    def shape(self, *shapes: Shape) -> Shape:
        axis = validation.axis_of(shapes[0], self.axis)
        others = {(len(shape), shape[:axis], shape[axis + 1 :]) for shape in shapes}
        validation.require(len(others) == 1, f"expects inputs that differ only along axis {axis}")
        return resized(shapes[0], axis, sum(shape[axis] for shape in shapes))

    def forward(self, call: Call, *inputs: Any) -> Any:
        return np.concatenate(inputs, self.axis)
