"""Records the test-phase graph of one layer, in the operations that the exporter translates."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from flowlayers import layers
from flowlayers.compiler.differentiate import Group
from flowlayers.interop.inference_graph import NotExportable
from flowlayers.interop.onnx.export.elementwise import defined
from flowlayers.layers.call import RANDOM_KEY
from flowlayers.layers.elementwise import per_channel
from flowlayers.layers.layer import overrides
from flowlayers.net.node import LayerNode
from flowlayers.net.recording import Recording
from flowlayers.net.topology import Topology
from flowlayers.tensor import image_ops, ops
from flowlayers.tensor.effects import CallHost
from flowlayers.tensor.elementwise import Elementwise
from flowlayers.tensor.graph import Graph, Node, Op, Tape
from flowlayers.tensor.image_ops import PixelMatrix, Windows
from flowlayers.tensor.shapes import INT, Shape
from flowlayers.tensor.tensor import Tensor, as_tensor, output, placeholder


@dataclass(frozen=True)
class Take(Op):
    """np.take along `axis`. The second input holds the indices, which are in range and not negative."""

    axis: int

    def shape(self, x: Shape, indices: Shape) -> Shape:
        return (*x[: self.axis], *indices, *x[self.axis + 1 :])

    def evaluate(self, x: np.ndarray, indices: np.ndarray) -> np.ndarray:
        return np.take(x, indices, self.axis)


@dataclass(frozen=True)
class Maxima(Op):
    """The first of a MaxPool's two results."""

    matrix: PixelMatrix

    def shape(self, x: Shape) -> Shape:
        return image_ops.MaxPool(self.matrix).shape(x)

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        return image_ops.MaxPool(self.matrix).evaluate(x)[0]


def record_layer(net: Topology, node: LayerNode, sources: Mapping[str, tuple[Shape, np.dtype]]) -> Graph:
    """`sources` has the shape and type of the node's inputs and parameters. The graph's Outputs are the node's."""
    with Tape() as tape:
        tape.keeps_slices = True
        arguments = {name: placeholder(name, *source) for name, source in sources.items()}
        memories: dict[tuple[str, Shape], Tensor] = {}

        def state(key: str, shape: Shape, *_: object) -> Tensor:
            return memories.setdefault((key, shape), placeholder(key, shape))

        try:
            values = Recording(net, [node], arguments, state, training=False, fuse=True).values
        except NotImplementedError:
            raise NotExportable("that has no forward") from None
        if any(values[name].node is not arguments[name].node for name in node.parameters.values()):
            raise NotExportable("that changes its parameters as it predicts")
        if (as_operator := _as_operator(node.layer)) is not None:
            parameters = {field: arguments[name] for field, name in node.parameters.items()}
            values[node.name] = as_operator(node.layer, arguments[node.inputs[0]].astype(float), **parameters)
        for name in node.outputs:
            output(name, values[name])
    if any(isinstance(each.op, CallHost) for each in tape.nodes):
        raise NotExportable("that runs Python for each batch")
    graph = tape.graph().rewritten(_ungrouped).rewritten(_lowered)
    read = {source.op.name for each in graph.nodes for source in each.inputs if isinstance(source.op, ops.Input)}
    if RANDOM_KEY in read - sources.keys():
        raise NotExportable("that draws random numbers as it predicts")
    if read - sources.keys():
        raise NotExportable("that keeps values from one batch to the next")
    return Graph(tuple(each for each in graph.nodes if not isinstance(each.op, ops.Input) or each.op.name in read))


def _ungrouped(node: Node, inputs: list[Node]) -> Node | None:
    """Drops what matters only to gradients."""
    if isinstance(node.op, ops.Item) and isinstance(inputs[0].op, Group):
        return inputs[0].inputs[node.op.index]
    return inputs[0] if isinstance(node.op, ops.Alias) else None


def _lowered(node: Node, inputs: list[Node]) -> Node | None:
    """Writes the operations that ONNX lacks in terms of others."""
    op = node.op
    result: Any
    x: list[Any] = [Tensor(source) for source in inputs]
    if op == Elementwise("power") and node.dtype == INT:  # Runtimes find these powers in floats, which round.
        result = np.broadcast_to(defined("power", *x), node.shape)
    elif isinstance(op, image_ops.Resample) and _only_picks(op.matrix):
        result = _picked(x[0], op.matrix.sources).reshape(node.shape)
    elif isinstance(op, ops.Item) and isinstance(pool := inputs[0].op, image_ops.MaxPool):
        images = Tensor(inputs[0].inputs[0])
        largest = images.apply(Maxima(pool.matrix))
        result = _choices(pool.matrix, images, largest) if op.index else largest
    elif isinstance(op, image_ops.Unfold):
        result = _unfolded(op.windows, x[0])
    elif isinstance(op, image_ops.WeightGradient):
        windows = _unfolded(op.windows, x[0].apply(op.windows.padding))
        result = np.einsum("nhwgijc,nhwgf->gfcij", windows, op.windows.by_pixel(x[1])).reshape(node.shape)
    elif isinstance(op, image_ops.Fold):
        places = _window_places(op.windows, op.size, x[0].shape[1:3])
        matrix = PixelMatrix.picking(op.size, places.ravel()).transposed()
        result = x[0].transpose(0, 3, 6, 1, 2, 4, 5).reshape(*node.shape[:2], 1, -1).apply(image_ops.Resample(matrix))
    elif isinstance(op, image_ops.MaxUnpool):
        shares: Any = np.where(
            _picked(x[1], op.matrix.sources) == op.matrix.targets, _picked(x[0], op.matrix.sources), 0
        )
        matrix = PixelMatrix.picking(op.matrix.target_size, op.matrix.targets).transposed()
        result = shares[:, :, None].apply(image_ops.Resample(matrix))
    else:
        return None
    return result.node


def _only_picks(matrix: PixelMatrix) -> bool:
    """Whether the matrix is the form that indexing takes. Its indices may change with the batch, as a constant may."""
    in_order = np.array_equal(matrix.targets, np.arange(matrix.target_size[1]))
    return matrix.source_size[0] == matrix.target_size[0] == 1 and in_order and bool((matrix.weights == 1).all())


def _picked(x: Any, pixels: np.ndarray) -> Any:
    return x.reshape(*x.shape[:2], x.shape[2] * x.shape[3]).apply(Take(2), as_tensor(pixels, INT))


def _choices(matrix: PixelMatrix, x: Any, largest: Any) -> Any:
    """The number of the first source of each output pixel that has the largest value."""
    scores: Any = np.where(_picked(x, matrix.sources) == _picked(largest, matrix.targets), -matrix.sources, -np.inf)
    by_target = PixelMatrix.picking(matrix.target_size, matrix.targets).transposed()
    return -scores[:, :, None].apply(Maxima(by_target))


def _window_places(windows: Windows, size: Shape, count: Shape) -> np.ndarray:
    """The number of the pixel that each tap of each window meets, with the axes hwij."""
    rows, columns = (
        np.add.outer(np.arange(count[k]) * windows.stride[k], np.arange(windows.kernel[k]) * windows.dilation[k])
        for k in (0, 1)
    )
    return rows[:, None, :, None] * size[1] + columns[:, None, :]


def _unfolded(windows: Windows, x: Any) -> Any:
    count = Windows(windows.kernel, windows.stride, (0, 0), windows.dilation).count(x.shape[2:])
    taps = _picked(x, _window_places(windows, x.shape[2:], count))
    return taps.reshape(x.shape[0], windows.groups, -1, *taps.shape[2:]).transpose(0, 3, 4, 1, 5, 6, 2)


def _as_operator(layer: layers.Layer) -> Callable[..., Any] | None:
    """Another forward for a built-in layer whose own graph does not show the operator that runtimes have for it."""
    if overrides(layer, "forward"):
        return None
    if isinstance(layer, layers.InnerProduct) and layer.per_pixel:
        return _per_pixel
    return _batch_statistics if isinstance(layer, layers.BatchNorm) and layer.running is False else None


def _per_pixel(layer: layers.InnerProduct, x: Any, weight: Any, bias: Any = None) -> Any:
    kernel = np.expand_dims(weight.T if layer.transposed else weight, (2, 3))
    return x.apply(image_ops.Convolution(Windows((1, 1))), kernel, *([] if bias is None else [bias]))


def _batch_statistics(layer: layers.BatchNorm, x: Any, **parameters: Any) -> Any:
    """The whole batch is normalised as one instance. The layer's own sums take other steps at each batch size."""
    by_channel = x.swapaxes(0, 1)
    values = by_channel.reshape(1, x.shape[1], 1, -1)
    y = (values - values.mean(3, keepdims=True)) / np.sqrt(values.var(3, keepdims=True) + layer.epsilon)
    y = y * per_channel(parameters["weight"], y) if layer.weight else y
    y = y + per_channel(parameters["bias"], y) if layer.bias else y
    return y.reshape(by_channel.shape).swapaxes(0, 1)
