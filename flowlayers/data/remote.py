"""Files behind URLs, read in ranges through fsspec."""

import io
import posixpath
import threading
import zlib
from collections import OrderedDict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit

import numpy as np

from flowlayers.checks import whole
from flowlayers.data.cache import cached_file
from flowlayers.data.files import File, LocalFile, Paths, expand, is_url
from flowlayers.errors import DataError, SettingError
from flowlayers.extras import extra
from flowlayers.stream.worker import check_stopped, pause

T = TypeVar("T")
_GAP = 1 << 16  # spans closer than this share a request
_PIECE = 4 << 20
_HEAD = 1 << 12
_KEPT_BYTES = 1 << 30
_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 10.0
_VERSION_FIELDS = ("ETag", "etag", "Last-Modified", "LastModified", "last_modified", "mtime", "generation")


def open_files(paths: Paths, readahead: bool, retries: int, options: Mapping[str, Any] | None) -> list[File]:
    """The files that `paths` names, local or remote."""
    files: list[File] = []
    blocks = Blocks()
    for path in expand(paths):
        if not is_url(path):
            files.append(LocalFile(path, readahead))
            continue
        system, inner = _file_system(path, options)
        retry = _Retry(_public(path), whole("retries", retries, 0))
        matches = sorted(retry(system.glob, inner)) if "*" in inner else [inner]
        if not matches:
            raise DataError(f"nothing matches {_public(path)}")
        for match in matches:
            file = RemoteFile(system, match, retries, blocks)
            files.append(file if file.has_ranges else _Download(file))
    return files


def _file_system(url: str, options: Mapping[str, Any] | None) -> tuple[Any, str]:
    fsspec = extra("fsspec", "remote", "a URL")
    if urlsplit(url).scheme in ("http", "https"):
        extra("fsspec.implementations.http", "remote", "a URL")
    try:
        return fsspec.url_to_fs(url, **(options or {}))
    except (ImportError, ValueError) as error:  # fsspec names the package that another protocol needs
        raise SettingError(f"cannot open {_public(url)}: {error}") from error


def _public(url: str) -> str:
    """The URL without the password or signature that it may carry, for messages."""
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


class _Retry:
    def __init__(self, name: str, retries: int) -> None:
        self._name, self._retries = name, retries

    def __call__(self, action: Callable[..., T], *arguments: Any) -> T:
        attempt = 0
        while True:
            check_stopped()
            try:
                return action(*arguments)
            except DataError:
                raise
            except Exception as error:  # each of fsspec's back ends has error types of its own
                # Over HTTP, fsspec reports any failure to get a file's size as a missing file.
                cause = error.__cause__ or error
                status = getattr(cause, "status", None)
                if isinstance(cause, FileNotFoundError) or status in (404, 410):
                    raise _Absent(f"{self._name} does not exist") from error
                if isinstance(cause, PermissionError) or status in (401, 403):
                    raise _Absent(f"cannot read {self._name}: access is denied") from error
                if attempt == self._retries:
                    reason = f"status {status}" if status else f"{type(cause).__name__}: {cause}"
                    raise DataError(f"cannot read {self._name} after {attempt + 1} tries: {reason}") from error
            pause(min(_FIRST_PAUSE * 2**attempt, _LONGEST_PAUSE))
            attempt += 1


class Blocks:
    """The spans that a block shuffle is working through, shared by a source's files. The oldest go first."""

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
        """The bytes of a span, if they are kept."""
        with self._lock:
            for (owner, start), data in self._kept.items():
                if start <= offset <= start + len(data) - length and owner == address:
                    return memoryview(data)[offset - start : offset - start + length]
        return None


class RemoteFile(File):
    """A file on a server. Failed requests are tried again after growing pauses."""

    def __init__(self, system: Any, path: str, retries: int, blocks: Blocks) -> None:
        self._system, self._path, self._retries, self._blocks = system, path, retries, blocks
        self.address = system.unstrip_protocol(path)
        self.name = _public(self.address)
        self._retry = _Retry(self.name, retries)
        details = self._retry(system.info, path)
        if details.get("size") is None:
            raise DataError(f"{self.name}: the server does not tell its size; download it first")
        self.size = details["size"]
        try:
            head = self._retry(self._read_head)
        except _NoRanges:
            head = None
        self.has_ranges = head is not None
        versions = [str(details[name]) for name in _VERSION_FIELDS if name in details]
        self.stamp = [self.size, versions, zlib.crc32(head or b"")]

    def download(self) -> Path:
        """A copy in the cache folder."""
        identity = [self.address, self.stamp]
        return cached_file("downloads", identity, lambda copy: self._retry(self._system.get_file, self._path, copy))

    def read_beside(self, name: str) -> bytes | None:
        if "?" in self._path:  # a query, such as a signature, is for this file alone
            return None
        path = posixpath.join(posixpath.dirname(self._path), name)
        retry = _Retry(_public(self._system.unstrip_protocol(path)), self._retries)
        try:
            return bytes(retry(self._system.cat_file, path))
        except _Absent:
            return None

    def open(self) -> io.BufferedReader:
        return io.BufferedReader(_Cursor(self), _PIECE)

    def read_into(self, out: np.ndarray, starts: np.ndarray, offsets: np.ndarray, lengths: np.ndarray) -> None:
        runs: list[list[tuple[int, int, int]]] = []
        for offset, length, start in sorted(zip(offsets.tolist(), lengths.tolist(), starts.tolist(), strict=True)):
            if length == 0:
                continue
            if (kept := self._blocks.find(self.address, offset, length)) is not None:
                out[start : start + length] = np.frombuffer(kept, np.uint8)
            elif runs and offset - sum(runs[-1][-1][:2]) <= _GAP:
                runs[-1].append((offset, length, start))
            else:
                runs.append([(offset, length, start)])
        for run in runs:
            first = run[0][0]
            data = np.frombuffer(self._retry(self._read_range, first, sum(run[-1][:2])), np.uint8)
            for offset, length, start in run:
                out[start : start + length] = data[offset - first : offset - first + length]

    def expect(self, offset: int, length: int, most: int) -> None:
        if 0 < length <= _KEPT_BYTES // most:
            self._blocks.add(self.address, offset, self._retry(self._read_range, offset, offset + length), most)

    def _read_head(self) -> bytes:
        if self.size < 2:
            return b""
        try:
            # A range that does not start at 0 tells a server that ignores ranges, without fetching all that it sends.
            with self._system.open(self._path, "rb", cache_type="none", size=self.size) as file:
                file.seek(1)
                return bytes(file.read(min(_HEAD, self.size - 1)))
        except ValueError as error:
            raise _NoRanges from error

    def _read_range(self, start: int, stop: int) -> bytes:
        data = self._system.cat_file(self._path, start=start, end=stop)
        if len(data) != stop - start:
            raise OSError(f"asked for {stop - start} bytes at {start}, and got {len(data)}")
        return bytes(data)


class _Download(LocalFile):
    """The copy of a file from a server that sends only whole files."""

    def __init__(self, original: RemoteFile) -> None:
        super().__init__(original.download())
        self.name, self._original = original.name, original

    def read_beside(self, name: str) -> bytes | None:
        return self._original.read_beside(name)


class _NoRanges(DataError):
    pass


class _Absent(DataError):
    """Missing or forbidden: a bucket that may not be listed does not tell which."""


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
