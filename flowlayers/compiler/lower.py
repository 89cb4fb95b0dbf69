"""The pass that turns a graph with layouts into a program of the four operations: Map, Reduce, Product and Gather."""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Sequence
from typing import Any

from flowlayers.compiler import depthwise, winograd
from flowlayers.compiler.decompose import Copy
from flowlayers.compiler.device import Device
from flowlayers.compiler.fuse import Fused, FusedContract
from flowlayers.compiler.kernels import HostCall
from flowlayers.compiler.layouts import windows_over
from flowlayers.compiler.program import Program
from flowlayers.compiler.views import View
from flowlayers.tensor import effects, image_ops, ops
from flowlayers.tensor.graph import Graph, Node
from flowlayers.tensor.shapes import INT


def lower(graph: Graph, device: Device, weights_are_fixed: bool = False) -> Program:
    """With `weights_are_fixed`, work on weights alone will be done once and not for each batch."""
    inputs = [graph.layouts[node] for node in graph.nodes if isinstance(node.op, ops.Input) and node.shape]
    batch = max((view for view in inputs if view.buffer.storage is None), key=lambda x: x.buffer.size, default=None)
    program = Program(device, batch.shape[0] if batch else 1, weights_are_fixed)
    items = collections.defaultdict[Node, dict[int, Node]](dict)
    for node in graph.nodes:
        if isinstance(node.op, ops.Item):
            items[node.inputs[0]][node.op.index] = node
    for node in graph.nodes:
        inputs, out = [graph.layouts.get(source) for source in node.inputs], graph.layouts.get(node)
        _lower(program, node, inputs, out, items.get(node, {}))
        program.origins += [node.origin] * (len(program.operations) - len(program.origins))
    return program


def _lower(program: Program, node: Node, inputs: Sequence[Any], out: Any, used: dict[int, Node]) -> None:
    """`used` has the Items of a node with several results. Views, Items and Constants need no operation."""
    match op := node.op:
        case Fused(reduce=None):
            program.map(op.formula, op.constants, inputs, out)
        case Fused(reduce=ops.Reduce(combine=combine)):
            is_whole = any(item.dtype == INT for item in used.values())
            program.reduce(f"{combine}_int" if is_whole else combine, op.formula, op.constants, inputs, out, op.extent)
        case ops.Contract():
            a, b, *bias = inputs
            relu = isinstance(op, FusedContract) and op.relu
            program.product(f"{op.left},{op.right}->{op.result}", a, b, out, bias[0] if bias else None, relu)
        case Copy():
            program.copy(inputs[0], out)
        case ops.Pad():
            _pad(program, op, inputs[0], out)
        case ops.Concatenate():
            for part, region in zip(inputs, op.regions([part.shape for part in inputs]), strict=True):
                program.copy(part, out.select(region))
        case ops.Assign():
            program.copy(inputs[0], out)
            program.copy(inputs[1], out.select(op.ranges))
        case image_ops.Resample():
            program.gather("sum", op.matrix, inputs[0], out)
        case image_ops.MaxPool():
            program.gather("maximum", op.matrix, inputs[0], out[0], out[1], notes_choices=1 in used)
        case image_ops.MaxUnpool():
            program.gather("chosen", op.matrix, inputs[0], out, inputs[1])
        case image_ops.Fold():
            program.zero(out)
            windows = windows_over(out, op.windows)
            for i, j, *_ in op.windows.taps(windows.shape[1:3]):
                tap: list[Any] = [*[slice(None)] * 4, i, j]
                program.add(inputs[0].select(tap), windows.select(tap))
        case image_ops.Convolution(algorithm="depthwise"):
            depthwise.convolve(program, op.windows, out, *inputs)
        case image_ops.WeightGradient(algorithm="depthwise"):
            depthwise.weight_gradient(program, op.windows, out, *inputs)
        case image_ops.TransposedConvolution(algorithm="depthwise"):
            depthwise.input_gradient(program, op.windows, out, *inputs)
        case image_ops.Convolution():
            winograd.convolve(program, out, *inputs)
        case image_ops.WeightGradient():
            winograd.weight_gradient(program, out, *inputs)
        case image_ops.TransposedConvolution(algorithm="winograd"):
            winograd.input_gradient(program, out, inputs[0], inputs[1], op.windows.pad)
        case image_ops.TransposedConvolution():
            _scatter(program, op.windows, inputs[0], inputs[1], out)
        case ops.Input():
            program.inputs.append(out)
        case effects.Output():
            program.outputs[op.name] = inputs[0]
        case effects.WriteBack():
            for target, value in zip(inputs, inputs[len(inputs) // 2 :], strict=False):
                program.copy(value, target)
        case effects.Pause():
            program.pauses.append(len(program.operations))
        case effects.Pack():
            for value, place in zip(inputs, out, strict=False):
                program.copy(value, place)
        case effects.CallHost():
            buffer = out[0].buffer
            call = functools.partial(op.function, program.device, View.dense((buffer.size,), buffer=buffer))
            program.operations.append(HostCall(call, [buffer], [buffer]))


def _pad(program: Program, op: ops.Pad, x: View, out: View) -> None:
    for axis, inside in enumerate(op.interior(x.shape)):
        before = [slice(None)] * axis
        program.zero(out.select([*before, slice(inside.start)]))
        program.zero(out.select([*before, slice(inside.stop, None)]))
        out = out.select([*before, inside])
    program.copy(x, out)


def _scatter(program: Program, windows: image_ops.Windows, dy: View, weight: View, out: View) -> None:
    """Windows are taken down the columns, so that those in one register tile do not overlap."""
    count, _, height, width = dy.shape
    by_column = dy.transpose((0, 3, 2, 1)).reshaped(
        (count, width, height, windows.groups, dy.shape[1] // windows.groups)
    )
    by_group = weight.reshaped((windows.groups, weight.shape[0] // windows.groups, *weight.shape[1:]))
    targets = windows_over(out, windows).transpose((0, 2, 1, 3, 4, 5, 6))
    # Windows that lie edge to edge, as those of a usual upsampling do, write each pixel just once.
    adds = windows.extent != windows.stride or math.prod(targets.shape) != math.prod(out.shape)
    if adds:
        program.zero(out)
    program.whole_product("nwhgf,gfcij->nwhgijc", by_column, by_group, targets, adds)
