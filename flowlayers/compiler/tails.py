"""Moves the elementwise work that follows a product into it, to be done while each result is still in a register."""

from __future__ import annotations

import math
from collections.abc import Container, Sequence
from dataclasses import replace

import numpy as np

from flowlayers.compiler.formula import MOST_OPERANDS
from flowlayers.compiler.kernels import Map, Matrices, Product, Step, Tail
from flowlayers.compiler.placement import count_users
from flowlayers.compiler.views import Buffer, View

MOST_STEPS = 16
SLOW_STEPS = {"exp", "log", "tanh", "divide", "sqrt"}
"""The sums leave a tail few registers, so a long or slow formula is faster as a kernel of its own."""


def with_tails(steps: Sequence[Step], own: Container[Buffer]) -> list[Step]:
    """The buffers that are the steps' `own` are used by no other steps, nor by the host."""
    users = count_users(steps)
    result: list[Step] = []
    for step in steps:
        last = result[-1] if result else None
        if type(step) is Map and isinstance(last, Product) and last.out.buffer in own and users[last.out.buffer] == 2:
            joined = _joined(last, step)
            result[-1:] = [joined] if joined else [last, step]
        else:
            result.append(step)
    return result


def _joined(product: Product, following: Map) -> Product | None:
    """The product's result must be one dense matrix, which the Map reads in order. A depthwise one's counts as that."""
    out, buffers = product.out, [view.buffer for view in following.inputs]
    across = out.stack if len(out.columns) == 1 else out.columns
    is_plain = (
        product.splits == 1 and not (product.scatter or product.tail) and min(len(out.stack), len(out.columns)) == 1
    )
    names = [name for name, _ in following.formula.steps]
    is_short = len(names) <= MOST_STEPS and SLOW_STEPS.isdisjoint(names) and len(buffers) <= MOST_OPERANDS
    if not (is_plain and is_short and buffers.count(out.buffer) == len(following.outputs) == 1):
        return None
    position, rows, width = buffers.index(out.buffer), len(out.rows), len(across)
    read, (target,) = following.inputs[position], following.outputs
    is_dense = np.array_equal(across, np.arange(width)) and np.array_equal(out.rows, np.arange(rows) * width)
    is_in_order = (
        read.is_dense() and math.prod(read.shape) == rows * width == out.buffer.size and read.shape[3] % width == 0
    )
    has_dense_channels = len(out.stack) == 1 or all((np.diff(each.stack) == 1).all() for each in (product.a, product.b))
    # The target holds the partial sums, so nothing may be read from it.
    if not (is_dense and is_in_order and has_dense_channels) or target.buffer in (*buffers, *product.reads):
        return None
    if target.strides[3] != 1 or any(view.strides[3] not in (0, 1) for view in following.inputs):
        return None
    operands = tuple(_as_matrix(view, width) for view in following.inputs if view is not read)
    result = _as_matrix(target, width)
    if len(out.stack) > 1:
        result = Matrices(result.buffer, result.stack + result.columns, result.rows, out.columns)
    return replace(product, out=result, tail=Tail(following.formula, following.constants, position, operands))


def _as_matrix(view: View, width: int) -> Matrices:
    by_row = view.reshaped((*view.shape[:3], view.shape[3] // width, width))
    columns = np.arange(width, dtype=np.int32) * view.strides[3]
    return Matrices(view.buffer, np.array([view.offset], np.int32), by_row.offsets(range(4)), columns)
