"""Layers that fine-tuning needs. Model files can hold them, but they are not public."""

from __future__ import annotations

from typing import Any, ClassVar

import numpy as np

from flowlayers.layers import validation
from flowlayers.layers.call import Call
from flowlayers.layers.layer import Layer, register
from flowlayers.layers.loss import Loss, divisor
from flowlayers.layers.losses import check_alike, huber
from flowlayers.tensor.shapes import FLOAT, Shape
from flowlayers.tensor.tensor import as_tensor


@register
class Mirror(Layer):
    """Flips images (N, C, H, W) left to right."""

    separable: ClassVar[tuple[int, ...]] = (0, 1)

    def shape(self, x: Shape) -> Shape:
        validation.images(x)
        return x

    def forward(self, call: Call, x: Any) -> Any:
        return np.flip(x, 3)


@register
class StandardisedLoss(Loss):
    """The mean Huber loss of (a - b) / deviations, for rows (N, K). So columns count alike, whatever their units."""

    deviations: tuple[float, ...]

    separable: ClassVar[tuple[int, ...]] = (0,)

    def shape(self, a: Shape, b: Shape) -> Shape:
        check_alike(a, b)
        validation.require(a[1:] == (len(self.deviations),), f"expects rows of {len(self.deviations)} numbers")
        for deviation in self.deviations:
            validation.positive("each of deviations", deviation)
        return ()

    def value(self, call: Call, a: Any, b: Any) -> Any:
        terms = huber((a - b.reshape(a.shape).astype(float)) / as_tensor(self.deviations, FLOAT), 1)
        return terms.sum() / divisor(call, "all", np.ones_like(terms))
