"""Product as an implicit GEMM: a block finds the entries of a and b through their offset tables.

A block works through the sum a slice at a time. Shared memory holds two slices of each factor. While the threads
multiply one, their loads of the next are under way, and so is the look-up of the one after that. So a slice costs one
barrier. A thread's sums stay in registers, as quads of rows by two quads of columns.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numba import cuda
from numpy import float32, int32

from flowlayers.backends.cuda.compiling import Kernel, Launch
from flowlayers.backends.cuda.intrinsics import (
    WARP,
    copy_quad,
    divide,
    inlined,
    round_to_tf32,
    set_value,
    tensor_core_product,
    unrolled,
    value_at,
)
from flowlayers.backends.cuda.tiling import DEPTH, Sizes, Tile
from flowlayers.compiler.kernels import Product

PADDING = 4
"""A slice lies as [depth][side + PADDING]. That staggers its rows over the banks, and keeps quads aligned."""


class Tables(NamedTuple):
    """Entry [g, i, j] is values[stack[g] + outer[i] + inner[j]]. For a factor, `inner` runs along the sum."""

    values: Any
    stack: Any
    outer: Any
    inner: Any


class Settings(NamedTuple):
    rows: int
    columns: int
    depth: int
    splits: int
    split_depth: int
    split_size: int
    """The distance from one part of a split sum to the next, in `out`."""
    biased: int
    adds: int
    rectifies: int
    out_in_quads: int


@dataclass(frozen=True)
class Access:
    """How a factor is read: `width` values at once, with neighbouring threads along the sum or else along the side."""

    along_sum: bool
    width: int


def product_launches(operation: Product, multiprocessors: int, tf32: bool) -> Iterator[Launch]:
    """Overlapping windows take a launch for each tap. Atomic adds would do it in one, but not to the same bits."""
    a, b, out, bias, splits = operation.a, operation.b, operation.out, operation.bias, operation.splits
    taps, rows, depth = operation.scatter[1] if operation.scatter else 1, len(a.rows), len(a.columns)
    left = Tables(a.buffer.storage, a.stack, a.rows, a.columns)
    left_access, split_size = _access(left), out.buffer.size // splits
    out_rows = np.pad(out.rows, (0, -rows % 4))  # They are looked up in quads.
    for b_columns, out_columns in zip(np.split(b.columns, taps), np.split(out.columns, taps), strict=True):
        right = Tables(b.buffer.storage, b.stack, b_columns, b.rows)
        result = Tables(out.buffer.storage, out.stack, out_rows, out_columns)
        columns, split_depth = len(out_columns), DEPTH * -(-depth // (splits * DEPTH))
        in_quads = _in_quads(result, result.inner, result.outer) and (splits == 1 or split_size % 4 == 0)
        flags = bias is not None, operation.scatter is not None, operation.rectify, in_quads
        settings = Settings(rows, columns, depth, splits, split_depth, split_size, *flags)
        right_access = _access(right)
        tile = Sizes(len(out.stack), rows, columns, depth, multiprocessors).best_tile(
            splits, (left_access.width, right_access.width)
        )
        kernel = kernel_for(tile, left_access, right_access, tf32)
        biases = bias.buffer.storage[bias.offset :] if bias else out.buffer.storage
        blocks = len(out.stack) * splits * math.prod(tile.count(rows, columns))
        yield Launch(kernel, blocks, (_padded(left), _padded(right), result, biases, settings))


def kernel_for(tile: Tile, a_access: Access, b_access: Access, tf32: bool) -> Kernel:
    return Kernel(product_kernel, (tile, a_access, b_access, tf32), tile.threads, tile.resident)


def _padded(factor: Tables) -> Tables:
    """The kernel loads up to two slices ahead without asking where the sum ends, and then drops them."""
    return factor._replace(inner=np.concatenate([factor.inner, np.full(2 * DEPTH, factor.inner[0])]))


def _access(factor: Tables) -> Access:
    if _in_quads(factor, factor.outer, factor.inner):
        return Access(False, 4)
    if _in_quads(factor, factor.inner, factor.outer):
        return Access(True, 4)
    return Access(_spacing(factor.inner) <= _spacing(factor.outer), 1)


def _in_quads(tables: Tables, along: np.ndarray, other: np.ndarray) -> bool:
    if (
        len(along) % 4
        or tables.values.address % 16
        or any((part % 4).any() for part in (tables.stack, other, along[::4]))
    ):
        return False
    return bool((np.diff(along.reshape(-1, 4)) == 1).all())


def _spacing(table: np.ndarray) -> float:
    return abs(int(table[1]) - int(table[0])) if len(table) > 1 else math.inf


def product_kernel(tile: Tile, a_access: Access, b_access: Access, tf32: bool) -> Callable[..., None]:
    tile_rows, tile_columns, thread_rows, threads = tile.rows, tile.columns, tile.thread_rows, tile.threads
    a_begin, a_fetch, a_stage = _loader(tile_rows, threads, a_access, tf32)
    b_begin, b_fetch, b_stage = _loader(tile_columns, threads, b_access, tf32)
    multiply = (_tensor_multiplier if tf32 else _multiplier)(tile)
    write = _writer(thread_rows)
    a_count, b_count = tile_rows * DEPTH // threads, tile_columns * DEPTH // threads
    b_start = DEPTH * (tile_rows + PADDING)
    slice_size = b_start + DEPTH * (tile_columns + PADDING)
    shared_size, sum_count, warps_across = 2 * slice_size, 8 * thread_rows, tile_columns // WARP

    def product(a: Any, b: Any, out: Any, bias: Any, settings: Any) -> None:
        rest, left = divide(cuda.blockIdx.x, divide(settings.columns + tile_columns - 1, tile_columns)[0])
        rest, top = divide(rest, divide(settings.rows + tile_rows - 1, tile_rows)[0])
        matrix, split = divide(rest, settings.splits)
        top, left = int32(top * tile_rows), int32(left * tile_columns)
        start = min(settings.depth, int32(split * settings.split_depth))
        stop = min(settings.depth, int32(start + settings.split_depth))
        warp_row, warp_column = divide(cuda.threadIdx.x // WARP, warps_across)
        group, member = divide(cuda.threadIdx.x % WARP, 4)
        row, column = int32(warp_row * 8 * thread_rows + 4 * group), int32(warp_column * WARP)

        shared = cuda.shared.array(shared_size, float32, alignment=16)
        sums = cuda.local.array(sum_count, float32, alignment=16)
        a_values = cuda.local.array(a_count, float32, alignment=16)
        b_values = cuda.local.array(b_count, float32, alignment=16)
        a_offsets, b_offsets = cuda.local.array(a_count, int32), cuda.local.array(b_count, int32)
        # What only the stores need waits in shared memory, since the loop has no register to spare for it.
        kept, corner = cuda.shared.array(4, int32, alignment=16), cuda.local.array(4, int32, alignment=16)
        if cuda.threadIdx.x == 0:
            corner[0], corner[1], corner[2] = top, left, value_at(out.stack, matrix) + split * settings.split_size
            corner[3] = matrix * settings.columns if settings.biased and split == 0 else -1
            copy_quad(kept, 0, corner, 0)
        for k in range(sum_count):
            sums[k] = 0
        # Slices are counted back from the end, so that only the first can be short and the loop needs no bounds check.
        at = int32(stop - (stop - start + DEPTH - 1) // DEPTH * DEPTH)
        a_k, a_place = a_begin(a_values, a_offsets, a, matrix, top, settings.rows, start, at)
        b_k, b_place = b_begin(b_values, b_offsets, b, matrix, left, settings.columns, start, at)
        a_next, b_next = value_at(a.inner, int32(at + a_k + DEPTH)), value_at(b.inner, int32(at + b_k + DEPTH))
        half = int32(0)
        while at < stop:
            a_stage(shared, int32(half + a_place), a_values)
            b_stage(shared, int32(half + b_place) + b_start, b_values)
            at = int32(at + DEPTH)
            a_fetch(a_values, a, a_offsets, a_next)
            b_fetch(b_values, b, b_offsets, b_next)
            a_next, b_next = value_at(a.inner, int32(at + a_k + DEPTH)), value_at(b.inner, int32(at + b_k + DEPTH))
            cuda.syncthreads()
            multiply(sums, shared, int32(half + row), int32(half + column) + b_start, group, member)
            half = int32(slice_size - half)

        cuda.syncthreads()  # The loop has none if this part of the sum is empty.
        copy_quad(corner, 0, kept, 0)
        first_row, first_column = int32(corner[0] + row), int32(corner[1] + column)
        write((sums, out, corner[2], first_row, first_column, member, bias, corner[3], settings))

    return product


@functools.cache
def _loader(side: int, threads: int, access: Access, tf32: bool) -> tuple[Any, Any, Any]:
    """The functions that bring a factor's slices to shared memory.

    A thread has one place along the sum, and several along the side, `step` apart. So a slice costs it one look-up.
    """
    along_sum, width, pitch = access.along_sum, access.width, side + PADDING
    step = threads * width // DEPTH
    loads, neighbours = side // step, DEPTH // width if along_sum else threads // DEPTH
    last_rows = 1 if along_sum else width
    # Where the lanes that shared memory serves together write several rows of a slice, those rows are spread apart.
    rows_together = max(1, WARP // width // neighbours)

    @inlined
    def fetch(values: Any, factor: Any, offsets: Any, inner: Any) -> None:
        for load in range(loads):
            if width == 4:
                copy_quad(values, 4 * load, factor.values, int32(offsets[load] + inner))
            else:
                values[load] = value_at(factor.values, int32(offsets[load] + inner))

    @inlined
    def begin(values: Any, offsets: Any, factor: Any, matrix: Any, first: Any, size: Any, start: Any, at: Any) -> Any:
        """Fills `offsets`, and loads the slice at depth `at`, with zeros before `start`.

        Returns the thread's depth within a slice, and its place there.
        """
        far, near = divide(cuda.threadIdx.x, neighbours)
        if along_sum:
            k, i = int32(near * width), far
        else:
            k, i = int32(far % rows_together * (DEPTH // rows_together) + far // rows_together), int32(near * width)
        for load in range(loads):
            # Past the edge it reads the last row again. Those sums are never stored.
            row = min(int32(first + i + load * step), int32(size - last_rows))
            offsets[load] = value_at(factor.stack, matrix) + value_at(factor.outer, row)
        for load in range(loads * width):
            values[load] = 0
        if at + k >= start:
            fetch(values, factor, offsets, value_at(factor.inner, at + k))
        return k, int32(k * pitch + i)

    @inlined
    def stage(shared: Any, place: Any, values: Any) -> None:
        for k in range(loads * width if tf32 else 0):
            values[k] = round_to_tf32(values[k])
        for load in range(loads):
            if width == 4 and not along_sum:
                copy_quad(shared, place + load * step, values, 4 * load)
            else:
                for k in range(width):
                    set_value(shared, place + load * step + k * pitch, values[width * load + k])

    return begin, fetch, stage


@functools.cache
def _multiplier(tile: Tile) -> Any:
    """Adds a slice's products to a thread's sums, from three or four quads of shared memory for each depth."""
    thread_rows, a_pitch, b_pitch = tile.thread_rows, tile.rows + PADDING, tile.columns + PADDING

    @inlined
    def one_depth(k: int, sums: Any, shared: Any, a_place: Any, b_first: Any, b_second: Any) -> None:
        a, b = cuda.local.array(thread_rows, float32, alignment=16), cuda.local.array(8, float32, alignment=16)
        for quad in range(thread_rows // 4):
            copy_quad(a, 4 * quad, shared, a_place + k * a_pitch + quad * WARP)
        copy_quad(b, 0, shared, b_first + k * b_pitch)
        copy_quad(b, 4, shared, b_second + k * b_pitch)
        for i in range(thread_rows):
            for j in range(8):
                sums[8 * i + j] += a[i] * b[j]

    each_depth = unrolled(one_depth, DEPTH)

    @inlined
    def multiply(sums: Any, shared: Any, a_place: Any, b_place: Any, group: Any, member: Any) -> None:
        first, second = b_place + 4 * _column_quad(2 * member), b_place + 4 * _column_quad(2 * member + 1)
        each_depth((sums, shared, a_place, first, second))

    return multiply


@functools.cache
def _tensor_multiplier(tile: Tile) -> Any:
    """The same on tensor cores.

    Which rows, columns and depths of the slice play those of an instruction is free, as long as the factors and the
    sums agree. They are chosen so that each lane loads whole quads, and ends with the sums that `_multiplier` gives it.
    """
    thread_rows, a_pitch, b_pitch = tile.thread_rows, tile.rows + PADDING, tile.columns + PADDING
    a_count = 2 * thread_rows

    @inlined
    def multiply(sums: Any, shared: Any, a_place: Any, b_place: Any, group: Any, member: Any) -> None:
        a, b = cuda.local.array(a_count, float32, alignment=16), cuda.local.array(8, float32, alignment=16)
        for k in range(2):
            for quad in range(thread_rows // 4):
                copy_quad(a, k * thread_rows + 4 * quad, shared, a_place + (2 * member + k) * a_pitch + quad * WARP)
            copy_quad(b, 4 * k, shared, b_place + (2 * member + k) * b_pitch + 4 * _column_quad(group))
        for i in range(0, thread_rows, 2):
            for j in range(4):
                at = 8 * i + j
                sums[at], sums[at + 4], sums[at + 8], sums[at + 12] = tensor_core_product(
                    (a[i], a[i + 1], a[thread_rows + i], a[thread_rows + i + 1]),
                    (b[j], b[4 + j]),
                    (sums[at], sums[at + 4], sums[at + 8], sums[at + 12]),
                )

    return multiply


@inlined
def _column_quad(number: Any) -> Any:
    """The order 0, 3, 1, 2, 4, 7, 5, 6 for a warp's eight quads of columns.

    The even places fill whole sectors when they are stored, and so do the odd ones. The two of a pair differ by an odd
    number, which keeps the tensor cores' loads out of each other's banks.
    """
    return int32((number & 4) | ((number >> 1 & 1) ^ (3 * (number & 1))))


@functools.cache
def _writer(thread_rows: int) -> Any:
    """Stores a thread's sums, one quad of columns after the other."""
    write_rows = unrolled(_write_quad, thread_rows)

    @inlined
    def write_columns(
        j: int, sums: Any, out: Any, origin: Any, top: Any, left: Any, member: Any, bias: Any, start: Any, settings: Any
    ) -> None:
        """The matrix's biases begin at `start`, which is negative if there are none."""
        first = int32(left + 4 * _column_quad(2 * member + j))
        if first < settings.columns:
            offsets = cuda.local.array(thread_rows, int32, alignment=16)
            for quad in range(thread_rows // 4):
                if top + quad * WARP < settings.rows:
                    copy_quad(offsets, 4 * quad, out.outer, top + quad * WARP)
            places, biases = cuda.local.array(4, int32), cuda.local.array(4, float32)
            for k in range(4):
                column = min(int32(first + k), int32(settings.columns - 1))
                places[k] = origin + (value_at(out.inner, column) if k == 0 or not settings.out_in_quads else 0)
                biases[k] = value_at(bias, start + column) if start >= 0 else float32(0)
            write_rows((j, sums, out.values, top, offsets, places, int32(settings.columns - first), biases, settings))

    return unrolled(write_columns, 2)


@inlined
def _write_quad(
    i: int, j: int, sums: Any, out: Any, top: Any, offsets: Any, places: Any, count: Any, biases: Any, settings: Any
) -> None:
    if int32(top + i // 4 * WARP + i % 4) >= settings.rows:
        return
    offset, values = value_at(offsets, i), cuda.local.array(4, float32, alignment=16)
    for k in range(4):
        values[k] = biases[k]
    if settings.adds and settings.out_in_quads:
        copy_quad(values, 0, out, int32(offset + places[0]))
    elif settings.adds:
        for k in range(4):
            if k < count:
                values[k] = value_at(out, int32(offset + places[k]))
    for k in range(4):
        total = values[k] + value_at(sums, 8 * i + 4 * j + k)
        values[k] = float32(0) if settings.rectifies and total <= float32(0) else total
    if settings.out_in_quads:
        copy_quad(out, int32(offset + places[0]), values, 0)
    else:
        for k in range(4):
            if k < count:
                set_value(out, int32(offset + places[k]), values[k])
