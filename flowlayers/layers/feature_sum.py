"""Sums over groups of channels."""

from __future__ import annotations

from typing import ClassVar

from flowlayers.layers import checks
from flowlayers.layers.call import Call
from flowlayers.layers.layer import Layer, register
from flowlayers.tensor.shapes import Shape
from flowlayers.tensor.tensor import Tensor


@register
class FeatureSum(Layer):
    """Each channel becomes the sum, or the `mean`, of its group.

    Groups are runs of max(2, int(C·split)) channels; the last may be shorter.
    """

    split: float = 1.0
    mean: bool = False

    separable: ClassVar[tuple[int, ...]] = (0,)

    def shape(self, x: Shape) -> Shape:
        checks.require(0 < self.split <= 1, f"split must be above 0 and at most 1, but is {self.split}")
        checks.channels(x)
        return x

    def forward(self, call: Call, x: Tensor) -> Tensor:
        return self._spread(x, power=1)

    def backward(self, call: Call, dy: Tensor, x: Tensor) -> Tensor:
        return self._spread(dy, power=1)

    def curvature(self, call: Call, h: Tensor, x: Tensor) -> Tensor:
        return self._spread(h, power=2)

    def _spread(self, x: Tensor, power: int) -> Tensor:
        count, y = x.shape[1], x.program.empty(x.shape)
        group = max(2, int(count * self.split))
        whole = count - count % group
        for start, stop, size in ((0, whole, group), (whole, count, count - whole)):
            if stop > start:
                source, target = (each[:, start:stop].reshape(x.shape[0], -1, size, *x.shape[2:]) for each in (x, y))
                target[:] = source.sum(2, keepdims=True) * (size**-power if self.mean else 1)
        return y
