"""Reuses the memory of batches that nobody holds any more. Fresh memory would cost a page fault every 4 KiB."""

import contextlib
import math
import weakref
from collections import deque

import numpy as np
from numpy.typing import DTypeLike

_ALIGNMENT = 64  # a cache line, and what JAX needs to take an array without copying it
_SMALLEST = 1 << 16  # below this the allocator is as good as a pool


class BufferPool:
    """A thread-safe pool of buffers. When none is free it allocates another, and never waits.

    It keeps up to `spare` free buffers; or more, if they are small, up to `spare_bytes`.
    """

    def __init__(self, spare: int = 0) -> None:
        self.spare, self.spare_bytes = spare, 0
        self._free: deque[memoryview] = deque()

    def __reduce__(self) -> tuple[type, tuple[int]]:
        """Pickles the pool without its buffers."""
        return type(self), (self.spare,)

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        """Returns an uninitialised array. Its memory is reused once it and all its views and tensors are gone."""
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if size < _SMALLEST:
            return np.empty(shape, dtype)
        memory = self._acquire(size)
        # NumPy makes every view point at `owner`, because the base of `owner` is not an array.
        owner = np.frombuffer(memory, dtype)
        weakref.finalize(owner, self._release, memory).atexit = False
        return owner.reshape(shape)

    def _release(self, memory: memoryview) -> None:
        self._free.append(memory)
        with contextlib.suppress(IndexError):  # another thread took the last one
            while len(self._free) > self.spare and sum(map(len, self._free.copy())) > self.spare_bytes:
                self._free.popleft()

    def _acquire(self, size: int) -> memoryview:
        for _ in range(len(self._free)):
            try:
                memory = self._free.pop()
            except IndexError:  # another thread took the last one
                break
            if len(memory) == size:
                return memory
            self._free.appendleft(memory)
        block = np.empty(size + _ALIGNMENT, np.uint8)
        start = -block.ctypes.data % _ALIGNMENT
        return block[start : start + size].data
