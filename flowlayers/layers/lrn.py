"""Local response normalisation."""

from __future__ import annotations

import functools
import math
import operator
from typing import Any, ClassVar, Literal

import numpy as np

from flowlayers.layers import validation
from flowlayers.layers.call import Call
from flowlayers.layers.layer import Layer, Span, register
from flowlayers.tensor.image_ops import PixelMatrix, Resample
from flowlayers.tensor.shapes import Shape
from flowlayers.tensor.tensor import Tensor


@register
class LRN(Layer):
    """x·(k + alpha·mean of x²)^-beta, over `size` channels ("across") or `size` by `size` pixels ("within").

    The window is centred, and counts zeros past the edge.
    """

    size: int = 5
    alpha: float = 1.0
    beta: float = 0.75
    k: float = 1.0
    region: Literal["across", "within"] = "across"

    separable: ClassVar[tuple[int, ...]] = (0,)

    def shape(self, x: Shape) -> Shape:
        validation.one_of("region", self.region, "across", "within")
        validation.require(validation.whole("size", self.size) % 2 == 1, f"size must be odd, but is {self.size}")
        validation.require(self.k > 0 and self.alpha >= 0, "k must be above 0, and alpha at least 0")
        validation.images(x)
        if self.region == "within":
            validation.window_reads(math.prod(side * min(self.size, side) for side in x[2:]))
        return x

    def forward(self, call: Call, x: Tensor) -> Tensor:
        base = call.saved["base"] = self.k + self._gain * self._around(x * x)
        return x * base**-self.beta

    def curvature(self, call: Call, h: Tensor, x: Tensor) -> Tensor:
        """∂yᵢ/∂xⱼ = δᵢⱼ·directᵢ - indirectᵢ·xⱼ, for j in the window of i."""
        base = call.saved["base"]
        direct, indirect = base**-self.beta, 2 * self.beta * self._gain * call.output / base
        return h * direct * (direct - 2 * indirect * x) + x * x * self._around(h * indirect * indirect)

    def reach(self, axis: int, span: Span, source: Shape, result: Shape) -> Span:
        margin = self.size // 2 if self.region == "within" else 0
        return span[0] - margin, span[1] + margin

    @property
    def _gain(self) -> float:
        return self.alpha / (self.size if self.region == "across" else self.size**2)

    def _around(self, x: Any) -> Any:
        margin, count = self.size // 2, x.shape[1]
        if self.region == "within":
            rows, columns = (
                [dict.fromkeys(range(max(at - margin, 0), min(at + margin + 1, side)), 1.0) for at in range(side)]
                for side in x.shape[2:]
            )
            return x.astype(float).apply(Resample(PixelMatrix.separable(x.shape[2:], rows, columns)))
        margin = min(margin, count - 1)  # Any more of the window holds only zeros.
        padded = np.pad(x, ((0, 0), (margin, margin), (0, 0), (0, 0)))
        return functools.reduce(operator.add, (padded[:, shift : shift + count] for shift in range(2 * margin + 1)))
