"""Map and Reduce. Both take (arrays, layout, constants, sizes); row k of `layout` is array k's offset and strides."""

from __future__ import annotations

import functools
import math
from typing import Any

from numpy import float32

from flowlayers.kernels.cuda.indexing import divide
from flowlayers.kernels.cuda.toolkit import FLOAT32, cuda, device_function
from flowlayers.kernels.formula import Formula


@functools.cache
def map_kernel(formula: Formula) -> Any:
    """A thread for each element, with the last of the four `sizes` across a warp so that access is coalesced."""
    evaluate, inputs, outputs = _evaluator(formula), formula.inputs, len(formula.results)

    @cuda.jit
    def apply(arrays: Any, layout: Any, constants: Any, sizes: Any) -> None:
        results = cuda.local.array(outputs, float32)
        for index in range(cuda.grid(1), sizes[0] * sizes[1] * sizes[2] * sizes[3], cuda.gridsize(1)):
            at = _unravel(index, sizes[1], sizes[2], sizes[3])
            evaluate(arrays, layout, constants, at, results)
            for k in range(outputs):
                arrays[inputs + k][_place(layout, inputs + k, at)] = results[k]

    return apply


@functools.cache
def reduce_kernel(formula: Formula, combine: str) -> Any:
    """Several threads of a block share each run, and then combine their totals as a tree in shared memory.

    After the four axes, `sizes` has the length of a run, the threads for each (a power of two), and whether those are
    neighbours. They are if the run is dense in memory; otherwise neighbours take neighbouring columns.
    """
    evaluate, inputs, outputs = _evaluator(formula), formula.inputs, len(formula.results)
    merge, start = (_add, float32(0)) if combine == "add" else (_larger, float32(-math.inf))

    @cuda.jit
    def reduce(arrays: Any, layout: Any, constants: Any, sizes: Any) -> None:
        results = cuda.local.array(outputs, float32)
        totals = cuda.local.array(outputs, float32)
        shared = cuda.shared.array(0, FLOAT32)
        length, chunk, lanes, thread = sizes[2], sizes[4], sizes[5], cuda.threadIdx.x
        runs, slots = (length + chunk - 1) // chunk, cuda.blockDim.x // lanes
        count = sizes[0] * sizes[1] * runs * sizes[3]
        if sizes[6]:
            slot, lane = divide(thread, lanes)
        else:
            lane, slot = divide(thread, slots)
        spacing = 1 if sizes[6] else slots
        for base in range(cuda.blockIdx.x * slots, count, cuda.gridDim.x * slots):
            at = _unravel(base + slot, sizes[1], runs, sizes[3])
            for k in range(outputs):
                totals[k] = start
            if base + slot < count:
                for row in range(at[2] * chunk + lane, min(at[2] * chunk + chunk, length), lanes):
                    evaluate(arrays, layout, constants, (at[0], at[1], row, at[3]), results)
                    for k in range(outputs):
                        totals[k] = merge(totals[k], results[k])
            half = lanes // 2
            while half > 0:
                # Each thread writes its own place once, in the round in which it drops out.
                if half <= lane < 2 * half:
                    for k in range(outputs):
                        shared[k * cuda.blockDim.x + thread] = totals[k]
                cuda.syncthreads()
                if lane < half:
                    for k in range(outputs):
                        totals[k] = merge(totals[k], shared[k * cuda.blockDim.x + thread + half * spacing])
                half //= 2
            if lane == 0 and base + slot < count:
                for k in range(outputs):
                    arrays[inputs + k][_place(layout, inputs + k, at)] = totals[k]
            if lanes > 1:
                cuda.syncthreads()

    return reduce


def _evaluator(formula: Formula) -> Any:
    compute, inputs, count = device_function(formula), formula.inputs, formula.inputs + formula.constants

    @cuda.jit(device=True)
    def evaluate(arrays: Any, layout: Any, constants: Any, at: Any, results: Any) -> None:
        arguments = cuda.local.array(count, float32)
        for k in range(inputs):
            arguments[k] = arrays[k][_place(layout, k, at)]
        for k in range(inputs, count):
            arguments[k] = constants[k - inputs]
        compute(arguments, results)

    return evaluate


@cuda.jit(device=True)
def _unravel(index: int, planes: int, rows: int, columns: int) -> Any:
    rest, column = divide(index, columns)
    rest, row = divide(rest, rows)
    first, second = divide(rest, planes)
    return first, second, row, column


@cuda.jit(device=True)
def _place(layout: Any, k: int, at: Any) -> int:
    return layout[k, 0] + at[0] * layout[k, 1] + at[1] * layout[k, 2] + at[2] * layout[k, 3] + at[3] * layout[k, 4]


@cuda.jit(device=True)
def _add(a: Any, b: Any) -> Any:
    return a + b


@cuda.jit(device=True)
def _larger(a: Any, b: Any) -> Any:
    return b if b > a or math.isnan(b) else a
