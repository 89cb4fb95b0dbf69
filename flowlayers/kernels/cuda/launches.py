"""Which CUDA kernels an operation takes, with what grid and what arguments. Nothing here touches a GPU."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from flowlayers.kernels.cuda import product
from flowlayers.kernels.cuda.elementwise import map_kernel, reduce_kernel
from flowlayers.kernels.cuda.gather import gather_kernel
from flowlayers.kernels.operations import Gather, Map, Operation, Product, Reduce
from flowlayers.kernels.views import Buffer


@dataclass(frozen=True)
class Geometry:
    """Threads in a block, blocks in a grid that fills the device, and the product's tiles."""

    threads: int
    blocks: int
    tiling: product.Tiling


GPU = Geometry(256, 4096, product.Tiling(threads=16, sums=4, depth=16))
SIMULATOR = Geometry(4, 2, product.Tiling(threads=2, sums=3, depth=8))
"""Small, so that tiny arrays cross tile edges and go round the grid-stride loops."""


@dataclass(frozen=True)
class Storage:
    """Stands for a buffer's device memory, from `offset` on."""

    buffer: Buffer
    offset: int = 0


@dataclass(frozen=True)
class Launch:
    """Arguments are ints, host arrays to upload, Storages, and tuples of these."""

    kernel: Any
    blocks: int
    threads: int
    arguments: tuple[Any, ...]
    shared_bytes: int = 0


def depth_splits(stack: int, rows: int, columns: int, depth: int, geometry: Geometry) -> int:
    tiles = _tiles(stack, rows, columns, geometry)
    return max(1, min(max(2, geometry.blocks // 8) // tiles, depth // (2 * geometry.tiling.side)))


def launches(operation: Operation, geometry: Geometry) -> list[Launch]:
    if isinstance(operation, Product):
        return list(_product(operation, geometry))
    return [_gather(operation, geometry) if isinstance(operation, Gather) else _elementwise(operation, geometry)]


def _elementwise(operation: Map, geometry: Geometry) -> Launch:
    views = (*operation.inputs, *operation.outputs)
    layout = np.array([(view.offset, *view.strides) for view in views], np.int32)
    operands = (tuple(Storage(view.buffer) for view in views), layout, np.array(operation.constants or [0], np.float32))
    shape = views[0].shape
    if not isinstance(operation, Reduce):
        return _covering(map_kernel(operation.formula), math.prod(shape), geometry, (*operands, shape))
    results = math.prod(shape) // shape[2] * -(-shape[2] // operation.chunk)
    dense = any(abs(view.strides[2]) == 1 for view in operation.inputs)
    # A warp reads a dense run together. Across a strided one, it reads neighbouring columns.
    worthwhile = 2 ** max(0, min(shape[2], operation.chunk).bit_length() - 2)
    lanes = min(32 if dense else 8, geometry.threads, worthwhile)
    sizes = (*shape, operation.chunk, lanes, int(dense))
    launch = _covering(
        reduce_kernel(operation.formula, operation.combine), results * lanes, geometry, (*operands, sizes)
    )
    return replace(launch, shared_bytes=4 * geometry.threads * len(operation.outputs))


def _gather(operation: Gather, geometry: Geometry) -> Launch:
    images, targets, channels = operation.out.shape
    arrays = [Storage(view.buffer, view.offset) for view in (operation.x, operation.out, operation.choices)]
    links = (operation.starts, operation.sources, operation.weights)
    sizes = (images, operation.x.shape[1], targets, channels)
    return _covering(gather_kernel(operation.rule), images * targets * channels, geometry, (*arrays, *links, sizes))


def _covering(kernel: Any, threads: int, geometry: Geometry, arguments: tuple[Any, ...]) -> Launch:
    return Launch(kernel, min(geometry.blocks, -(-threads // geometry.threads)), geometry.threads, arguments)


def _product(operation: Product, geometry: Geometry) -> Iterator[Launch]:
    """Overlapping windows take a launch for each tap. Atomic adds would do it in one, but not to the same bits."""
    a, b, out, bias = operation.a, operation.b, operation.out, operation.bias
    taps = operation.scatter[1] if operation.scatter else 1
    mode = product.ADD if operation.scatter else product.ADD_BIAS if bias else product.OVERWRITE
    dense = (int(_spacing(a.columns) <= _spacing(a.rows)), int(_spacing(b.rows) <= _spacing(b.columns)))
    settings = (operation.splits, out.buffer.size // operation.splits, mode, int(operation.rectify), *dense)
    for b_columns, out_columns in zip(np.split(b.columns, taps), np.split(out.columns, taps), strict=True):
        matrices = [
            (Storage(each.buffer), each.stack, each.rows, columns)
            for each, columns in ((a, a.columns), (b, b_columns), (out, out_columns))
        ]
        tiles = operation.splits * _tiles(len(out.stack), len(out.rows), len(out_columns), geometry)
        arguments = (*matrices, Storage(bias.buffer, bias.offset) if bias else Storage(out.buffer), settings)
        kernel = product.product_kernel(geometry.tiling)
        yield Launch(
            kernel, min(tiles, geometry.blocks), geometry.tiling.threads**2, arguments, geometry.tiling.shared_bytes
        )


def _tiles(stack: int, rows: int, columns: int, geometry: Geometry) -> int:
    return stack * -(-rows // geometry.tiling.side) * -(-columns // geometry.tiling.side)


def _spacing(table: np.ndarray) -> float:
    return abs(int(table[1]) - int(table[0])) if len(table) > 1 else math.inf
