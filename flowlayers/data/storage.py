"""Reads byte ranges from data files, and expands the patterns that name them.

The system calls are made from Numba, so that a whole batch is read in one call without the GIL. From Python, each
system call would release the GIL and then wait to get it back.
"""

import glob
import io
import os
import re
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import IO, Any

import numpy as np
from numba import njit, types

from flowlayers.errors import DataError

PathLike = str | os.PathLike[str]
Paths = PathLike | Sequence[PathLike]
INDEX_NAME = "flowlayers.index"
_BRACES = re.compile(r"\{(?:(\d+)\.\.(\d+)|([^{}]*,[^{}]*))\}")
_PIECE = 1 << 16
_HEAD = 1 << 17  # covers both meta pages of an LMDB, which change with every commit

_open = types.ExternalFunction("open", types.intc(types.uintp, types.intc))
_close = types.ExternalFunction("close", types.intc(types.intc))
_lseek = types.ExternalFunction("lseek", types.int64(types.intc, types.int64, types.intc))
_pread = types.ExternalFunction("pread", types.intp(types.intc, types.uintp, types.uintp, types.int64))
_FILES_AT_ONCE = 32
_SCRATCH_BYTES = 4 << 20


class File(ABC):
    """A file that must not change while it is in use. It keeps nothing open, so a source may have thousands."""

    name: str
    size: int
    address: str
    """Its absolute path or URL."""
    stamp: list[Any]
    """JSON-ready values that change when the file does."""
    is_versioned = True
    """False if `stamp` rests only on the size and a few samples, and so may miss a change."""

    @abstractmethod
    def read_into(self, out: np.ndarray, starts: np.ndarray, offsets: np.ndarray, lengths: np.ndarray) -> None:
        """Copies `lengths[i]` bytes from `offsets[i]` of the file to `starts[i]` of `out`, for each i."""

    def read(self, offset: int, length: int) -> bytes:
        """Returns up to `length` bytes from `offset`."""
        return bytes(self.view(offset, length))

    def view(self, offset: int, length: int) -> memoryview:
        """Returns what `read` does, without a copy where that can be spared."""
        out = np.empty(max(min(length, self.size - offset), 0), np.uint8)
        self.read_into(out, np.zeros(1, np.int64), np.array([offset]), np.array([len(out)]))
        return out.data

    @abstractmethod
    def read_beside(self, name: str) -> bytes | None:
        """Returns the contents of a small file in the same folder, if there is one."""

    @abstractmethod
    def open(self) -> io.BufferedReader:
        """Returns the file as a seekable stream, for one pass over its headers."""


class LocalFile(File):
    """A file on disk. A whole batch is read in one call that does not hold the GIL.

    It uses pread, not a memory map: a cold record costs one request instead of one a page, the process does not grow
    with the data, and a file that shrinks is an error rather than SIGBUS.
    """

    def __init__(self, path: PathLike, readahead: bool = True) -> None:
        self.name, self.address, self._readahead = os.fspath(path), os.path.realpath(path), readahead
        try:
            with self.open() as file:
                status, head = os.fstat(file.fileno()), file.read(_HEAD)
        except OSError as error:
            raise DataError(f"cannot read {self.name}: {error.strerror}") from error
        self.size, self._modified = status.st_size, status.st_mtime_ns
        self.stamp = [self.size, self._modified, status.st_ctime_ns, zlib.crc32(head)]

    def open(self) -> io.BufferedReader:
        return open(self.address, "rb")

    def read_beside(self, name: str) -> bytes | None:
        for own in (self.name, self.address):  # they differ if the file is a link
            if os.path.isfile(path := os.path.join(os.path.dirname(own), name)):
                file = LocalFile(path)
                return file.read(0, file.size)
        return None

    def read_into(self, out: np.ndarray, starts: np.ndarray, offsets: np.ndarray, lengths: np.ndarray) -> None:
        try:
            descriptor = os.open(self.address, os.O_RDONLY)
        except OSError as error:
            raise DataError(f"cannot read {self.name} any more: {error.strerror}") from error
        try:
            if not self._readahead and hasattr(os, "posix_fadvise"):
                os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)
            failed = read_spans(descriptor, out, starts, offsets, lengths)
            status = os.fstat(descriptor)
        finally:
            os.close(descriptor)
        if (status.st_size, status.st_mtime_ns) != (self.size, self._modified):
            raise DataError(f"{self.name} has changed since it was opened; open it again once it is complete")
        if failed >= 0:
            raise DataError(f"cannot read {self.name}: the disk gave an error at byte {failed}")

    def preload(self, offset: int, length: int) -> None:
        """Has the system load a byte range in one request, since reads within it will follow."""
        if hasattr(os, "posix_fadvise"):
            with self.open() as file:
                os.posix_fadvise(file.fileno(), offset, length, os.POSIX_FADV_WILLNEED)


def first_nonzero(file: IO[bytes], offset: int) -> int | None:
    """Returns the offset of the first byte from `offset` on that is not zero, if there is one."""
    file.seek(offset)
    while piece := file.read(_PIECE):
        if piece.count(0) < len(piece):
            return file.tell() - len(piece.lstrip(b"\0"))
    return None


def too_long(size: int, limit: int) -> str:
    """Returns the reason to report for a record that is over the size limit."""
    return f"is {size} bytes long, which is over max_record_bytes={limit}"


def is_url(path: str) -> bool:
    """Returns whether `path` is for fsspec to open."""
    return "://" in path


def expand(paths: Paths) -> list[str]:
    """Returns every path that `paths` names, with `{000..012}`, `{a,b}` and local globs written out."""
    patterns = [paths] if isinstance(paths, str | os.PathLike) else list(paths)
    found = [path for pattern in patterns for path in _expand(os.path.expanduser(pattern))]
    if not found:
        raise DataError("no path was given")
    return without_indexes(found)


def without_indexes(paths: list[str]) -> list[str]:
    """Leaves out the stored indexes that a pattern such as `shards/*` matches beside the data."""
    return [path for path in paths if not path.endswith(INDEX_NAME)] or paths


def _expand(pattern: str) -> list[str]:
    if os.path.exists(pattern):
        return [pattern]
    if braces := _BRACES.search(pattern):
        first, last, listed = braces.groups()
        words = listed.split(",") if listed else [str(n).zfill(len(first)) for n in range(int(first), int(last) + 1)]
        return [path for word in words for path in _expand(pattern[: braces.start()] + word + pattern[braces.end() :])]
    if is_url(pattern):
        return [pattern]
    if matches := sorted(glob.glob(pattern, recursive=True)):
        return matches
    raise DataError(f"nothing matches {pattern}" if glob.has_magic(pattern) else f"{pattern} does not exist")


@njit(cache=True, nogil=True)
def read_spans(descriptor: int, out: np.ndarray, starts: np.ndarray, offsets: np.ndarray, lengths: np.ndarray) -> int:
    """Copies spans of a file to `starts` of `out`. Returns the offset at which reading failed, or -1."""
    for span in range(len(starts)):
        done = 0
        while done < lengths[span]:
            address = np.uintp(out.ctypes.data) + np.uintp(starts[span] + done)
            count = _pread(np.intc(descriptor), address, np.uintp(lengths[span] - done), offsets[span] + done)
            if count <= 0:
                return offsets[span] + done
            done += count
    return -1


def read_files(paths: Sequence[bytes], limit: int) -> Iterator[bytes]:
    """Yields each file's contents, or b"" if it is unreadable, over `limit`, or too large for the scratch buffer."""
    scratch = np.empty(_SCRATCH_BYTES, np.uint8)
    for first in range(0, len(paths), _FILES_AT_ONCE):
        some = paths[first : first + _FILES_AT_ONCE]
        names = np.frombuffer(b"\0".join([*some, b""]), np.uint8)
        start = 0
        for size in _read_files(names, len(some), os.O_RDONLY | os.O_CLOEXEC, limit, scratch).tolist():
            yield scratch[start : start + size].tobytes()
            start += size


@njit(cache=True, nogil=True)
def _read_files(names: np.ndarray, count: int, flags: int, limit: int, out: np.ndarray) -> np.ndarray:
    sizes = np.zeros(count, np.int64)
    name = used = 0
    for file in range(count):
        descriptor = _open(np.uintp(names.ctypes.data) + np.uintp(name), np.intc(flags))
        if descriptor >= 0:
            size = _lseek(descriptor, 0, np.intc(os.SEEK_END))
            address = np.uintp(out.ctypes.data) + np.uintp(used)
            if 0 < size <= min(limit, len(out) - used) and _pread(descriptor, address, np.uintp(size), 0) == size:
                sizes[file] = size
                used += size
            _close(descriptor)
        while names[name]:
            name += 1
        name += 1
    return sizes
