"""Checks of a layer's settings and input shapes. The net adds the layer's name and its sources to these messages."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from flowlayers import checks
from flowlayers.checks import is_whole
from flowlayers.errors import NetError
from flowlayers.kernels.views import Shape

Size = int | tuple[int, int]
"""One number for both axes, or (height, width)."""


def require(condition: bool, message: str) -> None:
    if not condition:
        raise NetError(message)


def whole(name: str, value: Any, least: int = 1) -> int:
    return checks.whole(name, value, least, NetError)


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
