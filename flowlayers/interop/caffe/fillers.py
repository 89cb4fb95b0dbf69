"""Caffe's fillers. They take their fans from a blob's first two axes, whatever the layer makes of those."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from flowlayers.errors import NetError
from flowlayers.layers.initializers import Constant, Gaussian, Initializer, Msra, Slot, Uniform, Xavier
from flowlayers.wire.text import word

_FANS: dict[str, Any] = {"FAN_IN": "in", "FAN_OUT": "out", "AVERAGE": "average"}


def initializer(filler: Any, layer: str) -> Initializer:
    fan = _FANS[word(filler, "variance_norm")]
    kinds: dict[str, Initializer] = {
        "constant": Constant(filler.value),
        "uniform": Uniform(filler.min, filler.max),
        "gaussian": Gaussian(filler.mean, filler.std, sparse=filler.sparse if filler.sparse >= 0 else None),
        "xavier": Xavier(fan),
        "msra": Msra(fan),
        "positive_unitball": _unit_rows,
        "bilinear": _bilinear,
    }
    if filler.type not in kinds:
        raise NetError(f"{layer}: has the filler type {filler.type!r}; expects one of {', '.join(kinds)}")
    if not all(abs(getattr(filler, field)) < 2**127 for field in ("value", "min", "max", "mean", "std")):
        raise NetError(f"{layer}: a filler's numbers must be finite in float32")
    if filler.std < 0 or filler.min > filler.max:
        raise NetError(f"{layer}: a filler needs a std from 0 up, and a min that is not above its max")
    chosen = kinds[filler.type]

    def fill(slot: Slot, random: np.random.Generator) -> np.ndarray:
        padded = slot.shape + (1,) * (2 - len(slot.shape))
        return chosen(Slot(padded, chosen), random).reshape(slot.shape)

    return fill


def _unit_rows(slot: Slot, random: np.random.Generator) -> np.ndarray:
    values = random.random((slot.shape[0], math.prod(slot.shape[1:])))
    return values / values.sum(1, keepdims=True)


def _bilinear(slot: Slot, random: np.random.Generator) -> np.ndarray:
    """The kernel with which a Deconvolution interpolates."""
    down, across = (1 - abs(np.arange(side) - (side - 1) / 2) / math.ceil(side / 2) for side in slot.shape[-2:])
    return np.broadcast_to(np.outer(down, across), slot.shape)
