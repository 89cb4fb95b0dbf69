"""The four operations as plain kernels for Numba's CUDA simulator, which `NUMBA_ENABLE_CUDASIM=1` turns on.

The simulator runs Python, and has no vectors, warp operations or graphs, so it cannot run the kernels that a GPU gets.
Each thread here works out whole results by itself, which also makes these the shortest statement of what those do.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
from numba import cuda

from flowlayers.compiler.device import HostMemory
from flowlayers.compiler.kernels import Gather, Map, Operation, Product, Reduce

THREADS = 2


class Simulator(HostMemory):
    queues_work = True

    def __str__(self) -> str:
        return "cuda (Numba's simulator)"

    def allocate(self, size: int, fill: float) -> np.ndarray:
        return np.full(size, fill, np.float32)

    def uploader(self, fields: Collection[str], depth: int) -> Callable[[Mapping[str, Any]], Mapping[str, Any]]:
        return lambda batch: batch

    def depth_splits(self, stack: int, rows: int, columns: int, depth: int) -> int:
        return 1

    def bind(self, operations: Sequence[Operation]) -> Callable[[], None]:
        def run() -> None:
            for operation in operations:
                kernel: Any = {Map: _map, Reduce: _reduce, Product: _product, Gather: _gather}[type(operation)]
                cuda.jit(_quietly)[1, THREADS](kernel, operation)

        return run


def _quietly(kernel: Callable[[Operation], None], operation: Operation) -> None:
    """A GPU does not warn of an overflow or a NaN."""
    with np.errstate(all="ignore"):
        kernel(operation)


def _share(*shape: int) -> list[tuple[int, ...]]:
    """This thread's indices."""
    return list(np.ndindex(shape))[cuda.threadIdx.x :: THREADS]


def _evaluate(operation: Map, at: tuple[int, ...]) -> list[np.float32]:
    values = [view.over(view.buffer.storage)[at] for view in operation.inputs]
    return operation.formula.interpret([*values, *np.array(operation.constants, np.float32)])


def _store(operation: Map, at: tuple[int, ...], results: Sequence[Any]) -> None:
    for view, result in zip(operation.outputs, results, strict=True):
        view.buffer.storage[view.offset + np.dot(at, view.strides)] = result


def _map(operation: Map) -> None:
    for at in _share(*operation.outputs[0].shape):
        _store(operation, at, _evaluate(operation, at))


def _reduce(operation: Reduce) -> None:
    (first, planes, length, columns), chunk = operation.outputs[0].shape, operation.chunk
    for i, j, run, k in _share(first, planes, -(-length // chunk), columns):
        terms = [_evaluate(operation, (i, j, row, k)) for row in range(length)[run * chunk : (run + 1) * chunk]]
        function, _, whole = operation.combine.partition("_")
        words = np.array(terms, np.float32).view(np.int32 if whole else np.float32)
        _store(operation, (i, j, run, k), functools.reduce(getattr(np, function), words).view(np.float32))


def _product(operation: Product) -> None:
    a, b, out, bias = operation.a, operation.b, operation.out, operation.bias
    target = out.buffer.storage
    # Rows that are added to `out` may overlap, unless they belong to different images.
    blocks = np.split(np.arange(len(a.rows)), operation.scatter[0] if operation.scatter else len(a.rows))
    for g, block in _share(len(out.stack), len(blocks)):
        right = b.buffer.storage[b.stack[g] + b.rows[:, None] + b.columns]
        for row in blocks[block]:
            values = a.buffer.storage[a.stack[g] + a.rows[row] + a.columns] @ right
            if bias:
                values += bias.over(bias.buffer.storage).reshape(len(out.stack), -1)[g]
            places = out.stack[g] + out.rows[row] + out.columns
            if operation.scatter:
                np.add.at(target, places, values)
            else:
                target[places] = np.maximum(values, 0) if operation.rectify else values


def _gather(operation: Gather) -> None:
    x, out, choices = (view.over(view.buffer.storage) for view in (operation.x, operation.out, operation.choices))
    for image, pixel, channel in _share(*out.shape):
        links = slice(operation.starts[pixel], operation.starts[pixel + 1])
        sources = operation.sources[links]
        values, place = x[image, sources, channel], (image, pixel, channel)
        if operation.rule == "sum":
            out[place] = values @ operation.weights[links]
        elif operation.rule == "chosen":
            out[place] = values[choices[image, sources, channel] == pixel].sum()
        else:
            out[place] = values.max(initial=-np.inf)
            choices[place] = sources[values.argmax()] if out[place] > -np.inf else -1
