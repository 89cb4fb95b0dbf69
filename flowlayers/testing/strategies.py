"""Hypothesis strategies for the inputs of layers."""

from __future__ import annotations

import numpy as np
from hypothesis import strategies as st

from flowlayers.kernels.views import Shape

_SEEDS = st.integers(0, 2**32 - 1).map(np.random.default_rng)


def shapes(rank: int = 4, *, min_side: int = 1, max_side: int = 5, max_channels: int = 19) -> st.SearchStrategy[Shape]:
    """Small (N, C, ...) shapes. The channels run past a vector register's width, to meet both ends of its loop."""
    sides = [st.integers(min_side, max_side)] * (rank - 2)
    return st.tuples(*[st.integers(1, 3), st.integers(1, max_channels), *sides][:rank])


def arrays(
    shape: Shape | st.SearchStrategy[Shape] | None = None, low: float = -2.0, high: float = 2.0
) -> st.SearchStrategy[np.ndarray]:
    """float32 arrays, spread evenly from `low` to `high`: ties and zeros, where gradients are undefined, are rare."""
    chosen = st.just(shape) if isinstance(shape, tuple) else shapes() if shape is None else shape
    return st.builds(lambda size, random: random.uniform(low, high, size).astype(np.float32), chosen, _SEEDS)


def labels(shape: Shape, classes: int) -> st.SearchStrategy[np.ndarray]:
    """int64 arrays from 0 to `classes` - 1."""
    return _SEEDS.map(lambda random: random.integers(classes, size=shape))
