"""The operations on images (N, C, H, W): convolution, pooling and resampling."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from flowlayers.errors import NetError
from flowlayers.tensor.graph import Op
from flowlayers.tensor.ops import Pad
from flowlayers.tensor.shapes import Shape

_einsum = functools.partial(np.einsum, optimize=True)

Pair = tuple[int, int]
AxisWeights = Sequence[Mapping[int, float]]
"""For each output position along one axis: the weight of each input position that it reads."""
MOST_CHOICES = 2**24
"""Max pooling notes the pixel that it chose as a float32, which holds whole numbers exactly up to here."""


@dataclass(frozen=True)
class Windows:
    """Where a kernel is laid over images. Weights are (F, C / groups, kernel height, kernel width).

    In einsum strings, n is the image, g the group, c the channel and f the filter within the group, h and w the
    window's position, and i and j the tap within the window.
    """

    kernel: Pair
    stride: Pair = (1, 1)
    pad: Pair = (0, 0)
    dilation: Pair = (1, 1)
    groups: int = 1

    @property
    def extent(self) -> Shape:
        """The rows and columns that one window spans."""
        return tuple(dilation * (kernel - 1) + 1 for kernel, dilation in zip(self.kernel, self.dilation, strict=True))

    @property
    def padding(self) -> Pad:
        return Pad(((0, 0), (0, 0), *((width, width) for width in self.pad)))

    def count(self, size: Shape) -> Shape:
        """How many windows fit down and across an image of `size`, once that is padded."""
        return tuple((size[k] + 2 * self.pad[k] - self.extent[k]) // self.stride[k] + 1 for k in (0, 1))

    def unfold(self, x: Any) -> Any:
        """The windows of a tensor of images, with the axes nhwgijc."""
        return x.apply(self.padding).apply(Unfold(replace(self, pad=(0, 0))))

    def by_group(self, weight: Any) -> Any:
        """A weight with the axes gfcij."""
        return weight.reshape(self.groups, -1, *weight.shape[1:])

    def by_pixel(self, y: Any) -> Any:
        """Outputs (N, F, H, W) with the axes nhwgf."""
        return y.transpose(0, 2, 3, 1).reshape(y.shape[0], *y.shape[2:], self.groups, -1)

    def taps(self, count: Shape) -> list[tuple[int, int, slice, slice]]:
        """For each tap (i, j): the rows and the columns of the padded image that it meets in `count` windows."""
        rows, columns = (
            [slice(start, start + (size - 1) * stride + 1, stride) for start in range(0, kernel * dilation, dilation)]
            for size, kernel, stride, dilation in zip(count, self.kernel, self.stride, self.dilation, strict=True)
        )
        return [(i, j, rows[i], columns[j]) for i, j in np.ndindex(self.kernel)]


def as_images(pixels: Any) -> Any:
    """From the axes nhwgf to images."""
    return pixels.reshape(*pixels.shape[:3], -1).transpose(0, 3, 1, 2)


@dataclass(frozen=True)
class Unfold(Op):
    """The windows of images that need no more padding, with the axes nhwgijc. They are never copied."""

    windows: Windows

    fans_in = False

    def shape(self, x: Shape) -> Shape:
        windows = self.windows
        return (x[0], *windows.count(x[2:]), windows.groups, *windows.kernel, x[1] // windows.groups)

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        result = np.empty(self.shape(x.shape))
        for i, j, rows, columns in self.windows.taps(result.shape[1:3]):
            result[:, :, :, :, i, j] = self.windows.by_pixel(x[:, :, rows, columns])
        return result

    def gradients(self, dy: Any, y: Any, x: Any) -> list[Any]:
        return [dy.apply(Fold(self.windows, x.shape[2:]))]


@dataclass(frozen=True)
class Fold(Op):
    """Adds windows back into images of (height, width) `size`. It is the transpose of Unfold."""

    windows: Windows
    size: Shape

    def shape(self, x: Shape) -> Shape:
        return (x[0], x[3] * x[6], *self.size)

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        result = np.zeros(self.shape(x.shape))
        for i, j, rows, columns in self.windows.taps(x.shape[1:3]):
            result[:, :, rows, columns] += as_images(x[:, :, :, :, i, j])
        return result


@dataclass(frozen=True)
class Convolution(Op):
    """The cross-correlation of images with a weight. A third input is a bias for each filter.

    In this and the next two operations, the compiler may set `algorithm` to "winograd" or "depthwise".
    """

    windows: Windows
    algorithm: str = ""

    def shape(self, x: Shape, weight: Shape, *_: Shape) -> Shape:
        return (x[0], weight[0], *self.windows.count(x[2:]))

    def evaluate(self, x: np.ndarray, weight: np.ndarray, *bias: np.ndarray) -> np.ndarray:
        y = as_images(_einsum("nhwgijc,gfcij->nhwgf", _unfolded(self.windows, x), self.windows.by_group(weight)))
        return y + bias[0][:, None, None] if bias else y

    def gradients(self, dy: Any, y: Any, x: Any, weight: Any, *bias: Any) -> list[Any]:
        dx = dy.apply(TransposedConvolution(self.windows, x.shape[2:]), weight)
        return [dx, x.apply(WeightGradient(self.windows), dy), *(dy.sum((0, 2, 3)) for _ in bias)]

    def curvatures(self, h: Any, y: Any, x: Any, weight: Any, *bias: Any) -> list[Any]:
        return self.gradients(h, y, x * x, weight * weight, *bias)


@dataclass(frozen=True)
class TransposedConvolution(Op):
    """From the gradient of a Convolution's result and its weight, that of its input of (height, width) `size`."""

    windows: Windows
    size: Shape
    algorithm: str = ""

    def shape(self, x: Shape, weight: Shape) -> Shape:
        return (x[0], weight[1] * self.windows.groups, *self.size)

    def evaluate(self, x: np.ndarray, weight: np.ndarray) -> np.ndarray:
        windows, (top, left), (height, width) = self.windows, self.windows.pad, self.size
        shares = _einsum("nhwgf,gfcij->nhwgijc", windows.by_pixel(x), windows.by_group(weight))
        room = tuple(windows.stride[k] * x.shape[2 + k] + windows.extent[k] for k in (0, 1))
        return Fold(windows, room).evaluate(shares)[:, :, top : top + height, left : left + width]

    def gradients(self, dy: Any, y: Any, x: Any, weight: Any) -> list[Any]:
        return [dy.apply(Convolution(self.windows), weight), dy.apply(WeightGradient(self.windows), x)]

    def curvatures(self, h: Any, y: Any, x: Any, weight: Any) -> list[Any]:
        return self.gradients(h, y, x * x, weight * weight)


@dataclass(frozen=True)
class WeightGradient(Op):
    """From a Convolution's input and the gradient of its result, the gradient of its weight."""

    windows: Windows
    algorithm: str = ""

    def shape(self, x: Shape, dy: Shape) -> Shape:
        return (dy[1], x[1] // self.windows.groups, *self.windows.kernel)

    def evaluate(self, x: np.ndarray, dy: np.ndarray) -> np.ndarray:
        gradient = _einsum("nhwgijc,nhwgf->gfcij", _unfolded(self.windows, x), self.windows.by_pixel(dy))
        return gradient.reshape(self.shape(x.shape, dy.shape))


def _unfolded(windows: Windows, x: np.ndarray) -> np.ndarray:
    return Unfold(replace(windows, pad=(0, 0))).evaluate(windows.padding.evaluate(x))


@dataclass(frozen=True, eq=False)
class PixelMatrix:
    """A sparse matrix from the pixels of one (height, width) to those of another, in coordinate form."""

    source_size: Shape
    target_size: Shape
    targets: np.ndarray
    sources: np.ndarray
    weights: np.ndarray

    @staticmethod
    def separable(source_size: Shape, rows: AxisWeights, columns: AxisWeights) -> PixelMatrix:
        down, across = (
            np.array([(i, j, weight) for i, read in enumerate(axis) for j, weight in read.items()]).reshape(-1, 3).T
            for axis in (rows, columns)
        )
        targets = np.add.outer(down[0] * len(columns), across[0]).astype(np.int32).ravel()
        sources = np.add.outer(down[1] * source_size[1], across[1]).astype(np.int32).ravel()
        return PixelMatrix(
            source_size, (len(rows), len(columns)), targets, sources, np.outer(down[2], across[2]).ravel()
        )

    @staticmethod
    def picking(source_size: Shape, sources: np.ndarray) -> PixelMatrix:
        """The matrix that lays the pixels numbered in `sources` out as one row."""
        count = len(sources)
        targets = np.arange(count, dtype=np.int32)
        return PixelMatrix(source_size, (1, count), targets, sources.astype(np.int32), np.ones(count))

    def transposed(self) -> PixelMatrix:
        return PixelMatrix(self.target_size, self.source_size, self.sources, self.targets, self.weights)

    def read(self, x: np.ndarray) -> np.ndarray:
        """What each entry reads from images, as (entries, N, C)."""
        return np.moveaxis(x.reshape(*x.shape[:2], -1), 2, 0)[self.sources]

    def combine(self, function: np.ufunc, start: float, terms: np.ndarray) -> np.ndarray:
        """Images whose pixels combine the `terms` of their entries."""
        result = np.full((math.prod(self.target_size), *terms.shape[1:]), start)
        function.at(result, self.targets, terms)
        return np.moveaxis(result, 0, 2).reshape(*terms.shape[1:], *self.target_size)


@dataclass(frozen=True)
class Resample(Op):
    """Each output pixel is a weighted sum of input pixels, the same in every channel, as in average pooling."""

    matrix: PixelMatrix = field(repr=False)

    def shape(self, x: Shape, *_: Shape) -> Shape:
        return (*x[:2], *self.matrix.target_size)

    def evaluate(self, x: np.ndarray) -> Any:
        return self.matrix.combine(np.add, 0.0, self.matrix.read(x) * self.matrix.weights[:, None, None])

    def gradients(self, dy: Any, y: Any, x: Any) -> list[Any]:
        return [dy.apply(Resample(self.matrix.transposed()))]

    def curvatures(self, h: Any, y: Any, x: Any) -> list[Any]:
        return Resample(replace(self.matrix, weights=self.matrix.weights**2)).gradients(h, y, x)


@dataclass(frozen=True)
class MaxPool(Op):
    """Two results: the largest of each output pixel's sources, and the number of the first source that has it.

    That source gets the gradient, or with `all_ties` each source that has the largest value.
    """

    matrix: PixelMatrix = field(repr=False)
    all_ties: bool = False

    def shape(self, x: Shape) -> Shape:
        return (*x[:2], *self.matrix.target_size)

    def evaluate(self, x: np.ndarray) -> list[np.ndarray]:
        matrix, terms = self.matrix, self.matrix.read(x)
        largest = matrix.combine(np.maximum, -np.inf, terms)
        winners = np.where(terms == matrix.transposed().read(largest), matrix.sources[:, None, None], np.inf)
        return [largest, matrix.combine(np.minimum, np.inf, winners)]

    def gradients(self, dy: Any, y: Any, x: Any) -> list[Any]:
        matrix, dy, largest, choices = self.matrix, dy[0], y.item_of(0, y.shape), y.item_of(1, y.shape)
        if self.all_ties:
            from_input = Resample(PixelMatrix.picking(matrix.source_size, matrix.sources))
            from_output = Resample(PixelMatrix.picking(matrix.target_size, matrix.targets))
            shares = np.where(x.apply(from_input) == largest.apply(from_output), dy.apply(from_output), 0)
            return from_input.gradients(shares, None, x)
        if math.prod(matrix.source_size) > MOST_CHOICES:
            raise NetError(f"the gradient of a maximum needs images of at most {MOST_CHOICES:,} pixels; train on crops")
        return [dy.apply(MaxUnpool(matrix.transposed()), choices)]


@dataclass(frozen=True)
class MaxUnpool(Op):
    """Adds each value to the pixel that a MaxPool chose for it. `matrix` is the transpose of the MaxPool's."""

    matrix: PixelMatrix = field(repr=False)

    def shape(self, dy: Shape, choices: Shape) -> Shape:
        return (*dy[:2], *self.matrix.target_size)

    def evaluate(self, dy: np.ndarray, choices: np.ndarray) -> np.ndarray:
        chosen = self.matrix.read(choices) == self.matrix.targets[:, None, None]
        return self.matrix.combine(np.add, 0.0, np.where(chosen, self.matrix.read(dy), 0))
