"""Files behind URLs, read in ranges. Every read is checked to come from the version of the file that was opened."""

import errno
import functools
import hashlib
import io
import posixpath
import secrets
import zlib
from collections.abc import Callable, Generator
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from flowlayers.cache import cache_path, cached_file
from flowlayers.data.range_cache import RangeCache
from flowlayers.data.servers import PerProcess, Reply, Server, without_credentials
from flowlayers.data.storage import File, LocalFile
from flowlayers.errors import DataError
from flowlayers.stream.background import concurrently
from flowlayers.stream.worker import check_stopped, pause

T = TypeVar("T")
GAP = 1 << 14
"""Spans closer than this share a request."""
_PIECE = 4 << 20
_HEAD = 1 << 12
_SAMPLES = 4
_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 10.0


def retry(name: str, retries: int, action: Callable[..., T], *arguments: Any, verb: str = "read") -> T:
    """Calls `action`, up to `retries` more times if it fails, with growing pauses. Errors name the file `name`."""
    attempt = 0
    while True:
        check_stopped()
        try:
            return action(*arguments)
        except DataError:
            raise
        except Exception as error:  # each of fsspec's back ends has error types of its own
            # A back end may report any failure to get a file's size as a missing file.
            cause = error.__cause__ or error
            status = getattr(cause, "status", None)
            if isinstance(cause, FileNotFoundError) or status in (404, 410):
                raise UnavailableError(f"{name} does not exist") from error
            if isinstance(cause, PermissionError) or status in (401, 403):
                raise UnavailableError(f"cannot {verb} {name}: access is denied") from error
            if attempt == retries:
                reason = f"status {status}" if status else f"{type(cause).__name__}: {cause}"
                if isinstance(error, TimeoutError):
                    reason = "the server stalled, and the request timed out"
                raise DataError(f"cannot {verb} {name} after {attempt + 1} tries: {reason}") from error
        pause(min(_FIRST_PAUSE * 2**attempt, _LONGEST_PAUSE))
        attempt += 1


def neighbours(offsets: list[int], lengths: list[int], gap: int) -> list[tuple[int, int, list[int]]]:
    """Groups the spans of a file into ranges to request. Each is a start, a stop, and the numbers of its spans."""
    ranges: list[tuple[int, int, list[int]]] = []
    for number in sorted(range(len(offsets)), key=offsets.__getitem__):
        start, stop, members = offsets[number], offsets[number] + lengths[number], list[int]()
        if start == stop:
            continue
        if ranges and start - ranges[-1][1] <= gap:
            start, earlier_stop, members = ranges.pop()
            stop = max(stop, earlier_stop)
        members.append(number)
        ranges.append((start, stop, members))
    return ranges


class RemoteFile(File):
    """A file on a server. Failed requests are tried again after growing pauses."""

    def __init__(self, server: Server, path: str, retries: int, cache: PerProcess[RangeCache] | None = None) -> None:
        self._server, self._path, self._retries, self._cache = server, path, retries, cache
        self.address = server.system.unstrip_protocol(path)
        self.name = without_credentials(self.address)
        self._retry = functools.partial(retry, self.name, retries)
        # A range that does not start at 0 reveals a server that ignores ranges, without fetching the whole file.
        head = self._retry(server.read, path, 1, 1 + _HEAD) if server.describes_in_replies else Reply()
        described = Reply()
        if head.size is None or head.version is None:
            described = self._retry(server.describe, path)
        if not server.describes_in_replies:
            stop = 1 + _HEAD if described.size is None else min(1 + _HEAD, described.size)
            head = self._retry(server.read, path, 1, stop) if stop > 1 else Reply()
        size = described.size if head.size is None else head.size
        if size is None:
            raise UnknownSizeError(f"{self.name}: the server does not tell its size; download it first")
        self.size, self._version = size, head.version or described.version
        self.is_versioned = self._version is not None
        self.has_ranges = head.data is not None
        self._is_described = self.is_versioned and described.version == self._version
        self._head_sum = zlib.crc32(head.data or b"")
        self.stamp = [self.size, self._version, self._head_sum]
        if self.has_ranges and not self.is_versioned:
            starts = {max(self.size * part // _SAMPLES - _HEAD, 0) for part in range(1, _SAMPLES + 1)}
            self.stamp += [zlib.crc32(self._fetch(at, min(at + _HEAD, self.size))) for at in sorted(starts)]

    def download(self) -> Path:
        """Returns a copy in the cache. An earlier copy is reused only if the server reports the same version."""

        def fetch(copy: str) -> None:
            with open(copy, "wb") as out:
                self._check_unchanged(self._server.download(self._path, out))
                if out.tell() != self.size:
                    raise OSError(f"{out.tell()} of its {self.size} bytes came")

        identity = [self.address, self.stamp]
        if self.is_versioned:
            return cached_file("downloads", identity, lambda copy: self._retry(fetch, copy))
        fresh = cached_file("downloads", [*identity, secrets.token_hex()], lambda copy: self._retry(fetch, copy))
        with open(fresh, "rb") as file:
            kept = cache_path("downloads", [*identity, hashlib.file_digest(file, "blake2b").hexdigest()])
        if not kept.exists():
            return fresh.replace(kept)
        fresh.unlink()  # another source may be reading the one that is there
        return kept

    def read_beside(self, name: str) -> bytes | None:
        if "?" in self._path:  # a query, such as a signature, is for this file alone
            return None
        path = posixpath.join(posixpath.dirname(self._path), name)

        def fetch() -> bytes:
            self._server.download(path, out := io.BytesIO())
            return out.getvalue()

        try:
            return retry(without_credentials(self._server.system.unstrip_protocol(path)), self._retries, fetch)
        except UnavailableError:
            return None

    def open(self) -> io.BufferedReader:
        return io.BufferedReader(_Cursor(self), _PIECE)

    def read_into(self, out: np.ndarray, starts: np.ndarray, offsets: np.ndarray, lengths: np.ndarray) -> None:
        ranges = neighbours(offsets.tolist(), lengths.tolist(), GAP)
        fetched = concurrently(lambda each: self.view(each[0], each[1] - each[0]), ranges)
        for (first, _, members), data in zip(ranges, fetched, strict=True):
            for span in members:
                start, length = starts[span], lengths[span]
                out[start : start + length] = np.frombuffer(data, np.uint8, length, offsets[span] - first)

    def view(self, offset: int, length: int) -> memoryview:
        if (stop := min(offset + length, self.size)) <= offset:
            return memoryview(b"")
        if self._cache is None or not self.is_versioned:  # Without a version, a kept piece might be another file's.
            return memoryview(self._fetch_checked(offset, stop))
        return memoryview(self._cache.get().read(self, offset, stop, lambda *span: bytes(self._fetch_checked(*span))))

    def _fetch_checked(self, start: int, stop: int) -> bytes | memoryview:
        """Fetches a range. If the reply does not state the file's version, one more request checks it."""
        reply = self._retry(self._read_range, start, stop)
        if not self._server.keeps_copies and not self._is_same_kind(reply.version):
            self._ask_if_changed()
        return reply.data or b""

    def _fetch(self, start: int, stop: int) -> bytes | memoryview:
        return self._retry(self._read_range, start, stop).data or b""

    def _read_range(self, start: int, stop: int) -> Reply:
        try:
            reply = self._server.read(self._path, start, stop)
        except OSError as error:
            if error.errno != errno.EINVAL:  # how S3 refuses a range past the end
                raise
            reply = Reply(offered=f"an error: {error.strerror}")
        self._check_unchanged(reply)
        if reply.data is None or len(reply.data) != stop - start:
            if self._is_described:
                self._check_unchanged(self._server.describe(self._path))
            sent = reply.offered or f"{len(reply.data or b'')} bytes"
            raise OSError(f"asked for the range of bytes {start}-{stop - 1}, but the server sent {sent}")
        return reply

    def _ask_if_changed(self) -> None:
        if self._is_described:
            self._check_unchanged(self._retry(self._server.describe, self._path))
        elif zlib.crc32(self._fetch(1, min(1 + _HEAD, self.size))) != self._head_sum:
            raise _changed(self.name)

    def _is_same_kind(self, version: str | None) -> bool:
        """Returns whether a version can be compared with the first: an ETag with an ETag, or a date with a date."""
        return version is not None and version.partition(" ")[0] == (self._version or "").partition(" ")[0]

    def _check_unchanged(self, reply: Reply) -> None:
        is_other_version = self._is_same_kind(reply.version) and reply.version != self._version
        if reply.size not in (None, self.size) or is_other_version:
            raise _changed(self.name)


def _changed(name: str) -> DataError:
    return DataError(f"{name} has changed or been replaced since it was opened; open it again")


def streamed(server: Server, path: str, name: str, retries: int, offset: int) -> Generator[bytes]:
    """Yields a file from `offset` on, piece by piece from one request, for a server that sends no ranges.

    If the request fails, the file is asked for again, and the bytes that came before are passed over.
    """
    pieces: Generator[Reply] | None = None
    first: Reply | None = None
    given, received = offset, 0

    def next_piece() -> bytes:
        nonlocal pieces, first, received
        if pieces is None:
            pieces, received = server.stream(path), 0
        try:
            for reply in pieces:
                first = first or reply
                if (reply.size, reply.version) != (first.size, first.version):
                    raise _changed(name)
                received += len(data := reply.data or b"")
                if received > given:
                    return bytes(data[given - received :])
        except Exception:
            pieces.close()
            pieces = None
            raise
        return b""

    try:
        while piece := retry(name, retries, next_piece):
            given += len(piece)
            yield piece
    finally:
        if pieces is not None:
            pieces.close()


class Download(LocalFile):
    """The copy of a file from a server that sends only whole files."""

    def __init__(self, original: RemoteFile) -> None:
        super().__init__(original.download())
        self.name, self._original = original.name, original

    def read_beside(self, name: str) -> bytes | None:
        return self._original.read_beside(name)


class UnavailableError(DataError):
    """A file is missing or forbidden. A bucket that may not be listed does not say which."""


class UnknownSizeError(DataError):
    """A server does not state a file's size, so the file can only be read from start to end."""


class _Cursor(io.RawIOBase):
    def __init__(self, file: File) -> None:
        self._file, self._at = file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self._file.size)[whence]
        return self._at

    def readinto(self, buffer: Any) -> int:
        data = self._file.read(self._at, len(buffer))
        buffer[: len(data)] = data
        self._at += len(data)
        return len(data)
