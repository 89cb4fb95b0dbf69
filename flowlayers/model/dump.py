"""Everything that a pass through a net computed."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from flowlayers.model.net import Net


@dataclass(frozen=True)
class Dump:
    """By name: the inputs and each layer's output; and what flowed back to these and to the parameters."""

    values: dict[str, np.ndarray]
    gradients: dict[str, np.ndarray]


def first_fault(net: Net, values: Mapping[str, np.ndarray], parameters: Mapping[str, np.ndarray]) -> str:
    """Says where the first value that is not finite arose."""
    for name in net.inputs:
        if name in values and not np.isfinite(values[name]).all():
            return f"the input {name!r} holds NaN or infinity; check the data"
    for node in net.nodes:
        if any(name in values and not np.isfinite(values[name]).all() for name in node.outputs):
            for name in node.parameters.values():
                if net.variables[name].slot.learned and not np.isfinite(parameters[name]).all():
                    return f"it arose in {node.name}, whose {name} is not finite; lower the rate or set clip_norm"
            largest = max(float(np.abs(values[name]).max()) for name in node.inputs)
            return f"it arose in {node.name}, from inputs up to {largest:.3g}; check their range, or lower the rate"
    return "the layers' values are finite, but their total is not; lower the rate"
