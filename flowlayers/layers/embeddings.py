"""Layers whose outputs hold learned vectors: a look-up table, and tokens that every record starts with."""

from __future__ import annotations

from typing import Any, ClassVar

import numpy as np

from flowlayers.layers import validation
from flowlayers.layers.call import Call
from flowlayers.layers.layer import Layer, Learned, register
from flowlayers.layers.parameter import Gaussian, Slot
from flowlayers.tensor.shapes import Shape, resized
from flowlayers.tensor.tensor import Tensor


@register
class Embedding(Layer):
    """weight[x]: whole numbers (N, ...) from 0 to count - 1 give rows (N, ..., size) of the weight (count, size)."""

    count: int
    size: int
    weight: Learned = True

    separable: ClassVar[tuple[int, ...]] = (0,)

    def shape(self, x: Shape) -> Shape:
        validation.whole("count", self.count)
        return (*x, validation.whole("size", self.size))

    def slots(self, x: Shape) -> dict[str, Slot]:
        return {"weight": Slot((self.count, self.size), Gaussian())}

    def forward(self, call: Call, x: Any, weight: Tensor) -> Tensor:
        # The model refuses a bad index in a batch. One that a layer computed gives NaN, and never counts from the end.
        return weight[np.where(x < 0, self.count, x)]

    def curvature(self, call: Call, h: Tensor, x: Tensor, weight: Tensor) -> Any:
        """Each derivative is 0 or 1, and so its own square."""
        return self.backward(call, h, x, weight=weight)


@register
class Prepend(Layer):
    """Puts `count` learned tokens before those of each record: (N, T, ...) gives (N, count + T, ...).

    The weight is (count, ...). One such token is a vision transformer's class token.
    """

    count: int = 1
    weight: Learned = True

    separable: ClassVar[tuple[int, ...]] = (0,)

    def shape(self, x: Shape) -> Shape:
        validation.require(len(x) >= 2, "expects tokens (N, tokens, ...)")
        return resized(x, 1, validation.whole("count", self.count) + x[1])

    def slots(self, x: Shape) -> dict[str, Slot]:
        return {"weight": Slot((self.count, *x[2:]), Gaussian(std=0.02))}

    def forward(self, call: Call, x: Any, weight: Any) -> Any:
        return np.concatenate([np.broadcast_to(weight, (x.shape[0], *weight.shape)), x], 1)

    def curvature(self, call: Call, h: Tensor, x: Tensor, weight: Tensor) -> list[Tensor]:
        return [h[:, self.count :], h[:, : self.count].sum(0)]
