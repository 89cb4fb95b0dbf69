"""Computes the CRC-32 of each record in a batch, as zlib would, in one call without the GIL."""

import zlib

import numpy as np
from numba import njit

_AT_ONCE = 16
_ZEROS = bytes(1 << 16)


def _tables() -> np.ndarray:
    """Row k holds what each byte adds to the CRC's register once k more bytes have followed it."""
    rows = [[zlib.crc32(bytes([byte]) + bytes(k)) ^ zlib.crc32(bytes(k + 1)) for byte in range(256)] for k in range(16)]
    return np.array(rows, np.uint32)


_TABLES = _tables()


def checksums(data: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Returns the CRC-32 of each record, where `data` holds records of `sizes` bytes end to end."""
    return _checksums(data, sizes, _TABLES)


@njit(cache=True, nogil=True)
def _checksums(data: np.ndarray, sizes: np.ndarray, tables: np.ndarray) -> np.ndarray:
    """Takes 16 bytes a step ("slicing by 16"), so that most lookups do not wait for the step before."""
    sums, at = np.empty(len(sizes), np.uint32), np.uint64(0)
    for record in range(len(sizes)):
        register = np.uint32(0xFFFFFFFF)
        for _ in range(sizes[record] // _AT_ONCE):
            mixed = np.uint32(0)
            for byte in range(4, _AT_ONCE):
                mixed ^= tables[_AT_ONCE - 1 - byte, data[at + np.uint64(byte)]]
            for byte in range(4):
                mixed ^= tables[_AT_ONCE - 1 - byte, np.uint8(data[at + np.uint64(byte)] ^ (register >> 8 * byte))]
            register, at = np.uint32(mixed), at + np.uint64(_AT_ONCE)
        for _ in range(sizes[record] % _AT_ONCE):
            register, at = np.uint32(tables[0, np.uint8(data[at] ^ register)] ^ (register >> 8)), at + np.uint64(1)
        sums[record] = ~register
    return sums


def joined_checksum(first: int, second: int, second_length: int) -> int:
    """Returns the CRC-32 of two byte strings end to end, from the CRC-32 of each. It follows from linearity."""
    shifted = first ^ 0xFFFFFFFF
    for done in range(0, second_length, len(_ZEROS)):
        shifted = zlib.crc32(memoryview(_ZEROS)[: second_length - done], shifted)
    return shifted ^ 0xFFFFFFFF ^ second
