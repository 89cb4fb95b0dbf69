"""From tensor expressions to a formula and the loops that apply it."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from flowlayers.compiler.formula import Formula
from flowlayers.compiler.views import Shape, View
from flowlayers.tensor.tensor import Tensor, operands_of

Loop = tuple[int, Shape]
"""A loop's length, and its stride in each view."""


def trace(results: Sequence[Tensor]) -> tuple[Formula, tuple[float, ...], list[View]]:
    """The formula that gives `results`, its constants, and the arrays that are its inputs."""
    inputs = operands_of(results)
    constants: list[Tensor] = []
    steps: list[Tensor] = []
    seen: set[int] = set()

    def visit(tensor: Tensor) -> None:
        if tensor.view is not None or id(tensor) in seen:
            return
        seen.add(id(tensor))
        if tensor.step not in ("constant", "integer"):
            for argument in tensor.arguments:
                visit(argument)
        (constants if tensor.step == "constant" else steps).append(tensor)

    for result in results:
        visit(result)
    numbers = {id(tensor): number for number, tensor in enumerate([*constants, *steps], len(inputs))}

    def number(tensor: Tensor) -> int:
        return numbers[id(tensor)] if tensor.view is None else inputs.index(tensor.view)

    lines = [(t.step, t.arguments if t.step == "integer" else tuple(map(number, t.arguments))) for t in steps]
    formula = Formula(len(inputs), len(constants), tuple(lines), tuple(map(number, results)))
    return formula, tuple(tensor.arguments[0] for tensor in constants), inputs


def four_loops(views: Sequence[View], loops: Sequence[Loop]) -> Iterator[tuple[View, ...]]:
    """The views with `loops` as their four axes. Further loops, which are rare, are unrolled into several launches."""
    padded = [(1, (0,) * len(views))] * (4 - len(loops)) + list(loops)
    outer, inner = padded[:-4], padded[-4:]
    for index in itertools.product(*(range(size) for size, _ in outer)):
        yield tuple(
            View(
                view.buffer,
                view.offset + sum(i * strides[which] for i, (_, strides) in zip(index, outer, strict=True)),
                tuple(size for size, _ in inner),
                tuple(strides[which] for _, strides in inner),
            )
            for which, view in enumerate(views)
        )
