"""LMDB databases, as Caffe writes them."""

import itertools
import os
from collections.abc import Iterator, Sequence
from typing import Any

import lmdb
import numpy as np

from flowlayers.data.contents import Contents, Writable
from flowlayers.data.files import PathLike, is_url
from flowlayers.data.index import IndexBuilder
from flowlayers.data.indexed import KeyValueSource
from flowlayers.data.lmdb_pages import walk
from flowlayers.data.values import encode_datum
from flowlayers.data.writing import new_data_file
from flowlayers.errors import DataError

_FIRST_MAP_BYTES = 1 << 20
_COMMIT_BYTES = 32 << 20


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
    note, count = contents.about(color_order), 0
    with new_data_file(path, "data.mdb", lambda: note, overwrite) as file:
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
