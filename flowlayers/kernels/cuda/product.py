"""Product as an implicit GEMM.

A block of threads stages a slice of a and of b in shared memory, finding their entries through the offset tables.
Each thread then adds to a small square of sums in its registers. A thread's rows and columns are interleaved with its
neighbours', so that shared reads do not conflict and stores are coalesced.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

from numpy import float32

from flowlayers.kernels.cuda.toolkit import FLOAT32, cuda

OVERWRITE, ADD_BIAS, ADD = range(3)


@dataclass(frozen=True)
class Tiling:
    """A block is `threads` by `threads`; each thread holds `sums` by `sums` results; a slice is `depth` deep."""

    threads: int
    sums: int
    depth: int

    @property
    def side(self) -> int:
        return self.threads * self.sums

    @property
    def pitch(self) -> int:
        """Floats in a row of a slice. One more than a side keeps writes along the depth out of each other's banks."""
        return self.side + 1

    @property
    def shared_bytes(self) -> int:
        return 2 * 4 * self.depth * self.pitch


@functools.cache
def product_kernel(tiling: Tiling) -> Any:
    """kernel(a, b, out, bias, settings), where each matrix is (values, stack, rows, columns)."""
    threads, count, slice_depth, side = tiling.threads, tiling.sums, tiling.depth, tiling.side
    pitch, square = tiling.pitch, (count, count)

    @cuda.jit(device=True)
    def stage(target: Any, values: Any, base: int, across: Any, first: int, along: Any, span: Any, deep: int) -> None:
        """target[k, i] = values[base + across[first + i] + along[span[0] + k]], and 0 past the edges.

        Neighbouring threads go along the depth if `deep`, whichever way is dense in memory.
        """
        for entry in range(cuda.threadIdx.x, slice_depth * side, threads * threads):
            if deep:
                k, i = entry % slice_depth, entry // slice_depth
            else:
                k, i = entry // side, entry % side
            value = float32(0)
            if first + i < len(across) and span[0] + k < span[1]:
                value = values[base + across[first + i] + along[span[0] + k]]
            target[k * pitch + i] = value

    @cuda.jit
    def product(a: Any, b: Any, out: Any, bias: Any, settings: Any) -> None:
        splits, split_size, mode, rectify, a_deep, b_deep = settings
        # Sized at the launch: the simulator's threads race to create an array of fixed size, and may get one each.
        shared = cuda.shared.array(0, FLOAT32)
        a_slice, b_slice = shared[: slice_depth * pitch], shared[slice_depth * pitch : 2 * slice_depth * pitch]
        sums = cuda.local.array(square, float32)
        rows, columns, depth = len(out[2]), len(out[3]), len(a[3])
        down, across = (rows + side - 1) // side, (columns + side - 1) // side
        my_row, my_column = cuda.threadIdx.x // threads, cuda.threadIdx.x % threads
        for tile in range(cuda.blockIdx.x, len(out[1]) * splits * down * across, cuda.gridDim.x):
            left, top = tile % across * side, tile // across % down * side
            split, matrix = tile // (across * down) % splits, tile // (across * down * splits)
            for i in range(count):
                for j in range(count):
                    sums[i, j] = 0
            stop = depth * (split + 1) // splits
            for start in range(depth * split // splits, stop, slice_depth):
                stage(a_slice, a[0], a[1][matrix], a[2], top, a[3], (start, stop), a_deep)
                stage(b_slice, b[0], b[1][matrix], b[3], left, b[2], (start, stop), b_deep)
                cuda.syncthreads()
                for k in range(slice_depth):
                    for i in range(count):
                        for j in range(count):
                            left_factor = a_slice[k * pitch + my_row + i * threads]
                            sums[i, j] += left_factor * b_slice[k * pitch + my_column + j * threads]
                cuda.syncthreads()
            for i in range(count):
                for j in range(count):
                    row, column = top + my_row + i * threads, left + my_column + j * threads
                    if row < rows and column < columns:
                        place = split * split_size + out[1][matrix] + out[2][row] + out[3][column]
                        value = sums[i, j]
                        if mode == ADD_BIAS:
                            value += bias[matrix * columns + column]
                        elif mode == ADD:
                            value += out[0][place]
                        out[0][place] = float32(0) if rectify and value <= float32(0) else value

    return product
