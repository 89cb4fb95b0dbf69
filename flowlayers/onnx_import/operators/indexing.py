"""The operators that read or write at indices."""

from __future__ import annotations

import math
from typing import Any, Literal

import numpy as np

from flowlayers.layers import validation
from flowlayers.onnx_import.operators.table import Flag, operator
from flowlayers.onnx_import.operators.values import Value, alike, check_table, is_whole, positions, sliced, tensor_of
from flowlayers.tensor.graph import active_tape
from flowlayers.tensor.shapes import Shape, resized
from flowlayers.tensor.tensor import Tensor, placeholder

Reduction = Literal["none", "add", "mul", "max", "min", "mean"]
_COMBINE: dict[str, Any] = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum, "mean": np.add}
_MOST_REPEATS = 1024


def _picked(x: Value, index: tuple[Any, ...]) -> Value:
    """x[index], where each of the leading axes has an array of indices."""
    validation.require(all(map(is_whole, index)), "expects whole numbers as indices")
    validation.require(len(index) <= x.ndim, f"cannot index {x.ndim} axes with {len(index)} numbers")
    if any(isinstance(each, Tensor) for each in index):
        x = tensor_of(x)
    constant = [each.shape for each in index if not isinstance(each, Tensor)]
    check_table(max(math.prod(np.broadcast_shapes(*constant)), *x.shape[: len(index)]))
    if not (isinstance(x, Tensor) and active_tape().shapes_only):
        return x[index]
    for size, each in zip(x.shape, index, strict=False):  # The table can be large, and is made only for a plan.
        if not isinstance(each, Tensor) and each.size:
            validation.require(-size <= each.min() <= each.max() < size, f"an index is outside an axis of {size}")
    return placeholder("", np.broadcast_shapes(*map(np.shape, index)) + x.shape[len(index) :], x.dtype)


@operator("Gather", settings=[1])
def gather(x: Value, indices: Value, *, axis: int = 0) -> Value:
    axis = validation.axis_of(x.shape, axis)
    if not isinstance(indices, Tensor) and indices.size == 1:  # This needs no copy.
        place = range(x.shape[axis])[indices.item()]
        return sliced(x, axis, place, place + 1).reshape((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))
    picked = _picked(np.moveaxis(x, axis, 0), (indices,))
    return np.moveaxis(picked, range(indices.ndim), range(axis, axis + indices.ndim))


def _grid(shape: Shape) -> list[Any]:
    """For each axis of `shape`, the positions along it, shaped to broadcast."""
    return [positions(size).reshape(resized((1,) * len(shape), axis, size)) for axis, size in enumerate(shape)]


def _along(x: Value, indices: Value, axis: int) -> tuple[Any, ...]:
    validation.require(indices.ndim == x.ndim, "expects indices with as many axes as the data")
    grid = _grid(indices.shape)
    grid[axis] = indices
    return tuple(grid)


@operator("GatherElements", settings=[1])
def _gather_elements(x: Value, indices: Value, *, axis: int = 0) -> Value:
    return _picked(x, _along(x, indices, axis))


def _columns(x: Value, indices: Value) -> list[Any]:
    validation.require(0 < indices.shape[-1] <= x.ndim, f"cannot index {x.ndim} axes with {indices.shape[-1]} numbers")
    return [indices[..., column] for column in range(indices.shape[-1])]


@operator("GatherND", settings=[1])
def _gather_nd(x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    return _picked(x, (*_grid(indices.shape[:-1])[:batch_dims], *_columns(x, indices)))


def _scattered(x: Value, index: tuple[np.ndarray, ...], updates: Value, reduction: Reduction) -> Value:
    """A copy of x with the updates at x[index]. Each row is picked from x or the updates, so gradients reach both."""
    leading, rest, shape = x.shape[: len(index)], x.shape[len(index) :], np.broadcast_shapes(*map(np.shape, index))
    validation.require(updates.shape == shape + rest, f"expects updates of {shape + rest}")
    check_table(max(math.prod(shape), math.prod(leading)))
    if isinstance(x, Tensor) and active_tape().shapes_only:
        return placeholder("", x.shape, x.dtype)
    own = np.arange(math.prod(leading))
    targets = own.reshape(leading)[index].ravel()
    rows, updates = x.reshape(len(own), math.prod(rest)), updates.reshape(len(targets), math.prod(rest))
    waiting = np.arange(len(targets))
    if reduction == "none":
        sources = own.copy()
        sources[targets] = len(own) + waiting
        return np.concatenate([rows, updates])[sources].reshape(x.shape)
    counts = np.bincount(targets, minlength=len(own))
    validation.whole("the number of updates to one place", int(counts.max(initial=0)), 0, _MOST_REPEATS)
    check_table(int(counts.max(initial=0)) * len(own))
    while waiting.size:  # Each round takes one update for each place that still has any.
        places, first = np.unique(targets[waiting], return_index=True)
        sources = own.copy()
        sources[places] = len(own) + np.arange(len(places))
        rows = np.concatenate([rows, _COMBINE[reduction](rows[places], updates[waiting[first]])])[sources]
        waiting = np.delete(waiting, first)
    if reduction == "mean":  # The value that was there counts too.
        rows = (rows // (counts[:, None] + 1) if is_whole(x) else rows / (counts[:, None] + 1)).astype(x.dtype)
    return rows.reshape(x.shape)


@operator("ScatterND", known=[1])
def _scatter_nd(x: Value, indices: np.ndarray, updates: Value, *, reduction: Reduction = "none") -> Value:
    return _scattered(x, tuple(_columns(x, indices)), updates, reduction)


@operator("ScatterElements", known=[1])
def _scatter_elements(
    x: Value, indices: np.ndarray, updates: Value, *, axis: int = 0, reduction: Reduction = "none"
) -> Value:
    return _scattered(x, _along(x, indices, axis), updates, reduction)


@operator("OneHot", since=11, known=[1], settings=[2])
def _one_hot(indices: Value, depth: np.ndarray, values: Value, *, axis: int = -1) -> Value:
    count, (indices, values) = int(depth.item()), alike(indices.astype(np.int64), values)
    classes = positions(count)
    is_hot = np.where(indices < 0, indices + count, indices)[..., None] == classes
    return np.moveaxis(np.where(is_hot, values[1], values[0]), -1, axis)


@operator("Trilu", settings=[1])
def _trilu(x: Value, k: Value = None, *, upper: Flag = 1) -> Value:
    x, k, rows, columns = alike(x, np.array(0) if k is None else k, *map(positions, x.shape[-2:]))
    diagonal = columns - rows[:, None]
    return np.where(diagonal >= k.reshape(()) if upper else diagonal <= k.reshape(()), x, np.zeros_like(x))
