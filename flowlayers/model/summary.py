"""A net as a table."""

from __future__ import annotations

import collections
import math
from collections.abc import Sequence

from flowlayers.backends.opening import open_device
from flowlayers.compiler.device import MetaDevice
from flowlayers.compiler.kernels import flops
from flowlayers.distributed.rank_plan import rewired
from flowlayers.net.algorithms import Algorithm
from flowlayers.net.plan import Plan, Request
from flowlayers.net.store import Store
from flowlayers.net.topology import Topology


def summarize(net: Topology, size: int) -> str:
    inputs = tuple((name, (size, *source.shape)) for name, source in net.inputs.items())
    store = Store(net, open_device("cpu", threads=1))

    def plan(request: Request) -> Plan:
        return Plan(store, request, Algorithm(), fuse=True)

    work: dict[str, int] = {}
    for phase in ("test", "train"):
        program = Plan(Store(net, MetaDevice()), Request(phase, inputs), Algorithm(), fuse=False).allocation.program
        in_phase: collections.Counter[str] = collections.Counter()
        for operation, origin in zip(program.operations, program.origins, strict=True):
            in_phase[origin.layer] += flops(operation)
        work |= {layer: count for layer, count in in_phase.items() if layer}
    shapes, counts = net.shapes(dict(inputs)), {name: math.prod(view.shape) for name, view in store.parameters.items()}
    learned = {name: count for name, count in counts.items() if net.variables[name].slot.learned}
    rows = [("layer", "type", "output", "parameters", "FLOPs")]
    rows += [(name, "Input", shape_text(shape), "", "") for name, shape in inputs]
    uncounted = dict(learned)
    for node in net.nodes:
        own = sum(uncounted.pop(name, 0) for name in node.parameters.values())
        is_tied = not learned.keys().isdisjoint(node.parameters.values())
        held = f"{own:,}" if own else "tied" if is_tied else ""
        output = " + ".join(shape_text(shapes[name]) for name in node.outputs)
        rows.append((node.name, type(node.layer).__name__, output, held, f"{work.get(node.name, 0):,}"))
    rows.append(("total", "", "", f"{sum(learned.values()):,}", f"{sum(work.values()):,}"))

    training = plan(Request("train", inputs, reverse="backward"))
    gradients = sum(counts[name] for name in training.gradient_names)
    inference = plan(Request("test", inputs, net.predictions, measured=False))
    sizes = (sum(counts.values()), training.allocation.floats + gradients, inference.allocation.floats)
    weights, train, predict = (f"{4 * floats / 2**20:,.1f} MiB" for floats in sizes)
    memory = (
        f"weights {weights}; a batch of {size} takes {train} more to train, optimizer aside, or {predict} to predict"
    )
    return table(rows, "<<<>>") + "\n" + memory


def summarize_parts(net: Topology, size: int, ranks: int) -> str:
    rewiring, traffic = rewired(net, size, ranks)
    rows = [("layer", "type", "rank", "output", "parameters", "reads")]
    for part in (part for part in rewiring.parts if not part.idle):
        held = sum(math.prod(slot.shape) for slot in part.slots(rewiring.shapes).values() if slot.learned)
        output = " + ".join(shape_text(rewiring.shapes[name]) for name in part.outputs)
        kind = type(part.layer).__name__
        rows.append((part.name, kind, str(part.rank), output, f"{held:,}" if held else "", ", ".join(part.inputs)))
    total = (
        f"a batch of {size} on {ranks} ranks: {sum(traffic.buckets):,} bytes of gradients are summed in "
        f"{len(traffic.buckets)} {'bucket' if len(traffic.buckets) == 1 else 'buckets'}, and {traffic.bridged:,} bytes "
        "of values cross bridges"
    )
    return "\n".join([table(rows, "<<><><"), total, *rewiring.notices])


def table(rows: Sequence[Sequence[str]], sides: str) -> str:
    """Columns of text, each set to the left or right by its "<" or ">" in `sides`."""
    layouts = [f"{side}{max(map(len, column))}" for side, column in zip(sides, zip(*rows, strict=True), strict=True)]
    return "\n".join("  ".join(map(format, row, layouts)).rstrip() for row in rows)


def shape_text(shape: tuple[int, ...]) -> str:
    return "x".join(map(str, shape)) or "scalar"
