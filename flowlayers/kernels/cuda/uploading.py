"""Batches on their way to the GPU, while it works on earlier ones."""

from __future__ import annotations

import collections
import weakref
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from flowlayers.kernels.cuda.toolkit import cuda
from flowlayers.kernels.views import channels_last


class Slot:
    """Pinned memory and its twin on the device. `filled` follows the copy, and `emptied` the kernel that read it."""

    def __init__(self, size: int, dtype: np.dtype) -> None:
        self.pinned, self.device = cuda.pinned_array(size, dtype), cuda.device_array(size, dtype)
        self.filled, self.emptied = cuda.event(), cuda.event()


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

    def __init__(self, current: Any, fields: Collection[str], ring: int) -> None:
        self._current, self._fields, self._ring = current, fields, ring
        self._free: dict[Any, collections.deque[Slot]] = collections.defaultdict(collections.deque)
        self._made: collections.Counter[Any] = collections.Counter()
        with current:
            self._stream = cuda.stream()

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        with self._current:
            return {name: self._upload(name, values) for name, values in batch.items()}

    def _upload(self, name: str, values: Any) -> Any:
        if (
            name not in self._fields
            or not isinstance(values, np.ndarray)
            or values.dtype.kind not in "fiub"
            or not values.size
        ):
            return values
        dtype = values.dtype if values.dtype == np.uint8 else np.dtype(np.float32)
        free = self._free[key := (name, values.size, dtype)]
        if free and self._made[key] >= self._ring:
            slot = free.popleft()
            slot.filled.synchronize()  # For a batch that was dropped unread.
            slot.emptied.synchronize()
        else:
            slot = Slot(values.size, dtype)
            self._made[key] += 1
        ordered = values.transpose(channels_last(values.ndim))
        slot.pinned.reshape(ordered.shape)[...] = ordered
        slot.device.copy_to_device(slot.pinned, stream=self._stream)
        slot.filled.record(self._stream)
        uploaded = Uploaded(values, slot)
        weakref.finalize(uploaded, free.append, slot)
        return uploaded
