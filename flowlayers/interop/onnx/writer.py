"""Writes a model as an ONNX file, translating each layer to ONNX's operators as it runs in the test phase."""

from __future__ import annotations

import functools
import json
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from flowlayers import layers
from flowlayers.errors import ModelFileError, NetError
from flowlayers.files import write_bytes
from flowlayers.interop.inference_graph import InferenceGraph, NotExportable, masked_parameters
from flowlayers.interop.onnx.symbols import Graph, Symbol
from flowlayers.layers import validation
from flowlayers.layers.arithmetic import coefficients_of
from flowlayers.layers.convolution import windows_of
from flowlayers.layers.layer import as_list
from flowlayers.layers.pooling import pooling_windows
from flowlayers.layers.resampling import pad_widths
from flowlayers.model.model import Model
from flowlayers.model.net import Net
from flowlayers.net.node import LayerNode
from flowlayers.tensor.shapes import Shape

OPSET, IR_VERSION = 17, 8
BATCH_AXIS = "batch"
_LARGEST_FILE = 2**31 - 2**20


@dataclass(frozen=True)
class NodeContext:
    """What a layer's translation needs. Calling it adds an ONNX node to the graph.

    `x` and `y` are the shapes of the layer's first input and first output. `arrays` and `names` are the values and the
    names of its parameters, by field.
    """

    graph: Graph
    x: Shape
    y: Shape
    arrays: dict[str, np.ndarray]
    names: dict[str, str]

    def __call__(self, operator: str, *inputs: Any, **attributes: Any) -> Any:
        return self.graph.apply(operator, *inputs, **attributes)

    def parameter(self, field: str) -> Any:
        """Returns a parameter as a constant, or None if the layer lacks it. A shared one is stored only once."""
        return self.graph.constant(self.arrays[field], self.names[field]) if field in self.arrays else None


def _translate(node: NodeContext, layer: layers.Layer, *inputs: Any) -> Any:
    if type(layer) in _TYPES:
        return _TYPES[type(layer)](node, layer, *inputs)
    if not isinstance(layer, layers.Elementwise) or type(layer).forward is not layers.Elementwise.forward:
        raise NotExportable
    spread = {field: values.reshape(layer.aligned(values.shape, len(node.x))) for field, values in node.arrays.items()}
    return node.graph.as_float(
        layer.value(*inputs, **{field: node.graph.constant(each) for field, each in spread.items()})
    )


def _windowed(node: NodeContext, layer: Any, x: Any) -> Any:
    windows = windows_of(layer)
    return node(
        "Conv" if isinstance(layer, layers.Convolution) else "ConvTranspose",
        x,
        node.parameter("weight"),
        *([node.parameter("bias")] if layer.bias else []),
        kernel_shape=windows.kernel,
        strides=windows.stride,
        pads=windows.pad * 2,
        dilations=windows.dilation,
        group=layer.groups,
    )


def _locally_connected(node: NodeContext, layer: layers.LocallyConnected, x: Any) -> Any:
    windows, (filters, height, width) = windows_of(layer), node.y[1:]
    x = node("Pad", x, [0, 0, *windows.pad] * 2)
    for k in (1, 0):
        starts, taps = np.arange(node.y[2 + k]) * windows.stride[k], np.arange(windows.kernel[k]) * windows.dilation[k]
        x = node("Gather", x, np.add.outer(starts, taps).astype(np.int64), axis=2 + k)
    # From (n, channel, h, i, w, j) to a column for each position and group.
    x = node("Reshape", node("Transpose", x, perm=[0, 2, 4, 1, 3, 5]), [0, height, width, layer.groups, -1, 1])
    weight = node.arrays["weight"].reshape(height, width, layer.groups, filters // layer.groups, -1)
    y = node("Transpose", node("Reshape", node("MatMul", weight, x), [0, height, width, filters]), perm=[0, 3, 1, 2])
    return y + node.parameter("bias") if layer.bias else y


def _inner_product(node: NodeContext, layer: layers.InnerProduct, x: Any) -> Any:
    bias = [node.parameter("bias")] if layer.bias else []
    weight = node.arrays["weight"].T if layer.transposed else node.arrays["weight"]
    if layer.per_pixel:
        return node("Conv", x, weight[:, :, None, None], *bias)
    axis = layer.axis % len(node.x)
    if axis == 1:
        return node("Gemm", node("Flatten", x), node.parameter("weight"), *bias, transB=int(not layer.transposed))
    return sum(bias, node("MatMul", node("Reshape", x, [0] * axis + [-1]), weight.T))


def _rbm(node: NodeContext, layer: layers.RBM, x: Any) -> Any:
    total = node("Gemm", node("Flatten", x), node.parameter("weight"), node.parameter("bias"), transB=1)
    return total if layer.gaussian else node("Sigmoid", total)


def _pooling(node: NodeContext, layer: layers.Pooling, x: Any) -> Any:
    """Runtimes disagree on ceil_mode, so an overhang is written as more padding, and averages are then corrected."""
    operator = "MaxPool" if layer.kind == "max" else "AveragePool"
    if layer.kernel == "global":
        return node(f"Global{operator}", x)
    kernel, stride, pad = pooling_windows(layer, node.x)
    starts = [np.arange(node.y[2 + k]) * stride[k] - pad[k] for k in (0, 1)]
    ends = [max(int(starts[k][-1]) + kernel[k] - node.x[2 + k], 0) for k in (0, 1)]
    window = {"kernel_shape": kernel, "strides": stride, "pads": [*pad, *ends]}
    if operator == "MaxPool":
        return node(operator, x, **window)
    y = node(operator, x, count_include_pad=1, **window)
    counted = np.outer(*(np.minimum(kernel[k], node.x[2 + k] + pad[k] - starts[k]) for k in (0, 1)))
    return y if (counted == math.prod(kernel)).all() else y * (math.prod(kernel) / counted)


def _batch_norm(node: NodeContext, layer: layers.BatchNorm, x: Any) -> Any:
    weight, bias = node.arrays.get("weight", np.ones(node.x[1])), node.arrays.get("bias", np.zeros(node.x[1]))
    if layer.running is not False:
        running = node.parameter("running_mean"), node.parameter("running_var")
        return node("BatchNormalization", x, weight, bias, *running, epsilon=float(layer.epsilon))
    axes, per_channel = [0, *range(2, len(node.x))], (-1, *(1,) * (len(node.x) - 2))
    centred = x - node("ReduceMean", x, axes=axes)
    deviation = np.sqrt(node("ReduceMean", centred * centred, axes=axes) + layer.epsilon)
    return centred / deviation * weight.reshape(per_channel) + bias.reshape(per_channel)


def _lrn(node: NodeContext, layer: layers.LRN, x: Any) -> Any:
    size, margin = layer.size, layer.size // 2
    if layer.region == "within":
        mean = node("AveragePool", x * x, kernel_shape=[size] * 2, pads=[margin] * 4, count_include_pad=1)
    elif layer.alpha > 0 and layer.beta > 0 and margin <= node.x[1]:
        return node("LRN", x, size=size, alpha=float(layer.alpha), beta=float(layer.beta), bias=float(layer.k))
    else:  # Runtimes refuse these settings in their own LRN.
        channels = np.arange(node.x[1])
        mean = _mix_channels(node, x * x, (abs(channels[:, None] - channels) <= margin) / size)
    return x * (layer.k + layer.alpha * mean) ** -layer.beta


def _feature_sum(node: NodeContext, layer: layers.FeatureSum, x: Any) -> Any:
    group = np.arange(node.x[1]) // max(2, int(node.x[1] * layer.split))
    together = group[:, None] == group
    return _mix_channels(node, x, together / (together.sum(1, keepdims=True) if layer.mean else 1))


def _mix_channels(node: NodeContext, x: Any, matrix: np.ndarray) -> Any:
    return node("Reshape", node("MatMul", matrix, node("Reshape", x, [0, 0, -1])), [0, *node.x[1:]])


def _slice(node: NodeContext, layer: layers.Slice, x: Any) -> Any:
    if layer.points is None:
        return node("Split", x, axis=layer.axis, count=layer.gives)
    bounds = zip((0, *layer.points), (*layer.points, 2**62), strict=True)
    return [node("Slice", x, [start], [stop], [layer.axis]) for start, stop in bounds]


def _flatten(node: NodeContext, layer: layers.Flatten, x: Any) -> Any:
    first = layer.axis % len(node.x)
    return node("Reshape", x, [*[0] * first, -1, *node.y[first + 1 :]])


def _upsample(node: NodeContext, layer: layers.Upsample, x: Any) -> Any:
    scales = np.array([1, 1, *validation.pair("factor", layer.factor)], np.float32)
    if layer.mode == "bilinear":
        return node("Resize", x, None, scales, mode="linear", coordinate_transformation_mode="half_pixel")
    return node(
        "Resize", x, None, scales, coordinate_transformation_mode="half_pixel", nearest_mode="round_prefer_floor"
    )


def _pad(node: NodeContext, layer: layers.Pad, x: Any) -> Any:
    if layer.mode == "zero":
        before = [-start for start in _corner(node, layer)]
        return node("Pad", x, [0, 0, *before, 0, 0, *(node.y[2 + k] - node.x[2 + k] - before[k] for k in (0, 1))])
    for k in (0, 1):  # ONNX's "reflect" does not repeat the edge pixel.
        x = node("Gather", x, np.pad(np.arange(node.x[2 + k]), pad_widths(layer, k), "symmetric").tolist(), axis=2 + k)
    return x


def _crop(node: NodeContext, layer: layers.Crop, x: Any, like: Any = None) -> Any:
    top, left = _corner(node, layer)
    return node("Slice", x, [top, left], [top + node.y[2], left + node.y[3]], [2, 3])


def _corner(node: NodeContext, layer: layers.Layer) -> Sequence[int]:
    """Returns the position in the input of the output's top left pixel."""
    return [layer.reach(axis, (0, 0), node.x, node.y)[0] for axis in (0, 1)]


def _weighted_sum(node: NodeContext, layer: Any, *inputs: Any) -> Any:
    terms = (
        x if slope == 1 else x * slope for x, slope in zip(inputs, coefficients_of(layer, len(inputs)), strict=True)
    )
    return functools.reduce(operator.add, terms)


def _prelu(node: NodeContext, layer: layers.PReLU, x: Any) -> Any:
    return node("PRelu", x, node.arrays["weight"].reshape(-1, *(1,) * (len(node.x) - 2)))


_TYPES: dict[type, Any] = {
    **dict.fromkeys((layers.Identity, layers.StopGradient, layers.Probe, layers.Dropout), lambda node, layer, x: x),
    layers.Add: _weighted_sum,
    layers.BatchNorm: _batch_norm,
    layers.Concat: lambda node, layer, *inputs: node("Concat", *inputs, axis=layer.axis),
    layers.Convolution: _windowed,
    layers.Crop: _crop,
    layers.Deconvolution: _windowed,
    layers.FeatureSum: _feature_sum,
    layers.Flatten: _flatten,
    layers.InnerProduct: _inner_product,
    layers.LocallyConnected: _locally_connected,
    layers.LRN: _lrn,
    layers.Maximum: lambda node, layer, *inputs: node("Max", *inputs),
    layers.Multiply: lambda node, layer, *inputs: functools.reduce(operator.mul, inputs),
    layers.Pad: _pad,
    layers.Pooling: _pooling,
    layers.PReLU: _prelu,
    layers.RBM: _rbm,
    layers.ReLU: lambda node, layer, x: (
        node("LeakyRelu", x, alpha=float(layer.slope)) if layer.slope else node("Relu", x)
    ),
    layers.Reshape: lambda node, layer, x: node("Reshape", x, list(layer.sizes)),
    layers.Sigmoid: lambda node, layer, x: node("Sigmoid", x),
    layers.Slice: _slice,
    layers.Softmax: lambda node, layer, x: node("Softmax", x, axis=layer.axis),
    layers.Split: lambda node, layer, x: [x] * layer.parts,
    layers.Subtract: lambda node, layer, a, b: a - b,
    layers.Upsample: _upsample,
}
"""Any other Elementwise layer, a user's too, is exported by running its formula on the graph's symbols."""


def write_onnx(model: Model, path: Path) -> None:
    """Writes the file. Inputs and outputs keep their names. The preprocessing and classes are JSON metadata."""
    inference, graph, parameters = InferenceGraph(model.net), Graph(), masked_parameters(model)
    helper, shapes = graph.onnx.helper, inference.shapes
    if sum(values.nbytes for values in parameters.values()) > _LARGEST_FILE:
        raise ModelFileError(f"{path}: the weights are over the 2 GB that one ONNX file can hold")
    values = {name: Symbol(graph, name) for name in shapes}

    def write(node: LayerNode) -> None:
        graph.scope = node.name
        arrays = {field: parameters[name] for field, name in node.parameters.items()}
        context = NodeContext(graph, shapes[node.inputs[0]], shapes[node.outputs[0]], arrays, node.parameters)
        outputs = _translate(context, node.layer, *(values[name] for name in node.inputs))
        values.update(zip(node.outputs, as_list(outputs), strict=True))

    inference.translate("ONNX", write)
    for name in inference.outputs:
        if values[name].name != name:
            graph.nodes.append(helper.make_node("Identity", [values[name].name], [name], f"{name}/output"))
    dynamic = _dynamic_shapes(model.net)
    inputs, outputs = (
        [helper.make_tensor_value_info(name, graph.onnx.TensorProto.FLOAT, dynamic[name]) for name in names]
        for names in (inference.inputs, inference.outputs)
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


def _dynamic_shapes(net: Net) -> dict[str, list[Any]]:
    """Returns each value's shape for ONNX. A size is dynamic if it changes when the batch is doubled."""
    shapes = net.shapes()
    batch = shapes[next(iter(net.inputs))][0]
    try:
        doubled: dict[str, Shape] = net.shapes({name: (2 * batch, *each.shape) for name, each in net.inputs.items()})
    except NetError:  # The net itself fixes its batch size.
        doubled = shapes

    def dimension(size: int, when_doubled: int) -> int | str | None:
        if size == when_doubled:
            return size
        return BATCH_AXIS if (size, when_doubled) == (batch, 2 * batch) else None

    return {name: list(map(dimension, shape, doubled[name])) for name, shape in shapes.items()}
