"""Finds the usual members of a tar in compiled code, as parsing headers in Python keeps the GIL from the parsers.

It accepts only a plain file with one header, a short name, octal numbers and the right checksum. It stops at anything
else, damage included, and leaves that to `tar_sequence`.
"""

import numpy as np
from numba import njit

_BLOCK = 512
_NAME_END, _SIZE, _SIZE_END, _CHECKSUM, _CHECKSUM_END, _TYPE, _PREFIX = 100, 124, 136, 148, 156, 156, 345
_SPACE, _ZERO, _SEVEN = b" 07"
_MOST_MEMBERS = 256


def plain_headers(data: memoryview, limit: int) -> list[list[int]]:
    """Lists some members from the start of `data` that lie wholly in it, and have at most `limit` bytes.

    Each is the offset of its header, the length of its name, its size, and the offset after its padding.
    """
    return _plain_headers(np.frombuffer(data, np.uint8), min(limit, len(data))).tolist()


@njit(cache=True)
def _plain_headers(data: np.ndarray, limit: int) -> np.ndarray:
    found = np.empty((_MOST_MEMBERS, 4), np.int64)
    count = at = 0
    while count < _MOST_MEMBERS and at + _BLOCK <= len(data):
        header = data[at : at + _BLOCK]
        if header[_TYPE] != _ZERO or header[_PREFIX] != 0 or header[0] == 0:
            break
        size = _octal(header, _SIZE, _SIZE_END)
        end = at + _BLOCK + size + -size % _BLOCK
        if not 0 <= size <= limit or end > len(data) or _octal(header, _CHECKSUM, _CHECKSUM_END) != _checksum(header):
            break
        length = 0
        while length < _NAME_END and header[length] != 0:
            length += 1
        found[count, 0], found[count, 1], found[count, 2], found[count, 3] = at, length, size, end
        count, at = count + 1, end
    return found[:count]


@njit(cache=True, inline="always")
def _octal(header: np.ndarray, start: int, stop: int) -> int:
    """Returns the number in a field of octal digits, then any spaces, up to a zero byte; or -1 for another field."""
    number, at = 0, start
    while at < stop and _ZERO <= header[at] <= _SEVEN:
        number, at = 8 * number + header[at] - _ZERO, at + 1
    while at < stop and header[at] == _SPACE:
        at += 1
    return number if at == stop or header[at] == 0 else -1


@njit(cache=True, inline="always")
def _checksum(header: np.ndarray) -> int:
    """Returns the sum of the header's bytes, with those of the checksum itself as spaces."""
    total = 0
    for at in range(_BLOCK):
        total += _SPACE if _CHECKSUM <= at < _CHECKSUM_END else header[at]
    return total
