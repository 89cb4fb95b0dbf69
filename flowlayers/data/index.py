"""The index of a set of data files: each record's key, and where its bytes are.

Unless one is stored beside the files, it is built by scanning them, cached, and memory-mapped, so that opening a source
again costs neither time nor heap for each record.

Layout in the cache, little-endian: the records' bounds and the spans, both tables of int64; the keys; a JSON footer;
and the footer's length as a uint64.
"""

import contextlib
import json
import mmap
import shutil
import tempfile
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import IO, Any

import numpy as np

from flowlayers.cache import cache_path, store
from flowlayers.data.source import evenly_spaced
from flowlayers.data.storage import File
from flowlayers.errors import DataError
from flowlayers.stream.background import for_each
from flowlayers.stream.position import digest

VERSION = 2
"""Raise it whenever the same files would be indexed differently, so that no cached index keeps an old result."""
FILE, OFFSET, LENGTH, FIELD = range(4)
"""The columns of a span, which is a byte range. If records have several spans, FIELD indexes `notes["fields"]`."""
_PIECE = 4096
_SAMPLED_BYTES = 4096


class IndexBuilder:
    """Collects the records of a new index in temporary files."""

    def __init__(self, scratch: Sequence[IO[bytes]]) -> None:
        self.notes: dict[str, Any] = {"damage": [], "warnings": [], "fields": []}
        """JSON-ready findings to keep with the index. "damage" and "warnings" hold [file number, text] pairs."""
        self._bounds, self._spans, self._keys = self._scratch = scratch
        self._ends = np.zeros(2, np.int64)
        self._bounds.write(self._ends.tobytes())
        self._count = self._keys_sum = self._lengths_sum = 0
        self._pending: list[tuple[bytes, Sequence[tuple[int, int, int, int]]]] = []

    def add(self, key: bytes, spans: Sequence[tuple[int, int, int, int]]) -> None:
        """Adds one record."""
        self._pending.append((key, spans))
        if len(self._pending) == _PIECE:
            self._flush()

    def extend(self, keys: bytes, sizes: np.ndarray, spans: np.ndarray) -> None:
        """Adds records. `sizes` is (records, 2): how many of `spans`, and how many bytes of `keys`, each one has."""
        if len(sizes):
            bounds = self._ends + np.cumsum(sizes, axis=0)
            self._bounds.write(bounds.astype("<i8").tobytes())
            self._spans.write(spans.astype("<i8").tobytes())
            self._keys.write(keys)
            self._ends, self._count = bounds[-1], self._count + len(sizes)
            self._keys_sum = zlib.crc32(keys, self._keys_sum)
            self._lengths_sum = zlib.crc32(spans[:, LENGTH].astype("<i8").tobytes(), self._lengths_sum)

    def write(self, out: IO[bytes], stamp: str) -> None:
        """Writes the whole index."""
        self._flush()
        for section in self._scratch:
            section.seek(0)
            shutil.copyfileobj(section, out)
        sizes = {"records": self._count, "spans": int(self._ends[0]), "key_bytes": int(self._ends[1])}
        sums = [self._keys_sum, self._lengths_sum]
        footer = json.dumps({"version": VERSION, "stamp": stamp, "sums": sums, "notes": self.notes, **sizes}).encode()
        out.write(footer + len(footer).to_bytes(8, "little"))
        out.flush()

    def _flush(self) -> None:
        records, self._pending = self._pending, []
        sizes = np.array([(len(spans), len(key)) for key, spans in records])
        self.extend(b"".join(key for key, _ in records), sizes, np.array([s for _, spans in records for s in spans]))


class Index(ABC):
    """Record i has `spans[bounds[i, 0]:bounds[i + 1, 0]]`, and likewise its bytes of `keys`, once it is loaded."""

    stamp: str
    """Changes when the files do."""
    notes: dict[str, Any]

    @abstractmethod
    def __len__(self) -> int: ...

    @property
    def bounds(self) -> np.ndarray:
        return self._table("bounds")

    @property
    def spans(self) -> np.ndarray:
        return self._table("spans")

    @property
    def keys(self) -> np.ndarray:
        return self._table("keys")

    @abstractmethod
    def load(self, records: np.ndarray) -> None:
        """Makes the arrays valid for all the files that hold any of `records`."""

    @abstractmethod
    def load_all(self) -> None:
        """Makes the arrays valid for every record."""

    @abstractmethod
    def checksums(self, records: np.ndarray) -> np.ndarray | None:
        """Returns the CRC-32 of each loaded record's spans, if the index has them."""

    def key(self, record: int) -> bytes:
        """Returns the key of a loaded record."""
        bounds = self.bounds
        return self.keys[bounds[record, 1] : bounds[record + 1, 1]].tobytes()

    def locate(self, records: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Loads `records`, and returns a copy of their spans and how many each one has."""
        self.load(records)
        bounds, spans = self.bounds, self.spans
        if len(spans) == len(self):
            return spans[records], np.ones(len(records), np.int64)
        counts = bounds[records + 1, 0] - bounds[records, 0]
        firsts = np.cumsum(counts) - counts
        return spans[np.repeat(bounds[records, 0] - firsts, counts) + np.arange(counts.sum())], counts

    def fingerprint(self, files: Sequence[File], is_remote: bool) -> str:
        """Hashes every key and length, and both ends of evenly spaced values."""
        samples = []
        for file, offset, length, _ in self._sampled_spans().tolist():
            size = min(length, _SAMPLED_BYTES)
            samples += [(file, start, size) for start in sorted({offset, offset + length - size})]
        ends = for_each(lambda sample: files[sample[0]].read(*sample[1:]), samples, is_remote)
        return digest(len(self), self._sums(), zlib.crc32(b"".join(ends)))

    @abstractmethod
    def _table(self, name: str) -> np.ndarray: ...

    @abstractmethod
    def _sampled_spans(self) -> np.ndarray:
        """Returns evenly spaced spans."""

    @abstractmethod
    def _sums(self) -> list[int]:
        """Returns the CRC-32 of all keys, and that of all lengths."""


class ScannedIndex(Index):
    """An index that was made by scanning the files. It is mapped whole, and has no checksums."""

    def __init__(self, file: IO[bytes]) -> None:
        memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        length = int.from_bytes(memory[-8:], "little")
        footer = json.loads(memory[-8 - length : -8])
        self.stamp, self.notes, self._stored_sums = footer["stamp"], footer["notes"], footer["sums"]
        bounds = np.frombuffer(memory, "<i8", 2 * footer["records"] + 2).reshape(-1, 2)
        spans = np.frombuffer(memory, "<i8", 4 * footer["spans"], bounds.nbytes).reshape(-1, 4)
        keys = np.frombuffer(memory, np.uint8, footer["key_bytes"], bounds.nbytes + spans.nbytes)
        if bounds.nbytes + spans.nbytes + keys.nbytes + length + 8 != len(memory):
            raise ValueError("the index is not as long as it says")
        self._tables = {"bounds": bounds, "spans": spans, "keys": keys}

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def load(self, records: np.ndarray) -> None:
        pass

    def load_all(self) -> None:
        pass

    def checksums(self, records: np.ndarray) -> None:
        return None

    def _table(self, name: str) -> np.ndarray:
        return self._tables[name]

    def _sampled_spans(self) -> np.ndarray:
        return self.spans[evenly_spaced(len(self.spans))]

    def _sums(self) -> list[int]:
        return self._stored_sums


def load_index(kind: str, files: Sequence[File], build: Callable[[IndexBuilder], None], keep: bool) -> Index:
    """Returns the index of `files`: from the cache if they have not changed, and otherwise made by `build`.

    A new one is stored in the cache if `keep` says so.
    """
    path = cache_path("indexes", [VERSION, kind, [file.address for file in files]])
    stamp = digest([file.stamp for file in files])
    # An entry that is missing or damaged is simply made again.
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError), open(path, "rb") as cached:
        if (index := ScannedIndex(cached)).stamp == stamp:
            return index
    try:
        with contextlib.ExitStack() as stack:
            whole, *scratch = (stack.enter_context(tempfile.TemporaryFile()) for _ in range(4))
            builder = IndexBuilder(scratch)
            build(builder)
            builder.write(whole, stamp)
            if keep:
                store(path, lambda out: builder.write(out, stamp))
            return ScannedIndex(whole)
    except OSError as error:
        raise DataError(f"cannot index {files[0].name}: {error}") from error
