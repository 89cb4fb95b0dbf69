"""Product, blocked for the caches.

A task packs a block of b into its thread's scratch memory, where it stays in the second-level cache, as panels a few
vectors wide. It then takes its rows of a, a strip at a time, across all those panels.
"""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from flowlayers.backends.cpu.compiling import Launch, kernel
from flowlayers.backends.cpu.tiles import (
    ADD,
    BEST_VECTORS,
    OVERWRITE,
    START_FROM_BIAS,
    STRIP,
    TILE_ROWS,
    advanced,
    copy_row,
    gather_vectors,
    multiply_strip,
)
from flowlayers.backends.cpu.vectors import LANES
from flowlayers.compiler.kernels import Matrices, Product

BLOCK_DEPTH = 320
BLOCK_PANELS = max(1, 128 // (BEST_VECTORS * LANES))
SCRATCH = BLOCK_DEPTH * BLOCK_PANELS * max(TILE_ROWS) * LANES
"""Floats of scratch memory that a thread needs."""


def depth_splits(stack: int, rows: int, depth: int, threads: int) -> int:
    """A long sum into a small result, as in a weight gradient, is shared out along the sum."""
    if threads == 1 or depth < 2 * rows or stack >= threads:
        return 1
    return max(1, min(threads * _parts_per_thread(depth, threads), depth // 256))


def launch_product(operation: Product, threads: int) -> Launch:
    a, b, out, bias = operation.a, operation.b, operation.out, operation.bias
    stack, rows, depth, columns = len(out.stack), len(out.rows), len(a.columns), len(out.columns)
    panels = _panels(out.columns, b.columns)
    cost = stack * rows * depth * max(columns, LANES) / (2 * LANES)
    wanted = -(-min(threads, 1 + int(cost) // 20_000) // (stack * operation.splits))
    blocks = -(-len(panels) // BLOCK_PANELS)
    if operation.scatter:
        # Windows of one image overlap, so one task takes all its columns.
        grain, column_parts = rows // operation.scatter[0], 1
    elif rows < 128 * wanted:
        # Sharing out so few rows would have each task pack the same block for little work.
        grain, column_parts = STRIP, min(len(panels), -(-blocks // wanted) * wanted)
    else:
        grain, column_parts = STRIP, blocks
    row_parts = 1
    if wanted > 1 and (column_parts % wanted or rows >= 128 * wanted):
        row_parts = wanted * _parts_per_thread(rows, wanted) if rows >= 128 * wanted else -(-wanted // column_parts)
    row_parts = min(row_parts, -(-rows // grain))
    row_bounds = np.minimum(np.arange(row_parts + 1) * -(-rows // grain) // row_parts * grain, rows)
    bounds = (row_bounds, *(_cut(*pair) for pair in ((len(panels), column_parts), (depth, operation.splits))))
    parts = (row_parts, column_parts, operation.splits)
    mode = ADD if operation.scatter else START_FROM_BIAS if bias else OVERWRITE
    bias_values = bias.buffer.storage[bias.offset :] if bias else out.buffer.storage
    sizes = (columns, out.buffer.size // operation.splits, mode, int(operation.rectify), BLOCK_DEPTH)
    tasks = stack * row_parts * column_parts * operation.splits
    return Launch(product, tasks, cost, *map(_tables, (a, b, out)), bias_values, panels, bounds, parts, sizes)


def _parts_per_thread(length: int, threads: int) -> int:
    """More tasks than threads even out a thread that is held up, if each is long enough to pay for its packing."""
    return min(4, max(1, length // (1024 * threads)))


def _cut(length: int, parts: int) -> np.ndarray:
    return np.arange(parts + 1) * length // parts


def _tables(matrices: Matrices) -> tuple[np.ndarray, ...]:
    return matrices.buffer.storage, matrices.stack, matrices.rows, matrices.columns


def _panels(out_columns: np.ndarray, b_columns: np.ndarray) -> np.ndarray:
    """(first column, width, whether b is dense there) for panels that are each dense in the result.

    A single vector left over joins the panel before it where registers allow, since a tile one vector wide is slow.
    """
    breaks = [0, *(np.flatnonzero(np.diff(out_columns) != 1) + 1), len(out_columns)]
    panels = []
    for start, stop in itertools.pairwise(breaks):
        while start < stop:
            left = -(-(stop - start) // LANES)
            width = min(stop - start, LANES * (left if left in TILE_ROWS else min(BEST_VECTORS, left - 2)))
            panels.append((start, width, np.all(np.diff(b_columns[start : start + width]) == 1)))
            start += width
    return np.array(panels, np.int64)


@kernel
def product(
    task: int, scratch: Any, a: Any, b: Any, out: Any, bias: Any, panels: Any, bounds: Any, parts: Any, sizes: Any
) -> None:
    columns, split_size, first_mode, rectify, most_depth = sizes
    column_part, row_part = task % parts[1], task // parts[1] % parts[0]
    split, matrix = task // (parts[0] * parts[1]) % parts[2], task // (parts[0] * parts[1] * parts[2])
    first_row, last_row = bounds[0][row_part], bounds[0][row_part + 1]
    last_panel, whole_depth = bounds[1][column_part + 1], bounds[2][split + 1] - bounds[2][split]
    a_values, b_values = advanced(a[0], a[1][matrix]), advanced(b[0], b[1][matrix])
    out_values = advanced(out[0], out[1][matrix] + split * split_size)
    slices = (whole_depth + most_depth - 1) // most_depth
    for block in range(bounds[1][column_part], last_panel, BLOCK_PANELS):
        block_end = min(block + BLOCK_PANELS, last_panel)
        for number in range(slices):
            start = bounds[2][split] + whole_depth * number // slices
            depth = bounds[2][split] + whole_depth * (number + 1) // slices - start
            _pack((b_values, advanced(b[2], start), depth), b[3], panels, block, block_end, scratch)
            strip = (a_values, a[2], advanced(a[3], start))
            mode = first_mode if number == 0 else ADD
            for row in range(first_row, last_row, STRIP):
                packed = scratch
                for panel in range(block, block_end):
                    column, width = panels[3 * panel], panels[3 * panel + 1]
                    target = (advanced(out_values, out[3][column]), out[2])
                    tile = (row, min(row + STRIP, last_row), depth, width, mode, rectify if number == slices - 1 else 0)
                    multiply_strip(strip, packed, target, advanced(bias, matrix * columns + column), tile)
                    packed = advanced(packed, depth * _whole_vectors(width))


@kernel
def _pack(b: Any, columns: Any, panels: Any, first: int, last: int, packed: Any) -> None:
    values, rows, depth = b
    for panel in range(first, last):
        column, width, dense = panels[3 * panel], panels[3 * panel + 1], panels[3 * panel + 2]
        stride = _whole_vectors(width)
        if dense:
            for k in range(depth):
                copy_row(advanced(values, rows[k] + columns[column]), advanced(packed, k * stride), width)
        else:
            for lane in range(0, width, LANES):
                gather_vectors(b, advanced(columns, column + lane), width - lane, advanced(packed, lane), stride)
        packed = advanced(packed, depth * stride)


@kernel
def _whole_vectors(width: int) -> int:
    return (width + LANES - 1) // LANES * LANES
