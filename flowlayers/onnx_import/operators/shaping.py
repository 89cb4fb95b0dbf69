"""The operators that reshape, cut, join and pad."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Literal

import numpy as np

from flowlayers.layers import validation
from flowlayers.onnx_import.operators.indexing import gather
from flowlayers.onnx_import.operators.table import Context, Flag, Ints, operator
from flowlayers.onnx_import.operators.values import Value, alike, axes_of, ints, positions, sizes_of, sliced
from flowlayers.tensor.shapes import resized
from flowlayers.tensor.tensor import Tensor


@operator("Reshape", known=[1])
def _reshape(x: Value, shape: np.ndarray, *, allowzero: Flag = 0) -> Value:
    sizes = [size if size or allowzero else x.shape[axis] for axis, size in enumerate(ints(shape))]
    validation.require(min(sizes, default=0) >= -1, f"a size cannot be under -1, but the shape is {sizes}")
    return x.reshape(sizes)


@operator("Flatten")
def _flatten(x: Value, *, axis: int = 1) -> Value:
    validation.require(abs(axis) <= x.ndim, f"has no axis {axis} in its input")
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@operator("Squeeze")
def _squeeze(x: Value, *, axes: Ints | None = None) -> Value:
    return np.squeeze(x, axes or None)


@operator("Squeeze", since=13, known=[1])
def _squeeze_13(x: Value, axes: np.ndarray | None = None) -> Value:
    return np.squeeze(x, None if axes is None else tuple(ints(axes)))


@operator("Unsqueeze")
def _unsqueeze(x: Value, *, axes: Ints) -> Value:
    return np.expand_dims(x, axes)


@operator("Unsqueeze", since=13, known=[1])
def _unsqueeze_13(x: Value, axes: np.ndarray) -> Value:
    return np.expand_dims(x, tuple(ints(axes)))


@operator("Transpose")
def _transpose(x: Value, *, perm: Ints | None = None) -> Value:
    return np.transpose(x, perm)


@operator("Expand", known=[1])
def _expand(x: Value, shape: np.ndarray) -> Value:
    return np.broadcast_to(x, np.broadcast_shapes(x.shape, sizes_of(shape)))


@operator("Tile", known=[1])
def _tile(x: Value, repeats: np.ndarray) -> Value:
    counts = sizes_of(repeats)
    validation.require(len(counts) == x.ndim, f"expects a count for each axis, but got {counts}")
    for axis, count in enumerate(counts):
        if count != 1:
            copies = np.broadcast_to(np.expand_dims(x, axis), (*x.shape[:axis], count, *x.shape[axis:]))
            x = copies.reshape(resized(x.shape, axis, count * x.shape[axis]))
    return x


@operator("Concat", since=4)
def _concat(*parts: Value, axis: int) -> Value:
    return np.concatenate(parts, axis)


def _pieces(x: Value, axis: int, sizes: Sequence[int]) -> list[Value]:
    fits = sum(sizes) == x.shape[axis] and min(sizes) >= 0
    validation.require(fits, f"cannot split an axis of {x.shape[axis]} into {list(sizes[:16])}")
    ends = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [sliced(x, axis % x.ndim, start, stop) for start, stop in ends]


@operator("Split", since=2, gives=None)
def _split(x: Value, *, axis: int = 0, split: Ints | None = None, context: Context) -> tuple[Value, ...]:
    count = len(context.outputs)
    sizes = split or [x.shape[axis] // count] * count
    validation.require(len(sizes) == count, f"has {count} outputs, but {len(sizes)} sizes")
    return tuple(_pieces(x, axis, sizes))


@operator("Split", since=13, known=[1], gives=None)
def _split_13(x: Value, split: np.ndarray | None = None, *, axis: int = 0, context: Context) -> tuple[Value, ...]:
    return _split(x, axis=axis, split=None if split is None else tuple(ints(split)), context=context)


@operator("Split", since=18, known=[1], gives=None)
def _split_18(
    x: Value, split: np.ndarray | None = None, *, axis: int = 0, num_outputs: int | None = None, context: Context
) -> tuple[Value, ...]:
    """With `num_outputs`, the last piece may be shorter."""
    if num_outputs is not None:
        fits = split is None and num_outputs == len(context.outputs)
        validation.require(fits, "num_outputs must be the number of outputs, and cannot go with sizes")
        split = np.diff(np.minimum(np.arange(num_outputs + 1) * -(-x.shape[axis] // num_outputs), x.shape[axis]))
    return _split_13(x, split, axis=axis, context=context)


@operator("SplitToSequence", known=[1])
def _split_to_sequence(x: Value, split: np.ndarray | None = None, *, axis: int = 0, keepdims: Flag = 1) -> list[Value]:
    if split is not None and split.ndim:
        return _pieces(x, axis, ints(split))
    size = 1 if split is None else validation.whole("split", split.item())
    count, rest = divmod(x.shape[axis], size)
    validation.whole("the number of pieces", count, 0, validation.MOST_OUTPUTS)
    pieces = _pieces(x, axis, [size] * count + [rest] * bool(rest))
    return pieces if keepdims or split is not None else [np.squeeze(piece, axis) for piece in pieces]


@operator("SequenceAt", known=[1])
def _sequence_at(sequence: list[Value], position: np.ndarray) -> Value:
    validation.require(isinstance(sequence, list), "expects a sequence")
    return sequence[position.item()]


@operator("Slice", since=10, known=[1, 2, 3, 4])
def _slice(
    x: Value, starts: np.ndarray, ends: np.ndarray, axes: np.ndarray | None = None, steps: np.ndarray | None = None
) -> Value:
    chosen = axes_of(x, range(starts.size) if axes is None else ints(axes))
    strides = [1] * starts.size if steps is None else ints(steps)
    index = [slice(None)] * x.ndim
    for axis, start, end, step in zip(chosen, ints(starts), ints(ends), strides, strict=True):
        size = x.shape[axis]
        # Going backwards from before the axis, Python takes nothing, but ONNX takes the first element.
        taken = range(size)[max(start, -size) : end : step]
        step = step if len(taken) > 1 else 1
        stop = taken.start + len(taken) * step
        index[axis] = slice(taken.start, None if stop < 0 else stop, step) if taken else slice(0)
    return x[tuple(index)]


@operator("Pad", since=11, known=[1, 3], settings=[2])
def _pad(
    x: Value,
    pads: np.ndarray,
    constant_value: Value = None,
    axes: np.ndarray | None = None,
    *,
    mode: Literal["constant", "reflect", "edge", "wrap"] = "constant",
) -> Value:
    """A negative width cuts that much off."""
    chosen, listed = axes_of(x, range(x.ndim) if axes is None else ints(axes)), ints(pads)
    validation.require(len(listed) == 2 * len(chosen), f"expects two widths for each of {len(chosen)} axes")
    widths = [(0, 0)] * x.ndim
    for axis, before, after in zip(chosen, listed, listed[len(chosen) :], strict=False):
        size = before + x.shape[axis] + after
        validation.require(size >= 0, f"cuts more than all of axis {axis}")
        x = sliced(x, axis, max(0, -before), max(0, x.shape[axis] + min(0, after)))
        left = min(max(0, before), size)
        widths[axis] = (left, size - left - x.shape[axis])
    validation.fits_an_array("its output", tuple(size + sum(pair) for size, pair in zip(x.shape, widths, strict=True)))
    is_zero = constant_value is None or not (isinstance(constant_value, Tensor) or constant_value.any())
    if mode == "constant" and is_zero:
        return np.pad(x, widths) if x.ndim else x
    for axis, pair in enumerate(widths):
        if any(pair) and mode == "constant":
            x, value = alike(x, constant_value.reshape(()))
            left, right = (np.broadcast_to(value, resized(x.shape, axis, width)) for width in pair)
            x = np.concatenate([left, x, right], axis)
        elif any(pair):
            sources = positions(x.shape[axis] + sum(pair))[: x.shape[axis]]
            x = gather(x, np.pad(sources, pair, mode), axis=axis)
    return x


@operator("DepthToSpace")
def _depth_to_space(x: Value, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Value:
    (images, _, height, width), side = x.shape, validation.whole("blocksize", blocksize)
    if mode == "DCR":
        blocks = x.reshape(images, side, side, -1, height, width).transpose(0, 3, 4, 1, 5, 2)
    else:
        blocks = x.reshape(images, -1, side, side, height, width).transpose(0, 1, 4, 2, 5, 3)
    return blocks.reshape(images, -1, height * side, width * side)


@operator("SpaceToDepth")
def _space_to_depth(x: Value, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Value:
    (images, channels, height, width), side = x.shape, validation.whole("blocksize", blocksize)
    blocks = x.reshape(images, channels, height // side, side, width // side, side)
    order = (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)
    return blocks.transpose(order).reshape(images, -1, height // side, width // side)
