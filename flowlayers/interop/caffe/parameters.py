"""Makes Parameters from a Caffe net's `param` blocks and fillers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from flowlayers.errors import NetError
from flowlayers.interop.net_builder import Step
from flowlayers.layers.parameter import Constant, Gaussian, Initializer, Msra, Parameter, Slot, Uniform, Xavier
from flowlayers.wire.text import word

_FANS: dict[str, Any] = {"FAN_IN": "in", "FAN_OUT": "out", "AVERAGE": "average"}


class Parameters:
    """Makes one Parameter for each distinct blob. Blobs are shared by `param` name, and across phases by layer name."""

    def __init__(self, steps: Sequence[Step]) -> None:
        self._made: dict[object, Parameter] = {}
        self._multipliers: dict[tuple[str, str], float] = {}
        for step in steps:
            for spec in step.spec.param:
                for field in ("lr_mult", "decay_mult"):
                    value = getattr(spec, field)
                    if (
                        spec.name
                        and spec.HasField(field)
                        and self._multipliers.setdefault((spec.name, field), value) != value
                    ):
                        raise NetError(f"{step.name}: gives the shared parameter {spec.name!r} another {field}")

    def of(self, layer: Any, index: int, field: str, filler: Any, start: float | None = None) -> Parameter:
        """Returns the Parameter for the layer's blob `index`. A `start` is a constant that replaces the filler."""
        spec = layer.param[index] if index < len(layer.param) else type(layer)().param.add()
        own = (layer.name, index)
        if (found := self._made.get(spec.name) or self._made.get(own)) is None:
            rate, decay = (self._multipliers.get((spec.name, m), getattr(spec, m)) for m in ("lr_mult", "decay_mult"))
            if min(rate, decay) < 0:
                raise NetError(f"{layer.name}: lr_mult and decay_mult cannot be negative")
            found = Parameter(
                Constant(start) if start is not None else _initializer(filler, layer.name),
                rate=rate,
                decay=decay,
                frozen=rate == 0,
                name=f"{layer.name or 'layer'}.{field}",
            )
        self._made |= dict.fromkeys([own, spec.name] if spec.name else [own], found)
        return found


def _initializer(filler: Any, layer: str) -> Initializer:
    """Translates a filler. As in Caffe, fans come from the blob's first two axes, whatever they mean to the layer."""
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
    """Returns the kernel with which a Deconvolution interpolates bilinearly."""
    down, across = (1 - abs(np.arange(side) - (side - 1) / 2) / math.ceil(side / 2) for side in slot.shape[-2:])
    return np.broadcast_to(np.outer(down, across), slot.shape)
