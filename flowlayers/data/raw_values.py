"""The fast path for raw uint8 Datums and Records: a whole batch in one kernel call.

It takes only what Caffe's and SINGA's tools write. At anything unusual it declines, and protobuf decides.
"""

import numpy as np
from numba import njit, types

_memmove = types.ExternalFunction("memmove", types.uintp(types.uintp, types.uintp, types.uintp))

# A tag is the field's number times 8, plus 0 for a varint or 2 for bytes.
_CHANNELS, _HEIGHT, _WIDTH, _DATA, _LABEL, _ENCODED = 1 * 8, 2 * 8, 3 * 8, 4 * 8 + 2, 5 * 8, 7 * 8
_IMAGE = 5 * 8 + 2
_SHAPE, _IMAGE_LABEL, _PIXEL = 1 * 8, 2 * 8, 3 * 8 + 2


def unpack_raw(data: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    """(images, labels), if every value is a raw image of the same shape. The images then take over `data`."""
    shape, labels = np.zeros(3, np.int64), np.empty(len(starts), np.int64)
    size = _unpack(data, starts, ends, shape, labels)
    if size == 0:
        return None
    return data[: size * len(starts)].reshape(len(starts), *(side for side in shape.tolist() if side)), labels


@njit(cache=True, inline="always")
def _varint(data: np.ndarray, at: int, end: int) -> tuple[int, int]:
    """A number below 2**28 and the position after it. Any other gives a position past `end`."""
    value = 0
    for step in range(min(4, end - at)):
        value |= np.int64(data[at + step] & 127) << (7 * step)  # type: ignore[assignment]
        if data[at + step] < 128:
            return value, at + step + 1
    return 0, end + 1


@njit(cache=True)
def _scan(data: np.ndarray, at: int, end: int, shape: np.ndarray) -> tuple[int, int]:
    """Fills `shape`, with 0 for a missing third side. Returns where the pixels start, or -1, and the label."""
    shape[:] = 0
    start, size, label, sides, is_record = -1, 0, 0, 0, False
    while at < end:
        tag = data[at]
        value, at = _varint(data, at + 1, end)
        if tag == (_PIXEL if is_record else _DATA):
            start, size, at = at, value, at + value
        elif tag == (_IMAGE_LABEL if is_record else _LABEL):
            label = value
        elif is_record and tag == _SHAPE and sides < 3 and value > 0:
            shape[sides], sides = value, sides + 1
        elif not is_record and tag in (_CHANNELS, _HEIGHT, _WIDTH):
            shape[tag // 8 - 1] = value
        elif not is_record and tag == _IMAGE and at + value == end and start < 0 and label == 0 and not shape.any():
            is_record = True  # the Record's own type field, which is 0, was read as a Datum's channels
        elif is_record or tag != _ENCODED or value != 0:
            return -1, 0
    depth = 1 if is_record and sides == 2 else shape[2]
    whole = at == end and size > 0 and float(shape[0]) * shape[1] * depth == size
    return (start if whole else -1), label


@njit(cache=True, nogil=True)
def _unpack(data: np.ndarray, starts: np.ndarray, ends: np.ndarray, shape: np.ndarray, labels: np.ndarray) -> int:
    """Moves the images to the front of `data` and returns the bytes in one; or returns 0, with `data` untouched."""
    own, firsts = np.zeros(3, np.int64), np.empty(len(starts), np.int64)
    for row in range(len(starts)):
        firsts[row], labels[row] = _scan(data, starts[row], ends[row], own)
        for side in range(3):
            if row == 0:
                shape[side] = own[side]
            if firsts[row] < 0 or own[side] != shape[side]:
                return 0
    size, address = shape[0] * shape[1] * max(shape[2], 1), np.uintp(data.ctypes.data)
    for row in range(len(starts)):
        _memmove(address + np.uintp(row * size), address + np.uintp(firsts[row]), np.uintp(size))
    return size
