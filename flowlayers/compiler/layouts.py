"""The pass that chooses where each value lies in memory, and adds the copies that kernels need.

Images lie channels-last, and an elementwise result lies as its operands do. A value that is to be padded, concatenated
or stored is written straight to its destination, if its kernel can do that. Slices and transposes are only strides.
"""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from flowlayers.compiler.decompose import Copy
from flowlayers.compiler.device import Device
from flowlayers.compiler.fuse import Fused
from flowlayers.compiler.views import Buffer, View, channels_last
from flowlayers.tensor.effects import CallHost, Effect, Output, Pack, Pause, WriteBack
from flowlayers.tensor.graph import Graph, Node, Tape, record
from flowlayers.tensor.image_ops import MaxPool, MaxUnpool, Resample, Unfold, WeightGradient, Windows
from flowlayers.tensor.ops import (
    VIEWS,
    Alias,
    Assign,
    Broadcast,
    Concatenate,
    Constant,
    Contract,
    Input,
    Item,
    Pad,
    Reshape,
    Slice,
    Transpose,
)
from flowlayers.tensor.shapes import FLOAT, INT, Shape, inverse_order


def choose_layouts(graph: Graph, device: Device) -> Graph:
    """In the result, `layouts` has a View for each value, and a list of them for a node with several results."""
    graph = _with_old_values_kept(_with_shared_padding(graph))
    destinations = _destinations(graph)
    items = {(node.inputs[0], node.op.index): node for node in graph.nodes if isinstance(node.op, Item)}
    new: dict[Node, Node] = {}
    layouts: dict[Node, Any] = {}

    def dense(node: Node, order: Sequence[int]) -> Node:
        if layouts[node].is_dense(order):
            return node
        copy = record(Copy(tuple(order)), node)
        layouts[copy] = _fresh(copy, order)
        return copy

    with Tape() as tape:
        for old in graph.nodes:
            op, inputs, tape.origin = old.op, [new[source] for source in old.inputs], old.origin
            if isinstance(op, Reshape) and not layouts[inputs[0]].reshape(op.sizes):
                inputs = [dense(inputs[0], range(len(inputs[0].shape)))]
            elif isinstance(op, Resample | MaxPool | MaxUnpool):
                inputs = [dense(source, channels_last(4)) for source in inputs]
            elif isinstance(op, Contract) and len(inputs) == 3:
                inputs[2] = dense(inputs[2], [0])
            node = new[old] = record(op, *inputs)
            views = [layouts.get(source) for source in inputs]
            if isinstance(op, Fused):
                results = [items.get((old, index), old) for index in range(len(op.formula.results))]
                layouts[node] = [_fused_layout(result, op, views, destinations.get(result)) for result in results]
            elif not isinstance(op, Effect) or isinstance(op, Pack | CallHost):
                layouts[node] = _layout(node, views, destinations.get(old), device)
    return Graph(tape.graph().nodes, layouts=layouts)


def windows_over(images: View, windows: Windows) -> View:
    """The windows of images that need no more padding, with the axes nhwgijc."""
    (image, channel, row, column), shape = images.strides, Unfold(windows).shape(images.shape)
    positions = (row * windows.stride[0], column * windows.stride[1])
    taps = (row * windows.dilation[0], column * windows.dilation[1])
    return replace(images, shape=shape, strides=(image, *positions, channel * shape[-1], *taps, channel))


def _fresh(node: Node, order: Sequence[int] | None = None) -> View:
    order = channels_last(len(node.shape)) if order is None else order
    return View.dense(node.shape, order, dtype=INT if node.dtype == INT else FLOAT)


def _layout(node: Node, inputs: Sequence[Any], destination: View | None, device: Device) -> Any:
    op = node.op
    if isinstance(op, Input):
        return op.array
    if isinstance(op, Constant):
        view = device.array(node.shape, dtype=INT if node.dtype == INT else FLOAT)
        device.write(view, op.values)
        return view
    if isinstance(op, Copy):
        return _fresh(node, op.order)
    if isinstance(op, Item):
        return replace(inputs[0][op.index], dtype=INT if node.dtype == INT else FLOAT)
    if isinstance(op, Alias | CallHost):
        return inputs[0]
    if isinstance(op, Reshape | Broadcast):
        return (inputs[0].reshape if isinstance(op, Reshape) else inputs[0].broadcast)(op.sizes)
    if isinstance(op, Transpose):
        return inputs[0].transpose(op.axes)
    if isinstance(op, Slice):
        return inputs[0].select(op.ranges)
    if isinstance(op, Unfold):
        return windows_over(inputs[0], op.windows)
    if isinstance(op, Pack):
        return _packed(op)
    if isinstance(op, MaxPool):
        return [_fresh(node), _fresh(node)]
    if isinstance(op, WeightGradient):
        return destination if destination and destination.is_dense((2, 3, 1, 0)) else _fresh(node, (2, 3, 1, 0))
    if isinstance(op, Contract):
        # A product is slow unless its columns are neighbours in memory.
        return destination if destination and destination.strides[-1:] == (1,) else _fresh(node, range(len(node.shape)))
    return destination if destination and isinstance(op, Pad | Concatenate | Assign) else _fresh(node)


def _fused_layout(result: Node, op: Fused, operands: Sequence[Any], destination: View | None) -> View:
    order = next((view.order for view in operands if view.shape == op.extent and 0 not in view.strides), None)
    own = _fresh(result, order)
    if destination and (not op.reduce or destination.is_dense(own.order)):
        return destination
    return own


def _packed(op: Pack) -> list[View]:
    *offsets, size = itertools.accumulate(map(math.prod, op.shapes), initial=0)
    buffer = Buffer(size)
    views = [View.dense(shape, channels_last(len(shape)) if op.channels_last else None, buffer) for shape in op.shapes]
    return [replace(view, offset=offset) for view, offset in zip(views, offsets, strict=True)]


def _destinations(graph: Graph) -> dict[Node, View]:
    """For nodes whose values a later node would copy: the place to which it would copy them."""
    readers, found = graph.readers(), dict[Node, View]()
    uses = _uses_of_inputs(graph)
    stages = dict(zip(graph.nodes, itertools.accumulate(isinstance(x.op, Pause) for x in graph.nodes), strict=True))
    last_stages: dict[Node, float] = {}
    """The last stage in which each node's memory is read. The host may read an output at any time."""
    for node in graph.nodes:
        for source in map(_viewed, node.inputs):
            stage = math.inf if isinstance(node.op, Output) else stages[node]
            last_stages[source] = max(last_stages.get(source, 0), stage)
    for node in reversed(graph.nodes):
        op, offers = node.op, list[tuple[Node, View | None]]()
        if isinstance(op, Pad | Concatenate | Assign):
            whole = found.setdefault(node, _fresh(node))
            if isinstance(op, Pad):
                offers = [(node.inputs[0], whole.select(op.interior(node.inputs[0].shape)))]
            elif isinstance(op, Concatenate):
                regions = op.regions([part.shape for part in node.inputs])
                offers = list(zip(node.inputs, map(whole.select, regions), strict=True))
            elif len(readers[node.inputs[0]]) == 1 and isinstance(node.inputs[0].op, Assign | Item):
                offers = [(node.inputs[0], whole)]  # The base is overwritten there, so nothing else may read it.
        elif isinstance(op, Transpose) and node in found:
            offers = [(node.inputs[0], found[node].transpose(inverse_order(op.axes)))]
        elif isinstance(op, Reshape) and node in found:
            offers = [(node.inputs[0], found[node].reshape(node.inputs[0].shape))]
        elif isinstance(op, WriteBack):
            for target, value in _stored_pairs(node):
                # Between stages, another program may change the target.
                others, stage = [use for use in uses[target] if use is not node], stages[node]
                if last_stages[_viewed(value)] == stage and _can_write_early(value, target, others, stages, stage):
                    offers.append((value, target.op.array))
        for source, view in offers:
            if view:
                found.setdefault(source, view)
    return found


def _stored_pairs(store: Node) -> list[tuple[Any, Node]]:
    count = len(store.inputs) // 2
    return list(zip(store.inputs[:count], store.inputs[count:], strict=True))


def _can_write_early(value: Node, target: Node, uses: Sequence[Node], stages: Mapping[Node, int], stage: int) -> bool:
    """Whether the kernel that computes `value` may overwrite `target`, whose old values have these `uses`."""
    writer = value
    while isinstance(writer.op, Item | Reshape | Transpose):
        writer = writer.inputs[0]
    if stages[writer] != stage or isinstance(writer.op, Pad | Concatenate | Assign):
        return False  # The parts of the last three may have been written at any time.
    # An elementwise kernel may read each value just before it replaces it.
    is_in_step = isinstance(writer.op, Fused) and not writer.op.reduce and value.inputs == (writer,)
    views = [source for source in writer.inputs if source is not target and _viewed(source) is target]
    return all(use.serial < writer.serial or (use is writer and is_in_step and not views) for use in uses)


def _is_view(node: Node) -> bool:
    return isinstance(node.op, (*VIEWS, Unfold, Alias)) and not isinstance(node.op, Copy)


def _viewed(node: Node) -> Node:
    """The node whose memory `node` shows."""
    while _is_view(node):
        node = node.inputs[0]
    return node


def _uses_of_inputs(graph: Graph) -> dict[Node, list[Node]]:
    """For each Input, the nodes that read or write its memory, directly or through views."""
    uses, bases = collections.defaultdict(list), dict[Node, Node]()
    for node in graph.nodes:
        if isinstance(node.op, Input):
            bases[node] = node
        elif _is_view(node) and node.inputs[0] in bases:
            bases[node] = bases[node.inputs[0]]
        else:
            for source in node.inputs:
                if source in bases:
                    uses[bases[source]].append(node)
    return uses


def _with_old_values_kept(graph: Graph) -> Graph:
    """Copies each Input at the start whose old values are still needed once a WriteBack has overwritten it."""
    uses, overwritten = _uses_of_inputs(graph), set()
    for store in (node for node in graph.nodes if isinstance(node.op, WriteBack)):
        pairs = _stored_pairs(store)
        for target, _ in pairs:
            later = any(use.serial > store.serial or isinstance(use.op, Output) for use in uses[target])
            if later or any(_viewed(value) is target for _, value in pairs):
                overwritten.add(target)
    originals: dict[Node, Node] = {}

    def rule(node: Node, inputs: list[Node]) -> Node | None:
        if node in overwritten:
            originals[node] = record(node.op)
            return record(Copy(tuple(channels_last(len(node.shape)))), originals[node])
        if isinstance(node.op, WriteBack):
            count = len(inputs) // 2
            targets = [originals.get(old, new) for old, new in zip(node.inputs[:count], inputs, strict=False)]
            return record(node.op, *targets, *inputs[count:])
        return None

    return graph.rewritten(rule) if overwritten else graph


def _with_shared_padding(graph: Graph) -> Graph:
    """Pads each value once, as widely as any reader asks, unless that takes more memory than padding it for each."""
    pads = collections.defaultdict(list)
    for node in graph.nodes:
        if isinstance(node.op, Pad):
            pads[node.inputs[0]].append(node)
    widest: dict[Node, Pad] = {}
    for source, nodes in pads.items():
        by_axis = zip(*(node.op.widths for node in nodes), strict=True)  # type: ignore[attr-defined]
        pad = Pad(tuple((max(pair[0] for pair in pairs), max(pair[1] for pair in pairs)) for pairs in by_axis))
        if len(nodes) > 1 and math.prod(pad.shape(source.shape)) <= sum(node.size for node in nodes):
            widest[source] = pad
    padded: dict[Node, Node] = {}

    def rule(node: Node, inputs: list[Node]) -> Node | None:
        if not isinstance(node.op, Pad) or (source := node.inputs[0]) not in widest:
            return None
        if source not in padded:
            padded[source] = record(widest[source], *inputs)
        starts = [wide[0] - own[0] for wide, own in zip(widest[source].widths, node.op.widths, strict=True)]
        return record(Slice(_ranges(starts, node.shape)), padded[source])

    return graph.rewritten(rule) if widest else graph


def _ranges(starts: Sequence[int], shape: Shape) -> tuple[range, ...]:
    return tuple(range(start, start + size) for start, size in zip(starts, shape, strict=True))
