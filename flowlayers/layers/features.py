"""Two layers on feature maps: sums over groups of channels, and a short memory for detection in video."""

from __future__ import annotations

from typing import Any, ClassVar

import numpy as np

from flowlayers.layers import validation
from flowlayers.layers.call import Call
from flowlayers.layers.layer import Layer, register
from flowlayers.tensor.shapes import Shape
from flowlayers.tensor.tensor import Tensor


@register
class FeatureSum(Layer):
    """Each channel becomes the sum, or the `mean`, of its group.

    Groups are runs of max(2, int(C·split)) channels; the last may be shorter.
    """

    split: float = 1.0
    mean: bool = False

    separable: ClassVar[tuple[int, ...]] = (0,)

    def shape(self, x: Shape) -> Shape:
        validation.require(0 < self.split <= 1, f"split must be above 0 and at most 1, but is {self.split}")
        validation.channels(x)
        return x

    def forward(self, call: Call, x: Tensor) -> Any:
        count, parts = x.shape[1], []
        group = max(2, int(count * self.split))
        whole = count - count % group
        for channels, size in ((x[:, :whole], group), (x[:, whole:], count - whole)):
            if channels.size:
                groups = channels.reshape(x.shape[0], -1, size, *x.shape[2:])
                parts.append((groups.mean(2) if self.mean else groups.sum(2)).repeat(size, 1))
        return np.concatenate(parts, 1)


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
        validation.images(x)
        validation.require(
            validation.is_whole(self.drift), f"drift must be a whole number of cells, but is {self.drift!r}"
        )
        validation.require(len(boxes) == 3 and (boxes[0], boxes[2]) == (x[0], 4), "expects boxes (N, K, 4)")
        return x

    def forward(self, call: Call, x: Any, boxes: Tensor) -> Tensor:
        if call.training:
            return x
        frame, older = (call.memory(key, x.shape, -np.inf) for key in ("frame", "older"))
        top, left, height, width = (boxes[:, :, k, None, None] for k in range(4))
        row, column = np.arange(x.shape[2])[:, None], np.arange(x.shape[3])
        inside = (top <= row) & (top + height > row) & (left <= column) & (left + width > column)
        recent = self._drifted(np.where(inside.any(1, keepdims=True), frame, -np.inf))
        remembered = np.maximum(recent, self._drifted(older))
        frame[:], older[:] = x, recent
        return np.where((remembered > x) | np.isnan(remembered), remembered, x)

    def _drifted(self, features: Any) -> Any:
        width = features.shape[3]
        shift = max(-width, min(width, self.drift))
        kept = features[..., max(-shift, 0) : width - max(shift, 0)]
        return np.pad(kept, ((0, 0), (0, 0), (0, 0), (max(shift, 0), max(-shift, 0))), constant_values=-np.inf)
