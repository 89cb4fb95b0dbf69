"""The base of the LMDB, shard and tar sources, whose records are byte ranges ("spans") in a few large files."""

import contextlib
import dataclasses
import json
import logging
import zlib
from abc import abstractmethod
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from flowlayers.cache import cache_path, store
from flowlayers.checks import one_of, whole
from flowlayers.data.checksums import checksums
from flowlayers.data.index import FILE, LENGTH, OFFSET, VERSION, Index, IndexBuilder, load_index
from flowlayers.data.indexing import Indexing, refuse_read_only, store_index
from flowlayers.data.locations import locate, open_all
from flowlayers.data.remote import RemoteFile
from flowlayers.data.remote_spans import RemoteSpans
from flowlayers.data.servers import PerProcess
from flowlayers.data.source import MAX_RECORD_BYTES, NO_LABEL, BulkSource, class_names
from flowlayers.data.storage import File, LocalFile, Paths, expand, too_long
from flowlayers.data.stored_index import CheckedFiles, StoredIndex, find_entries
from flowlayers.data.values import Decoder, PackedBytes, decode_values
from flowlayers.errors import DataError
from flowlayers.stream.background import for_each
from flowlayers.stream.buffers import BufferPool
from flowlayers.stream.interfaces import Reader
from flowlayers.stream.position import digest
from flowlayers.stream.read_ahead import Release
from flowlayers.stream.rows import Rows
from flowlayers.wire.images import reversed_colors

METADATA_NAME = "flowlayers.json"
_METADATA_VERSION = 1

REMOTE_READERS = 16
_FOLDER_FILES = ("data.mdb", "shard.dat")
BAD_CHECKSUM = "does not match its checksum, so it has been damaged or changed since it was indexed"
_MANY_RECORDS = 10_000
_SMALL = 1 << 20  # local files this small are indexed again, rather than litter the cache
_log = logging.getLogger("flowlayers")


@dataclass(frozen=True)
class Metadata:
    """The contents of flowlayers.json: the class names, and the colour order of raw images."""

    classes: Sequence[str] | None = None
    color_order: str | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "classes", class_names(self.classes))
        one_of("color_order", self.color_order, (None, "rgb", "bgr"))

    def to_bytes(self) -> bytes:
        """Serialises the metadata as JSON."""
        return json.dumps({"version": _METADATA_VERSION, **vars(self)}).encode()

    @classmethod
    def from_bytes(cls, data: bytes | str, place: object) -> "Metadata":
        """Parses the JSON in `data`. Errors name the file `place`."""
        try:
            metadata = json.loads(data)
            if metadata["version"] != _METADATA_VERSION:
                raise DataError(
                    f"{place} has version {metadata['version']}; this flowlayers reads version {_METADATA_VERSION}"
                )
            return cls(metadata["classes"], metadata["color_order"])
        except (ValueError, KeyError, TypeError) as error:
            raise DataError(f"{place} is damaged ({error}); the data can be read without it") from error

    @classmethod
    def beside(cls, file: File) -> "Metadata":
        """Reads the metadata in the folder of a data.mdb or a shard.dat. It is empty if there is no such file."""
        folder, slash, name = file.name.rpartition("/")
        data = file.read_beside(METADATA_NAME) if name in _FOLDER_FILES else None
        return cls() if data is None else cls.from_bytes(data, folder + slash + METADATA_NAME)


class IndexedSource(BulkSource):
    """A source that reads through an index. A subclass finds the files, indexes them, and decodes records.

    key_filter: is given each key as bytes, and says whether it is a record.
    color_order: "bgr" or "rgb", the order in which raw images are stored. They are then handed on as RGB. Without it
        they keep their stored order, which is BGR if Caffe's convert_imageset wrote them.
    classes: the name of each label, in place of those that were packed with the data.
    readahead: whether the system may read past a record. Turn it off to shuffle data far larger than memory.
    max_record_bytes: a longer record is a bad one, and is not read.
    retries, storage_options: for URLs, how often to try a request again, and arguments for fsspec.
    cache_bytes: for URLs, how much of the local disk may hold what has been fetched, for later epochs and runs.
    """

    _kind: str
    """The name of the indexing method, which is part of the cache key."""
    _decoder: Decoder | None = None
    _caches = True
    """Whether to cache the index and the labels. That is pointless for temporary files."""
    _indexing: Indexing | None = None
    """Set while the source is opened only to store its index."""
    _files: Sequence[File]
    _index: Index

    def __init__(
        self,
        path: Paths,
        *,
        key_filter: Callable[[bytes], bool] | None = None,
        color_order: str | None = None,
        classes: Sequence[str] | None = None,
        readahead: bool = True,
        max_record_bytes: int = MAX_RECORD_BYTES,
        retries: int = 5,
        storage_options: Mapping[str, Any] | None = None,
        cache_bytes: int = 0,
        **settings: Any,
    ) -> None:
        super().__init__(**settings)
        self._limit = whole("max_record_bytes", max_record_bytes, 1)
        paths = [file for each in expand(path) for file in self._data_files(each)]
        self._locations = locations = locate(paths, readahead, retries, storage_options, cache_bytes)
        self._name = locations[0].name + (f" and {len(locations) - 1} more" if len(locations) > 1 else "")
        self._is_remote = any(location.server for location in locations)
        self._open(Metadata(classes, color_order), key_filter)

    def __add_index__(self, path: Paths, request: Indexing, options: Mapping[str, Any]) -> int:
        """Implements `add_index`, in place of the initialisation of a new source."""
        self._indexing, self._caches = request, False
        type(self).__init__(self, path, **options)
        return len(self._index)

    def __reader__(self) -> Reader:
        reader = super().__reader__()
        if not self._is_remote:
            return reader
        return dataclasses.replace(reader, preload=self._preload, preload_in_order=self._preload_in_order)

    def _open(self, stated: Metadata, key_filter: Callable[[bytes], bool] | None) -> None:
        """Finds or builds the index."""
        if self._indexing is not None:
            refuse_read_only(self._locations)
            self._scan()
            if len(self._index) == 0:
                raise DataError(f"{self!r} holds no records")
            notes = self._index.notes.get("files") or [{"kinds": [self._kind]}] * len(self._files)
            store_index(self._locations, self._files, self._index, notes, self._indexing)
            for file, text in self._index.notes["damage"]:
                _log.warning("%s: %s", self._locations[file].name, text)
            return
        if not self._use_stored_index():
            self._scan()
        index, locations = self._index, self._locations
        self._local = not self._is_remote and self._decoder is None
        self._readers = REMOTE_READERS if self._is_remote else 1
        self._apply_metadata(stated)
        self.damage = tuple(f"{locations[file].name}: {text}" for file, text in index.notes["damage"])
        for file, text in index.notes["warnings"]:
            _log.warning("%s %s", locations[file].name, text)
        self._kept = None
        if key_filter is not None:
            index.load_all()
            kept = (record for record in range(len(index)) if key_filter(index.key(record)))
            self._kept = np.fromiter(kept, np.min_scalar_type(len(index)))
        if len(self) == 0:
            detail = " that key_filter accepts" if len(index) else "".join(f"; {text}" for text in self.damage[:1])
            raise DataError(f"{self!r} holds no records{detail}")
        self._buffers = BufferPool(spare=4)
        self._recent_blocks: PerProcess[OrderedDict[int, None]] = PerProcess(OrderedDict)
        self._requests = PerProcess(RemoteSpans, self._files)

    def _scan(self) -> None:
        self._files = files = list(map(self._readable, open_all(self._locations)))
        self._is_remote = any(isinstance(file, RemoteFile) for file in files)
        is_worth_caching = self._caches and (self._is_remote or sum(file.size for file in files) > _SMALL)
        kind = self._kind if self._indexing is None else f"{self._kind} to store"  # That is never in the cache.
        self._index = load_index(kind, files, self._build_index, is_worth_caching)

    def _use_stored_index(self) -> bool:
        """Opens the source through the indexes beside its files, and returns whether they serve for all of them."""
        found = find_entries(self._locations)
        if not (listed := [each for each in found if each]):
            return False
        files, notes = CheckedFiles(self._locations, listed), None
        if len(listed) < len(found):
            reason = f"{self._locations[found.index(None)].name} has no index, though other files have"
        elif (notes := self._joined_notes([each.entry.notes for each in listed])) is None:
            reason = f"{listed[0].index.name} was made for another way of reading these files"
        else:
            reason = files.first_mismatch() or ""
        if reason or notes is None:
            _log.warning("%s, so the data is scanned and no checksum is verified; run `flowlayers index`", reason)
            return False
        self._files, self._index = files, StoredIndex(listed, notes, self._is_remote)
        return True

    def __len__(self) -> int:
        return len(self._index if self._kept is None else self._kept)

    def key(self, index: int) -> str:
        self._index.load(entries := self._entries(np.array([index])))
        return self._index.key(entries[0]).decode(errors="backslashreplace")

    def describe(self, index: int) -> str:
        spans, _ = self._index.locate(self._entries(np.array([index])))
        return f"{self._locations[spans[0, FILE]].name}, key {self.key(index)!r}"

    def fingerprint(self) -> str:
        kept = None if self._kept is None or len(self._kept) == len(self._index) else zlib.crc32(self._kept.data)
        return digest(self._index.fingerprint(self._files, self._is_remote), kept)

    def labels(self) -> np.ndarray:
        """Returns every label. That takes a pass over the data, so those of a large source are cached."""
        is_large = len(self) >= _MANY_RECORDS and self._decoder is None and self._kept is None
        is_stored = isinstance(self._index, StoredIndex)
        is_known = is_stored or all(file.is_versioned for file in self._files)
        if self._labels is None and is_large and self._caches and is_known:
            addresses = [location.address for location in self._locations]
            path = cache_path("labels", [VERSION, self._kind, addresses, self._index.stamp, self._limit])
            with contextlib.suppress(OSError, ValueError, EOFError):
                self._labels = np.asarray(np.load(path, mmap_mode="r"))
            if self._labels is None:
                labels = super().labels()
                if not (is_stored and (labels == NO_LABEL).any()):  # A damaged record may be restored.
                    store(path, lambda file: np.save(file, labels))
        return super().labels()

    @abstractmethod
    def _data_files(self, path: str) -> list[str]:
        """Returns the files that a path or URL stands for."""

    @abstractmethod
    def _stored_metadata(self) -> list[Metadata]: ...

    @abstractmethod
    def _build_index(self, builder: IndexBuilder) -> None: ...

    @abstractmethod
    def _decode(self, values: PackedBytes, spans: np.ndarray, counts: np.ndarray) -> Rows:
        """Decodes the bytes of `spans` into rows. Record i has `counts[i]` of the spans."""

    def _joined_notes(self, notes: Sequence[Mapping[str, Any]]) -> dict[str, Any] | None:
        """Returns what scanning would note of the files together, or None if it would find other records in them."""
        return {} if all(self._kind in each["kinds"] for each in notes) else None

    def _readable(self, file: File) -> File:
        """Returns the file to read. A subclass overrides this to substitute an unpacked copy."""
        return file

    def _apply_metadata(self, stated: Metadata) -> None:
        """Sets `classes` and `color_order` from `stated`, or else from the files' own metadata."""
        stored = self._stored_metadata()
        for name, given in vars(stated).items():
            found = [value for metadata in stored if (value := getattr(metadata, name))]
            if given is None and any(value != found[0] for value in found):
                raise DataError(f"{self!r}: the files were packed with different {name}; say which with {name}=")
            setattr(self, name, given or next(iter(found), None))

    def _entries(self, indices: Any) -> Any:
        """Converts record indices to index entries. They differ if `key_filter` leaves some out."""
        return indices if self._kept is None else self._kept[indices].astype(np.int64)

    def _locate(self, entries: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns the spans to read, and each record's number of spans and size. A record that is too long is empty."""
        spans, counts = self._index.locate(entries)
        is_plain = len(spans) == len(entries)
        sizes = spans[:, LENGTH].copy() if is_plain else np.add.reduceat(spans[:, LENGTH], np.cumsum(counts) - counts)
        if sizes.max() > self._limit:
            spans[np.repeat(sizes > self._limit, counts), LENGTH] = 0
        return spans, counts, sizes

    def _read(self, indices: np.ndarray) -> Rows:
        entries = self._entries(indices)
        if self.settings.shuffle == "block" and not self._is_remote:
            self._load_blocks(entries)
        spans, counts, sizes = self._locate(entries)
        values, refused = self._fetch(entries, spans), sizes > self._limit
        bad = {row: too_long(sizes[row], self._limit) for row in np.flatnonzero(refused).tolist()}
        if (expected := self._index.checksums(entries)) is not None:
            differs = checksums(values.data, np.where(refused, 0, sizes)) != expected
            bad = dict.fromkeys(np.flatnonzero(differs).tolist(), BAD_CHECKSUM) | bad
        rows = self._decode(values, spans, counts)
        rows.bad |= bad
        if self.color_order == "bgr" and "image" in rows.fields:
            rows.fields["image"] = reverse_colors(rows.fields["image"])
        return rows

    def _fetch(self, entries: np.ndarray, spans: np.ndarray) -> PackedBytes:
        offsets, lengths = spans[:, OFFSET].copy(), spans[:, LENGTH].copy()
        ends = np.cumsum(lengths)
        size = 1 << int(ends[-1]).bit_length()  # Powers of two are few, so that the pool can reuse them.
        scratch = self._buffers.empty((size,), np.uint8)
        values = PackedBytes(scratch[: ends[-1]], ends - lengths, ends)
        if self._is_remote:
            self._requests.get().read_into(values, entries, spans)
            return values
        if len(self._files) == 1:
            self._files[0].read_into(values.data, values.starts, offsets, lengths)
            return values
        for file in np.unique(spans[:, FILE]).tolist():
            mine = spans[:, FILE] == file
            self._files[file].read_into(values.data, values.starts[mine], offsets[mine], lengths[mine])
        return values

    def _preload(self, indices: np.ndarray) -> Release:
        entries, size = self._entries(indices), self.settings.block_size
        return self._requests.get().preload(entries, size, lambda some: self._locate(some)[:2])

    def _preload_in_order(self, indices: np.ndarray) -> Release:
        return self._requests.get().preload_in_order(self._entries(indices), lambda some: self._locate(some)[:2])

    def _load_blocks(self, entries: np.ndarray) -> None:
        """Preloads, in one long read of the disk each, the shuffle blocks that `entries` are the first to touch."""
        size, recent = self.settings.block_size, self._recent_blocks.get()
        most = 4 * self.settings.block_window  # two windows overlap, and a shuffled block straddles two of these
        for block in np.unique(entries // size).tolist():
            if block in recent:
                continue
            recent[block] = None
            if len(recent) > most:
                recent.popitem(last=False)
            spans, _ = self._index.locate(np.arange(block * size, min((block + 1) * size, len(self._index))))
            for number in np.unique(spans[:, FILE]).tolist():
                offsets, lengths = spans[spans[:, FILE] == number][:, [OFFSET, LENGTH]].T
                start, length = int(offsets.min()), int((offsets + lengths).max() - offsets.min())
                # An LMDB that was not written in key order has its neighbours all over the file.
                is_dense = length <= 4 * int(lengths.sum()) + 4096 * len(lengths)
                if is_dense and isinstance(file := self._files[number], LocalFile):
                    file.preload(start, length)


def add_index(kind: type[IndexedSource], path: Paths, request: Indexing, **options: Any) -> int:
    """Scans the files of a source of that `kind`, stores their index beside them, and returns its number of records."""
    return kind.__new__(kind).__add_index__(path, request, options)


class KeyValueSource(IndexedSource):
    """A source whose records are single values: Caffe Datums, SINGA Records or image files.

    decoder: turns a value's bytes into a dict of fields, for any other format.
    """

    def __init__(self, path: Paths, *, decoder: Decoder | None = None, **options: Any) -> None:
        self._decoder = decoder
        super().__init__(path, **options)

    def _stored_metadata(self) -> list[Metadata]:
        numbers = [number for number, each in enumerate(self._locations) if each.name.endswith(_FOLDER_FILES)]
        return for_each(lambda number: Metadata.beside(self._files[number]), numbers, self._is_remote)

    def _decode(self, values: PackedBytes, spans: np.ndarray, counts: np.ndarray) -> Rows:
        return decode_values(values, self._decoder)


def reverse_colors(column: np.ndarray | list[Any]) -> np.ndarray | list[Any]:
    """Reverses the channels of the raw colour images in a column."""
    if isinstance(column, np.ndarray):
        return column[:, ::-1] if column.ndim == 4 and column.shape[1] == 3 else column
    return list(map(reversed_colors, column))
