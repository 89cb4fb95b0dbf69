"""Elementwise layers of several inputs. The inputs have the same number of axes; an axis of size 1 is broadcast."""

from __future__ import annotations

import functools
import operator
from typing import Any, ClassVar

import numpy as np

from flowlayers.layers import checks
from flowlayers.layers.call import Call
from flowlayers.layers.layer import Layer, register
from flowlayers.tensor.shapes import Shape
from flowlayers.tensor.tensor import Tensor


class _Combination(Layer):
    takes: ClassVar[tuple[int, int | None]] = (2, None)
    separable: ClassVar[tuple[int, ...]] = (0, 1)

    def _slopes(self, *inputs: Any) -> list[Any]:
        raise NotImplementedError

    def shape(self, *shapes: Shape) -> Shape:
        checks.require(len(set(map(len, shapes))) == 1, "expects inputs with the same number of axes")
        sizes = list(zip(*shapes, strict=True))
        checks.require(all(set(axis) <= {1, max(axis)} for axis in sizes), "expects equal sizes, or 1, on each axis")
        return tuple(map(max, sizes))

    def backward(self, call: Call, dy: Tensor, *inputs: Tensor) -> list[Tensor]:
        return [_times(dy, slope).sum_to(x.shape) for x, slope in zip(inputs, self._slopes(*inputs), strict=True)]

    def curvature(self, call: Call, h: Tensor, *inputs: Tensor) -> list[Tensor]:
        return [_times(h, slope**2).sum_to(x.shape) for x, slope in zip(inputs, self._slopes(*inputs), strict=True)]


def _times(x: Tensor, factor: Any) -> Tensor:
    return x if not isinstance(factor, Tensor) and factor == 1 else x * factor


@register
class Add(_Combination):
    """The sum of the inputs, each times its coefficient if `coefficients` are given."""

    coefficients: tuple[float, ...] | None = None

    def shape(self, *shapes: Shape) -> Shape:
        checks.require(len(self._slopes(*shapes)) == len(shapes), "expects one coefficient for each input")
        for coefficient in self._slopes(*shapes):
            checks.number("each coefficient", coefficient)
        return super().shape(*shapes)

    def forward(self, call: Call, *inputs: Tensor) -> Tensor:
        return functools.reduce(operator.add, map(_times, inputs, self._slopes(*inputs)))

    def _slopes(self, *inputs: Any) -> list[Any]:
        return [1] * len(inputs) if self.coefficients is None else list(self.coefficients)


@register
class Subtract(_Combination):
    """a - b."""

    takes: ClassVar[tuple[int, int | None]] = (2, 2)

    def forward(self, call: Call, a: Tensor, b: Tensor) -> Tensor:
        return a - b

    def _slopes(self, *inputs: Any) -> list[Any]:
        return [1, -1]


@register
class Multiply(_Combination):
    """The product of the inputs."""

    def forward(self, call: Call, *inputs: Tensor) -> Tensor:
        return functools.reduce(operator.mul, inputs)

    def _slopes(self, *inputs: Any) -> list[Any]:
        return [functools.reduce(operator.mul, inputs[:k] + inputs[k + 1 :]) for k in range(len(inputs))]


@register
class Maximum(_Combination):
    """The largest of the inputs. The gradient goes to the first that has it."""

    def forward(self, call: Call, *inputs: Any) -> Tensor:
        for x in inputs:
            x.stored()  # Computed twice, a tie could round two ways.
        return functools.reduce(np.maximum, inputs)

    def _slopes(self, *inputs: Any) -> list[Any]:
        best, winner = inputs[0], 0
        for k, x in enumerate(inputs[1:], 1):
            best, winner = np.maximum(best, x), np.where(x > best, k, winner)  # type: ignore[assignment]
        return [np.where(winner == k, 1, 0) for k in range(len(inputs))]
