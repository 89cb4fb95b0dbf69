"""Many reads in one call without the GIL. From Python, each system call would give it up and wait to get it back."""

import os
from collections.abc import Iterator, Sequence

import numpy as np
from numba import njit, types

_open = types.ExternalFunction("open", types.intc(types.uintp, types.intc))
_close = types.ExternalFunction("close", types.intc(types.intc))
_lseek = types.ExternalFunction("lseek", types.int64(types.intc, types.int64, types.intc))
_pread = types.ExternalFunction("pread", types.intp(types.intc, types.uintp, types.uintp, types.int64))
_FILES_AT_ONCE = 32
_ROOM = 4 << 20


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
    """Each file's contents; or nothing, for one that is over `limit`, is too large to gain, or cannot be read."""
    room = np.empty(_ROOM, np.uint8)
    for first in range(0, len(paths), _FILES_AT_ONCE):
        some = paths[first : first + _FILES_AT_ONCE]
        names = np.frombuffer(b"\0".join([*some, b""]), np.uint8)
        start = 0
        for size in _read_files(names, len(some), os.O_RDONLY | os.O_CLOEXEC, limit, room).tolist():
            yield room[start : start + size].tobytes()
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
