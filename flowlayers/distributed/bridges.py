"""The two ends of an edge between ranks. Partitioning inserts them; no model file holds one."""

from __future__ import annotations

from typing import ClassVar

from flowlayers.layers.call import Call, Wire
from flowlayers.layers.layer import Layer
from flowlayers.tensor.shapes import Shape
from flowlayers.tensor.tensor import Tensor


class BridgeSrc(Layer):
    """Sends x to the rank `peer`, and takes its gradient from there."""

    peer: int

    def forward(self, call: Call, x: Tensor) -> Tensor:
        _wire(call).send(x, self.peer)
        return x

    def backward(self, call: Call, dy: Tensor, x: Tensor) -> Tensor:
        return _wire(call).receive(x.shape, self.peer)

    curvature = backward


class BridgeDst(Layer):
    """Gives the value of the shape `sizes` that the rank `peer` sent, and sends its gradient back."""

    peer: int
    sizes: Shape

    takes: ClassVar[tuple[int, int | None]] = (0, 0)

    def shape(self) -> Shape:
        return self.sizes

    def forward(self, call: Call) -> Tensor:
        return _wire(call).receive(self.sizes, self.peer)

    def backward(self, call: Call, dy: Tensor) -> None:
        _wire(call).send(dy, self.peer)

    curvature = backward


def _wire(call: Call) -> Wire:
    assert call.wire is not None
    return call.wire
