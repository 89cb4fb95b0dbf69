"""A model as an ONNX file."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from flowlayers.errors import ModelFileError, NetError
from flowlayers.files import write_bytes
from flowlayers.interop.onnx.graph import Graph, Symbol
from flowlayers.interop.onnx.layers import Site, translate
from flowlayers.interop.predicting import Predicting, masked
from flowlayers.layers.layer import as_list
from flowlayers.model.model import Model
from flowlayers.model.net import Net
from flowlayers.net.node import LayerNode
from flowlayers.tensor.shapes import Shape

OPSET, IR_VERSION = 17, 8
BATCH_AXIS = "batch"
_LARGEST_FILE = 2**31 - 2**20


def write_onnx(model: Model, path: Path) -> None:
    """Inputs and outputs keep their names. The preprocessing and the classes go into the metadata, as JSON."""
    predicting, graph, parameters = Predicting(model.net), Graph(), masked(model)
    helper, shapes = graph.onnx.helper, predicting.shapes
    if sum(values.nbytes for values in parameters.values()) > _LARGEST_FILE:
        raise ModelFileError(f"{path}: the weights are over the 2 GB that one ONNX file can hold")
    values = {name: Symbol(graph, name) for name in shapes}

    def write(node: LayerNode) -> None:
        graph.scope = node.name
        arrays = {field: parameters[name] for field, name in node.parameters.items()}
        site = Site(graph, shapes[node.inputs[0]], shapes[node.outputs[0]], arrays, node.parameters)
        outputs = translate(site, node.layer, *(values[name] for name in node.inputs))
        values.update(zip(node.outputs, as_list(outputs), strict=True))

    predicting.translate("ONNX", write)
    for name in predicting.outputs:
        if values[name].name != name:
            graph.nodes.append(helper.make_node("Identity", [values[name].name], [name], f"{name}/output"))
    free = _free_shapes(model.net)
    inputs, outputs = (
        [helper.make_tensor_value_info(name, graph.onnx.TensorProto.FLOAT, free[name]) for name in names]
        for names in (predicting.inputs, predicting.outputs)
    )
    exported = helper.make_model(
        helper.make_graph(graph.nodes, path.stem, inputs, outputs, graph.constants.values()),
        opset_imports=[helper.make_opsetid("", OPSET)],
        ir_version=IR_VERSION,
        producer_name="flowlayers",
    )
    notes = {"preprocessing": model.preprocessing, "classes": model.classes}
    helper.set_model_props(exported, {key: json.dumps(note) for key, note in notes.items() if note is not None})
    write_bytes(path, exported.SerializeToString())


def _free_shapes(net: Net) -> dict[str, list[Any]]:
    """Each value's shape, with the sizes left open that change when the batch is doubled."""
    shapes = net.shapes()
    batch = shapes[next(iter(net.inputs))][0]
    try:
        doubled: dict[str, Shape] = net.shapes({name: (2 * batch, *each.shape) for name, each in net.inputs.items()})
    except NetError:  # The net itself fixes its batch size.
        doubled = shapes
    return {
        name: [
            size if size == other else BATCH_AXIS if (size, other) == (batch, 2 * batch) else None
            for size, other in zip(shape, doubled[name], strict=True)
        ]
        for name, shape in shapes.items()
    }
