"""Depthwise convolution, in which each channel has a kernel of its own.

That is a stack of matrix products with one column each. A device that cannot lay such a stack along its vectors takes
each tap as an elementwise product of a shifted image with that tap's weights.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from dataclasses import replace

from flowlayers.compiler.formula import Formula
from flowlayers.compiler.layouts import windows_over
from flowlayers.compiler.program import Program
from flowlayers.compiler.views import View
from flowlayers.tensor.image_ops import Windows

TAPS_IN_REGISTERS = 9
"""The taps of one elementwise kernel, which keeps a value for each in registers."""
_WHOLE = slice(None)


def convolve(program: Program, windows: Windows, out: View, x: View, weight: View, bias: View | None = None) -> None:
    """For an input that is padded already."""
    _sum_over_taps(program, out, _shifted_images(windows, x), weight.select([_WHOLE, 0]), bias)


def input_gradient(program: Program, windows: Windows, out: View, dy: View, weight: View) -> None:
    """For a `dy` with so many zeros around it that no tap leaves it.

    At a stride of s, every s-th row and column of the result meets the same taps, and these share a kernel.
    """
    for firsts in itertools.product(*map(range, windows.stride)):
        part = out.select([_WHOLE, _WHOLE, *map(slice, firsts, (None, None), windows.stride)])
        (rows, downs), (columns, acrosses) = (_meetings(windows, axis, firsts[axis]) for axis in (0, 1))
        if not (rows and columns):
            program.zero(part)
        elif 0 not in part.shape:
            corner = dy.select([_WHOLE, _WHOLE, downs.start, acrosses.start])
            strides = (*dy.strides, dy.strides[2] * downs.step, dy.strides[3] * acrosses.step)
            shifted = replace(corner, shape=(*part.shape, len(rows), len(columns)), strides=strides)
            _sum_over_taps(program, part, shifted, weight.select([_WHOLE, 0, rows, columns]), None)


def weight_gradient(program: Program, windows: Windows, out: View, x: View, dy: View) -> None:
    """For an input that is padded already, and an `out` whose channels are neighbours in memory."""
    shifted, weights = _shifted_images(windows, x), out.select([_WHOLE, 0])
    if program.device.vectorises_stacks:
        program.product("nchwij,nchw->ijc", shifted, dy, weights.transpose((1, 2, 0)))
        return
    for taps in _tap_groups(shifted, weights):
        count, (images, targets) = len(taps), zip(*taps, strict=True)
        products = tuple(("multiply", (0, k)) for k in range(1, count + 1))
        formula = Formula(count + 1, 0, products, tuple(range(count + 1, 2 * count + 1)))
        program.reduce("add", formula, (), [dy, *images], targets, dy.shape)


def _shifted_images(windows: Windows, x: View) -> View:
    """The images as each tap sees them, with the axes nchwij."""
    every = windows_over(x, replace(windows, groups=1))
    return every.select([_WHOLE, _WHOLE, _WHOLE, 0]).transpose((0, 5, 1, 2, 3, 4))


def _meetings(windows: Windows, axis: int, first: int) -> tuple[range, range]:
    """The taps that meet the input at position `first`, and the window in which each one does."""
    distances = {tap: first + windows.pad[axis] - tap * windows.dilation[axis] for tap in range(windows.kernel[axis])}
    taps = [tap for tap, distance in distances.items() if distance % windows.stride[axis] == 0]
    return _as_range(taps), _as_range([distances[tap] // windows.stride[axis] for tap in taps])


def _as_range(numbers: Sequence[int]) -> range:
    start, step = numbers[0] if numbers else 0, numbers[1] - numbers[0] if len(numbers) > 1 else 1
    return range(start, start + step * len(numbers), step)


def _sum_over_taps(program: Program, out: View, shifted: View, weights: View, bias: View | None) -> None:
    if program.device.vectorises_stacks:
        program.product("nchwij,cij->nhwc", shifted, weights, out.transpose((0, 2, 3, 1)), bias)
        return
    start = bias and bias.reshaped((1, *bias.shape, 1, 1))
    for taps in _tap_groups(shifted, weights):
        inputs = [*itertools.chain.from_iterable(taps), *([start] if start else [])]
        program.map(_dot_product(len(taps), start is not None), (), inputs, [out])
        start = out


def _tap_groups(shifted: View, weights: View) -> list[list[tuple[View, View]]]:
    """Each tap's images, and its weights as (1, C, 1, 1), in groups of even size that fit in registers."""
    taps = [
        (shifted.select([*[_WHOLE] * 4, i, j]), weights.select([_WHOLE, i, j]).reshaped((1, weights.shape[0], 1, 1)))
        for i, j in itertools.product(*map(range, weights.shape[1:]))
    ]
    count = -(-len(taps) // TAPS_IN_REGISTERS)
    return [taps[len(taps) * part // count : len(taps) * (part + 1) // count] for part in range(count)]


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
