"""An ONNX graph in the plain form in which it is run, and kept in a model file.

Functions are inlined, Constant nodes have become arrays, and each value has a name of its own, also within branches.
"""

from __future__ import annotations

import base64
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from flowlayers.tensor.shapes import Shape

TYPES = {
    number: np.dtype(name)
    for number, name in {
        **{1: "float32", 10: "float32", 11: "float32", 16: "float32", 9: "bool"},
        **{2: "uint8", 3: "int8", 4: "uint16", 5: "int16", 6: "int32", 7: "int64", 12: "uint32", 13: "uint64"},
    }.items()
}
"""The type in which values are held, by ONNX's number for theirs. float16, float64 and bfloat16 become float32."""
_BY_NAME = {dtype.name: dtype for dtype in TYPES.values()}


@dataclass(frozen=True, eq=False)
class Node:
    """One use of an operator, as version `opset` defines it. An optional input or output that is absent is ""."""

    operator: str
    opset: int
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any]

    @property
    def branches(self) -> list[Branch]:
        return [value for value in self.attributes.values() if isinstance(value, Branch)]

    def __str__(self) -> str:
        return f"the {self.operator} that gives {next(filter(None, self.outputs), '')!r}"


@dataclass(frozen=True, eq=False)
class Branch:
    """One side of an If. Its nodes may read any value that comes before the If."""

    nodes: tuple[Node, ...]
    outputs: tuple[str, ...]


class Port(NamedTuple):
    """An input of the graph. An axis has its size, or else the name of a free size, which may be ""."""

    dtype: np.dtype
    sizes: tuple[int | str, ...]


class Weight(NamedTuple):
    """An array that is one of the model's parameters."""

    shape: Shape
    learned: bool


@dataclass(frozen=True, eq=False)
class Graph:
    inputs: Mapping[str, Port]
    outputs: tuple[str, ...]
    nodes: tuple[Node, ...]
    constants: Mapping[str, np.ndarray]
    weights: Mapping[str, Weight] = field(default_factory=dict)


def all_nodes(nodes: Sequence[Node]) -> Iterator[Node]:
    """Yields the nodes in order, each If after the nodes of its branches."""
    for node in nodes:
        for branch in node.branches:
            yield from all_nodes(branch.nodes)
        yield node


def to_json(graph: Graph) -> dict[str, Any]:
    return {
        "inputs": [[name, port.dtype.name, list(port.sizes)] for name, port in graph.inputs.items()],
        "outputs": list(graph.outputs),
        "nodes": _nodes_to_json(graph.nodes),
        "constants": {name: _value_to_json(values) for name, values in graph.constants.items()},
        "weights": [[name, list(weight.shape), weight.learned] for name, weight in graph.weights.items()],
    }


def from_json(data: Mapping[str, Any]) -> Graph:
    return Graph(
        {name: Port(_BY_NAME[dtype], tuple(sizes)) for name, dtype, sizes in data["inputs"]},
        tuple(data["outputs"]),
        _nodes_from_json(data["nodes"]),
        {name: _array_from_json(values) for name, values in data["constants"].items()},
        {name: Weight(tuple(shape), bool(learned)) for name, shape, learned in data["weights"]},
    )


def _nodes_to_json(nodes: Sequence[Node]) -> list[Any]:
    return [
        [node.operator, node.opset, list(node.inputs), list(node.outputs), _attributes_to_json(node)] for node in nodes
    ]


def _attributes_to_json(node: Node) -> dict[str, Any]:
    return {name: _value_to_json(value) for name, value in node.attributes.items()}


def _value_to_json(value: Any) -> Any:
    if isinstance(value, Branch):
        return {"nodes": _nodes_to_json(value.nodes), "outputs": list(value.outputs)}
    if isinstance(value, np.ndarray):
        data = base64.b64encode(value.astype(value.dtype.newbyteorder("<")).tobytes()).decode()
        return {"dtype": value.dtype.name, "shape": list(value.shape), "data": data}
    return list(value) if isinstance(value, tuple) else value


def _nodes_from_json(nodes: Sequence[Any]) -> tuple[Node, ...]:
    return tuple(
        Node(operator, opset, tuple(inputs), tuple(outputs), {key: _value_from_json(x) for key, x in given.items()})
        for operator, opset, inputs, outputs, given in nodes
    )


def _value_from_json(value: Any) -> Any:
    if isinstance(value, dict) and "nodes" in value:
        return Branch(_nodes_from_json(value["nodes"]), tuple(value["outputs"]))
    if isinstance(value, dict):
        return _array_from_json(value)
    return tuple(value) if isinstance(value, list) else value


def _array_from_json(value: Mapping[str, Any]) -> np.ndarray:
    dtype = _BY_NAME[value["dtype"]].newbyteorder("<")
    return np.frombuffer(base64.b64decode(value["data"]), dtype).reshape(value["shape"])
