"""An ONNX graph as one layer."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY
from typing import Any, ClassVar

import numpy as np

from flowlayers.errors import NetError
from flowlayers.layers import validation
from flowlayers.layers.call import Call
from flowlayers.layers.layer import Layer
from flowlayers.layers.parameter import Constant, Parameter, Slot
from flowlayers.net.topology import Topology
from flowlayers.onnx_import.graph import Graph
from flowlayers.onnx_import.running import run
from flowlayers.tensor.graph import Tape
from flowlayers.tensor.shapes import Shape
from flowlayers.tensor.tensor import Tensor, placeholder, tensor_type

_RENAMING = ("Identity", "Flatten", "Reshape", "Squeeze")


class OnnxGraph(Layer):
    """Takes the graph's inputs in order, and gives its outputs under their own names. Its weights keep their names too.

    Where an output comes from a Softmax, the input of that is given as well, so that a loss can be taken from it.
    A scalar input is given as an array of one value, since each input of a net has a batch axis.
    """

    graph: Graph
    _: KW_ONLY
    task: str | None = None
    """What the first output is for, if the file states that, as those that we export do."""
    weights: Mapping[str, Any] | None = None
    """The settings of some weights, by name. Two layers that are given the same ones share those weights."""

    takes: ClassVar[tuple[int, int | None]] = (1, None)
    _fields: ClassVar[dict[str, str]]
    _results: ClassVar[dict[tuple[Shape, ...], list[tuple[Shape, np.dtype]]]]
    logits: ClassVar[dict[str, str]]
    """For each output that holds probabilities: the value from which its Softmax computes them."""
    output_names: ClassVar[tuple[str, ...]]

    def __post_init__(self) -> None:
        # A net finds a parameter's name in the layer's attribute for it, and an ONNX name could be that of a method.
        fields = {f"weight_{number}": name for number, name in enumerate(self.graph.weights)}
        logits = _logits(self.graph)
        names = tuple(dict.fromkeys([*self.graph.outputs, *logits.values()]))
        given = self.weights or {}
        vars(self).update({field: given.get(name) or Parameter(name=name) for field, name in fields.items()})
        vars(self).update(_fields=fields, _results={}, logits=logits, output_names=names)

    def __repr__(self) -> str:
        return f"OnnxGraph({len(self.graph.nodes)} nodes)"

    @property
    def gives(self) -> int:
        return len(self.output_names)

    @property
    def fixed_batch_size(self) -> int | None:
        """The size that the file gives the first axis of its first input, unless that is free."""
        sizes = next(iter(self.graph.inputs.values())).sizes
        return sizes[0] if sizes and isinstance(sizes[0], int) else None

    def slots(self, *shapes: Shape) -> dict[str, Slot]:
        weights = {field: self.graph.weights[name] for field, name in self._fields.items()}
        return {field: Slot(shape, Constant(0), learned=learned) for field, (shape, learned) in weights.items()}

    def shape(self, *shapes: Shape) -> list[Shape]:
        return [shape for shape, _ in self.results(shapes)]

    def forward(self, call: Call, *inputs: Tensor, **parameters: Tensor) -> list[Tensor]:
        return [value for value, _ in self._run(call, inputs, parameters)]

    def results(self, shapes: Sequence[Shape]) -> list[tuple[Shape, np.dtype]]:
        """Returns the shape and the file's type of each output, for inputs of `shapes`."""
        shapes = tuple(shapes)
        if shapes not in self._results:
            self._check_inputs(shapes)
            with Tape(shapes_only=True):
                types = [tensor_type(port.dtype) for port in self.graph.inputs.values()]
                inputs = [placeholder("", shape, dtype) for shape, dtype in zip(shapes, types, strict=True)]
                parameters = {field: placeholder(field, slot.shape) for field, slot in self.slots().items()}
                call = Call("", False, lambda key, shape, *_: placeholder(key, shape))
                results = [(value.shape, dtype) for value, dtype in self._run(call, inputs, parameters)]
            self._check_batch(shapes, results)
            self._results[shapes] = results
        return self._results[shapes]

    def _run(self, call: Call, inputs: Sequence[Any], parameters: Mapping[str, Any]) -> list[tuple[Tensor, np.dtype]]:
        given = {self._fields[field]: values for field, values in parameters.items()}
        for (name, port), x in zip(self.graph.inputs.items(), inputs, strict=True):
            given[name] = x if port.sizes else x.reshape(())
        return run(self.graph, call, given, self.output_names)

    def _check_inputs(self, shapes: Sequence[Shape]) -> None:
        """A size that the file fixes may be written into its constants, so no other can be trusted to work."""
        count = len(self.graph.inputs)
        validation.require(len(shapes) == count, f"takes {count} inputs, but got {len(shapes)}")
        for (name, port), shape in zip(self.graph.inputs.items(), shapes, strict=True):
            pairs = list(zip(port.sizes, shape, strict=False))[1:]
            fits = len(shape) == len(port.sizes) and all(isinstance(a, str) or a == b for a, b in pairs)
            if not (fits if port.sizes else math.prod(shape) == 1):
                declared = ", ".join(str(size or "?") for size in port.sizes)
                raise NetError(f"the file fixes {name!r} as ({declared}), but it is {shape}; export it with free sizes")

    def _check_batch(self, shapes: Sequence[Shape], results: Sequence[tuple[Shape, np.dtype]]) -> None:
        """A batch may have another size than the file fixes, if each output then has one row for each record."""
        for (name, port), shape in zip(self.graph.inputs.items(), shapes, strict=True):
            if port.sizes and isinstance(port.sizes[0], int) and port.sizes[0] != shape[0]:
                validation.require(
                    all(result[:1] == shape[:1] for result, _ in results),
                    f"the file fixes {name!r} at {port.sizes[0]} records, but it has {shape[0]}; "
                    "export it with a free batch axis",
                )


def onnx_layer(net: Topology) -> OnnxGraph | None:
    """Returns the layer of a net that was read from an ONNX file: its first, which takes the net's inputs by name."""
    node = net.nodes[0]
    return node.layer if isinstance(node.layer, OnnxGraph) and node.inputs == tuple(node.layer.graph.inputs) else None


def class_scores(net: Topology) -> dict[str, str]:
    """For each output of an ONNX net that has a score for each class: the name of those scores before a Softmax."""
    if (layer := onnx_layer(net)) is None:
        return {}
    shapes = net.shapes()
    inputs = [shapes[name] for name in layer.graph.inputs]
    results = dict(zip(layer.output_names, layer.results(inputs), strict=True))
    found = {}
    for name in layer.graph.outputs:
        shape, dtype = results[scores := layer.logits.get(name, name)]
        if dtype.kind == "f" and shape[:1] == inputs[0][:1] and 1 < math.prod(shape[1:]) == shape[1]:
            found[name] = scores
    return found


def _logits(graph: Graph) -> dict[str, str]:
    producers = {node.outputs[0]: node for node in graph.nodes}
    found = {}
    for output in graph.outputs:
        node = producers.pop(output, None)
        while node and node.operator in _RENAMING:
            node = producers.pop(node.inputs[0], None)
        if node and node.operator == "Softmax" and node.inputs[0] not in (*graph.inputs, *graph.weights):
            found[output] = node.inputs[0]
    return found
