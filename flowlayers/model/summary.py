"""A net as a table."""

from __future__ import annotations

import math
from collections.abc import Sequence

from flowlayers.backends.opening import open_device
from flowlayers.compiler.kernels import flops
from flowlayers.compiler.sketch import Sketch
from flowlayers.distributed.traffic import rewired
from flowlayers.net.algorithms import BackPropagation
from flowlayers.net.plan import Plan, Request
from flowlayers.net.store import Store
from flowlayers.net.topology import Topology


def summarize(net: Topology, size: int) -> str:
    inputs = tuple((name, (size, *source.shape)) for name, source in net.inputs.items())
    store = Store(net, open_device("cpu", threads=1))

    def plan(request: Request) -> Plan:
        return Plan(store, request, BackPropagation(), fuse=True)

    work: dict[str, int] = {}
    for phase in ("test", "train"):
        recording = Plan(Store(net, Sketch()), Request(phase, inputs), BackPropagation(), fuse=False).recording
        operations = recording.program.operations
        work |= {node.name: sum(flops(operations[k]) for k in span) for node, span in recording.spans.items()}
    shapes, counts = net.shapes(dict(inputs)), {name: math.prod(view.shape) for name, view in store.parameters.items()}
    learned = {name: count for name, count in counts.items() if net.variables[name].slot.learned}
    rows = [("layer", "type", "output", "parameters", "FLOPs")]
    rows += [(name, "Input", shape_text(shape), "", "") for name, shape in inputs]
    uncounted = dict(learned)
    for node in net.nodes:
        own = sum(uncounted.pop(name, 0) for name in node.parameters.values())
        held = f"{own:,}" if own else "tied" * bool(learned.keys() & node.parameters.values())
        output = " + ".join(shape_text(shapes[name]) for name in node.outputs)
        rows.append((node.name, type(node.layer).__name__, output, held, f"{work.get(node.name, 0):,}"))
    rows.append(("total", "", "", f"{sum(learned.values()):,}", f"{sum(work.values()):,}"))

    training = plan(Request("train", inputs, reverse="backward"))
    gradients = sum(counts[name] for name in training.gradients)
    inference = plan(Request("test", inputs, net.predictions, measured=False))
    sizes = (sum(counts.values()), training.layout.floats + gradients, inference.layout.floats)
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
        rows.append((part.name, kind, str(part.rank), output, f"{held:,}" * bool(held), ", ".join(part.inputs)))
    total = (
        f"a batch of {size} on {ranks} ranks: {sum(traffic.buckets):,} bytes of gradients are summed in "
        f"{len(traffic.buckets)} bucket{'s' * (len(traffic.buckets) != 1)}, and {traffic.bridged:,} bytes of values "
        "cross bridges"
    )
    return "\n".join([table(rows, "<<><><"), total, *rewiring.notices])


def table(rows: Sequence[Sequence[str]], sides: str) -> str:
    """Columns of text, each set to the left or right by its "<" or ">" in `sides`."""
    layouts = [f"{side}{max(map(len, column))}" for side, column in zip(sides, zip(*rows, strict=True), strict=True)]
    return "\n".join("  ".join(map(format, row, layouts)).rstrip() for row in rows)


def shape_text(shape: tuple[int, ...]) -> str:
    return "x".join(map(str, shape)) or "scalar"
