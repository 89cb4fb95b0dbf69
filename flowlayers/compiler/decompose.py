"""The pass that replaces composite operations by simpler ones, and chooses the algorithm for each convolution.

A direct convolution becomes a Contract over windows that are never copied. The convolutions that are left need no
padding: they are Winograd's, depthwise, or a TransposedConvolution that adds each window's share into its result.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from flowlayers.compiler import winograd
from flowlayers.compiler.device import Device
from flowlayers.tensor.elementwise import FUNCTIONS, Elementwise
from flowlayers.tensor.graph import Graph, Node
from flowlayers.tensor.image_ops import (
    Convolution,
    PixelMatrix,
    Resample,
    TransposedConvolution,
    Unfold,
    WeightGradient,
    Windows,
    as_images,
)
from flowlayers.tensor.ops import Alias, Contract, Pad
from flowlayers.tensor.shapes import Shape
from flowlayers.tensor.tensor import Tensor

LONGEST_RUN = 64
"""The most terms that a Gather adds in a row. The rounding error of a float32 sum grows with their number."""


@dataclass(frozen=True)
class Copy(Alias):
    """The same values in new memory, where the axes lie in `order`, outermost first."""

    order: Shape


def decompose(graph: Graph, device: Device, weights_are_fixed: bool = False) -> Graph:
    """With `weights_are_fixed`, work on weights alone will be done once and not for each batch."""
    convolutions = _Convolutions(device, weights_are_fixed)

    def rule(node: Node, inputs: list[Node]) -> Node | None:
        op, arguments = node.op, map(Tensor, inputs)
        if isinstance(op, Elementwise) and (definition := FUNCTIONS[op.name].definition):
            return np.broadcast_to(definition(*arguments), node.shape).node  # type: ignore[attr-defined]
        if isinstance(op, Convolution):
            return convolutions.forward(op.windows, *arguments).node
        if isinstance(op, TransposedConvolution):
            return convolutions.transposed(op.windows, op.size, *arguments).node
        if isinstance(op, WeightGradient):
            return convolutions.weight_gradient(op.windows, *arguments).node
        if isinstance(op, Resample):
            return _in_short_runs(op.matrix, *arguments).node
        return None

    return graph.rewritten(rule)


@dataclass(frozen=True)
class _Convolutions:
    device: Device
    weights_are_fixed: bool

    def forward(self, windows: Windows, x: Any, weight: Any, bias: Any = None) -> Any:
        size, biases = windows.count(x.shape[2:]), [] if bias is None else [bias]
        if _is_depthwise(windows, x.shape[1], weight.shape[0]):
            op = Convolution(replace(windows, pad=(0, 0)), "depthwise")
            return _with_border(windows, x).apply(op, _by_tap(weight), *biases)
        if self._winograd_pays(windows, x.shape, weight.shape[0], size):
            y = _padded_to_tiles(windows, x, size).apply(
                Convolution(Windows(windows.kernel), "winograd"), weight, *biases
            )
            return y[:, :, : size[0], : size[1]]
        pixels = _unfolded(windows, x).apply(Contract("nhwgijc", "gfcij", "nhwgf"), windows.by_group(weight))
        return as_images(pixels if bias is None else pixels + bias.reshape(windows.groups, -1))

    def weight_gradient(self, windows: Windows, x: Any, dy: Any) -> Any:
        if _is_depthwise(windows, x.shape[1], dy.shape[1]) and dy.size > dy.shape[1]:
            return _with_border(windows, x).apply(WeightGradient(replace(windows, pad=(0, 0)), "depthwise"), dy)
        if self._winograd_pays(windows, x.shape, dy.shape[1], dy.shape[2:]):
            op = WeightGradient(Windows(windows.kernel), "winograd")
            return _padded_to_tiles(windows, x, dy.shape[2:]).apply(op, _rounded_to_tiles(windows, dy))
        if self.device.weights_channels_last:
            gradient = windows.by_pixel(dy).apply(Contract("nhwgf", "nhwgijc", "gfijc"), _unfolded(windows, x))
            return gradient.reshape(-1, *gradient.shape[2:]).transpose(0, 3, 1, 2)
        gradient = _unfolded(windows, x).apply(Contract("nhwgijc", "nhwgf", "ijcgf"), windows.by_pixel(dy))
        return gradient.reshape(*gradient.shape[:3], -1).transpose(3, 2, 0, 1)

    def transposed(self, windows: Windows, size: Shape, dy: Any, weight: Any) -> Any:
        if _is_depthwise(windows, weight.shape[1] * windows.groups, dy.shape[1]):
            return _depthwise_transposed(windows, size, dy, weight)
        (top, left), channels = windows.pad, weight.shape[1]
        margin = (windows.extent[0] - 1 - top, windows.extent[1] - 1 - left)
        shrinks = size[0] * size[1] > self.device.max_padding_overhead * dy.shape[2] * dy.shape[3]
        if shrinks and self._winograd_pays(windows, dy.shape, channels, dy.shape[2:]):
            return _rounded_to_tiles(windows, dy).apply(TransposedConvolution(windows, size, "winograd"), weight)
        if windows.stride == (1, 1) and min(margin) >= 0 and not shrinks:
            # This is a convolution of dy with the flipped kernel, which writes each result once.
            reverse = replace(windows, pad=margin)
            if self._winograd_pays(windows, dy.shape, channels, size):
                return self.forward(reverse, dy, weight.transpose(1, 0, 2, 3)[:, :, ::-1, ::-1])
            flipped = windows.by_group(weight)[:, :, :, ::-1, ::-1]
            return as_images(_unfolded(reverse, dy).apply(Contract("nhwgijf", "gfcij", "nhwgc"), flipped))
        # Each window's share is added to the images, so nothing is multiplied by a zero.
        scatter = TransposedConvolution(replace(windows, pad=(0, 0)), (size[0] + 2 * top, size[1] + 2 * left))
        return dy.apply(scatter, weight)[:, :, top : top + size[0], left : left + size[1]]

    def _winograd_pays(self, windows: Windows, x: Shape, filters: int, size: Shape) -> bool:
        """For an input of the shape `x`, and an output of (height, width) `size`."""
        is_plain = (windows.stride, windows.dilation, windows.groups) == ((1, 1), (1, 1), 1)
        if not (is_plain and windows.kernel in ((3, 3), (4, 4), (5, 5)) and self.device.suits_winograd):
            return False
        (images, channels), side = x[:2], windows.kernel[0]
        direct = side * side * channels * filters * (images * size[0] * size[1] / 16 + 1)
        cycles = winograd.cycles(images, size, channels, filters, side, self.weights_are_fixed)
        return min(channels, filters) >= 16 and cycles < direct


def _padded(x: Any, rows: tuple[int, int], columns: tuple[int, int]) -> Any:
    return x.apply(Pad(((0, 0), (0, 0), rows, columns))) if any(rows + columns) else x


def _with_border(windows: Windows, x: Any) -> Any:
    return _padded(x, *((width, width) for width in windows.pad))


def _is_depthwise(windows: Windows, channels: int, filters: int) -> bool:
    return 1 < windows.groups == channels == filters


def _by_tap(weight: Any) -> Any:
    """A depthwise weight with the channels of each tap side by side."""
    return weight.apply(Copy((1, 2, 3, 0)))


def _depthwise_transposed(windows: Windows, size: Shape, dy: Any, weight: Any) -> Any:
    """Surrounds dy with zeros for the windows that would hang over its edges."""
    borders, pads = [], []
    for length, count, extent, stride, pad in zip(
        size, dy.shape[2:], windows.extent, windows.stride, windows.pad, strict=True
    ):
        before = max(0, (extent - 1 - pad) // stride)
        borders.append((before, max(0, (length - 1 + pad) // stride + 1 - count)))
        pads.append(pad + before * stride)
    op = TransposedConvolution(replace(windows, pad=(pads[0], pads[1])), size, "depthwise")
    return _padded(dy, *borders).apply(op, _by_tap(weight))


def _unfolded(windows: Windows, x: Any) -> Any:
    return _with_border(windows, x).apply(Unfold(replace(windows, pad=(0, 0))))


def _padded_to_tiles(windows: Windows, x: Any, size: Shape) -> Any:
    """The input with its padding, and with so much more that an output of `size` becomes whole tiles."""
    extra = [winograd.overhang(length, windows.kernel[0]) for length in size]
    return _padded(x, *((width, width + more) for width, more in zip(windows.pad, extra, strict=True)))


def _rounded_to_tiles(windows: Windows, dy: Any) -> Any:
    return _padded(dy, *((0, winograd.overhang(length, windows.kernel[0])) for length in dy.shape[2:]))


def _in_short_runs(matrix: PixelMatrix, x: Any) -> Any:
    """Takes the long sums of a Resample as a tree of short runs."""
    counts = np.bincount(matrix.targets, minlength=1)
    if counts.max() <= LONGEST_RUN:
        return x.apply(Resample(matrix))
    runs, order = -(-counts // LONGEST_RUN), np.argsort(matrix.targets, kind="stable")
    place_in_sum = np.arange(len(order)) - np.repeat(np.cumsum(counts) - counts, counts)
    run_numbers = np.repeat(np.cumsum(runs) - runs, counts) + place_in_sum // LONGEST_RUN
    # The sums of the runs are the pixels of an image with one row.
    row, owners = (1, int(runs.sum())), np.repeat(np.arange(len(runs)), runs)
    sums = x.apply(
        Resample(PixelMatrix(matrix.source_size, row, run_numbers, matrix.sources[order], matrix.weights[order]))
    )
    every = np.arange(row[1], dtype=np.int32)
    return _in_short_runs(PixelMatrix(row, matrix.target_size, owners, every, np.ones(row[1])), sums)
