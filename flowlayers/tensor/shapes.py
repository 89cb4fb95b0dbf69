"""The shapes and types of tensors."""

import numpy as np

Shape = tuple[int, ...]

FLOAT, INT, BOOL = np.dtype(np.float32), np.dtype(np.int32), np.dtype(bool)

MOST_VALUES = 2**31 - 1
"""Kernels index an array with 32 bits."""


def resized(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def inverse_order(axes: Shape) -> Shape:
    """The transposition that undoes `axes`."""
    return tuple(map(axes.index, range(len(axes))))
