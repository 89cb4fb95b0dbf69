"""Convolution and pooling, over any number of axes. The kernels have two, so one is added or several are merged."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from flowlayers.layers import validation
from flowlayers.onnx_import.operators.table import Context, Flag, Ints, operator
from flowlayers.onnx_import.operators.values import Value, check_table, per_channel, root, sliced
from flowlayers.tensor.graph import active_tape
from flowlayers.tensor.image_ops import (
    MOST_CHOICES,
    AxisWeights,
    Convolution,
    MaxPool,
    PixelMatrix,
    Resample,
    TransposedConvolution,
    Windows,
)
from flowlayers.tensor.shapes import Shape
from flowlayers.tensor.tensor import placeholder

Divisor = Literal["none", "inside", "padded", "kernel"]
"""The positions of a window by whose count a sum is divided: those in the image, in the padded image, or all."""
AutoPad = Literal["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]
MOST_READS = 2**28
"""The most entries in the table of which input pixels each output pixel reads."""
_DEEPEST_KERNEL = 256


@dataclass(frozen=True)
class _Axis:
    """How windows lie along one axis of `size`, with the padding `before` and `after` it."""

    size: int
    kernel: int
    stride: int
    dilation: int
    before: int
    after: int
    rounds_up: bool = False

    @property
    def extent(self) -> int:
        return self.dilation * (self.kernel - 1) + 1

    @property
    def starts(self) -> range:
        """When rounding up, a last window may hang over the padding, as long as it starts inside the image."""
        last = self.size + self.after - self.extent
        if self.rounds_up:
            last = max(last, min(last + self.stride - 1, self.size - 1))
        validation.require(last >= -self.before, f"a kernel that spans {self.extent} leaves no output")
        return range(-self.before, last + 1, self.stride)

    def padded_by(self, total: int, auto_pad: AutoPad) -> _Axis:
        before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
        return replace(self, before=before, after=total - before)

    def weights(self, divisor: Divisor) -> AxisWeights:
        """Each window's positions inside the image. The weights are 1, or 1 over a count of its positions."""
        windows = []
        for start in self.starts:
            taps = range(start, min(start + self.extent, self.size + self.after), self.dilation)
            inside = range(start if start >= 0 else start % self.dilation, min(taps.stop, self.size), self.dilation)
            validation.require(bool(inside) or divisor in ("padded", "kernel"), "a window lies wholly in the padding")
            count = {"none": 1, "inside": len(inside), "padded": max(len(taps), 1), "kernel": self.kernel}[divisor]
            windows.append(dict.fromkeys(inside, 1 / count))
        return windows


_ONE = _Axis(1, 1, 1, 1, 0, 0)


def _axes(sizes: Shape, kernel: Ints, strides: Ints, dilations: Ints, pads: Ints) -> list[_Axis]:
    rank = len(sizes)
    strides, dilations, pads = strides or (1,) * rank, dilations or (1,) * rank, pads or (0,) * 2 * rank
    fits = rank > 0 and len(kernel) == len(strides) == len(dilations) == rank and len(pads) == 2 * rank
    validation.require(fits, f"its kernel, strides, dilations and pads must be for {rank} axes")
    for name, values in {"kernel": kernel, "strides": strides, "dilations": dilations, "pads": pads}.items():
        for value in values:
            validation.whole(name, value, least=0 if name == "pads" else 1)
    return list(map(_Axis, sizes, kernel, strides, dilations, pads[:rank], pads[rank:]))


def _auto_padded(axes: list[_Axis], auto_pad: AutoPad) -> list[_Axis]:
    if auto_pad == "NOTSET":
        return axes
    validation.require(not any(axis.before or axis.after for axis in axes), "takes either pads or auto_pad")
    if auto_pad == "VALID":
        return axes
    totals = [(axis.size - 1) // axis.stride * axis.stride + axis.extent - axis.size for axis in axes]
    return [axis.padded_by(max(total, 0), auto_pad) for axis, total in zip(axes, totals, strict=True)]


def _windows(rows: _Axis, columns: _Axis, pad: tuple[int, int], groups: int) -> Windows:
    kernel, stride = (rows.kernel, columns.kernel), (rows.stride, columns.stride)
    return Windows(kernel, stride, pad, (rows.dilation, columns.dilation), groups)


def _check_weight(x: Value, weight: Value, kernel_shape: Ints, channels: int, group: int) -> None:
    fits = weight.ndim == x.ndim > 2 and x.shape[1] == channels and weight.shape[0] % group == 0 and weight.size > 0
    validation.require(fits, f"the weight does not fit the input in {group} groups")
    validation.require(kernel_shape in ((), weight.shape[2:]), f"kernel_shape is {kernel_shape}, unlike the weight")
    validation.require(math.prod(weight.shape[2:-2]) <= _DEEPEST_KERNEL, "its kernel is too deep")


@operator("Conv", folds=False)
def _conv(
    x: Value,
    weight: Value,
    bias: Value = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    _check_weight(x, weight, kernel_shape, weight.shape[1] * group, validation.whole("group", group))
    validation.require(bias is None or bias.shape == weight.shape[:1], "expects a bias for each filter")
    axes = _auto_padded(_axes(x.shape[2:], weight.shape[2:], strides, dilations, pads), auto_pad)
    return _convolved(x.astype(float), weight.astype(float), [] if bias is None else [bias.astype(float)], axes, group)


def _convolved(x: Value, weight: Value, bias: list[Value], axes: Sequence[_Axis], group: int) -> Value:
    counts = [len(axis.starts) for axis in axes]
    if len(axes) == 1:
        return _convolved(x[:, :, None], weight[:, :, None], bias, [_ONE, *axes], group)[:, :, 0]
    if len(axes) == 2:
        down, across = (min(axis.before, axis.after) for axis in axes)
        uneven = [(axis.before - even, axis.after - even) for axis, even in zip(axes, (down, across), strict=True)]
        x = np.pad(x, [(0, 0), (0, 0), *uneven]) if np.any(uneven) else x
        return x.apply(Convolution(_windows(axes[0], axes[1], (down, across), group)), weight, *bias)
    # Each tap along the first axis is a convolution over the others, with that axis as a part of the batch.
    depth, *others = axes
    x = np.pad(x, [(0, 0), (0, 0), (depth.before, depth.after)] + [(0, 0)] * len(others))
    terms = []
    for tap in range(depth.kernel):
        planes = sliced(sliced(x, 2, tap * depth.dilation, None, depth.stride), 2, 0, counts[0])
        batch = planes.swapaxes(1, 2).reshape(-1, x.shape[1], *x.shape[3:])
        terms.append(_convolved(batch, weight[:, :, tap], [] if tap else bias, others, group))
    return functools.reduce(np.add, terms).reshape(x.shape[0], counts[0], -1, *counts[1:]).swapaxes(1, 2)


@operator("ConvTranspose", folds=False)
def _conv_transpose(
    x: Value,
    weight: Value,
    bias: Value = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    output_padding: Ints = (),
    output_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    _check_weight(x, weight, kernel_shape, weight.shape[0], validation.whole("group", group))
    axes = _axes(x.shape[2:], weight.shape[2:], strides, dilations, pads)
    extras = output_padding or (0,) * len(axes)
    if not output_shape and auto_pad.startswith("SAME"):
        output_shape = tuple(axis.size * axis.stride for axis in axes)
    fits = len(extras) == len(axes) and (not output_shape or len(output_shape) in (len(axes), x.ndim))
    validation.require(fits, f"output_padding and output_shape must be for {len(axes)} axes")
    # From here on, `before` and `after` are what is cut from the full result. A negative one adds zeros.
    for number, (axis, extra) in enumerate(zip(axes, extras, strict=True)):
        if output_shape:
            total = _full_size(axis) + extra - output_shape[number - len(axes)]
            axis = axis.padded_by(total, auto_pad) if total >= 0 else replace(axis, before=0, after=total)
        axes[number] = axis = replace(axis, after=axis.after - validation.whole("output_padding", extra, 0))
        validation.require(_full_size(axis) > axis.before + axis.after, "its pads leave no output")
    y = _deconvolved(x.astype(float), weight.astype(float), axes, group)
    return y if bias is None else y + per_channel(bias, y)


def _full_size(axis: _Axis) -> int:
    return axis.stride * (axis.size - 1) + axis.extent


def _cut(y: Value, axis: int, before: int, after: int) -> Value:
    if after < 0:
        y = np.pad(y, [(0, -after if each == axis else 0) for each in range(y.ndim)])
    return sliced(y, axis, before, y.shape[axis] - max(after, 0))


def _deconvolved(x: Value, weight: Value, axes: Sequence[_Axis], group: int) -> Value:
    if len(axes) == 1:
        return _deconvolved(x[:, :, None], weight[:, :, None], [_ONE, *axes], group)[:, :, 0]
    if len(axes) == 2:
        # The operation pads both sides alike, and then gives any size from which a Convolution leads back to x's.
        if all(0 <= axis.before - axis.after < axis.stride for axis in axes):
            windows = _windows(axes[0], axes[1], (axes[0].before, axes[1].before), group)
            size = tuple(_full_size(axis) - axis.before - axis.after for axis in axes)
            return x.apply(TransposedConvolution(windows, size), weight)
        windows = _windows(axes[0], axes[1], (0, 0), group)
        y = x.apply(TransposedConvolution(windows, tuple(map(_full_size, axes))), weight)
        return _cut(_cut(y, 2, axes[0].before, axes[0].after), 3, axes[1].before, axes[1].after)
    depth, *others = axes
    batch, terms = x.swapaxes(1, 2).reshape(-1, x.shape[1], *x.shape[3:]), []
    for tap in range(depth.kernel):
        planes = _deconvolved(batch, weight[:, :, tap], others, group)
        term = np.zeros_like(np.broadcast_to(planes[0], (x.shape[0], _full_size(depth), *planes.shape[1:])))
        start = tap * depth.dilation
        term[:, start : start + depth.size * depth.stride : depth.stride] = planes.reshape(
            x.shape[0], depth.size, *planes.shape[1:]
        )
        terms.append(term)
    return _cut(functools.reduce(np.add, terms).swapaxes(1, 2), 2, depth.before, depth.after)


def pixel_matrix(sizes: Shape, weights: Sequence[AxisWeights]) -> PixelMatrix:
    """The matrix for `weights` along each axis of `sizes`. All axes but the last count together as the rows."""
    rows: AxisWeights = [{0: 1.0}]
    for size, axis in zip(sizes[:-1], weights[:-1], strict=True):
        rows = [
            {i * size + j: a * b for i, a in outer.items() for j, b in inner.items()}
            for outer in rows
            for inner in axis
        ]
    return PixelMatrix.separable((math.prod(sizes[:-1]), sizes[-1]), rows, weights[-1])


def as_planes(x: Value) -> Value:
    """(N, C, ...) as the images that `pixel_matrix` takes."""
    return x.astype(float).reshape(*x.shape[:2], math.prod(x.shape[2:-1]), x.shape[-1])


def check_reads(reads: Sequence[int]) -> None:
    """`reads` has the number of entries for each axis."""
    check_table(max(math.prod(reads[:-1]), reads[-1]))
    validation.require(math.prod(reads) <= MOST_READS, f"its windows together read over {MOST_READS:,} pixels")


def _pool_axes(
    x: Value, kernel: Ints, strides: Ints, dilations: Ints, pads: Ints, auto_pad: AutoPad, ceil_mode: int
) -> tuple[list[_Axis], Shape]:
    """Returns the axes, and the shape of the result."""
    axes = _auto_padded(_axes(x.shape[2:], kernel, strides, dilations, pads), auto_pad)
    axes = [replace(axis, rounds_up=bool(ceil_mode) and auto_pad == "NOTSET") for axis in axes]
    check_reads([len(axis.starts) * min(axis.kernel, axis.size) for axis in axes])
    return axes, (*x.shape[:2], *(len(axis.starts) for axis in axes))


def _summed(x: Value, axes: Sequence[_Axis], shape: Shape, divisor: Divisor) -> Value:
    if active_tape().shapes_only:  # The table can be large, and is made only for a plan.
        return placeholder("", shape)
    matrix = pixel_matrix(x.shape[2:], [axis.weights(divisor) for axis in axes])
    return as_planes(x).apply(Resample(matrix)).reshape(shape)


@operator("AveragePool", folds=False)
def _average_pool(
    x: Value,
    *,
    kernel_shape: Ints,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: Flag = 0,
    count_include_pad: Flag = 0,
    dilations: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    """The standard does not say whether `count_include_pad` counts what `ceil_mode` lets hang over the padding.

    PyTorch and onnxruntime do not count it, so models are trained and run that way. ONNX's reference does. It is
    followed for dilated windows, which PyTorch does not have.
    """
    axes, shape = _pool_axes(x, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    with_padding: Divisor = "kernel" if max(dilations, default=1) > 1 else "padded"
    return _summed(x, axes, shape, with_padding if count_include_pad else "inside")


@operator("LpPool", since=2, folds=False)
def _lp_pool(
    x: Value,
    *,
    kernel_shape: Ints,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: Flag = 0,
    dilations: Ints = (),
    p: int = 2,
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    axes, shape = _pool_axes(x, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    return root(_summed(abs(x) ** p, axes, shape, "none"), p)


@operator("MaxPool", gives=2, folds=False)
def _max_pool(
    x: Value,
    *,
    kernel_shape: Ints,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: Flag = 0,
    dilations: Ints = (),
    pads: Ints = (),
    storage_order: Flag = 0,
    strides: Ints = (),
    context: Context,
) -> Value:
    """The second output has the place of each maximum in the flat input."""
    axes, shape = _pool_axes(x, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    sizes, wants_places = x.shape[2:], any(context.outputs[1:])
    is_exact = not wants_places or math.prod(sizes) <= MOST_CHOICES
    validation.require(is_exact, f"gives indices only for images of at most {MOST_CHOICES:,} pixels")
    if active_tape().shapes_only:
        return placeholder("", shape, x.dtype), placeholder("", shape).astype(int)
    pooled = as_planes(x).apply(MaxPool(pixel_matrix(sizes, [axis.weights("none") for axis in axes])))
    y = pooled.item_of(0, pooled.shape).reshape(shape).astype(x.dtype)
    if not wants_places:
        return y
    places = pooled.item_of(1, pooled.shape).reshape(shape).astype(int)
    if storage_order:  # The first axis of an image then varies fastest.
        along = [places // math.prod(sizes[axis + 1 :]) % size for axis, size in enumerate(sizes)]
        places = sum(place * math.prod(sizes[:axis]) for axis, place in enumerate(along))
    planes = np.arange(math.prod(shape[:2])).reshape(shape[:2] + (1,) * len(sizes))
    return y, places + planes * math.prod(sizes)


@operator("GlobalAveragePool")
def _global_average_pool(x: Value) -> Value:
    return x.mean(tuple(range(2, x.ndim)), keepdims=True)


@operator("GlobalMaxPool")
def _global_max_pool(x: Value) -> Value:
    return x.max(tuple(range(2, x.ndim)), keepdims=True)


@operator("GlobalLpPool", since=2)
def _global_lp_pool(x: Value, *, p: int = 2) -> Value:
    return root((abs(x) ** p).sum(tuple(range(2, x.ndim)), keepdims=True), p)
