"""Reads and writes LMDB databases as Caffe uses them.

Reading does not go through py-lmdb, which releases the GIL twice for every record. Instead the B+tree is walked once to
index where each value lies in the file, and a batch is then one call without the GIL. That also needs no lock file and
no handle (a process may have only one for each path), and turns damage into an error rather than a crash. It reads the
64-bit little-endian files of LMDB 0.9 and 1.0.
"""

import functools
import itertools
import mmap
import os
import struct
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import lmdb
import numpy as np

from flowlayers.data.index import IndexBuilder
from flowlayers.data.indexed import KeyValueSource, add_index
from flowlayers.data.indexing import Indexing
from flowlayers.data.storage import File, PathLike, is_url
from flowlayers.data.values import encode_datum
from flowlayers.data.writing import Contents, Writable, new_data_file
from flowlayers.errors import DataError

_FIRST_MAP_BYTES = 1 << 20
_COMMIT_BYTES = 32 << 20

_MAGIC = struct.pack("<I", 0xBEEFC0DE)
_HEADER_BYTES = {1: 16, 3: 24}
"""The length of a page's header, by data version. Its last 6 bytes are the flags and the bounds of its free space."""
_META = struct.Struct("<8x16x I44x 4xHH24xQQ QQ")
_BRANCH_PAGE, _LEAF_PAGE = 1, 2
_OVERFLOW_NODE, _NAMED_DATABASE_NODE = 1, 2
_DUPLICATE_KEYS = 4
_NODE_BYTES = 8
_PAGES_AT_ONCE = 512


class Lmdb(KeyValueSource):
    """The records of one or several LMDBs, in key order. Nothing is written or locked, so they may be read-only.

    Values are Caffe Datums (raw, float or encoded), SINGA Records or image files, and give the fields "image" and
    "label". Keys such as `__len__`, with two underscores at both ends, are not records.

    path: a folder with a data.mdb, a single-file database, a glob, or a list of those.

    The keyword arguments are those of `KeyValueSource`, `IndexedSource` and `Settings`; docs/data.md lists them.
    """

    _kind = "lmdb"

    def _data_files(self, path: str) -> list[str]:
        if is_url(path):
            raise DataError("an LMDB cannot be read from a URL; copy it here, or pack it as a tar")
        if not os.path.isdir(path):
            return [path]
        if os.path.exists(file := os.path.join(path, "data.mdb")):
            return [file]
        if os.path.exists(os.path.join(path, "CURRENT")):
            raise DataError(f"{path} is a LevelDB, which is not supported; convert it to an LMDB")
        raise DataError(f"{path} is not an LMDB: it has no data.mdb")

    def _build_index(self, builder: IndexBuilder) -> None:
        for number, file in enumerate(self._files):
            empty = True
            for keys, key_lengths, offsets, lengths in walk(file):
                ends = np.cumsum(key_lengths)
                corners = np.stack([ends - key_lengths, ends - key_lengths + 1, ends - 2, ends - 1])
                kept = (key_lengths < 5) | (keys.take(corners, mode="clip") != ord("_")).any(axis=0)
                spans = np.stack([np.full_like(ends, number), offsets, lengths, np.zeros_like(ends)], axis=1)
                sizes = np.stack([np.ones_like(ends), key_lengths], axis=1)
                builder.extend(keys[np.repeat(kept, key_lengths)].tobytes(), sizes[kept], spans[kept])
                empty &= not kept.any()
            if empty:
                raise DataError(f"{file.name} is an empty database: it holds no records")


def write_lmdb(path: PathLike, records: Writable, *, color_order: str | None = None, overwrite: bool = False) -> int:
    """Writes a source, or any iterable of records, to the folder `path` as Caffe Datums, and returns their number.

    An array becomes a raw Datum if it is uint8 and a float Datum otherwise; an image file's bytes become an encoded
    one. `color_order="bgr"` stores RGB arrays as Caffe does. The database appears whole or not at all.
    """
    contents = Contents.of(records)
    metadata, count = contents.metadata(color_order), 0
    index = functools.partial(add_index, Lmdb, request=Indexing())
    with new_data_file(path, "data.mdb", lambda: metadata, overwrite, contents.is_indexed, index) as file:
        try:
            with lmdb.open(str(file), _FIRST_MAP_BYTES, subdir=False, lock=False, sync=False, mode=0o666) as database:
                items = contents.encoded(encode_datum, color_order)
                while some := list(_up_to_a_commit(items)):
                    _put_growing(database, some)
                    count += len(some)
        except lmdb.Error as error:
            raise OSError(str(error)) from error
    return count


def _up_to_a_commit(items: Iterator[tuple[bytes, bytes]]) -> Iterator[tuple[bytes, bytes]]:
    size = 0
    for key, value in itertools.islice(items, 1 << 16):
        yield key, value
        if (size := size + len(value)) >= _COMMIT_BYTES:
            return


def _put_growing(database: Any, items: Sequence[tuple[bytes, bytes]]) -> None:
    while True:
        try:
            with database.begin(write=True) as transaction:
                transaction.cursor().putmulti(items, append=True)
            return
        except lmdb.MapFullError:
            database.set_mapsize(2 * database.info()["map_size"])


class Entries(NamedTuple):
    """Neighbouring entries in key order. `keys` holds their keys end to end."""

    keys: np.ndarray
    key_lengths: np.ndarray
    offsets: np.ndarray
    lengths: np.ndarray


class _Meta(NamedTuple):
    page_bytes: int
    flags: int
    depth: int
    entries: int
    root: int
    last_page: int
    transaction: int


def data_version(head: bytes) -> int | None:
    """Returns the data version of the LMDB file that starts with `head`, if it is one that can be read."""
    versions = (v for v, at in _HEADER_BYTES.items() if head[at : at + 8] == _MAGIC + struct.pack("<I", v))
    return next(versions, None)


def walk(file: File) -> Iterator[Entries]:
    """Yields the entries of the unnamed database, as of the last commit."""
    version = data_version(file.read(0, 32))
    if version is None:
        raise DataError(f"{file.name} is not an LMDB file of a 64-bit machine: it starts with {file.read(0, 12)!r}")
    with file.open() as opened:
        memory = mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ)
    memory.madvise(mmap.MADV_RANDOM)  # the pages between the tree's own hold values, which are not needed now
    try:
        yield from _Tree(memory, version, file.name).entries()
    except (IndexError, struct.error, OverflowError) as error:
        raise DataError(f"{file.name} is truncated or damaged: its tree leads outside the file's pages") from error


class _Tree:
    def __init__(self, memory: mmap.mmap, version: int, name: str) -> None:
        self._name, self._version, self._header = name, version, _HEADER_BYTES[version]
        self._memory, self._bytes = memory, np.frombuffer(memory, np.uint8)
        self._words = np.frombuffer(memory, "<u2", len(memory) // 2)
        first = _Meta(*_META.unpack_from(memory, self._header))
        second = _Meta(*_META.unpack_from(memory, first.page_bytes + self._header))
        self._page_bytes = first.page_bytes
        self._meta = max(first, second, key=lambda meta: meta.transaction)
        self._other_meta = first if self._meta is second else second
        self._found = 0

    def entries(self) -> Iterator[Entries]:
        if self._meta.flags & _DUPLICATE_KEYS:
            raise DataError(f"{self._name} allows several values for a key (MDB_DUPSORT), which is not supported")
        self._require(self._page_bytes in [1 << bits for bits in range(9, 17)] and self._meta.depth <= 32)
        self._require_last_commit()
        self._is_used = np.zeros(len(self._bytes) // self._page_bytes, bool)
        if self._meta.entries:
            yield from self._below(np.array([self._meta.root], np.int64), self._meta.depth)
        self._require(self._found == self._meta.entries)

    def _require_last_commit(self) -> None:
        """Raises if the newer of the two meta pages is lost, since the older one shows fewer records."""
        has_both = data_version(self._memory[self._page_bytes : self._page_bytes + 32]) == self._version
        last, other = self._meta, self._other_meta
        follows = last.transaction == other.transaction + 1 and last.last_page >= other.last_page
        if not has_both or other.last_page == 0 or (other.entries > last.entries and not follows):
            raise DataError(f"{self._name} is damaged: its meta pages do not tell which commit was the last")

    def _claim(self, pages: np.ndarray) -> None:
        """Marks `pages` as visited, and raises if any already was. That ends the walk of a tree with a cycle."""
        if len(pages) and (pages.min() < 0 or pages.max() >= len(self._is_used)):
            raise IndexError
        self._require(not self._is_used[pages].any() and np.diff(np.sort(pages)).all())
        self._is_used[pages] = True

    def _below(self, all_pages: np.ndarray, depth: int) -> Iterator[Entries]:
        for first in range(0, len(all_pages), _PAGES_AT_ONCE):
            nodes = self._nodes(all_pages[first : first + _PAGES_AT_ONCE], _BRANCH_PAGE if depth > 1 else _LEAF_PAGE)
            if depth > 1:
                yield from self._below(self._number(nodes, 3), depth - 1)
            else:
                yield self._leaves(nodes)

    def _nodes(self, pages: np.ndarray, kind: int) -> np.ndarray:
        """Returns the offsets of the nodes of `pages`, in order."""
        self._claim(pages)
        starts = pages * self._page_bytes
        if len(pages) > 1:
            for start in (starts - starts % mmap.PAGESIZE).tolist():  # lets a cold disk fetch them side by side
                self._memory.madvise(mmap.MADV_WILLNEED, start, self._page_bytes)
        tables = starts + self._header
        base = self._header if self._version == 3 else 0  # what offsets within a page count from
        counts = (self._number(tables - 4, 1) + base - self._header) // 2
        self._require((self._number(starts, 3) == pages) & (self._number(tables - 6, 1) & 3 == kind))
        self._require((counts > 0) & (counts * _NODE_BYTES < self._page_bytes))
        within = base + self._number(_ranges(tables, counts, 2), 1)
        lowest = np.repeat(base + self._number(tables - 2, 1), counts)
        self._require((within % 2 == 0) & (within >= lowest) & (within + _NODE_BYTES <= self._page_bytes))
        return np.repeat(starts, counts) + within

    def _leaves(self, nodes: np.ndarray) -> Entries:
        self._found += len(nodes)
        self._require(self._found <= self._meta.entries)
        lengths, flags, key_lengths = self._number(nodes, 2), self._number(nodes + 4, 1), self._number(nodes + 6, 1)
        if (flags & _NAMED_DATABASE_NODE).any():
            raise DataError(f"{self._name} holds named databases, but only an unnamed one can be read")
        self._require((key_lengths > 0) & (flags & ~_OVERFLOW_NODE == 0))
        offsets = nodes + _NODE_BYTES + key_lengths + (key_lengths % 2 if self._version == 3 else 0)
        large = flags & _OVERFLOW_NODE != 0
        ends = offsets + np.where(large, 8, lengths)
        self._require((ends - 1) // self._page_bytes == nodes // self._page_bytes)
        self._require(np.sort(ends)[:-1] <= np.sort(nodes)[1:])  # no two nodes overlap
        pages = self._bytes[offsets[large, None] + np.arange(8)].view("<i8")[:, 0]
        self._claim(pages)
        offsets[large] = pages * self._page_bytes + self._header
        if (offsets + lengths > len(self._bytes)).any():
            raise IndexError
        return Entries(self._bytes[_ranges(nodes + _NODE_BYTES, key_lengths, 1)], key_lengths, offsets, lengths)

    def _number(self, offsets: np.ndarray, words: int) -> np.ndarray:
        """Reads a little-endian integer of `words` 16-bit words at each of `offsets`, which are even."""
        parts = (self._words[offsets // 2 + word].astype(np.int64) << 16 * word for word in range(words))
        return sum(parts, np.zeros(len(offsets), np.int64))

    def _require(self, condition: np.ndarray | np.bool_ | bool) -> None:
        if not np.all(condition):
            raise DataError(f"{self._name} is damaged: its pages do not form a tree of {self._meta.entries} entries")


def _ranges(starts: np.ndarray, counts: np.ndarray, step: int) -> np.ndarray:
    """Concatenates, for each i, the `counts[i]` numbers that start at `starts[i]` and are `step` apart."""
    return np.repeat(starts - step * (np.cumsum(counts) - counts), counts) + step * np.arange(counts.sum())
