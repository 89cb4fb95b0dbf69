"""The innermost step of a matrix product: a tile of the result that stays in vector registers."""

from __future__ import annotations

import math
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from flowlayers.backends.cpu.vectors import INDEX, LANES, REGISTERS, Vectors

TILE_ROWS = {1: 6, 2: 6, 3: 4} if REGISTERS == 16 else {1: 6, 2: 6, 3: 6, 4: 6}
"""Rows of a tile by its width in vectors: the sums, one row of b and one value of a must all fit in registers."""

BEST_VECTORS = 2 if REGISTERS == 16 else 4
STRIP = 12
"""A number of rows that every tile height divides."""

OVERWRITE, START_FROM_BIAS, ADD = range(3)


@intrinsic
def multiply_strip(_: Any, a: Any, panel: Any, out: Any, bias: Any, sizes: Any) -> Any:
    """Multiplies rows [first, last) of a by a packed panel of b that is `width` columns wide.

    `a` is (pointer, row table, depth table), `out` is (pointer, row table), and `sizes` is (first, last, depth, width,
    what to do with `out`, whether to rectify). Each step broadcasts one value for each row, so a's layout is free.
    """

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> None:
        vectors = Vectors(builder)
        a, a_rows, a_depth = cgutils.unpack_tuple(builder, arguments[0], 3)
        out, out_rows = cgutils.unpack_tuple(builder, arguments[2], 2)
        first, last, depth, width, mode, rectify = cgutils.unpack_tuple(builder, arguments[4], 6)
        floor = vectors.where(builder.icmp_signed("!=", rectify, INDEX(0)), 0.0, -math.inf)
        panel, bias = arguments[1], arguments[3]

        def tile(top: ir.Value, height: int, wide: int) -> None:
            rows = [builder.add(top, INDEX(row)) for row in range(height)]
            # Rows past the end repeat the last one, and are not stored.
            clamped = [vectors.least(row, builder.sub(last, INDEX(1))) for row in rows]
            starts = [vectors.at(a, vectors.entry(a_rows, row)) for row in clamped]
            rest = builder.sub(width, INDEX((wide - 1) * LANES))
            origin = [vectors.variable(vectors.literal(0.0)) for _ in range(wide)]
            with builder.if_then(builder.icmp_signed("==", mode, INDEX(START_FROM_BIAS))):
                for k, value in enumerate(origin):
                    builder.store(vectors.load(vectors.at(bias, k * LANES), rest if k == wide - 1 else None), value)
            sums = [[vectors.variable(builder.load(value)) for value in origin] for _ in rows]

            with cgutils.for_range(builder, depth) as step:
                offset = vectors.entry(a_depth, step.index)
                b_row = vectors.at(panel, builder.mul(step.index, INDEX(wide * LANES)))
                b = [vectors.load(vectors.at(b_row, k * LANES)) for k in range(wide)]
                for start, row_sums in zip(starts, sums, strict=True):
                    value = vectors.splat(builder.load(vectors.at(start, offset)))
                    for factor, total in zip(b, row_sums, strict=True):
                        builder.store(vectors.fma(value, factor, builder.load(total)), total)

            def store(add: bool, count: ir.Value | None) -> None:
                for row, row_sums in zip(rows, sums, strict=True):
                    with builder.if_then(builder.icmp_signed("<", row, last), likely=True):
                        start = vectors.at(out, vectors.entry(out_rows, row))
                        for k, total in enumerate(row_sums):
                            pointer, lanes = vectors.at(start, k * LANES), count if k == wide - 1 else None
                            value = builder.load(total)
                            value = builder.fadd(value, vectors.load(pointer, lanes)) if add else value
                            vectors.store(
                                pointer, vectors.where(vectors.primitive("less", value, floor), floor, value), lanes
                            )

            # Masked stores are slow on some CPUs, so whole vectors get their own copy of the code.
            with builder.if_else(builder.icmp_signed("==", mode, INDEX(ADD))) as by_mode:
                for branch, add in zip(by_mode, (True, False), strict=True):
                    with branch, builder.if_else(builder.icmp_signed("==", rest, INDEX(LANES))) as by_width:
                        for inner, count in zip(by_width, (None, rest), strict=True):
                            with inner:
                                store(add, count)

        needed = builder.sdiv(builder.add(width, INDEX(LANES - 1)), INDEX(LANES))
        for wide, height in TILE_ROWS.items():
            with (
                builder.if_then(builder.icmp_signed("==", needed, INDEX(wide))),
                cgutils.for_range_slice(builder, first, last, INDEX(height)) as (top, _),
            ):
                tile(top, height, wide)

    return types.void(a, panel, out, bias, sizes), emit


@intrinsic
def advanced(_: Any, pointer: Any, offset: Any) -> Any:
    """pointer + offset, in elements."""
    return pointer(pointer, types.int64), lambda context, builder, signature, given: builder.gep(given[0], [given[1]])


@intrinsic
def copy_row(_: Any, source: Any, target: Any, width: Any) -> Any:
    """Copies `width` floats, and zeros after them up to a whole vector."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> None:
        vectors = Vectors(builder)
        source, target, width = arguments

        def copy(column: ir.Value, count: ir.Value | None) -> None:
            vectors.store(vectors.at(target, column), vectors.load(vectors.at(source, column), count))

        vectors.sweep(INDEX(0), width, copy)

    return types.void(source, target, types.int64), emit


@intrinsic
def gather_vectors(_: Any, b: Any, columns: Any, count: Any, target: Any, stride: Any) -> Any:
    """For each of `depth` rows of b = (pointer, row table, depth), stores one vector of `count` scattered columns."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> None:
        vectors = Vectors(builder)
        b, rows, depth = cgutils.unpack_tuple(builder, arguments[0], 3)
        columns, count, target, stride = arguments[1:]
        lanes = [vectors.least(INDEX(lane), builder.sub(count, INDEX(1))) for lane in range(LANES)]
        starts = [vectors.at(b, vectors.entry(columns, lane)) for lane in lanes]
        with cgutils.for_range(builder, depth) as step:
            offset = vectors.entry(rows, step.index)
            value = vectors.collect([vectors.at(start, offset) for start in starts])
            vectors.store(vectors.at(target, builder.mul(step.index, stride)), value)

    return types.void(b, columns, types.int64, target, types.int64), emit
