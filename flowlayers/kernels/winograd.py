"""Convolution in Winograd's minimal form, for square kernels of 3 to 5 at stride 1.

Images are cut into overlapping 6x6 tiles. Tiles and kernels are evaluated as polynomials at six points along each
axis, where convolving is multiplying: 36 matrix products in place of 144 (3x3) or 100 (5x5). Rounding errors are
about ten times those of the direct sum.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.polynomial import polynomial

from flowlayers.kernels.pixels import zero_padded
from flowlayers.kernels.program import Program
from flowlayers.kernels.tensor import Tensor
from flowlayers.kernels.views import Shape

POINTS = np.array([0.0, 1, -1, 2, -2])
"""And infinity, which stands for a polynomial's leading coefficient."""
SIDE = len(POINTS) + 1
AREA = SIDE * SIDE

CHUNK_FLOATS = 1 << 18
"""Images are taken a few at a time, so that about this many transformed values are alive, and stay in the cache."""

Grid = Sequence[Sequence[Any]]


def cycles(images: int, size: Shape, channels: int, filters: int, kernel: int) -> float:
    """A rough cost of one pass with an output of `size`, where a direct one costs a 16th of its multiplications."""
    tiles = images * _tile_count(size[0], kernel) * _tile_count(size[1], kernel)
    return AREA * (channels * filters * (tiles / 16 + 3) + 1.3 * tiles * (channels + filters))


def convolve(x: Tensor, weight: Tensor, pad: Shape, bias: Tensor | None) -> Tensor:
    program, (filters, channels, kernel, _) = x.program, weight.shape
    size = [x.shape[2 + axis] + 2 * pad[axis] - kernel + 1 for axis in (0, 1)]
    step, counts = SIDE - kernel + 1, [_tile_count(side, kernel) for side in size]
    padded = _padded(x, pad, [count * step + kernel - 1 for count in counts])
    kernels = _planes(program, (channels, filters))
    _transform(
        _scaled_powers(kernel), [[weight[:, :, i, j].T for j in range(kernel)] for i in range(kernel)], _grid(kernels)
    )
    y = program.empty((x.shape[0], filters, counts[0] * step, counts[1] * step))
    shift = 0 if bias is None else bias
    for chunk in _chunks(x.shape[0], counts, channels + filters):
        tiles = _transformed(_interpolation(), _tiles(padded[chunk], SIDE, step, counts))
        products = _planes(program, (*tiles.shape[1:4], filters))
        program.einsum("knhwc,kcf->knhwf", tiles, kernels, into=products)
        _transform(_powers(step).T, _grid(products), _tiles(y[chunk], step, step, counts), shift)
    return y[:, :, : size[0], : size[1]]


def weight_gradient(x: Tensor, dy: Tensor, pad: Shape, kernel: int) -> Tensor:
    """The same products as `convolve`, differentiated."""
    program, channels, filters = x.program, x.shape[1], dy.shape[1]
    step, counts = SIDE - kernel + 1, [_tile_count(side, kernel) for side in dy.shape[2:]]
    padded = _padded(x, pad, [count * step + kernel - 1 for count in counts])
    dy = _padded(dy, (0, 0), [count * step for count in counts])
    total = _planes(program, (filters, channels))
    for number, chunk in enumerate(_chunks(x.shape[0], counts, channels + filters)):
        tiles = _transformed(_interpolation(), _tiles(padded[chunk], SIDE, step, counts))
        slopes = _transformed(_powers(step), _tiles(dy[chunk], step, step, counts))
        program.einsum("knhwf,knhwc->kfc", slopes, tiles, into=total, add=number > 0)
    gradient = program.empty((kernel, kernel, filters, channels), range(4))
    _transform(_scaled_powers(kernel).T, _grid(total), [[gradient[i, j] for j in range(kernel)] for i in range(kernel)])
    return gradient.transpose(2, 3, 0, 1)


def _powers(count: int) -> np.ndarray:
    """Evaluates a polynomial of `count` coefficients at the points."""
    return np.vstack([np.vander(POINTS, count, increasing=True), np.eye(count)[-1]])


def _scaled_powers(count: int) -> np.ndarray:
    """The same, with the denominators of Lagrange's polynomials, so that `_interpolation` has whole numbers."""
    denominators = [np.prod(point - np.delete(POINTS, k)) for k, point in enumerate(POINTS)]
    return _powers(count) / np.array([*denominators, 1])[:, None]


def _interpolation() -> np.ndarray:
    numerators = [np.append(polynomial.polyfromroots(np.delete(POINTS, k)), 0) for k in range(len(POINTS))]
    return np.array([*numerators, polynomial.polyfromroots(POINTS)])


def _transform(matrix: np.ndarray, source: Grid, target: Grid, shift: Any = 0) -> None:
    """target = matrix·source·matrixᵀ + shift, where each entry is an array: one kernel, with the tile in registers."""
    program = source[0][0].program
    constant = functools.cache(lambda value: program.full((), value))

    def mix(row: np.ndarray, values: Sequence[Any]) -> Any:
        terms = sorted(((k, value) for k, value in zip(row, values, strict=True) if k), key=lambda term: term[0] != 1)
        return functools.reduce(operator.add, (value if k == 1 else value * constant(k) for k, value in terms))

    def multiply(values: Sequence[Any]) -> list[Any]:
        """The points come in pairs ±p, whose rows, or columns, differ only in the sign of every second entry."""
        odd = np.arange(matrix.shape[1]) % 2
        if len(matrix) == SIDE:
            halves = [(mix(matrix[k] * (1 - odd), values), mix(matrix[k] * odd, values)) for k in (1, 3)]
            pairs = [
                (a + b, a - b if np.allclose(matrix[k + 1], matrix[k] * (1 - 2 * odd)) else b - a)
                for k, (a, b) in zip((1, 3), halves, strict=True)
            ]
            return [mix(matrix[0], values), *pairs[0], *pairs[1], mix(matrix[5], values)]
        sums, differences = ([sign(values[k], values[k + 1]) for k in (1, 3)] for sign in (operator.add, operator.sub))
        return [
            mix(row[[0, 1, 3, 5]], [values[0], *(differences if k % 2 else sums), values[5]])
            for k, row in enumerate(matrix)
        ]

    with program.uncut():
        columns = [multiply(column) for column in zip(*source, strict=True)]
        values = [value for line in zip(*columns, strict=True) for value in multiply(line)]
        values = [value + shift for value in values] if isinstance(shift, Tensor) else values
    program.assign(*zip((entry for line in target for entry in line), values, strict=True))


def _transformed(matrix: np.ndarray, tiles: Grid) -> Tensor:
    planes = _planes(tiles[0][0].program, tiles[0][0].shape)
    _transform(matrix, tiles, _grid(planes))
    return planes


def _planes(program: Program, shape: Shape) -> Tensor:
    """One array for each of a tile's 36 places. They are an odd number of cache lines apart, so as not to collide."""
    size = int(np.prod(shape))
    return program.empty((AREA, 16 * (-(-size // 16) | 1)))[:, :size].reshape(AREA, *shape)


def _grid(planes: Tensor) -> Grid:
    return [[planes[SIDE * i + j] for j in range(SIDE)] for i in range(SIDE)]


def _tiles(images: Tensor, side: int, step: int, counts: Sequence[int]) -> Grid:
    """For each place in a tile, that pixel of every tile, as (N, tiles down, tiles across, C)."""
    pixels = images.transpose(0, 2, 3, 1)
    return [[pixels[:, i::step, j::step][:, : counts[0], : counts[1]] for j in range(side)] for i in range(side)]


def _tile_count(side: int, kernel: int) -> int:
    return -(-side // (SIDE - kernel + 1))


def _padded(x: Tensor, before: Shape, size: Sequence[int]) -> Tensor:
    return zero_padded(x, before[0], size[0] - before[0] - x.shape[2], before[1], size[1] - before[1] - x.shape[3])


def _chunks(images: int, counts: Sequence[int], depth: int) -> Iterator[slice]:
    """Each chunk packs the kernels anew, so it needs a couple of hundred tiles."""
    tiles = images * counts[0] * counts[1]
    parts = max(1, min(images, tiles * depth * AREA // CHUNK_FLOATS, tiles // 192))
    return (slice(images * part // parts, images * (part + 1) // parts) for part in range(parts))
