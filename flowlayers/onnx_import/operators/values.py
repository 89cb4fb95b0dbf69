"""What the operators do with their values, each of which is a tensor or, if it is constant, a NumPy array."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from flowlayers.layers import validation
from flowlayers.tensor.shapes import Shape
from flowlayers.tensor.tensor import Tensor, as_tensor

Value = Any

LARGEST_FOLDED = 2**21
"""The most values of one array that NumPy computes while a plan is made. A file must not be able to ask for more."""
LARGEST_TABLE = 2**24
_INT32 = np.iinfo(np.int32)


def tensor_of(x: Value, is_bound: bool = False) -> Any:
    """Returns a constant as a tensor. As a bound, a number beyond int32's range means the same as the end of that."""
    if isinstance(x, Tensor):
        return x
    # What was broadcast is stored once.
    stored = np.asarray(x[tuple(slice(None) if stride else slice(1) for stride in x.strides)])
    if stored.dtype.kind in "iu":
        beyond = stored[(stored < _INT32.min) | (stored > _INT32.max)]
        validation.require(
            is_bound or not beyond.size, f"computes with {beyond[:1].tolist()}, but tensors hold 32 bits"
        )
        stored = np.clip(stored.astype(float), _INT32.min, _INT32.max).astype(np.int32)
    return np.broadcast_to(as_tensor(stored.reshape(()) if stored.size == 1 else stored), x.shape)


def alike(*values: Value) -> list[Any]:
    """Returns the values as tensors if any is one. None stays None."""
    if any(isinstance(x, Tensor) for x in values):
        return [None if x is None else tensor_of(x) for x in values]
    return list(values)


def wrapped(x: Any, dtype: np.dtype) -> Any:
    """Returns a tensor of whole numbers as a type of 8 or 16 bits would hold it."""
    if dtype.itemsize > 2:
        return x
    least = int(np.iinfo(dtype).min)
    return ((x - least) & (2 ** (8 * dtype.itemsize) - 1)) + least


def root(total: Value, degree: int = 2) -> Value:
    """The root that ends a norm. A norm of 0 passes no gradient back, as in PyTorch, though the slope is infinite."""
    if isinstance(total, Tensor):
        total = np.where(total == 0, 0, total)
    return np.sqrt(total) if degree == 2 else total ** (1 / degree)


def is_whole(x: Value) -> bool:
    return bool(x.dtype.kind in "iu")


def ints(x: np.ndarray) -> list[int]:
    """Returns sizes, axes or the like as Python's numbers, which do not overflow."""
    validation.require(is_whole(x) or not x.size, f"expects whole numbers, but got {x.dtype}")
    validation.require(x.size <= validation.MOST_OUTPUTS, f"expects a short list, but got {x.size:,} numbers")
    return list(x.ravel().tolist())


def sizes_of(x: np.ndarray) -> Shape:
    sizes = tuple(ints(x))
    validation.require(min(sizes, default=0) >= 0, f"a size cannot be negative, but the shape is {sizes}")
    validation.fits_an_array("its output", sizes)
    return sizes


def axes_of(x: Value, axes: Iterable[int]) -> Shape:
    return normalize_axis_tuple(tuple(axes), x.ndim)


def check_table(count: int) -> None:
    """Call this before NumPy makes an array of `count` indices or constants."""
    validation.require(count <= LARGEST_TABLE, f"needs a table of {count:,} entries, which is too large")


def positions(count: int) -> np.ndarray:
    check_table(count)
    return np.arange(count)


def sliced(x: Value, axis: int, start: int | None, stop: int | None, step: int | None = None) -> Value:
    return x[(slice(None),) * axis + (slice(start, stop, step),)]


def per_channel(values: Value, x: Value) -> Value:
    """Shapes one value for each channel so that it broadcasts against (N, C, ...)."""
    validation.require(values.shape == x.shape[1:2], f"expects a value for each channel, but got {values.shape}")
    return values.reshape((-1,) + (1,) * (x.ndim - 2))
