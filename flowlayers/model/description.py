"""Converts a net to JSON-ready data and back. Reading runs no code from the data: layers come from the registry."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

from flowlayers.errors import ModelFileError
from flowlayers.layers.layer import Layer, as_list, name_in_files, types_in_files
from flowlayers.layers.parameter import Parameter
from flowlayers.layers.wiring import Input
from flowlayers.model.net import Net
from flowlayers.net.node import LayerNode
from flowlayers.onnx_import import graph as onnx_graph
from flowlayers.onnx_import.checking import check_graph
from flowlayers.onnx_import.layer import OnnxGraph

MOST_NAMED_VALUES = 2**17
ONNX_GRAPH = "ONNX graph"
"""The type of a layer that was read from an ONNX file. No class in the registry can have this name."""


def describe(net: Net) -> dict[str, Any]:
    """Returns the net as JSON-ready data. Initializers are left out, since a model file holds the parameters."""
    first_use: dict[Layer, str] = {}
    nodes = []
    for node in net.nodes:
        owner = first_use.setdefault(node.layer, node.name)
        layer = _describe_layer(node) if owner == node.name else {"same_as": owner}
        nodes.append({"name": node.name, "inputs": list(node.inputs), **layer})
    return {
        "inputs": [
            {"name": source.name, "shape": list(source.shape), "batch_size": source.batch_size}
            | ({} if source.dtype is None else {"dtype": source.dtype.name})
            for source in net.inputs.values()
        ],
        "parameters": {name: _fields(variable.settings, "initializer") for name, variable in net.variables.items()},
        "nodes": nodes,
        "outputs": list(net.outputs),
        "partition_dim": net.partition_dim,
    }


def rebuild(description: dict[str, Any]) -> Net:
    types, named = types_in_files(), {node["type"] for node in description["nodes"] if "type" in node}
    if missing := sorted(named - {ONNX_GRAPH, *types}):
        raise ModelFileError(f"needs the layer types {', '.join(missing)}; first import the module that registers them")
    values: dict[str, Any] = {entry["name"]: Input(**entry) for entry in description["inputs"]}
    parameters = {name: Parameter(name=name, **settings) for name, settings in description["parameters"].items()}
    layers: dict[str, Layer] = {}
    for entry in description["nodes"]:
        name = entry["name"]
        if unknown := [source for source in entry["inputs"] if source not in values]:
            raise ModelFileError(
                f"{name}: reads {unknown[0]!r}, which nothing before it gives; a net cannot have a cycle"
            )
        if "same_as" in entry:
            layer = layers[entry["same_as"]]
        elif entry["type"] == ONNX_GRAPH:
            check_graph(graph := onnx_graph.from_json(entry["graph"]))
            layer = layers[name] = OnnxGraph(graph, name=name, weights=parameters, **_settings(entry))
        else:
            settings = _settings(entry)
            learned = {field: parameters[key] for field, key in entry["parameters"].items()}
            layer = layers[name] = types[entry["type"]](name=name, **settings, **learned)  # type: ignore[arg-type]
        outputs = as_list(layer(*(values[source] for source in entry["inputs"]), name=name))
        values.update(zip(LayerNode(name, layer, (), {}).outputs, outputs, strict=True))
        if len(values) > MOST_NAMED_VALUES:
            raise ModelFileError(f"{name}: brings the net to over {MOST_NAMED_VALUES:,} outputs of layers, the limit")
    return Net(*(values[name] for name in description["outputs"]), partition_dim=description.get("partition_dim", 0))


def _settings(entry: dict[str, Any]) -> dict[str, Any]:
    return {field: _from_json(value) for field, value in entry["settings"].items()}


def _describe_layer(node: LayerNode) -> dict[str, Any]:
    if isinstance(node.layer, OnnxGraph):
        graph = onnx_graph.to_json(node.layer.graph)
        omitted = ("graph", "weights") if node.layer.task else ("graph", "weights", "task")
        return {"type": ONNX_GRAPH, "settings": _fields(node.layer, *omitted), "graph": graph}
    kind, types = name_in_files(type(node.layer)), types_in_files()
    if kind not in types or types[kind].__module__ != type(node.layer).__module__:
        raise ModelFileError(f"{node.name}: a model file cannot hold a {kind} until its class has @fl.layers.register")
    learned = {field: name for field, name in node.parameters.items() if hasattr(node.layer, field)}
    try:
        return {"type": kind, "settings": _fields(node.layer, *learned), "parameters": learned}
    except TypeError as error:
        raise ModelFileError(f"{node.name}: {error}") from None


def _fields(settings: Any, *omitted: str) -> dict[str, Any]:
    names = [field.name for field in dataclasses.fields(settings) if field.name not in ("name", *omitted)]
    return {name: _to_json(getattr(settings, name)) for name in names}


def _to_json(value: Any) -> Any:
    if isinstance(value, list | tuple | range):
        return [_to_json(item) for item in value]
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if not isinstance(value, str | int | float | None):
        raise TypeError(f"a model file holds settings that are numbers, text or tuples of these, not {value!r}")
    return value


def _from_json(value: Any) -> Any:
    return tuple(map(_from_json, value)) if isinstance(value, list) else value
