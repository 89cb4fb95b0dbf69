"""The Dice loss, which measures how well predicted regions overlap the true ones."""

from __future__ import annotations

from typing import Any, ClassVar

import numpy as np

from flowlayers.layers import validation
from flowlayers.layers.activations import softmax
from flowlayers.layers.call import Call
from flowlayers.layers.layer import register
from flowlayers.layers.loss import Loss, counted
from flowlayers.layers.losses import check_alike
from flowlayers.layers.targets import are_soft, check_labels, distributions
from flowlayers.tensor.functions import sigmoid
from flowlayers.tensor.shapes import Shape
from flowlayers.tensor.tensor import Tensor, stop_gradient


@register
class DiceLoss(Loss):
    """The mean over classes of 1 - (2Σpt + epsilon) / (Σp + Σt + epsilon). The sums run over the whole batch.

    p is the softmax of the scores (N, K, ...), and t comes from labels (N, ...) or from soft targets (N, K, ...).
    With `sigmoid`, each channel is a mask of its own, and the targets have the shape of the scores.
    """

    epsilon: float = 1.0
    ignore_label: int | None = None
    sigmoid: bool = False

    separable: ClassVar[tuple[int, ...]] = (0,)

    def shape(self, scores: Shape, targets: Shape) -> Shape:
        validation.positive("epsilon", self.epsilon)
        validation.number("ignore_label", 0 if self.ignore_label is None else self.ignore_label)
        validation.flag("sigmoid", self.sigmoid)
        classes = validation.channels(scores)
        if self.sigmoid:
            check_alike(scores, targets)
        else:
            validation.require(classes > 1, "the softmax of one score is always 1; set sigmoid=True")
            if not are_soft(scores, targets):
                check_labels(scores, targets)
        return ()

    def value(self, call: Call, scores: Any, targets: Any) -> Any:
        if self.sigmoid:
            wanted = stop_gradient(targets.reshape(scores.shape).astype(float))
            valid, probability = counted(wanted, self.ignore_label), sigmoid(scores)
        else:
            (wanted, valid), probability = distributions(scores, targets, self.ignore_label), softmax(scores, 1)
        wanted, axes = np.where(valid > 0, wanted, 0), (0, *range(2, scores.ndim))
        sums = (terms.sum(axes, keepdims=True) for terms in (2 * probability * wanted, probability * valid + wanted))
        overlap, size = (total + self.epsilon for total in call.total(*sums))
        call.saved.update(probability=probability, wanted=wanted, valid=valid, overlap=overlap, size=size)
        # Every rank finds the whole loss, and the ranks' losses are added.
        return (1 - overlap / size).mean() * (scores.shape[0] / call.records(scores))

    def hessian(self, call: Call, scores: Tensor, targets: Tensor) -> list[Any]:
        """The chain rule on `slope` and `bend`, the loss's first and second derivatives in each probability p."""
        p, size = call.saved["probability"], call.saved["size"]
        slope = (call.saved["overlap"] / size - 2 * call.saved["wanted"]) * call.saved["valid"] / (size * p.shape[1])
        bend = -2 * slope / size
        if self.sigmoid:
            return [p * (1 - p) * (bend * p * (1 - p) + slope * (1 - 2 * p))]
        mean_slope, all_bends = (terms.sum(1, keepdims=True) for terms in (slope * p, bend * p * p))
        return [p * (1 - 2 * p) * (slope - mean_slope + bend * p) + p * p * all_bends]
