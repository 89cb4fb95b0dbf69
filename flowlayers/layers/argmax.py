"""The places of the largest values."""

from __future__ import annotations

from typing import Any, ClassVar

import numpy as np

from flowlayers.layers import validation
from flowlayers.layers.call import Call
from flowlayers.layers.layer import Layer, register
from flowlayers.tensor.shapes import Shape, resized
from flowlayers.tensor.tensor import Tensor, as_tensor

MOST_PLACES = 1024
"""Each place takes its own pass over the input."""


@register
class ArgMax(Layer):
    """The index of the largest value along `axis`, as a whole number. Of equal values, the first wins.

    The axis is dropped, unless `top_k` is given. It then holds the indices of that many values, the largest first.
    """

    axis: int = 1
    top_k: int | None = None

    separable: ClassVar[tuple[int, ...]] = (0,)

    def shape(self, x: Shape) -> Shape:
        axis = validation.axis_of(x, self.axis)
        validation.require(axis > 0, "works within each record, so axis cannot be that of the batch")
        if self.top_k is None:
            return (*x[:axis], *x[axis + 1 :])
        return resized(x, axis, checked_top_k(self.top_k, x[axis]))

    def forward(self, call: Call, x: Tensor) -> Tensor:
        return x.argmax(self.axis) if self.top_k is None else largest_places(x, self.axis % x.ndim, self.top_k)


def checked_top_k(top_k: int, size: int) -> int:
    validation.whole("top_k", top_k, most=MOST_PLACES)
    validation.require(top_k <= size, f"top_k is {top_k}, of {size} values")
    return top_k


def largest_places(x: Any, axis: int, count: int) -> Any:
    """The indices of the `count` largest values along `axis`, in falling order of value. NaN counts as the largest."""
    size = x.shape[axis]
    places = as_tensor(np.arange(size).reshape(resized((1,) * x.ndim, axis, size)))
    found, is_left = [x.argmax(axis, keepdims=True)], True
    while len(found) < count:
        is_left = is_left & (places != found[-1])
        largest = np.where(is_left, x, -np.inf).max(axis, keepdims=True)
        found.append(np.where(is_left & ((x == largest) | np.isnan(x)), places, size).min(axis, keepdims=True))
    return np.concatenate(found, axis)
