"""Walks one rank's parts of a rewired net."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from flowlayers.distributed.bridges import BridgeDst, BridgeSrc
from flowlayers.distributed.buckets import Buckets
from flowlayers.distributed.messages import Messages
from flowlayers.distributed.rewiring import Part
from flowlayers.layers.call import Call
from flowlayers.net.node import LayerNode
from flowlayers.net.recording import Recording
from flowlayers.tensor.shapes import Shape
from flowlayers.tensor.tensor import Tensor


class PartRecording(Recording):
    """No rank can see whether a gradient will come from another. So all follow `whole`, a recording of the uncut net.

    An idle part gives only zeros and no gradient, so that all its work but its totals is dropped.
    """

    def __init__(
        self,
        whole: Recording,
        parts: Sequence[Part],
        shapes: Mapping[str, Shape],
        wire: Messages,
        buckets: Buckets,
        **recording: Any,
    ) -> None:
        self._whole, self._parts, self._piece_shapes, self._wire, self._buckets = whole, parts, shapes, wire, buckets
        self.working = {part.origin.name: part for part in parts if not part.carries and not part.idle}
        """This rank's part of each node, where it has one."""
        super().__init__(whole.net, parts, **recording)
        wire.settle()

    @property
    def top(self) -> LayerNode | None:
        return self.working.get(self._whole.nodes[-1].name)

    def reverse(self, method: str, seeds: Mapping[str, Tensor], everywhere: bool = False) -> dict[str, Tensor]:
        whole, self.gradients = self._whole, dict(seeds)
        positions = {node.name: at for at, node in enumerate(whole.nodes)}
        returning = {name for node in whole.reverse_spans for name in node.outputs if name in whole.gradients}
        for part in reversed(self._parts):
            # Where a layer's parameters are done, their bucket leaves before the values that it read go back.
            self._buckets.start_after(positions[part.origin.name] - bool(part.carries), self.gradients)
            if part.carries in returning if part.carries else part.origin in whole.reverse_spans:
                self.calls[part].needs_input_gradient = whole.calls[part.origin].needs_input_gradient
                self._settle_before(part)
                if part.parameters:
                    self._wire.nudge()
                self._reverse(part, method)
        self._wire.settle()
        return self.gradients

    def _call(self, node: LayerNode, call: Call) -> Call:
        assert isinstance(node, Part)
        return replace(call, name=node.origin.name, portion=node.portion, wire=self._wire)

    def _forward(self, node: LayerNode) -> None:
        assert isinstance(node, Part)
        self._settle_before(node)
        self._blank(node.inputs * node.idle)
        super()._forward(node)
        self._blank(node.outputs * node.idle)

    def _backward(self, node: LayerNode, method: str, gradients: Mapping[str, Tensor]) -> list[tuple[str, Tensor]]:
        assert isinstance(node, Part)
        found = super()._backward(node, method, gradients)
        return [] if node.idle else found

    def _settle_before(self, part: Part) -> None:
        if not isinstance(part.layer, BridgeSrc | BridgeDst):
            self._wire.settle()

    def _blank(self, names: Sequence[str]) -> None:
        for name in names:
            self.shapes[name] = self._piece_shapes[name]
            self.values[name] = self.program.full(self.shapes[name], 0)
