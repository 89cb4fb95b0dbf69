"""Layers that lay a learned kernel over images."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any

import numpy as np

from flowlayers.layers import validation
from flowlayers.layers.call import Call
from flowlayers.layers.elementwise import per_channel
from flowlayers.layers.layer import Layer, Span, derive, register
from flowlayers.layers.linear import Linear
from flowlayers.layers.parameter import Constant, Slot, Xavier
from flowlayers.layers.validation import Size
from flowlayers.tensor import image_ops
from flowlayers.tensor.image_ops import Windows, as_images
from flowlayers.tensor.shapes import Shape
from flowlayers.tensor.tensor import Tensor


class _Windowed(Linear):
    filters: int
    kernel: Size
    stride: Size = 1
    pad: Size = 0
    dilation: Size = 1
    groups: int = 1

    def shape(self, x: Shape) -> Shape:
        validation.images(x)
        filters, size = validation.whole("filters", self.filters), self._size(x[2:])
        divides = x[1] % self.groups == 0 and filters % self.groups == 0
        validation.require(
            divides, f"groups ({self.groups}) must divide the filters ({filters}) and the input channels"
        )
        reach = "x".join(map(str, windows_of(self).extent))
        validation.require(min(size) > 0, f"a kernel that spans {reach}, with pad {self.pad}, leaves no output")
        return (x[0], filters, *size)

    def narrowed(self, features: int) -> Layer | None:
        return replace(self, filters=features) if self.groups == 1 else None

    def reach(self, axis: int, span: Span, source: Shape, result: Shape) -> Span:
        windows = windows_of(self)
        stride, pad, reach = windows.stride[axis], windows.pad[axis], windows.extent[axis]
        return span[0] * stride - pad, span[1] * stride - pad + reach - 1

    def _size(self, size: Shape) -> Shape:
        return windows_of(self).count(size)


def windows_of(layer: _Windowed) -> Windows:
    kernel, stride, dilation = (
        validation.pair(name, getattr(layer, name)) for name in ("kernel", "stride", "dilation")
    )
    return Windows(
        kernel, stride, validation.pair("pad", layer.pad, 0), dilation, validation.whole("groups", layer.groups)
    )


@register
class Convolution(_Windowed):
    """Cross-correlation of (N, C, H, W) with a weight (filters, C / groups, kernel height, kernel width), plus a bias.

    A `table` lists, for each filter, the input channels that it is connected to. The other weights stay zero.
    """

    table: tuple[tuple[int, ...], ...] | None = None

    def shape(self, x: Shape) -> Shape:
        shape = super().shape(x)
        if self.table is not None:
            validation.require(self.groups == 1, "takes a table or groups, not both")
            validation.require(
                len(self.table) == self.filters, f"the table needs a row for each of {self.filters} filters"
            )
            # The mask has an entry for each filter and channel, and is made before any weights are looked at.
            validation.whole("with a table, filters times channels", self.filters * x[1], most=2**26)
            for number, row in enumerate(self.table):
                known = len(row) > 0 and all(validation.is_whole(channel) and 0 <= channel < x[1] for channel in row)
                validation.require(known, f"row {number} of the table, {row}, must name channels from 0 to {x[1] - 1}")
                validation.require(
                    len(set(row)) == len(row), f"row {number} of the table, {row}, names a channel twice"
                )
        return shape

    def slots(self, x: Shape) -> dict[str, Slot]:
        mask = self._mask(x[1])
        weight = Slot((self.filters, x[1] // self.groups, *windows_of(self).kernel), Xavier(), mask=mask)
        return {"weight": weight, "bias": Slot((self.filters,), Constant(0))}

    def forward(self, call: Call, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if self.table is not None:
            weight = weight * self._mask(weight.shape[1])
        return x.astype(float).apply(image_ops.Convolution(windows_of(self)), weight, *([] if bias is None else [bias]))

    def narrowed(self, features: int) -> Layer | None:
        return super().narrowed(features) if self.table is None else None

    def _mask(self, channels: int) -> np.ndarray | None:
        if self.table is None:
            return None
        mask = np.zeros((len(self.table), channels, 1, 1), bool)
        for number, row in enumerate(self.table):
            mask[number, list(row)] = True
        return mask


@register
class Deconvolution(_Windowed):
    """The transpose of a Convolution, plus a bias. The weight is (C, filters / groups, kernel height, kernel width).

    Each side of the output is stride·(side - 1) + dilation·(kernel - 1) + 1 - 2·pad.
    """

    def slots(self, x: Shape) -> dict[str, Slot]:
        weight = Slot((x[1], self.filters // self.groups, *windows_of(self).kernel), Xavier(), units=(1,))
        return {"weight": weight, "bias": Slot((self.filters,), Constant(0))}

    def forward(self, call: Call, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        y = x.astype(float).apply(image_ops.TransposedConvolution(windows_of(self), self._size(x.shape[2:])), weight)
        return y if bias is None else y + per_channel(bias, y)

    def reach(self, axis: int, span: Span, source: Shape, result: Shape) -> Span:
        windows = windows_of(self)
        stride, pad, reach = windows.stride[axis], windows.pad[axis], windows.extent[axis]
        return -((reach - 1 - pad - span[0]) // stride), (span[1] + pad) // stride

    def _size(self, size: Shape) -> Shape:
        windows = windows_of(self)
        return tuple(windows.stride[k] * (size[k] - 1) + windows.extent[k] - 2 * windows.pad[k] for k in (0, 1))


@register
class LocallyConnected(_Windowed):
    """A Convolution with its own weights at each output position.

    The weight is (height, width, filters, C / groups, kernel height, kernel width), the bias (filters, height, width).
    """

    def slots(self, x: Shape) -> dict[str, Slot]:
        size = self._size(x[2:])
        weight = Slot((*size, self.filters, x[1] // self.groups, *windows_of(self).kernel), Xavier(), units=(0, 1, 2))
        return {"weight": weight, "bias": Slot((self.filters, *size), Constant(0))}

    def forward(self, call: Call, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        by_group = weight.reshape(*weight.shape[:2], self.groups, -1, *weight.shape[3:])
        y = as_images(np.einsum("nhwgijc,hwgfcij->nhwgf", windows_of(self).unfold(x.astype(float)), by_group))
        return y if bias is None else y + bias

    def curvature(self, call: Call, h: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
        """Each entry of the Jacobian is one weight or one input, so this is the gradient with those squared."""
        forward = functools.partial(LocallyConnected.forward, self, call)
        return derive(forward, "backward", h, [x * x, weight * weight, bias], {})
