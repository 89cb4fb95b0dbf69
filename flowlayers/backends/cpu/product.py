"""Product, blocked for the caches.

A task takes a block of b, which stays in the second-level cache, as panels a few vectors wide. It then takes its rows
of a, a strip at a time, across all those panels. Unless b lies in panels already, as weights do, the task first packs
the block into its thread's scratch memory.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from flowlayers.backends.cpu.compiling import kernel
from flowlayers.backends.cpu.launch import At, Launch, advanced, as_float32, call, compiled
from flowlayers.backends.cpu.tiles import (
    ADD,
    BEST_VECTORS,
    OVERWRITE,
    START_FROM_BIAS,
    STRIP,
    TILE_ROWS,
    Finish,
    multiplier,
    packed_width,
    packer,
)
from flowlayers.backends.cpu.vectors import LANES
from flowlayers.compiler.kernels import Matrices, Product

BLOCK_DEPTH = 320
BLOCK_PANELS = max(1, 192 // (BEST_VECTORS * LANES))
WIDEST = max(TILE_ROWS) * LANES
TILE_HEIGHT = TILE_ROWS[BEST_VECTORS]
STACKED_DEPTH = 64
"""The depth of a block in a depthwise product, where all of a and b should stay in the first-level cache."""
PACKED_STRIP = 24
"""The rows of a that are packed at a time where its columns lie far apart, as in a weight gradient."""
SCRATCH = BLOCK_DEPTH * (packed_width(PACKED_STRIP) + BLOCK_PANELS * WIDEST)
ENTRY = 6
"""The words that describe a panel: its first column, its packed width, its offset in a, and the functions that pack
it, that multiply by it, and that do so for the last slice of the depth."""

_PACKED_A_TABLES = (
    np.arange(PACKED_STRIP, dtype=np.int32),
    np.arange(BLOCK_DEPTH, dtype=np.int32) * packed_width(PACKED_STRIP),
)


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
        # The stack takes the place of the columns.
        b, out = (Matrices(x.buffer, x.stack[:1], x.rows, x.stack - x.stack[0]) for x in (b, out))
    stack, rows, depth, columns = len(out.stack), len(out.rows), len(a.columns), len(out.columns)
    stride = b.rows.ctypes.data if is_stacked else _stride_in_place(b, rows)
    most_depth, (finish, tail_words) = STACKED_DEPTH if is_stacked else BLOCK_DEPTH, _finish(operation)
    finishes = (Finish() if depth > most_depth else finish, finish)
    panels = _panels(out.columns, b.columns, is_stacked, finishes, packs=not stride)
    cost = stack * rows * depth * max(columns, LANES) / (2 * LANES)
    bounds = _task_bounds(operation, (stack, rows, len(panels), depth), min(threads, 1 + int(cost) // 20_000))
    parts = tuple(len(each) - 1 for each in bounds)
    mode = ADD if operation.scatter else START_FROM_BIAS if bias else OVERWRITE
    sizes = (columns, out.buffer.size // operation.splits, mode, stride, int(is_stacked))
    strip, pack_a = rows if len(panels) == 1 else STRIP * min(16, max(4, 2048 // depth)), 0
    if not is_stacked and len(panels) >= 3 and _rises_from_one(a.rows) and _stride(a.columns[:2]) > 32:
        strip, pack_a = PACKED_STRIP, packer(PACKED_STRIP, is_dense=True)
    next_matrix = int(b.stack[1] - b.stack[0]) if stack > 1 else 0
    blocking = (len(panels) if is_stacked else BLOCK_PANELS, most_depth, strip, next_matrix)
    bias_values = At(bias.buffer, bias.offset) if bias else At(out.buffer)
    arguments = (
        *map(_tables, (a, b, out)),
        bias_values,
        panels,
        bounds,
        parts,
        sizes,
        blocking,
        (pack_a, *_PACKED_A_TABLES),
    )
    return Launch(compiled(product, arguments), stack * math.prod(parts), cost, (*arguments, tail_words), SCRATCH)


def _finish(operation: Product) -> tuple[Finish, tuple[Any, ...]]:
    """What is compiled into the last slice of a product, and the words that it reads."""
    if (tail := operation.tail) is None:
        return Finish(operation.rectify), ()
    varies = tuple((bool(each.rows.any()), bool(each.columns.any())) for each in tail.operands)
    operands = tuple((At(each.buffer, int(each.stack[0])), each.rows) for each in tail.operands)
    return Finish(operation.rectify, tail.formula, tail.position, varies), (operands, as_float32(tail.constants))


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


def _rises_from_one(table: np.ndarray) -> bool:
    """Whether a table starts with neighbours and never falls, so that a stretch of it is dense if its ends say so."""
    return len(table) >= PACKED_STRIP and table[1] - table[0] == 1 and bool((table[1:] > table[:-1]).all())


def _stride_in_place(b: Matrices, rows: int) -> int:
    """The stride of b's rows if it is best read where it lies, and otherwise 0."""
    stride = _stride(b.rows)
    is_worth_packing = stride > max(32, WIDEST) and rows > 4
    return stride if stride > 0 and _stride(b.columns[:2]) == 1 and not is_worth_packing else 0


def _panels(
    out_columns: np.ndarray, b_columns: np.ndarray, is_stacked: bool, finishes: Sequence[Finish], packs: bool
) -> np.ndarray:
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
            multipliers = (multiplier(width, is_stacked, finish) for finish in finishes)
            panels.append((start, packed_width(width), start * is_stacked, pack, *multipliers))
            start += width
    return np.array(panels, np.int64)


@kernel
def product(
    task: int,
    scratch: Any,
    tail: Any,
    a: Any,
    b: Any,
    out: Any,
    bias: Any,
    panels: Any,
    bounds: Any,
    parts: Any,
    sizes: Any,
    blocking: Any,
    packed_a: Any,
) -> None:
    a_values, a_stack, a_rows, a_depth = a
    b_values, b_stack, b_rows, b_columns = b
    out_values, out_stack, out_rows, out_columns = out
    (row_bounds, panel_bounds, depth_bounds), (row_parts, column_parts, splits) = bounds, parts
    columns, split_size, first_mode, b_stride, is_stacked = sizes
    block_panels, most_depth, strip, next_matrix = blocking
    pack_a, packed_rows, packed_depth = packed_a

    column_part, row_part = task % column_parts, task // column_parts % row_parts
    split, matrix = task // (row_parts * column_parts) % splits, task // (row_parts * column_parts * splits)
    first_row, last_row, last_panel = row_bounds[row_part], row_bounds[row_part + 1], panel_bounds[column_part + 1]
    first_step, whole_depth = depth_bounds[split], depth_bounds[split + 1] - depth_bounds[split]
    a_values, b_values = advanced(a_values, a_stack[matrix]), advanced(b_values, b_stack[matrix])
    out_values, bias = advanced(out_values, out_stack[matrix] + split * split_size), advanced(bias, matrix * columns)
    slices = (whole_depth + most_depth - 1) // most_depth
    # While the rows pass over a slice of b that lies in panels, they fetch the next one, `pace` bytes in each step.
    pace = 0 if is_stacked else 4 * b_stride * TILE_HEIGHT // (last_row - first_row)
    for block in range(panel_bounds[column_part], last_panel, block_panels):
        block_end = min(block + block_panels, last_panel)
        for number in range(slices):
            start = first_step + whole_depth * number // slices
            depth = first_step + whole_depth * (number + 1) // slices - start
            is_last, mode = number == slices - 1, first_mode if number == 0 else ADD
            if not is_last:
                to_next = b_rows[start + depth] - b_rows[start]
            else:
                following = b_columns[panels[ENTRY * block_end]] if block_end < last_panel else next_matrix
                to_next = b_rows[first_step] - b_rows[start] + following - b_columns[panels[ENTRY * block]]
            row = first_row
            while row < last_row:
                end = row + strip if row + strip + 2 < last_row else last_row
                left, left_rows, left_depth = a_values, a_rows, advanced(a_depth, start)
                if pack_a and end - row == strip and a_rows[end - 1] - a_rows[row] == strip - 1:
                    call(pack_a, (a_values, left_depth, advanced(a_rows, row), depth, scratch))
                    left, left_rows, left_depth = scratch, advanced(packed_rows, -row), packed_depth
                packed = advanced(scratch, SCRATCH - BLOCK_DEPTH * BLOCK_PANELS * WIDEST)
                ahead = to_next + pace * depth * (row - first_row) // (4 * TILE_HEIGHT) if pace else 0
                for panel in range(block, block_end):
                    entry = advanced(panels, ENTRY * panel)
                    column, stride, a_offset, pack_b = entry[0], entry[1], entry[2], entry[3]
                    multiply = entry[5] if is_last else entry[4]
                    if is_stacked:
                        factors, stride = advanced(b_values, column), b_stride + 4 * start  # That is a table's address.
                    elif b_stride:
                        factors, stride = advanced(b_values, b_rows[start] + b_columns[column]), b_stride
                    else:
                        if row == first_row:
                            call(
                                pack_b, (b_values, advanced(b_rows, start), advanced(b_columns, column), depth, packed)
                            )
                        factors, packed = packed, advanced(packed, depth * stride)
                    operands = (advanced(left, a_offset), left_rows, left_depth, factors, stride)
                    result = (advanced(out_values, out_columns[column]), out_rows, advanced(bias, column))
                    settings = (row, end, depth, mode, advanced(factors, ahead), pace, column, tail)
                    call(multiply, operands + result + settings)
                row = end
