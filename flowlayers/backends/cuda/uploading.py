"""Batches on their way to the GPU, while it works on earlier ones."""

from __future__ import annotations

import collections
import weakref
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
from numba import cuda
from numpy import float32, int32

from flowlayers.backends.cuda.compiling import Kernel, Launch, function_for
from flowlayers.backends.cuda.driver import Array, Card, Event, PackedLaunch, Stream, allocating, pinned_array
from flowlayers.backends.cuda.intrinsics import store_values
from flowlayers.compiler.views import View, channels_last

THREADS = 256


def widen_kernel(whole: bool) -> Callable[..., None]:
    """Turns bytes into floats, or into `whole` numbers of 32 bits. A thread reads a word of four, and writes a quad."""

    def widen(words: Any, target: Any, size: Any) -> None:
        word = cuda.grid(1)
        if 4 * word < size:
            values = cuda.local.array(4, float32, alignment=16)
            for k in range(4):
                byte = int32(words[word] >> 8 * k & 0xFF)
                values[k] = byte.view(float32) if whole else float32(byte)
            store_values(target, int32(4 * word), values, 0, int32(min(4, size - 4 * word)))

    return widen


class Slot:
    """Pinned memory and its twin on the device. `filled` follows the copy, and `emptied` the kernel that read it."""

    def __init__(self, card: Card, size: int, dtype: np.dtype) -> None:
        self.card, self.pinned = card, pinned_array(card, size, dtype)
        self.device = Array.empty(card, -(-self.pinned.nbytes // 4), np.int32)
        self.filled, self.emptied = Event(card), Event(card)
        self._reader: Stream | None = None
        self._widening: tuple[tuple[int, bool], PackedLaunch] | None = None

    def fill(self, values: np.ndarray, stream: Stream) -> None:
        self.filled.synchronize()  # For a batch that was dropped unread.
        self.emptied.synchronize()
        self.pinned.reshape(values.shape)[...] = values
        stream.start_upload(self.device, self.pinned)
        stream.record(self.filled)

    def empty_into(self, target: Array, dtype: np.dtype, stream: Stream) -> None:
        stream.wait_for(self.filled)
        if self.pinned.dtype == np.uint8:
            self._widening_into(target, dtype == np.int32).start(stream)
        else:
            stream.copy(target, self.device)
        if self._reader is not stream:
            stream.wait_for(self.emptied)  # Several models may read one batch, and the event must follow them all.
            self._reader = stream
        stream.record(self.emptied)

    def _widening_into(self, target: Array, whole: bool) -> PackedLaunch:
        if self._widening is None or self._widening[0] != (target.address, whole):
            # Only the address is kept, so that a slot does not keep a plan's memory alive.
            arguments = self.device, Array(target.address, target.size, target.dtype), len(self.pinned)
            launch = Launch(Kernel(widen_kernel, (whole,), THREADS), -(-self.device.size // THREADS), arguments)
            packed = PackedLaunch(function_for(self.card, launch), launch.blocks, arguments)
            self._widening = (target.address, whole), packed
        return self._widening[1]


class Staging:
    """Pinned memory through which the host's own writes reach a stream, so that they do not wait for its work."""

    RING, MOST_VALUES = 4, 2**22

    def __init__(self, card: Card, stream: Stream) -> None:
        self._card, self._stream = card, stream
        self._ring = collections.deque((np.empty(0, np.float32), Event(card)) for _ in range(self.RING))

    def write(self, view: View, values: Any) -> None:
        size, (memory, copied) = view.buffer.size, self._ring[0]
        if size > self.MOST_VALUES:
            view.over(staged := np.empty(size, np.float32))[...] = values
            self._stream.upload(view.buffer.storage, staged)
            return
        copied.synchronize()
        if len(memory) < size:
            with allocating(self._card, "a copy from the host"):
                memory = pinned_array(self._card, size, memory.dtype)
            self._ring[0] = memory, copied
        view.over(memory)[...] = values
        self._stream.start_upload(view.buffer.storage, memory[:size])
        self._stream.record(copied)
        self._ring.rotate()


class Uploaded:
    """A field whose copy to the device has been started. To NumPy it is still the host's array."""

    def __init__(self, host: np.ndarray, slot: Slot) -> None:
        self.host, self.slot, self.shape, self.dtype = host, slot, host.shape, host.dtype

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.host, dtype, copy=copy)


class Uploader:
    """A Prefetch's `upload`: copies the named fields through a ring of slots, on a CUDA stream of its own.

    A slot returns to the ring when nobody holds its batch, and is filled again once the GPU has emptied it. So a GPU
    that is behind stalls this stage, and through it the parsers and the reader.
    """

    def __init__(self, card: Card, fields: Collection[str], ring: int) -> None:
        self._card, self._fields, self._ring = card, fields, ring
        self._free: dict[Any, collections.deque[Slot]] = collections.defaultdict(collections.deque)
        self._made: collections.Counter[Any] = collections.Counter()
        with card:
            self._stream = Stream(card)

    def __call__(self, batch: Any) -> Mapping[str, Any]:
        """The other fields are not read, since reading one checks its form."""
        with self._card:
            uploaded = {name: self._upload(name, batch[name]) for name in self._fields if name in batch}
        return collections.ChainMap(uploaded, batch)

    def _upload(self, name: str, values: Any) -> Any:
        if not isinstance(values, np.ndarray) or values.dtype.kind not in "fiub" or not values.size:
            return values
        # A model that wants the field in the other type takes it from the host instead.
        dtype = (
            values.dtype
            if values.dtype == np.uint8
            else np.dtype(np.int32 if values.dtype.kind in "iu" else np.float32)
        )
        free = self._free[key := (name, values.size, dtype)]
        if free and self._made[key] >= self._ring:
            slot = free.popleft()
        else:
            with allocating(self._card, "the batches that wait"):
                slot = Slot(self._card, values.size, dtype)
            self._made[key] += 1
        slot.fill(values.transpose(channels_last(values.ndim)), self._stream)
        uploaded = Uploaded(values, slot)
        weakref.finalize(uploaded, free.append, slot)
        return uploaded
