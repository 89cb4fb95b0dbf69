"""Losses that compare two arrays value by value."""

from __future__ import annotations

import math
from typing import Any, ClassVar, get_args

import numpy as np

from flowlayers.layers import checks
from flowlayers.layers.activations import sigmoid
from flowlayers.layers.call import Call
from flowlayers.layers.layer import register
from flowlayers.layers.loss import Loss, Normalization, divisor
from flowlayers.tensor.shapes import Shape


def check_alike(a: Shape, b: Shape) -> None:
    """The shapes are equal, but for axes of size 1 or one side being flat."""
    sizes = [[size for size in shape[1:] if size > 1] for shape in (a, b)]
    alike = sizes[0] == sizes[1] or (min(map(len, sizes)) == 1 and math.prod(a) == math.prod(b))
    checks.require(bool(a) and a[:1] == b[:1] and alike, "expects two batches of the same shape")


@register
class EuclideanLoss(Loss):
    """Σ(a - b)² / 2N. Both inputs get a gradient."""

    separable: ClassVar[tuple[int, ...]] = (0,)

    def shape(self, a: Shape, b: Shape) -> Shape:
        check_alike(a, b)
        return ()

    def value(self, call: Call, a: Any, b: Any) -> Any:
        difference = call.saved["difference"] = a - b.reshape(*a.shape)
        return (difference * difference).sum() / (2 * call.records(a))

    def gradient(self, call: Call, a: Any, b: Any) -> list[Any]:
        slope = call.saved["difference"] * (1 / call.records(a))
        return [slope, (-slope).reshape(*b.shape)]

    def hessian(self, call: Call, a: Any, b: Any) -> list[Any]:
        return [call.program.full(x.shape, 1 / call.records(a)) for x in (a, b)]


@register
class SigmoidCrossEntropyLoss(Loss):
    """The cross-entropy of sigmoid(logits) against targets from 0 to 1. Those equal to `ignore_label` do not count."""

    ignore_label: int | None = None
    normalization: Normalization = "batch"

    separable: ClassVar[tuple[int, ...]] = (0,)

    def shape(self, logits: Shape, targets: Shape) -> Shape:
        checks.one_of("normalization", self.normalization, *get_args(Normalization))
        checks.number("ignore_label", 0 if self.ignore_label is None else self.ignore_label)
        check_alike(logits, targets)
        return ()

    def value(self, call: Call, logits: Any, targets: Any) -> Any:
        targets = targets.reshape(*logits.shape)
        valid = np.ones_like(targets) if self.ignore_label is None else np.where(targets == self.ignore_label, 0, 1)
        count = divisor(call, self.normalization, valid)
        call.saved.update(targets=targets, weight=valid / count)
        terms = np.maximum(logits, 0) - logits * targets + np.log1p(np.exp(-abs(logits)))
        return (terms * valid).sum() / count

    def gradient(self, call: Call, logits: Any, targets: Any) -> list[Any]:
        return [(sigmoid(logits) - call.saved["targets"]) * call.saved["weight"]]

    def hessian(self, call: Call, logits: Any, targets: Any) -> list[Any]:
        probability = sigmoid(logits)
        return [probability * (1 - probability) * call.saved["weight"]]
