"""The innermost steps of a matrix product: a tile of the result that stays in vector registers, and packing for it."""

from __future__ import annotations

import math
from collections.abc import Sequence

from llvmlite import ir

from flowlayers.backends.cpu.compiling import emitted
from flowlayers.backends.cpu.vectors import FLOATS, INDEX, LANES, REGISTERS, TABLE, Vectors

TILE_ROWS = {1: (8, 4), 2: (6, 4), 3: (4,)} if REGISTERS == 16 else {1: (8, 4), 2: (6, 4), 3: (6, 4), 4: (6, 4)}
"""The heights of a tile by its width in vectors. The sums, one row of b and one value of a must fit in registers.

A tile of four rows finishes a strip. A lower one would take as long, since each sum waits for its last step.
"""

BEST_VECTORS = 2 if REGISTERS == 16 else 4
STRIP = 12
"""A number of rows that whole tiles fill."""

OVERWRITE, START_FROM_BIAS, ADD = range(3)


def multiplier(width: int, is_stacked: bool) -> int:
    """The address of a function that multiplies rows [first, last) of a by a panel of b, `width` columns wide.

    Its arguments are a with its tables of rows and of depth, b and the stride of its rows, the result with its table
    of rows, the bias, and first, last, the depth, what to do with the result, and whether to rectify it. Each step
    broadcasts one value for each row, so a's layout is free.

    If it `is_stacked`, the lanes are not columns, but products of one column each that lie side by side, as the
    channels of a depthwise convolution do. Then a is read in vectors too, and b has a table of rows for its stride.
    """
    parameters = (FLOATS, TABLE, TABLE, FLOATS, TABLE if is_stacked else INDEX, FLOATS, TABLE, FLOATS, *[INDEX] * 5)
    return emitted(_multiply, parameters, width, is_stacked, LANES, TILE_ROWS[-(-width // LANES)])


def packer(width: int, is_dense: bool) -> int:
    """The address of a function that copies `width` columns of b to a panel whose rows are whole vectors.

    Its arguments are b with its tables of rows and of columns, the number of rows, and the panel.
    """
    return emitted(_pack, (FLOATS, TABLE, TABLE, INDEX, FLOATS), width, is_dense, LANES)


def _counts(width: int) -> dict[int, ir.Value | None]:
    """For the first column of each vector, how many of its lanes are used, or None for all."""
    return {column: INDEX(width - column) if width - column < LANES else None for column in range(0, width, LANES)}


def _multiply(
    builder: ir.IRBuilder,
    arguments: Sequence[ir.Value],
    width: int,
    is_stacked: bool,
    lanes: int,
    heights: Sequence[int],
) -> None:
    a, a_rows, a_depth, b, b_rows, out, out_rows, bias, first, last, depth, mode, rectify = arguments
    vectors, counts = Vectors(builder, lanes), _counts(width)
    floor = vectors.where(builder.icmp_signed("!=", rectify, INDEX(0)), 0.0, -math.inf)

    def load_row(pointer: ir.Value) -> list[ir.Value]:
        return [vectors.load(vectors.at(pointer, column), count) for column, count in counts.items()]

    def store_row(pointer: ir.Value, values: Sequence[ir.Value]) -> None:
        # Masked stores are slow on some CPUs, so the last vector is cut to its length instead.
        for column, value in zip(counts, values, strict=True):
            value = vectors.where(vectors.primitive("less", value, floor), floor, value)
            vectors.store(vectors.at(pointer, column), vectors.pick(value, range(min(lanes, width - column))))

    def tile(top: ir.Value, height: int) -> None:
        rows = [builder.add(top, INDEX(row)) for row in range(height)]
        # Rows past the end repeat the last one, and are not stored.
        clamped = [vectors.least(row, builder.sub(last, INDEX(1))) for row in rows]
        starts = [vectors.at(a, vectors.entry(a_rows, row)) for row in clamped]
        origin = [vectors.variable(vectors.literal(0.0)) for _ in counts]
        with builder.if_then(builder.icmp_signed("==", mode, INDEX(START_FROM_BIAS))):
            for value, place in zip(load_row(bias), origin, strict=True):
                builder.store(value, place)
        sums = [[vectors.variable(builder.load(value)) for value in origin] for _ in rows]

        with vectors.loop(INDEX(0), depth) as step:
            offset = vectors.entry(a_depth, step)
            factors = load_row(vectors.at(b, vectors.entry(b_rows, step) if is_stacked else builder.mul(step, b_rows)))
            for start, row_sums in zip(starts, sums, strict=True):
                place = vectors.at(start, offset)
                values = load_row(place) if is_stacked else [vectors.splat(builder.load(place))] * len(counts)
                for value, factor, total in zip(values, factors, row_sums, strict=True):
                    builder.store(vectors.fma(value, factor, builder.load(total)), total)

        with builder.if_else(builder.icmp_signed("==", mode, INDEX(ADD))) as branches:
            for branch, adds in zip(branches, (True, False), strict=True):
                with branch:
                    for row, row_sums in zip(rows, sums, strict=True):
                        with builder.if_then(builder.icmp_signed("<", row, last), likely=True):
                            start = vectors.at(out, vectors.entry(out_rows, row))
                            values = [builder.load(total) for total in row_sums]
                            store_row(start, list(map(builder.fadd, values, load_row(start))) if adds else values)

    # The rows that are left over go to one or two low tiles, where those waste less than a high one would.
    high, low, count = heights[0], heights[-1], builder.sub(last, first)
    left_over = builder.urem(count, INDEX(high))
    lower = builder.select(builder.icmp_signed("<=", left_over, INDEX(low)), left_over, INDEX(0))
    takes_two = builder.icmp_unsigned("<", builder.sub(left_over, INDEX(1)), INDEX(2 * low - high if high > low else 0))
    lower = vectors.least(builder.select(takes_two, builder.add(lower, INDEX(high)), lower), count)
    bounds = (first, builder.sub(last, lower), last) if high > low else (first, last)
    for height, start, stop in zip(heights, bounds, bounds[1:], strict=False):
        with vectors.loop(start, stop, height) as top:
            tile(top, height)


def _pack(builder: ir.IRBuilder, arguments: Sequence[ir.Value], width: int, is_dense: bool, lanes: int) -> None:
    b, rows, columns, depth, panel = arguments
    vectors, counts = Vectors(builder, lanes), _counts(width)

    def target(row: ir.Value, column: int) -> ir.Value:
        return vectors.at(panel, builder.mul(row, INDEX(len(counts) * lanes)), column)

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
