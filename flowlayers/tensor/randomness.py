"""Counter-based random numbers: a value depends only on a key and on its own NCHW index.

So every device, memory layout and thread count draws the same numbers, and a mask can be drawn again for the backward
pass instead of being stored.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from flowlayers.tensor.shapes import FLOAT, INT, Shape
from flowlayers.tensor.tensor import Tensor, as_tensor


def key_for(*clock: int) -> np.ndarray:
    """Two whole numbers of 24 bits, which float32 holds exactly."""
    return (np.random.SeedSequence(clock).generate_state(2) >> 8).astype(np.float32)


def uniform(key: Tensor, salt: int, shape: Shape, part: tuple[slice, ...] = ()) -> Any:
    """Values strictly between 0 and 1. Draws under one key need different salts.

    `part` slices the first two axes, and gives just those values of the whole draw.
    """
    # The index is the sum of three short tables: for the records, the channels, and all further axes.
    index: Any = 0
    for axis, sizes in enumerate([shape[:1], shape[1:2], shape[2:]][: len(shape)]):
        later = shape[axis + len(sizes) :]
        table = np.arange(math.prod(sizes)).reshape(sizes + (1,) * len(later)) * math.prod(later)
        index = index + as_tensor(table[part[axis : axis + 1]], INT)
    # As an array, the salt is no part of the formula, and so all draws share their kernels.
    offset = as_tensor(np.array([salt * 0x1000193]).astype(INT)).reshape(())
    bits = _scramble(_scramble(index ^ _scramble(key[0].astype(INT) + offset)) + key[1].astype(INT))
    return ((bits & 0x7FFFFF).astype(FLOAT) + 0.5) * 2.0**-23


def normal(key: Tensor, salt: int, shape: Shape, part: tuple[slice, ...] = ()) -> Any:
    """Standard normal values, by the Box-Muller transform. It uses `salt` and `salt + 1`."""
    angle = (uniform(key, salt, shape, part) - 0.5) * math.pi
    sine: Any = 1.0
    for k in (12, 10, 8, 6, 4, 2):
        sine = 1 - sine * angle * angle * (1 / (k * (k + 1)))
    return np.sqrt(-2 * np.log(uniform(key, salt + 1, shape, part))) * angle * sine


def _scramble(x: Any) -> Any:
    """Shifts and multiplications by the constants of MurmurHash3's last step, in 32 bits."""
    x = (x ^ ((x >> 16) & 0xFFFF)) * (0x85EBCA6B - 2**32)
    x = (x ^ ((x >> 13) & 0x7FFFF)) * (0xC2B2AE35 - 2**32)
    return x ^ ((x >> 16) & 0xFFFF)
