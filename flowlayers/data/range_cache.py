"""Keeps pieces of remote files on the local disk, within a limit that all processes share.

An epoch reads every record once, so evicting the least recently used piece would evict each one just before it is
needed again. A source therefore never evicts its own pieces: once the cache is full, it keeps what it has. It does
evict those of other data that nobody has read since it was opened.
"""

import contextlib
import fcntl
import functools
import itertools
import logging
import os
import threading
import time
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path

from flowlayers.cache import cache_path
from flowlayers.data.storage import File
from flowlayers.stream.position import digest
from flowlayers.stream.worker import check_stopped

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
        self._claims: dict[Path, threading.Event] = {}
        """The pieces that a thread is loading or fetching, each with the event that ends the wait for it."""

    def read(self, file: File, start: int, stop: int, fetch: Callable[[int, int], bytes]) -> bytes:
        """Returns a range of `file`, and calls `fetch(start, stop)` for each stretch of it that is not kept."""
        folder, version = self._folder / digest(file.address), digest(file.stamp)
        self._forget_other_versions(folder, version)
        paths = {number: folder / f"{version}-{number}" for number in range(start // PIECE, (stop - 1) // PIECE + 1)}
        pieces = self._whole_pieces(paths, lambda first, last: fetch(first * PIECE, min((last + 1) * PIECE, file.size)))
        parts: list[bytes | memoryview] = []
        for is_kept, run in itertools.groupby(paths, pieces.__contains__):
            numbers = list(run)
            if is_kept:
                parts += [memoryview(pieces[n])[max(start - n * PIECE, 0) : stop - n * PIECE] for n in numbers]
            else:
                parts.append(fetch(max(numbers[0] * PIECE, start), min((numbers[-1] + 1) * PIECE, stop)))
        return b"".join(parts)

    def _whole_pieces(self, paths: dict[int, Path], fetch: Callable[[int, int], bytes]) -> dict[int, bytes]:
        """Returns the pieces that are kept. While there is room, the others are fetched whole, each by one thread."""
        done, pieces = threading.Event(), dict[int, bytes]()
        claims = {n: done if self._is_full else self._claims.setdefault(path, done) for n, path in paths.items()}
        own = [number for number, claim in claims.items() if claim is done]
        try:
            pieces = {number: piece for number in own if (piece := _load(paths[number]))}
            missing = [number for number in own if number not in pieces]
            if missing and not self._is_full:
                self._change(functools.partial(self._make_room, PIECE + _SUM_BYTES))
            for _, run in itertools.groupby(enumerate(missing), lambda pair: pair[1] - pair[0]):
                if self._is_full:
                    break
                numbers = [number for _, number in run]
                data = fetch(numbers[0], numbers[-1])
                for number, at in zip(numbers, range(0, len(data), PIECE), strict=True):
                    pieces[number] = data[at : at + PIECE]
                    self._change(functools.partial(self._store, paths[number], pieces[number]))
        finally:
            for number in own:
                if self._claims.get(paths[number]) is done:
                    del self._claims[paths[number]]
            done.set()
        for number in claims.keys() - own:
            while not claims[number].wait(0.05):
                check_stopped()
            if piece := _load(paths[number]):
                pieces[number] = piece
        return pieces

    def _forget_other_versions(self, folder: Path, version: str) -> None:
        if self._versions.get(folder.name) != version:
            self._versions[folder.name] = version
            if stale := [path for path in folder.glob("*") if not path.name.startswith(version)]:
                self._change(lambda total: total - sum(map(_remove, stale)))

    def _store(self, path: Path, data: bytes, total: int) -> int:
        """Stores a piece if there is room, and returns the cache's new size."""
        contents = data + zlib.crc32(data).to_bytes(_SUM_BYTES, "little")
        total = self._make_room(len(contents), total - _remove(path))  # One may be damaged, or another process's.
        if total + len(contents) > self._limit:
            return total
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(contents)  # Whoever reads it half written finds the wrong checksum.
        return total + len(contents)

    def _make_room(self, size: int, total: int) -> int:
        """Evicts other sources' pieces until `size` bytes fit or the cache proves full, and returns its new size."""
        if total + size > self._limit and self._evictable is None:
            total, self._evictable = self._survey()
        while total + size > self._limit and self._evictable:
            with contextlib.suppress(FileNotFoundError):
                if (oldest := self._evictable.pop()).stat().st_mtime < self._opened:
                    total -= _remove(oldest)
        self._is_full |= total + size > self._limit
        return total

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
            was_full, self._is_full = self._is_full, True
            if not was_full:
                _log.warning("cannot write to the cache (%s), so no more is kept; set FLOWLAYERS_CACHE", error)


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
