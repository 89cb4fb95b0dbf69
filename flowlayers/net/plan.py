"""A net, fixed for one phase and one set of input shapes: recorded as a graph, and compiled."""

from __future__ import annotations

import collections
import contextlib
import functools
import gc
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from flowlayers.compiler.allocate import Allocation, bind
from flowlayers.compiler.differentiate import Method
from flowlayers.compiler.passes import PASSES, compile_graph, run_passes
from flowlayers.compiler.views import View, channels_last
from flowlayers.errors import SettingError
from flowlayers.layers import validation
from flowlayers.layers.call import RANDOM_KEY, Region
from flowlayers.layers.loss import Loss
from flowlayers.net.algorithms import Algorithm, ForwardPass
from flowlayers.net.indices import indices_of
from flowlayers.net.node import LayerNode
from flowlayers.net.recording import Recording, nodes_for
from flowlayers.net.store import Store, array_input
from flowlayers.net.topology import Topology, check_names, input_types
from flowlayers.tensor.effects import Pause
from flowlayers.tensor.graph import Node, Origin, Tape, active_tape, record
from flowlayers.tensor.shapes import FLOAT, Shape
from flowlayers.tensor.tensor import Tensor, as_tensor, output, write_back

STAGES = ("record", "differentiate", *PASSES)
GRADIENT_OUTPUT = ":gradient of "
"""The start of the name of a graph's output that is a gradient. No value's name starts with a colon."""
Metrics = dict[str, tuple[Any, Any]]
"""Each metric's value, and its count if that is not the number of records."""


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
    reverse: Method | None = None
    seeds: tuple[str, ...] = ()
    inspect: bool = False
    profile: bool = False
    """Whether each operation must be able to run by itself, so that none joins a chain."""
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
        return [*self.outputs, *self.seeds, *(net.outputs if self.measured else ())]


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """Python's garbage collector would walk a growing graph again and again, for a fifth of the time of a deep net."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Plan:
    """Call `link` once. Then write `inputs`, call `forward`, write `seeds`, and call `reverse`; none allocates."""

    reverse: Callable[[], None]

    def __init__(self, store: Store, request: Request, algorithm: Algorithm, fuse: bool) -> None:
        self.request, self.store, self._algorithm, self._fuse = request, store, algorithm, fuse and not request.inspect
        self.nodes = nodes_for(store.net, request.phase, request.wanted(store.net))
        self.inputs: dict[str, View] = {}
        self.seeds: dict[str, View] = {}
        self.gradient_names: list[str] = []
        self.metric_tables: list[tuple[list[str], View | None]] = []
        """The names and the (value, count) rows of the forward pass's metrics, and then of the reverse pass's."""
        self._state = _State(store)
        with _collector_paused(), Tape() as tape:
            self._record()
        self.graph, self.random_key = tape.graph(), self._state.random_key

    def __del__(self) -> None:
        if "allocation" in vars(self):
            self.allocation.release()

    @functools.cached_property
    def allocation(self) -> Allocation:
        with _collector_paused():
            return compile_graph(self.graph, self.store.device, self._fixed_arrays(), chains=not self.request.profile)

    @functools.cached_property
    def outputs(self) -> dict[str, View]:
        return {
            name: view for name, view in self.allocation.program.outputs.items() if not name.startswith(GRADIENT_OUTPUT)
        }

    @functools.cached_property
    def gradients(self) -> dict[str, View]:
        if self.request.inspect:
            return {name: self.allocation.program.outputs[GRADIENT_OUTPUT + name] for name in self.gradient_names}
        return {name: self.store.buffer_for(self.request.reverse or "", name) for name in self.gradient_names}

    def printed(self, after: str) -> str:
        """The graph or the program as one of the STAGES leaves it."""
        if after in PASSES:
            return str(
                dict(zip(PASSES, run_passes(self.graph, self.store.device, self._fixed_arrays()), strict=True))[after]
            )
        lines = str(self.graph.pruned()).splitlines()
        pause = next(number for number, line in enumerate(lines) if line.endswith("= Pause()"))
        return "\n".join(lines[:pause] if after == "record" else lines)

    def link(self) -> None:
        self._forward, self.reverse = self.allocation.link(self.store.shared, own_arena=not self.request.only_predicts)
        self._prepare, self._prepared_for = bind(self.store.device, list(self.allocation.preparation.values())), -1

    def forward(self) -> None:
        if self.allocation.preparation and self._prepared_for != self.store.version:
            self._prepare()
            self._prepared_for = self.store.version
        if self.request.phase == "train" or self._state.changes_parameters:
            self.store.touch()  # Running statistics move.
        self._forward()

    def metrics(self, parts: int) -> dict[str, float]:
        """The metrics of the forward pass, and if `parts` is 2 of the reverse pass."""
        read = self.store.device.read
        tables = [(keys, read(view)[:, 0].tolist()) for keys, view in self.metric_tables[:parts] if view]
        return {key: value for keys, values in tables for key, value in zip(keys, values, strict=True)}

    def read(self, views: Mapping[str, View]) -> dict[str, np.ndarray]:
        read = self.store.device.read
        return {name: np.empty(v.shape, v.dtype) if 0 in v.shape else read(v) for name, v in views.items()}

    def _fixed_arrays(self) -> list[View]:
        return list(self.store.parameters.values()) if self.request.reverse is None and self._fuse else []

    def _record(self) -> None:
        request, net = self.request, self.store.net
        sources = self._new_inputs(dict(request.shapes)) | self._state.parameters
        training = request.phase == "train"
        self.recording = recording = Recording(
            net, self.nodes, sources, self._state, training=training, fuse=self._fuse, everywhere=request.inspect
        )
        shown = [name for node in self.nodes for name in node.outputs] if request.inspect else request.outputs
        for name in shown:
            if name in recording.values:
                output(name, recording.values[name])
        found = (indices_of(node, recording.shapes) for node in self.nodes)
        self.indices = [indices for indices in found if indices and indices.source in self.inputs]
        """The labels and indices that layers take straight from the batch."""
        calls = {node.name: call for node, call in recording.calls.items()}
        self._forward_pass = ForwardPass(self.nodes, calls, recording.values, self._backpropagate)
        loss = self._loss() if request.measured else None
        self.has_loss = loss is not None
        if request.measured:
            self._record_metrics(self._metrics(loss))
        self._end_forward_pass()
        if request.reverse:
            self.seeds = {name: _temporary(recording.shapes[name], FLOAT) for name in request.seeds}
            gradients = self._gradients()
            trainable = [name for name in gradients if name in net.variables and net.variables[name].trainable]
            self._record_gradients({name: gradients[name] for name in (gradients if request.inspect else trainable)})
            known = {key for keys, _ in self.metric_tables for key in keys}
            self._record_metrics({key: pair for key, pair in self._metrics(None).items() if key not in known})
            self._state.write_back(recording.values)
        del self._forward_pass  # It refers to this plan, whose memory must be freed as soon as the plan is dropped.

    def _new_inputs(self, shapes: Mapping[str, Shape]) -> dict[str, Tensor]:
        types = input_types(self.store.net)
        self.inputs = {name: _temporary(shape, types[name]) for name, shape in shapes.items()}
        return {name: array_input(name, view) for name, view in self.inputs.items()}

    def _loss(self) -> Tensor | None:
        with active_tape().on_behalf_of(Origin(self.nodes[-1].name if self.nodes else "")):
            return self._algorithm.loss(self._forward_pass)

    def _end_forward_pass(self) -> None:
        self._state.write_back(self.recording.values)
        record(Pause())

    def _gradients(self) -> Mapping[str, Tensor]:
        self._has_backpropagated, net = False, self.store.net
        with active_tape().on_behalf_of(Origin(self.nodes[-1].name if self.nodes else "", backward=True)):
            gradients = self._algorithm.gradients(self._forward_pass)
        title = type(self._algorithm).__name__
        if not self._has_backpropagated and (self.request.reverse != "backward" or self.seeds):
            raise SettingError(f"{title} has no curvature pass, and takes no gradients from outside")
        check_names(
            net, [name for name in gradients if name not in net.variables and name not in self.recording.values]
        )
        for name, gradient in gradients.items():
            if (shape := self.recording.shapes.get(name)) is not None:
                fits = isinstance(gradient, Tensor) and gradient.shape == shape
                validation.require(
                    fits, f"{title}: the gradient of {name} must be a tensor of {shape}, but is {gradient!r}"
                )
        return gradients

    def _backpropagate(self, given: Mapping[str, Any]) -> dict[str, Tensor]:
        check_names(self.store.net, given)
        self._has_backpropagated = True
        losses = {node.name: 1.0 for node in self.nodes if isinstance(node.layer, Loss)}
        seeds = {name: array_input(f"gradient of {name}", view) for name, view in self.seeds.items()}
        return self.recording.backpropagate({**losses, **seeds, **given}, self.request.reverse or "backward")

    def _record_gradients(self, gradients: Mapping[str, Tensor]) -> None:
        self.gradient_names = list(gradients)
        for name, gradient in gradients.items():
            with active_tape().on_behalf_of(gradient.node.origin):
                if self.request.inspect:
                    output(GRADIENT_OUTPUT + name, gradient)
                else:
                    view = self.store.buffer_for(self.request.reverse or "", name)
                    write_back((array_input(f"gradient of {name}", view), gradient))

    def _metrics(self, loss: Tensor | None) -> Metrics:
        recording = self.recording
        found = {
            key: recording.calls[node].reports[report] if report else (recording.values[node.name], None)
            for key, (node, report) in metric_sources(recording, loss is not None).items()
        }
        return found if loss is None else {"loss": (loss, None), **found}

    def _record_metrics(self, metrics: Metrics) -> None:
        """Writes them to one table, so that one read fetches them all."""
        table = View.dense((len(metrics), 2))
        for row, (key, (value, count)) in enumerate(metrics.items()):
            pair = [as_tensor(x) for x in (value, self.request.records if count is None else count)]
            validation.require(
                pair[0].size == pair[1].size == 1, f"the metric {key} must be a scalar, but is {pair[0].shape}"
            )
            cells = [array_input(name, table.select([row, k])) for k, name in enumerate((key, f"count of {key}"))]
            write_back(*((cell, x.reshape(())) for cell, x in zip(cells, pair, strict=True)))
        self.metric_tables.append((list(metrics), table if metrics else None))


def _temporary(shape: Shape, dtype: np.dtype) -> View:
    return View.dense(shape, channels_last(len(shape)), dtype=dtype)


class _State:
    """Gives layers the arrays that last between steps, and writes back what they assign to those."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self.random_key: View | None = None
        self.changes_parameters = False
        self._memories: dict[tuple[str, Shape], tuple[Tensor, Tensor]] = {}
        """For each memory: its input to the graph, and the handle to which layers assign."""
        self._written: dict[Node, Node] = {}

    @functools.cached_property
    def parameters(self) -> dict[str, Tensor]:
        return {name: array_input(name, view) for name, view in self._store.parameters.items()}

    def __call__(self, key: str, shape: Shape, start: float, region: Region) -> Tensor:
        if (key, shape) not in self._memories:
            memory = self._store.memory(key, shape, start)
            memory.region = region
            if key == RANDOM_KEY:
                self.random_key = memory.view
            array = array_input(key, memory.view.select(region))
            self._memories[key, shape] = array, array.copy()
        return self._memories[key, shape][1]

    def write_back(self, values: Mapping[str, Tensor]) -> None:
        """`values` has the latest value of each parameter. A layer's arrays of one shape are written in one pass."""
        parameters = [(array, values[name]) for name, array in self.parameters.items()]
        self.changes_parameters |= any(array.node is not value.node for array, value in parameters)
        groups = collections.defaultdict(list)
        for array, value in (*parameters, *self._memories.values()):
            if value.node is not self._written.get(array.node, array.node):
                self._written[array.node] = value.node
                groups[value.node.origin, value.shape].append((array, value))
        for (origin, _), pairs in groups.items():
            with active_tape().on_behalf_of(origin):
                write_back(*pairs)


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
