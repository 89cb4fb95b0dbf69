"""Product, blocked for the caches.

A task takes a block of b, which stays in the second-level cache, as panels a few vectors wide. It then takes its rows
of a, a strip at a time, across all those panels. Unless b lies in panels already, as weights do, the task first packs
the block into its thread's scratch memory.
"""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from flowlayers.backends.cpu.compiling import kernel
from flowlayers.backends.cpu.launch import At, Launch, advanced, call, compiled
from flowlayers.backends.cpu.tiles import (
    ADD,
    BEST_VECTORS,
    OVERWRITE,
    START_FROM_BIAS,
    STRIP,
    TILE_ROWS,
    multiplier,
    packer,
)
from flowlayers.backends.cpu.vectors import LANES
from flowlayers.compiler.kernels import Matrices, Product

BLOCK_DEPTH = 320
BLOCK_PANELS = max(1, 128 // (BEST_VECTORS * LANES))
WIDEST = max(TILE_ROWS) * LANES
STACKED_DEPTH = 64
"""The depth of a block in a depthwise product, where all of a and b should stay in the first-level cache."""
ENTRY = 5
"""The words that describe a panel: its first column, its packed width, its offset in a, and its two functions."""


def panel_width(columns: int) -> int:
    """The width of the panels in which a weight with so many columns is best laid out."""
    best = BEST_VECTORS * LANES
    return columns if columns <= WIDEST else WIDEST if columns % best and columns % WIDEST == 0 else best


def depth_splits(stack: int, rows: int, depth: int, threads: int) -> int:
    """A long sum into a small result, as in a weight gradient, is shared out along the sum."""
    if threads == 1 or depth < 2 * rows or stack >= threads:
        return 1
    return max(1, min(threads * _parts_per_thread(depth, threads), depth // 256))


def launch_product(operation: Product, threads: int) -> Launch:
    a, b, out, bias = operation.a, operation.b, operation.out, operation.bias
    is_stacked = len(out.columns) == 1 < len(out.stack) and all(_stride(x.stack) == 1 for x in (a, b, out))
    if is_stacked:
        # The stack takes the place of the columns, in a as well.
        a, b, out = (Matrices(x.buffer, x.stack[:1], x.rows, x.stack - x.stack[0]) for x in (a, b, out))
        a = Matrices(a.buffer, a.stack, a.rows, operation.a.columns)
    stack, rows, depth, columns = len(out.stack), len(out.rows), len(a.columns), len(out.columns)
    stride = b.rows.ctypes.data if is_stacked else _stride_in_place(b, rows)
    panels = _panels(out.columns, b.columns, is_stacked, packs=not stride)
    cost = stack * rows * depth * max(columns, LANES) / (2 * LANES)
    bounds = _task_bounds(operation, (stack, rows, len(panels), depth), min(threads, 1 + int(cost) // 20_000))
    parts = tuple(len(each) - 1 for each in bounds)
    mode = ADD if operation.scatter else START_FROM_BIAS if bias else OVERWRITE
    sizes = (columns, out.buffer.size // operation.splits, mode, int(operation.rectify), stride, int(is_stacked))
    # A strip is as high as the first-level cache allows, and a single panel needs no strips.
    strip = rows if len(panels) == 1 else STRIP if is_stacked else STRIP * min(4, max(1, 256 // depth))
    blocking = (len(panels), STACKED_DEPTH, strip) if is_stacked else (BLOCK_PANELS, BLOCK_DEPTH, strip)
    bias_values = At(bias.buffer, bias.offset) if bias else At(out.buffer)
    arguments = (*map(_tables, (a, b, out)), bias_values, panels, bounds, parts, sizes, blocking)
    scratch = 0 if stride else BLOCK_DEPTH * BLOCK_PANELS * WIDEST
    return Launch(compiled(product, arguments), stack * parts[0] * parts[1] * parts[2], cost, arguments, scratch)


def _task_bounds(operation: Product, sizes: tuple[int, ...], threads: int) -> tuple[np.ndarray, ...]:
    """Where the rows, the panels and the depth are cut."""
    stack, rows, panels, depth = sizes
    wanted = -(-threads // (stack * operation.splits))
    blocks = -(-panels // BLOCK_PANELS)
    if operation.scatter:
        # Windows of one image overlap, so one task takes all its columns.
        grain, column_parts = rows // operation.scatter[0], 1
    elif wanted == 1:
        grain, column_parts = STRIP, 1
    elif rows < 128 * wanted:
        # Sharing out so few rows would have each task fetch the same block for little work.
        grain, column_parts = STRIP, min(panels, -(-blocks // wanted) * wanted)
    else:
        grain, column_parts = STRIP, blocks
    row_parts = 1
    if wanted > 1 and (column_parts % wanted or rows >= 128 * wanted):
        row_parts = wanted * _parts_per_thread(rows, wanted) if rows >= 128 * wanted else -(-wanted // column_parts)
    row_parts = min(row_parts, -(-rows // grain))
    row_bounds = np.minimum(_cut(-(-rows // grain), row_parts) * grain, rows)
    return row_bounds, _cut(panels, column_parts), _cut(depth, operation.splits)


def _parts_per_thread(length: int, threads: int) -> int:
    """More tasks than threads even out a thread that is held up, if each is long enough to pay for its packing."""
    return min(4, max(1, length // (1024 * threads)))


def _cut(length: int, parts: int) -> np.ndarray:
    return np.arange(parts + 1) * length // parts


def _tables(matrices: Matrices) -> tuple[Any, ...]:
    return At(matrices.buffer), matrices.stack, matrices.rows, matrices.columns


def _stride(table: np.ndarray) -> int:
    """The distance between the entries of a table if that is always the same, and otherwise 0."""
    steps = table[1:] - table[:-1]
    return 1 if len(steps) == 0 else int(steps[0]) if (steps == steps[0]).all() else 0


def _stride_in_place(b: Matrices, rows: int) -> int:
    """The stride of b's rows if it is best read where it lies, and otherwise 0."""
    stride = _stride(b.rows)
    is_worth_packing = stride > max(32, WIDEST) and rows > 4
    return stride if stride > 0 and _stride(b.columns[:2]) == 1 and not is_worth_packing else 0


def _panels(out_columns: np.ndarray, b_columns: np.ndarray, is_stacked: bool, packs: bool) -> np.ndarray:
    """An ENTRY for each panel. Each is dense in the result, and also in b unless the task `packs` that.

    A single vector left over joins the panel before it where registers allow, since a tile one vector wide is slow.
    """
    gaps_in_b = b_columns[1:] - b_columns[:-1] != 1
    gaps = (out_columns[1:] - out_columns[:-1] != 1) | (gaps_in_b & (not packs))
    panels = []
    for start, stop in itertools.pairwise([0, *(np.flatnonzero(gaps) + 1).tolist(), len(out_columns)]):
        while start < stop:
            left = -(-(stop - start) // LANES)
            width = min(stop - start, LANES * (left if left in TILE_ROWS else min(BEST_VECTORS, left - 2)))
            pack = packer(width, not gaps_in_b[start : start + width - 1].any()) if packs else 0
            panels.append((start, -(-width // LANES) * LANES, start * is_stacked, multiplier(width, is_stacked), pack))
            start += width
    return np.array(panels, np.int64)


@kernel
def product(
    task: int,
    scratch: Any,
    a: Any,
    b: Any,
    out: Any,
    bias: Any,
    panels: Any,
    bounds: Any,
    parts: Any,
    sizes: Any,
    blocking: Any,
) -> None:
    columns, split_size, first_mode, rectify, b_stride, is_stacked = sizes
    block_panels, most_depth, strip = blocking
    column_part, row_part = task % parts[1], task // parts[1] % parts[0]
    split, matrix = task // (parts[0] * parts[1]) % parts[2], task // (parts[0] * parts[1] * parts[2])
    first_row, last_row = bounds[0][row_part], bounds[0][row_part + 1]
    last_panel, whole_depth = bounds[1][column_part + 1], bounds[2][split + 1] - bounds[2][split]
    a_values, b_values = advanced(a[0], a[1][matrix]), advanced(b[0], b[1][matrix])
    out_values = advanced(out[0], out[1][matrix] + split * split_size)
    slices = (whole_depth + most_depth - 1) // most_depth
    for block in range(bounds[1][column_part], last_panel, block_panels):
        block_end = min(block + block_panels, last_panel)
        for number in range(slices):
            start = bounds[2][split] + whole_depth * number // slices
            depth = bounds[2][split] + whole_depth * (number + 1) // slices - start
            mode, floor = first_mode if number == 0 else ADD, rectify if number == slices - 1 else 0
            row = first_row
            while row < last_row:
                end = row + strip if row + strip + 2 < last_row else last_row
                packed = scratch
                for panel in range(block, block_end):
                    entry = advanced(panels, ENTRY * panel)
                    column, stride = entry[0], entry[1]
                    if is_stacked:
                        factors, stride = advanced(b_values, column), b_stride + 4 * start
                    elif b_stride:
                        factors, stride = advanced(b_values, b[2][start] + b[3][column]), b_stride
                    else:
                        if row == first_row:
                            call(entry[4], (b_values, advanced(b[2], start), advanced(b[3], column), depth, packed))
                        factors, packed = packed, advanced(packed, depth * stride)
                    left = (advanced(a_values, entry[2]), a[2], advanced(a[3], start))
                    result = (advanced(out_values, out[3][column]), out[2], advanced(bias, matrix * columns + column))
                    call(entry[3], (*left, factors, stride, *result, row, end, depth, mode, floor))
                row = end
