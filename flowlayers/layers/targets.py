"""What scores (N, classes, ...) are compared with: whole-number labels (N, ...), or soft targets of their own shape."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from flowlayers.layers import validation
from flowlayers.layers.loss import counted
from flowlayers.tensor.shapes import FLOAT, Shape
from flowlayers.tensor.tensor import stop_gradient


def are_soft(scores: Shape, targets: Shape) -> bool:
    """Whether the targets have a probability for each class, and are not labels."""
    return targets == scores and scores[1] > 1


def check_labels(scores: Shape, labels: Shape) -> None:
    places, given = ([size for size in sizes if size > 1] for sizes in (scores[2:], labels[1:]))
    fits = labels[:1] == scores[:1] and (places == given or [math.prod(places)] == given)
    validation.require(fits, f"expects scores and then labels {(scores[0], *scores[2:])}, or soft targets {scores}")


def one_hot(scores: Any, labels: Any, ignore_label: int | None) -> tuple[Any, Any]:
    """Whether each score is that of its label, and 1 or 0 for whether each label counts, as (N, 1, ...)."""
    labels = labels.reshape(scores.shape[0], 1, *scores.shape[2:])
    return labels == np.arange(scores.shape[1]).reshape(-1, *(1,) * (scores.ndim - 2)), counted(labels, ignore_label)


def distributions(scores: Any, targets: Any, ignore_label: int | None) -> tuple[Any, Any]:
    """The probability that each class should have, and 1 or 0 for whether each target counts, as (N, 1, ...)."""
    if are_soft(scores.shape, targets.shape):
        validation.require(
            targets.dtype == FLOAT, f"soft targets must be floats; declare an input of {scores.shape[1:]}"
        )
        return stop_gradient(targets), np.ones_like(targets[:, :1])
    hit, valid = one_hot(scores, targets, ignore_label)
    # The model refuses a bad label in a batch. One that a layer computed ends here, as a loss of NaN.
    return np.where(hit.any(1, keepdims=True) | (valid == 0), hit, np.nan), valid
