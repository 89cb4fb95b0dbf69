"""The loss that any value can be."""

from __future__ import annotations

from typing import Any, ClassVar

from flowlayers.layers.call import Call
from flowlayers.layers.layer import register
from flowlayers.layers.loss import Loss
from flowlayers.tensor.shapes import Shape
from flowlayers.tensor.tensor import Tensor


@register
class SumLoss(Loss):
    """Σx, over the whole batch. It makes a loss of any value that other layers compute."""

    takes: ClassVar[tuple[int, int | None]] = (1, 1)
    separable: ClassVar[tuple[int, ...]] = (0,)

    def shape(self, x: Shape) -> Shape:
        return ()

    def value(self, call: Call, x: Tensor) -> Any:
        return x.sum() if x.ndim else x

    def gradient(self, call: Call, x: Tensor) -> list[Any]:
        return [call.program.full(x.shape, 1.0)]

    def hessian(self, call: Call, x: Tensor) -> list[Any]:
        return [call.program.full(x.shape, 0.0)]
