"""Layers that change the size of images without learning."""

from __future__ import annotations

import math
from typing import Any, ClassVar, Literal

import numpy as np

from flowlayers.layers import validation
from flowlayers.layers.call import Call
from flowlayers.layers.layer import Layer, Span, register
from flowlayers.layers.validation import Size
from flowlayers.tensor.image_ops import AxisWeights, PixelMatrix, Resample
from flowlayers.tensor.shapes import Shape
from flowlayers.tensor.tensor import Tensor


@register
class Upsample(Layer):
    """Enlarges images `factor` times. Bilinear weights go by pixel centres, and the edge pixel extends outwards."""

    factor: Size = 2
    mode: Literal["nearest", "bilinear"] = "nearest"

    separable: ClassVar[tuple[int, ...]] = (0, 1)

    def shape(self, x: Shape) -> Shape:
        validation.images(x)
        validation.one_of("mode", self.mode, "nearest", "bilinear")
        down, across = validation.pair("factor", self.factor)
        return (*x[:2], x[2] * down, x[3] * across)

    def forward(self, call: Call, x: Tensor) -> Tensor:
        rows, columns = map(self._weights, x.shape[2:], validation.pair("factor", self.factor))
        return x.astype(float).apply(Resample(PixelMatrix.separable(x.shape[2:], rows, columns)))

    def _weights(self, size: int, factor: int) -> AxisWeights:
        if self.mode == "nearest":
            return [{position // factor: 1.0} for position in range(size * factor)]
        places = np.clip((np.arange(size * factor) + 0.5) / factor - 0.5, 0, size - 1)
        return [{near: 1 - abs(place - near) for near in (math.floor(place), math.ceil(place))} for place in places]

    def reach(self, axis: int, span: Span, source: Shape, result: Shape) -> Span:
        factor = validation.pair("factor", self.factor)[axis]
        if self.mode == "nearest":
            return span[0] // factor, span[1] // factor
        return math.floor((span[0] + 0.5) / factor - 0.5), math.ceil((span[1] + 0.5) / factor - 0.5)


@register
class Pad(Layer):
    """A border of zeros, or a mirror image that repeats the edge pixel.

    Give `sides`, as one number or (top, bottom, left, right), or else `same`: the kernel whose output is to keep the
    size. An even kernel gets one less at the bottom and on the right.
    """

    sides: int | tuple[int, int, int, int] | None = None
    mode: Literal["zero", "mirror"] = "zero"
    same: Size | None = None

    separable: ClassVar[tuple[int, ...]] = (0, 1)

    def shape(self, x: Shape) -> Shape:
        validation.images(x)
        validation.one_of("mode", self.mode, "zero", "mirror")
        return (*x[:2], *(x[2 + axis] + sum(pad_widths(self, axis)) for axis in (0, 1)))

    def forward(self, call: Call, x: Any) -> Any:
        widths = [pad_widths(self, axis) for axis in (0, 1)]
        if self.mode == "zero":
            return np.pad(x, [(0, 0), (0, 0), *widths])
        rows, columns = (
            [{int(source): 1.0} for source in np.pad(np.arange(size), pair, "symmetric")]
            for size, pair in zip(x.shape[2:], widths, strict=True)
        )
        return x.astype(float).apply(Resample(PixelMatrix.separable(x.shape[2:], rows, columns)))

    def reach(self, axis: int, span: Span, source: Shape, result: Shape) -> Span:
        return span[0] - pad_widths(self, axis)[0], span[1] - pad_widths(self, axis)[0]


def pad_widths(layer: Pad, axis: int) -> tuple[int, int]:
    """The border before and after the rows (`axis` 0) or the columns (1)."""
    validation.require((layer.sides is None) != (layer.same is None), "takes either sides or same")
    if layer.same is not None:
        kernel = validation.pair("same", layer.same)[axis]
        return kernel // 2, (kernel - 1) // 2
    sides = np.ravel(layer.sides if np.ndim(layer.sides) else [layer.sides] * 4).tolist()  # type: ignore[arg-type]
    validation.require(len(sides) == 4, f"sides must be one number or (top, bottom, left, right), not {layer.sides}")
    return validation.pair("sides", sides[2 * axis : 2 * axis + 2], 0)


@register
class Crop(Layer):
    """Cuts images to `size`, or to the size of a second input, from `offset` (top, left) or else from the centre."""

    size: Size | None = None
    offset: Size | None = None

    takes: ClassVar[tuple[int, int | None]] = (1, 2)
    separable: ClassVar[tuple[int, ...]] = (0, 1)

    def shape(self, x: Shape, like: Shape | None = None) -> Shape:
        validation.require((self.size is None) != (like is None), "takes either a size or a second input")
        validation.images(x)
        validation.images(like or x)
        size = like[2:] if like else validation.pair("size", self.size)
        fits = all(
            0 <= start <= whole - part for start, whole, part in zip(self._corner(x, size), x[2:], size, strict=True)
        )
        validation.require(fits, f"cannot cut {size[0]}x{size[1]} at {self.offset or 'the centre'}")
        return (*x[:2], *size)

    def forward(self, call: Call, x: Tensor, like: Tensor | None = None) -> Tensor:
        height, width = size = self.shape(x.shape, None if like is None else like.shape)[2:]
        top, left = self._corner(x.shape, size)
        return x[:, :, top : top + height, left : left + width]

    def reach(self, axis: int, span: Span, source: Shape, result: Shape) -> Span:
        start = self._corner(source, result[2:])[axis]
        return span[0] + start, span[1] + start

    def _corner(self, x: Shape, size: Shape) -> tuple[int, int]:
        if self.offset is not None:
            return validation.pair("offset", self.offset, 0)
        return (x[2] - size[0]) // 2, (x[3] - size[1]) // 2
