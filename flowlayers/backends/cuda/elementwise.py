"""Map and Reduce.

A launch takes a table of tasks, one for each operation, so operations that share a formula can share a launch. A task
is a header, then a record for each array, then the formula's constants. A thread takes four neighbouring values with
16-byte accesses if the task's arrays allow that, and otherwise one. Either way a warp's accesses are neighbours.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numba import cuda
from numpy import float32, int32

from flowlayers.backends.cuda.compiling import Kernel, Launch
from flowlayers.backends.cuda.intrinsics import (
    WARP,
    copy_quad,
    divide,
    formula_function,
    inlined,
    load_values,
    pointer_in,
    store_values,
    value_at,
)
from flowlayers.compiler.formula import Formula
from flowlayers.compiler.kernels import COMBINATIONS, Map, Reduce
from flowlayers.compiler.views import View

THREADS = 256


class Header(NamedTuple):
    """The start of a task. An item is one thread's share of a Map's results, or one team's share of a Reduce's."""

    first_block: int
    items: int
    planes: int
    rows: int
    """For a Reduce, the number of runs."""
    groups: int
    """The items in a row."""
    width: int
    """The columns of an item: 4 or 1."""
    columns: int
    length: int = 0
    """This and the rest are for a Reduce: the size of the axis that it reduces, and the length of a run."""
    chunk: int = 0
    rows_at_once: int = 1
    """4 where a thread takes quads along the run."""
    lanes: int = 1
    """The threads of the team that shares a run."""
    across: int = 1
    """How many teams are interleaved, so that neighbouring threads take neighbouring items."""


HEADER = len(Header._fields)
FIRST_BLOCK, ITEMS, PLANES, ROWS, GROUPS, WIDTH, COLUMNS, LENGTH, CHUNK, ROWS_AT_ONCE, LANES, ACROSS = range(HEADER)

RECORD = 8
STRIDES, ADDRESS, BROADCAST = 0, 4, 6
"""The words of an array's record: four strides, two for its address, and whether all of a quad is one value."""


def elementwise_launch(operations: Sequence[Map]) -> Launch:
    """One launch for operations of one kind and formula, none of which depends on another."""
    first = operations[0]
    table, blocks = np.zeros((len(operations), _task_size(first.formula)), np.int32), 0
    for task, operation in zip(table, operations, strict=True):
        header, axis = _reduce_header(operation) if isinstance(operation, Reduce) else (_map_header(operation), 3)
        words = [*header._replace(first_block=blocks)]
        for view in (*operation.inputs, *operation.outputs):
            words += [*view.strides, *np.array([_address(view)], np.int64).view(np.int32), view.strides[axis] == 0, 0]
        words += [*np.array(operation.constants, np.float32).view(np.int32)]
        task[: len(words)] = words
        blocks += -(-header.items * header.lanes // THREADS)
    if isinstance(first, Reduce):
        kernel = Kernel(reduce_kernel, (first.formula, first.combine), THREADS)
    else:
        kernel = Kernel(map_kernel, (first.formula,), THREADS)
    return Launch(kernel, blocks, (table.ravel(), len(operations)))


def _task_size(formula: Formula) -> int:
    return _constants_start(formula) + -(-formula.constants // 4) * 4


def _constants_start(formula: Formula) -> int:
    return HEADER + RECORD * (formula.inputs + len(formula.results))


def _address(view: View) -> int:
    return view.buffer.storage.address + 4 * view.offset


def _in_quads(inputs: Sequence[View], outputs: Sequence[View], axis: int) -> bool:
    """Whether every array is either in quads along an axis, or an input that is constant along it."""
    return all(
        view.strides[axis] == 1
        and _address(view) % 16 == 0
        and all(stride % 4 == 0 for other, stride in enumerate(view.strides) if other != axis and view.shape[other] > 1)
        for view in (*(view for view in inputs if view.strides[axis]), *outputs)
    )


def _map_header(operation: Map) -> Header:
    first, planes, rows, columns = operation.outputs[0].shape
    width = 4 if _in_quads(operation.inputs, operation.outputs, 3) else 1
    groups = -(-columns // width)
    return Header(0, first * planes * rows * groups, planes, rows, groups, width, columns)


def _reduce_header(operation: Reduce) -> tuple[Header, int]:
    """The header, and the axis along which neighbouring threads read: 2 is that of the runs, and 3 the columns."""
    inputs, (first, planes, length, columns) = operation.inputs, operation.outputs[0].shape
    chunk = min(operation.chunk, length)
    runs, scattered = -(-length // chunk), [sum(abs(view.strides[axis]) > 1 for view in inputs) for axis in range(4)]
    if columns == 1 or scattered[2] < scattered[3]:
        axis, width = 2, 1
        rows_at_once = 4 if _in_quads(inputs, (), 2) and (runs == 1 or chunk % 4 == 0) else 1
        steps = -(-chunk // rows_at_once)
        lanes, across = max(min(WARP, _power_of_two(2 * steps - 1)), min(THREADS, _power_of_two(steps // 8))), 1
    else:
        axis, rows_at_once = 3, 1
        width = 4 if _in_quads(inputs, operation.outputs, 3) else 1
        # A thread takes about 8 rows, but enough teams are interleaved to use all 32 bytes of a sector.
        lanes = min(THREADS * width // 8, _power_of_two(chunk // 8))
        across = min(WARP, THREADS // lanes)
    groups = -(-columns // width)
    items = first * planes * runs * groups
    return Header(0, items, planes, runs, groups, width, columns, length, chunk, rows_at_once, lanes, across), axis


def _power_of_two(limit: int) -> int:
    """The largest one up to `limit`, and at least 1."""
    return 1 << max(0, limit.bit_length() - 1)


def map_kernel(formula: Formula) -> Callable[..., None]:
    compute, task_size = _make_compute(formula), _task_size(formula)
    inputs, outputs, result_count = formula.inputs, len(formula.results), 4 * len(formula.results)

    def apply(table: Any, tasks: Any) -> None:
        task, block = _find_task(table, tasks, task_size)
        item = int32(block * THREADS + cuda.threadIdx.x)
        if item < value_at(table, task + ITEMS):
            at, count = _locate(table, task, item)
            results = cuda.local.array(result_count, float32, alignment=16)
            compute(results, table, task, at, count)
            for k in range(outputs):
                record = task + HEADER + RECORD * (inputs + k)
                store_values(pointer_in(table, record + ADDRESS), _offset(table, record, at), results, 4 * k, count)

    return apply


def reduce_kernel(formula: Formula, combine: str) -> Callable[..., None]:
    """Each thread of a team combines its rows of a run. Shuffles then join a warp's, and shared memory the warps'."""
    compute, task_size = _make_compute(formula), _task_size(formula)
    inputs, outputs, result_count = formula.inputs, len(formula.results), 4 * len(formula.results)
    merge = {"add": _add, "maximum": _larger, "add_int": _add_words, "maximum_int": _larger_word}[combine]
    start = float32(COMBINATIONS[combine])
    shared_size = 4 * THREADS

    def reduce(table: Any, tasks: Any) -> None:
        task, block = _find_task(table, tasks, task_size)
        lanes, across = value_at(table, task + LANES), value_at(table, task + ACROSS)
        chunk, rows_at_once = value_at(table, task + CHUNK), value_at(table, task + ROWS_AT_ONCE)
        thread, span = cuda.threadIdx.x, int32(lanes * across)
        group, member = divide(thread, span)
        lane, neighbour = divide(member, across)
        item = int32((block * divide(THREADS, span)[0] + group) * across + neighbour)
        at, count = _locate(table, task, item)
        active = item < value_at(table, task + ITEMS)
        results = cuda.local.array(result_count, float32, alignment=16)
        totals = cuda.local.array(result_count, float32, alignment=16)
        for k in range(result_count):
            totals[k] = results[k] = start

        rows = min(chunk, int32(value_at(table, task + LENGTH) - at[2] * chunk)) if active else int32(0)
        row = int32(lane * rows_at_once)
        while row < rows:
            taken = min(rows_at_once, int32(rows - row)) if rows_at_once > 1 else count
            compute(results, table, task, (at[0], at[1], int32(at[2] * chunk + row), at[3]), taken)
            for k in range(result_count):
                totals[k] = merge(totals[k], results[k] if k % 4 < taken else start)
            row = int32(row + lanes * rows_at_once)
        if rows_at_once > 1:
            for k in range(0, result_count, 4):
                totals[k] = merge(merge(totals[k], totals[k + 1]), merge(totals[k + 2], totals[k + 3]))

        distance = across
        while distance < min(span, WARP):
            for k in range(result_count):
                totals[k] = merge(totals[k], cuda.shfl_xor_sync(-1, totals[k], distance))
            distance = int32(2 * distance)
        shared = cuda.shared.array(shared_size, float32, alignment=16)
        for k in range(outputs):
            if span > WARP:
                copy_quad(shared, 4 * thread, totals, 4 * k)
                cuda.syncthreads()
                for other in range(thread + WARP, thread + span if lane == 0 else 0, WARP):
                    copy_quad(results, 0, shared, 4 * other)
                    for j in range(4):
                        totals[4 * k + j] = merge(totals[4 * k + j], results[j])
                cuda.syncthreads()
            if active and lane == 0:
                record = task + HEADER + RECORD * (inputs + k)
                store_values(pointer_in(table, record + ADDRESS), _offset(table, record, at), totals, 4 * k, count)

    return reduce


def _make_compute(formula: Formula) -> Any:
    """compute(results, table, task, at, count) applies the formula to `count` neighbours, from index `at` on."""
    evaluate, inputs, constants = formula_function(formula), formula.inputs, _constants_start(formula)
    value_count = 4 * max(1, inputs)

    @inlined
    def compute(results: Any, table: Any, task: Any, at: Any, count: Any) -> None:
        values = cuda.local.array(value_count, float32, alignment=16)
        for k in range(inputs):
            record = task + HEADER + RECORD * k
            distinct = int32(1) if value_at(table, record + BROADCAST) else count
            load_values(values, 4 * k, pointer_in(table, record + ADDRESS), _offset(table, record, at), distinct)
        evaluate(results, values, table, task + constants, 0)
        if count > 1:
            evaluate(results, values, table, task + constants, 1)
            evaluate(results, values, table, task + constants, 2)
            evaluate(results, values, table, task + constants, 3)

    return compute


@inlined
def _find_task(table: Any, tasks: Any, task_size: int) -> tuple[Any, Any]:
    """Where this block's task starts in the table, and which of the task's blocks it is."""
    low, high = int32(0), tasks
    while high - low > 1:
        middle = int32((low + high) >> 1)
        if value_at(table, middle * task_size + FIRST_BLOCK) <= cuda.blockIdx.x:
            low = middle
        else:
            high = middle
    task = int32(low * task_size)
    return task, int32(cuda.blockIdx.x - value_at(table, task + FIRST_BLOCK))


@inlined
def _locate(table: Any, task: Any, item: Any) -> tuple[Any, Any]:
    """An item's index along the four axes, and how many columns it has."""
    rest, group = divide(item, value_at(table, task + GROUPS))
    rest, row = divide(rest, value_at(table, task + ROWS))
    first, plane = divide(rest, value_at(table, task + PLANES))
    width = value_at(table, task + WIDTH)
    column = int32(group * width)
    return (first, plane, row, column), min(width, int32(value_at(table, task + COLUMNS) - column))


@inlined
def _offset(table: Any, record: Any, at: Any) -> Any:
    strides = cuda.local.array(4, int32, alignment=16)
    copy_quad(strides, 0, table, record + STRIDES)
    return int32(at[0] * strides[0] + at[1] * strides[1] + at[2] * strides[2] + at[3] * strides[3])


@inlined
def _add(a: Any, b: Any) -> Any:
    return a + b


@inlined
def _larger(a: Any, b: Any) -> Any:
    return b if b > a or b != b else a


@inlined
def _add_words(a: Any, b: Any) -> Any:
    return int32(float32(a).view(int32) + float32(b).view(int32)).view(float32)


@inlined
def _larger_word(a: Any, b: Any) -> Any:
    return b if float32(b).view(int32) > float32(a).view(int32) else a
