"""Fetches records from many remote files at once, and whole windows of them before a run reads them."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from flowlayers.data.index import FILE, LENGTH, OFFSET
from flowlayers.data.remote import GAP, neighbours
from flowlayers.data.storage import File
from flowlayers.data.values import PackedBytes
from flowlayers.stream.background import Background, concurrently
from flowlayers.stream.read_ahead import Release

_BLOCK_GAP = 1 << 18  # Within a block, other ranks' records are fetched too if that saves a request for so little.
_WINDOW_BYTES = 1 << 30
_REQUEST_BYTES = 4 << 20
Fetched = dict[tuple[int, int, int], memoryview]
"""The bytes of spans, by their file, offset and length."""
Locate = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]
"""Returns the spans of some records, and how many each one has."""


class _Window(NamedTuple):
    records: frozenset[int]
    loading: Background[Fetched]


class RemoteSpans:
    """One process's requests for the records of a source."""

    def __init__(self, files: Sequence[File]) -> None:
        self._files = files
        self._windows: dict[object, _Window] = {}

    def preload(self, records: np.ndarray, block_size: int, locate: Locate) -> Release:
        """Starts to fetch `records`, with a request for each `block_size` neighbours."""

        def load() -> Fetched:
            ordered = np.unique(records)
            spans, counts = locate(ordered)
            blocks = np.split(spans, np.cumsum(counts)[block_size - 1 : -1 : block_size])
            fitting = np.cumsum([block[:, LENGTH].sum() for block in blocks]) <= _WINDOW_BYTES
            return self._fetch([block for block, fits in zip(blocks, fitting, strict=True) if fits], _BLOCK_GAP)

        return self._start(records, load)

    def preload_in_order(self, records: np.ndarray, locate: Locate) -> Release:
        """Starts to fetch `records`, in requests of a few MiB, since one connection may be slower than the network."""

        def load() -> Fetched:
            spans, _ = locate(np.unique(records))
            spans = spans[np.cumsum(spans[:, LENGTH]) <= _WINDOW_BYTES]
            requests = max(round(spans[:, LENGTH].sum() / _REQUEST_BYTES), 1)
            return self._fetch(np.array_split(spans, requests), GAP)

        return self._start(records, load)

    def _start(self, records: np.ndarray, load: Callable[[], Fetched]) -> Release:
        token = object()
        self._windows[token] = _Window(frozenset(records.tolist()), Background(load))
        return lambda: self._windows.pop(token).loading.cancel()

    def read_into(self, values: PackedBytes, records: np.ndarray, spans: np.ndarray) -> None:
        """Copies the `spans` of `records` into `values`: from the preloaded windows, or else from their servers."""
        wanted = spans[:, [FILE, OFFSET, LENGTH]].tolist()
        waiting = {number: (file, offset, length) for number, (file, offset, length) in enumerate(wanted) if length}
        memory, starts, own = values.data.data, values.starts.tolist(), records.tolist()

        def copy(fetched: Fetched) -> None:
            for number, span in list(waiting.items()):
                if (data := fetched.get(span)) is not None:
                    memory[starts[number] : starts[number] + len(data)] = data
                    del waiting[number]

        for window in list(self._windows.values()):
            # If a window has failed, the error comes from the request below, and so from a batch that it concerns.
            if waiting and not window.records.isdisjoint(own) and window.loading.wait():
                copy(window.loading.result())
        if waiting:
            copy(self._fetch([spans[list(waiting)]], GAP))

    def _fetch(self, groups: list[np.ndarray], gap: int) -> Fetched:
        """Fetches spans. Those of one group and one file share a request if they lie within `gap` bytes."""
        requests = []
        for spans in groups:
            for file in np.unique(spans[:, FILE]).tolist():
                offsets, lengths = spans[spans[:, FILE] == file][:, [OFFSET, LENGTH]].T.tolist()
                for start, stop, members in neighbours(offsets, lengths, gap):
                    requests.append((file, start, stop, [(offsets[each], lengths[each]) for each in members]))

        def request(file: int, start: int, stop: int, members: list[tuple[int, int]]) -> Fetched:
            data = self._files[file].view(start, stop - start)
            return {
                (file, offset, length): data[offset - start : offset - start + length] for offset, length in members
            }

        fetched: Fetched = {}
        for some in concurrently(lambda each: request(*each), requests):
            fetched |= some
        return fetched
