"""The operations by which a graph acts on the world. They run in program order."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from flowlayers.tensor.graph import Op
from flowlayers.tensor.shapes import FLOAT, Shape


class Effect(Op):
    """An operation that has an effect, and no value of its own."""

    has_effect = True

    def shape(self, *shapes: Shape) -> Shape:
        return ()

    def dtype(self, *dtypes: np.dtype) -> np.dtype:
        return FLOAT

    def evaluate(self, *arrays: Any) -> None:
        return None


@dataclass(frozen=True)
class Output(Effect):
    """Keeps its input for the host to read."""

    name: str


@dataclass(frozen=True)
class WriteBack(Effect):
    """Writes to arrays outside the graph. Its inputs are some Input nodes of one shape, then a new value for each.

    An Input node still stands for the old values afterwards, so no read depends on where a WriteBack is placed.
    """


@dataclass(frozen=True)
class Pause(Effect):
    """Ends a stage of the program. The host takes over here, as it does between the forward and the backward pass."""


@dataclass(frozen=True, eq=False)
class Pack(Effect):
    """One buffer that holds arrays of `shapes` in a row, for a message. It is filled from its inputs, if it has any."""

    shapes: tuple[Shape, ...]
    channels_last: bool


@dataclass(frozen=True, eq=False)
class CallHost(Effect):
    """Calls `function(device, view)` on a Pack's buffer, which it may change. Items of this node read the buffer."""

    function: Callable[[Any, Any], None] = field(repr=False)
