"""A net, fixed for one phase and one set of input shapes: fused, pruned, placed in memory and compiled."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from flowlayers.compiler.allocate import Layout, bind
from flowlayers.compiler.program import Program
from flowlayers.compiler.views import Shape, View, channels_last
from flowlayers.layers.call import RANDOM_KEY, Region
from flowlayers.layers.classification import Classifier
from flowlayers.layers.loss import Loss
from flowlayers.net.algorithms import Algorithm
from flowlayers.net.node import LayerNode
from flowlayers.net.recording import Recording, nodes_for
from flowlayers.net.store import Store
from flowlayers.net.topology import Topology
from flowlayers.tensor.tensor import Tensor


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
    shares: tuple[tuple[int, ...], ...] = ()
    """On several ranks, `shapes` are those of the whole batch, and this has each rank's records of each input."""

    @property
    def records(self) -> int:
        return self.shapes[0][1][0]

    @property
    def only_predicts(self) -> bool:
        """Whether the caller is done with the plan once it has read the outputs, so that plans can share an arena."""
        return not self.measured and self.reverse is None

    def wanted(self, net: Topology) -> list[str]:
        """The values that must be computed."""
        return [*self.outputs, *self.seeds, *(net.outputs * self.measured)]


class Plan:
    """Write `inputs`, call `forward`, write `seeds`, call `reverse`. Neither call allocates an array."""

    reverse: Callable[[], None]

    def __init__(self, store: Store, request: Request, algorithm: Algorithm, fuse: bool) -> None:
        self.request, self._store = request, store
        self._program = Program(store.device, weights_are_steady=request.reverse is None and fuse)
        self._state = _State(store, self._program)
        self.seeds: dict[str, View] = {}
        self.gradients: dict[str, View] = {}
        self.other_spans: list[tuple[LayerNode, int, range]] = []
        """Operations that no layer's method added: on whose behalf, and in the forward (0) or the reverse pass (1)."""
        self.nodes = nodes_for(store.net, request.phase, request.wanted(store.net))
        self._record(algorithm, fuse and not request.inspect)
        self.random_key = self._state.random_key

    def __del__(self) -> None:
        if "layout" in vars(self):
            self.layout.release()

    def _record(self, algorithm: Algorithm, fuse: bool) -> None:
        request, store, net, program = self.request, self._store, self._store.net, self._program
        self.inputs = {name: View.dense(shape, channels_last(len(shape))) for name, shape in request.shapes}
        sources, training = {**self.inputs, **store.parameters}, request.phase == "train"
        self.recording = recording = Recording(
            net, self.nodes, program, sources, self._state, training=training, fuse=fuse, shown=request.outputs
        )
        shown = [name for node in self.nodes for name in node.outputs] if request.inspect else request.outputs
        self.outputs = {name: recording.values[name].stored() for name in shown if name in recording.values}
        with self._charged(self.nodes[-1:], 0):
            loss = algorithm._loss(recording) if request.measured else None
        self.has_loss = loss is not None
        self.metric_tables = [self._table(self._metrics(loss))] if request.measured else []
        self.cut = len(program.operations)
        self.classifiers = [
            (node.name, node.inputs[1], recording.shapes[node.inputs[0]][1], node.layer.ignore_label)
            for node in self.nodes
            if isinstance(node.layer, Classifier) and node.inputs[1] in self.inputs
        ]
        """(layer, input, classes, ignored label) for each layer that takes its labels straight from the batch."""

        self.seeds = {name: program.empty(recording.shapes[name]).stored() for name in request.seeds}
        if request.reverse:
            seeds = {name: program.tensor(view) for name, view in self.seeds.items()}
            with self._charged(self.nodes[-1:], 1):
                gradients = algorithm._reverse(recording, request.reverse, seeds, request.inspect)
            for name, gradient in gradients.items():
                if request.inspect:
                    self.gradients[name] = gradient.stored()
                elif name in net.variables and net.variables[name].trainable:
                    self.gradients[name] = store.companion(request.reverse, name)
                    with self._charged([node for node in self.nodes if name in node.parameters.values()], 1):
                        program.deliver(self.gradients[name], gradient)
            known = {key for keys, _ in self.metric_tables for key in keys}
            self.metric_tables.append(self._table({k: v for k, v in self._metrics(None).items() if k not in known}))

    @functools.cached_property
    def layout(self) -> Layout:
        visible = [view for views in (self.inputs, self.outputs, self.seeds, self.gradients) for view in views.values()]
        steady = self._store.parameters.values() if self._program.weights_are_steady else ()
        tables = [view for _, view in self.metric_tables if view]
        return Layout(self._program, [view for view in (*visible, *tables) if 0 not in view.shape], steady)

    def link(self) -> None:
        self._forward, self.reverse = self.layout.link(
            self.cut, shared=self._store.shared, own_arena=not self.request.only_predicts
        )
        self._prepare, self._prepared_for = bind(self._store.device, self.layout.preparation), -1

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
        read = self._store.device.read
        return {name: np.empty(v.shape, np.float32) if 0 in v.shape else read(v) for name, v in views.items()}

    @contextlib.contextmanager
    def _charged(self, nodes: Sequence[LayerNode], part: int) -> Iterator[None]:
        start = len(self._program.operations)
        yield
        self.other_spans += [(node, part, range(start, len(self._program.operations))) for node in nodes[:1]]

    def _metrics(self, loss: Tensor | None) -> dict[str, tuple[Any, Any]]:
        """Each metric's value, and its count if that is not the number of records."""
        recording = self.recording
        found = {
            key: recording.calls[node].reports[report] if report else (recording.values[node.name], None)
            for key, (node, report) in metric_sources(recording, loss is not None).items()
        }
        return found if loss is None else {"loss": (loss, None), **found}

    def _table(self, metrics: Mapping[str, tuple[Any, Any]]) -> tuple[list[str], View | None]:
        """A table of (value, count) rows, so that one read fetches them all."""
        if not metrics:
            return [], None
        table, records = self._program.empty((len(metrics), 2)), self.request.records
        for row, (value, count) in enumerate(metrics.values()):
            self._program.assign((table[row, 0], value), (table[row, 1], records if count is None else count))
        return list(metrics), table.stored()


class _State:
    """Gives layers the arrays that last between steps. It does not refer to its plan, so that is freed at once."""

    def __init__(self, store: Store, program: Program) -> None:
        self._store, self._program = store, program
        self.random_key: View | None = None

    def __call__(self, key: str, shape: Shape, start: float, region: Region) -> Tensor:
        memory = self._store.memory(key, shape, start)
        memory.region = region
        if key == RANDOM_KEY:
            self.random_key = memory.view
        return self._program.tensor(memory.view.select(region))


def metric_sources(recording: Recording, with_losses: bool) -> dict[str, tuple[LayerNode, str | None]]:
    """For each metric but the total loss: its node, and its report, or None for the node's output.

    The first accuracy is plain `accuracy`.
    """
    losses = [node for node in recording.nodes if isinstance(node.layer, Loss)]
    sources: dict[str, tuple[LayerNode, str | None]] = {}
    if with_losses and len(losses) > 1:
        sources |= {f"{node.name}.loss": (node, None) for node in losses}
    for node, call in recording.calls.items():
        for key in call.reports:
            sources[key if key == "accuracy" and key not in sources else f"{node.name}.{key}"] = (node, key)
    return sources
