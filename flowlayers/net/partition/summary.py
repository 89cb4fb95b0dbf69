"""A rewired net as a table."""

from __future__ import annotations

import math
from dataclasses import dataclass

from flowlayers.layers.connection.bridges import BridgeSrc
from flowlayers.net.algorithms import BackPropagation
from flowlayers.net.net import Net
from flowlayers.net.partition.buckets import fill_buckets
from flowlayers.net.partition.placement import Placement
from flowlayers.net.partition.plan import sketched
from flowlayers.net.partition.rewiring import Rewiring
from flowlayers.net.plan import Request
from flowlayers.net.summary import shape_text, table
from flowlayers.stream.order import share_of


@dataclass(frozen=True)
class Traffic:
    """In one training step: the bytes of each bucket of gradients, and those that cross bridges going forward."""

    buckets: list[int]
    bridged: int


def rewired(net: Net, size: int, ranks: int) -> tuple[Rewiring, Traffic]:
    """For training on batches of `size`, shared as a stream shares them."""
    shapes = tuple((name, (size, *source.shape)) for name, source in net.inputs.items())
    shares = (tuple(len(share_of(size, rank, ranks)) for rank in range(ranks)),) * len(shapes)
    placement = Placement(net, ranks)
    whole, rewiring = sketched(
        placement, Request("train", shapes, reverse="backward", shares=shares), BackPropagation()
    )
    buckets = fill_buckets(net, whole.nodes, [name for name in whole.gradients if name not in placement.parameters])
    return rewiring, Traffic(
        [sum(4 * math.prod(net.variables[name].slot.shape) for name in names) for _, names in buckets],
        sum(4 * math.prod(rewiring.shapes[p.name]) for p in rewiring.parts if isinstance(p.layer, BridgeSrc)),
    )


def summarize_parts(net: Net, size: int, ranks: int) -> str:
    rewiring, traffic = rewired(net, size, ranks)
    rows = [("layer", "type", "rank", "output", "parameters", "reads")]
    for part in (part for part in rewiring.parts if not part.idle):
        held = sum(math.prod(slot.shape) for slot in part.slots(rewiring.shapes).values() if slot.learned)
        output = " + ".join(shape_text(rewiring.shapes[name]) for name in part.outputs)
        kind = type(part.layer).__name__
        rows.append((part.name, kind, str(part.rank), output, f"{held:,}" * bool(held), ", ".join(part.inputs)))
    total = (
        f"a batch of {size} on {ranks} ranks: {sum(traffic.buckets):,} bytes of gradients are summed in "
        f"{len(traffic.buckets)} bucket{'s' * (len(traffic.buckets) != 1)}, and {traffic.bridged:,} bytes of values "
        "cross bridges"
    )
    return "\n".join([table(rows, "<<><><"), total, *rewiring.notices])
