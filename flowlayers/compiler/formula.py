"""Scalar formulas, in the one form that both back ends compile."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

PRIMITIVES: dict[str, Callable[..., Any]] = {
    **{
        name: getattr(np, name)
        for names in (
            ("add", "subtract", "multiply", "divide", "negative", "absolute", "maximum", "minimum"),
            ("sqrt", "floor", "exp", "log", "tanh"),
            ("less", "less_equal", "equal", "not_equal"),
            ("bitwise_and", "bitwise_or", "bitwise_xor", "invert", "right_shift"),
        )
        for name in names
    },
    "where": lambda condition, yes, no: yes if condition else no,
    "to_float": np.float32,
    "to_int": np.int32,
}
"""Each step that a formula may take, with its meaning on NumPy scalars."""


@dataclass(frozen=True)
class Formula:
    """Straight-line arithmetic from float32 values to float32 values.

    Values are numbered: the inputs, then the constants, then one for each step. A step is a primitive and the numbers
    of its arguments, or ("integer", (value,)). The constants' values are no part of a formula, so that a new slope or
    rate compiles nothing.
    """

    inputs: int
    constants: int
    steps: tuple[tuple[str, tuple[int, ...]], ...]
    results: tuple[int, ...]

    def evaluate(self, arguments: Sequence[Any], primitive: Callable[..., Any]) -> list[Any]:
        """The results, where `primitive(name, *values)` takes one step."""
        values = list(arguments)
        for name, numbers in self.steps:
            values.append(primitive(name, *(numbers if name == "integer" else [values[n] for n in numbers])))
        return [values[n] for n in self.results]

    def interpret(self, arguments: Sequence[np.float32]) -> list[np.float32]:
        with np.errstate(all="ignore"):
            return self.evaluate(arguments, lambda name, *values: PRIMITIVES.get(name, np.int32)(*values))
