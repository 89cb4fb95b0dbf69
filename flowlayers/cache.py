"""The cache folder, for files that can be made again: indexes, labels, downloads and CUDA kernels.

Reading never writes beside the data.
"""

import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import IO

from flowlayers.errors import DataError
from flowlayers.files import atomic_write
from flowlayers.stream.position import digest

_log = logging.getLogger("flowlayers")


def cache_path(kind: str, identity: object) -> Path:
    """Returns the path of the entry for the JSON-ready `identity`, under $FLOWLAYERS_CACHE or the user's cache."""
    shared = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("FLOWLAYERS_CACHE") or Path(shared, "flowlayers"), kind, digest(identity))


def store(path: Path, write: Callable[[IO[bytes]], object]) -> None:
    """Saves an entry. A failure is only a warning, since it costs nothing but time."""
    try:
        with atomic_write(path) as partial, open(partial, "wb") as file:
            write(file)
    except OSError as error:
        _log.warning("cannot write to the cache (%s), so the next start will be slow too; set FLOWLAYERS_CACHE", error)


def cached_file(kind: str, identity: object, fetch: Callable[[str], None]) -> Path:
    """Returns the path of an entry, which `fetch(path)` writes if it is not there yet."""
    path = cache_path(kind, identity)
    if not path.exists():
        try:
            with atomic_write(path) as partial:
                fetch(str(partial))
        except OSError as error:
            raise DataError(f"cannot write to {path.parent}: {error.strerror}; set FLOWLAYERS_CACHE") from error
    return path
