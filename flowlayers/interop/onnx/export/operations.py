"""Translates a graph to ONNX's nodes, one operation at a time, but for the patterns that have an operator."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from flowlayers.interop.inference_graph import NotExportable
from flowlayers.interop.onnx.export import pixels, products
from flowlayers.interop.onnx.export.builder import INT64, Builder
from flowlayers.interop.onnx.export.elementwise import defined, is_written_directly, write_function
from flowlayers.interop.onnx.export.formulas import Formula, Size, plus, product, times
from flowlayers.interop.onnx.export.free_batch import Span, spans_of
from flowlayers.interop.onnx.export.patterns import write_pattern
from flowlayers.interop.onnx.export.recording import Maxima, Take
from flowlayers.tensor import image_ops, ops
from flowlayers.tensor.effects import Output
from flowlayers.tensor.elementwise import Elementwise
from flowlayers.tensor.graph import Graph, Node, Tape
from flowlayers.tensor.shapes import BOOL, FLOAT, INT
from flowlayers.tensor.tensor import output, placeholder


def write_graph(add: Builder, graph: Graph, inputs: Mapping[str, str], *, patterns: bool = True) -> dict[str, str]:
    """From the ONNX name of each Input to that of each Output. The nodes inside a pattern are left with no reader."""
    names: dict[Node, str] = {}
    outputs = {}
    for node in graph.nodes:
        op = node.op
        if isinstance(op, ops.Input):
            names[node] = inputs[op.name]
        elif isinstance(op, Output):
            outputs[op.name] = names[node.inputs[0]]
        elif type(op) in _RULES:
            arguments = [names[source] for source in node.inputs]
            whole = write_pattern(add, node, names) if patterns else None
            names[node] = whole or _RULES[type(op)](add, node, op, *arguments)
        else:
            raise NotExportable(f"that uses {type(op).__name__}")
    return outputs


def _constant(add: Builder, node: Node, op: ops.Fill | ops.Constant) -> str:
    values = op.value if isinstance(op, ops.Fill) else op.values
    if isinstance(values, Formula):
        x = add.formula(values) if node.dtype == FLOAT else add.cast(add.formula(values), node.dtype)
        return add("Expand", x, list(node.shape)) if node.shape else x
    x = add.constant(values, node.dtype)
    return x if np.shape(values) == node.shape else add("Expand", x, list(node.shape))


def _elementwise(add: Builder, node: Node, op: Elementwise, *inputs: str) -> str:
    if is_written_directly(op.name):
        return write_function(add, op.name, node.dtype, *inputs)
    # The definition is recorded on scalars. Its nodes broadcast as the function does, but a pattern needs true shapes.
    with Tape() as tape:
        output(
            "y",
            defined(op.name, *(placeholder(name, (), x.dtype) for name, x in zip(inputs, node.inputs, strict=True))),
        )
    return write_graph(add, tape.graph(), {name: name for name in inputs}, patterns=False)["y"]


def _sliced(add: Builder, x: str, shape: Sequence[Size], spans: Sequence[Span]) -> str:
    if cut := {axis: span for axis, span in enumerate(spans) if span.length != shape[axis]}:
        starts, steps = [span.start for span in cut.values()], [span.step for span in cut.values()]
        stops = [plus(span.start, times(span.length, span.step)) for span in cut.values()]
        x = add("Slice", x, starts, stops, list(cut), steps)
    if axes := [axis for axis, span in enumerate(spans) if span.backwards]:
        x = add("Slice", x, [-1] * len(axes), [np.iinfo(INT64).min] * len(axes), axes, [-1] * len(axes))
    return x


def _assign(add: Builder, node: Node, op: ops.Assign, base: str, value: str) -> str:
    """Slices an array of the elements' own numbers, to find where the new values go."""
    places = add.formula(Formula("Indices", (product(node.shape), (-1,))))
    places = _sliced(add, add.reshape(places, node.shape), node.shape, spans_of(op))
    flat = [add("Reshape", x, [-1]) for x in (base, places, value)]
    return add.reshape(add("ScatterElements", *flat), node.shape)


def _pad(add: Builder, node: Node, op: ops.Pad, x: str) -> str:
    widths = [pair[side] for side in (0, 1) for pair in op.widths]
    return add.cast(add("Pad", add.cast(x, INT), widths), BOOL) if node.dtype == BOOL else add("Pad", x, widths)


def _reduce(add: Builder, node: Node, op: ops.Reduce, x: str) -> str:
    axes = list(op.axes)
    if op.combine == "add":
        # A sum of int32 must wrap round, and not stop at the largest.
        return (
            add("ReduceSum", x, axes)
            if node.dtype == FLOAT
            else add.cast(add("ReduceSum", add.cast(x, INT64), axes), INT)
        )
    if node.dtype != FLOAT:
        return add("ReduceMax", x, axes=axes)
    is_pooling = len(node.shape) == 4 and axes == [2, 3]
    largest = add("GlobalMaxPool", x) if is_pooling else add("ReduceMax", x, axes=axes)
    has_nan = add.cast(add("ReduceMax", add.cast(add("IsNaN", x), FLOAT), axes=axes), BOOL)
    return add("Where", has_nan, np.float32(np.nan), largest)  # ReduceMax may pass over a NaN.


_RULES: dict[type, Callable[..., str]] = {
    ops.Fill: _constant,
    ops.Constant: _constant,
    Elementwise: _elementwise,
    ops.Reshape: lambda add, node, op, x: add.reshape(x, node.shape),
    ops.Transpose: lambda add, node, op, x: add.transpose(x, op.axes),
    ops.Broadcast: lambda add, node, op, x: add("Expand", x, list(node.shape)),
    ops.Slice: lambda add, node, op, x: _sliced(add, x, node.inputs[0].shape, spans_of(op)),
    ops.Assign: _assign,
    ops.Pad: _pad,
    ops.Concatenate: lambda add, node, op, *parts: add("Concat", *parts, axis=op.axis),
    ops.Reduce: _reduce,
    ops.Contract: products.write_contract,
    image_ops.Convolution: products.write_convolution,
    image_ops.TransposedConvolution: products.write_transposed_convolution,
    image_ops.Resample: lambda add, node, op, x: pixels.write_resample(add, x, node.shape, op.matrix),
    Maxima: lambda add, node, op, x: pixels.write_maxima(add, x, node.shape, op.matrix),
    Take: lambda add, node, op, x, indices: add("Gather", x, indices, axis=op.axis),
}
