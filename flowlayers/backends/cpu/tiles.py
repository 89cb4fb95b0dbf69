"""The innermost steps of a matrix product: a tile of the result that stays in vector registers, and packing for it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from llvmlite import ir

from flowlayers.backends.cpu.compiling import emitted
from flowlayers.backends.cpu.vectors import FLOATS, INDEX, LANES, REGISTERS, TABLE, Vectors
from flowlayers.backends.llvm import INT
from flowlayers.compiler.formula import COPY, Formula

TILE_ROWS = {1: 8, 2: 6, 3: 4} if REGISTERS == 16 else {1: 8, 2: 6, 3: 6, 4: 6}
"""The height of a tile by its width in vectors. The sums, one row of b and one value of a must fit in registers."""

LAST_ROWS = 4
"""The height of the tiles that finish a strip. A lower one would take as long, as each sum waits for its last step."""

BEST_VECTORS = 2 if REGISTERS == 16 else 4
STRIP = 12
"""A number of rows that whole tiles fill."""

BYTES = ir.IntType(8).as_pointer()
OVERWRITE, START_FROM_BIAS, ADD = range(3)


class Finish(NamedTuple):
    """What happens to the results of a tile before they are stored: a ReLU, and the formula of a Tail."""

    rectify: bool = False
    formula: Formula = COPY
    position: int = 0
    varies: tuple[tuple[bool, bool], ...] = ()
    """For each of the tail's operands: whether it differs from row to row, and from column to column."""


class _Arguments(NamedTuple):
    a: ir.Value
    """Each step broadcasts one value for each row, so a's layout is free."""
    a_rows: ir.Value
    a_depth: ir.Value
    b: ir.Value
    b_rows: ir.Value
    """Their stride, or in a stacked product their table."""
    out: ir.Value
    out_rows: ir.Value
    bias: ir.Value
    first: ir.Value
    last: ir.Value
    depth: ir.Value
    mode: ir.Value
    upcoming: ir.Value
    """The part of b that is needed next, of which each step asks the cache to fetch `pace` bytes."""
    pace: ir.Value
    column: ir.Value
    tail: ir.Value
    """Words: each of the tail's operands with its table of rows, and then its constants."""


def multiplier(width: int, is_stacked: bool, finish: Finish) -> int:
    """The address of a function of `_Arguments` that multiplies some rows of a by a panel of b, `width` columns wide.

    If it `is_stacked`, the lanes are not columns, but products of one column each that lie side by side, as the
    channels of a depthwise convolution do. Then a is read in vectors too.
    """
    operands = (FLOATS, TABLE, TABLE, FLOATS, TABLE if is_stacked else INDEX, FLOATS, TABLE, FLOATS)
    parameters = (*operands, *[INDEX] * 4, BYTES, INDEX, INDEX, INDEX.as_pointer())
    return emitted(_multiply, parameters, width, is_stacked, finish, LANES, TILE_ROWS[-(-width // LANES)])


def packer(width: int, is_dense: bool) -> int:
    """The address of a function that copies `width` columns of b to a panel whose rows are whole vectors.

    Its arguments are b with its tables of rows and of columns, the number of rows, and the panel.
    """
    return emitted(_pack, (FLOATS, TABLE, TABLE, INDEX, FLOATS), width, is_dense, LANES)


def packed_width(width: int) -> int:
    return -(-width // LANES) * LANES


def _counts(width: int) -> dict[int, ir.Value | None]:
    """For the first column of each vector, how many of its lanes are used, or None for all."""
    return {column: INDEX(width - column) if width - column < LANES else None for column in range(0, width, LANES)}


def _multiply(
    builder: ir.IRBuilder,
    arguments: Sequence[ir.Value],
    width: int,
    is_stacked: bool,
    finish: Finish,
    lanes: int,
    height: int,
) -> None:
    vectors, given = Vectors(builder, lanes), _Arguments(*arguments)
    tiles, count = _Tiles(vectors, given, width, is_stacked, finish), builder.sub(given.last, given.first)
    # A row or two left over take one high tile's rows with them, if two low tiles hold them all.
    left_over = builder.urem(count, INDEX(height))
    takes_more = builder.icmp_unsigned("<", builder.sub(left_over, INDEX(1)), INDEX(max(0, 2 * LAST_ROWS - height)))
    left_over = vectors.least(builder.select(takes_more, builder.add(left_over, INDEX(height)), left_over), count)
    middle = builder.sub(given.last, left_over)
    with vectors.loop(given.first, middle, height) as top:
        tiles.emit(top, height, is_whole=True)
    with vectors.loop(middle, given.last, LAST_ROWS) as top:
        tiles.emit(top, LAST_ROWS, is_whole=False)


class _Tiles:
    def __init__(self, vectors: Vectors, given: _Arguments, width: int, is_stacked: bool, finish: Finish) -> None:
        self._vectors, self._builder, self._given = vectors, vectors.builder, given
        self._width, self._counts, self._is_stacked, self._finish = width, _counts(width), is_stacked, finish
        self._ahead = vectors.variable(given.upcoming)

    def emit(self, top: ir.Value, height: int, is_whole: bool) -> None:
        """Unless the tile `is_whole`, its rows past the end repeat the last one."""
        vectors, builder, given = self._vectors, self._builder, self._given
        numbers = [builder.add(top, INDEX(row)) for row in range(height)]
        rows = numbers if is_whole else [vectors.least(row, builder.sub(given.last, INDEX(1))) for row in numbers]
        sums = self._summed(rows)
        starts = [vectors.at(given.out, vectors.entry(given.out_rows, row)) for row in rows]
        adds = builder.icmp_signed("==", given.mode, INDEX(ADD))
        if self._finish != Finish():
            with builder.if_then(adds):
                for start, row_sums in zip(starts, sums, strict=True):
                    for total, value in zip(row_sums, self._load_row(start), strict=True):
                        builder.store(builder.fadd(builder.load(total), value), total)
            self._store(rows, starts, sums)
            return
        with builder.if_else(adds) as (adding, storing):
            with adding:
                # The rows of a scatter may overlap, so each is added before the next is read.
                for number, start, row_sums in zip(numbers, starts, sums, strict=True):
                    with builder.if_then(
                        ir.IntType(1)(1) if is_whole else builder.icmp_signed("<", number, given.last)
                    ):
                        for column, total, value in zip(self._counts, row_sums, self._load_row(start), strict=True):
                            self._store_vector(start, column, builder.fadd(builder.load(total), value))
            with storing:
                self._store(rows, starts, sums)

    def _summed(self, rows: list[ir.Value]) -> list[list[ir.Value]]:
        """A variable for each vector of each row."""
        vectors, builder, given = self._vectors, self._builder, self._given
        starts = [vectors.at(given.a, vectors.entry(given.a_rows, row)) for row in rows]
        origin = [vectors.variable(vectors.literal(0.0)) for _ in self._counts]
        with builder.if_then(builder.icmp_signed("==", given.mode, INDEX(START_FROM_BIAS))):
            for value, place in zip(self._load_row(given.bias), origin, strict=True):
                builder.store(value, place)
        sums = [[vectors.variable(builder.load(value)) for value in origin] for _ in rows]
        with vectors.loop(INDEX(0), given.depth) as step:
            offset = vectors.entry(given.a_depth, step)
            if not self._is_stacked and len(rows) <= 6:  # A higher tile has no register left for it.
                ahead = builder.load(self._ahead)
                vectors.call("llvm.prefetch.p0", ir.VoidType(), ahead, INT(0), INT(2), INT(1))
                builder.store(vectors.at(ahead, given.pace), self._ahead)
            b_row = vectors.entry(given.b_rows, step) if self._is_stacked else builder.mul(step, given.b_rows)
            factors = self._load_row(vectors.at(given.b, b_row))
            for start, row_sums in zip(starts, sums, strict=True):
                place = vectors.at(start, offset)
                values = (
                    self._load_row(place) if self._is_stacked else [vectors.splat(builder.load(place))] * len(factors)
                )
                for value, factor, total in zip(values, factors, row_sums, strict=True):
                    builder.store(vectors.fma(value, factor, builder.load(total)), total)
        return sums

    def _store(self, rows: list[ir.Value], starts: list[ir.Value], sums: list[list[ir.Value]]) -> None:
        """Goes down one vector of columns at a time, so that a scale for each channel is loaded once."""
        vectors, builder, finish = self._vectors, self._builder, self._finish
        words = vectors.words(self._given.tail)
        tables = [[builder.inttoptr(next(words), kind) for kind in (FLOATS, TABLE)] for _ in finish.varies]
        constants = [vectors.splat(vectors.as_float(next(words))) for _ in range(finish.formula.constants)]

        def operand(which: int, row: ir.Value, column: int) -> ir.Value:
            (pointer, table), (by_row, by_column) = tables[which], finish.varies[which]
            pointer = vectors.at(pointer, vectors.entry(table, row) if by_row else 0)
            if by_column:
                return vectors.load(vectors.at(pointer, self._given.column, column), self._counts[column])
            return vectors.splat(builder.load(pointer))

        for number, column in enumerate(self._counts):
            shared = {k: operand(k, rows[0], column) for k, (by_row, _) in enumerate(finish.varies) if not by_row}
            for row, start, row_sums in zip(rows, starts, sums, strict=True):
                inputs = [shared[k] if k in shared else operand(k, row, column) for k in range(len(tables))]
                value = builder.load(row_sums[number])
                inputs.insert(finish.position, vectors.relu(value) if finish.rectify else value)
                self._store_vector(start, column, vectors.formula(finish.formula, [*inputs, *constants])[0])

    def _load_row(self, start: ir.Value) -> list[ir.Value]:
        return [self._vectors.load(self._vectors.at(start, column), count) for column, count in self._counts.items()]

    def _store_vector(self, start: ir.Value, column: int, value: ir.Value) -> None:
        """Masked stores are slow on some CPUs, so the last vector is cut to its length instead."""
        vectors = self._vectors
        vectors.store(vectors.at(start, column), vectors.pick(value, range(min(vectors.lanes, self._width - column))))


def _pack(builder: ir.IRBuilder, arguments: Sequence[ir.Value], width: int, is_dense: bool, lanes: int) -> None:
    b, rows, columns, depth, panel = arguments
    vectors, counts = Vectors(builder, lanes), _counts(width)

    def target(row: ir.Value, column: int) -> ir.Value:
        return vectors.at(panel, builder.mul(row, INDEX(packed_width(width))), column)

    if is_dense:
        start = vectors.at(b, vectors.entry(columns, INDEX(0)))
        with vectors.loop(INDEX(0), depth) as row:
            source = vectors.at(start, vectors.entry(rows, row))
            for column, count in counts.items():
                vectors.store(target(row, column), vectors.load(vectors.at(source, column), count))
        return
    for column in counts:
        starts = [vectors.at(b, vectors.entry(columns, INDEX(k))) for k in range(column, min(column + lanes, width))]
        with vectors.loop(INDEX(0), depth) as row:
            offset = vectors.entry(rows, row)
            vectors.store(target(row, column), vectors.collect([vectors.at(start, offset) for start in starts]))
