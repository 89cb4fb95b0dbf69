"""The pass that does at compile time what it can: it folds constants, drops needless steps, and merges equal nodes."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from flowlayers.compiler.differentiate import Group
from flowlayers.tensor.elementwise import Elementwise
from flowlayers.tensor.graph import Graph, Node, Op, record
from flowlayers.tensor.ops import (
    VIEWS,
    Alias,
    Assign,
    Broadcast,
    Concatenate,
    Constant,
    Contract,
    Fill,
    FusionBarrier,
    Item,
    Pad,
    Reduce,
    Reshape,
    Slice,
    Transpose,
)
from flowlayers.tensor.tensor import full

_NEUTRAL = {"add": (0, 0), "subtract": (None, 0), "multiply": (1, 1), "divide": (None, 1), "chain": (1, 1)}
"""For each argument of a function, the value at which the result is the other argument."""


def fold(graph: Graph) -> Graph:
    known: dict[Hashable, Node] = {}

    def simplest(op: Op, *inputs: Node) -> Node:
        if op.has_effect:
            return record(op, *inputs)
        if isinstance(op, Concatenate) and len(inputs) > 2 and (op, inputs[:-1]) in known:
            # As in a DenseNet, an earlier result grows by one part, and so can be computed in its place in this one.
            known[op, inputs] = simplest(op, known[op, inputs[:-1]], inputs[-1])
        if (op, inputs) not in known:
            known[op, inputs] = _simplified(record(op, *inputs), simplest)
        return known[op, inputs]

    return graph.pruned().rewritten(lambda node, inputs: simplest(node.op, *inputs))


def _simplified(node: Node, simplest: Any) -> Node:
    """A simpler node with the same values, or else `node`. Its inputs are as simple as can be already."""
    op, inputs = node.op, node.inputs
    if not inputs or isinstance(op, Group):
        return node
    first = inputs[0]
    if isinstance(op, Item) and isinstance(first.op, Group):
        return first.inputs[op.index]
    if isinstance(op, Alias) and not isinstance(op, FusionBarrier):
        return first
    if node.size == 0 or (isinstance(op, Contract | Reduce | Pad) and first.size == 0):
        return full(node.shape, 0, node.dtype).node
    if all(isinstance(source.op, Fill | Constant) for source in inputs) and (constant := _evaluated(node)):
        return constant
    if isinstance(op, Elementwise):
        return _simplified_formula(node, op.name, simplest)
    if isinstance(op, Concatenate):
        parts = [part for part in inputs if part.size]
        return parts[0] if len(parts) == 1 else node if len(parts) == len(inputs) else simplest(op, *parts)
    if isinstance(op, Assign):
        return first if inputs[1].size == 0 else inputs[1] if _covers(op.ranges, node) else node
    if isinstance(op, Reshape) and isinstance(first.op, Reshape):
        return simplest(op, first.inputs[0])
    if isinstance(op, Transpose) and isinstance(first.op, Transpose):
        return simplest(Transpose(tuple(first.op.axes[axis] for axis in op.axes)), first.inputs[0])
    changes_nothing = (
        (isinstance(op, Reshape | Broadcast | Pad) and node.shape == first.shape)
        or (isinstance(op, Transpose) and op.axes == tuple(range(len(op.axes))))
        or (isinstance(op, Slice) and _covers(op.ranges, first))
    )
    return first if changes_nothing else node


def _covers(ranges: Sequence[range], node: Node) -> bool:
    return list(ranges) == [range(size) for size in node.shape]


def _evaluated(node: Node) -> Node | None:
    """The constant for a node whose inputs are all constant, unless it would take more memory than they do."""
    op = node.op
    tables = [source.size for source in node.inputs if isinstance(source.op, Constant)]
    with np.errstate(all="ignore"):
        if tables:
            if node.size > max(tables) or not isinstance(op, (Elementwise, Reduce, *VIEWS)):
                return None
            values = np.asarray(op.evaluate(*(source.op.evaluate() for source in node.inputs)))
            return record(Constant(node.shape, node.dtype, values))
        numbers = [np.array(source.op.evaluate().flat[0] if source.size else 0) for source in node.inputs]
        if isinstance(op, Elementwise):
            value = op.evaluate(*numbers)
        elif isinstance(op, Reduce) and op.combine == "add":
            value = numbers[0] * math.prod(node.inputs[0].shape[axis] for axis in op.axes)
        elif isinstance(op, (Reduce, FusionBarrier, *VIEWS)) or (isinstance(op, Pad) and numbers[0] == 0):
            value = numbers[0]
        else:
            return None
    return full(node.shape, np.asarray(value).item(), node.dtype).node


def _simplified_formula(node: Node, name: str, simplest: Any) -> Node:
    inputs = node.inputs
    values = [source.op.value if isinstance(source.op, Fill) else None for source in inputs]
    if name == "where" and values[0] is not None:
        return simplest(Broadcast(node.shape), inputs[1 if values[0] else 2])
    for position, neutral in enumerate(_NEUTRAL.get(name, ())):
        if neutral is not None and values[position] == neutral and inputs[1 - position].shape == node.shape:
            return inputs[1 - position]
    if name == "negative" and inputs[0].op == node.op:
        return inputs[0].inputs[0]
    if name == "add" and all(isinstance(source.op, Pad) and source.shape == node.shape for source in inputs):
        return _joined(inputs[0], inputs[1], simplest) or _joined(inputs[1], inputs[0], simplest) or node
    return node


def _joined(first: Any, second: Any, simplest: Any) -> Node | None:
    """The sum of two Pads whose inputs are neighbours, as the gradients of an array's parts are, is one Concatenate."""
    differing = [axis for axis, widths in enumerate(first.op.widths) if widths != second.op.widths[axis]]
    if len(differing) != 1:
        return None
    (axis,), parts = differing, [first.inputs[0], second.inputs[0]]
    (before, _), (start, after) = first.op.widths[axis], second.op.widths[axis]
    if before + parts[0].shape[axis] != start:
        return None
    widths = (*first.op.widths[:axis], (before, after), *first.op.widths[axis + 1 :])
    return simplest(Pad(widths), simplest(Concatenate(axis), *parts))
