"""Convolution in Winograd's minimal form, for square kernels of 3 to 5 at stride 1.

Images are cut into overlapping tiles, 6x6 or for a 5x5 kernel 8x8. Tiles and kernels are evaluated as polynomials at
that many points along each axis, where convolving is multiplying: 36 matrix products in place of 144 for a 3x3 kernel,
and 64 in place of 400 for a 5x5. Rounding errors are about ten times those of the direct sum.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.polynomial import polynomial

from flowlayers.compiler.formula import Formula, formula_for
from flowlayers.compiler.program import Program
from flowlayers.compiler.views import View, channels_last
from flowlayers.tensor.elementwise import Elementwise
from flowlayers.tensor.graph import Tape
from flowlayers.tensor.image_ops import PixelMatrix
from flowlayers.tensor.shapes import MOST_VALUES, Shape
from flowlayers.tensor.tensor import full, placeholder

POINTS = np.array([0.0, 1, -1, 2, -2, 0.5, -0.5])
"""A tile takes the first few, and infinity, which stands for a polynomial's leading coefficient."""

KEPT_FLOATS = 1 << 20
"""Transformed tiles are kept for the next pass that needs them if they are few, and no more than this."""

CHUNK_TILES = 192
"""Each chunk of images reads the kernels anew, so it needs a couple of hundred tiles."""

Grid = Sequence[Sequence[View]]
"""An array for each place in a tile."""


def cycles(images: int, size: Shape, channels: int, filters: int, kernel: int, weights_are_fixed: bool) -> float:
    """A rough cost of one pass with an output of `size`, where a direct one costs a 16th of its multiplications.

    Transformed weights must be fetched from memory, and unless they are fixed must also be made.
    """
    tiles = images * _tile_count(size[0], kernel) * _tile_count(size[1], kernel)
    return _side(kernel) ** 2 * (
        channels * filters * (tiles / 16 + (0.8 if weights_are_fixed else 3))
        + 0.22 * _side(kernel) * tiles * (channels + filters)
    )


def overhang(length: int, kernel: int) -> int:
    """How far the last tile of an output reaches past its `length`."""
    return -length % _step(kernel)


def convolve(program: Program, out: View, x: View, weight: View, bias: View | None = None) -> None:
    """For an `out` of whole tiles, and an input that is padded already."""
    kernel = weight.shape[2]
    side, step = _side(kernel), _step(kernel)
    counts = [length // step for length in out.shape[2:]]
    kernels = _kernels(program, weight.transpose((1, 0, 2, 3)))
    for chunk in _chunks(program, x.shape[0], counts, side * side * sum(weight.shape[:2])):
        products = _multiplied(program, _evaluated(program, _interpolation(side), x, chunk, step, counts), kernels)
        _transform(
            program, _powers(side, step).T, _grid(products), _tiles(out.select([chunk]), step, step, counts), bias
        )


def weight_gradient(program: Program, out: View, x: View, dy: View) -> None:
    """The same products as `convolve`, differentiated."""
    filters, channels, kernel, _ = out.shape
    side, step = _side(kernel), _step(kernel)
    counts = [length // step for length in dy.shape[2:]]
    total = View.dense((channels, side * side, filters))
    for number, chunk in enumerate(_chunks(program, x.shape[0], counts, side * side * (channels + filters))):
        tiles = _evaluated(program, _interpolation(side), x, chunk, step, counts)
        slopes = _evaluated(program, _powers(side, step), dy, chunk, step, counts)
        if number == 0:
            program.product("knhwc,knhwf->ckf", tiles, slopes, total)
        else:
            program.whole_product("knhwc,knhwf->ckf", tiles, slopes, total, add=True)
    _transform(program, _scaled_powers(side, kernel).T, _grid(total.transpose((1, 2, 0))), _taps(out))


def input_gradient(program: Program, out: View, dy: View, weight: View, pad: Shape) -> None:
    """`convolve` transposed: each tile gets its gradient, and then tiles are added where they overlap.

    Its work goes by the size of `dy`, so it suits layers whose output is much smaller than their input.
    """
    _, channels, kernel, _ = weight.shape
    side, step = _side(kernel), _step(kernel)
    counts = [length // step for length in dy.shape[2:]]
    kernels = _kernels(program, weight)
    apart = View.dense((dy.shape[0], channels, counts[0] * side, counts[1] * side), channels_last(4))
    for chunk in _chunks(program, dy.shape[0], counts, side * side * sum(weight.shape[:2])):
        products = _multiplied(program, _evaluated(program, _powers(side, step), dy, chunk, step, counts), kernels)
        _transform(program, _interpolation(side).T, _grid(products), _tiles(apart.select([chunk]), side, side, counts))
    rows, columns = (
        [
            {tile * side + at - tile * step: 1.0 for tile in range(count) if 0 <= at - tile * step < side}
            for at in range(before, before + length)
        ]
        for count, before, length in zip(counts, pad, out.shape[2:], strict=True)
    )
    program.gather("sum", PixelMatrix.separable(apart.shape[2:], rows, columns), apart, out)


def _taps(weight: View) -> Grid:
    whole = slice(None)
    return [[weight.select([whole, whole, i, j]) for j in range(weight.shape[3])] for i in range(weight.shape[2])]


def _step(kernel: int) -> int:
    """The side of a tile of the output."""
    return _side(kernel) - kernel + 1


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


def _transform(program: Program, matrix: np.ndarray, source: Grid, target: Grid, shift: View | None = None) -> None:
    """target = matrix·source·matrixᵀ + shift, where each entry is an array: one kernel, with the tile in registers."""
    formula, constants, order = _tile_formula(tuple(map(tuple, matrix)), shift is not None)
    inputs: list[Any] = [*(entry for line in source for entry in line), shift]
    program.map(formula, constants, [inputs[k] for k in order], [entry for line in target for entry in line])


@functools.cache
def _tile_formula(rows: tuple[tuple[float, ...], ...], shifted: bool) -> tuple[Formula, tuple[float, ...], list[int]]:
    """The formula of `_transform`, its constants, and which entry of the tile each input is. The shift comes last."""
    matrix = np.array(rows)
    side, constant = matrix.shape[1], functools.cache(lambda value: full((), value))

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

    with Tape() as tape:
        *entries, shift = inputs = [placeholder("", ()) for _ in range(side * side + 1)]
        columns = [multiply(entries[column::side]) for column in range(side)]
        values = [value for line in zip(*columns, strict=True) for value in multiply(line)]
        results = [(value + shift if shifted else value).node for value in values]
    steps = {node for node in tape.nodes if isinstance(node.op, Elementwise)}
    formula, constants, operands = formula_for(results, steps, share_constants=True)
    return formula, constants, [[x.node for x in inputs].index(operand) for operand in operands]


def _kernels(program: Program, weight: View) -> View:
    """The transformed kernels of a weight (C, F, ...), as (places, C, panels, filters of a panel)."""
    channels, filters, kernel, _ = weight.shape
    side, width = _side(kernel), program.device.panel_width(filters) or filters
    width = filters if filters % width else width
    shape = (filters // width, channels, width)
    if weight.strides[1] != 1:
        transposed = View.dense(weight.shape, (2, 3, 0, 1))
        program.copy(weight, transposed)
        weight = transposed
    spaced = View.dense((side * side, _odd_lines(math.prod(shape))))
    planes = spaced.select([slice(None), slice(math.prod(shape))]).reshaped((side * side, *shape))
    planes = planes.transpose((0, 2, 1, 3))
    taps = [[tap.reshaped(planes.shape[1:]) for tap in line] for line in _taps(weight)]
    _transform(program, _scaled_powers(side, kernel), taps, _grid(planes))
    return planes


def _multiplied(program: Program, tiles: View, kernels: View) -> View:
    products = _planes(tiles.shape[0], (*tiles.shape[1:4], math.prod(kernels.shape[2:])))
    by_panel = products.reshaped((*products.shape[:4], *kernels.shape[2:]))
    program.whole_product("knhwc,kcpf->knhwpf", tiles, kernels, by_panel)
    return products


def _evaluated(
    program: Program, matrix: np.ndarray, batch: View, chunk: slice, step: int, counts: Sequence[int]
) -> View:
    """The transformed tiles of some images."""
    images = batch.select([chunk])
    key = matrix.tobytes(), images, step
    if key in program.cached:
        return program.cached[key]
    planes = _planes(len(matrix) ** 2, (images.shape[0], *counts, images.shape[1]))
    _transform(program, matrix, _tiles(images, matrix.shape[1], step, counts), _grid(planes))
    if batch.shape[0] * math.prod(counts) < 2 * CHUNK_TILES and math.prod(planes.shape) <= KEPT_FLOATS:
        program.cached[key] = planes
    return planes


def _planes(places: int, shape: Shape) -> View:
    """An array (N, tiles down, tiles across, C) for each place in a tile. A tile's values lie together."""
    *tiles, channels = shape
    spaced = View.dense((*tiles, _odd_lines(places * channels)))
    by_tile = spaced.select([*[slice(None)] * 3, slice(places * channels)]).reshaped((*tiles, places, channels))
    return by_tile.transpose((3, 0, 1, 2, 4))


def _odd_lines(size: int) -> int:
    """Arrays that are an odd number of cache lines apart do not collide in the cache."""
    return 16 * (-(-size // 16) | 1)


def _grid(planes: View) -> Grid:
    side = math.isqrt(planes.shape[0])
    return [[planes.select([side * i + j]) for j in range(side)] for i in range(side)]


def _tiles(images: View, side: int, step: int, counts: Sequence[int]) -> Grid:
    """For each place in a tile, that pixel of every tile, as (N, tiles down, tiles across, C)."""
    pixels = images.transpose((0, 2, 3, 1))
    rows, columns = ([range(start, start + count * step, step) for start in range(side)] for count in counts)
    return [[pixels.select([slice(None), row, column]) for column in columns] for row in rows]


def _tile_count(length: int, kernel: int) -> int:
    return -(-length // _step(kernel))


def _chunks(program: Program, images: int, counts: Sequence[int], floats_per_tile: int) -> list[slice]:
    """Transformed tiles are large, so unless a chain can give each thread its own images, a few are taken at a time."""
    tiles, caches = images * counts[0] * counts[1], program.device.caches
    can_chain = caches and caches.keeps_busy(images) and caches.has_many(images)
    if can_chain and tiles * floats_per_tile < MOST_VALUES:
        return [slice(images)]
    parts = max(1, min(images, tiles * floats_per_tile // KEPT_FLOATS, tiles // CHUNK_TILES))
    return [slice(images * part // parts, images * (part + 1) // parts) for part in range(parts)]
