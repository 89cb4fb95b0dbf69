"""Walks one rank's parts of a rewired net, and sums gradients over the ranks while the backward pass goes on."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from flowlayers.compiler.differentiate import Method
from flowlayers.distributed.rewiring import BridgeDst, BridgeSrc, Part
from flowlayers.layers.call import Call
from flowlayers.net.messages import Messages
from flowlayers.net.node import LayerNode
from flowlayers.net.recording import Recording
from flowlayers.net.topology import Topology
from flowlayers.tensor.shapes import Shape
from flowlayers.tensor.tensor import Tensor, full

BUCKET_FLOATS = 32 * 1024
"""A bucket closes at this size, at which a fast network takes about as long for its bytes as for its latency."""


def fill_buckets(net: Topology, nodes: Sequence[LayerNode], names: Collection[str]) -> list[tuple[int, list[str]]]:
    """The parameters `names` in the order of the backward pass. Each bucket comes with the node that completes it."""
    first_use = {name: at for at, node in reversed(list(enumerate(nodes))) for name in node.parameters.values()}
    buckets: list[tuple[int, list[str]]] = []
    floats = BUCKET_FLOATS
    for name in sorted(names, key=lambda name: -first_use[name]):
        if floats >= BUCKET_FLOATS and (not buckets or buckets[-1][0] > first_use[name]):
            buckets.append((0, []))
            floats = 0
        buckets[-1] = first_use[name], [*buckets[-1][1], name]
        floats += math.prod(net.variables[name].slot.shape)
    return buckets


class Buckets:
    """Every rank starts the same buckets between the same two nodes, whichever parts it has."""

    def __init__(self, net: Topology, nodes: Sequence[LayerNode], names: Collection[str], messages: Messages) -> None:
        self._net, self._messages = net, messages
        self._waiting = fill_buckets(net, nodes, names)
        self._started: list[tuple[list[str], Callable[[], list[Tensor]]]] = []

    def start_after(self, position: int, gradients: Mapping[str, Tensor]) -> None:
        """Starts the buckets that only nodes after `position` add to."""
        while self._waiting and self._waiting[0][0] > position:
            _, names = self._waiting.pop(0)
            zeros = {name: full(self._net.variables[name].slot.shape, 0) for name in names}
            self._started.append(
                (names, self._messages.start_total([gradients.get(name, zeros[name]) for name in names]))
            )

    def totals(self, gradients: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Starts the buckets that are left, and waits for all."""
        self.start_after(-1, gradients)
        return {name: total for names, finish in self._started for name, total in zip(names, finish(), strict=True)}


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
        call.sizes = self._whole.calls[node.origin].sizes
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
