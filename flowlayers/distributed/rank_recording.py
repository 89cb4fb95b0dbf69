"""Walks one rank's parts of a rewired net."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from flowlayers.compiler.differentiate import Method
from flowlayers.distributed.buckets import Buckets
from flowlayers.distributed.rewiring import BridgeDst, BridgeSrc, Part
from flowlayers.layers.call import Call
from flowlayers.net.messages import Messages
from flowlayers.net.recording import Recording
from flowlayers.tensor.shapes import Shape
from flowlayers.tensor.tensor import Tensor, full


class RankRecording(Recording):
    """No rank can see whether a gradient will come from another. So all follow `whole`, a recording of the uncut net.

    An idle part gives only zeros and no gradient, so that all its work but its totals is dropped.
    """

    def __init__(
        self,
        whole: Recording,
        parts: Sequence[Part],
        shapes: Mapping[str, Shape],
        messages: Messages,
        replicated: Collection[str],
        **recording: Any,
    ) -> None:
        """`shapes` are those of the pieces. The gradients of the `replicated` parameters are summed over the ranks."""
        self._whole, self._piece_shapes, self._messages, self._replicated = whole, shapes, messages, replicated
        self._positions = {node.name: position for position, node in enumerate(whole.nodes)}
        self._returning = {name for node in whole.reversed_nodes for name in node.outputs if name in whole.gradients}
        self.working = {part.origin.name: part for part in parts if not part.carries and not part.idle}
        """This rank's part of each node, where it has one."""
        super().__init__(whole.net, parts, **recording)
        messages.finish_sending()

    def backpropagate(self, seeds: Mapping[str, Any], method: Method) -> dict[str, Tensor]:
        self._buckets = Buckets(self.net, self._whole.nodes, self._replicated, self._messages)
        self._own_gradients: dict[str, Tensor] = {}
        """What this rank has found so far for the replicated parameters."""
        gradients = super().backpropagate(seeds, method)
        self._messages.finish_sending()
        return gradients | self._buckets.totals(self._own_gradients)

    def _forward(self, node: Any, call: Call) -> None:
        self._finish_sending_before(node)
        if node.idle:
            self._zero(node.inputs, node.origin.inputs)
        call = replace(call, name=node.origin.name, rank_slice=node.rank_slice, messenger=self._messages)
        super()._forward(node, call)
        if node.idle:
            self._zero(node.outputs, node.origin.outputs)

    def _when_reversed(self, node: Any) -> str:
        is_reversed = node.carries in self._returning if node.carries else node.origin in self._whole.reversed_nodes
        return "always" if is_reversed else "never"

    def _backward(self, node: Any, method: Method, arriving: list[Tensor]) -> list[Tensor | None]:
        # Once a layer's parameters are done, their bucket leaves before the gradients of its inputs do.
        position = self._positions[node.origin.name]
        self._buckets.start_after(position - 1 if node.carries else position, self._own_gradients)
        self._finish_sending_before(node)
        if node.parameters:
            self._messages.poll()
        gradients, own = super()._backward(node, method, arriving), self._own_gradients
        if node.idle:
            return []
        for name, gradient in zip(node.parameters.values(), gradients[len(node.inputs) :], strict=True):
            if gradient is not None:
                own[name] = own[name] + gradient if name in own else gradient
        return gradients

    def _finish_sending_before(self, part: Part) -> None:
        if not isinstance(part.layer, BridgeSrc | BridgeDst):
            self._messages.finish_sending()

    def _zero(self, pieces: Sequence[str], values: Sequence[str]) -> None:
        for piece, value in zip(pieces, values, strict=True):
            self.shapes[piece] = self._piece_shapes[piece]
            self.values[piece] = full(self.shapes[piece], 0, self._whole.values[value].dtype)
