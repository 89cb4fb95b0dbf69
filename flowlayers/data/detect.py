"""Opens a data set of whichever format a path holds."""

import codecs
import contextlib
import gzip
import os
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from flowlayers.data.coco import Coco
from flowlayers.data.idx import Idx
from flowlayers.data.image_folder import Folder
from flowlayers.data.lmdb import Lmdb, data_version
from flowlayers.data.names import COMPRESSED_SUFFIXES, compressed_among, is_hidden, is_image_name, suffix_of
from flowlayers.data.shard import Shard
from flowlayers.data.source import Source
from flowlayers.data.storage import LocalFile, expand, is_url
from flowlayers.data.table import JSON_LINES_SUFFIXES, PARQUET_SUFFIXES, Table, parquet_among
from flowlayers.data.table_parquet import MAGIC
from flowlayers.data.table_rows import Guess
from flowlayers.data.tar import Tar
from flowlayers.data.tar_members import compression_of, is_header
from flowlayers.data.unpacking import Archive
from flowlayers.errors import DataError, SettingError

_MARKS = {"data.mdb": Lmdb, "CURRENT": Lmdb, "shard.dat": Shard}
_TABLE_SUFFIXES = (*PARQUET_SUFFIXES, *JSON_LINES_SUFFIXES)
_CSV_SUFFIXES = ("csv", "tsv")


def open_source(
    paths: Sequence[str], root: str | None = None, color_order: str | None = None, **settings: Any
) -> Source:
    """Opens LMDBs, shards, archives or tables; one folder, list or COCO file; or IDX images and then their labels."""
    found = expand(paths)
    kind = kind_of(found[0])
    if kind is Tar and Archive in map(kind_of, found[1:]):
        kind = Archive
    if kind is Folder and len(found) > 1 and all(suffix_of(path) in _CSV_SUFFIXES for path in found):
        kind = Table
    if root is not None and kind not in (Folder, Table, Coco):
        raise SettingError(f"a root goes with a list file, a table or COCO's JSON, but {found[0]} is not one")
    if color_order is not None and kind in (Folder, Idx, Table, Coco):
        raise SettingError(f"a colour order goes with raw images in an LMDB, a shard or a tar, not with {found[0]}")
    if kind is Folder and len(found) == 1:
        return Folder(found[0], root=root, **settings)
    if kind is Table:
        return _guessed_table(found, root=root, **settings)
    if kind is Coco and len(found) == 1:
        return Coco(found[0], root=root, **settings)
    if kind is Idx and len(found) <= 2:
        named = Path(found[0]).with_name(Path(found[0]).name.replace("images", "labels").replace("idx3", "idx1"))
        beside = named if named.exists() and named != Path(found[0]) else None
        return Idx(found[0], found[1] if len(found) == 2 else beside, **settings)
    if kind in (Folder, Idx, Coco):
        raise SettingError(f"{len(found)} paths were given, but only LMDBs, shards, tars and tables can be read as one")
    return kind(found, color_order=color_order, **settings)


def open_images(path: str | Path, **settings: Any) -> Source:
    """Opens a table in Parquet or JSON Lines, or else class folders or a list file."""
    if is_table(path):
        return _guessed_table([os.fspath(path)], **settings)
    return Folder(path, **settings)


def is_table(path: str | Path) -> bool:
    """Returns whether a path or a glob names Parquet or JSON Lines, or a folder of Parquet files."""
    path = os.path.expanduser(path)
    if os.path.isdir(path):
        return _kind_of_folder(path) is Table
    return suffix_of(path.partition("?")[0] if is_url(path) else path) in _TABLE_SUFFIXES


def _guessed_table(paths: Sequence[str], **settings: Any) -> Table:
    guess: Any = Guess.GUESS
    return Table(paths, image=guess, label=guess, **settings)


def kind_of(path: str) -> Any:
    if is_url(path):
        name = path.partition("?")[0].lower()
        if name.endswith(".tar"):
            return Tar
        if suffix_of(name) in (*_TABLE_SUFFIXES, *_CSV_SUFFIXES):
            return Table
        if suffix_of(name) == "json":
            return Coco
        return Archive if name.endswith(COMPRESSED_SUFFIXES) else Shard
    if os.path.isdir(path):
        return _kind_of_folder(path)
    head = LocalFile(path).read(0, 512)
    if data_version(head) or path.endswith(".mdb"):
        return Lmdb
    if head[257:262] == b"ustar":
        return Tar
    if path.endswith(".dat"):
        return Shard
    if packing := compression_of(head):
        is_idx = packing == "gzip" and not path.lower().endswith(COMPRESSED_SUFFIXES) and not _is_gzipped_tar(path)
        return Idx if is_idx else Archive
    if path.lower().endswith((".tar", *COMPRESSED_SUFFIXES)):
        return Tar
    if head.startswith(MAGIC) or suffix_of(path) in _TABLE_SUFFIXES:
        return Table
    if suffix_of(path) == "json":
        return Table if _is_json_lines(path) else Coco
    if is_image_name(path):
        raise DataError(f"{path} is one image; give its folder, or a list of images")
    return Idx if head.startswith(b"\0\0") else Folder


def _kind_of_folder(path: str) -> Any:
    try:
        names = [name for name in os.listdir(path) if not is_hidden(name)]
    except OSError as error:
        raise DataError(f"cannot list {path}: {error.strerror}") from error
    if marked := [kind for name, kind in _MARKS.items() if os.path.isfile(os.path.join(path, name))]:
        return marked[0]
    packed = compressed_among(names)
    if any(name.lower().endswith(".tar") for name in names):
        return Archive if packed else Tar
    # A zip file beside images or folders is most often the download that they came from.
    has_images = any(is_image_name(name) or os.path.isdir(os.path.join(path, name)) for name in names)
    if parquet_among(names) and not has_images:
        return Table
    return Archive if packed and not has_images else Folder


def _is_json_lines(path: str) -> bool:
    """Returns whether the first two lines each start an object, which those of one JSON document never do."""
    lines = LocalFile(path).read(0, 1 << 20).removeprefix(codecs.BOM_UTF8).splitlines()[:2]
    return len(lines) == 2 and all(line.startswith(b"{") for line in lines) and lines[0].rstrip().endswith(b"}")


def _is_gzipped_tar(path: str) -> bool:
    with contextlib.suppress(OSError, EOFError, zlib.error), gzip.open(path) as file:
        return is_header(file.read(512))
    return False
