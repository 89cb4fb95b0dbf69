"""Adds an index to tars, shards or LMDBs that exist already."""

import os
from collections.abc import Callable, Sequence

from flowlayers.data import Lmdb, Shard, Tar
from flowlayers.data.detect import kind_of
from flowlayers.data.indexed import add_index
from flowlayers.data.indexing import Indexing
from flowlayers.data.storage import expand
from flowlayers.data.unpacking import Archive
from flowlayers.errors import SettingError


def index(
    paths: Sequence[str],
    *,
    key_ends: str | None = None,
    overwrite: bool = False,
    progress: Callable[[int, int], object] = lambda done, total: None,
) -> int:
    """Reads every record at `paths`, stores an index in each folder, and returns the number of records."""
    found = expand(paths)
    kind = kind_of(found[0])
    if kind is Archive:
        raise SettingError(
            f"{found[0]} is or holds a compressed archive, which no index can read in any order; unzip it, use"
            " `flowlayers pack`, or stream it with Tar(..., index=False)"
        )
    if kind not in (Tar, Shard, Lmdb):
        raise SettingError(f"only tars, shards and LMDBs have an index, and {found[0]} is none; use `flowlayers pack`")
    if key_ends is not None and kind is not Tar:
        raise SettingError(f"--key-ends goes with tars, but {found[0]} is not one")
    request = Indexing(overwrite, is_folder=all(map(os.path.isdir, found)), progress=progress)
    return add_index(kind, found, request, **({} if key_ends is None else {"key_ends": key_ends}))
