"""Map and Reduce. The four axes are cut into blocks of rows by columns; columns lie along the vector lanes."""

from __future__ import annotations

import functools
import math
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from flowlayers.backends.cpu.compiling import Launch, Static, kernel
from flowlayers.backends.cpu.team import task_count
from flowlayers.backends.cpu.vectors import INDEX, Vectors
from flowlayers.backends.llvm import FLOAT
from flowlayers.compiler.formula import MOST_OPERANDS
from flowlayers.compiler.kernels import COMBINATIONS, Map, Reduce

BLOCK = 4096
"""Values in a block: enough to hide the divisions that find it."""


def launch_elementwise(operation: Map, threads: int) -> Launch:
    views = (*operation.inputs, *operation.outputs)
    shape = views[0].shape
    if isinstance(operation, Reduce):
        # A column is summed over a few rows at a time, so that memory is still read almost in order.
        combine, block = operation.combine, (operation.chunk, 1024, max(4, 512 // shape[3]))
    else:
        combine, block = None, (max(1, BLOCK // shape[3]), BLOCK, BLOCK)
    access = tuple(_access(view.strides[3], shape[3], written) for written, view in _roles(operation))
    operands = tuple((view.buffer.storage[view.offset :], *view.strides) for view in views)
    blocks = shape[0] * shape[1] * -(-shape[2] // block[0]) * -(-shape[3] // block[1])
    cost = math.prod(shape) * (len(views) + len(operation.formula.steps) / 4) / 4
    tasks = min(blocks, task_count(cost, threads))
    # Among many operands, those with equal strides share their address arithmetic. Among few it is not worth a kernel.
    strides = [(written, view.strides) for written, view in _roles(operation)]
    leaders = tuple(map(strides.index, strides) if len(views) > 2 * MOST_OPERANDS else range(len(views)))
    recipe = Static((operation.formula, access, combine, leaders))
    return Launch(elementwise, tasks, cost, tasks, blocks, shape, block, recipe, operands, operation.constants)


def _roles(operation: Map) -> list[tuple[bool, Any]]:
    return [(False, view) for view in operation.inputs] + [(True, view) for view in operation.outputs]


def _access(stride: int, columns: int, written: bool) -> str:
    if stride == 1 or columns == 1:
        return "dense"
    return "repeated" if stride == 0 and not written else "strided"


@kernel
def elementwise(
    task: int, _: Any, tasks: int, blocks: int, shape: Any, block: Any, recipe: Any, operands: Any, constants: Any
) -> None:
    down, across = (shape[2] + block[0] - 1) // block[0], (shape[3] + block[1] - 1) // block[1]
    for number in range(blocks * task // tasks, blocks * (task + 1) // tasks):
        strip = number // across
        plane, run = strip // down, strip % down
        row, column = run * block[0], number % across * block[1]
        last, columns = min(row + block[0], shape[2]), (column, min(column + block[1], shape[3]))
        for top in range(row, last, block[2]):
            place = (plane // shape[1], plane % shape[1], run, top - row)
            _evaluate_block(recipe, operands, constants, place, (top, min(top + block[2], last)), columns)


@intrinsic
def _evaluate_block(_: Any, recipe: Any, operands: Any, constants: Any, place: Any, rows: Any, columns: Any) -> Any:
    formula, access, combine, leaders = recipe.value

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> None:
        vectors = Vectors(builder)
        arrays, numbers, (first, second, run, rows_done), row_span, column_span = (
            cgutils.unpack_tuple(builder, argument, len(kind))
            for argument, kind in zip(arguments[1:], signature.args[1:], strict=True)
        )
        arrays = [cgutils.unpack_tuple(builder, array, 5) for array in arrays]
        numbers = [vectors.splat(builder.fptrunc(number, FLOAT)) for number in numbers]

        def address(which: int, row: ir.Value, column: ir.Value) -> ir.Value:
            pointer, strides = arrays[which][0], list(arrays[leaders[which]][1:])
            strides[3] = {"dense": INDEX(1), "repeated": INDEX(0), "strided": strides[3]}[access[which]]
            return vectors.at(
                pointer, functools.reduce(builder.add, map(builder.mul, (first, second, row, column), strides))
            )

        def read(which: int, row: ir.Value, column: ir.Value, count: ir.Value | None) -> ir.Value:
            pointer = address(which, row, column)
            if access[which] == "repeated":
                return vectors.splat(builder.load(pointer))
            if access[which] == "strided":
                return vectors.load_strided(pointer, arrays[leaders[which]][4], count)
            return vectors.load(pointer, count)

        def results(row: ir.Value, column: ir.Value, count: ir.Value | None) -> list[ir.Value]:
            return vectors.formula(formula, [read(k, row, column, count) for k in range(formula.inputs)] + numbers)

        def write(values: list[ir.Value], row: ir.Value, column: ir.Value, count: ir.Value | None) -> None:
            for which, value in enumerate(values, formula.inputs):
                if access[which] == "strided":
                    vectors.store_strided(address(which, row, column), arrays[leaders[which]][4], value, count)
                else:
                    vectors.store(address(which, row, column), value, count)

        def reduce_column(column: ir.Value, count: ir.Value | None) -> None:
            start = vectors.literal(COMBINATIONS[combine])
            totals = [vectors.variable(start) for _ in formula.results]
            with builder.if_then(builder.icmp_signed(">", rows_done, INDEX(0))):
                for which, total in enumerate(totals, formula.inputs):
                    builder.store(read(which, run, column, count), total)
            with cgutils.for_range_slice(builder, *row_span, INDEX(1)) as (row, _):
                for total, value in zip(totals, results(row, column, count), strict=True):
                    builder.store(vectors.primitive(combine, builder.load(total), value), total)
            write([builder.load(total) for total in totals], run, column, count)

        if combine:
            vectors.sweep(column_span[0], column_span[1], reduce_column)
        else:
            with cgutils.for_range_slice(builder, *row_span, INDEX(1)) as (row, _):
                vectors.sweep(
                    column_span[0], column_span[1], lambda at, count: write(results(row, at, count), row, at, count)
                )

    return types.void(recipe, operands, constants, place, rows, columns), emit
