"""Where values live: flat buffers of 32-bit words, and strided views of them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from flowlayers.errors import NetError
from flowlayers.tensor.shapes import FLOAT, MOST_VALUES, Shape


@dataclass(eq=False)
class Buffer:
    """`size` words. One without `storage` is temporary, and gets its place when its program is allocated."""

    size: int
    storage: Any = None

    def __post_init__(self) -> None:
        if self.size > MOST_VALUES:
            raise NetError(f"one array would hold {self.size:,} values, over {MOST_VALUES:,}; use a smaller batch")


@dataclass(frozen=True)
class View:
    """Element `i` is `buffer[offset + i · strides]`. `dtype` tells the host whether it is a float32 or an int32."""

    buffer: Buffer
    offset: int
    shape: Shape
    strides: Shape
    dtype: np.dtype = field(default=FLOAT, compare=False)

    @staticmethod
    def dense(
        shape: Shape, order: Sequence[int] | None = None, buffer: Buffer | None = None, dtype: np.dtype = FLOAT
    ) -> View:
        """A view with no gaps, whose axes lie in memory in `order`, outermost first."""
        return View(buffer or Buffer(math.prod(shape)), 0, shape, dense_strides(shape, order), dtype)

    @property
    def order(self) -> list[int]:
        """The axes as they lie in memory, outermost first."""
        return sorted(range(len(self.shape)), key=lambda axis: -abs(self.strides[axis]))

    def is_dense(self, order: Sequence[int] | None = None) -> bool:
        wanted = dense_strides(self.shape, order)
        return all(size == 1 or a == b for size, a, b in zip(self.shape, self.strides, wanted, strict=True))

    def coincides_with(self, other: View) -> bool:
        """Whether both views, which have one shape, put each element in the same place."""
        if self.buffer is not other.buffer or self.offset != other.offset:
            return False
        return all(size == 1 or a == b for size, a, b in zip(self.shape, self.strides, other.strides, strict=True))

    def transpose(self, axes: Sequence[int]) -> View:
        return replace(self, shape=tuple(self.shape[a] for a in axes), strides=tuple(self.strides[a] for a in axes))

    def broadcast(self, shape: Shape) -> View:
        strides = tuple(0 if size == 1 else stride for size, stride in zip(self.shape, self.strides, strict=True))
        return replace(self, shape=shape, strides=(0,) * (len(shape) - len(strides)) + strides)

    def select(self, index: Sequence[int | slice | range]) -> View:
        offset, shape, strides = self.offset, [], []
        whole = [*index, *[slice(None)] * (len(self.shape) - len(index))]
        for item, size, stride in zip(whole, self.shape, self.strides, strict=True):
            chosen = item if isinstance(item, range) else range(size)[item]
            if isinstance(chosen, int):
                offset += chosen * stride
            else:
                offset += chosen.start * stride
                shape.append(len(chosen))
                strides.append(chosen.step * stride)
        return View(self.buffer, offset, tuple(shape), tuple(strides), self.dtype)

    def reshape(self, shape: Shape) -> View | None:
        """The same elements in another shape, or None where that takes a copy."""
        runs = merge_axes(self.shape, [self.strides])
        strides: list[int] = []
        left, stride = 1, 1
        for size in reversed(shape):
            if left == 1 and size > 1:
                left, (stride,) = runs.pop()
            if left % size:
                return None
            strides.insert(0, stride)
            left, stride = left // size, stride * size
        return replace(self, shape=shape, strides=tuple(strides))

    def reshaped(self, shape: Shape) -> View:
        """`reshape`, for a shape that only splits axes, which never takes a copy."""
        view = self.reshape(shape)
        assert view is not None
        return view

    def offsets(self, axes: Sequence[int]) -> np.ndarray:
        """How far from the first element each combination of indices along `axes` lies."""
        table = np.zeros(1, np.int32)
        for axis in axes:
            table = np.add.outer(table, np.arange(self.shape[axis], dtype=np.int32) * self.strides[axis]).ravel()
        return table

    def over(self, flat: np.ndarray) -> np.ndarray:
        """This view of a host copy of the buffer."""
        return np.ndarray(self.shape, self.dtype, flat, 4 * self.offset, [4 * stride for stride in self.strides])

    def __str__(self) -> str:
        return f"strides {list(self.strides)}" + (f" from {self.offset}" if self.offset else "")


def dense_strides(shape: Shape, order: Sequence[int] | None = None) -> Shape:
    strides, stride = [0] * len(shape), 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = stride
        stride *= shape[axis]
    return tuple(strides)


def merge_axes(shape: Shape, strides: Sequence[Shape]) -> list[tuple[int, Shape]]:
    """The fewest loops that walk all of several views: a (size, stride in each view) for each, outermost first."""
    loops: list[tuple[int, Shape]] = []
    for axis, size in enumerate(shape):
        steps = tuple(each[axis] for each in strides)
        if size == 1:
            continue
        if loops and loops[-1][1] == tuple(step * size for step in steps):
            size *= loops.pop()[0]
        loops.append((size, steps))
    return loops


def channels_last(rank: int) -> list[int]:
    """The memory order for new arrays: NHWC for images, and row-major for all else."""
    return [0, 2, 3, 1] if rank == 4 else list(range(rank))
