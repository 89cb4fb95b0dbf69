"""How an operation falls into equal slices, such as images or rows, that differ only in where their operands lie."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from flowlayers.compiler.kernels import Gather, Map, Matrices, Operation, Product, Reduce, Step
from flowlayers.compiler.views import Buffer, View

Rename = Callable[[Buffer, int], Buffer]
"""Gives the buffer that stands in for an operand's, from that buffer and the words that all slices together move."""


class Reach(NamedTuple):
    """Slice i of n touches only the words from `low + i·moved/n` up to `high + (i + 1)·moved/n` of a buffer.

    So `high` counts from where the next slice starts. A dense row has a `low` and a `high` of 0, and a window that
    also reads the two rows below has a `high` of two rows. Slices never meet if no `high` is over any `low`.
    """

    moved: int
    low: int
    high: int


@dataclass(frozen=True)
class Cut:
    """An operation as `count` slices. `first(k, rename)` is the operation that does the first k of them."""

    count: int
    reaches: list[tuple[Buffer, Reach]]
    first: Callable[[int, Rename], Operation]
    weights: int = 0
    """For a product cut by its rows, the words of b, which every tile reads again."""
    rows: int = 0


def cut(operation: Step) -> Cut | None:
    """The cut along the axis that lies outermost in memory, or None if the operation has none."""
    if isinstance(operation, Product):
        return _cut_product(operation)
    if isinstance(operation, Gather):
        return _cut_gather(operation)
    return _cut_map(operation) if isinstance(operation, Map) else None


def even_counts(sizes: Sequence[int]) -> Iterator[int]:
    """In rising order, the numbers of equal parts into which nested axes fall with no part ending inside an axis."""
    outer = 1
    yield 1
    for size in sizes:
        small = [divisor for divisor in range(1, math.isqrt(size) + 1) if size % divisor == 0]
        yield from (outer * divisor for divisor in sorted({*small, *(size // each for each in small)})[1:])
        outer *= size


def _cut_map(operation: Map) -> Cut | None:
    views, inputs = (*operation.inputs, *operation.outputs), len(operation.inputs)
    shape, chunk = views[0].shape, operation.chunk if isinstance(operation, Reduce) else 1
    deciding = {view.strides for view in (operation.inputs if isinstance(operation, Reduce) else operation.outputs)}
    axis = max(range(4), key=lambda axis: max((abs(each[axis]) for each in deciding), default=0) * (shape[axis] > 1))
    grain = chunk if axis == 2 else 1
    count = shape[axis] // grain
    if count < 2 or shape[axis] % grain or any(view.strides[axis] < 0 for view in views):
        return None
    # The outputs of a Reduce have one entry for each run.
    sizes = [shape] * inputs + [(*shape[:2], -(-shape[2] // chunk), shape[3])] * len(operation.outputs)
    reaches = [(view.buffer, _reach(view, size, axis)) for view, size in zip(views, sizes, strict=True)]

    def first(slices: int, rename: Rename) -> Operation:
        part = (*shape[:axis], slices * grain, *shape[axis + 1 :])
        renamed = tuple(
            View(rename(view.buffer, reach.moved), view.offset, part, view.strides)
            for view, (_, reach) in zip(views, reaches, strict=True)
        )
        return replace(operation, inputs=renamed[:inputs], outputs=renamed[inputs:])

    return Cut(count, reaches, first)


def _reach(view: View, shape: Sequence[int], axis: int) -> Reach:
    low = high = view.offset
    for number, (size, stride) in enumerate(zip(shape, view.strides, strict=True)):
        if number != axis:
            low, high = low + min(0, (size - 1) * stride), high + max(0, (size - 1) * stride)
    return Reach(shape[axis] * view.strides[axis], low, high + 1 - view.strides[axis])


def _cut_gather(operation: Gather) -> Cut | None:
    views = (operation.x, operation.out, operation.choices)

    def first(slices: int, rename: Rename) -> Operation:
        x, out, choices = (
            replace(view, buffer=rename(view.buffer, math.prod(view.shape)), shape=(slices, *view.shape[1:]))
            for view in views
        )
        return replace(operation, x=x, out=out, choices=choices)

    count = operation.x.shape[0]
    return Cut(count, [(view.buffer, _reach(view, view.shape, 0)) for view in views], first) if count > 1 else None


def _cut_product(operation: Product) -> Cut | None:
    """Along a sum that is split already, and otherwise along the rows or the stack, whichever a has outermost."""
    a, b, out, bias, tail = operation.a, operation.b, operation.out, operation.bias, operation.tail
    tables: tuple[str | None, ...]
    if operation.splits > 1:
        tables, count = ("columns", "rows", None), operation.splits
    elif _outer_loop(a.stack)[1] > _outer_loop(a.rows)[1]:
        tables, count = ("stack", "stack", "stack"), len(a.stack)
    else:
        tables, count = ("rows", None, "rows"), operation.scatter[0] if operation.scatter else len(a.rows)
    operands = [*zip((a, b, out), tables, strict=True), *((each, "rows") for each in (tail.operands if tail else ()))]
    loops = [_outer_loop(getattr(matrices, table)) if table else (0, 0) for matrices, table in operands]
    count = math.gcd(count, *(length for length, _ in loops))
    is_by_rows = tables[0] == "rows"
    if count < 2 or any(step < 0 for _, step in loops) or (not is_by_rows and (bias or tail or operation.scatter)):
        return None
    moves = [length * step for length, step in loops]
    if operation.splits > 1:
        moves[2] = out.buffer.size
    reaches = []
    for (matrices, table), moved in zip(operands, moves, strict=True):
        part = _first_part(matrices, table, 1, count, matrices.buffer)
        parts = (part.stack, part.rows, part.columns)
        low, high = sum(int(each.min()) for each in parts), sum(int(each.max()) for each in parts)
        if matrices is out and operation.splits > 1:
            high += (operation.splits // count - 1) * (moved // operation.splits)
        reaches.append((matrices.buffer, Reach(moved, low, high + 1 - moved // count)))
    reaches += [(bias.buffer, Reach(0, 0, bias.buffer.size))] if bias else []

    def first(slices: int, rename: Rename) -> Operation:
        parts = [
            _first_part(matrices, table, slices, count, rename(matrices.buffer, moved))
            for (matrices, table), moved in zip(operands, moves, strict=True)
        ]
        return Product(
            parts[0],
            parts[1],
            parts[2],
            bias=bias and replace(bias, buffer=rename(bias.buffer, 0)),
            splits=max(1, operation.splits * slices // count),
            scatter=operation.scatter and (operation.scatter[0] * slices // count, operation.scatter[1]),
            rectify=operation.rectify,
            tail=tail and replace(tail, operands=tuple(parts[3:])),
        )

    weights = len(b.stack) * len(b.rows) * len(b.columns)
    return Cut(count, reaches, first, weights if is_by_rows else 0, len(a.rows))


def _first_part(matrices: Matrices, table: str | None, slices: int, count: int, buffer: Buffer) -> Matrices:
    tables = {name: getattr(matrices, name) for name in ("stack", "rows", "columns")}
    if table:
        tables[table] = tables[table][: len(tables[table]) // count * slices].copy()
    return Matrices(buffer, **tables)


def _outer_loop(table: np.ndarray) -> tuple[int, int]:
    """The length and the step of the outermost of the nested loops that list a table's offsets."""
    while len(table) > 1:
        steps = table[1:] - table[:-1]
        inner = int((steps != steps[0]).argmax()) + 1
        if inner == 1:
            return len(table), int(steps[0])
        table = table[::inner]
    return 1, 0
