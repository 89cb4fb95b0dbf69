"""The pass that decides which values are written to memory, and makes one kernel of all the arithmetic in between.

An elementwise node that is not written is computed again by each kernel that needs it. Sums over the same arrays share
a kernel, and a matrix product adds its bias and applies a ReLU as it stores.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from flowlayers.compiler.formula import MOST_OPERANDS, Formula, formula_for
from flowlayers.tensor.effects import Pause, WriteBack
from flowlayers.tensor.elementwise import FUNCTIONS, Elementwise, elementwise_op
from flowlayers.tensor.graph import Graph, Node, Op, record
from flowlayers.tensor.ops import Broadcast, Contract, Fill, Item, Reduce, Reshape, Transpose
from flowlayers.tensor.shapes import BOOL, FLOAT, INT, Shape

MOST_STEPS = 200
"""A longer formula is cut, so that a net can chain any number of layers."""
_COSTS = {"exp": 0.9, "log": 1.2, "tanh": 1.5, "divide": 0.2, "sqrt": 0.2}
_PLAIN_COST, _WRITE_COST = 0.05, 2.0
"""The time of an elementwise step, and of writing an array, where reading an array takes 1."""


@dataclass(frozen=True)
class Fused(Op):
    """One kernel, with a result for each of the formula's. The inputs are broadcast to `extent`."""

    formula: Formula
    constants: tuple[float, ...] = field(repr=False)
    extent: Shape = field(repr=False)
    reduce: Reduce | None = None

    def shape(self, *shapes: Shape) -> Shape:
        return self.reduce.shape(self.extent) if self.reduce else self.extent

    def dtype(self, *dtypes: np.dtype) -> np.dtype:
        return FLOAT

    def evaluate(self, *arrays: np.ndarray) -> list[np.ndarray]:
        def primitive(name: str, *values: Any) -> Any:
            if name == "integer":
                return np.int32(*values)
            return values[0] if name in ("from_word", "to_word") else FUNCTIONS[name].meaning(*values)

        results = self.formula.evaluate([*arrays, *map(np.float64, self.constants)], primitive)
        results = [np.broadcast_to(result, self.extent) for result in results]
        return [self.reduce.evaluate(result) for result in results] if self.reduce else results

    def __str__(self) -> str:
        return f"Fused[{self.formula}; {self.reduce}]" if self.reduce else f"Fused[{self.formula}]"


@dataclass(frozen=True)
class FusedContract(Contract):
    """A Contract plus a bias, if it has a third input, and then perhaps a ReLU. The bias is flat."""

    relu: bool = False

    def evaluate(self, a: np.ndarray, b: np.ndarray, *bias: np.ndarray) -> np.ndarray:
        result = super().evaluate(a, b)
        if bias:
            result = result + bias[0].reshape(_bias_shape(self, result.shape))
        return np.maximum(result, 0) if self.relu else result


def fuse(graph: Graph) -> Graph:
    graph = _with_epilogues(graph.pruned())
    inlined = _inlined_nodes(graph)
    siblings = _sibling_reductions(graph, inlined)
    new: dict[Node, Node] = {}

    def kernel(values: Sequence[Node], reduce: Reduce | None = None, computes: Node | None = None) -> list[Node]:
        formula, constants, operands = formula_for(values, inlined, computes)
        fused = record(Fused(formula, constants, values[0].shape, reduce), *(new[operand] for operand in operands))
        return [record(Item(fused.shape, value.dtype, index), fused) for index, value in enumerate(values)]

    def in_memory(node: Node) -> Node:
        return kernel([node])[0] if isinstance(node.op, Fill) else new[node]

    def rule(node: Node, _: list[Node]) -> Node:
        op = node.op
        if node in inlined or isinstance(op, Fill):
            new[node] = node  # Its readers compute it themselves.
        elif isinstance(op, Elementwise):
            (new[node],) = kernel([node], computes=node)
        elif isinstance(op, Reduce):
            if node in siblings:
                new.update(zip(siblings[node], kernel([each.inputs[0] for each in siblings[node]], op), strict=True))
        elif isinstance(op, WriteBack):
            computed = [source for source in node.inputs if source in inlined or isinstance(source.op, Fill)]
            results = dict(zip(computed, kernel(computed), strict=True)) if computed else {}
            new[node] = record(op, *(results.get(source) or new[source] for source in node.inputs))
        else:
            new[node] = record(op, *map(in_memory, node.inputs))
        return new[node]

    return graph.rewritten(rule)


def _with_epilogues(graph: Graph) -> Graph:
    """Moves a bias and a ReLU into the product before them, if nothing else reads what lies in between."""
    readers = graph.readers()

    def rule(node: Node, inputs: list[Node]) -> Node | None:
        if node.op == elementwise_op("add"):
            product, bias = inputs
            op = product.op
            if type(op) is Contract and len(readers[node.inputs[0]]) == 1 and _is_bias(op, product.shape, bias.shape):
                flat = record(Reshape((bias.size,)), bias)
                return record(FusedContract(op.left, op.right, op.result), *product.inputs, flat)
        if node.op == elementwise_op("relu"):
            old, new, views = node.inputs[0], inputs[0], []
            while isinstance(old.op, Reshape | Transpose) and len(readers[old]) == 1:
                views.append(old.op)
                old, new = old.inputs[0], new.inputs[0]
            if isinstance(new.op, Contract) and len(readers[old]) == 1:
                result = record(FusedContract(new.op.left, new.op.right, new.op.result, relu=True), *new.inputs)
                for view in reversed(views):
                    result = record(view, result)
                return result
        return None

    return graph.rewritten(rule)


def _bias_shape(op: Contract, result: Shape) -> Shape:
    return tuple(size if letter in op.right else 1 for letter, size in zip(op.result, result, strict=True))


def _is_bias(op: Contract, result: Shape, bias: Shape) -> bool:
    """A kernel takes one value for each column of each matrix, and in that order."""
    is_column = [letter not in op.left for letter in op.result if letter in op.right]
    return (1,) * (len(result) - len(bias)) + bias == _bias_shape(op, result) and is_column == sorted(is_column)


def _inlined_nodes(graph: Graph) -> set[Node]:
    """The elementwise nodes that are never written to memory."""
    readers = graph.readers()
    inlined = {
        node
        for node in graph.nodes
        if isinstance(node.op, Elementwise) and all(_can_inline(node, reader) for reader in readers[node])
    }
    kernel_counts = _kernel_counts(graph, readers, inlined)
    steps: dict[Node, frozenset[Node]] = {}
    operands: dict[Node, frozenset[Node]] = {}
    """For each inlined node: the nodes of its formula, and the arrays which that reads."""

    def measure(node: Node) -> None:
        steps[node] = frozenset([node]).union(*(steps[x] for x in node.inputs if x in inlined))
        operands[node] = frozenset().union(
            *(operands[x] if x in inlined else [x] for x in node.inputs if not isinstance(x.op, Fill))
        )

    def is_too_long(node: Node) -> bool:
        return len(steps[node]) > MOST_STEPS or sum(not _is_scalar(x) for x in operands[node]) > MOST_OPERANDS

    for node in (node for node in graph.nodes if isinstance(node.op, Elementwise)):
        measure(node)
        for source in sorted({x for x in node.inputs if x in inlined}, key=lambda x: (-len(steps[x]), x.serial)):
            if is_too_long(node):
                inlined.remove(source)
                measure(node)
        if node in inlined and len(set(readers[node])) > 1 and kernel_counts[node] > 1:
            cost = sum(_COSTS.get(str(step.op), _PLAIN_COST) for step in steps[node])
            cost += sum(0 if _is_scalar(x) else min(1, x.size / node.size) for x in operands[node])
            is_cheaper_written = (kernel_counts[node] - 1) * cost > _WRITE_COST + kernel_counts[node]
            if is_cheaper_written or any(_compares_arrays(reader) for reader in readers[node]):
                inlined.remove(node)
    return inlined


def _can_inline(node: Node, reader: Node) -> bool:
    """What is broadcast, such as a scale for each channel, is computed once and not again for each pixel."""
    return isinstance(reader.op, Reduce | WriteBack) or (
        isinstance(reader.op, Elementwise) and reader.size == node.size
    )


def _is_scalar(node: Node) -> bool:
    while isinstance(node.op, Broadcast):
        node = node.inputs[0]
    return node.size == 1


def _compares_arrays(node: Node) -> bool:
    """A value that two kernels compute may be rounded in two ways, and so would not equal its own maximum."""
    return node.dtype == BOOL and all(x.dtype == FLOAT and not isinstance(x.op, Fill) for x in node.inputs)


def _kernel_counts(graph: Graph, readers: Mapping[Node, list[Node]], inlined: set[Node]) -> dict[Node, int]:
    """How many kernels would compute each inlined node, counted up to 4."""
    kernels: dict[Node, list[Hashable]] = {}
    for node in reversed(graph.nodes):
        if node in inlined:
            found: dict[Hashable, None] = {}
            for reader in readers[node]:
                own = (reader.op, reader.origin) if isinstance(reader.op, Reduce) else reader
                found.update(dict.fromkeys(kernels.get(reader, [own])))
            kernels[node] = list(found)[:4]
    return {node: len(found) for node, found in kernels.items()}


def _sibling_reductions(graph: Graph, inlined: set[Node]) -> dict[Node, list[Node]]:
    """The Reduce nodes that share a kernel, by the first of them. They read a common array, and none needs another."""
    siblings: dict[Node, list[Node]] = {}
    latest: dict[Hashable, tuple[Node, set[Node]]] = {}
    for node in graph.nodes:
        if isinstance(node.op, Pause):
            latest.clear()
        if isinstance(node.op, Reduce):
            (x,) = node.inputs
            key, operands = (node.op, x.shape, x.dtype == INT), set(formula_for([x], inlined)[2])
            first, shared = latest.get(key, (node, set()))
            is_ready = all(operand.serial < first.serial for operand in operands)
            has_room = len(operands | shared) <= MOST_OPERANDS and len(siblings.get(first, ())) < 4
            if is_ready and has_room and any(operand.size == x.size for operand in operands & shared):
                siblings[first].append(node)
                shared |= operands
            else:
                siblings[node], latest[key] = [node], (node, operands)
    return siblings
