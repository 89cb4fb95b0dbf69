"""The operands of a product, as tables of offsets, from views and the letters of their axes as np.einsum takes them."""

from __future__ import annotations

import numpy as np

from flowlayers.compiler.device import Device
from flowlayers.compiler.kernels import Matrices
from flowlayers.compiler.views import View

_WHOLE = slice(None)


def as_matrices(spec: str, a: View, b: View, out: View) -> tuple[Matrices, Matrices, Matrices]:
    left, right, result = _letters(spec)
    stack, rows, columns, depth = letter_groups(spec)

    def matrices(view: View, letters: str, down: list[str], across: list[str]) -> Matrices:
        tables = [view.offsets([letters.index(letter) for letter in group]) for group in (stack, down, across)]
        return Matrices(view.buffer, tables[0] + view.offset, *tables[1:])

    return matrices(a, left, rows, depth), matrices(b, right, depth, columns), matrices(out, result, rows, columns)


def letter_groups(spec: str) -> tuple[list[str], list[str], list[str], list[str]]:
    """The letters of a product's stack, rows, columns and depth."""
    left, right, result = _letters(spec)
    stack = [letter for letter in result if letter in left and letter in right]
    rows = [letter for letter in result if letter not in right]
    columns = [letter for letter in result if letter not in left]
    return stack, rows, columns, [letter for letter in left if letter not in result]


def in_panels(spec: str, b: View, device: Device) -> tuple[Matrices, list[tuple[View, View]]] | None:
    """New memory for b in which each few columns lie together, row after row, and the copies that fill it.

    It is None if the device has no use for panels, or b is one already. b must have more than one column.
    """
    letters = _letters(spec)[1]
    stack, _, columns, depth = ([letters.find(letter) for letter in group] for group in letter_groups(spec))
    # Only the innermost axis of the columns is cut. Any others lie outside the panels, as the stack does.
    *outer, last = sorted(columns, key=lambda axis: b.shape[axis] > 1)
    source, length, leading = b.transpose([*stack, *outer, *depth, last]), b.shape[last], len(stack) + len(outer)
    width = device.panel_width(length)
    if width is None or (width == length and source.select([0] * leading).is_dense()):
        return None
    packed = View.dense((*source.shape[:leading], -(-length // width), *source.shape[leading:-1], width))
    down, others = range(leading + 1, len(b.shape)), [_WHOLE] * (len(b.shape) - 1)
    panels, (full, rest) = packed.transpose([*range(leading), *down, leading, -1]), divmod(length, width)
    in_full = source.select([*others, slice(full * width)]).reshaped((*source.shape[:-1], full, width))
    copies = [(in_full, panels.select([*others, slice(full)]))]
    if rest:
        copies.append(
            (source.select([*others, slice(full * width, None)]), panels.select([*others, full, slice(rest)]))
        )
    across = np.add.outer(packed.offsets(range(len(stack), leading)), packed.offsets([leading, -1])[:length])
    return Matrices(packed.buffer, packed.offsets(range(len(stack))), packed.offsets(down), across.ravel()), copies


def _letters(spec: str) -> list[str]:
    return spec.replace("->", ",").split(",")
