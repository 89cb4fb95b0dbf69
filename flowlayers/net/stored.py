"""An initializer that starts a parameter from known values, such as pretrained ones."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from flowlayers.layers.layer import Layer
from flowlayers.layers.parameter import Parameter, Slot


@dataclass(frozen=True, eq=False)
class Stored:
    """Gives `arrays[name]`, as it is when a model is made.

    A layer has no field for its running statistics, so the initializer of its weight names their arrays too, by slot,
    in `statistics`.
    """

    arrays: Mapping[str, np.ndarray] = field(repr=False)
    name: str
    statistics: Mapping[str, str] = field(default_factory=dict)

    def __call__(self, slot: Slot, random: np.random.Generator) -> np.ndarray:
        return self.arrays[self.name]

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy takes only its own arrays, since `arrays` may lie on another model's device."""
        own = {name: self.arrays[name] for name in (self.name, *self.statistics.values())}
        return Stored, (own, self.name, self.statistics)


def implied_settings(layer: Layer, slot: str) -> Parameter:
    """The settings of a slot for which the layer has no field."""
    stored = getattr(getattr(layer, "weight", None), "initializer", None)
    if isinstance(stored, Stored) and slot in stored.statistics:
        return Parameter(Stored(stored.arrays, stored.statistics[slot]))
    return Parameter()
