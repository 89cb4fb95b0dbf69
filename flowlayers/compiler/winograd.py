"""Convolution in Winograd's minimal form, for square kernels of 3 to 5 at stride 1.

Images are cut into overlapping tiles, 6x6 or for a 5x5 kernel 8x8. Tiles and kernels are evaluated as polynomials at
that many points along each axis, where convolving is multiplying: 36 matrix products in place of 144 for a 3x3 kernel,
and 64 in place of 400 for a 5x5. Rounding errors are about ten times those of the direct sum.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.polynomial import polynomial

from flowlayers.compiler.program import Program
from flowlayers.tensor.pixels import Links, zero_padded
from flowlayers.tensor.shapes import Shape
from flowlayers.tensor.tensor import Tensor

POINTS = np.array([0.0, 1, -1, 2, -2, 0.5, -0.5])
"""A tile takes the first few, and infinity, which stands for a polynomial's leading coefficient."""

CHUNK_FLOATS = 1 << 18
"""Images are taken a few at a time, so that about this many transformed values are alive, and stay in the cache."""
KEPT_FLOATS = 1 << 20

Grid = Sequence[Sequence[Any]]


def cycles(images: int, size: Shape, channels: int, filters: int, kernel: int) -> float:
    """A rough cost of one pass with an output of `size`, where a direct one costs a 16th of its multiplications."""
    tiles = images * _tile_count(size[0], kernel) * _tile_count(size[1], kernel)
    return _side(kernel) ** 2 * (
        channels * filters * (tiles / 16 + 3) + 0.22 * _side(kernel) * tiles * (channels + filters)
    )


def convolve(x: Tensor, weight: Tensor, pad: Shape, bias: Tensor | None) -> Tensor:
    program, (filters, channels, kernel, _) = x.program, weight.shape
    size = [x.shape[2 + axis] + 2 * pad[axis] - kernel + 1 for axis in (0, 1)]
    side = _side(kernel)
    step, counts = side - kernel + 1, [_tile_count(length, kernel) for length in size]
    padded = _padded(x, pad, [count * step + kernel - 1 for count in counts])
    kernels = _transformed(_scaled_powers(side, kernel), _taps(weight.transpose(1, 0, 2, 3)))
    y = program.empty((x.shape[0], filters, counts[0] * step, counts[1] * step))
    shift = 0 if bias is None else bias
    for chunk in _chunks(x.shape[0], counts, side * side * (channels + filters)):
        tiles = _evaluated(_interpolation(side), padded, chunk, step, counts)
        products = _planes(program, side, (*tiles.shape[1:4], filters))
        program.einsum("knhwc,kcf->knhwf", tiles, kernels, into=products)
        _transform(_powers(side, step).T, _grid(products), _tiles(y[chunk], step, step, counts), shift)
    return y[:, :, : size[0], : size[1]]


def weight_gradient(x: Tensor, dy: Tensor, pad: Shape, kernel: int) -> Tensor:
    """The same products as `convolve`, differentiated."""
    program, channels, filters = x.program, x.shape[1], dy.shape[1]
    side = _side(kernel)
    step, counts = side - kernel + 1, [_tile_count(length, kernel) for length in dy.shape[2:]]
    padded = _padded(x, pad, [count * step + kernel - 1 for count in counts])
    dy = _padded(dy, (0, 0), [count * step for count in counts])
    total = _planes(program, side, (filters, channels))
    for number, chunk in enumerate(_chunks(x.shape[0], counts, side * side * (channels + filters))):
        tiles = _evaluated(_interpolation(side), padded, chunk, step, counts)
        slopes = _evaluated(_powers(side, step), dy, chunk, step, counts)
        program.einsum("knhwf,knhwc->kfc", slopes, tiles, into=total, add=number > 0)
    gradient = program.empty((kernel, kernel, filters, channels), range(4))
    _transform(
        _scaled_powers(side, kernel).T, _grid(total), [[gradient[i, j] for j in range(kernel)] for i in range(kernel)]
    )
    return gradient.transpose(2, 3, 0, 1)


def input_gradient(dy: Tensor, weight: Tensor, pad: Shape, size: Shape) -> Tensor:
    """`convolve` transposed: each tile gets its gradient, and then tiles are added where they overlap.

    Its work goes by the size of `dy`, so it suits layers whose output is much smaller than their input.
    """
    program, (filters, channels, kernel, _) = dy.program, weight.shape
    side = _side(kernel)
    step, counts = side - kernel + 1, [_tile_count(length, kernel) for length in dy.shape[2:]]
    dy = _padded(dy, (0, 0), [count * step for count in counts])
    kernels = _transformed(_scaled_powers(side, kernel), _taps(weight))
    apart = program.empty((dy.shape[0], channels, counts[0] * side, counts[1] * side))
    for chunk in _chunks(dy.shape[0], counts, side * side * (channels + filters)):
        slopes = _evaluated(_powers(side, step), dy, chunk, step, counts)
        products = _planes(program, side, (*slopes.shape[1:4], channels))
        program.einsum("knhwf,kfc->knhwc", slopes, kernels, into=products)
        _transform(_interpolation(side).T, _grid(products), _tiles(apart[chunk], side, side, counts))
    rows, columns = (
        [
            {tile * side + at - tile * step: 1.0 for tile in range(count) if 0 <= at - tile * step < side}
            for at in range(before, before + length)
        ]
        for count, before, length in zip(counts, pad, size, strict=True)
    )
    return Links.separable(apart.shape[2:], rows, columns).sum(apart)


def _taps(weight: Tensor) -> Grid:
    return [[weight[:, :, i, j] for j in range(weight.shape[3])] for i in range(weight.shape[2])]


def _side(kernel: int) -> int:
    return 8 if kernel == 5 else 6


def _powers(side: int, count: int) -> np.ndarray:
    """Evaluates a polynomial of `count` coefficients at the points."""
    return np.vstack([np.vander(POINTS[: side - 1], count, increasing=True), np.eye(count)[-1]])


def _scaled_powers(side: int, count: int) -> np.ndarray:
    """The same, with the denominators of Lagrange's polynomials, so that `_interpolation` has exact numbers."""
    points = POINTS[: side - 1]
    denominators = [np.prod(point - np.delete(points, k)) for k, point in enumerate(points)]
    return _powers(side, count) / np.array([*denominators, 1])[:, None]


def _interpolation(side: int) -> np.ndarray:
    points = POINTS[: side - 1]
    numerators = [np.append(polynomial.polyfromroots(np.delete(points, k)), 0) for k in range(side - 1)]
    return np.array([*numerators, polynomial.polyfromroots(points)])


def _transform(matrix: np.ndarray, source: Grid, target: Grid, shift: Any = 0) -> None:
    """target = matrix·source·matrixᵀ + shift, where each entry is an array: one kernel, with the tile in registers."""
    program = source[0][0].program
    constant = functools.cache(lambda value: program.full((), value))

    def mix(row: np.ndarray, values: Sequence[Any]) -> Any:
        terms = sorted(((k, value) for k, value in zip(row, values, strict=True) if k), key=lambda term: term[0] != 1)
        return functools.reduce(operator.add, (value if k == 1 else value * constant(k) for k, value in terms))

    def multiply(values: Sequence[Any]) -> list[Any]:
        """The points come in pairs ±p, whose rows, or columns, differ only in the sign of every second entry."""
        odd, pairs = np.arange(matrix.shape[1]) % 2, range(1, max(matrix.shape) - 1, 2)
        if len(matrix) >= matrix.shape[1] and np.allclose(abs(matrix[1]), abs(matrix[2])):
            results = [mix(matrix[0], values)]
            for k in pairs:
                a, b = mix(matrix[k] * (1 - odd), values), mix(matrix[k] * odd, values)
                results += [a + b, a - b if np.allclose(matrix[k + 1], matrix[k] * (1 - 2 * odd)) else b - a]
            return [*results, mix(matrix[-1], values)]
        folded = {k: (values[k] + values[k + 1], values[k] - values[k + 1]) for k in pairs}
        return [
            mix(
                row[[0, *pairs, -1]], [values[0], *(folded[k][int(row[k] * row[k + 1] < 0)] for k in pairs), values[-1]]
            )
            for row in matrix
        ]

    with program.uncut():
        columns = [multiply(column) for column in zip(*source, strict=True)]
        values = [value for line in zip(*columns, strict=True) for value in multiply(line)]
        values = [value + shift for value in values] if isinstance(shift, Tensor) else values
    program.assign(*zip((entry for line in target for entry in line), values, strict=True))


def _transformed(matrix: np.ndarray, tiles: Grid) -> Tensor:
    planes = _planes(tiles[0][0].program, len(matrix), tiles[0][0].shape)
    _transform(matrix, tiles, _grid(planes))
    return planes


def _evaluated(matrix: np.ndarray, images: Tensor, chunk: slice, step: int, counts: Sequence[int]) -> Tensor:
    """The transformed tiles of some images. Those of a whole small batch are kept for the next pass that needs them."""
    program, key = images.program, (matrix.tobytes(), images[chunk].stored(), step)
    if key in program.remembered:
        return program.remembered[key]
    planes = _transformed(matrix, _tiles(images[chunk], matrix.shape[1], step, counts))
    if planes.shape[1] == images.shape[0] and planes.size <= KEPT_FLOATS:
        program.remembered[key] = planes
    return planes


def _planes(program: Program, side: int, shape: Shape) -> Tensor:
    """One array for each of a tile's places. They are an odd number of cache lines apart, so as not to collide."""
    size = int(np.prod(shape))
    return program.empty((side * side, 16 * (-(-size // 16) | 1)))[:, :size].reshape(side * side, *shape)


def _grid(planes: Tensor) -> Grid:
    side = math.isqrt(planes.shape[0])
    return [[planes[side * i + j] for j in range(side)] for i in range(side)]


def _tiles(images: Tensor, side: int, step: int, counts: Sequence[int]) -> Grid:
    """For each place in a tile, that pixel of every tile, as (N, tiles down, tiles across, C)."""
    pixels = images.transpose(0, 2, 3, 1)
    return [[pixels[:, i::step, j::step][:, : counts[0], : counts[1]] for j in range(side)] for i in range(side)]


def _tile_count(length: int, kernel: int) -> int:
    return -(-length // (_side(kernel) - kernel + 1))


def _padded(x: Tensor, before: Shape, size: Sequence[int]) -> Tensor:
    return zero_padded(x, before[0], size[0] - before[0] - x.shape[2], before[1], size[1] - before[1] - x.shape[3])


def _chunks(images: int, counts: Sequence[int], floats_per_tile: int) -> Iterator[slice]:
    """Each chunk packs the kernels anew, so it needs a couple of hundred tiles."""
    tiles = images * counts[0] * counts[1]
    parts = max(1, min(images, tiles * floats_per_tile // CHUNK_FLOATS, tiles // 192))
    return (slice(images * part // parts, images * (part + 1) // parts) for part in range(parts))
