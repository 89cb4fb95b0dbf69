"""Checks of settings, so that every layer refuses a bad one in the same words."""

from collections.abc import Sequence
from numbers import Integral

from flowlayers.errors import SettingError


def whole(name: str, value: object, least: int) -> int:
    """`value` as a plain int, if it is a whole number of at least `least`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise SettingError(f"{name} must be a whole number of at least {least}, not {value!r}")
    return int(value)


def one_of(name: str, value: object, choices: Sequence[object]) -> None:
    """Refuses a `value` that is not among `choices`."""
    if value not in choices:
        raise SettingError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")
