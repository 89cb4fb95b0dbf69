"""The two layers that end an SSD detector. Nets that are read from Caffe use them; they are not public.

A box is (left, top, right, bottom), in shares of the image's width and height.
"""

from __future__ import annotations

import math
from typing import Any, ClassVar, Literal

import numpy as np

from flowlayers.layers import validation
from flowlayers.layers.call import Call
from flowlayers.layers.host import on_host
from flowlayers.layers.layer import Layer, register
from flowlayers.tensor.shapes import Shape
from flowlayers.tensor.tensor import Tensor, as_tensor

MOST_PRIORS = 2**22
"""The boxes are a constant, which is made as the step is planned."""


@register
class PriorBox(Layer):
    """A box of each (height, width) in `sizes` around each cell of a feature map, for the inputs features and image.

    The output is (1, 2, 4·boxes) at any batch size: the boxes, and then `variances` for each. `sizes` and `step`, the
    distance between cells, are in pixels of `image_size`. That defaults to the image's, which the cells then span.
    """

    sizes: tuple[tuple[float, float], ...]
    variances: tuple[float, ...] = (0.1, 0.1, 0.1, 0.1)
    clip: bool = False
    image_size: tuple[int, int] | None = None
    step: tuple[float, float] | None = None
    offset: float = 0.5

    takes: ClassVar[tuple[int, int | None]] = (2, 2)

    def shape(self, features: Shape, image: Shape) -> Shape:
        validation.images(features)
        validation.images(image)
        validation.require(len(self.sizes) > 0 and len(self.variances) == 4, "needs sizes, and four variances")
        for name, pair in [*(("size", size) for size in self.sizes), ("step", self.step or (1, 1))]:
            validation.require(np.shape(pair) == (2,), f"a {name} must be (height, width), but is {pair!r}")
            for side in pair:
                validation.positive(f"each {name}", side)
        for variance in self.variances:
            validation.positive("each variance", variance)
        validation.pair("image_size", self.image_size or image[2:])
        count = math.prod(features[2:]) * len(self.sizes)
        return (1, 2, 4 * validation.whole("the number of boxes", count, most=MOST_PRIORS))

    def forward(self, call: Call, features: Tensor, image: Tensor) -> Any:
        cells, pixels = features.shape[2:], np.array(self.image_size or image.shape[2:])
        places = np.indices(cells).reshape(2, -1, 1).transpose(1, 2, 0)
        centres = (places + self.offset) * (self.step or pixels / cells)
        corners = [(centres + np.array(self.sizes) * half) / pixels for half in (-0.5, 0.5)]
        boxes = np.concatenate([corner[..., ::-1] for corner in corners], -1).reshape(-1, 4)
        both = np.stack([boxes.clip(0, 1) if self.clip else boxes, np.broadcast_to(self.variances, boxes.shape)])
        return as_tensor(both.reshape(1, 2, -1))


@register
class DetectionOutput(Layer):
    """The boxes that non-maximum suppression keeps, for the inputs offsets (N, 4·P), scores (N, P·classes) and priors.

    The output is (N, 1, rows, 7). A row is (0, class, score, box); rows are in order of class and then of falling
    score, and those left over are -1. Each class offers its `top_k` best boxes that score over `threshold`. A box is
    dropped if its intersection with a better one is over `overlap` of their union. That limit is multiplied by `eta`
    after each box that is kept, while it is over 0.5. The best `keep` of all classes remain. No gradient passes.
    """

    classes: int
    background: int | None = 0
    coding: Literal["corner", "center_size", "corner_size"] = "corner"
    shared_boxes: bool = True
    uses_variances: bool = True
    clip: bool = False
    threshold: float | None = None
    overlap: float = 0.3
    eta: float = 1.0
    top_k: int | None = None
    keep: int | None = None

    takes: ClassVar[tuple[int, int | None]] = (3, 3)

    def shape(self, offsets: Shape, scores: Shape, priors: Shape) -> Shape:
        validation.one_of("coding", self.coding, "corner", "center_size", "corner_size")
        validation.number("threshold", self.threshold or 0)
        validation.not_negative("overlap", self.overlap)
        validation.require(0 < self.eta <= 1, f"eta must be above 0 and at most 1, but is {self.eta}")
        fits = len(priors) >= 3 and priors[1] == 2 and priors[2] % 4 == 0 and math.prod(priors[3:]) == 1
        validation.require(fits, "expects priors of (1, 2, 4·boxes) as its third input")
        count, classes = priors[2] // 4, validation.whole("classes", self.classes)
        wanted = [4 * count * (1 if self.shared_boxes else classes), count * classes]
        fits = offsets[:1] == scores[:1] and [math.prod(offsets[1:]), math.prod(scores[1:])] == wanted
        validation.require(fits, f"for {count} priors, expects {wanted[0]} offsets and {wanted[1]} scores an image")
        rows = classes * (count if self.top_k is None else min(count, validation.whole("top_k", self.top_k)))
        return (offsets[0], 1, rows if self.keep is None else validation.whole("keep", self.keep), 7)

    def forward(self, call: Call, offsets: Tensor, scores: Tensor, priors: Tensor) -> Any:
        shape = self.shape(offsets.shape, scores.shape, priors.shape)
        anchors, variances = priors[0].reshape(2, -1, 1, 4)
        offsets = offsets.reshape(shape[0], len(anchors), -1, 4)
        boxes = self._decoded(offsets * variances if self.uses_variances else offsets, anchors)

        def select(boxes: np.ndarray, scores: np.ndarray) -> np.ndarray:
            result = np.full(shape, -1.0)
            for rows, found in zip(result[:, 0], map(self._detections, boxes, scores), strict=True):
                rows[: len(found)] = found
            return result

        return on_host(select, [boxes, scores.reshape(shape[0], -1, self.classes)], shape)

    def _decoded(self, offsets: Any, anchors: Any) -> Any:
        sides = anchors[..., 2:] - anchors[..., :2]
        if self.coding == "center_size":
            centres = anchors[..., :2] + sides * (0.5 + offsets[..., :2])
            halves = np.exp(offsets[..., 2:]) * sides / 2
            boxes = np.concatenate([centres - halves, centres + halves], -1)
        else:
            boxes = anchors + (offsets if self.coding == "corner" else offsets * np.tile(sides, 2))
        return np.clip(boxes, 0, 1) if self.clip else boxes

    def _detections(self, boxes: np.ndarray, scores: np.ndarray) -> np.ndarray:
        """The rows for one image, from boxes (P, 1 or classes, 4) and scores (P, classes)."""
        found = []
        for label in (label for label in range(self.classes) if label != self.background):
            own, marks = boxes[:, 0 if self.shared_boxes else label], scores[:, label]
            offered = np.flatnonzero(marks > (-np.inf if self.threshold is None else self.threshold))
            offered = offered[np.argsort(-marks[offered], kind="stable")][: self.top_k]
            found += [(0, label, marks[box], *own[box]) for box in offered[self._survivors(own[offered])]]
        rows = np.array(found, float).reshape(-1, 7)
        return rows[np.sort(np.argsort(-rows[:, 2], kind="stable")[: self.keep])]

    def _survivors(self, boxes: np.ndarray) -> list[int]:
        """The boxes that no earlier survivor overlaps too much. More than `keep` of one class are never needed."""
        kept: list[int] = []
        limit, largest = self.overlap, np.zeros(len(boxes))
        for index, box in enumerate(boxes):
            if largest[index] <= limit and len(kept) != self.keep:
                kept.append(index)
                largest[index:] = np.maximum(largest[index:], _overlaps(box, boxes[index:]))
                limit *= self.eta if limit > 0.5 else 1
        return kept


def _overlaps(box: np.ndarray, others: np.ndarray) -> np.ndarray:
    """The intersection of a box with each of the others, as a share of their union."""
    with np.errstate(all="ignore"):
        sides = np.minimum(box[2:], others[:, 2:]) - np.maximum(box[:2], others[:, :2])
        common = sides.clip(min=0).prod(1)
        union = (box[2:] - box[:2]).prod() + (others[:, 2:] - others[:, :2]).prod(1) - common
        return np.where(common > 0, common / union, 0)
