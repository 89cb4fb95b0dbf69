"""Scalar formulas, in the one form that both back ends compile."""

from __future__ import annotations

import collections
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from flowlayers.tensor.elementwise import FUNCTIONS
from flowlayers.tensor.graph import Node
from flowlayers.tensor.ops import Fill
from flowlayers.tensor.shapes import BOOL, FLOAT, INT

MOST_OPERANDS = 8
"""A formula should read no more arrays than this, so that their addresses fit in registers."""

_ON_SCALARS: dict[str, Callable[..., Any]] = {
    **{name: function.meaning for name, function in FUNCTIONS.items()},
    "where": lambda condition, yes, no: yes if condition else no,
    "integer": np.int32,
    "to_float": np.float32,
    "to_int": np.int32,
    "from_word": lambda x: x.view(np.int32),
    "to_word": lambda x: x.view(np.float32),
}


@dataclass(frozen=True)
class Formula:
    """Straight-line arithmetic from words of memory to words of memory.

    Values are numbered: the inputs, then the constants, then one for each step. A step is the name of an elementwise
    function and the numbers of its arguments, or ("integer", (value,)). A word is read as a float32; the steps
    "from_word" and "to_word" take its bits as an int32, and a bool lies in memory as 0.0 or 1.0. The constants' values
    are no part of a formula, so that a new slope or rate compiles nothing.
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
            return self.evaluate(arguments, lambda name, *values: _ON_SCALARS[name](*values))

    def __str__(self) -> str:
        names = [name for name, _ in self.steps]
        if len(names) > 24:
            return ", ".join(f"{count} {name}" for name, count in collections.Counter(names).items())
        return " ".join(names) or ("copy" if self.inputs else "fill")


def formula_for(
    results: Sequence[Node], inlined: Container[Node], root: Node | None = None, share_constants: bool = False
) -> tuple[Formula, tuple[float, ...], list[Node]]:
    """The formula that gives `results`, its constants, and the nodes that it reads from memory.

    It computes `root` and the `inlined` nodes itself, which are elementwise. Unless it is to `share_constants`, each
    use of a constant has its own, so that the formula does not depend on which of them happen to be equal.
    """
    inputs: list[Node] = []
    constants: list[float] = []
    steps: list[tuple[str, tuple[Any, ...]]] = []
    places: dict[Node, tuple[int, int]] = {}
    """For each node, which of the three lists holds its value, and where."""

    def step(name: str, *arguments: Any) -> tuple[int, int]:
        steps.append((name, arguments))
        return 2, len(steps) - 1

    def constant(value: float) -> tuple[int, int]:
        constants.append(float(value))
        return 1, len(constants) - 1

    def typed(word: tuple[int, int], dtype: np.dtype) -> tuple[int, int]:
        if dtype == BOOL:
            return step("not_equal", word, constant(0))
        return step("from_word", word) if dtype == INT else word

    def place(node: Node) -> tuple[int, int]:
        if isinstance(node.op, Fill) and not (share_constants and node in places):
            value = node.op.value
            places[node] = step("integer", value) if node.dtype == INT else typed(constant(value), node.dtype)
        elif node not in places and (node in inlined or node is root):
            places[node] = step(str(node.op), *map(place, node.inputs))
        elif node not in places:
            inputs.append(node)
            places[node] = typed((0, len(inputs) - 1), node.dtype)
        return places[node]

    words = [
        place(node) if node.dtype == FLOAT else step("to_word" if node.dtype == INT else "to_float", place(node))
        for node in results
    ]
    starts = (0, len(inputs), len(inputs) + len(constants))

    def numbers(arguments: Sequence[tuple[int, int]]) -> tuple[int, ...]:
        return tuple(starts[kind] + index for kind, index in arguments)

    lines = tuple((name, arguments if name == "integer" else numbers(arguments)) for name, arguments in steps)
    return Formula(len(inputs), len(constants), lines, numbers(words)), tuple(constants), inputs


COPY = Formula(1, 0, (), (0,))
FILL = Formula(0, 1, (), (0,))
ADD = Formula(2, 0, (("add", (0, 1)),), (2,))
RELU = Formula(1, 0, (("relu", (0,)),), (1,))
