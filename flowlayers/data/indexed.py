"""The base of the LMDB, shard and tar sources, whose records are byte ranges ("spans") in a few large files."""

import contextlib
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
from flowlayers.data.index import FILE, LENGTH, OFFSET, VERSION, IndexBuilder, load_index
from flowlayers.data.remote import RemoteFile, open_files
from flowlayers.data.servers import PerProcess
from flowlayers.data.source import MAX_RECORD_BYTES, BulkSource, class_names
from flowlayers.data.storage import File, Paths, expand, too_long
from flowlayers.data.values import Decoder, PackedBytes, decode_values
from flowlayers.errors import DataError
from flowlayers.stream.buffers import BufferPool
from flowlayers.stream.position import digest
from flowlayers.stream.rows import Rows
from flowlayers.wire.images import reversed_colors

METADATA_NAME = "flowlayers.json"
_METADATA_VERSION = 1

_REMOTE_READERS = 4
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
        data = file.read_beside(METADATA_NAME) if name in ("data.mdb", "shard.dat") else None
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
    """

    _kind: str
    """The name of the indexing method, which is part of the cache key."""
    _decoder: Decoder | None = None
    _caches = True
    """Whether to cache the index and the labels. That is pointless for temporary files."""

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
        **settings: Any,
    ) -> None:
        super().__init__(**settings)
        stated, self._limit = Metadata(classes, color_order), whole("max_record_bytes", max_record_bytes, 1)
        paths = [file for each in expand(path) for file in self._data_files(each)]
        self._files = files = list(map(self._readable, open_files(paths, readahead, retries, storage_options)))
        self._name = files[0].name + (f" and {len(files) - 1} more" if len(files) > 1 else "")
        remote = any(isinstance(file, RemoteFile) for file in files)
        self._local, self._readers = not remote and self._decoder is None, _REMOTE_READERS if remote else 1
        is_worth_caching = self._caches and (remote or sum(file.size for file in files) > _SMALL)
        self._index = index = load_index(self._kind, files, self._build_index, is_worth_caching)
        self._apply_metadata(stated)
        self.damage = tuple(f"{files[file].name}: {text}" for file, text in index.notes["damage"])
        for file, text in index.notes["warnings"]:
            _log.warning("%s %s", files[file].name, text)
        self._kept = None
        if key_filter is not None:
            kept = (record for record in range(len(index)) if key_filter(index.key(record)))
            self._kept = np.fromiter(kept, np.min_scalar_type(len(index)))
        if len(self) == 0:
            detail = " that key_filter accepts" if len(index) else "".join(f"; {text}" for text in self.damage[:1])
            raise DataError(f"{self!r} holds no records{detail}")
        self._buffers = BufferPool(spare=4)
        self._recent_blocks: PerProcess[OrderedDict[int, None]] = PerProcess(OrderedDict)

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
        """Returns every label. That takes a pass over the data, so those of a large source are cached."""
        is_large = self._decoder is None and self._kept is None and len(self) >= _MANY_RECORDS
        if self._labels is None and is_large and self._caches and all(file.is_versioned for file in self._files):
            addresses = [file.address for file in self._files]
            path = cache_path("labels", [VERSION, self._kind, addresses, self._index.stamp, self._limit])
            with contextlib.suppress(OSError, ValueError, EOFError):
                self._labels = np.asarray(np.load(path, mmap_mode="r"))
            if self._labels is None:
                labels = super().labels()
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
                rows.bad[row] = too_long(sizes[row], self._limit)
        if self.color_order == "bgr" and "image" in rows.fields:
            rows.fields["image"] = _reverse_colors(rows.fields["image"])
        return rows

    def _fetch(self, spans: np.ndarray) -> PackedBytes:
        offsets, lengths = spans[:, OFFSET].copy(), spans[:, LENGTH].copy()
        ends = np.cumsum(lengths)
        size = 1 << int(ends[-1]).bit_length()  # Powers of two are few, so that the pool can reuse them.
        scratch = self._buffers.empty((size,), np.uint8)
        values = PackedBytes(scratch[: ends[-1]], ends - lengths, ends)
        if len(self._files) == 1:
            self._files[0].read_into(values.data, values.starts, offsets, lengths)
            return values
        for file in np.unique(spans[:, FILE]):
            mine = spans[:, FILE] == file
            self._files[file].read_into(values.data, values.starts[mine], offsets[mine], lengths[mine])
        return values

    def _load_blocks(self, entries: np.ndarray) -> None:
        """Preloads, in one long read each, the shuffle blocks that `entries` are the first to touch."""
        size, recent = self.settings.block_size, self._recent_blocks.get()
        most = 4 * self.settings.block_window  # two windows overlap, and a shuffled block straddles two of these
        for block in np.unique(entries // size).tolist():
            if block in recent:
                continue
            recent[block] = None
            if len(recent) > most:
                recent.popitem(last=False)
            first, last = self._index.bounds[[block * size, min((block + 1) * size, len(self._index))], 0]
            spans = self._index.spans[first:last]
            for number in np.unique(spans[:, FILE]):
                offsets, lengths = spans[spans[:, FILE] == number][:, [OFFSET, LENGTH]].T
                start, length = int(offsets.min()), int((offsets + lengths).max() - offsets.min())
                # An LMDB that was not written in key order has its neighbours all over the file.
                if length <= 4 * int(lengths.sum()) + 4096 * len(lengths):
                    self._files[number].preload(start, length, most)


class KeyValueSource(IndexedSource):
    """A source whose records are single values: Caffe Datums, SINGA Records or image files.

    decoder: turns a value's bytes into a dict of fields, for any other format.
    """

    def __init__(self, path: Paths, *, decoder: Decoder | None = None, **options: Any) -> None:
        self._decoder = decoder
        super().__init__(path, **options)

    def _stored_metadata(self) -> list[Metadata]:
        return [Metadata.beside(file) for file in self._files]

    def _decode(self, values: PackedBytes, spans: np.ndarray, counts: np.ndarray) -> Rows:
        return decode_values(values, self._decoder)


def _reverse_colors(column: np.ndarray | list[Any]) -> np.ndarray | list[Any]:
    if isinstance(column, np.ndarray):
        return column[:, ::-1] if column.ndim == 4 and column.shape[1] == 3 else column
    return list(map(reversed_colors, column))
