"""Counter-based randomness: every draw is a pure function of a key and a counter.

Nothing has state, so any part of any epoch can be computed alone, in constant memory, and no release of NumPy changes
it. Saved positions rely on these exact functions. The kernels take microseconds, so they keep the GIL.
"""

import hashlib

import numpy as np
from numba import njit

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_ROUNDS = 8


def make_key(*parts: int | str) -> int:
    """Returns a 63-bit key that depends on every part."""
    text = "/".join(map(str, parts))
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little") >> 1


@njit(cache=True)
def _draw(key: int, counter: int) -> np.uint64:
    """Returns output number `counter` of the SplitMix64 generator seeded with `key`."""
    x = np.uint64(key) + (np.uint64(counter) + np.uint64(1)) * _GOLDEN
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


@njit(cache=True)
def _subkey(key: int, counter: int) -> int:
    return np.int64(_draw(key, counter) >> np.uint64(1))  # type: ignore[return-value]


@njit(cache=True)
def uniform(key: int, places: np.ndarray, count: int) -> np.ndarray:
    """Returns (len(places), count) numbers in [0, 1). A row depends only on `key` and its place."""
    out = np.empty((len(places), count))
    for row in range(len(places)):
        own = _subkey(key, places[row])
        for column in range(count):
            out[row, column] = (_subkey(own, column) >> 10) * 2.0**-53
    return out


@njit(cache=True)
def permute(key: int, variants: np.ndarray, places: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Returns, for each i, element `places[i]` of random permutation number `variants[i]` of `range(sizes[i])`.

    A Feistel network permutes the next power of four; applying it until the value is in range permutes `range(size)`.
    """
    out = np.empty(len(places), np.int64)
    for i in range(len(places)):
        own = _subkey(key, variants[i])
        bits = 3
        while 1 << (2 * bits) < sizes[i]:
            bits += 1
        mask = (1 << bits) - 1
        value = places[i]
        while True:
            left, right = value >> bits, value & mask
            for turn in range(_ROUNDS):
                left, right = right, left ^ (_subkey(own, right * _ROUNDS + turn) & mask)
            value = left << bits | right
            if value < sizes[i]:
                break
        out[i] = value
    return out
