"""Opens a data set of whichever format a path holds."""

import contextlib
import gzip
import os
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from flowlayers.data.idx import Idx
from flowlayers.data.image_folder import Folder
from flowlayers.data.lmdb import Lmdb, data_version
from flowlayers.data.names import COMPRESSED_SUFFIXES, compressed_among, is_hidden, is_image_name
from flowlayers.data.shard import Shard
from flowlayers.data.source import Source
from flowlayers.data.storage import LocalFile, expand, is_url
from flowlayers.data.tar import Tar
from flowlayers.data.tar_members import compression_of, is_header
from flowlayers.data.unpacking import Archive
from flowlayers.errors import DataError, SettingError

_MARKS = {"data.mdb": Lmdb, "CURRENT": Lmdb, "shard.dat": Shard}


def open_source(
    paths: Sequence[str], root: str | None = None, color_order: str | None = None, **settings: Any
) -> Source:
    """Opens LMDBs, shards or archives; one folder or list of images; or IDX images and then their labels."""
    found = expand(paths)
    kind = _kind(found[0])
    if kind is Tar and Archive in map(_kind, found[1:]):
        kind = Archive
    if root is not None and kind is not Folder:
        raise SettingError(f"a root goes with a list file, but {found[0]} is not one")
    if color_order is not None and kind in (Folder, Idx):
        raise SettingError(f"a colour order goes with raw images in an LMDB, a shard or a tar, not with {found[0]}")
    if kind is Folder and len(found) == 1:
        return Folder(found[0], root=root, **settings)
    if kind is Idx and len(found) <= 2:
        named = Path(found[0]).with_name(Path(found[0]).name.replace("images", "labels").replace("idx3", "idx1"))
        beside = named if named.exists() and named != Path(found[0]) else None
        return Idx(found[0], found[1] if len(found) == 2 else beside, **settings)
    if kind in (Folder, Idx):
        raise SettingError(f"{len(found)} paths were given, but only LMDBs, shards and tars can be read as one")
    return kind(found, color_order=color_order, **settings)


def _kind(path: str) -> Any:
    if is_url(path):
        name = path.partition("?")[0].lower()
        if name.endswith(".tar"):
            return Tar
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
    return Archive if packed and not has_images else Folder


def _is_gzipped_tar(path: str) -> bool:
    with contextlib.suppress(OSError, EOFError, zlib.error), gzip.open(path) as file:
        return is_header(file.read(512))
    return False
