"""What crosses between the ranks in a training step."""

from __future__ import annotations

import math
from dataclasses import dataclass

from flowlayers.distributed.buckets import fill_buckets
from flowlayers.distributed.placement import Placement
from flowlayers.distributed.rank_plan import uncut_and_rewired
from flowlayers.distributed.rewiring import BridgeSrc, Rewiring
from flowlayers.net.algorithms import Algorithm
from flowlayers.net.plan import Request
from flowlayers.net.topology import Topology
from flowlayers.stream.order import share_of


@dataclass(frozen=True)
class Traffic:
    """In one training step: the bytes of each bucket of gradients, and those that cross bridges going forward."""

    buckets: list[int]
    bridged: int


def rewired(net: Topology, size: int, ranks: int) -> tuple[Rewiring, Traffic]:
    """For training on batches of `size`, shared as a stream shares them."""
    shapes = tuple((name, (size, *source.shape)) for name, source in net.inputs.items())
    shares = (tuple(len(share_of(size, rank, ranks)) for rank in range(ranks)),) * len(shapes)
    placement = Placement(net, ranks)
    whole, rewiring = uncut_and_rewired(
        placement, Request("train", shapes, reverse="backward", shares=shares), Algorithm()
    )
    buckets = fill_buckets(
        net, whole.nodes, [name for name in whole.gradient_names if name not in placement.parameters]
    )
    return rewiring, Traffic(
        [sum(4 * math.prod(net.variables[name].slot.shape) for name in names) for _, names in buckets],
        sum(4 * math.prod(rewiring.shapes[p.name]) for p in rewiring.parts if isinstance(p.layer, BridgeSrc)),
    )
