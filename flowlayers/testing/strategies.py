"""Hypothesis strategies for the inputs of layers. They alone need the `testing` extra."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from flowlayers.extras import extra
from flowlayers.tensor.shapes import Shape

if TYPE_CHECKING:
    from hypothesis.strategies import SearchStrategy


def shapes(rank: int = 4, *, min_side: int = 1, max_side: int = 5, max_channels: int = 19) -> SearchStrategy[Shape]:
    """Small (N, C, ...) shapes. The channels run past a vector register's width, to meet both ends of its loop."""
    st = _strategies()
    sides = [st.integers(min_side, max_side)] * (rank - 2)
    return st.tuples(*[st.integers(1, 3), st.integers(1, max_channels), *sides][:rank])


def arrays(
    shape: Shape | SearchStrategy[Shape] | None = None, low: float = -2.0, high: float = 2.0
) -> SearchStrategy[np.ndarray]:
    """float32 arrays, spread evenly from `low` to `high`: ties and zeros, where gradients are undefined, are rare."""
    st = _strategies()
    chosen = st.just(shape) if isinstance(shape, tuple) else shapes() if shape is None else shape
    return st.builds(lambda size, random: random.uniform(low, high, size).astype(np.float32), chosen, _generators())


def labels(shape: Shape, classes: int) -> SearchStrategy[np.ndarray]:
    """int64 arrays from 0 to `classes` - 1."""
    return _generators().map(lambda random: random.integers(classes, size=shape))


def _generators() -> SearchStrategy[np.random.Generator]:
    return _strategies().integers(0, 2**32 - 1).map(np.random.default_rng)


def _strategies() -> Any:
    return extra("hypothesis.strategies", "testing", "a Hypothesis strategy")
