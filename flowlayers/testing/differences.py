"""Derivatives by finite differences."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

Function = Callable[[Mapping[str, np.ndarray]], np.ndarray]
"""From all inputs and parameters to all outputs, flattened into one array."""
NEGLIGIBLE = 1e-14
"""A result this small is taken for 0: it is what float64 leaves of terms near 1 that cancel."""


@dataclass(frozen=True)
class Columns:
    """For the elements `places` of one argument: the Jacobian's columns, and each output's second derivative.

    `noise` is how far rounding may have moved an entry of `first`.
    """

    places: np.ndarray
    first: np.ndarray
    second: np.ndarray
    noise: float


def columns(
    function: Function,
    point: Mapping[str, np.ndarray],
    name: str,
    places: np.ndarray,
    step: float,
) -> Columns:
    """Leaves out elements within two steps of a kink or a jump, where no derivative exists."""
    centre = function(point)

    def moved(place: int, distance: float) -> np.ndarray:
        values = point[name].copy()
        values.flat[place] += distance
        return function({**point, name: values}) - centre

    far_down, down, up, far_up = (np.array([moved(place, k * step) for place in places]) for k in (-2, -1, 1, 2))
    first = (8 * (up - down) - (far_up - far_down)) / (12 * step)
    second = (16 * (up + down) - (far_up + far_down)) / (12 * step**2)
    size = float(abs(centre).max())
    noise = 4 * float(np.finfo(np.float64).eps) * (size if size > NEGLIGIBLE else 1) / step
    # Third and fourth differences all but vanish on a smooth function, and a kink leaves one of them large.
    roughness = np.maximum(abs(far_up - 2 * up + 2 * down - far_down), abs(far_up + far_down - 4 * (up + down))) / step
    slopes = abs(first).max(axis=1)
    smooth = ~(roughness.max(axis=1) > step * np.maximum(slopes, np.median(slopes)) + 4 * noise)
    return Columns(places[smooth], first[smooth], second[smooth], noise)
