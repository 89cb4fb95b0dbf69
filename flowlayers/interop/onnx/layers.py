"""Each of our layers in ONNX's operators, as it runs in the test phase."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from flowlayers import layers
from flowlayers.interop.onnx.graph import Graph
from flowlayers.interop.predicting import Inexpressible
from flowlayers.layers import checks
from flowlayers.layers.arithmetic import coefficients_of
from flowlayers.layers.convolution import windows_of
from flowlayers.layers.pooling import pooling_windows
from flowlayers.layers.resampling import pad_widths
from flowlayers.tensor.shapes import Shape


@dataclass(frozen=True)
class Site:
    """A node's graph, the shapes of its first input and first output, and its parameters by field."""

    graph: Graph
    x: Shape
    y: Shape
    arrays: dict[str, np.ndarray]
    names: dict[str, str]

    def __call__(self, operator: str, *inputs: Any, **attributes: Any) -> Any:
        return self.graph.apply(operator, *inputs, **attributes)

    def parameter(self, field: str) -> Any:
        """Under its own name, and so stored once if it is shared. None if the layer has none."""
        return self.graph.constant(self.arrays[field], self.names[field]) if field in self.arrays else None


def translate(at: Site, layer: layers.Layer, *inputs: Any) -> Any:
    if type(layer) in _TYPES:
        return _TYPES[type(layer)](at, layer, *inputs)
    if not isinstance(layer, layers.Elementwise) or type(layer).forward is not layers.Elementwise.forward:
        raise Inexpressible
    spread = {field: values.reshape(layer.aligned(values.shape, len(at.x))) for field, values in at.arrays.items()}
    return at.graph.real(layer.value(*inputs, **{field: at.graph.constant(each) for field, each in spread.items()}))


def _windowed(at: Site, layer: Any, x: Any) -> Any:
    windows = windows_of(layer)
    return at(
        "Conv" if isinstance(layer, layers.Convolution) else "ConvTranspose",
        x,
        at.parameter("weight"),
        *([at.parameter("bias")] if layer.bias else []),
        kernel_shape=windows.kernel,
        strides=windows.stride,
        pads=windows.pad * 2,
        dilations=windows.dilation,
        group=layer.groups,
    )


def _locally_connected(at: Site, layer: layers.LocallyConnected, x: Any) -> Any:
    windows, (filters, height, width) = windows_of(layer), at.y[1:]
    x = at("Pad", x, [0, 0, *windows.pad] * 2)
    for k in (1, 0):
        starts, taps = np.arange(at.y[2 + k]) * windows.stride[k], np.arange(windows.kernel[k]) * windows.dilation[k]
        x = at("Gather", x, np.add.outer(starts, taps).astype(np.int64), axis=2 + k)
    # From (n, channel, h, i, w, j) to a column for each position and group.
    x = at("Reshape", at("Transpose", x, perm=[0, 2, 4, 1, 3, 5]), [0, height, width, layer.groups, -1, 1])
    weight = at.arrays["weight"].reshape(height, width, layer.groups, filters // layer.groups, -1)
    y = at("Transpose", at("Reshape", at("MatMul", weight, x), [0, height, width, filters]), perm=[0, 3, 1, 2])
    return y + at.parameter("bias") if layer.bias else y


def _inner_product(at: Site, layer: layers.InnerProduct, x: Any) -> Any:
    bias = [at.parameter("bias")] if layer.bias else []
    weight = at.arrays["weight"].T if layer.transposed else at.arrays["weight"]
    if layer.per_pixel:
        return at("Conv", x, weight[:, :, None, None], *bias)
    axis = layer.axis % len(at.x)
    if axis == 1:
        return at("Gemm", at("Flatten", x), at.parameter("weight"), *bias, transB=int(not layer.transposed))
    return sum(bias, at("MatMul", at("Reshape", x, [0] * axis + [-1]), weight.T))


def _rbm(at: Site, layer: layers.RBM, x: Any) -> Any:
    total = at("Gemm", at("Flatten", x), at.parameter("weight"), at.parameter("bias"), transB=1)
    return total if layer.gaussian else at("Sigmoid", total)


def _pooling(at: Site, layer: layers.Pooling, x: Any) -> Any:
    """Runtimes disagree on ceil_mode, so an overhang is written as more padding, and averages are then corrected."""
    operator = "MaxPool" if layer.kind == "max" else "AveragePool"
    if layer.kernel == "global":
        return at(f"Global{operator}", x)
    kernel, stride, pad = pooling_windows(layer, at.x)
    starts = [np.arange(at.y[2 + k]) * stride[k] - pad[k] for k in (0, 1)]
    ends = [max(int(starts[k][-1]) + kernel[k] - at.x[2 + k], 0) for k in (0, 1)]
    window = {"kernel_shape": kernel, "strides": stride, "pads": [*pad, *ends]}
    if operator == "MaxPool":
        return at(operator, x, **window)
    y = at(operator, x, count_include_pad=1, **window)
    counted = np.outer(*(np.minimum(kernel[k], at.x[2 + k] + pad[k] - starts[k]) for k in (0, 1)))
    return y if (counted == math.prod(kernel)).all() else y * (math.prod(kernel) / counted)


def _batch_norm(at: Site, layer: layers.BatchNorm, x: Any) -> Any:
    weight, bias = at.arrays.get("weight", np.ones(at.x[1])), at.arrays.get("bias", np.zeros(at.x[1]))
    if layer.running is not False:
        running = at.parameter("running_mean"), at.parameter("running_var")
        return at("BatchNormalization", x, weight, bias, *running, epsilon=float(layer.epsilon))
    axes, per_channel = [0, *range(2, len(at.x))], (-1, *(1,) * (len(at.x) - 2))
    centred = x - at("ReduceMean", x, axes=axes)
    deviation = np.sqrt(at("ReduceMean", centred * centred, axes=axes) + layer.epsilon)
    return centred / deviation * weight.reshape(per_channel) + bias.reshape(per_channel)


def _lrn(at: Site, layer: layers.LRN, x: Any) -> Any:
    size, margin = layer.size, layer.size // 2
    if layer.region == "within":
        mean = at("AveragePool", x * x, kernel_shape=[size] * 2, pads=[margin] * 4, count_include_pad=1)
    elif layer.alpha > 0 and layer.beta > 0 and margin <= at.x[1]:
        return at("LRN", x, size=size, alpha=float(layer.alpha), beta=float(layer.beta), bias=float(layer.k))
    else:  # Runtimes refuse these settings in their own LRN.
        channels = np.arange(at.x[1])
        mean = _mix_channels(at, x * x, (abs(channels[:, None] - channels) <= margin) / size)
    return x * (layer.k + layer.alpha * mean) ** -layer.beta


def _feature_sum(at: Site, layer: layers.FeatureSum, x: Any) -> Any:
    group = np.arange(at.x[1]) // max(2, int(at.x[1] * layer.split))
    together = group[:, None] == group
    return _mix_channels(at, x, together / (together.sum(1, keepdims=True) if layer.mean else 1))


def _mix_channels(at: Site, x: Any, matrix: np.ndarray) -> Any:
    return at("Reshape", at("MatMul", matrix, at("Reshape", x, [0, 0, -1])), [0, *at.x[1:]])


def _slice(at: Site, layer: layers.Slice, x: Any) -> Any:
    if layer.points is None:
        return at("Split", x, axis=layer.axis, count=layer.gives)
    bounds = zip((0, *layer.points), (*layer.points, 2**62), strict=True)
    return [at("Slice", x, [start], [stop], [layer.axis]) for start, stop in bounds]


def _flatten(at: Site, layer: layers.Flatten, x: Any) -> Any:
    first = layer.axis % len(at.x)
    return at("Reshape", x, [*[0] * first, -1, *at.y[first + 1 :]])


def _upsample(at: Site, layer: layers.Upsample, x: Any) -> Any:
    scales = np.array([1, 1, *checks.pair("factor", layer.factor)], np.float32)
    if layer.mode == "bilinear":
        return at("Resize", x, None, scales, mode="linear", coordinate_transformation_mode="half_pixel")
    return at("Resize", x, None, scales, coordinate_transformation_mode="half_pixel", nearest_mode="round_prefer_floor")


def _pad(at: Site, layer: layers.Pad, x: Any) -> Any:
    if layer.mode == "zero":
        before = [-start for start in _corner(at, layer)]
        return at("Pad", x, [0, 0, *before, 0, 0, *(at.y[2 + k] - at.x[2 + k] - before[k] for k in (0, 1))])
    for k in (0, 1):  # ONNX's "reflect" does not repeat the edge pixel.
        x = at("Gather", x, np.pad(np.arange(at.x[2 + k]), pad_widths(layer, k), "symmetric").tolist(), axis=2 + k)
    return x


def _crop(at: Site, layer: layers.Crop, x: Any, like: Any = None) -> Any:
    top, left = _corner(at, layer)
    return at("Slice", x, [top, left], [top + at.y[2], left + at.y[3]], [2, 3])


def _corner(at: Site, layer: layers.Layer) -> Sequence[int]:
    """Where in the input the output's first pixel lies."""
    return [layer.reach(axis, (0, 0), at.x, at.y)[0] for axis in (0, 1)]


def _weighted_sum(at: Site, layer: Any, *inputs: Any) -> Any:
    terms = (
        x if slope == 1 else x * slope for x, slope in zip(inputs, coefficients_of(layer, len(inputs)), strict=True)
    )
    return functools.reduce(operator.add, terms)


def _prelu(at: Site, layer: layers.PReLU, x: Any) -> Any:
    return at("PRelu", x, at.arrays["weight"].reshape(-1, *(1,) * (len(at.x) - 2)))


_TYPES: dict[type, Any] = {
    **dict.fromkeys((layers.Identity, layers.StopGradient, layers.Probe, layers.Dropout), lambda at, layer, x: x),
    layers.Add: _weighted_sum,
    layers.BatchNorm: _batch_norm,
    layers.Concat: lambda at, layer, *inputs: at("Concat", *inputs, axis=layer.axis),
    layers.Convolution: _windowed,
    layers.Crop: _crop,
    layers.Deconvolution: _windowed,
    layers.FeatureSum: _feature_sum,
    layers.Flatten: _flatten,
    layers.InnerProduct: _inner_product,
    layers.LocallyConnected: _locally_connected,
    layers.LRN: _lrn,
    layers.Maximum: lambda at, layer, *inputs: at("Max", *inputs),
    layers.Multiply: lambda at, layer, *inputs: functools.reduce(operator.mul, inputs),
    layers.Pad: _pad,
    layers.Pooling: _pooling,
    layers.PReLU: _prelu,
    layers.RBM: _rbm,
    layers.ReLU: lambda at, layer, x: at("LeakyRelu", x, alpha=float(layer.slope)) if layer.slope else at("Relu", x),
    layers.Reshape: lambda at, layer, x: at("Reshape", x, list(layer.sizes)),
    layers.Sigmoid: lambda at, layer, x: at("Sigmoid", x),
    layers.Slice: _slice,
    layers.Softmax: lambda at, layer, x: at("Softmax", x, axis=layer.axis),
    layers.Split: lambda at, layer, x: [x] * layer.parts,
    layers.Subtract: lambda at, layer, a, b: a - b,
    layers.Upsample: _upsample,
}
"""Any other Elementwise layer, a user's too, is exported by running its formula on the graph's symbols."""
