"""Finds the indexes that are stored beside a source's files, and reads through them one file at a time.

Opening a source costs one table of contents for each folder. A data file is opened, checked against its entry and has
its part of the index fetched only when a record in it is first read.
"""

import logging
import mmap
import os
import posixpath
import tempfile
import threading
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from flowlayers.data.checksums import joined_checksum
from flowlayers.data.index import FIELD, FILE, Index
from flowlayers.data.index_file import ADVICE, Entry, IndexFile, LaterVersionError
from flowlayers.data.locations import Location
from flowlayers.data.remote import UnavailableError
from flowlayers.data.servers import PerProcess
from flowlayers.data.source import evenly_spaced
from flowlayers.data.storage import INDEX_NAME, File
from flowlayers.errors import DataError
from flowlayers.stream.background import concurrently, for_each
from flowlayers.stream.position import digest

_log = logging.getLogger("flowlayers")


@dataclass(frozen=True, slots=True)
class Listed:
    """A data file's entry, and the index that holds it."""

    index: IndexFile
    entry: Entry


def own_index(location: Location) -> Location:
    """Returns where the index of just one file is. That of a data.mdb or a shard.dat is its folder's."""
    name = posixpath.basename(location.path)
    return location.beside(INDEX_NAME if name in ("data.mdb", "shard.dat") else f"{name}.{INDEX_NAME}")


def open_index(location: Location) -> IndexFile | None:
    """Opens an index, if there is one. One that cannot be read is passed over, since the data can be read without."""
    if location.server is None and not os.path.exists(location.path):
        return None
    try:
        return IndexFile(location.open())
    except UnavailableError:
        return None
    except LaterVersionError:
        raise
    except DataError as error:
        _log.warning("%s; it is passed over", error)
        return None


def find_entries(locations: Sequence[Location]) -> list[Listed | None]:
    """Looks each file up in its folder's index, or else in its own. A URL with a query has no neighbours."""
    found: list[Listed | None] = [None] * len(locations)
    asked: dict[str, IndexFile | None] = {}
    for index_of in (_folder_index, own_index):
        waiting = [n for n, each in enumerate(locations) if not found[n] and not (each.server and "?" in each.path)]
        places = {number: index_of(locations[number]) for number in waiting}
        new = {place.path: place for place in places.values() if place.path not in asked}
        asked |= zip(new, concurrently(open_index, list(new.values())), strict=True)
        for number, place in places.items():
            index = asked[place.path]
            if index and (entry := index.entries.get(locations[number].file_name)):
                found[number] = Listed(index, entry)
    return found


def _folder_index(location: Location) -> Location:
    return location.beside(INDEX_NAME)


class CheckedFiles(Sequence[File]):
    """A source's files, each opened on first use and checked against its entry."""

    def __init__(self, locations: Sequence[Location], listed: Sequence[Listed]) -> None:
        self._locations, self._listed = locations, listed
        self._opened: dict[int, File] = {}
        self._locks = PerProcess(_locks, len(locations))

    def __len__(self) -> int:
        return len(self._locations)

    def __getitem__(self, number: Any) -> Any:
        if (file := self._opened.get(number) or self._open(number)) is None:
            raise DataError(f"{self._mismatch(number)}; {ADVICE}")
        return file

    def first_mismatch(self) -> str | None:
        """Checks what is cheap to check now: the size of every local file, some of them in full, and one URL."""
        local = [number for number, location in enumerate(self._locations) if location.server is None]
        for number in local:
            path = self._locations[number].path
            if not os.path.isfile(path) or os.path.getsize(path) != self._listed[number].entry.size:
                return self._mismatch(number)
        sample = [local[each] for each in evenly_spaced(len(local))] or [0]
        return next((self._mismatch(number) for number in sample if self._open(number) is None), None)

    def _open(self, number: int) -> File | None:
        with self._locks.get()[number]:
            if number not in self._opened:
                if not self._listed[number].entry.describes(file := self._locations[number].open()):
                    return None
                self._opened[number] = file
        return self._opened[number]

    def _mismatch(self, number: int) -> str:
        return f"{self._locations[number].name} has changed since {self._listed[number].index.name} was made"


def _locks(count: int) -> list[threading.Lock]:
    return [threading.Lock() for _ in range(count)]


class _Tables:
    """The arrays of a whole index, in a sparse temporary file. They are mapped, so that they take no heap."""

    def __init__(self, files: int, records: int, spans: int, key_bytes: int) -> None:
        self.is_loaded, self.locks = np.zeros(files, bool), _locks(files)
        layout = {
            "bounds": ("<i8", (records + 1, 2)),
            "spans": ("<i8", (spans, 4)),
            "checksums": ("<u4", (records,)),
            "keys": ("u1", (key_bytes,)),
        }
        sizes = [np.dtype(dtype).itemsize * int(np.prod(shape)) for dtype, shape in layout.values()]
        self._starts = dict(zip(layout, np.cumsum([0, *sizes]).tolist(), strict=False))
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._file.truncate(sum(sizes))
        memory = mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ)
        memory.madvise(mmap.MADV_RANDOM)
        self.arrays = {
            name: np.ndarray(shape, dtype, memory, self._starts[name]) for name, (dtype, shape) in layout.items()
        }

    def write(self, name: str, row: int, values: np.ndarray) -> None:
        """Writes rows through the file, because a full disk is then an error, and through the map would be a crash."""
        table = self.arrays[name]
        data, at = memoryview(values.astype(table.dtype).tobytes()), self._starts[name] + row * table.strides[0]
        while data:
            written = os.pwrite(self._file.fileno(), data, at)
            data, at = data[written:], at + written


class StoredIndex(Index):
    """The index of a source, put together from stored parts as they are needed."""

    def __init__(self, listed: Sequence[Listed], notes: dict[str, Any], is_remote: bool) -> None:
        self._listed, self._is_remote = listed, is_remote
        self._entries = entries = [each.entry for each in listed]
        counts = np.array([(0, 0, 0), *((entry.records, entry.spans, entry.key_bytes) for entry in entries)])
        self._first_records, self._first_spans, self._first_keys = firsts = np.cumsum(counts, axis=0).T.copy()
        self._tables = PerProcess(_Tables, len(entries), *firsts[:, -1].tolist())
        kinds = dict.fromkeys(tuple(field) for entry in entries for field in entry.notes["fields"])
        self._field_numbers = {field: number for number, field in enumerate(kinds)}
        self.notes = notes | {"fields": list(kinds)}
        for name in ("damage", "warnings"):
            self.notes[name] = [[number, text] for number, entry in enumerate(entries) for text in entry.notes[name]]
        self.stamp = digest([entry.part_sum for entry in entries])

    def __len__(self) -> int:
        return int(self._first_records[-1])

    def checksums(self, records: np.ndarray) -> np.ndarray:
        return self._tables.get().arrays["checksums"][records]

    def load(self, records: np.ndarray) -> None:
        self._load_files(np.searchsorted(self._first_records, records, side="right") - 1)

    def load_all(self) -> None:
        self._load_files(np.arange(len(self._entries)))

    def _table(self, name: str) -> np.ndarray:
        return self._tables.get().arrays[name]

    def _sampled_spans(self) -> np.ndarray:
        numbers = evenly_spaced(int(self._first_spans[-1]))
        self._load_files(np.searchsorted(self._first_spans, numbers, side="right") - 1)
        return self.spans[numbers]

    def _sums(self) -> list[int]:
        keys = lengths = 0
        for entry in self._entries:
            keys = joined_checksum(keys, entry.keys_sum, entry.key_bytes)
            lengths = joined_checksum(lengths, entry.lengths_sum, 8 * entry.spans)
        return [keys, lengths]

    def _load_files(self, numbers: np.ndarray) -> None:
        try:
            if len(missing := numbers[~self._tables.get().is_loaded[numbers]]):
                for_each(self._load_file, np.unique(missing).tolist(), self._is_remote)
        except OSError as error:
            raise DataError(
                f"cannot unpack {self._listed[0].index.name} in {tempfile.gettempdir()}: {error.strerror}; TMPDIR"
                " chooses another folder"
            ) from error

    def _load_file(self, number: int) -> None:
        tables, index, entry = self._tables.get(), self._listed[number].index, self._entries[number]
        with tables.locks[number]:
            if tables.is_loaded[number]:
                return
            part, record = index.part(entry), self._first_records[number]
            firsts = self._first_spans[number], self._first_keys[number]
            fields = [self._field_numbers[tuple(field)] for field in entry.notes["fields"]]
            part.spans[:, FILE], part.spans[:, FIELD] = number, np.array(fields or [0])[part.spans[:, FIELD]]
            tables.write("bounds", record, np.cumsum(np.vstack([firsts, part.sizes]), axis=0))
            tables.write("spans", firsts[0], part.spans)
            tables.write("checksums", record, part.checksums)
            tables.write("keys", firsts[1], np.frombuffer(part.keys, np.uint8))
            tables.is_loaded[number] = True
