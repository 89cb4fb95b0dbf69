"""The folder for what can be made again: indexes, labels, downloads and CUDA kernels.

Nothing is ever written beside the data.
"""

import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import IO

from flowlayers.errors import DataError
from flowlayers.files import drafting
from flowlayers.stream.position import digest

_log = logging.getLogger("flowlayers")


def cache_path(kind: str, identity: object) -> Path:
    """Where the entry for the JSON-ready `identity` belongs: under $FLOWLAYERS_CACHE, or the user's cache folder."""
    shared = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("FLOWLAYERS_CACHE") or Path(shared, "flowlayers"), kind, digest(identity))


def store(path: Path, write: Callable[[IO[bytes]], object]) -> None:
    """Saves an entry. If the cache cannot be written, that costs only time, so it is a warning."""
    try:
        with drafting(path) as draft, open(draft, "wb") as file:
            write(file)
    except OSError as error:
        _log.warning("cannot write to the cache (%s), so the next start will be slow too; set FLOWLAYERS_CACHE", error)


def cached_file(kind: str, identity: object, fetch: Callable[[str], None]) -> Path:
    """The path of an entry, which `fetch(path)` writes if it is not there yet."""
    path = cache_path(kind, identity)
    if not path.exists():
        try:
            with drafting(path) as draft:
                fetch(str(draft))
        except OSError as error:
            raise DataError(f"cannot write to {path.parent}: {error.strerror}; set FLOWLAYERS_CACHE") from error
    return path
