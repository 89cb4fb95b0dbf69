"""Layers that compare scores (N, classes, ...) with whole-number labels (N, ...)."""

from __future__ import annotations

import math
from typing import Any, ClassVar, get_args

import numpy as np

from flowlayers.layers import validation
from flowlayers.layers.call import Call
from flowlayers.layers.layer import Layer, register
from flowlayers.layers.loss import Loss, Normalization, divisor
from flowlayers.tensor.shapes import Shape
from flowlayers.tensor.tensor import Tensor, stop_gradient


class Classifier(Layer):
    """Reports `accuracy`: the share of labels among the `top_k` scores, where a tie counts against the label."""

    top_k: int = 1
    ignore_label: int | None = None

    takes: ClassVar[tuple[int, int | None]] = (2, 2)
    separable: ClassVar[tuple[int, ...]] = (0,)

    def shape(self, scores: Shape, labels: Shape) -> Shape:
        classes = validation.channels(scores)
        validation.require(
            validation.whole("top_k", self.top_k) <= classes, f"top_k is {self.top_k}, of {classes} classes"
        )
        validation.number("ignore_label", 0 if self.ignore_label is None else self.ignore_label)
        places, given = ([size for size in sizes if size > 1] for sizes in (scores[2:], labels[1:]))
        fits = labels[:1] == scores[:1] and (places == given or [math.prod(places)] == given)
        validation.require(fits, f"expects scores and then labels {(scores[0], *scores[2:])}")
        return ()

    def _compare(self, call: Call, scores: Any, labels: Any) -> tuple[Any, Any]:
        """Reports the accuracy. Returns whether each label counts, and its score."""
        labels = labels.reshape(scores.shape[0], 1, *scores.shape[2:])
        hit = labels == np.arange(scores.shape[1]).reshape(-1, *(1,) * (scores.ndim - 2))
        valid = (
            np.ones_like(labels, float) if self.ignore_label is None else np.where(labels == self.ignore_label, 0, 1)
        )
        # The model refuses a bad label in a batch. One that a layer computed ends here, as a loss of NaN.
        picked = np.where(hit, scores, 0).sum(1, keepdims=True)
        picked = np.where(hit.any(1, keepdims=True), picked, np.nan)
        rivals = (scores >= picked).sum(1, keepdims=True)
        count = valid.sum()
        call.report("accuracy", (valid * ((rivals >= 1) & (rivals <= self.top_k))).sum() / np.maximum(count, 1), count)
        return valid, picked


@register
class Accuracy(Classifier):
    """The share of labels among the `top_k` scores. Labels equal to `ignore_label` do not count."""

    def forward(self, call: Call, scores: Tensor, labels: Tensor) -> Tensor:
        self._compare(call, scores, labels)
        return call.reports["accuracy"][0]


@register
class SoftmaxLoss(Classifier, Loss):
    """-log softmax(scores)[label], per record or per pixel, with the accuracy as a metric.

    `smoothing` spreads that share of the target evenly over all classes.
    """

    smoothing: float = 0.0
    normalization: Normalization = "valid"

    def shape(self, scores: Shape, labels: Shape) -> Shape:
        validation.require(0 <= self.smoothing <= 1, f"smoothing must be from 0 to 1, but is {self.smoothing}")
        validation.one_of("normalization", self.normalization, *get_args(Normalization))
        return super().shape(scores, labels)

    def value(self, call: Call, scores: Any, labels: Tensor) -> Any:
        valid, picked = self._compare(call, scores, labels)
        top = stop_gradient(scores.max(1, keepdims=True))
        powers = np.exp(scores - top)
        total, count = powers.sum(1, keepdims=True), divisor(call, self.normalization, valid)
        if self.smoothing:
            picked = (1 - self.smoothing) * picked + self.smoothing * scores.mean(1, keepdims=True)
        call.saved.update(probability=powers / total, weight=valid / count)
        return np.where(valid > 0, np.log(total) + (top - picked), 0).sum() / count

    def hessian(self, call: Call, scores: Tensor, labels: Tensor) -> list[Any]:
        probability = call.saved["probability"]
        return [probability * (1 - probability) * call.saved["weight"]]
