"""Opens a data set of whichever format a path holds."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from flowlayers.data.files import LocalFile, expand, is_url
from flowlayers.data.folder import Folder
from flowlayers.data.idx import Idx
from flowlayers.data.lmdb import Lmdb
from flowlayers.data.lmdb_pages import data_version
from flowlayers.data.names import is_image_name
from flowlayers.data.shard import Shard
from flowlayers.data.source import Source
from flowlayers.data.tar import Tar
from flowlayers.errors import DataError, SettingError

_MARKS = {"data.mdb": Lmdb, "CURRENT": Lmdb, "shard.dat": Shard}


def open_source(
    paths: Sequence[str], root: str | None = None, color_order: str | None = None, **settings: Any
) -> Source:
    """The source at `paths`: LMDBs, shards or tars; one folder or list of images; or IDX images, then labels."""
    found = expand(paths)
    kind = _kind(found[0])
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
        return Tar if path.partition("?")[0].lower().endswith(".tar") else Shard
    if os.path.isdir(path):
        try:
            names = os.listdir(path)
        except OSError as error:
            raise DataError(f"cannot list {path}: {error.strerror}") from error
        marked = [kind for name, kind in _MARKS.items() if os.path.isfile(os.path.join(path, name))]
        return marked[0] if marked else Tar if any(name.lower().endswith(".tar") for name in names) else Folder
    head = LocalFile(path).read(0, 512)
    if data_version(head) or path.endswith(".mdb"):
        return Lmdb
    if head[257:262] == b"ustar" or path.lower().endswith((".tar", ".tgz", ".tar.gz")):
        return Tar
    if path.endswith(".dat"):
        return Shard
    if is_image_name(path):
        raise DataError(f"{path} is one image; give its folder, or a list of images")
    return Idx if head.startswith((b"\0\0", b"\x1f\x8b")) else Folder
