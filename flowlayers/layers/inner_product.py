"""The fully connected layer."""

from __future__ import annotations

import math
from dataclasses import replace

from flowlayers.layers import checks
from flowlayers.layers.call import Call
from flowlayers.layers.initializers import Constant, Slot, Xavier
from flowlayers.layers.layer import Layer, register
from flowlayers.layers.linear import Linear
from flowlayers.tensor.shapes import Shape
from flowlayers.tensor.tensor import Tensor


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
        units = checks.whole("units", self.units)
        if self.per_pixel:
            checks.images(x)
            checks.require(self.axis == 1, "per_pixel works on the channels, so axis must be 1")
            return (x[0], units, *x[2:])
        return (*x[: checks.axis_of(x, self.axis)], units)

    def slots(self, x: Shape) -> dict[str, Slot]:
        shape = (self.units, self._inputs(x))
        weight = Slot(shape[::-1], Xavier(), units=(1,)) if self.transposed else Slot(shape, Xavier())
        return {"weight": weight, "bias": Slot((self.units,), Constant(0))}

    def forward(self, call: Call, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        rows = call.saved["rows"] = self._rows(x, self._inputs(x.shape))
        y = call.program.einsum("nk,uk->nu", rows, weight.T if self.transposed else weight, bias=bias)
        return self._shaped(y, self.shape(x.shape))

    def backward(self, call: Call, dy: Tensor, x: Tensor, weight: Tensor, bias: object = None) -> tuple[Tensor, ...]:
        rows = call.saved["rows"] if call.saved else self._rows(x, self._inputs(x.shape))
        dy = self._rows(dy, self.units)
        dx = dy @ (weight.T if self.transposed else weight)
        return self._shaped(dx, x.shape), rows.T @ dy if self.transposed else dy.T @ rows, dy.sum(0)

    def narrowed(self, features: int) -> Layer:
        return replace(self, units=features)

    def _inputs(self, x: Shape) -> int:
        return x[1] if self.per_pixel else math.prod(x[self.axis :])

    def _rows(self, x: Tensor, width: int) -> Tensor:
        return (x.transpose(0, 2, 3, 1) if self.per_pixel else x).reshape(-1, width)

    def _shaped(self, rows: Tensor, shape: Shape) -> Tensor:
        return rows.reshape(shape[0], *shape[2:], -1).transpose(0, 3, 1, 2) if self.per_pixel else rows.reshape(*shape)
