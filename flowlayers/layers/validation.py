"""Checks of a layer's settings and input shapes. The net adds the layer's name and its sources to these messages."""

from __future__ import annotations

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np

from flowlayers import checks
from flowlayers.checks import is_whole
from flowlayers.errors import NetError
from flowlayers.tensor.shapes import MOST_VALUES, Shape

Size = int | tuple[int, int]
"""One number for both axes, or (height, width)."""
MOST_AXES = 32
MOST_OUTPUTS = 2**16


def require(condition: bool, message: str) -> None:
    if not condition:
        raise NetError(message)


def whole(name: str, value: Any, least: int = 1, most: int = MOST_VALUES) -> int:
    if checks.whole(name, value, least, NetError) > most:
        raise NetError(f"{name} is too large: it must be at most {most:,}, but is {value}")
    return int(value)


def number(name: str, value: Any) -> None:
    require(isinstance(value, Real) and value == value, f"{name} must be a number, but is {value!r}")
    require(not is_whole(value) or abs(int(value)) < 2**127, f"{name} is too large for float32")


def positive(name: str, value: Any) -> float:
    number(name, value)
    require(0 < value < math.inf, f"{name} must be finite and above 0, but is {value}")
    return float(value)


def not_negative(name: str, value: Any) -> None:
    number(name, value)
    require(0 <= value < math.inf, f"{name} must be finite and from 0 up, but is {value}")


def flag(name: str, value: Any) -> None:
    """Text such as "none" or "False" would count as true."""
    require(
        isinstance(value, Real | np.bool_) and value in (0, 1), f"{name} must be one of False, True, but is {value!r}"
    )


def share(name: str, value: float) -> None:
    require(0 <= value < 1, f"{name} must be at least 0 and under 1, but is {value}")


def weights(name: str, values: Any, count: int) -> None:
    """There is a finite weight from 0 up for each of `count` classes."""
    require(
        isinstance(values, Sequence | np.ndarray) and len(values) == count,
        f"{name} must have a number for each of {count} classes, but is {values!r}",
    )
    for value in values:
        not_negative(f"each entry of {name}", value)


def fits_an_array(name: str, shape: Shape) -> None:
    require(len(shape) <= MOST_AXES, f"{name} has {len(shape)} axes, over the limit of {MOST_AXES}")
    if math.prod(shape) > MOST_VALUES:
        raise NetError(f"{name} is too large: {shape} holds more than the {MOST_VALUES:,} values that an array can")


def window_reads(count: int) -> None:
    """Each pair of an output pixel and an input pixel that it reads is an entry in a table."""
    require(count <= MOST_VALUES, f"its windows are too large: together they read over {MOST_VALUES:,} pixels")


def pair(name: str, value: Any, least: int = 1) -> tuple[int, int]:
    both = value if isinstance(value, Sequence) else (value, value)
    require(len(both) == 2, f"{name} must be one number or (height, width), but is {value!r}")
    return whole(name, both[0], least), whole(name, both[1], least)


def one_of(name: str, value: Any, *choices: Any) -> None:
    checks.one_of(name, value, choices, NetError)


def axis_of(shape: Shape, axis: int) -> int:
    require(is_whole(axis) and -len(shape) <= axis < len(shape), f"has no axis {axis!r} in its input")
    return axis % len(shape)


def images(shape: Shape) -> None:
    require(len(shape) == 4, "expects images (N, C, H, W)")


def channels(shape: Shape) -> int:
    require(len(shape) >= 2, "expects an input with channels (N, C, ...)")
    return shape[1]
