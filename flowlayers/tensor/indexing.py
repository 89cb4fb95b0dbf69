"""NumPy's indexing for tensors: slices, None, `...`, arrays of whole numbers, and masks."""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np

from flowlayers.errors import NetError
from flowlayers.tensor.graph import active_tape
from flowlayers.tensor.image_ops import PixelMatrix, Resample
from flowlayers.tensor.ops import Slice
from flowlayers.tensor.shapes import BOOL, FLOAT, INT


def select(x: Any, index: Any) -> Any:
    """x[index]. It is a view unless the index has arrays."""
    items = _items(x, index)
    if not any(_is_array(item) for item in items):
        view = _sliced(x, items)
        return view if view.shape or any(item is Ellipsis for item in items) else view.copy()
    # Beside an array, a single number counts as an array too.
    picks = [item is not None and item is not Ellipsis and not isinstance(item, slice) for item in items]
    x = _sliced(x, [slice(None) if pick else item for item, pick in zip(items, picks, strict=True)])
    places = [place for place, pick in enumerate(picks) if pick]
    skipped = x.ndim - len(items) if Ellipsis in [item for item in items if not _is_array(item)] else 0
    ellipsis = next((place for place, item in enumerate(items) if item is Ellipsis), len(items))
    axes = [place + skipped if place > ellipsis else place for place in places]
    picked = _picked(np.moveaxis(x, axes, range(len(axes))), [items[place] for place in places])
    rank = picked.ndim - (x.ndim - len(axes))
    # The new axes take the place of the indexed ones if those are neighbours, and otherwise come first.
    start = axes[0] if places[-1] - places[0] == len(places) - 1 else 0
    return np.moveaxis(picked, range(rank), range(start, start + rank)).copy()


def assign(x: Any, index: Any, value: Any) -> None:
    """x[index] = value."""
    if getattr(index, "dtype", None) == BOOL and not value.shape and index.shape == x.shape[: index.ndim]:
        x.node = np.where(index.reshape(index.shape + (1,) * (x.ndim - index.ndim)), value, x).astype(x.dtype).node
        return
    items = _items(x, index)
    if any(_is_array(item) for item in items):
        if value.shape or any(isinstance(item, type(x)) for item in items):
            raise NetError("can assign only one number through a mask or constant indices; use np.where for the rest")
        chosen = np.zeros(x.shape, bool)
        chosen[index] = True
        x.node = np.where(chosen, value, x).astype(x.dtype).node
        return
    target = _sliced(x, items)
    extra = max(0, value.ndim - target.ndim)
    if math.prod(value.shape[:extra]) == 1:
        value = value.reshape(value.shape[extra:])
    target.node = np.broadcast_to(value, target.shape).node  # type: ignore[attr-defined]


def _is_array(item: Any) -> bool:
    return hasattr(item, "shape") and not isinstance(item, np.generic)


def _items(x: Any, index: Any) -> list[Any]:
    """The parts of an index, with lists as arrays, and each constant mask as the indices at which it is true."""
    items: list[Any] = []
    for item in index if isinstance(index, tuple) else (index,):
        if isinstance(item, list | tuple | range):
            item = np.asarray(item) if len(item) else np.zeros(0, int)
        if isinstance(item, np.ndarray) and item.dtype == BOOL and item.ndim:
            items += [_MaskIndices(along, size) for along, size in zip(item.nonzero(), item.shape, strict=True)]
        elif isinstance(item, type(x)) and item.dtype == BOOL:
            raise NetError("indexing with a computed mask would give a shape that depends on the data; use np.where")
        elif isinstance(item, bool | np.bool_) or (isinstance(item, np.ndarray) and item.dtype.kind not in "iu"):
            raise IndexError("arrays of indices must hold whole numbers")
        else:
            items.append(item)
    return items


class _MaskIndices(np.ndarray):
    """The indices along one axis of a mask. It remembers the mask's length, which must be that of the axis."""

    length: int

    def __new__(cls, indices: np.ndarray, length: int) -> _MaskIndices:
        made = indices.view(cls)
        made.length = length
        return made


def _sliced(x: Any, items: list[Any]) -> Any:
    shape = np.broadcast_to(0, x.shape)[tuple(items)].shape  # NumPy itself checks the index, and uses no memory.
    items = [item for item in items if item is not None]
    at = next((place for place, item in enumerate(items) if item is Ellipsis), len(items))
    given = items[:at] + items[at + 1 :]
    ranges = []
    for item, size in zip(given[:at] + [slice(None)] * (x.ndim - len(given)) + given[at:], x.shape, strict=True):
        start = 0 if isinstance(item, slice) else operator.index(item) % size
        ranges.append(range(size)[item] if isinstance(item, slice) else range(start, start + 1))
    is_whole = ranges == [range(size) for size in x.shape] and not active_tape().keeps_slices
    view = x if is_whole else x.as_view(Slice(tuple(ranges)))
    return view.reshape(shape)


def _picked(x: Any, indices: list[Any]) -> Any:
    """x[tuple(indices)]. Constant indices are looked up first, and computed ones then choose within that."""
    shape = np.broadcast_shapes(*(np.shape(index) for index in indices))
    rest = x.shape[len(indices) :]
    fixed = [axis for axis, index in enumerate(indices) if not isinstance(index, type(x))]
    free = [axis for axis in range(len(indices)) if axis not in fixed]
    choices = math.prod(x.shape[axis] for axis in free)
    rows = np.moveaxis(x, fixed + free, range(len(indices)))
    rows = rows.reshape(math.prod(x.shape[axis] for axis in fixed), choices * math.prod(rest))
    numbers = np.zeros((), int)
    for axis in fixed:
        size = x.shape[axis]
        if getattr(indices[axis], "length", size) != size:
            raise IndexError(f"a mask of length {indices[axis].length} does not fit an axis of size {size}")
        numbers = numbers * size + np.arange(size)[np.asarray(indices[axis])]
    if not np.array_equal(numbers.ravel(), np.arange(len(rows))):
        rows = _rows(rows, numbers.ravel())
    rows = rows.reshape(*numbers.shape, choices, math.prod(rest))
    if not free:
        return rows.reshape(shape + rest)
    wanted, in_range = 0, True
    for axis in free:
        index, size = indices[axis].astype(INT), x.shape[axis]
        wanted, in_range = wanted * size + np.where(index < 0, index + size, index), in_range & (index >= -size)
        in_range = in_range & (index < size)
    chosen = _one_of(rows, wanted, choices)
    # A kernel cannot raise an error, so a float that is read out of range is NaN.
    return (
        np.where(np.expand_dims(in_range, -1), chosen, np.nan if x.dtype == FLOAT else 0)
        .astype(x.dtype)
        .reshape(shape + rest)
    )


def _rows(rows: Any, numbers: np.ndarray) -> Any:
    """rows[numbers], for a matrix and constant numbers."""
    if rows.dtype != FLOAT or not rows.size:
        return _one_of(rows, numbers, len(rows))
    image = rows.T[None, :, None]
    return image.apply(Resample(PixelMatrix.picking((1, len(rows)), numbers)))[0, :, 0].T


def _one_of(rows: Any, wanted: Any, count: int) -> Any:
    """The rows that are `wanted`, of the `count` along the last axis but one. Every row is looked at for each."""
    is_wanted = np.expand_dims(wanted, (-1, -2)) == np.arange(count)[:, None]
    return np.where(is_wanted, rows, 0).sum(-2).astype(rows.dtype)
