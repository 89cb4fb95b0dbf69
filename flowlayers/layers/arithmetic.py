"""Elementwise layers of several inputs. The inputs have the same number of axes; an axis of size 1 is broadcast."""

from __future__ import annotations

import functools
import operator
from typing import Any, ClassVar

import numpy as np

from flowlayers.layers import validation
from flowlayers.layers.call import Call
from flowlayers.layers.layer import Layer, register
from flowlayers.tensor.shapes import Shape
from flowlayers.tensor.tensor import Tensor


class _Combination(Layer):
    takes: ClassVar[tuple[int, int | None]] = (2, None)
    separable: ClassVar[tuple[int, ...]] = (0, 1)

    def shape(self, *shapes: Shape) -> Shape:
        validation.require(len(set(map(len, shapes))) == 1, "expects inputs with the same number of axes")
        sizes = list(zip(*shapes, strict=True))
        validation.require(
            all(set(axis) <= {1, max(axis)} for axis in sizes), "expects equal sizes, or 1, on each axis"
        )
        return tuple(map(max, sizes))


@register
class Add(_Combination):
    """The sum of the inputs, each times its coefficient if `coefficients` are given."""

    coefficients: tuple[float, ...] | None = None

    def shape(self, *shapes: Shape) -> Shape:
        if self.coefficients is not None:
            validation.require(len(self.coefficients) == len(shapes), "expects one coefficient for each input")
            for coefficient in self.coefficients:
                validation.number("each coefficient", coefficient)
        return super().shape(*shapes)

    def forward(self, call: Call, *inputs: Tensor) -> Tensor:
        terms = inputs if self.coefficients is None else map(operator.mul, inputs, self.coefficients)
        return functools.reduce(operator.add, terms)


@register
class Subtract(_Combination):
    """a - b."""

    takes: ClassVar[tuple[int, int | None]] = (2, 2)

    def forward(self, call: Call, a: Tensor, b: Tensor) -> Tensor:
        return a - b


@register
class Multiply(_Combination):
    """The product of the inputs."""

    def forward(self, call: Call, *inputs: Tensor) -> Tensor:
        return functools.reduce(operator.mul, (x.astype(float) for x in inputs))


@register
class Maximum(_Combination):
    """The largest of the inputs. The gradient goes to the first that has it."""

    def forward(self, call: Call, *inputs: Any) -> Tensor:
        return functools.reduce(lambda best, x: np.where((x > best) | np.isnan(x), x, best), inputs)


def coefficients_of(layer: Add | Subtract, count: int) -> list[float]:
    """The factor of each of so many inputs."""
    return [1, -1] if isinstance(layer, Subtract) else list(layer.coefficients or [1] * count)
