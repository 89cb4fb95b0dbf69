"""Losses that compare two arrays value by value or as pairs, and the loss that any value can be."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY
from typing import Any, ClassVar, get_args

import numpy as np

from flowlayers.layers import validation
from flowlayers.layers.call import Call
from flowlayers.layers.elementwise import per_channel
from flowlayers.layers.extended import Extended
from flowlayers.layers.layer import register
from flowlayers.layers.loss import Loss, Normalization, counted, divisor
from flowlayers.tensor.functions import sigmoid
from flowlayers.tensor.shapes import FLOAT, Shape
from flowlayers.tensor.tensor import Tensor, as_tensor, stop_gradient


def check_alike(a: Shape, b: Shape) -> None:
    """The shapes are equal, but for axes of size 1 or one side being flat."""
    sizes = [[size for size in shape[1:] if size > 1] for shape in (a, b)]
    alike = sizes[0] == sizes[1] or (min(map(len, sizes)) == 1 and math.prod(a) == math.prod(b))
    validation.require(bool(a) and a[:1] == b[:1] and alike, "expects two batches of the same shape")


@register
class EuclideanLoss(Loss):
    """Σ(a - b)² / 2N. Both inputs get a gradient."""

    separable: ClassVar[tuple[int, ...]] = (0,)

    def shape(self, a: Shape, b: Shape) -> Shape:
        check_alike(a, b)
        return ()

    def value(self, call: Call, a: Any, b: Any) -> Any:
        return ((a - b.reshape(a.shape).astype(float)) ** 2).sum() / (2 * call.records(a))


@register
class HuberLoss(Loss):
    """The mean of d² / 2 where |d| < delta, and of delta·(|d| - delta / 2) elsewhere, for d = a - b.

    Both inputs get a gradient. With a `delta` of 1 this is also the smooth L1 loss.
    """

    delta: float = 1.0
    normalization: Normalization = "all"

    separable: ClassVar[tuple[int, ...]] = (0,)

    def shape(self, a: Shape, b: Shape) -> Shape:
        validation.positive("delta", self.delta)
        validation.one_of("normalization", self.normalization, *get_args(Normalization))
        check_alike(a, b)
        return ()

    def value(self, call: Call, a: Any, b: Any) -> Any:
        terms = huber(a - b.reshape(a.shape).astype(float), self.delta)
        return terms.sum() / divisor(call, self.normalization, np.ones_like(terms))


def huber(difference: Any, delta: float) -> Any:
    """The difference itself is squared, since its absolute value would have no curvature at 0."""
    return np.where(abs(difference) < delta, difference**2 / 2, delta * (abs(difference) - delta / 2))


def _check_binary(loss: SigmoidCrossEntropyLoss | FocalLoss, logits: Shape, targets: Shape) -> Shape:
    validation.one_of("normalization", loss.normalization, *get_args(Normalization))
    validation.number("ignore_label", 0 if loss.ignore_label is None else loss.ignore_label)
    check_alike(logits, targets)
    return ()


def _binary_targets(logits: Any, targets: Any, ignore_label: int | None) -> tuple[Any, Any]:
    """The targets in the shape of the logits, with 0 for those that are ignored; and 1 or 0 for whether each counts."""
    targets = stop_gradient(targets.reshape(logits.shape).astype(float))
    valid = counted(targets, ignore_label)
    return targets * valid, valid


def _cross_entropy(logits: Any, negative: Any, positive: Any) -> Any:
    """-negative·log(1 - p) - positive·log p, for p = sigmoid(logits)."""
    return negative * np.logaddexp(0, logits) + positive * np.logaddexp(0, -logits)


@register
class SigmoidCrossEntropyLoss(Loss, Extended):
    """The cross-entropy of sigmoid(logits) against targets from 0 to 1. Those equal to `ignore_label` do not count.

    `positive_weight` multiplies the terms of positive targets. It is one number, or one for each channel.
    """

    ignore_label: int | None = None
    normalization: Normalization = "batch"
    _: KW_ONLY
    positive_weight: float | tuple[float, ...] = 1.0

    separable: ClassVar[tuple[int, ...]] = (0,)
    _added: ClassVar[Mapping[str, Any]] = {"positive_weight": 1.0}

    def shape(self, logits: Shape, targets: Shape) -> Shape:
        if isinstance(weight := self._setting("positive_weight"), Sequence | np.ndarray):
            validation.weights("positive_weight", weight, validation.channels(logits))
        else:
            validation.not_negative("positive_weight", weight)
        return _check_binary(self, logits, targets)

    def value(self, call: Call, logits: Any, targets: Any) -> Any:
        targets, valid = _binary_targets(logits, targets, self.ignore_label)
        weight = as_tensor(self._setting("positive_weight"), FLOAT)
        terms = _cross_entropy(logits, 1 - targets, targets * (per_channel(weight, logits) if weight.ndim else weight))
        return (terms * valid).sum() / divisor(call, self.normalization, valid)


@register
class FocalLoss(Loss):
    """The cross-entropy of p = sigmoid(logits) against targets t, with each term times (p·(1 - t) + t·(1 - p))^gamma.

    `alpha` weighs positive targets, and 1 - alpha negative ones; None weighs both by 1. For classes that exclude each
    other, give SoftmaxLoss a `gamma`.
    """

    gamma: float = 2.0
    alpha: float | None = 0.25
    ignore_label: int | None = None
    normalization: Normalization = "valid"

    separable: ClassVar[tuple[int, ...]] = (0,)

    def shape(self, logits: Shape, targets: Shape) -> Shape:
        validation.not_negative("gamma", self.gamma)
        if self.alpha is not None:
            validation.number("alpha", self.alpha)
            validation.require(0 <= self.alpha <= 1, f"alpha must be from 0 to 1, or None, but is {self.alpha}")
        return _check_binary(self, logits, targets)

    def value(self, call: Call, logits: Any, targets: Any) -> Any:
        targets, valid = _binary_targets(logits, targets, self.ignore_label)
        # The floor keeps the power's slope finite for a gamma under 1, where the sigmoid is saturated.
        error = np.maximum(sigmoid(logits) * (1 - targets) + sigmoid(-logits) * targets, 1e-18)
        terms = _cross_entropy(logits, 1 - targets, targets) * error**self.gamma
        if self.alpha is not None:
            terms = terms * (self.alpha * targets + (1 - self.alpha) * (1 - targets))
        return (terms * valid).sum() / divisor(call, self.normalization, valid)


@register
class ContrastiveLoss(Loss):
    """Σ(d² where `similar` is not 0, else max(margin - d, 0)²) / 2N, for the inputs a, b, similar and d = ‖a - b‖.

    With `squared`, the margin is on d²: max(margin - d², 0). The accuracy takes pairs nearer than half the margin
    (or its root) as similar. `epsilon` is added to d where the gradient divides by it.
    """

    margin: float = 1.0
    squared: bool = False
    epsilon: float = 0.0

    takes: ClassVar[tuple[int, int | None]] = (3, 3)
    separable: ClassVar[tuple[int, ...]] = (0,)

    def shape(self, a: Shape, b: Shape, similar: Shape) -> Shape:
        validation.require(self.margin > 0, f"margin must be above 0, but is {self.margin}")
        validation.channels(a)
        fits = a == b and similar[:1] == a[:1] and math.prod(similar) == a[0]
        validation.require(fits, "expects two batches of the same shape, and then one flag for each pair")
        return ()

    def value(self, call: Call, a: Any, b: Any, similar: Any) -> Any:
        square = ((a - b) ** 2).sum(range(1, a.ndim), keepdims=True)
        distance, similar = np.sqrt(square), similar.reshape(*square.shape) != 0
        gap = np.maximum(self.margin - (square if self.squared else distance), 0)
        # Each pair's gradient is pull·(a - b). At distance 0 no direction is better than another.
        push = np.where(gap > 0, 1, 0) if self.squared else np.where(distance > 0, gap / (distance + self.epsilon), 0)
        call.saved.update(pull=np.where(similar, 1, -push) / call.records(a), distance=distance)
        near = distance < (math.sqrt(self.margin) if self.squared else self.margin) / 2
        call.report("accuracy", (near == similar).mean())
        return np.where(similar, square, gap if self.squared else gap * gap).sum() / (2 * call.records(a))

    def gradient(self, call: Call, a: Any, b: Any, similar: Any) -> list[Any]:
        """Written out, since `epsilon` makes it differ from the true gradient, as it does in Caffe."""
        slope = call.saved["pull"] * (a - b)
        return [slope, -slope]

    def hessian(self, call: Call, a: Any, b: Any, similar: Any) -> list[Any]:
        pull, distance = call.saved["pull"], call.saved["distance"]
        bend = np.where(pull < 0, 0 if self.squared else self.margin / call.records(a) / distance**3, 0)
        return [pull + bend * (a - b) ** 2] * 2


@register
class SumLoss(Loss):
    """Σx, over the whole batch. It makes a loss of any value that other layers compute."""

    takes: ClassVar[tuple[int, int | None]] = (1, 1)
    separable: ClassVar[tuple[int, ...]] = (0,)

    def shape(self, x: Shape) -> Shape:
        return ()

    def value(self, call: Call, x: Tensor) -> Any:
        return x.sum() if x.ndim else x
