"""Keeps pieces of remote files on the local disk, within a limit that all processes share.

An epoch reads every record once, so evicting the least recently used piece would evict each one just before it is
needed again. A source therefore never evicts its own pieces: once the cache is full, it keeps what it has. It does
evict those of other data that nobody has read since it was opened.
"""

import contextlib
import fcntl
import functools
import logging
import os
import time
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path

from flowlayers.cache import cache_path
from flowlayers.data.storage import File
from flowlayers.stream.position import digest

PIECE = 1 << 18
_SUM_BYTES = 4
_TOTAL_NAME = "total"
_log = logging.getLogger("flowlayers")


class RangeCache:
    """One process's view of the cache. `addresses` are the files of its source, and `limit` is in bytes.

    A piece is the file `ranges/ADDRESS/VERSION-NUMBER`, which ends in its CRC-32. The file `ranges/total` holds the
    size of them all, and is locked while that changes.
    """

    def __init__(self, limit: int, addresses: Iterable[str]) -> None:
        self._limit, self._folder = limit, cache_path("ranges", None).parent
        self._own = {digest(address) for address in addresses}
        self._opened = time.time()
        self._versions: dict[str, str] = {}
        self._evictable: list[Path] | None = None
        self._is_full = False

    def read(self, file: File, start: int, stop: int, fetch: Callable[[int, int], bytes]) -> bytes:
        """Returns a range of `file`. `fetch(start, stop)` is called at most once, for the part that is not kept."""
        first, folder, version = start // PIECE, self._folder / digest(file.address), digest(file.stamp)
        self._forget_other_versions(folder, version)
        paths = [folder / f"{version}-{number}" for number in range(first, (stop - 1) // PIECE + 1)]
        pieces = [_load(path) for path in paths]
        if missing := [number for number, piece in enumerate(pieces) if not piece]:
            low, high = (first + missing[0]) * PIECE, min((first + missing[-1] + 1) * PIECE, file.size)
            if self._is_full:
                before = b"".join(pieces[: missing[0]])[start - first * PIECE :]
                after = b"".join(pieces[missing[-1] + 1 :])[: max(stop - high, 0)]
                return before + fetch(max(low, start), min(high, stop)) + after
            data = fetch(low, high)
            for number in missing:
                at = (number - missing[0]) * PIECE
                pieces[number] = data[at : at + PIECE]
                if not self._is_full:
                    self._change(functools.partial(self._store, paths[number], pieces[number]))
        return b"".join(pieces)[start - first * PIECE : stop - first * PIECE]

    def _forget_other_versions(self, folder: Path, version: str) -> None:
        if self._versions.get(folder.name) != version:
            self._versions[folder.name] = version
            if stale := [path for path in folder.glob("*") if not path.name.startswith(version)]:
                self._change(lambda total: total - sum(map(_remove, stale)))

    def _store(self, path: Path, data: bytes, total: int) -> int:
        """Stores a piece if there is room, and returns the cache's new size."""
        contents = data + zlib.crc32(data).to_bytes(_SUM_BYTES, "little")
        total -= _remove(path)  # It was damaged, or another reader has just stored it.
        if total + len(contents) > self._limit and self._evictable is None:
            total, self._evictable = self._survey()
        while total + len(contents) > self._limit and self._evictable:
            with contextlib.suppress(FileNotFoundError):
                if (oldest := self._evictable.pop()).stat().st_mtime < self._opened:
                    total -= _remove(oldest)
        if total + len(contents) > self._limit:
            self._is_full = True
            return total
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(contents)  # Whoever reads it half written finds the wrong checksum.
        return total + len(contents)

    def _survey(self) -> tuple[int, list[Path]]:
        """Returns the size of all pieces, and those of other sources with the least recently read last."""
        found = [(path.stat(), path) for path in self._folder.glob("*/*")]
        others = sorted((status.st_mtime, path) for status, path in found if path.parent.name not in self._own)
        return sum(status.st_size for status, _ in found), [path for _, path in reversed(others)]

    def _change(self, action: Callable[[int], int]) -> None:
        """Locks the cache, and calls `action` with its size for the new size. A disk that fails ends the caching."""
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            with open(os.open(self._folder / _TOTAL_NAME, os.O_RDWR | os.O_CREAT, 0o666), "r+b", buffering=0) as file:
                fcntl.flock(file, fcntl.LOCK_EX)
                try:
                    stored = file.read()
                    total = action(int(stored) if stored.strip().isdigit() else self._survey()[0])
                    os.pwrite(file.fileno(), b"%20d" % total, 0)
                finally:
                    fcntl.flock(file, fcntl.LOCK_UN)  # Closing would not unlock it if a child has been forked.
        except OSError as error:
            if not self._is_full:
                _log.warning("cannot write to the cache (%s), so no more is kept; set FLOWLAYERS_CACHE", error)
            self._is_full = True


def _load(path: Path) -> bytes:
    """Returns a piece and marks it as read, or returns nothing if it is missing or damaged."""
    try:
        contents = path.read_bytes()
        os.utime(path)
    except OSError:
        return b""
    data = contents[:-_SUM_BYTES]
    return data if zlib.crc32(data) == int.from_bytes(contents[-_SUM_BYTES:], "little") else b""


def _remove(path: Path) -> int:
    """Removes a file, if it is there, and returns its size."""
    try:
        size = path.stat().st_size
        path.unlink()
    except FileNotFoundError:
        return 0
    return size
