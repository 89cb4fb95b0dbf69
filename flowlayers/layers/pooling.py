"""Pooling."""

from __future__ import annotations

import math
from typing import ClassVar, Literal

from flowlayers.layers import checks
from flowlayers.layers.call import Call
from flowlayers.layers.checks import Size
from flowlayers.layers.layer import Layer, Span, register
from flowlayers.tensor.pixels import Links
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
        checks.one_of("kind", self.kind, "max", "average")
        checks.one_of("ties", self.ties, "first", "all")
        checks.one_of("rounding", self.rounding, "floor", "ceil")
        checks.images(x)
        size, kernel = (len(self._starts(0, x)), len(self._starts(1, x))), self._windows(x)[0]
        checks.window_reads(math.prod(size) * math.prod(map(min, kernel, x[2:])))
        return (*x[:2], *size)

    def forward(self, call: Call, x: Tensor) -> Tensor:
        links = call.saved["links"] = Links.separable(x.shape[2:], self._line(0, x.shape), self._line(1, x.shape))
        if self.kind == "average":
            return links.sum(x)
        y, call.saved["choices"] = links.maximum(x)
        return y

    def backward(self, call: Call, dy: Tensor, x: Tensor) -> Tensor:
        links = call.saved["links"]
        if self.kind == "average":
            return links.transposed().sum(dy)
        if self.ties == "first":
            return links.return_to_chosen(dy, call.saved["choices"])
        unfold, spread = self._unfolding(x.shape)
        return unfold.transposed().sum(spread.sum(dy) * (unfold.sum(x) == spread.sum(call.output)))

    def curvature(self, call: Call, h: Tensor, x: Tensor) -> Tensor:
        return self.backward(call, h, x) if self.kind == "max" else call.saved["links"].squared().transposed().sum(h)

    def reach(self, axis: int, span: Span, source: Shape, result: Shape) -> Span:
        kernel, stride, pad = (pair[axis] for pair in self._windows(source))
        return span[0] * stride - pad, span[1] * stride - pad + kernel - 1

    def _unfolding(self, x: Shape) -> tuple[Links, Links]:
        """Links to a picture of all windows side by side: from the input, and from the output."""
        lines = [self._line(axis, x) for axis in (0, 1)]
        inputs = ([{source: 1.0} for window in line for source in window] for line in lines)
        outputs = ([{place: 1.0} for place, window in enumerate(line) for _ in window] for line in lines)
        return Links.separable(x[2:], *inputs), Links.separable(tuple(map(len, lines)), *outputs)

    def _windows(self, x: Shape) -> tuple[Shape, Shape, Shape]:
        """The kernel, the stride and the pad, each as (height, width)."""
        kernel = x[2:] if self.kernel == "global" else checks.pair("kernel", self.kernel)
        stride = kernel if self.stride is None else checks.pair("stride", self.stride)
        return kernel, stride, checks.pair("pad", self.pad, 0)

    def _starts(self, axis: int, x: Shape) -> range:
        """Where the windows start along one axis."""
        size, (kernel, stride, pad) = x[2 + axis], (pair[axis] for pair in self._windows(x))
        checks.require(pad < (1 if self.kernel == "global" else kernel), f"pad {self.pad} is too wide for the kernel")
        last = min(size + pad - kernel + (stride - 1) * (self.rounding == "ceil"), size - 1)
        checks.require(last >= -pad, f"a kernel of {self.kernel}, with pad {self.pad}, leaves no output")
        return range(-pad, last + 1, stride)

    def _line(self, axis: int, x: Shape) -> list[dict[int, float]]:
        size, (kernel, _, pad) = x[2 + axis], (pair[axis] for pair in self._windows(x))
        return [
            dict.fromkeys(range(max(start, 0), min(start + kernel, size)), 1 / min(kernel, size + pad - start))
            for start in self._starts(axis, x)
        ]
