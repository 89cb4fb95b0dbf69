"""Checks of settings, so that a bad one is refused in the same words everywhere."""

import math
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

from flowlayers.errors import Error, SettingError


def is_whole(value: Any) -> bool:
    """Returns whether `value` is a Python or NumPy integer, and not a truth value."""
    return isinstance(value, Integral) and not isinstance(value, bool)


def whole(name: str, value: Any, least: int = 1, error: type[Error] = SettingError) -> int:
    """Returns `value` as an int, or raises `error` unless it is a whole number of at least `least`."""
    if not is_whole(value) or value < least:
        raise error(f"{name} must be a whole number from {least} up, but is {value!r}")
    return int(value)


def finite(name: str, value: Any) -> float:
    """Returns `value` as a float, or raises `SettingError` unless it is a finite number."""
    if not isinstance(value, Real) or not math.isfinite(value):
        raise SettingError(f"{name} must be a finite number, but is {value!r}")
    return float(value)


def one_of(name: str, value: Any, choices: Sequence[Any], error: type[Error] = SettingError) -> None:
    """Refuses a `value` that is not among `choices`."""
    if value not in choices:
        raise error(f"{name} must be one of {', '.join(map(repr, choices))}, but is {value!r}")
