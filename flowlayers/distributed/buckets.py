"""Sums gradients over the ranks while the backward pass goes on."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence

from flowlayers.net.messages import Messages
from flowlayers.net.node import LayerNode
from flowlayers.net.topology import Topology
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
