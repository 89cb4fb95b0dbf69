"""Layers that compare scores (N, classes, ...) with whole-number labels (N, ...), or with soft targets."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import KW_ONLY
from typing import Any, ClassVar, get_args

import numpy as np

from flowlayers.layers import validation
from flowlayers.layers.call import Call
from flowlayers.layers.elementwise import per_channel
from flowlayers.layers.extended import Extended
from flowlayers.layers.layer import Layer, register
from flowlayers.layers.loss import Loss, Normalization, divisor
from flowlayers.layers.targets import are_soft, check_labels, distributions, one_hot
from flowlayers.tensor.shapes import FLOAT, Shape
from flowlayers.tensor.tensor import Tensor, as_tensor, stop_gradient


class Classifier(Layer):
    """Reports `accuracy`: the share of labels among the `top_k` scores, where a tie counts against the label.

    Targets with the shape of the scores are soft. Their label is their most probable class, and none is ignored.
    """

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
        if not are_soft(scores, labels):
            check_labels(scores, labels)
        return ()

    def _compare(self, call: Call, scores: Any, labels: Any) -> tuple[Any, Any]:
        """Reports the accuracy. Returns whether each label counts, and its score."""
        if are_soft(scores.shape, labels.shape):
            hit, valid = one_hot(scores, labels.argmax(1), None)
        else:
            hit, valid = one_hot(scores, labels, self.ignore_label)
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
class SoftmaxLoss(Classifier, Loss, Extended):
    """-log softmax(scores)[label], per record or per pixel, with the accuracy as a metric.

    Soft targets t give -Σt·log softmax(scores), and get no gradient. `smoothing` spreads that share of the target
    evenly over all classes. `class_weights` multiply each class's term; as in PyTorch, "valid" then divides by the sum
    of the labels' weights, but still by the number of soft targets. A `gamma` above 0 makes this the focal loss: the
    term of a class with the probability p is multiplied by (1 - p)^gamma.
    """

    smoothing: float = 0.0
    normalization: Normalization = "valid"
    _: KW_ONLY
    class_weights: tuple[float, ...] | None = None
    gamma: float = 0.0

    _added: ClassVar[Mapping[str, Any]] = {"class_weights": None, "gamma": 0.0}

    def shape(self, scores: Shape, labels: Shape) -> Shape:
        validation.require(0 <= self.smoothing <= 1, f"smoothing must be from 0 to 1, but is {self.smoothing}")
        validation.one_of("normalization", self.normalization, *get_args(Normalization))
        validation.not_negative("gamma", self._setting("gamma"))
        if (weights := self._setting("class_weights")) is not None:
            validation.weights("class_weights", weights, validation.channels(scores))
        return super().shape(scores, labels)

    def value(self, call: Call, scores: Any, labels: Tensor) -> Any:
        valid, picked = self._compare(call, scores, labels)
        top = stop_gradient(scores.max(1, keepdims=True))
        powers = np.exp(scores - top)
        total = powers.sum(1, keepdims=True)
        if self._setting("gamma") or self._setting("class_weights") is not None or are_soft(scores.shape, labels.shape):
            return self._over_classes(call, scores - top - np.log(total), labels)
        count = divisor(call, self.normalization, valid)
        if self.smoothing:
            picked = (1 - self.smoothing) * picked + self.smoothing * scores.mean(1, keepdims=True)
        call.saved.update(probability=powers / total, weight=valid / count)
        return np.where(valid > 0, np.log(total) + (top - picked), 0).sum() / count

    def _over_classes(self, call: Call, logs: Any, labels: Tensor) -> Any:
        """The loss as a weighted sum with a term for every class. `logs` are the logarithms of the probabilities."""
        wanted, valid = distributions(logs, labels, self.ignore_label)
        given, gamma = self._setting("class_weights"), self._setting("gamma")
        weights = 1 if given is None else per_channel(as_tensor(given, FLOAT), logs)
        if given is None or self.normalization != "valid" or are_soft(logs.shape, labels.shape):
            count = divisor(call, self.normalization, valid)
        else:
            (count,) = call.total((wanted * weights * valid).sum())
            count = np.where(count == 0, 1, count)
        shares = ((1 - self.smoothing) * wanted + self.smoothing / logs.shape[1]) * weights * valid / count
        call.saved.update(probability=np.exp(logs), weight=shares.sum(1, keepdims=True), shares=shares, logs=logs)
        logs = np.where(shares == 0, 0, logs)  # A class that is not wanted may have a score of -inf.
        return -(shares * logs * ((-np.expm1(logs)) ** gamma if gamma else 1)).sum()

    def hessian(self, call: Call, scores: Tensor, labels: Tensor) -> list[Any]:
        p, gamma = call.saved["probability"], self._setting("gamma")
        if not gamma:
            return [p * (1 - p) * call.saved["weight"]]
        # `slope` and `bend` are the first and second derivatives of each term in its log p.
        logs, shares = np.minimum(call.saved["logs"], -1e-20), call.saved["shares"]
        rest = -np.expm1(logs)
        slope = shares * rest**gamma * (gamma * p * logs / rest - 1)
        bend = shares * gamma * p * rest ** (gamma - 1) * (logs + 2 - (gamma - 1) * p * logs / rest)
        others = bend.sum(1, keepdims=True) - bend
        return [bend * rest * rest + others * p * p - p * rest * slope.sum(1, keepdims=True)]
