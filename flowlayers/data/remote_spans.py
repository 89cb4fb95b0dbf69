"""Fetches records from many remote files at once, and whole windows of them before a run reads them."""

import bisect
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from flowlayers.data.index import FILE, LENGTH, OFFSET
from flowlayers.data.remote import GAP, neighbours
from flowlayers.data.storage import File
from flowlayers.data.values import PackedBytes
from flowlayers.stream.background import CALLS_AT_ONCE, Background, concurrently
from flowlayers.stream.read_ahead import Release

_BLOCK_GAP = 1 << 18  # Within a block, other ranks' records are fetched too if that saves a request for so little.
_WINDOW_BYTES = 1 << 30
_WINDOW_REQUESTS = 80  # A batch needs all of its window, in which a block may span two files or three.
_MANY_BLOCKS = 16
_REQUEST_BYTES = 4 << 20
Locate = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]
"""Returns the spans of some records, and how many each one has."""


class _Range(NamedTuple):
    file: int
    start: int
    stop: int


class Fetched:
    """The bytes of some ranges of files. It has no object for each span, which the garbage collector would visit."""

    def __init__(self, ranges: Iterable[tuple[_Range, memoryview]]) -> None:
        self._ranges: list[_Range] = []
        self._data: list[memoryview] = []
        for each, data in sorted(ranges, key=lambda pair: pair[0]):
            # A range within an earlier one is left out. So of those that start before a span, the last ends last.
            if not self._ranges or (each.file, each.stop) > (self._ranges[-1].file, self._ranges[-1].stop):
                self._ranges.append(each)
                self._data.append(data)

    def get(self, file: int, offset: int, length: int) -> memoryview | None:
        """Returns the bytes of a span, if one range holds them all."""
        if (number := bisect.bisect_left(self._ranges, (file, offset + 1)) - 1) < 0:
            return None
        own_file, start, stop = self._ranges[number]
        if own_file != file or offset + length > stop:
            return None
        return self._data[number][offset - start : offset - start + length]


class _Window(NamedTuple):
    records: frozenset[int]
    loading: Background[Fetched]
    fills_network: bool


class RemoteSpans:
    """One process's requests for the records of a source."""

    def __init__(self, files: Sequence[File]) -> None:
        self._files = files
        self._windows: dict[object, _Window] = {}

    def preload(self, records: np.ndarray, block_size: int, locate: Locate) -> Release:
        """Starts to fetch `records`, with a request for each `block_size` neighbours.

        It lets earlier windows of many blocks finish first, as they are needed sooner.
        """
        earlier = [window.loading for window in list(self._windows.values()) if window.fills_network]

        def load() -> Fetched:
            while earlier:
                earlier.pop().wait()
            ordered = np.unique(records)
            spans, counts = locate(ordered)
            blocks = np.split(spans, np.cumsum(counts)[block_size - 1 : -1 : block_size])
            fitting = np.cumsum([block[:, LENGTH].sum() for block in blocks]) <= _WINDOW_BYTES
            kept = [block for block, fits in zip(blocks, fitting, strict=True) if fits]
            return self._fetch(kept, _BLOCK_GAP, _WINDOW_REQUESTS)

        return self._start(records, load, fills_network=len(records) >= _MANY_BLOCKS * block_size)

    def preload_in_order(self, records: np.ndarray, locate: Locate) -> Release:
        """Starts to fetch `records`, in requests of a few MiB, since one connection may be slower than the network."""

        def load() -> Fetched:
            spans, _ = locate(np.unique(records))
            spans = spans[np.cumsum(spans[:, LENGTH]) <= _WINDOW_BYTES]
            requests = max(round(spans[:, LENGTH].sum() / _REQUEST_BYTES), 1)
            return self._fetch(np.array_split(spans, requests), GAP)

        return self._start(records, load, fills_network=False)

    def read_into(self, values: PackedBytes, records: np.ndarray, spans: np.ndarray) -> None:
        """Copies the `spans` of `records` into `values`: from the preloaded windows, or else from their servers."""
        wanted = spans[:, [FILE, OFFSET, LENGTH]].tolist()
        waiting = {number: (file, offset, length) for number, (file, offset, length) in enumerate(wanted) if length}
        memory, starts, own = values.data.data, values.starts.tolist(), records.tolist()

        def copy(fetched: Fetched) -> None:
            for number, span in list(waiting.items()):
                if (data := fetched.get(*span)) is not None:
                    memory[starts[number] : starts[number] + len(data)] = data
                    del waiting[number]

        for window in list(self._windows.values()):
            # If a window has failed, the error comes from the request below, and so from a batch that it concerns.
            if waiting and not window.records.isdisjoint(own) and window.loading.wait():
                copy(window.loading.result())
        if waiting:
            copy(self._fetch([spans[list(waiting)]], GAP))

    def _start(self, records: np.ndarray, load: Callable[[], Fetched], fills_network: bool) -> Release:
        token = object()
        self._windows[token] = _Window(frozenset(records.tolist()), Background(load), fills_network)
        return lambda: self._windows.pop(token).loading.cancel()

    def _fetch(self, groups: list[np.ndarray], gap: int, at_once: int = CALLS_AT_ONCE) -> Fetched:
        """Fetches spans. Those of one group and one file share a request if they lie within `gap` bytes."""
        ranges = []
        for spans in groups:
            for file in np.unique(spans[:, FILE]).tolist():
                offsets, lengths = spans[spans[:, FILE] == file][:, [OFFSET, LENGTH]].T.tolist()
                ranges += [_Range(file, start, stop) for start, stop, _ in neighbours(offsets, lengths, gap)]

        def request(wanted: _Range) -> tuple[_Range, memoryview]:
            return wanted, self._files[wanted.file].view(wanted.start, wanted.stop - wanted.start)

        return Fetched(concurrently(request, ranges, at_once))
