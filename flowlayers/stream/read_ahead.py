"""Tells a remote source which records a run is about to read, so that it can fetch them early, in few requests."""

from collections.abc import Callable

import numpy as np

from flowlayers.stream.order import Order

Release = Callable[[], None]
Preload = Callable[[np.ndarray], Release]
"""Starts to fetch the records at some indices, and returns the function that frees them or abandons the fetch."""


class WindowReadAhead:
    """Keeps the windows of records that are being read in memory, and the next one on its way.

    It serves the batches from `first` up to `stop`. Places are counted over all epochs here, as batches are. Only this
    rank's records are loaded. A window is that of the block shuffle, or else has `steps` batches.
    """

    def __init__(self, preload: Preload, order: Order, first: int, stop: int | None, steps: int | None = None) -> None:
        self._preload, self._order, self._batch = preload, order, order.settings.batch_size
        self._steps, self._stop = steps, None if stop is None else stop * self._batch
        first = first if stop is None else min(first, stop)
        self._loaded: dict[int, Release] = {}
        """Each window, by the place after its last."""
        self._latest = range(first * self._batch, first * self._batch)
        """The places of the window that was started last."""

    def advance(self, number: int) -> None:
        """Starts to load the windows of batch `number` and the one after them, unless that has been done."""
        while self._latest.start < (number + 1) * self._batch and self._latest.stop != self._stop:
            start = self._latest.stop
            epoch, place = divmod(start, self._order.steps * self._batch)
            end = self._window_end(epoch, place)
            self._latest = range(start, start + end - place)
            steps = range(place // self._batch, (end - 1) // self._batch + 1)
            places = np.concatenate([self._order.places(step) for step in steps])
            if len(places := places[(places >= place) & (places < end)]):
                self._loaded[self._latest.stop] = self._preload(self._order.records(epoch, places))

    def release_before(self, number: int) -> None:
        """Frees the windows that only the batches before batch `number` read."""
        for end in [end for end in self._loaded if end <= number * self._batch]:
            self._loaded.pop(end)()

    def close(self) -> None:
        """Frees every window."""
        while self._loaded:
            self._loaded.popitem()[1]()

    def _window_end(self, epoch: int, place: int) -> int:
        if self._steps is None:
            return self._order.window_end(epoch, place)
        return min(place + self._steps * self._batch, self._order.steps * self._batch)
