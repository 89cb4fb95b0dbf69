"""Where the time goes: stage by stage as the run recorded it, and layer by layer as measured now."""

from __future__ import annotations

import numpy as np

from flowlayers.errors import Error
from flowlayers.model.model import Model
from flowlayers.report.markup import Content, NothingToShow, bar, format_shape, legend, note, table, tag
from flowlayers.report.run import Run, algorithm_for

_STATES = {"busy": "busy", "starved": "starved of input", "blocked": "blocked by a full output"}
_REPEATS, _USUAL_BATCH = 5, 16


def stages(run: Run) -> Content:
    rows = []
    for stage in run.detail("stages"):
        total = sum(stage[state] for state in _STATES) or 1
        seconds = (f"{stage[state]:,.2f} s" for state in _STATES)
        rows.append((stage["name"], str(stage["workers"]), bar({s: stage[s] / total for s in _STATES}), *seconds))
    return (
        tag("p", run.detail("diagnosis")),
        note("Times are those of each stage's average worker."),
        legend(_STATES),
        table(("stage", "workers", "", *_STATES), "<>=>>>", rows),
    )


def layer_times(run: Run) -> Content:
    net, random = run.model.net, np.random.default_rng(0)
    declared = {name: (max(each.batch_size, _USUAL_BATCH), *each.shape) for name, each in net.inputs.items()}
    shapes = run.details.get("batch") or declared
    try:
        model = Model(net, algorithm=algorithm_for(net))
        batch = {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}  # 0 is always a valid label.
        for name, shape in shapes.items():
            if name in model.prediction_inputs:
                batch[name] = random.random(shape, np.float32)
        times = model.profile(batch, repeats=_REPEATS).layers
    except (Error, MemoryError) as error:
        raise NothingToShow(f"The layers cannot be timed here: {error}.") from error
    seconds = {name: each.forward + each.backward for name, each in times.items()}
    if not any(seconds.values()):
        raise NothingToShow("The net has no loss, so it has no training step to time.")
    total, longest = sum(seconds.values()), max(seconds.values())
    kinds = {node.name: type(node.layer).__name__ for node in net.nodes}
    rows = (
        (
            name,
            kinds.get(name, ""),
            bar({"forward": each.forward / longest, "backward": each.backward / longest}),
            f"{1e3 * each.forward:,.2f}",
            f"{1e3 * each.backward:,.2f}",
            f"{seconds[name] / total:.1%}",
            f"{each.flops / seconds[name] / 1e9:,.1f}" if seconds[name] else "-",
        )
        for name, each in sorted(times.items(), key=lambda item: -seconds[item[0]])
    )
    inputs = ", ".join(f"{name} {format_shape(shape)}" for name, shape in shapes.items())
    text = (
        f"Measured when this report was written, not during the run: on {model.device}, with a made-up batch of "
        f"the {'training' if run.details else 'declared'} shapes ({inputs}). The medians of {_REPEATS} passes "
        f"add up to {1e3 * total:,.1f} ms. A layer that was fused into another's kernel is counted there."
    )
    if not run.finished:
        text += " If the run was still going on this machine, the two slowed each other."
    head = ("layer", "type", "", "forward ms", "backward ms", "share", "GFLOP/s")
    return note(text), legend({"forward": "forward", "backward": "backward"}), table(head, "<<=>>>>", rows)
