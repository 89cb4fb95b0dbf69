"""Map and Reduce: a thread for each result, with the last axis across a warp so that access is coalesced."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np
from numpy import float32

from flowlayers.kernels.cuda.toolkit import cuda, device_function
from flowlayers.kernels.formula import Formula


@functools.cache
def elementwise_kernel(formula: Formula, combine: str | None) -> Any:
    """kernel(arrays, layout, constants, sizes), where row k of `layout` is the offset and four strides of array k.

    `sizes` is the four axes and then the length of a run along axis 2, which for a Map is 1.
    """
    evaluate = device_function(formula)
    inputs, outputs = formula.inputs, len(formula.results)
    argument_count = inputs + formula.constants
    adds, takes_largest = combine == "add", combine == "maximum"
    start = float32(-math.inf if takes_largest else 0)

    @cuda.jit
    def elementwise(arrays: Any, layout: Any, constants: Any, sizes: Any) -> None:
        arguments = cuda.local.array(argument_count, float32)
        results = cuda.local.array(outputs, float32)
        totals = cuda.local.array(outputs, float32)
        for k in range(inputs, argument_count):
            arguments[k] = constants[k - inputs]
        length, columns, chunk = sizes[2], sizes[3], sizes[4]
        runs = (length + chunk - 1) // chunk
        for index in range(cuda.grid(1), sizes[0] * sizes[1] * runs * columns, cuda.gridsize(1)):
            rest, column = _divide(index, columns)
            rest, run = _divide(rest, runs)
            first, second = _divide(rest, sizes[1])
            for k in range(outputs):
                totals[k] = start
            for row in range(run * chunk, min(run * chunk + chunk, length)):
                for k in range(inputs):
                    arguments[k] = arrays[k][_place(layout, k, first, second, row, column)]
                evaluate(arguments, results)
                for k in range(outputs):
                    if adds:
                        totals[k] += results[k]
                    elif not takes_largest or results[k] > totals[k] or math.isnan(results[k]):
                        totals[k] = results[k]
            for k in range(outputs):
                arrays[inputs + k][_place(layout, inputs + k, first, second, run, column)] = totals[k]

    return elementwise


@cuda.jit(device=True)
def _divide(a: int, b: int) -> tuple[Any, Any]:
    """In 32 unsigned bits, which a GPU divides several times faster than Python's signed 64."""
    quotient = np.uint32(np.uint32(a) // np.uint32(b))
    return np.int64(quotient), a - np.int64(quotient) * b


@cuda.jit(device=True)
def _place(layout: Any, k: int, first: int, second: int, row: int, column: int) -> int:
    return layout[k, 0] + first * layout[k, 1] + second * layout[k, 2] + row * layout[k, 3] + column * layout[k, 4]
