"""Writes the layers that a net predicts with as a deploy.prototxt that Caffe 1.0 loads."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from google.protobuf import text_format

from flowlayers import layers
from flowlayers.interop.caffe.net_reader import pooled_size
from flowlayers.interop.inference_graph import InferenceGraph, NotExportable
from flowlayers.interop.net_builder import foreign_name
from flowlayers.layers.arithmetic import coefficients_of
from flowlayers.layers.convolution import windows_of
from flowlayers.layers.from_caffe import CaffeArgMax
from flowlayers.layers.pooling import pooling_windows
from flowlayers.model.net import Net
from flowlayers.net.node import LayerNode
from flowlayers.tensor.shapes import Shape
from flowlayers.wire.caffe_text import SCHEMA


def prototxt_of(net: Net, name: str) -> str:
    """Returns the file's text. Each value of the net becomes a blob of the same name."""
    inference = InferenceGraph(net)
    writer = _Writer(inference, SCHEMA.parse("", "net")[0])
    writer.message.name = name
    for source in inference.inputs:
        shape = {"dim": inference.shapes[source]}
        writer.message.layer.add(name=source, type="Input", top=[source], input_param={"shape": [shape]})
    inference.translate("Caffe", writer.write)
    read = {name for node in inference.nodes for name in node.inputs}
    unused = [name for node in inference.nodes for name in node.outputs if name not in (*read, *inference.outputs)]
    if unused := unused + writer.unused_tops:
        writer.message.layer.add(name="unused", type="Silence", bottom=unused)
    return text_format.MessageToString(writer.message)


class _Writer:
    """Writes each node as a chain of Caffe layers. The first has the node's name, and the last writes its outputs."""

    def __init__(self, inference: InferenceGraph, message: Any) -> None:
        self.message, self.shapes = message, inference.shapes
        self.unused_tops: list[str] = []
        self.node: LayerNode
        self._last: Any = None
        self._kept = 0
        """The index of the last layer's top that the next layer in the chain reads."""

    @property
    def x(self) -> Shape:
        return self.shapes[self.node.inputs[0]]

    @property
    def y(self) -> Shape:
        return self.shapes[self.node.outputs[0]]

    def write(self, node: LayerNode) -> None:
        self.node, self._last = node, None
        if type(node.layer) not in _TYPES:
            raise NotExportable
        _TYPES[type(node.layer)](self, node.layer)
        self._last.top[self._kept : self._kept + 1] = node.outputs

    def add(self, kind: str, block: str = "", role: str = "", **settings: Any) -> Any:
        name = foreign_name(self.node.name) + (f"/{role}" if role else "")
        bottoms = self.node.inputs if self._last is None else [self._last.top[self._kept]]
        top = f"{self.node.name}/{role or kind}"
        self._last, self._kept = self.message.layer.add(name=name, type=kind, bottom=bottoms, top=[top]), 0
        if block:
            getattr(self._last, block).MergeFrom(type(getattr(self._last, block))(**settings))
        return self._last

    def affine(self, role: str, scale: float, shift: float = 0) -> None:
        if (scale, shift) != (1, 0):
            self.add("Power", "power_param", role, scale=scale, shift=shift)

    def cut(self, size: Shape, kept: Sequence[int], corner: Sequence[int] = (0, 0)) -> None:
        """Crops images of `size` to the size `kept`, starting at `corner`, with Slice layers."""
        for axis, start, side, whole in zip((2, 3), corner, kept, size, strict=True):
            if points := [point for point in (start, start + side) if 0 < point < whole]:
                layer = self.add("Slice", "slice_param", f"cut{axis}", axis=axis, slice_point=points)
                layer.top[:] = [f"{layer.top[0]}/{part}" for part in range(len(points) + 1)]
                self._kept = int(start > 0)
                self.unused_tops += [top for part, top in enumerate(layer.top) if part != self._kept]


def _windowed(to: _Writer, layer: Any) -> None:
    windows = windows_of(layer)
    sizes = {"kernel_size": windows.kernel, "stride": windows.stride, "pad": windows.pad, "dilation": windows.dilation}
    settings: dict[str, Any] = {field: pair[:1] if pair[0] == pair[1] else pair for field, pair in sizes.items()}
    more = {"num_output": layer.filters, "group": layer.groups, "bias_term": bool(layer.bias)}
    to.add(type(layer).__name__, "convolution_param", **settings, **more)


def _inner_product(to: _Writer, layer: layers.InnerProduct) -> None:
    common: dict[str, Any] = {"num_output": layer.units, "bias_term": bool(layer.bias)}
    if not layer.per_pixel:
        to.add("InnerProduct", "inner_product_param", axis=layer.axis, transpose=layer.transposed, **common)
    elif layer.transposed:
        raise NotExportable("that is per_pixel and transposed")
    else:
        to.add("Convolution", "convolution_param", kernel_size=[1], **common)


def _pooling(to: _Writer, layer: layers.Pooling) -> None:
    pool = {"max": "MAX", "average": "AVE"}[layer.kind]
    if layer.kernel == "global":
        to.add("Pooling", "pooling_param", pool=pool, global_pooling=True)
        return
    kernel, stride, pad = pooling_windows(layer, to.x)
    settings: dict[str, Any] = {}
    for field, (down, across) in {"kernel_size": kernel, "stride": stride, "pad": pad}.items():
        stem = field.removesuffix("_size")
        settings |= {field: down} if down == across else {f"{stem}_h": down, f"{stem}_w": across}
    # Caffe 1.0 has no round_mode, and always rounds up. So crop the input's unread pixels, or the extra windows.
    theirs = pooled_size(to.x[2:], kernel, stride, pad)
    if theirs != to.y[2:] and not any(pad):
        to.cut(to.x[2:], [(to.y[2 + k] - 1) * stride[k] + kernel[k] for k in (0, 1)])
    to.add("Pooling", "pooling_param", pool=pool, **settings)
    if any(pad):
        to.cut(theirs, to.y[2:])


def _batch_norm(to: _Writer, layer: layers.BatchNorm) -> None:
    settings: dict[str, Any] = {"use_global_stats": layer.running, "moving_average_fraction": 1 - layer.momentum}
    to.add("BatchNorm", "batch_norm_param", eps=layer.epsilon, **settings)
    if layer.weight or layer.bias:
        to.add("Scale", "scale_param", "scale", bias_term=bool(layer.bias))


def _lrn(to: _Writer, layer: layers.LRN) -> None:
    common: dict[str, Any] = {"local_size": layer.size, "beta": layer.beta}
    if layer.region == "across":
        to.add("LRN", "lrn_param", alpha=layer.alpha, k=layer.k, **common)
    else:  # Here Caffe's k is always 1.
        to.add("LRN", "lrn_param", alpha=layer.alpha / layer.k, norm_region="WITHIN_CHANNEL", **common)
        to.affine("k", layer.k**-layer.beta)


def _tanh(to: _Writer, layer: layers.Tanh) -> None:
    to.affine("inner", layer.inner)
    to.add("TanH")
    to.affine("outer", layer.outer)


def _binarize(to: _Writer, layer: layers.Binarize) -> None:
    to.add("Threshold", "threshold_param", threshold=layer.threshold)
    to.affine("range", layer.high - layer.low, layer.low)


def _rbm(to: _Writer, layer: layers.RBM) -> None:
    to.add("InnerProduct", "inner_product_param", num_output=layer.units)
    if not layer.gaussian:
        to.add("Sigmoid", role="sigmoid")


def _eltwise(operation: str) -> Callable[[_Writer, Any], None]:
    def write(to: _Writer, layer: Any) -> None:
        shapes = [to.shapes[name] for name in to.node.inputs]
        slopes = coefficients_of(layer, len(shapes)) if operation == "SUM" else []
        coefficients = slopes if any(slope != 1 for slope in slopes) else []
        if len(set(shapes)) == 1:
            to.add("Eltwise", "eltwise_param", operation=operation, coeff=coefficients)
        elif len(shapes) == 2 and to.y in shapes and operation != "MAX" and not coefficients:
            _broadcast(to, "Bias" if operation == "SUM" else "Scale", shapes.index(to.y))
        else:
            raise NotExportable("that broadcasts in this way")

    return write


def _broadcast(to: _Writer, kind: str, whole: int) -> None:
    """Writes a broadcast as a Scale or Bias layer with two bottoms. Here only trailing axes can be broadcast."""
    part = to.shapes[to.node.inputs[1 - whole]]
    kept = next(axis for axis, size in enumerate(part) if size != to.y[axis])
    if kept == 0 or max(part[kept:]) > 1:
        raise NotExportable("that broadcasts in this way")
    del to.add("Reshape", "reshape_param", "part", shape={"dim": [0] * kept}).bottom[whole]
    to.add(kind, f"{kind.lower()}_param", axis=0).bottom.insert(0, to.node.inputs[whole])


def _slice(to: _Writer, layer: layers.Slice) -> None:
    to.add("Slice", "slice_param", axis=layer.axis, slice_point=layer.points or ())


def _crop(to: _Writer, layer: layers.Crop) -> None:
    if len(to.x) != 4 or to.x[:2] != to.y[:2]:
        raise NotExportable("that cuts other axes than an image's height and width")
    del to.add("Split").bottom[1:]
    to.unused_tops += to.node.inputs[1:]
    starts = (layer.reach(axis, (0, 0), to.x, to.y)[0] for axis in (0, 1))
    to.cut(to.x[2:], to.y[2:], list(starts))


_TYPES: dict[type, Callable[[_Writer, Any], Any]] = {
    **dict.fromkeys((layers.Identity, layers.StopGradient, layers.Probe, layers.Split), lambda to, _: to.add("Split")),
    CaffeArgMax: lambda to, layer: to.add(
        "ArgMax", "argmax_param", axis=layer.axis, top_k=layer.top_k, out_max_val=layer.values
    ),
    layers.Add: _eltwise("SUM"),
    layers.BatchNorm: _batch_norm,
    layers.Bias: lambda to, layer: to.add("Bias", "bias_param", axis=layer.axis, num_axes=layer.axes),
    layers.Binarize: _binarize,
    layers.Concat: lambda to, layer: to.add("Concat", "concat_param", axis=layer.axis),
    layers.Convolution: _windowed,
    layers.Crop: _crop,
    layers.Deconvolution: _windowed,
    layers.Dropout: lambda to, layer: to.add("Dropout", "dropout_param", dropout_ratio=layer.ratio),
    layers.Flatten: lambda to, layer: to.add("Flatten", "flatten_param", axis=layer.axis, end_axis=layer.end_axis),
    layers.InnerProduct: _inner_product,
    layers.LRN: _lrn,
    layers.Maximum: _eltwise("MAX"),
    layers.Multiply: _eltwise("PROD"),
    layers.Pooling: _pooling,
    layers.Power: lambda to, layer: to.add(
        "Power", "power_param", power=layer.power, scale=layer.scale, shift=layer.shift
    ),
    layers.PReLU: lambda to, layer: to.add("PReLU", "prelu_param", channel_shared=layer.shared),
    layers.RBM: _rbm,
    layers.ReLU: lambda to, layer: to.add("ReLU", "relu_param", negative_slope=layer.slope or None),
    layers.Reshape: lambda to, layer: to.add("Reshape", "reshape_param", shape={"dim": layer.sizes}),
    layers.Scale: lambda to, layer: to.add(
        "Scale", "scale_param", axis=layer.axis, num_axes=layer.axes, bias_term=bool(layer.bias)
    ),
    layers.Sigmoid: lambda to, _: to.add("Sigmoid"),
    layers.Slice: _slice,
    layers.Softmax: lambda to, layer: to.add("Softmax", "softmax_param", axis=layer.axis),
    layers.Subtract: _eltwise("SUM"),
    layers.Tanh: _tanh,
}
