"""An ONNX file as a backbone: finds its features and its stages, and cuts off what follows them."""

from __future__ import annotations

import bisect
import itertools
import logging
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from flowlayers import layers
from flowlayers.arguments import spelled
from flowlayers.backbones.builder import STAGES, average
from flowlayers.backbones.config import Size
from flowlayers.data.names import some_of
from flowlayers.errors import ModelFileError, NetError, SettingError
from flowlayers.layers.layer import as_list
from flowlayers.layers.parameter import Parameter
from flowlayers.layers.wiring import Input, Output
from flowlayers.model.loading import load_onnx
from flowlayers.model.preprocessing import field_settings, image_shape, is_channels_last
from flowlayers.net.stored import Stored
from flowlayers.onnx_import.graph import Graph, Node, all_nodes
from flowlayers.onnx_import.layer import OnnxGraph, onnx_layer
from flowlayers.tensor.shapes import Shape
from flowlayers.tools.finetune.trunks import Trunk, Values, Weights, check_channels, pixels_of, rate_for, with_weights

_DENSE = ("Gemm", "MatMul", "Conv")
_RESHAPING = ("Identity", "Flatten", "Reshape", "Squeeze", "Unsqueeze", "Dropout")
_AFTER_DENSE = (*_RESHAPING, "Softmax", "LogSoftmax", "Sigmoid", "Add", "Mul")
_NOT_DATA = ("Shape", "Size")


def onnx_trunk(path: Path, features: str | None, weights: Weights) -> Trunk:
    """`features` names the value for the head to read. By default it is what the file's own last dense layer reads."""
    model = load_onnx(path, None, device="cpu", threads=1)
    layer = onnx_layer(model.net)
    assert layer is not None
    graph = layer.graph
    (name, port), *others = graph.inputs.items()
    if others or len(port.sizes) != 4 or port.dtype.kind != "f":
        raise ModelFileError(
            f"{path}: a backbone has one input, of float images, but this takes "
            f"{some_of(list(graph.inputs))} of {port.dtype} {port.sizes}"
        )
    channels, *own_size = image_shape(model.net, name)
    check_channels(path, channels)
    channels_last = is_channels_last(model.net, name)
    arrays = with_weights(model, weights)

    def wiring(size: Size, frozen_stages: int, rates: Sequence[float] | None) -> Callable[[Input | Output], Values]:
        shape = (layer.fixed_batch_size or 2, *((*size, channels) if channels_last else (channels, *size)))
        try:
            shapes = _shapes_of_data(graph, shape)
        except NetError as error:
            raise SettingError(f"{path}: cannot take the size {size}: {error}") from error
        chosen = _chosen_features(path, graph, shapes, features)
        nodes = _nodes_for(graph.nodes, [chosen])
        stages = _stages(nodes, shapes)
        settings = {
            name: Parameter(
                Stored(arrays, name),
                name=name,
                frozen=stage < frozen_stages,
                rate=rates[stage] if rates else 1,
                decay=float(arrays[name].ndim > 1),
            )
            for name, stage in _stage_of_weights(graph, nodes, stages).items()
        }
        wanted = {"features": chosen} | {f"stage{STAGES - len(stages) + k}": each for k, each in enumerate(stages)}
        _check_any_batch(path, _cut(graph, nodes, wanted, "trial"), shape)
        names = {key: layers.Identity(name=key) for key in wanted}
        uses = itertools.count(1)

        def wired(image: Input | Output) -> Values:
            # The first layer also keeps the net from passing for one that is nothing but an ONNX file.
            x = layers.Permute((0, 2, 3, 1))(image) if channels_last else layers.Identity()(image)
            own = f"backbone{next(uses)}"
            outputs = OnnxGraph(_cut(graph, nodes, wanted, own), name=own, weights=settings)(x)
            found = dict(zip(wanted, as_list(outputs), strict=True))
            found["features"] = _pooled(found["features"], shapes[chosen], channels_last and chosen not in stages)
            return {key: names[key](value) for key, value in found.items()}

        return wired

    is_free = any(isinstance(size, str) for size in port.sizes[1:])
    pixels = pixels_of(path, field_settings(model.preprocessing, name), channels)
    return Trunk(
        str(path), wiring, pixels, STAGES, rate_for(arrays), (own_size[0], own_size[1]), 32 if is_free else None
    )


def _shapes_of_data(graph: Graph, shape: Shape) -> dict[str, Shape]:
    """Returns the shape of each float value that depends on the pixels, and has a row for each image."""
    names = dict.fromkeys(graph.inputs)
    for node in graph.nodes:
        if node.operator not in _NOT_DATA and not names.keys().isdisjoint(_read_by([node])):
            names |= dict.fromkeys(filter(None, node.outputs))
    sequences = {
        node.outputs[0] for node in graph.nodes if node.operator.endswith(("ToSequence", "Construct", "Insert"))
    }
    tensors = tuple(name for name in names if name not in graph.inputs and name not in sequences)
    results = zip(tensors, OnnxGraph(replace(graph, outputs=tensors)).results([shape]), strict=False)
    return {name: found for name, (found, dtype) in results if dtype.kind == "f" and found[:1] == shape[:1]}


def _check_any_batch(path: Path, graph: Graph, shape: Shape) -> None:
    """A file that declares a batch size may still take others, unless its exporter wrote that into the nodes too."""
    try:
        OnnxGraph(graph).results([(shape[0] + 1, *shape[1:])])
    except NetError as error:
        raise ModelFileError(
            f"{path}: works only on batches of {shape[0]}; export it with a free batch axis, as `dynamic_axes` or "
            f"`dynamic_shapes` give in torch.onnx.export ({error})"
        ) from error


def _chosen_features(path: Path, graph: Graph, shapes: Mapping[str, Shape], named: str | None) -> str:
    usable = [name for name, shape in shapes.items() if 2 <= len(shape) <= 4]
    outputs = [name for name in graph.outputs if name in usable]
    if named not in usable if named else not outputs:
        problem = f"has no value {named!r} of features" if named else "has no output of features"
        advice = spelled("features=", "--set features")
        raise SettingError(f"{path}: {problem}; give {advice} one such as {some_of(usable[::-1], 6)}")
    producers = {output: node for node in graph.nodes for output in node.outputs}

    def behind(name: str, operators: Sequence[str]) -> str:
        while producers[name].operator in operators:
            if (source := next((each for each in producers[name].inputs if each in usable), None)) is None:
                break
            name = source
        return name

    def is_flat(name: str) -> bool:
        return math.prod(shapes[name][2:]) == 1

    # Of several feature maps, the coarsest is the deepest.
    coarsest = min(outputs, key=lambda name: math.prod(shapes[name][2:]), default="")
    chosen = named or ("features" if "features" in outputs else coarsest)
    last = behind(chosen, _AFTER_DENSE)
    if chosen not in (named, "features") and producers[last].operator in _DENSE and is_flat(last):
        chosen = next((name for name in producers[last].inputs if name in usable), chosen)
    # An exporter often writes its example's batch size into the Reshape that flattens the features.
    chosen = before if is_flat(before := behind(chosen, _RESHAPING)) else chosen
    logging.getLogger("flowlayers").info(f"{path}: the new head reads {chosen!r}, of the shape {shapes[chosen][1:]}")
    return chosen


def _read_by(nodes: Iterable[Node]) -> set[str]:
    inner = list(all_nodes(list(nodes)))
    return {name for node in inner for name in (*node.inputs, *(x for each in node.branches for x in each.outputs))}


def _nodes_for(nodes: Sequence[Node], wanted: Iterable[str]) -> list[Node]:
    needed, kept = set(wanted), []
    for node in reversed(nodes):
        if not needed.isdisjoint(filter(None, node.outputs)):
            needed |= _read_by([node])
            kept.append(node)
    return kept[::-1]


def _stages(nodes: Sequence[Node], shapes: Mapping[str, Shape]) -> list[str]:
    """Returns the last feature map of each size. A transformer has one size at most, and so gets no stages."""
    # A convolution of one pixel is a dense layer, as in a squeeze-and-excitation gate.
    convolutions = (node for node in nodes if node.operator == "Conv" and shapes.get(node.inputs[0], ())[2:] != (1, 1))
    maps = {shapes.get(node.outputs[0]) for node in convolutions}
    values = (name for node in nodes for name in node.outputs if name in shapes and shapes[name] in maps)
    last = {shapes[name][2:]: name for name in values if len(shapes[name]) == 4}
    return [last[size] for size in sorted(last, reverse=True)][-STAGES:] if len(last) > 1 else []


def _stage_of_weights(graph: Graph, nodes: Sequence[Node], stages: Sequence[str]) -> dict[str, int]:
    """A weight belongs to the stage of the first node that applies it. With no stages, each fifth is one."""
    places = {name: place for place, node in enumerate(nodes) for name in node.outputs}
    ends = sorted(places[name] for name in stages) or [len(nodes) * (k + 1) // STAGES for k in range(STAGES)]
    found: dict[str, int] = {}
    for place, node in enumerate(nodes):
        for name in sorted(_read_by([node]) & graph.weights.keys()):
            found.setdefault(name, min(STAGES - len(ends) + bisect.bisect_left(ends, place), STAGES - 1))
    return found


def _cut(graph: Graph, nodes: Sequence[Node], wanted: Mapping[str, str], prefix: str) -> Graph:
    """Returns the graph of `nodes`, whose outputs are the `wanted` values under new names."""
    outputs = [Node("Identity", nodes[-1].opset, (value,), (f"{prefix}.{key}",), {}) for key, value in wanted.items()]
    read = _read_by(nodes)
    return Graph(
        graph.inputs,
        tuple(node.outputs[0] for node in outputs),
        (*nodes, *outputs),
        {name: values for name, values in graph.constants.items() if name in read},
        {name: weight for name, weight in graph.weights.items() if name in read},
    )


def _pooled(x: Output, shape: Shape, channels_last: bool) -> Output:
    """Takes a vector, tokens (N, T, C) or a map to (N, C)."""
    if math.prod(shape[2:]) == 1:
        return layers.Flatten()(x)
    if len(shape) == 3:
        return average(layers.Reshape((0, 0, 0, 1))(layers.Permute((0, 2, 1))(x)))
    return average(layers.Permute((0, 3, 1, 2))(x) if channels_last else x)
