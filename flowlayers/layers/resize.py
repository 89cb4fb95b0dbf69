"""Interpolation of images to any size."""

from __future__ import annotations

import collections
import math
from collections.abc import Sequence
from typing import ClassVar, Literal

import numpy as np

from flowlayers.layers import validation
from flowlayers.layers.call import Call
from flowlayers.layers.layer import Layer, Span, register
from flowlayers.layers.validation import Size
from flowlayers.tensor.image_ops import PixelMatrix, Resample
from flowlayers.tensor.shapes import Shape
from flowlayers.tensor.tensor import Tensor

_RADIUS = {"nearest": 0.5, "bilinear": 1, "bicubic": 2}
"""How many pixels each filter reaches to either side."""


@register
class Resize(Layer):
    """Interpolates images to `size`, to ⌊`scale`·their own size⌋, or to the size of a second input, as PyTorch does.

    `align_corners` lines up the centres of the corner pixels, and not their outer edges. `antialias` widens the filter
    where an image shrinks, as Pillow does.
    """

    size: Size | None = None
    scale: float | tuple[float, float] | None = None
    mode: Literal["bilinear", "bicubic", "nearest"] = "bilinear"
    align_corners: bool = False
    antialias: bool = False

    takes: ClassVar[tuple[int, int | None]] = (1, 2)
    separable: ClassVar[tuple[int, ...]] = (0, 1)

    def shape(self, x: Shape, like: Shape | None = None) -> Shape:
        validation.one_of("mode", self.mode, "bilinear", "bicubic", "nearest")
        validation.flag("align_corners", False if self.align_corners is None else self.align_corners)
        validation.flag("antialias", self.antialias)
        is_plain = not (self.align_corners or self.antialias)
        validation.require(is_plain or self.mode != "nearest", "align_corners and antialias do not apply to 'nearest'")
        given = sum(each is not None for each in (self.size, self.scale, like))
        validation.require(given == 1, "takes one of a size, a scale and a second input")
        validation.images(x)
        if like is not None:
            validation.images(like)
            size = like[2:]
        elif self.size is not None:
            size = validation.pair("size", self.size)
        else:
            size = tuple(math.floor(side * scale) for side, scale in zip(x[2:], self._scales(), strict=True))
            validation.require(min(size) > 0, f"a scale of {self.scale} leaves no output")
        spans = (max(old, new) if self.antialias else new for old, new in zip(x[2:], size, strict=True))
        validation.window_reads(math.prod(spans) * round(2 * _RADIUS[self.mode]) ** 2)
        return (*x[:2], *size)

    def forward(self, call: Call, x: Tensor, like: Tensor | None = None) -> Tensor:
        result = self.shape(x.shape, None if like is None else like.shape)
        rows, columns = (self._weights(axis, x.shape[2 + axis], result[2 + axis]) for axis in (0, 1))
        return x.astype(float).apply(Resample(PixelMatrix.separable(x.shape[2:], rows, columns)))

    def reach(self, axis: int, span: Span, source: Shape, result: Shape) -> Span:
        weights = self._weights(axis, source[2 + axis], result[2 + axis])
        first, last = (min(max(place, 0), len(weights) - 1) for place in span)
        read = [pixel for taps in weights[first : last + 1] for pixel in taps]
        return min(read), max(read)

    def _scales(self) -> list[float]:
        both = list(self.scale) if isinstance(self.scale, Sequence) else [self.scale, self.scale]
        validation.require(len(both) == 2, f"scale must be one number or (height, width), but is {self.scale!r}")
        return [validation.positive("scale", scale) for scale in both]

    def _weights(self, axis: int, old: int, new: int) -> list[dict[int, float]]:
        """For each of the `new` positions along one axis: the weights of the `old` ones."""
        if self.align_corners:
            step = (old - 1) / (new - 1) if new > 1 else 0.0
        elif self.scale is None or self._ignores_scale(old, new):
            step = old / new
        else:
            step = 1 / self._scales()[axis]
        if self.mode == "nearest":
            # PyTorch finds these in float32, which decides the cases that fall on the edge between two pixels.
            places = np.arange(new, dtype=np.float32) * np.float32(step)
            return [{min(int(place), old - 1): 1.0} for place in places]
        if self.antialias:
            return [self._widened_taps((index + 0.5) * step - 0.5, max(step, 1), old) for index in range(new)]
        shift = 0 if self.align_corners else 0.5
        return [self._taps((index + shift) * step - shift, old) for index in range(new)]

    def _ignores_scale(self, old: int, new: int) -> bool:
        """PyTorch has short cuts for a side that keeps its length or doubles, even if the scale is a little larger."""
        if self.mode == "nearest":
            return new in (old, 2 * old)
        return new == old and (self.mode == "bilinear" or self.antialias)

    def _taps(self, centre: float, size: int) -> dict[int, float]:
        """The edge pixel stands in for those beyond it."""
        taps: dict[int, float] = collections.defaultdict(float)
        for pixel in _within(centre, _RADIUS[self.mode]):
            if weight := self._filter(abs(pixel - centre), sharpness=0.75):
                taps[min(max(pixel, 0), size - 1)] += weight
        return taps

    def _widened_taps(self, centre: float, width: float, size: int) -> dict[int, float]:
        """Pixels beyond the edge are left out, and the weights of the others are scaled to a sum of 1."""
        pixels = (pixel for pixel in _within(centre, _RADIUS[self.mode] * width) if 0 <= pixel < size)
        taps = {pixel: self._filter(abs(pixel - centre) / width, sharpness=0.5) for pixel in pixels}
        total = sum(taps.values())
        return {pixel: weight / total for pixel, weight in taps.items() if weight}

    def _filter(self, distance: float, sharpness: float) -> float:
        """A triangle, or Keys' cubic with a = -sharpness."""
        if self.mode == "bilinear":
            return 1 - distance
        if distance <= 1:
            return (distance - 1) * ((2 - sharpness) * distance**2 - distance - 1)
        return -sharpness * (distance - 1) * (distance - 2) ** 2


def _within(centre: float, radius: float) -> range:
    return range(math.ceil(centre - radius), math.floor(centre + radius) + 1)
