"""Map and Reduce. The four axes are cut into blocks of rows by columns.

Columns lie along the vector lanes, except in a Reduce whose rows are neighbours in memory: there the rows do.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from llvmlite import ir

from flowlayers.backends.cpu.compiling import emitted
from flowlayers.backends.cpu.launch import PARAMETERS, At, Launch, as_float32
from flowlayers.backends.cpu.team import task_count
from flowlayers.backends.cpu.vectors import FLOATS, INDEX, LANES, Vectors
from flowlayers.compiler.formula import COPY, MOST_OPERANDS, Formula
from flowlayers.compiler.kernels import COMBINATIONS, Map, Reduce

BLOCK = 4096
"""Values in a block: enough to hide the divisions that find it."""


class Recipe(NamedTuple):
    """All that is compiled into a kernel. Each operand has an `access`, and the strides of one of the `leaders`."""

    formula: Formula
    combine: str | None
    axis: int
    """The one that lies along the lanes."""
    access: tuple[str, ...]
    leaders: tuple[int, ...]
    lanes: int


def launch_elementwise(operation: Map, threads: int) -> Launch:
    views, inputs = (*operation.inputs, *operation.outputs), len(operation.inputs)
    shape = views[0].shape
    if not isinstance(operation, Reduce):
        combine, axis, block = None, 3, (max(1, BLOCK // shape[3]), BLOCK, BLOCK)
        if operation.formula == COPY and views[0].strides[2] == views[1].strides[3] == 1 < views[0].strides[3]:
            axis, block = 2, (BLOCK // 16, 16, BLOCK)
    elif operation.is_contiguous:
        columns = max(1, BLOCK // min(shape[2], operation.chunk))
        combine, axis, block = operation.combine, 2, (operation.chunk, columns, operation.chunk)
    else:
        # A column is summed over a few rows at a time, so that memory is still read almost in order.
        combine, axis, block = operation.combine, 3, (operation.chunk, 1024, 16 if shape[3] <= 64 else 8)
    access = tuple(_access(view.strides[axis], shape[axis], k >= inputs) for k, view in enumerate(views))
    blocks = shape[0] * shape[1] * -(-shape[2] // block[0]) * -(-shape[3] // block[1])
    cost = math.prod(shape) * (len(views) + len(operation.formula.steps) / 4) / 4
    tasks = min(blocks, task_count(cost, threads))
    # Among many operands, those with equal strides share their address arithmetic. Among few it is not worth a kernel.
    strides = [(k >= inputs, view.strides) for k, view in enumerate(views)]
    leaders = tuple(map(strides.index, strides) if len(views) > 2 * MOST_OPERANDS else range(len(views)))
    function = emitted(_elementwise, PARAMETERS, Recipe(operation.formula, combine, axis, access, leaders, LANES))
    pointers = tuple(At(view.buffer, view.offset) for view in views)
    steps = tuple(views[leader].strides for leader in dict.fromkeys(leaders))
    constants = as_float32(operation.constants)
    return Launch(function, tasks, cost, (tasks, blocks, shape[1:], block, pointers, steps, constants))


def _access(stride: int, length: int, written: bool) -> str:
    if stride == 1 or length == 1:
        return "dense"
    return "repeated" if stride == 0 and not written else "strided"


def _elementwise(builder: ir.IRBuilder, arguments: Sequence[ir.Value], recipe: Recipe) -> None:
    vectors, (task, _, _, given) = Vectors(builder), arguments
    words = vectors.words(given)
    tasks, blocks, planes, rows, columns, block_rows, block_columns, rows_at_once = (next(words) for _ in range(8))
    block = _Block(vectors, recipe, words)
    down, across = (
        builder.udiv(builder.add(length, builder.sub(size, INDEX(1))), size)
        for length, size in ((rows, block_rows), (columns, block_columns))
    )
    first, last = (builder.udiv(builder.mul(blocks, end), tasks) for end in (task, builder.add(task, INDEX(1))))
    with vectors.loop(first, last) as number:
        strip = builder.udiv(number, across)
        plane, run = builder.udiv(strip, down), builder.urem(strip, down)
        top, left = builder.mul(run, block_rows), builder.mul(builder.urem(number, across), block_columns)
        block.place = builder.udiv(plane, planes), builder.urem(plane, planes)
        block.rows = top, vectors.least(builder.add(top, block_rows), rows)
        block.columns = left, vectors.least(builder.add(left, block_columns), columns)
        if recipe.combine is None and recipe.axis == 2:
            block.transpose()
        elif recipe.combine is None:
            block.map()
        elif recipe.axis == 2:
            block.reduce_along_lanes(recipe.combine, run)
        else:
            block.reduce_across_lanes(recipe.combine, run, rows_at_once)


class _Block:
    """Emits the work on one block: `rows` by `columns`, at a `place` on the first two axes."""

    place: tuple[ir.Value, ir.Value]
    rows: tuple[ir.Value, ir.Value]
    columns: tuple[ir.Value, ir.Value]

    def __init__(self, vectors: Vectors, recipe: Recipe, words: Any) -> None:
        self._vectors, self._builder, self._recipe = vectors, vectors.builder, recipe
        self._pointers = [self._builder.inttoptr(next(words), FLOATS) for _ in recipe.access]
        strides = {leader: [next(words) for _ in range(4)] for leader in dict.fromkeys(recipe.leaders)}
        self._strides = [strides[leader] for leader in recipe.leaders]
        self._constants = [vectors.as_float(next(words)) for _ in range(recipe.formula.constants)]
        self._outputs = range(recipe.formula.inputs, len(recipe.access))
        is_light = len(recipe.access) <= 2 * MOST_OPERANDS and "strided" not in recipe.access[: recipe.formula.inputs]
        self._wide = 2 if is_light else 1

    def map(self) -> None:
        def body(vectors: Vectors, column: ir.Value, count: ir.Value | None) -> None:
            self._write(vectors, self._results(vectors, row, column, count), row, column, count)

        with self._vectors.loop(*self.rows) as row:
            self._vectors.sweep(*self.columns, body, self._wide)

    def transpose(self) -> None:
        """A copy whose source has its rows side by side, and its target its columns, goes by squares of registers."""
        builder, side = self._builder, min(LANES, 8)
        vectors, half = Vectors(builder, side), side // 2
        rows_end, columns_end = (
            builder.sub(stop, builder.urem(builder.sub(stop, start), INDEX(side)))
            for start, stop in (self.rows, self.columns)
        )

        def place(which: int, row: ir.Value, column: ir.Value) -> ir.Value:
            return self._address(which, row, column, self._strides[which])

        with (
            vectors.loop(self.columns[0], columns_end, side) as column,
            vectors.loop(self.rows[0], rows_end, side) as row,
        ):
            lines = [vectors.load(place(0, row, builder.add(column, INDEX(k)))) for k in range(side)]
            for _ in range(side.bit_length() - 1):
                lines = [each for k in range(half) for each in vectors.interleaved(lines[k], lines[k + half])]
            for k, line in enumerate(lines):
                vectors.store(place(1, builder.add(row, INDEX(k)), column), line)
        for rows, columns in (
            (self.rows, (columns_end, self.columns[1])),
            ((rows_end, self.rows[1]), (self.columns[0], columns_end)),
        ):
            with vectors.loop(*columns) as column, vectors.loop(*rows) as row:
                builder.store(builder.load(place(0, row, column)), place(1, row, column))

    def reduce_across_lanes(self, combine: str, run: ir.Value, rows_at_once: ir.Value) -> None:
        builder = self._builder

        def body(vectors: Vectors, column: ir.Value, count: ir.Value | None) -> None:
            totals = [vectors.variable(vectors.literal(COMBINATIONS[combine])) for _ in self._outputs]
            with vectors.loop(top, vectors.least(builder.add(top, rows_at_once), self.rows[1])) as row:
                for total, value in zip(totals, self._results(vectors, row, column, count), strict=True):
                    builder.store(vectors.primitive(combine, builder.load(total), value), total)
            # Each few rows are summed afresh and only then added to the rest, which rounds less than one long sum.
            with builder.if_then(builder.icmp_signed(">", top, self.rows[0])):
                for which, total in zip(self._outputs, totals, strict=True):
                    so_far = self._read(vectors, which, run, column, count)
                    builder.store(vectors.primitive(combine, so_far, builder.load(total)), total)
            self._write(vectors, [builder.load(total) for total in totals], run, column, count)

        with self._vectors.loop(*self.rows, rows_at_once) as top:
            self._vectors.sweep(*self.columns, body, self._wide if len(self._outputs) <= 4 else 1)

    def reduce_along_lanes(self, combine: str, run: ir.Value) -> None:
        builder, vectors = self._builder, Vectors(self._builder, self._wide * LANES)

        def body(vectors: Vectors, row: ir.Value, count: ir.Value | None) -> None:
            for total, value in zip(totals, self._results(vectors, row, column, count), strict=True):
                value = value if count is None else vectors.where(vectors.mask(count), value, COMBINATIONS[combine])
                builder.store(vectors.primitive(combine, builder.load(total), value), total)

        with vectors.loop(*self.columns) as column:
            totals = [vectors.variable(vectors.literal(COMBINATIONS[combine])) for _ in self._outputs]
            vectors.sweep(*self.rows, body)
            for which, total in zip(self._outputs, totals, strict=True):
                pointer = self._address(which, run, column, self._strides[which])
                builder.store(vectors.fold(combine, builder.load(total)), pointer)

    def _address(self, which: int, row: ir.Value, column: ir.Value, strides: list[ir.Value] | None = None) -> ir.Value:
        if strides is None:
            strides, axis = list(self._strides[which]), self._recipe.axis
            strides[axis] = {"dense": INDEX(1), "repeated": INDEX(0)}.get(self._recipe.access[which], strides[axis])
        terms = map(self._builder.mul, (*self.place, row, column), strides)
        return self._vectors.at(self._pointers[which], functools.reduce(self._builder.add, terms))

    def _read(self, vectors: Vectors, which: int, row: ir.Value, column: ir.Value, count: ir.Value | None) -> ir.Value:
        pointer, access = self._address(which, row, column), self._recipe.access[which]
        if access == "repeated":
            return vectors.splat(self._builder.load(pointer))
        if access == "strided":
            return vectors.load_strided(pointer, self._strides[which][self._recipe.axis], count)
        return vectors.load(pointer, count)

    def _results(self, vectors: Vectors, row: ir.Value, column: ir.Value, count: ir.Value | None) -> list[ir.Value]:
        values = [self._read(vectors, which, row, column, count) for which in range(self._recipe.formula.inputs)]
        return vectors.formula(self._recipe.formula, [*values, *map(vectors.splat, self._constants)])

    def _write(
        self, vectors: Vectors, values: list[ir.Value], row: ir.Value, column: ir.Value, count: ir.Value | None
    ) -> None:
        for which, value in zip(self._outputs, values, strict=True):
            if self._recipe.access[which] == "strided":
                vectors.store_strided(self._address(which, row, column), self._strides[which][3], value, count)
            else:
                vectors.store(self._address(which, row, column), value, count)
