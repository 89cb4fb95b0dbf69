"""Memory for decoded images, to spare later epochs the decoding."""

import threading
from collections.abc import Callable

import numpy as np


class DecodedCache:
    """Decoded images, up to `capacity` bytes, found again by their files' contents.

    Once full it keeps what it has: when every epoch visits every record, evicting would only lose hits.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity, self.size = capacity, 0
        self._full = capacity == 0
        self._images: dict[tuple[int, int, int], np.ndarray] = {}
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[type["DecodedCache"], tuple[int]]:
        """A copy, as for another process, starts empty."""
        return DecodedCache, (self.capacity,)

    def get(self, data: bytes, reduction: int, decode: Callable[[], np.ndarray]) -> np.ndarray | None:
        """The image, from `decode` if need be; or None if it is not here and there is no room for it."""
        if self.capacity == 0:
            return None
        key = len(data), hash(data), reduction
        pixels = self._images.get(key)
        if pixels is None and not self._full:
            pixels = decode()
            with self._lock:
                if self.size + pixels.nbytes > self.capacity:
                    self._full = pixels.nbytes < self.capacity // 16  # one giant must not close the cache
                elif self._images.setdefault(key, pixels) is pixels:
                    self.size += pixels.nbytes
        return pixels
