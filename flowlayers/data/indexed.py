"""What LMDBs, shards and tars have in common: records that are spans of bytes in a few large files."""

import contextlib
import zlib
from abc import abstractmethod
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from flowlayers.checks import one_of, whole
from flowlayers.data.about import About
from flowlayers.data.cache import cache_path, store
from flowlayers.data.files import File
from flowlayers.data.index import FILE, LENGTH, OFFSET, Index, IndexBuilder, load_index
from flowlayers.data.remote import RemoteFile
from flowlayers.data.source import BulkSource
from flowlayers.data.values import Values
from flowlayers.errors import DataError
from flowlayers.stream.buffers import Buffers
from flowlayers.stream.position import digest
from flowlayers.stream.rows import Rows

KeyFilter = Callable[[bytes], bool]
_REMOTE_READERS = 4
_MANY_RECORDS = 10_000


class IndexedSource(BulkSource):
    """A subclass says how to index its files, and what a record's bytes mean."""

    _index: Index
    _decoding: str | None = "standard"
    """Names the way that bytes become fields, or None if a user's function does it."""

    def __init__(
        self, files: Sequence[File], kind: str, key_filter: KeyFilter | None, max_record_bytes: int, **settings: Any
    ) -> None:
        super().__init__(**settings)
        self._files, self._limit = files, whole("max_record_bytes", max_record_bytes, 1)
        self._name = files[0].name + (f" and {len(files) - 1} more" if len(files) > 1 else "")
        remote = any(isinstance(file, RemoteFile) for file in files)
        self._local, self._readers = not remote and self._decoding is not None, _REMOTE_READERS if remote else 1
        self._index = index = load_index(kind, files, self._build_index, always_cache=remote)
        self.damage = tuple(f"{files[file].name}: {text}" for file, text in index.notes["damage"])
        self._kept = None
        if key_filter is not None:
            kept = (record for record in range(len(index)) if key_filter(index.key(record)))
            self._kept = np.fromiter(kept, np.min_scalar_type(len(index)))
        if len(self) == 0:
            detail = " that key_filter accepts" if len(index) else "".join(f"; {text}" for text in self.damage[:1])
            raise DataError(f"{self!r} holds no records{detail}")
        self._buffers = Buffers(spare=4)
        self._recent_blocks: OrderedDict[int, None] = OrderedDict()

    def __len__(self) -> int:
        return len(self._index if self._kept is None else self._kept)

    def key(self, index: int) -> str:
        return self._index.key(self._entries(index)).decode(errors="backslashreplace")

    def describe(self, index: int) -> str:
        file = self._index.spans[self._index.bounds[self._entries(index), 0], FILE]
        return f"{self._files[file].name}, key {self.key(index)!r}"

    def fingerprint(self) -> str:
        kept = None if self._kept is None or len(self._kept) == len(self._index) else zlib.crc32(self._kept.data)
        return digest(self._index.fingerprint(self._files), kept)

    def labels(self) -> np.ndarray:
        """Reading them takes a pass over the data, so those of a large source are cached beside its index."""
        if self._labels is None and self._decoding and self._kept is None and len(self) >= _MANY_RECORDS:
            path = cache_path("labels", [self._decoding, self._index.stamp, self._limit])
            with contextlib.suppress(OSError, ValueError, EOFError):
                self._labels = np.asarray(np.load(path, mmap_mode="r"))
            if self._labels is None:
                labels = super().labels()
                store(path, lambda file: np.save(file, labels))
        return super().labels()

    @abstractmethod
    def _build_index(self, builder: IndexBuilder) -> None: ...

    @abstractmethod
    def _decode(self, values: Values, spans: np.ndarray, counts: np.ndarray) -> Rows:
        """Rows from the bytes of `spans`, of which record i has `counts[i]`."""

    def _adopt(self, abouts: Sequence[About], classes: Sequence[str] | None, color_order: str | None) -> None:
        """Takes the classes and colour order from the arguments, or else from the notes packed with the files."""
        one_of("color_order", color_order, (None, "rgb", "bgr"))
        for name, given in (("classes", classes), ("color_order", color_order)):
            found = [value for about in abouts if (value := getattr(about, name))]
            if given is None and any(value != found[0] for value in found):
                raise DataError(f"{self!r}: the files were packed with different {name}; say which with {name}=")
            setattr(self, name, given or next(iter(found), None))

    def _entries(self, indices: Any) -> Any:
        return indices if self._kept is None else self._kept[indices].astype(np.int64)

    def _read(self, indices: np.ndarray) -> Rows:
        entries, bounds = self._entries(indices), self._index.bounds
        if self.settings.shuffle == "block":
            self._load_blocks(entries)
        if len(self._index.spans) == len(self._index):
            spans, counts = self._index.spans[entries], np.ones(len(entries), np.int64)
            sizes = spans[:, LENGTH].copy()
        else:
            counts = bounds[entries + 1, 0] - bounds[entries, 0]
            firsts = np.cumsum(counts) - counts
            spans = self._index.spans[np.repeat(bounds[entries, 0] - firsts, counts) + np.arange(counts.sum())]
            sizes = np.add.reduceat(spans[:, LENGTH], firsts)
        refused = sizes > self._limit
        if any_refused := refused.any():
            spans[np.repeat(refused, counts), LENGTH] = 0
        rows = self._decode(self._fetch(spans), spans, counts)
        if any_refused:
            for row in np.flatnonzero(refused).tolist():
                rows.bad[row] = f"is {sizes[row]} bytes long, which is over max_record_bytes={self._limit}"
        if self.color_order == "bgr" and "image" in rows.fields:
            rows.fields["image"] = _reverse_colors(rows.fields["image"])
        return rows

    def _fetch(self, spans: np.ndarray) -> Values:
        offsets, lengths = spans[:, OFFSET].copy(), spans[:, LENGTH].copy()
        ends = np.cumsum(lengths)
        room = self._buffers.empty((1 << int(ends[-1]).bit_length(),), np.uint8)  # few sizes, so that they are reused
        values = Values(room[: ends[-1]], ends - lengths, ends)
        if len(self._files) == 1:
            self._files[0].read_into(values.data, values.starts, offsets, lengths)
            return values
        for file in np.unique(spans[:, FILE]):
            mine = spans[:, FILE] == file
            self._files[file].read_into(values.data, values.starts[mine], offsets[mine], lengths[mine])
        return values

    def _load_blocks(self, entries: np.ndarray) -> None:
        """Loads, in one long read each, the blocks that `entries` are the first to touch."""
        size = self.settings.block_size
        most = 4 * self.settings.block_window  # two windows overlap, and a shuffled block straddles two of these
        for block in np.unique(entries // size).tolist():
            if block in self._recent_blocks:
                continue
            self._recent_blocks[block] = None
            if len(self._recent_blocks) > most:
                self._recent_blocks.popitem(last=False)
            first, last = self._index.bounds[[block * size, min((block + 1) * size, len(self._index))], 0]
            spans = self._index.spans[first:last]
            for number in np.unique(spans[:, FILE]):
                offsets, lengths = spans[spans[:, FILE] == number][:, [OFFSET, LENGTH]].T
                start, length = int(offsets.min()), int((offsets + lengths).max() - offsets.min())
                # An LMDB that was not written in key order has its neighbours all over the file.
                if length <= 4 * int(lengths.sum()) + 4096 * len(lengths):
                    self._files[number].expect(start, length, most)


def _reverse_colors(column: np.ndarray | list[Any]) -> np.ndarray | list[Any]:
    if isinstance(column, np.ndarray):
        return column[:, ::-1] if column.ndim == 4 and column.shape[1] == 3 else column
    return [each[::-1] if getattr(each, "ndim", 0) == 3 and len(each) == 3 else each for each in column]
