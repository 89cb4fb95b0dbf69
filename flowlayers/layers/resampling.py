"""Layers that change the size of images without learning."""

from __future__ import annotations

import math
from typing import ClassVar, Literal

import numpy as np

from flowlayers.layers import checks
from flowlayers.layers.call import Call
from flowlayers.layers.checks import Size
from flowlayers.layers.layer import Layer, Span, register
from flowlayers.tensor.pixels import Line, Links, zero_padded
from flowlayers.tensor.shapes import Shape
from flowlayers.tensor.tensor import Tensor


class _Resampling(Layer):
    """Each output pixel is a fixed mix of input pixels."""

    separable: ClassVar[tuple[int, ...]] = (0, 1)

    def _length(self, axis: int, size: int) -> int:
        """The output's size along one axis. It also checks the settings."""
        raise NotImplementedError

    def _line(self, axis: int, size: int) -> Line:
        raise NotImplementedError

    def shape(self, x: Shape) -> Shape:
        checks.images(x)
        return (*x[:2], self._length(0, x[2]), self._length(1, x[3]))

    def forward(self, call: Call, x: Tensor) -> Tensor:
        return self._links(x).sum(x)

    def backward(self, call: Call, dy: Tensor, x: Tensor) -> Tensor:
        return self._links(x).transposed().sum(dy)

    def curvature(self, call: Call, h: Tensor, x: Tensor) -> Tensor:
        return self._links(x).squared().transposed().sum(h)

    def _links(self, x: Tensor) -> Links:
        return Links.separable(x.shape[2:], self._line(0, x.shape[2]), self._line(1, x.shape[3]))


@register
class Upsample(_Resampling):
    """Enlarges images `factor` times. Bilinear weights go by pixel centres, and the edge pixel extends outwards."""

    factor: Size = 2
    mode: Literal["nearest", "bilinear"] = "nearest"

    def _length(self, axis: int, size: int) -> int:
        checks.one_of("mode", self.mode, "nearest", "bilinear")
        return size * checks.pair("factor", self.factor)[axis]

    def _line(self, axis: int, size: int) -> Line:
        factor = checks.pair("factor", self.factor)[axis]
        if self.mode == "nearest":
            return [{position // factor: 1.0} for position in range(size * factor)]
        places = np.clip((np.arange(size * factor) + 0.5) / factor - 0.5, 0, size - 1)
        return [{near: 1 - abs(place - near) for near in (math.floor(place), math.ceil(place))} for place in places]

    def reach(self, axis: int, span: Span, source: Shape, result: Shape) -> Span:
        factor = checks.pair("factor", self.factor)[axis]
        if self.mode == "nearest":
            return span[0] // factor, span[1] // factor
        return math.floor((span[0] + 0.5) / factor - 0.5), math.ceil((span[1] + 0.5) / factor - 0.5)


@register
class Pad(_Resampling):
    """A border of zeros, or a mirror image that repeats the edge pixel.

    Give `sides`, as one number or (top, bottom, left, right), or else `same`: the kernel whose output is to keep the
    size. An even kernel gets one less at the bottom and on the right.
    """

    sides: int | tuple[int, int, int, int] | None = None
    mode: Literal["zero", "mirror"] = "zero"
    same: Size | None = None

    def _length(self, axis: int, size: int) -> int:
        checks.one_of("mode", self.mode, "zero", "mirror")
        return size + sum(self._widths(axis))

    def _line(self, axis: int, size: int) -> Line:
        widths = self._widths(axis)
        if self.mode == "mirror":
            return [{int(source): 1.0} for source in np.pad(np.arange(size), widths, "symmetric")]
        return [{source: 1.0} if 0 <= source < size else {} for source in range(-widths[0], size + widths[1])]

    def reach(self, axis: int, span: Span, source: Shape, result: Shape) -> Span:
        return span[0] - self._widths(axis)[0], span[1] - self._widths(axis)[0]

    def _widths(self, axis: int) -> tuple[int, int]:
        checks.require((self.sides is None) != (self.same is None), "takes either sides or same")
        if self.same is not None:
            kernel = checks.pair("same", self.same)[axis]
            return kernel // 2, (kernel - 1) // 2
        sides = np.ravel(self.sides if np.ndim(self.sides) else [self.sides] * 4).tolist()  # type: ignore[arg-type]
        checks.require(len(sides) == 4, f"sides must be one number or (top, bottom, left, right), not {self.sides}")
        return checks.pair("sides", sides[2 * axis : 2 * axis + 2], 0)


@register
class Crop(Layer):
    """Cuts images to `size`, or to the size of a second input, from `offset` (top, left) or else from the centre."""

    size: Size | None = None
    offset: Size | None = None

    takes: ClassVar[tuple[int, int | None]] = (1, 2)
    separable: ClassVar[tuple[int, ...]] = (0, 1)

    def shape(self, x: Shape, like: Shape | None = None) -> Shape:
        checks.require((self.size is None) != (like is None), "takes either a size or a second input")
        checks.images(x)
        checks.images(like or x)
        size = like[2:] if like else checks.pair("size", self.size)
        fits = all(
            0 <= start <= whole - part for start, whole, part in zip(self._corner(x, size), x[2:], size, strict=True)
        )
        checks.require(fits, f"cannot cut {size[0]}x{size[1]} at {self.offset or 'the centre'}")
        return (*x[:2], *size)

    def forward(self, call: Call, x: Tensor, like: Tensor | None = None) -> Tensor:
        height, width = size = self.shape(x.shape, None if like is None else like.shape)[2:]
        top, left = self._corner(x.shape, size)
        return x[:, :, top : top + height, left : left + width]

    def backward(self, call: Call, dy: Tensor, x: Tensor, like: object = None) -> Tensor:
        top, left = self._corner(x.shape, dy.shape[2:])
        return zero_padded(dy, top, x.shape[2] - dy.shape[2] - top, left, x.shape[3] - dy.shape[3] - left)

    curvature = backward

    def reach(self, axis: int, span: Span, source: Shape, result: Shape) -> Span:
        start = self._corner(source, result[2:])[axis]
        return span[0] + start, span[1] + start

    def _corner(self, x: Shape, size: Shape) -> tuple[int, int]:
        if self.offset is not None:
            return checks.pair("offset", self.offset, 0)
        return (x[2] - size[0]) // 2, (x[3] - size[1]) // 2
