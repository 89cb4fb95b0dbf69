"""Labels, as data sets store them."""

import re

import numpy as np

_WHOLE = re.compile(rb"\s*[+-]?\d{1,18}\s*")


def class_number(value: object) -> int | None:
    """`value` as an int, if it is one whole number: a number, an array of one element, or digits as text."""
    if isinstance(value, str):
        value = value.encode(errors="replace")
    if isinstance(value, bytes):
        return int(value) if _WHOLE.fullmatch(value) else None
    if isinstance(value, np.ndarray | np.generic) and value.size == 1:
        value = value.item()
    if isinstance(value, int | float) and abs(value) < 2**63 and value == int(value):
        return int(value)
    return None
