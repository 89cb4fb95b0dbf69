"""Layers that lay a learned kernel over images."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from flowlayers.compiler.convolutions import Windows
from flowlayers.layers import checks
from flowlayers.layers.call import Call
from flowlayers.layers.checks import Size
from flowlayers.layers.elementwise import per_channel
from flowlayers.layers.initializers import Constant, Slot, Xavier
from flowlayers.layers.layer import Layer, Span, register
from flowlayers.layers.linear import Linear
from flowlayers.tensor.shapes import Shape
from flowlayers.tensor.tensor import Tensor


class _Windowed(Linear):
    filters: int
    kernel: Size
    stride: Size = 1
    pad: Size = 0
    dilation: Size = 1
    groups: int = 1

    @property
    def _windows(self) -> Windows:
        kernel, stride, dilation = (checks.pair(name, getattr(self, name)) for name in ("kernel", "stride", "dilation"))
        return Windows(kernel, stride, checks.pair("pad", self.pad, 0), dilation, checks.whole("groups", self.groups))

    def shape(self, x: Shape) -> Shape:
        checks.images(x)
        filters, size = checks.whole("filters", self.filters), self._size(x[2:])
        divides = x[1] % self.groups == 0 and filters % self.groups == 0
        checks.require(divides, f"groups ({self.groups}) must divide the filters ({filters}) and the input channels")
        reach = "x".join(map(str, self._windows.reach))
        checks.require(min(size) > 0, f"a kernel that spans {reach}, with pad {self.pad}, leaves no output")
        return (x[0], filters, *size)

    def narrowed(self, features: int) -> Layer | None:
        return replace(self, filters=features) if self.groups == 1 else None

    def reach(self, axis: int, span: Span, source: Shape, result: Shape) -> Span:
        stride, pad, reach = self._windows.stride[axis], self._windows.pad[axis], self._windows.reach[axis]
        return span[0] * stride - pad, span[1] * stride - pad + reach - 1

    def _size(self, size: Shape) -> Shape:
        return self._windows.count(size)


@register
class Convolution(_Windowed):
    """Cross-correlation of (N, C, H, W) with a weight (filters, C / groups, kernel height, kernel width), plus a bias.

    A `table` lists, for each filter, the input channels that it is connected to. The other weights stay zero.
    """

    table: tuple[tuple[int, ...], ...] | None = None

    def shape(self, x: Shape) -> Shape:
        shape = super().shape(x)
        if self.table is not None:
            checks.require(self.groups == 1, "takes a table or groups, not both")
            checks.require(len(self.table) == self.filters, f"the table needs a row for each of {self.filters} filters")
            # The mask has an entry for each filter and channel, and is made before any weights are looked at.
            checks.whole("with a table, filters times channels", self.filters * x[1], most=2**26)
            for number, row in enumerate(self.table):
                known = len(row) > 0 and all(checks.is_whole(channel) and 0 <= channel < x[1] for channel in row)
                checks.require(known, f"row {number} of the table, {row}, must name channels from 0 to {x[1] - 1}")
                checks.require(len(set(row)) == len(row), f"row {number} of the table, {row}, names a channel twice")
        return shape

    def slots(self, x: Shape) -> dict[str, Slot]:
        mask = self._mask(x[1])
        weight = Slot((self.filters, x[1] // self.groups, *self._windows.kernel), Xavier(), mask=mask)
        return {"weight": weight, "bias": Slot((self.filters,), Constant(0))}

    def forward(self, call: Call, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return self._windows.convolve(x, self._connected(weight), bias)

    def backward(self, call: Call, dy: Tensor, x: Tensor, weight: Tensor, bias: object = None) -> tuple[Any, ...]:
        dx = (
            self._windows.input_gradient(dy, self._connected(weight), x.shape[2:])
            if call.needs_input_gradient
            else None
        )
        return dx, self._connected(self._windows.weight_gradient(x, dy)), dy.sum((0, 2, 3))

    def narrowed(self, features: int) -> Layer | None:
        return super().narrowed(features) if self.table is None else None

    def _mask(self, channels: int) -> np.ndarray | None:
        if self.table is None:
            return None
        mask = np.zeros((len(self.table), channels, 1, 1), bool)
        for number, row in enumerate(self.table):
            mask[number, list(row)] = True
        return mask

    def _connected(self, weight: Tensor) -> Tensor:
        return weight if self.table is None else weight * self._mask(weight.shape[1])


@register
class Deconvolution(_Windowed):
    """The transpose of a Convolution, plus a bias. The weight is (C, filters / groups, kernel height, kernel width).

    Each side of the output is stride·(side - 1) + dilation·(kernel - 1) + 1 - 2·pad.
    """

    def slots(self, x: Shape) -> dict[str, Slot]:
        weight = Slot((x[1], self.filters // self.groups, *self._windows.kernel), Xavier(), units=(1,))
        return {"weight": weight, "bias": Slot((self.filters,), Constant(0))}

    def forward(self, call: Call, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        y = self._windows.input_gradient(x, weight, self._size(x.shape[2:]))
        return y if bias is None else y + per_channel(bias, y)

    def backward(self, call: Call, dy: Tensor, x: Tensor, weight: Tensor, bias: object = None) -> tuple[Tensor, ...]:
        return self._windows.convolve(dy, weight), self._windows.weight_gradient(dy, x), dy.sum((0, 2, 3))

    def reach(self, axis: int, span: Span, source: Shape, result: Shape) -> Span:
        stride, pad, reach = self._windows.stride[axis], self._windows.pad[axis], self._windows.reach[axis]
        return -((reach - 1 - pad - span[0]) // stride), (span[1] + pad) // stride

    def _size(self, size: Shape) -> Shape:
        windows = self._windows
        return tuple(windows.stride[k] * (size[k] - 1) + windows.reach[k] - 2 * windows.pad[k] for k in (0, 1))


@register
class LocallyConnected(_Windowed):
    """A Convolution with its own weights at each output position.

    The weight is (height, width, filters, C / groups, kernel height, kernel width), the bias (filters, height, width).
    """

    def slots(self, x: Shape) -> dict[str, Slot]:
        size = self._size(x[2:])
        weight = Slot((*size, self.filters, x[1] // self.groups, *self._windows.kernel), Xavier(), units=(0, 1, 2))
        return {"weight": weight, "bias": Slot((self.filters, *size), Constant(0))}

    def forward(self, call: Call, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        pixels = call.program.einsum("nhwgijc,hwgfcij->nhwgf", self._windows.over(x), self._by_group(weight))
        y = pixels.reshape(*pixels.shape[:3], -1).transpose(0, 3, 1, 2)
        return y if bias is None else y + bias

    def backward(self, call: Call, dy: Tensor, x: Tensor, weight: Tensor, bias: object = None) -> tuple[Tensor, ...]:
        pixels = self._windows.pixels(dy)
        shares = call.program.einsum("nhwgf,hwgfcij->nhwgijc", pixels, self._by_group(weight))
        dx, windows = self._windows.blank(call.program, x.shape)
        for tap in np.ndindex(self._windows.kernel):
            index: Any = (slice(None),) * 4 + tap
            windows[index] = windows[index] + shares[index]
        gradient = call.program.einsum("nhwgf,nhwgijc->hwgfcij", pixels, self._windows.over(x))
        return dx, gradient.reshape(*weight.shape), dy.sum(0)

    def _by_group(self, weight: Tensor) -> Tensor:
        return weight.reshape(*weight.shape[:2], self.groups, -1, *weight.shape[3:])
