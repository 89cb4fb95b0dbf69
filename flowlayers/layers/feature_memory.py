"""A short memory of features, for detection in video."""

from __future__ import annotations

from typing import Any, ClassVar

import numpy as np

from flowlayers.layers import checks
from flowlayers.layers.call import Call
from flowlayers.layers.layer import Layer, register
from flowlayers.tensor.shapes import Shape
from flowlayers.tensor.tensor import Tensor


@register
class FeatureMemory(Layer):
    """The maximum of this frame's features (N, C, H, W) and those remembered from the last two frames.

    The second input (N, K, 4) holds the boxes that the caller found in the frame before, as (top, left, height, width)
    in cells of the feature map; a box of zeros is none. Only what lay inside them is remembered, and it moves `drift`
    cells to the right with each frame. Row n of each batch continues video n. In training nothing is remembered.
    """

    drift: int = 0

    takes: ClassVar[tuple[int, int | None]] = (2, 2)
    separable: ClassVar[tuple[int, ...]] = (0,)

    def shape(self, x: Shape, boxes: Shape) -> Shape:
        checks.images(x)
        checks.require(checks.is_whole(self.drift), f"drift must be a whole number of cells, but is {self.drift!r}")
        checks.require(len(boxes) == 3 and (boxes[0], boxes[2]) == (x[0], 4), "expects boxes (N, K, 4)")
        return x

    def forward(self, call: Call, x: Any, boxes: Tensor) -> Tensor:
        if call.training:
            return x
        frame: Any
        frame, older = (call.memory(key, x.shape, -np.inf) for key in ("frame", "older"))
        top, left, height, width = (boxes[:, :, k].reshape(*boxes.shape[:2], 1, 1) for k in range(4))
        row, column = np.arange(x.shape[2])[:, None], np.arange(x.shape[3])
        inside = (top <= row) & (top + height > row) & (left <= column) & (left + width > column)
        recent = self._drifted(np.where(inside.max(1, keepdims=True) > 0, frame, -np.inf))
        y: Any = np.maximum(x, np.maximum(recent, self._drifted(older)))
        y.stored()
        call.program.assign((frame, x), (older, recent))
        return y

    def backward(self, call: Call, dy: Any, x: Any, boxes: Tensor) -> Any:
        return dy if call.training else np.where(call.output > x, 0, dy)

    curvature = backward

    def _drifted(self, features: Any) -> Any:
        moved, width = features.program.empty(features.shape), features.shape[3]
        shift = max(-width, min(width, self.drift))
        moved[:] = -np.inf
        kept = features.along(3, max(-shift, 0), width - max(shift, 0))
        moved.along(3, max(shift, 0), width + min(shift, 0))[:] = kept
        return moved
