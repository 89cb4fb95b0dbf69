"""A net, fixed for one phase and one set of input shapes: fused, pruned, placed in memory and compiled."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from flowlayers.kernels.linking import Layout
from flowlayers.kernels.program import Program
from flowlayers.kernels.tensor import Tensor
from flowlayers.kernels.views import Shape, View, channels_last
from flowlayers.layers.call import RANDOM_KEY
from flowlayers.layers.loss.classification import Classifier
from flowlayers.layers.loss.loss import Loss
from flowlayers.net.algorithms import Algorithm
from flowlayers.net.recording import Recording, nodes_for
from flowlayers.net.store import Store


@dataclass(frozen=True)
class Request:
    """What a plan is for. With `measured`, it runs the whole net for its loss and metrics, not just for `outputs`.

    `reverse` is "backward", "curvature" or None; the caller gives the gradients of `seeds`. With `inspect`, nothing is
    fused, every value and gradient is kept, and the model's own gradients are left alone.
    """

    phase: str
    shapes: tuple[tuple[str, Shape], ...]
    outputs: tuple[str, ...] = ()
    measured: bool = True
    reverse: str | None = None
    seeds: tuple[str, ...] = ()
    inspect: bool = False


class Plan:
    """Write `inputs`, call `forward`, write `seeds`, call `reverse`. Neither call allocates an array."""

    reverse: Callable[[], None]

    def __init__(self, store: Store, request: Request, algorithm: Algorithm, fuse: bool) -> None:
        self.request, self._store = request, store
        self.random_key: View | None = None
        net, program = store.net, Program(store.device, weights_are_steady=request.reverse is None and fuse)
        self._program = program
        self.inputs = {name: View.dense(shape, channels_last(len(shape))) for name, shape in request.shapes}
        nodes = nodes_for(net, request.phase, [*request.outputs, *request.seeds, *(net.outputs * request.measured)])
        sources = {**self.inputs, **store.parameters}
        training, fuse = request.phase == "train", fuse and not request.inspect
        self.recording = recording = Recording(
            net, nodes, program, sources, self._state, training=training, fuse=fuse, shown=request.outputs
        )
        shown = [name for node in nodes for name in node.outputs] if request.inspect else request.outputs
        self.outputs = {name: recording.values[name].stored() for name in shown if name in recording.values}
        loss = algorithm.loss(recording) if request.measured else None
        self.has_loss = loss is not None
        self.metric_tables = [self._gather_metrics(loss, set())] if request.measured else []
        self.cut = len(program.operations)

        self.seeds = {name: program.empty(recording.shapes[name]).stored() for name in request.seeds}
        self.gradients: dict[str, View] = {}
        if request.reverse:
            seeds = {name: program.tensor(view) for name, view in self.seeds.items()}
            for name, gradient in algorithm.reverse(recording, request.reverse, seeds, request.inspect).items():
                if request.inspect:
                    self.gradients[name] = gradient.stored()
                elif name in net.variables and net.variables[name].trainable:
                    self.gradients[name] = store.companion(request.reverse, name)
                    program.deliver(self.gradients[name], gradient)
            self.metric_tables.append(
                self._gather_metrics(None, {key for keys, _ in self.metric_tables for key in keys})
            )
        visible = [view for views in (self.inputs, self.outputs, self.seeds, self.gradients) for view in views.values()]
        steady = store.parameters.values() if program.weights_are_steady else ()
        self.layout = Layout(program, [*visible, *(view for _, view in self.metric_tables if view)], steady)
        self.classifiers = [
            (node.name, node.inputs[1], recording.shapes[node.inputs[0]][1], node.layer.ignore_label)
            for node in nodes
            if isinstance(node.layer, Classifier) and node.inputs[1] in self.inputs
        ]
        """(layer, input, classes, ignored label) for each layer that takes its labels straight from the batch."""

    def link(self) -> None:
        self._forward, self.reverse = self.layout.link(self.cut)
        self._prepare, self._prepared_for = self._store.device.bind(self.layout.preparation), -1

    def forward(self) -> None:
        if self.layout.preparation and self._prepared_for != self._store.version:
            self._prepare()
            self._prepared_for = self._store.version
        if self.request.phase == "train":
            self._store.touch()  # Running statistics move.
        self._forward()

    def metrics(self, parts: int) -> dict[str, float]:
        """The metrics of the forward pass, and if `parts` is 2 of the reverse pass."""
        tables = [
            (keys, self._store.device.read(view)[:, 0].tolist()) for keys, view in self.metric_tables[:parts] if view
        ]
        return {key: value for keys, values in tables for key, value in zip(keys, values, strict=True)}

    def read(self, views: Mapping[str, View]) -> dict[str, np.ndarray]:
        return {name: self._store.device.read(view) for name, view in views.items()}

    def _state(self, key: str, shape: Shape, start: float) -> Tensor:
        view = self._store.memory(key, shape, start)
        if key == RANDOM_KEY:
            self.random_key = view
        return self._program.tensor(view)

    def _gather_metrics(self, loss: Tensor | None, known: set[str]) -> tuple[list[str], View | None]:
        """A table of (value, count) rows, so that one read fetches them all. The first accuracy is plain `accuracy`."""
        metrics: dict[str, tuple[Any, Any]] = {} if loss is None else {"loss": (loss, None)}
        losses = [node.name for node in self.recording.nodes if isinstance(node.layer, Loss)]
        if loss is not None and len(losses) > 1:
            metrics |= {f"{name}.loss": (self.recording.values[name], None) for name in losses}
        for node, call in self.recording.calls.items():
            for key, report in call.reports.items():
                metrics[key if key == "accuracy" and key not in metrics else f"{node.name}.{key}"] = report
        keys = [key for key in metrics if key not in known]
        if not keys:
            return keys, None
        table, records = self._program.empty((len(keys), 2)), self.request.shapes[0][1][0]
        for row, (value, count) in enumerate(metrics[key] for key in keys):
            self._program.assign((table[row, 0], value), (table[row, 1], records if count is None else count))
        return keys, table.stored()
