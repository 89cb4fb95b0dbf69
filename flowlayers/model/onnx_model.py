"""The net and the model for an ONNX graph, whose inputs need not be batches of records and have types of their own."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from flowlayers.errors import DataError, NetError
from flowlayers.layers import validation
from flowlayers.layers.layer import as_list
from flowlayers.layers.wiring import Input
from flowlayers.model.model import Fields, Model
from flowlayers.model.model_file import CHECKPOINT_PREFIX
from flowlayers.model.net import Net
from flowlayers.model.preprocessing import needs_preparing, prepare_pixels
from flowlayers.model.runner import arrays_for
from flowlayers.net.plan import GRADIENT_OUTPUT, Request
from flowlayers.onnx_import.graph import Graph
from flowlayers.onnx_import.layer import OnnxGraph, onnx_layer
from flowlayers.tensor.shapes import Shape

_SIDES = (224, 256, 512, 384, 299, 128, 96, 64, 32, 28, 16, 8, 4, 3, 2, 1)
"""A net is checked and summarised at one size. These are tried in turn for the sizes that a file leaves free."""


def net_for(graph: Graph, example: Shape | None = None, task: str | None = None) -> Net:
    """Returns the net of a graph. `example` is a shape for its first input, from which free sizes are taken."""
    validation.require(bool(graph.inputs), "has no inputs")
    for name in (*graph.outputs, *graph.weights):
        is_reserved = name == "__metadata__" or name.startswith((CHECKPOINT_PREFIX, GRADIENT_OUTPUT))
        validation.require(not is_reserved, f"the name {name!r} has a meaning of its own in a model; rename the value")
    taken = {*graph.inputs, *graph.outputs, *graph.weights, *(name for node in graph.nodes for name in node.outputs)}
    name = "onnx"
    while name in taken:
        name += "_"
    layer, failure = OnnxGraph(graph, name=name, task=task), None
    for shapes in _candidates(graph, example):
        try:
            inputs = [
                Input(name, shape[1:], batch_size=shape[0], dtype=float if port.dtype.kind == "f" else int)
                for (name, port), shape in zip(graph.inputs.items(), shapes, strict=True)
            ]
            layer.results(shapes)
        except NetError as error:
            failure = failure or error
        else:
            return Net(*as_list(layer(*inputs))[: len(graph.outputs)])
    has_free_sizes = any(isinstance(size, str) for port in graph.inputs.values() for size in port.sizes[1:])
    hint = "; if it works only at some sizes, name one with fl.interop.load(path, example=shape)"
    raise NetError(f"{failure}{hint if has_free_sizes else ''}")


def _candidates(graph: Graph, example: Shape | None) -> Iterator[tuple[Shape, ...]]:
    first, seen = next(iter(graph.inputs.values())), set()
    stated = dict(enumerate(example)) if example and len(example) == len(first.sizes) else {}
    named = {size: stated[axis] for axis, size in enumerate(first.sizes) if size and axis in stated and axis}
    trials = [(3, side, 1) for side in _SIDES] + [(1, side, 1) for side in _SIDES] + [(3, _SIDES[0], 2)]
    for given, channels, side, batch in [(True, *trials[0]), *((False, *trial) for trial in trials)]:
        shapes = []
        for port in graph.inputs.values():
            usual = [batch] + [side] * (len(port.sizes) - 1)
            if len(port.sizes) == 4 and not (isinstance(port.sizes[3], int) and port.sizes[3] <= 4):
                usual[1] = channels
            for axis, size in enumerate(port.sizes):
                if isinstance(size, int):
                    usual[axis] = size
                elif given and axis:
                    usual[axis] = stated.get(axis, usual[axis]) if port is first else named.get(size, usual[axis])
            shapes.append(tuple(usual))
        if tuple(shapes) not in seen:
            seen.add(tuple(shapes))
            yield tuple(shapes)


class OnnxModel(Model):
    """A Model that takes scalars where its file does, and gives whole numbers and booleans in the file's types."""

    def __init__(self, net: Net, **settings: Any) -> None:
        super().__init__(net, **settings)
        layer = onnx_layer(net)
        assert layer is not None
        self._layer, self._ports = layer, layer.graph.inputs
        self._declared = [(net.inputs[name].batch_size, *net.inputs[name].shape) for name in self._ports]
        results = layer.results(self._declared)
        self._types = {name: dtype for name, (_, dtype) in zip(layer.output_names, results, strict=True)}

    def __reduce__(self) -> tuple[Any, ...]:
        _, arguments, notes = super().__reduce__()
        return _rebuilt, arguments, notes

    def forward(self, batch: Fields, *, phase: str = "train", outputs: Sequence[str] | None = None) -> dict[str, Any]:
        return self._typed(super().forward(self._checked(batch), phase=phase, outputs=outputs))

    def predict(self, inputs: Fields, *, outputs: Sequence[str] | None = None, batch_size: int = 64) -> dict[str, Any]:
        """A file that fixes its batch size runs on that many records at a time.

        If the inputs and outputs do not all have one row for each record, the graph runs once, on all of them.
        """
        inputs = self._checked(inputs)
        if self._has_records():
            size = self._layer.fixed_batch_size or batch_size
            return self._typed(super().predict(inputs, outputs=outputs, batch_size=size))
        names = self.net.predictions if outputs is None else [outputs] if isinstance(outputs, str) else outputs
        request = Request("test", (), tuple(names), measured=False)
        with self._store.lock:
            arrays = arrays_for(self.net, inputs, self._runner.fields(request))
            for name, array in arrays.items():
                if needs_preparing(self.net, self.preprocessing, name, inputs, array):
                    arrays[name] = prepare_pixels(self.net, self.preprocessing, name, array)
            plan = self._runner.forward(request, arrays, self._clock)
            return self._typed(plan.read(plan.outputs))

    def _has_records(self) -> bool:
        """Whether the batch is the first axis of each input and output, and no other axis of an output."""
        firsts = {port.sizes[0] if port.sizes else None for port in self._ports.values()}
        if None in firsts or (len(firsts) > 1 and not all(isinstance(size, str) for size in firsts)):
            return False
        trials = [self._declared]
        if not self._layer.fixed_batch_size:
            trials.append([(shape[0] + 1, *shape[1:]) for shape in self._declared])
        try:
            results = [self._layer.shape(*shapes) for shapes in trials]
        except NetError:
            return False
        rests = [shape[1:] for shape in results[0]]
        return all(
            found == [(shapes[0][0], *rest) for rest in rests] for shapes, found in zip(trials, results, strict=True)
        )

    def _checked(self, batch: Fields) -> Fields:
        """Gives each scalar a batch axis, and refuses whole numbers that their type in the file cannot hold."""
        if not isinstance(batch, Mapping):
            return batch
        scalars = {}
        for name, port in self._ports.items():
            if name in batch and not port.sizes and math.prod(np.shape(batch[name])) == 1:
                scalars[name] = np.reshape(batch[name], 1)
            if name in batch and port.dtype.kind in "iu" and port.dtype.itemsize < 4:
                values, limits = np.asarray(batch[name]), np.iinfo(port.dtype)
                if values.dtype.kind in "fiu" and (bad := values[(values < limits.min) | (values > limits.max)]).size:
                    raise DataError(f"{name}: expects {port.dtype}, but the batch has {bad[0]}")
        return {**batch, **scalars} if scalars else batch

    def _typed(self, values: dict[str, Any]) -> dict[str, Any]:
        return {
            name: x.astype(self._types[name], copy=False) if name in self._types else x for name, x in values.items()
        }


def model_for(net: Net, **settings: Any) -> Model:
    return OnnxModel(net, **settings) if onnx_layer(net) else Model(net, **settings)


def _rebuilt(net: Net, parameters: Fields, settings: dict[str, Any]) -> Model:
    model = OnnxModel(net, **settings)
    model.load_weights(parameters)
    return model
