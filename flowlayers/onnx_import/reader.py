"""Reads an ONNX file as a Graph, with the values of its weights and its metadata."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from flowlayers.errors import ModelFileError
from flowlayers.onnx_import.arrays import ArrayReader
from flowlayers.onnx_import.checking import check_graph
from flowlayers.onnx_import.graph import TYPES, Branch, Graph, Node, Port
from flowlayers.onnx_import.weights import Provenance, separate_weights
from flowlayers.wire.onnx import ModelProto

MOST_NODES = 2**16
"""Functions that call each other twice can make a small file stand for any number of nodes."""
MOST_CALLS, MOST_BRANCHES = 64, 5
"""How deep functions may be nested, and Ifs. The header of a model file has room for no more Ifs."""

_NODE_COST = 32
_OTHER_TYPES = {0: "undefined", 8: "string", 14: "complex64", 15: "complex128"}
_CONSTANT_TYPES = {"value_float": np.float32, "value_floats": np.float32, "value_int": np.int64, "value_ints": np.int64}
_FLOAT, _INT, _STRING, _TENSOR, _GRAPH, _FLOATS, _INTS = range(1, 8)


@dataclass(frozen=True)
class Contents:
    graph: Graph
    weights: dict[str, np.ndarray]
    metadata: dict[str, str]


def read(path: Path, data: bytes) -> Contents:
    """Reads the `data` of the file at `path`. Errors leave it to the caller to name the file."""
    try:
        model = ModelProto.FromString(data)
    except DecodeError:
        raise ModelFileError("is truncated or damaged, or is not an ONNX file") from None
    if not model.graph.output or not model.opset_import:
        raise ModelFileError("is truncated or damaged, or is not an ONNX file: it lacks a graph or an opset")
    reader = _Reader(model, ArrayReader(path))
    graph = reader.graph()
    check_graph(graph, reader.unsupported)
    provenance = Provenance(str(model.producer_name), _entries(model.graph.metadata_props), reader.initializers)
    return Contents(*separate_weights(graph, provenance), _entries(model.metadata_props))


def _entries(entries: Iterable[Any]) -> dict[str, str]:
    return {entry.key: entry.value for entry in entries}


def _opset(imports: Iterable[Any], default: int) -> int:
    return next((opset.version for opset in imports if opset.domain in ("", "ai.onnx")), default)


def _text(value: str | bytes) -> str:
    if isinstance(value, bytes):  # That is how protobuf hands over a string that is not UTF-8.
        raise ModelFileError(f"is damaged: the name {value[:40]!r} is not text")
    return value


@dataclass(frozen=True)
class _Scope:
    """Where nodes are read: in the main graph, a branch, or one call of a function."""

    opset: int
    names: MutableMapping[str, str]
    """The Graph's name for each of the scope's own."""
    attributes: Mapping[str, Any] = field(default_factory=dict)
    """The attributes of the function's call."""
    calls: int = 0
    branches: int = 0

    def find(self, name: str) -> str:
        if name and name not in self.names:
            raise ModelFileError(f"is damaged: it reads {name!r}, which nothing before gives")
        return self.names[name] if name else ""


class _Reader:
    def __init__(self, model: Any, read_array: ArrayReader) -> None:
        self._model, self._read_array = model, read_array
        self._functions = {(each.domain, each.name, each.overload): each for each in model.functions}
        self._constants: dict[str, np.ndarray] = {}
        self._arrays: dict[int, tuple[Any, np.ndarray]] = {}
        graph = model.graph
        self._taken = {value.name for value in (*graph.input, *graph.initializer)}
        self._taken.update(name for node in graph.node for name in node.output)
        self._numbers, self._work = itertools.count(1), 0
        self.initializers: set[str] = set()
        self.unsupported: list[str] = []

    def graph(self) -> Graph:
        graph, scope = self._model.graph, _Scope(_opset(self._model.opset_import, 0), {})
        self._read_initializers(graph, scope)
        # Older files list their initializers among the inputs.
        inputs = {self._define(x.name, scope): self._port(x) for x in graph.input if x.name not in self.initializers}
        nodes = self._nodes(graph.node, scope)
        outputs = tuple(dict.fromkeys(scope.find(value.name) for value in graph.output))
        return Graph(inputs, outputs, tuple(nodes), self._constants)

    def _define(self, name: str, scope: _Scope) -> str:
        """A value of the main graph keeps its name. Any other gets a number if its name is taken."""
        unique = _text(name)
        self._spend(1 + len(name) // 64)
        if not name:
            return ""
        if scope.calls or scope.branches:
            while unique in self._taken:
                unique = f"{name}#{next(self._numbers)}"
            self._taken.add(unique)
        elif name in scope.names:
            raise ModelFileError(f"is damaged: two values are named {name!r}")
        scope.names[name] = unique
        return unique

    def _port(self, value: Any) -> Port:
        declared = value.type.tensor_type
        if not value.type.HasField("tensor_type"):
            self.unsupported.append(f"the input {value.name!r}, which is not a tensor")
        elif not declared.HasField("shape"):
            self.unsupported.append(f"the input {value.name!r}, whose number of axes is not stated")
        elif declared.elem_type not in TYPES:
            self._refuse_type(declared.elem_type)
        # Paddle and some converters write a free size as -1 or 0.
        sizes = tuple(axis.dim_value if axis.dim_value > 0 else _text(axis.dim_param) for axis in declared.shape.dim)
        return Port(TYPES.get(declared.elem_type, TYPES[1]), sizes)

    def _refuse_type(self, number: int) -> None:
        self.unsupported.append(f"values of the type {_OTHER_TYPES.get(number, f'number {number}')}")

    def _array(self, tensor: Any) -> np.ndarray:
        """An array in a function is read once, however often that is called."""
        if tensor.data_type not in TYPES:
            self._refuse_type(tensor.data_type)
            return np.zeros((), np.float32)
        if id(tensor) not in self._arrays:
            self._arrays[id(tensor)] = tensor, self._read_array(tensor)
        return self._arrays[id(tensor)][1]

    def _read_initializers(self, graph: Any, scope: _Scope) -> None:
        if graph.sparse_initializer:
            raise ModelFileError("has sparse initializers, which are not supported; store them as dense ones")
        for tensor in graph.initializer:
            name = self._define(tensor.name, scope)
            self._constants[name] = self._array(tensor)
            self.initializers.add(name)

    def _spend(self, items: int) -> None:
        """Counts what has been read. A node with long lists of inputs or attributes counts as several."""
        self._work += items
        if self._work > MOST_NODES * _NODE_COST:
            raise ModelFileError(f"is too large: with its functions written out, it comes to over {MOST_NODES:,} nodes")

    def _nodes(self, protos: Sequence[Any], scope: _Scope) -> list[Node]:
        nodes: list[Node] = []
        for proto in protos:
            self._spend(_NODE_COST + len(proto.input) + len(proto.output))
            inputs, attributes = tuple(map(scope.find, proto.input)), self._attributes(proto.attribute, scope)
            if function := self._functions.get((proto.domain, proto.op_type, proto.overload)):
                results = self._call(function, inputs, attributes, scope, nodes)
                if len(proto.output) > len(results):
                    raise ModelFileError(f"is damaged: the function {function.name} has too few outputs for its call")
                for name, result in zip(proto.output, results, strict=False):
                    nodes.append(Node("Identity", 1, (result,), (self._define(name, scope),), {}))
                continue
            operator = _text(proto.op_type)
            if proto.domain not in ("", "ai.onnx"):
                operator = f"{proto.domain}.{operator}"
            outputs = tuple(self._define(name, scope) for name in proto.output)
            if operator == "Constant":
                self._add_constant(outputs, attributes)
            else:
                nodes.append(Node(operator, scope.opset, inputs, outputs, attributes))
        return nodes

    def _add_constant(self, outputs: Sequence[str], attributes: Mapping[str, Any]) -> None:
        if len(outputs) != 1 or len(attributes) != 1:
            raise ModelFileError("is damaged: a Constant must have one output and one attribute")
        ((kind, value),) = attributes.items()
        if kind in _CONSTANT_TYPES and isinstance(value, int | float | tuple):
            value = np.array(value, _CONSTANT_TYPES[kind])
        elif kind != "value" or not isinstance(value, np.ndarray):
            self.unsupported.append(f"Constant with the attribute {kind}")
            value = np.zeros((), np.float32)
        self._constants[outputs[0]] = value

    def _call(
        self, function: Any, inputs: Sequence[str], attributes: Mapping[str, Any], caller: _Scope, nodes: list[Node]
    ) -> list[str]:
        """Adds the function's body to `nodes`, and returns the names of its results."""
        if caller.calls == MOST_CALLS:
            raise ModelFileError(f"the function {function.name} calls itself, or is nested over {MOST_CALLS} deep")
        if len(inputs) > len(function.input):
            raise ModelFileError(f"is damaged: the function {function.name} is called with too many inputs")
        if any(isinstance(value, Branch) for value in attributes.values()):
            raise ModelFileError(f"the function {function.name} takes a graph as an attribute, which is not supported")
        names = dict.fromkeys(function.input, "") | dict(zip(function.input, inputs, strict=False))
        scope = _Scope(_opset(function.opset_import, caller.opset), names, {}, caller.calls + 1, caller.branches)
        defaults = self._attributes((each for each in function.attribute_proto if each.type != _GRAPH), scope)
        scope = replace(scope, attributes={**defaults, **attributes})
        self._spend(len(function.input) + len(function.output) + len(function.opset_import))
        nodes += self._nodes(function.node, scope)
        return list(map(scope.find, function.output))

    def _attributes(self, protos: Iterable[Any], scope: _Scope) -> dict[str, Any]:
        attributes = {}
        for proto in protos:
            self._spend(1 + len(proto.ints) + len(proto.floats) + len(proto.s))
            if not proto.ref_attr_name:
                attributes[_text(proto.name)] = self._attribute(proto, scope)
            elif proto.ref_attr_name in scope.attributes:
                attributes[_text(proto.name)] = scope.attributes[proto.ref_attr_name]
        return attributes

    def _attribute(self, proto: Any, scope: _Scope) -> Any:
        """Returns None for a kind of attribute that no supported operator has."""
        if proto.type == _GRAPH:
            return self._branch(proto.g, scope)
        if proto.type == _TENSOR:
            return self._array(proto.t)
        text = proto.s.decode(errors="replace")
        plain = {_FLOAT: proto.f, _INT: proto.i, _STRING: text, _FLOATS: tuple(proto.floats), _INTS: tuple(proto.ints)}
        return plain.get(proto.type)

    def _branch(self, graph: Any, outer: _Scope) -> Branch:
        if outer.branches == MOST_BRANCHES:
            raise ModelFileError(f"has graphs that are nested over {MOST_BRANCHES} deep, the limit")
        scope = replace(outer, names=collections.ChainMap({}, outer.names), branches=outer.branches + 1)
        self._read_initializers(graph, scope)
        for value in graph.input:  # The body of a Loop has some. It is read so that its operators are listed too.
            self._define(value.name, scope)
        nodes = tuple(self._nodes(graph.node, scope))
        return Branch(nodes, tuple(scope.find(value.name) for value in graph.output))
