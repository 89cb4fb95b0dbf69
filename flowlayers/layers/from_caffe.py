"""Layers of Caffe and its forks that no public layer expresses. Model files can hold them, but they are not public."""

from __future__ import annotations

import math
from typing import Any, ClassVar

import numpy as np

from flowlayers.layers import validation
from flowlayers.layers.argmax import checked_top_k, largest_places
from flowlayers.layers.call import Call
from flowlayers.layers.elementwise import per_channel
from flowlayers.layers.layer import Layer, Learned, register
from flowlayers.layers.parameter import Constant, Slot
from flowlayers.layers.pooling import Pooling
from flowlayers.layers.resize import Resize
from flowlayers.layers.validation import Size
from flowlayers.tensor.image_ops import MOST_CHOICES, MaxPool, PixelMatrix, Resample
from flowlayers.tensor.shapes import Shape, resized
from flowlayers.tensor.tensor import Tensor, stop_gradient


@register
class CaffeArgMax(Layer):
    """The indices of the `top_k` largest values along `axis`, as floats, or the `values` there.

    Of equal values, the last wins. With no axis it searches each whole record, and gives (N, 1, top_k, 1, ...);
    `values` then adds a second channel.
    """

    axis: int | None = None
    top_k: int = 1
    values: bool = False

    def shape(self, x: Shape) -> Shape:
        if self.axis is None:
            validation.channels(x)
            return (x[0], 2 if self.values else 1, checked_top_k(self.top_k, math.prod(x[1:])), *(1,) * (len(x) - 3))
        axis = validation.axis_of(x, self.axis)
        return resized(x, axis, checked_top_k(self.top_k, x[axis]))

    def forward(self, call: Call, x: Any) -> Any:
        rows, axis = (x.reshape(len(x), 1, -1), 2) if self.axis is None else (x, self.axis % x.ndim)
        places = rows.shape[axis] - 1 - largest_places(np.flip(rows, axis), axis, self.top_k)
        parts = [] if self.values and self.axis is not None else [places.astype(float)]
        if self.values:
            parts.append(stop_gradient(np.take_along_axis(rows, places, axis)))
        return np.concatenate(parts, axis - 1 if len(parts) > 1 else axis).reshape(self.shape(x.shape))


@register
class Interp(Layer):
    """DeepLab's bilinear resizing, which lines up the corners.

    It first cuts `trim` pixels off the start and the end of both axes. A side of n then becomes that of `size` or of a
    second input, or else ⌊(n - 1) / shrink⌋·zoom + 1.
    """

    size: Size | None = None
    shrink: int = 1
    zoom: int = 1
    trim: tuple[int, int] = (0, 0)

    takes: ClassVar[tuple[int, int | None]] = (1, 2)
    separable: ClassVar[tuple[int, ...]] = (0, 1)

    def shape(self, x: Shape, like: Shape | None = None) -> Shape:
        validation.images(x)
        validation.images(like or x)
        sides = [side - sum(validation.pair("trim", self.trim, 0)) for side in x[2:]]
        validation.require(min(sides) > 0, f"has no pixels left once {self.trim} are cut off")
        shrink, zoom = validation.whole("shrink", self.shrink), validation.whole("zoom", self.zoom)
        size: Any = like[2:] if like else self.size or [(side - 1) // shrink * zoom + 1 for side in sides]
        return Resize(size).shape((*x[:2], *sides))

    def forward(self, call: Call, x: Tensor, like: Tensor | None = None) -> Tensor:
        height, width = self.shape(x.shape, None if like is None else like.shape)[2:]
        start, end = validation.pair("trim", self.trim, 0)
        inside = slice(start, -end or None)
        return Resize((height, width), align_corners=True).forward(call, x[:, :, inside, inside])


@register
class Normalize(Layer):
    """SSD's x / √(Σx² + epsilon)·weight[c]. The sum runs over each pixel's channels, or over the whole `record`."""

    record: bool = True
    shared: bool = True
    epsilon: float = 1e-10
    weight: Learned = True

    separable: ClassVar[tuple[int, ...]] = (0,)

    def shape(self, x: Shape) -> Shape:
        validation.not_negative("epsilon", self.epsilon)
        validation.channels(x)
        return x

    def slots(self, x: Shape) -> dict[str, Slot]:
        return {"weight": Slot((1 if self.shared else x[1],), Constant(1))}

    def forward(self, call: Call, x: Any, weight: Tensor) -> Any:
        return x / np.sqrt(self._total(x * x) + self.epsilon) * per_channel(weight, x)

    def curvature(self, call: Call, h: Tensor, x: Tensor, weight: Tensor) -> list[Tensor]:
        """For z = x / length, ∂zᵢ/∂xⱼ = (δᵢⱼ - zᵢzⱼ) / length."""
        squared_length, factor = self._total(x * x) + self.epsilon, per_channel(weight, x)
        shares, scaled = x * x / squared_length, h * factor * factor
        through = (scaled * (1 - 2 * shares) + shares * self._total(scaled * shares)) / squared_length
        return [through, (h * shares).sum_to(factor.shape).reshape(-1)]

    def _total(self, x: Tensor) -> Any:
        return x.sum(range(1, x.ndim) if self.record else 1, keepdims=True)


@register
class ShuffleChannel(Layer):
    """ShuffleNet's mixing: the channels are cut into `groups` runs, and then taken from each run in turn."""

    groups: int

    separable: ClassVar[tuple[int, ...]] = (0,)

    def shape(self, x: Shape) -> Shape:
        channels, groups = validation.channels(x), validation.whole("groups", self.groups)
        validation.require(channels % groups == 0, f"cannot cut {channels} channels into {groups} equal groups")
        return x

    def forward(self, call: Call, x: Tensor) -> Any:
        return x.reshape(len(x), self.groups, -1, *x.shape[2:]).swapaxes(1, 2).reshape(x.shape)


@register
class PoolingMask(Pooling):
    """For each window of a max pooling: row·width + column of its first maximum, as a float."""

    def shape(self, x: Shape) -> Shape:
        result = super().shape(x)
        validation.require(self.kind == "max", "only max pooling has a mask")
        validation.whole("the number of pixels", math.prod(x[2:]), most=MOST_CHOICES)
        return result

    def forward(self, call: Call, x: Tensor) -> Any:
        matrix = PixelMatrix.separable(x.shape[2:], self._weights(0, x.shape), self._weights(1, x.shape))
        pooled = x.astype(float).apply(MaxPool(matrix))
        return stop_gradient(pooled.item_of(1, pooled.shape))


@register
class Unpool(Layer):
    """SegNet's upsampling: each value goes to the pixel that a PoolingMask names, and the other pixels are 0.

    The inputs are the values, the mask and what was pooled, which gives the size. `stride` and `pad` are those of the
    pooling, whose windows must not overlap.
    """

    stride: Size
    pad: Size = 0

    takes: ClassVar[tuple[int, int | None]] = (3, 3)
    separable: ClassVar[tuple[int, ...]] = (0, 1)

    def shape(self, x: Shape, mask: Shape, like: Shape) -> Shape:
        validation.pair("stride", self.stride)
        validation.pair("pad", self.pad, 0)
        validation.images(x)
        validation.images(like)
        validation.require(x == mask, "expects values and a mask of the same shape")
        return (*x[:2], *like[2:])

    def forward(self, call: Call, x: Tensor, mask: Tensor, like: Tensor) -> Any:
        size, strides, pads = (
            like.shape[2:],
            validation.pair("stride", self.stride),
            validation.pair("pad", self.pad, 0),
        )
        rows, columns = (
            [{min((pixel + pad) // stride, windows - 1): 1.0} for pixel in range(side)]
            for side, stride, pad, windows in zip(size, strides, pads, x.shape[2:], strict=True)
        )
        spread = Resample(PixelMatrix.separable(x.shape[2:], rows, columns))
        is_chosen = mask.astype(float).apply(spread) == np.arange(math.prod(size)).reshape(size)
        return np.where(is_chosen, x.astype(float).apply(spread), 0)
