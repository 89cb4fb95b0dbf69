"""What record.py and the tests must agree on. RandomState gives the same numbers in every version of NumPy."""

from pathlib import Path

import numpy as np

RECORDED = Path(__file__).with_name("recorded")
SIZE = (38, 33)
"""Its sides are odd and even by turns as they halve, and it is not the size for which any model is saved."""


def images():
    return np.random.RandomState(1).normal(size=(2, 3, *SIZE)).astype(np.float32)


def photo():
    """Noise (H, W, 3), whose size puts the centre crop between two pixels."""
    return np.random.RandomState(0).randint(256, size=(61, 90, 3), dtype=np.uint8)


def sample(values):
    """Up to 16 values, evenly spaced. Only these are kept of a large array."""
    return np.ascontiguousarray(values.ravel()[:: -(-values.size // 16)])
