"""Layers that change the size of images without learning."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY
from typing import Any, ClassVar, Literal

import numpy as np

from flowlayers.layers import validation
from flowlayers.layers.call import Call
from flowlayers.layers.extended import Extended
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
class Crop(Extended):
    """Cuts images to `size`, or to the size of a second input, from `offset` (top, left) or else from the centre.

    With another `axis`, all the axes from that one on are cut. `size` and `offset` are one number, or one for each.
    """

    size: int | tuple[int, ...] | None = None
    offset: int | tuple[int, ...] | None = None
    _: KW_ONLY
    axis: int = 2

    takes: ClassVar[tuple[int, int | None]] = (1, 2)
    separable: ClassVar[tuple[int, ...]] = (0, 1)
    _added: ClassVar[Mapping[str, Any]] = {"axis": 2}

    def shape(self, x: Shape, like: Shape | None = None) -> Shape:
        validation.require((self.size is None) != (like is None), "takes either a size or a second input")
        validation.require(like is None or len(like) == len(x), "expects inputs with the same number of axes")
        first = validation.axis_of(x, self._setting("axis"))
        size = like[first:] if like else _for_each_axis("size", self.size, len(x) - first, least=1)
        result = (*x[:first], *size)
        fits = all(0 <= start <= x[axis] - result[axis] for axis, start in enumerate(self._corner(x, result)))
        place = "the centre" if self.offset is None else self.offset
        validation.require(fits, f"cannot cut {'x'.join(map(str, size))} at {place}")
        return result

    def forward(self, call: Call, x: Tensor, like: Tensor | None = None) -> Tensor:
        result = self.shape(x.shape, None if like is None else like.shape)
        corner = self._corner(x.shape, result)
        return x[tuple(slice(start, start + size) for start, size in zip(corner, result, strict=True))]

    def reach(self, axis: int, span: Span, source: Shape, result: Shape) -> Span:
        start = self._corner(source, result)[2 + axis]
        return span[0] + start, span[1] + start

    def _corner(self, x: Shape, result: Shape) -> Shape:
        """Where the result starts, along every axis."""
        if self.offset is None:
            return tuple((whole - part) // 2 for whole, part in zip(x, result, strict=True))
        first = self._setting("axis") % len(x)
        return (0,) * first + _for_each_axis("offset", self.offset, len(x) - first, least=0)


def _for_each_axis(name: str, value: Any, count: int, least: int) -> Shape:
    values = value if isinstance(value, Sequence) else (value,) * count
    validation.require(
        len(values) == count, f"{name} must be one number, or {count} for the axes cut, but is {value!r}"
    )
    return tuple(validation.whole(name, each, least) for each in values)
