"""Where the time of a step goes, layer by layer."""

from __future__ import annotations

import time
from dataclasses import dataclass

import numpy as np

from flowlayers.compiler.allocate import bind
from flowlayers.compiler.kernels import flops
from flowlayers.model.summary import table
from flowlayers.net.plan import Plan


@dataclass(frozen=True)
class LayerTime:
    """Median seconds, and the operations that were actually run."""

    forward: float
    backward: float
    flops: int


@dataclass(frozen=True)
class Profile:
    """A layer that was fused into a later one's kernel shows little time, and that one shows both.

    Layers are timed one after another. A CPU otherwise runs them in chains, so a step takes less than their total.
    """

    layers: dict[str, LayerTime]

    def __str__(self) -> str:
        total = LayerTime(
            *(sum(getattr(each, part) for each in self.layers.values()) for part in LayerTime.__match_args__)
        )
        rows = [("layer", "forward ms", "backward ms", "share", "GFLOP/s")]
        for name, each in (*self.layers.items(), ("total", total)):
            seconds = each.forward + each.backward
            share, rate = seconds / (total.forward + total.backward), each.flops / seconds / 1e9 if seconds else 0
            rows.append(
                (name, f"{1e3 * each.forward:.3f}", f"{1e3 * each.backward:.3f}", f"{share:.1%}", f"{rate:.1f}")
            )
        return table(rows, "<>>>>")


def measure(plan: Plan, repeats: int) -> Profile:
    """Runs the plan's operations again in their order, a layer's at a time. The plan must have been run once."""
    needed, program, device = plan.allocation.operations, plan.allocation.program, plan.store.device
    runs: list[tuple[tuple[str, int], list[int]]] = []
    for number in needed:
        owner = program.origins[number].layer or "(metrics and copies)", int(number >= program.pauses[0])
        if not runs or runs[-1][0] != owner:
            runs.append((owner, []))
        runs[-1][1].append(number)
    calls = [bind(device, [needed[number] for number in numbers]) for _, numbers in runs]
    seconds = np.zeros((repeats, len(calls)))
    for repeat, index in np.ndindex(seconds.shape):
        start = time.perf_counter()
        calls[index]()
        device.wait()
        seconds[repeat, index] = time.perf_counter() - start
    sums = {node.name: [0.0, 0.0, 0] for node in plan.nodes}
    for ((name, part), numbers), median in zip(runs, np.median(seconds, axis=0), strict=True):
        entry = sums.setdefault(name, [0.0, 0.0, 0])
        entry[part] += float(median)
        entry[2] += sum(flops(needed[number]) for number in numbers)
    return Profile({name: LayerTime(first, second, int(work)) for name, (first, second, work) in sums.items()})
