"""Pooling."""

from __future__ import annotations

import math
from typing import ClassVar, Literal

from flowlayers.layers import validation
from flowlayers.layers.call import Call
from flowlayers.layers.layer import Layer, Span, register
from flowlayers.layers.validation import Size
from flowlayers.tensor.image_ops import AxisWeights, MaxPool, PixelMatrix, Resample
from flowlayers.tensor.shapes import Shape
from flowlayers.tensor.tensor import Tensor


@register
class Pooling(Layer):
    """The maximum or average of each window of (N, C, H, W). `stride` defaults to `kernel`, which may be "global".

    With `rounding="ceil"` a last window may hang over the edge, as long as it starts inside the image. An average
    counts padding but not overhang. A maximum ignores both, and the first of equal values gets the gradient,
    or with `ties="all"` each of them.
    """

    kind: Literal["max", "average"]
    kernel: Size | Literal["global"]
    stride: Size | None = None
    pad: Size = 0
    rounding: Literal["floor", "ceil"] = "floor"
    ties: Literal["first", "all"] = "first"

    separable: ClassVar[tuple[int, ...]] = (0, 1)

    def shape(self, x: Shape) -> Shape:
        validation.one_of("kind", self.kind, "max", "average")
        validation.one_of("ties", self.ties, "first", "all")
        validation.one_of("rounding", self.rounding, "floor", "ceil")
        validation.images(x)
        size, kernel = (len(self._starts(0, x)), len(self._starts(1, x))), pooling_windows(self, x)[0]
        validation.window_reads(math.prod(size) * math.prod(map(min, kernel, x[2:])))
        return (*x[:2], *size)

    def forward(self, call: Call, x: Tensor) -> Tensor:
        return _pooled(x, self.kind, self._weights(0, x.shape), self._weights(1, x.shape), self.ties == "all")

    def reach(self, axis: int, span: Span, source: Shape, result: Shape) -> Span:
        kernel, stride, pad = (pair[axis] for pair in pooling_windows(self, source))
        return span[0] * stride - pad, span[1] * stride - pad + kernel - 1

    def _starts(self, axis: int, x: Shape) -> range:
        """Where the windows start along one axis."""
        size, (kernel, stride, pad) = x[2 + axis], (pair[axis] for pair in pooling_windows(self, x))
        validation.require(
            pad < (1 if self.kernel == "global" else kernel), f"pad {self.pad} is too wide for the kernel"
        )
        last = min(size + pad - kernel + (stride - 1 if self.rounding == "ceil" else 0), size - 1)
        validation.require(last >= -pad, f"a kernel of {self.kernel}, with pad {self.pad}, leaves no output")
        return range(-pad, last + 1, stride)

    def _weights(self, axis: int, x: Shape) -> list[dict[int, float]]:
        size, (kernel, _, pad) = x[2 + axis], (pair[axis] for pair in pooling_windows(self, x))
        return [
            dict.fromkeys(range(max(start, 0), min(start + kernel, size)), 1 / min(kernel, size + pad - start))
            for start in self._starts(axis, x)
        ]


@register
class AdaptivePooling(Layer):
    """The maximum or average of windows that bring (N, C, H, W) to `size`, whatever H and W are.

    Window i of n covers the rows from ⌊i·H / n⌋ to just before ⌈(i + 1)·H / n⌉, as in PyTorch.
    """

    kind: Literal["max", "average"]
    size: Size

    separable: ClassVar[tuple[int, ...]] = (0, 1)

    def shape(self, x: Shape) -> Shape:
        validation.one_of("kind", self.kind, "max", "average")
        validation.images(x)
        size = validation.pair("size", self.size)
        validation.window_reads((x[2] + size[0]) * (x[3] + size[1]))
        return (*x[:2], *size)

    def forward(self, call: Call, x: Tensor) -> Tensor:
        rows, columns = (
            [dict.fromkeys(window, 1 / len(window)) for window in self._windows(axis, x.shape)] for axis in (0, 1)
        )
        return _pooled(x, self.kind, rows, columns)

    def reach(self, axis: int, span: Span, source: Shape, result: Shape) -> Span:
        old, new = source[2 + axis], result[2 + axis]
        return span[0] * old // new, ((span[1] + 1) * old - 1) // new

    def _windows(self, axis: int, x: Shape) -> list[range]:
        old, new = x[2 + axis], validation.pair("size", self.size)[axis]
        return [range(index * old // new, ((index + 1) * old - 1) // new + 1) for index in range(new)]


def _pooled(x: Tensor, kind: str, rows: AxisWeights, columns: AxisWeights, all_ties: bool = False) -> Tensor:
    matrix = PixelMatrix.separable(x.shape[2:], rows, columns)
    if kind == "average":
        return x.astype(float).apply(Resample(matrix))
    pooled = x.astype(float).apply(MaxPool(matrix, all_ties=all_ties))
    return pooled.item_of(0, pooled.shape)


def pooling_windows(layer: Pooling, x: Shape) -> tuple[Shape, Shape, Shape]:
    """The kernel, the stride and the pad, each as (height, width)."""
    kernel = x[2:] if layer.kernel == "global" else validation.pair("kernel", layer.kernel)
    stride = kernel if layer.stride is None else validation.pair("stride", layer.stride)
    return kernel, stride, validation.pair("pad", layer.pad, 0)
