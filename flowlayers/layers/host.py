"""Runs a NumPy function in the middle of a step, for work that no kernel can do, such as sorting."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from flowlayers.compiler.device import Device
from flowlayers.compiler.views import View
from flowlayers.tensor.effects import CallHost, Pack
from flowlayers.tensor.shapes import Shape
from flowlayers.tensor.tensor import Tensor, stop_gradient


@dataclass(frozen=True, eq=False)
class _Arguments(Pack):
    """A buffer with the function's arguments, and after them room for its result."""

    def evaluate(self, *arrays: Any) -> Any:
        return arrays


@dataclass(frozen=True, eq=False)
class _HostFunction(CallHost):
    meaning: Callable[..., np.ndarray] = field(repr=False)

    def evaluate(self, *packs: Any) -> Any:
        return [*packs[0], self.meaning(*packs[0])]


def on_host(function: Callable[..., np.ndarray], arguments: Sequence[Tensor], shape: Shape) -> Any:
    """function(*arguments), which gives floats of `shape`. No gradient passes, and a GPU waits for the host."""
    shapes = [x.shape for x in arguments]
    ends = list(itertools.accumulate(map(math.prod, shapes)))

    def run(device: Device, buffer: View) -> None:
        parts = np.split(device.read(buffer), ends)
        result = function(*(part.reshape(each) for part, each in zip(parts, shapes, strict=False)))
        device.write(buffer, np.concatenate([*parts[:-1], result.ravel()], dtype=np.float32))

    first, *others = (stop_gradient(x.astype(float)) for x in arguments)
    buffer = first.apply(_Arguments((*shapes, shape), channels_last=False), *others)
    return stop_gradient(buffer.apply(_HostFunction(run, function)).item_of(len(shapes), shape))
