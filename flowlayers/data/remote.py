"""Files behind URLs, read in ranges. Every read is checked to come from the version of the file that was opened."""

import errno
import functools
import hashlib
import io
import posixpath
import secrets
import threading
import zlib
from collections import OrderedDict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import IO, Any, TypeVar

import numpy as np

from flowlayers.cache import cache_path, cached_file
from flowlayers.checks import whole
from flowlayers.data.servers import PerProcess, Reply, Server, connect, without_credentials
from flowlayers.data.storage import File, LocalFile, Paths, expand, is_url
from flowlayers.errors import DataError
from flowlayers.stream.worker import check_stopped, pause

T = TypeVar("T")
_GAP = 1 << 16  # spans closer than this share a request
_PIECE = 4 << 20
_HEAD = 1 << 12
_SAMPLES = 4
_KEPT_BYTES = 1 << 30
_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 10.0


def open_files(paths: Paths, readahead: bool, retries: int, options: Mapping[str, Any] | None) -> list[File]:
    """Returns the files that `paths` names, local or remote."""
    files: list[File] = []
    blocks = PerProcess(BlockCache)
    for path in expand(paths):
        if not is_url(path):
            files.append(LocalFile(path, readahead))
            continue
        server = connect(path, options)
        inner = server.path
        retry = functools.partial(_retry, without_credentials(path), whole("retries", retries, 0))
        matches = sorted(retry(server.system.glob, inner)) if "*" in inner.partition("?")[0] else [inner]
        if not matches:
            raise DataError(f"nothing matches {without_credentials(path)}")
        for match in matches:
            file = RemoteFile(server, match, retries, blocks)
            files.append(file if file.has_ranges else _Download(file))
    return files


def read_whole(url: str, out: IO[bytes], retries: int, options: Mapping[str, Any] | None) -> bool:
    """Writes a small file to the seekable `out`, in one request. Returns False if it is missing or forbidden."""
    server = connect(url, options)

    def fetch() -> None:
        out.truncate(out.seek(0))
        server.download(server.path, out)

    try:
        _retry(without_credentials(url), retries, fetch)
    except _UnavailableError:
        return False
    return True


def _retry(name: str, retries: int, action: Callable[..., T], *arguments: Any) -> T:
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
                raise _UnavailableError(f"{name} does not exist") from error
            if isinstance(cause, PermissionError) or status in (401, 403):
                raise _UnavailableError(f"cannot read {name}: access is denied") from error
            if attempt == retries:
                reason = f"status {status}" if status else f"{type(cause).__name__}: {cause}"
                if isinstance(error, TimeoutError):
                    reason = "the server stalled, and the request timed out"
                raise DataError(f"cannot read {name} after {attempt + 1} tries: {reason}") from error
        pause(min(_FIRST_PAUSE * 2**attempt, _LONGEST_PAUSE))
        attempt += 1


class BlockCache:
    """Holds the byte ranges that a block shuffle is reading, for all of a source's files. It evicts the oldest."""

    def __init__(self) -> None:
        self._kept: OrderedDict[tuple[str, int], bytes] = OrderedDict()
        self._bytes = 0
        self._lock = threading.Lock()

    def add(self, address: str, offset: int, data: bytes, most: int) -> None:
        """Keeps `data`, and no more than `most` spans."""
        with self._lock:
            self._bytes += len(data) - len(self._kept.pop((address, offset), b""))
            self._kept[address, offset] = data
            while len(self._kept) > most or self._bytes > _KEPT_BYTES:
                self._bytes -= len(self._kept.popitem(last=False)[1])

    def find(self, address: str, offset: int, length: int) -> memoryview | None:
        """Returns the bytes of a span, if they are kept."""
        with self._lock:
            for (owner, start), data in self._kept.items():
                if start <= offset <= start + len(data) - length and owner == address:
                    return memoryview(data)[offset - start : offset - start + length]
        return None


class RemoteFile(File):
    """A file on a server. Failed requests are tried again after growing pauses."""

    def __init__(self, server: Server, path: str, retries: int, blocks: PerProcess[BlockCache]) -> None:
        self._server, self._path, self._retries, self._blocks = server, path, retries, blocks
        self.address = server.system.unstrip_protocol(path)
        self.name = without_credentials(self.address)
        self._retry = functools.partial(_retry, self.name, retries)
        described = self._retry(server.describe, path)
        # A range that does not start at 0 reveals a server that ignores ranges, without fetching the whole file.
        stop = 1 + _HEAD if described.size is None else min(1 + _HEAD, described.size)
        head = self._retry(server.read, path, 1, stop) if stop > 1 else Reply()
        size = described.size if head.size is None else head.size
        if size is None:
            raise DataError(f"{self.name}: the server does not tell its size; download it first")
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
            return _retry(without_credentials(self._server.system.unstrip_protocol(path)), self._retries, fetch)
        except _UnavailableError:
            return None

    def open(self) -> io.BufferedReader:
        return io.BufferedReader(_Cursor(self), _PIECE)

    def read_into(self, out: np.ndarray, starts: np.ndarray, offsets: np.ndarray, lengths: np.ndarray) -> None:
        blocks = self._blocks.get()
        runs: list[list[tuple[int, int, int]]] = []
        for offset, length, start in sorted(zip(offsets.tolist(), lengths.tolist(), starts.tolist(), strict=True)):
            if length == 0:
                continue
            if (kept := blocks.find(self.address, offset, length)) is not None:
                out[start : start + length] = np.frombuffer(kept, np.uint8)
            elif runs and offset - sum(runs[-1][-1][:2]) <= _GAP:
                runs[-1].append((offset, length, start))
            else:
                runs.append([(offset, length, start)])
        ranges = [(run[0][0], max(offset + length for offset, length, _ in run)) for run in runs]
        for run, data in zip(runs, self._fetch_checked(ranges), strict=True):
            for offset, length, start in run:
                out[start : start + length] = np.frombuffer(data, np.uint8, length, offset - run[0][0])

    def preload(self, offset: int, length: int, most: int) -> None:
        if 0 < length <= _KEPT_BYTES // most:
            (data,) = self._fetch_checked([(offset, offset + length)])
            self._blocks.get().add(self.address, offset, data, most)

    def _fetch_checked(self, ranges: list[tuple[int, int]]) -> list[bytes]:
        """Fetches each range. If a reply does not state the file's version, one more request checks it."""
        replies = [self._retry(self._read_range, start, stop) for start, stop in ranges]
        if not self._server.keeps_copies and not all(self._is_same_kind(reply.version) for reply in replies):
            self._ask_if_changed()
        return [reply.data or b"" for reply in replies]

    def _fetch(self, start: int, stop: int) -> bytes:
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
            raise self._changed()

    def _is_same_kind(self, version: str | None) -> bool:
        """Returns whether a version can be compared with the first: an ETag with an ETag, or a date with a date."""
        return version is not None and version.partition(" ")[0] == (self._version or "").partition(" ")[0]

    def _check_unchanged(self, reply: Reply) -> None:
        is_other_version = self._is_same_kind(reply.version) and reply.version != self._version
        if reply.size not in (None, self.size) or is_other_version:
            raise self._changed()

    def _changed(self) -> DataError:
        return DataError(f"{self.name} has changed or been replaced since it was opened; open it again")


class _Download(LocalFile):
    """The copy of a file from a server that sends only whole files."""

    def __init__(self, original: RemoteFile) -> None:
        super().__init__(original.download())
        self.name, self._original = original.name, original

    def read_beside(self, name: str) -> bytes | None:
        return self._original.read_beside(name)


class _UnavailableError(DataError):
    """A file is missing or forbidden. A bucket that may not be listed does not say which."""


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
