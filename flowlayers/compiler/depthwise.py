"""Depthwise convolution, in which each channel has a kernel of its own.

As a matrix product it would have one column, and use one lane of each vector. Here each tap is an elementwise product
of a shifted image with that tap's weights, so the channels lie along the vectors.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence

from flowlayers.compiler.formula import Formula
from flowlayers.compiler.program import Program
from flowlayers.compiler.views import View
from flowlayers.tensor.image_ops import Windows

TAPS_IN_REGISTERS = 9
"""The taps of one kernel that keeps a value for each in registers."""
_WHOLE = slice(None)


def convolve(program: Program, windows: Windows, out: View, x: View, weight: View, bias: View | None = None) -> None:
    """For an input that is padded already."""
    taps = windows.taps(out.shape[2:])
    terms = [(x.select([_WHOLE, _WHOLE, rows, columns]), _tap(weight, i, j)) for i, j, rows, columns in taps]
    _sum_of_products(program, out, terms, bias and bias.reshaped((1, *bias.shape, 1, 1)))


def input_gradient(program: Program, windows: Windows, out: View, dy: View, weight: View) -> None:
    """For a `dy` with so many zeros around it that no tap leaves it.

    At a stride of s, every s-th row and column of the result meets the same taps, and these share a kernel.
    """
    for first_row, first_column in itertools.product(*map(range, windows.stride)):
        part = out.select([_WHOLE, _WHOLE, *map(slice, (first_row, first_column), (None, None), windows.stride)])
        rows, columns = (
            _meetings(windows, 0, first_row, part.shape[2]),
            _meetings(windows, 1, first_column, part.shape[3]),
        )
        terms = [
            (dy.select([_WHOLE, _WHOLE, rows[i], columns[j]]), _tap(weight, i, j))
            for i, j in itertools.product(rows, columns)
        ]
        if terms:
            _sum_of_products(program, part, terms, None)
        else:
            program.zero(part)


def weight_gradient(program: Program, windows: Windows, out: View, x: View, dy: View) -> None:
    """For an input that is padded already, and an `out` whose channels are neighbours in memory."""
    for taps in _even_parts(windows.taps(dy.shape[2:]), TAPS_IN_REGISTERS):
        count = len(taps)
        products = tuple(("multiply", (0, k)) for k in range(1, count + 1))
        formula = Formula(count + 1, 0, products, tuple(range(count + 1, 2 * count + 1)))
        shifted = [x.select([_WHOLE, _WHOLE, rows, columns]) for _, _, rows, columns in taps]
        program.reduce("add", formula, (), [dy, *shifted], [_tap(out, i, j) for i, j, _, _ in taps], dy.shape)


def _meetings(windows: Windows, axis: int, first: int, count: int) -> dict[int, slice]:
    """For `count` input positions a stride apart from `first` on: each tap that meets them, and in which windows."""
    distances = {tap: first + windows.pad[axis] - tap * windows.dilation[axis] for tap in range(windows.kernel[axis])}
    starts = {tap: divmod(distance, windows.stride[axis]) for tap, distance in distances.items()}
    return {tap: slice(start, start + count) for tap, (start, remainder) in starts.items() if remainder == 0}


def _tap(weight: View, i: int, j: int) -> View:
    """One weight for each channel, as (1, C, 1, 1)."""
    return weight.select([_WHOLE, 0, i, j]).reshaped((1, weight.shape[0], 1, 1))


def _even_parts(items: Sequence[tuple], most: int) -> list[Sequence[tuple]]:
    count = -(-len(items) // most)
    return [items[len(items) * part // count : len(items) * (part + 1) // count] for part in range(count)]


def _sum_of_products(program: Program, out: View, terms: Sequence[tuple[View, View]], start: View | None) -> None:
    for part in _even_parts(terms, 25 if program.device.suits_winograd else TAPS_IN_REGISTERS):
        inputs = [*itertools.chain.from_iterable(part), *([start] if start else [])]
        program.map(_dot_product(len(part), start is not None), (), inputs, [out])
        start = out


@functools.cache
def _dot_product(count: int, has_start: bool) -> Formula:
    """Σ inputs[2k]·inputs[2k + 1] for so many pairs, plus the last input if it `has_start`."""
    inputs, steps = 2 * count + has_start, list[tuple[str, tuple[int, ...]]]()
    total = inputs - 1 if has_start else None
    for pair in range(count):
        steps.append(("multiply", (2 * pair, 2 * pair + 1)))
        if total is not None:
            steps.append(("add", (total, inputs + len(steps) - 1)))
        total = inputs + len(steps) - 1
    return Formula(inputs, 0, tuple(steps), (inputs + len(steps) - 1,))
