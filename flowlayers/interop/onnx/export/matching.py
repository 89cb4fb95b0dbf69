"""Matches patterns against the nodes of a graph.

A pattern is written as nested tuples, (function, *arguments), in which "sum", "max" and "reshape" count as functions
too. A number matches that constant, and a list any one of its items. A name matches any node, but the same one each
time that it occurs; if it starts with "#", that must be a constant number. ("as", pattern, name) matches both.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from flowlayers.interop.onnx.export.builder import Builder
from flowlayers.interop.onnx.export.formulas import Formula, agree, product
from flowlayers.tensor import ops
from flowlayers.tensor.elementwise import Elementwise
from flowlayers.tensor.graph import Node
from flowlayers.tensor.shapes import FLOAT

_COMMUTATIVE = ("add", "multiply", "equal", "maximum", "minimum")


class Match:
    """The nodes that the names of a pattern stand for. Indexing gives their names in the ONNX graph."""

    def __init__(self, result: Node, nodes: Mapping[str, Node], names: Mapping[Node, str]) -> None:
        self.result, self.nodes, self.names = result, nodes, names

    def __getitem__(self, key: str) -> str:
        return self.names[self.nodes[key]]

    def number(self, key: str) -> Any:
        return _number(self.nodes[key]) if key in self.nodes else None

    def axes(self, key: str) -> tuple[int, ...]:
        """The axes of a sum or a maximum."""
        return self.nodes[key].op.axes  # type: ignore[attr-defined]

    def is_mean(self, total: str, count: str) -> bool:
        """Whether the node `count` is the number of terms in the sum `total`."""
        op, terms = self.nodes[count].op, product([self.nodes[total].inputs[0].shape[k] for k in self.axes(total)])
        if not isinstance(op, ops.Fill) or op.sizes:
            return False
        formula = op.value.operands[0] if isinstance(op.value, Formula) and op.value.operator == "Float" else op.value
        return bool(formula == terms)

    def vector(self, add: Builder, key: str, axes: Sequence[int], default: float | None = None) -> str | None:
        """A node that spans just `axes` of the result, in the shape of those. If it is absent, `default` fills that."""
        shape = self.result.shape
        sizes = [shape[axis] for axis in axes]
        if not all(isinstance(size, int) for size in sizes):
            return None
        if key not in self.nodes:
            return None if default is None else add.constant(np.full(sizes, default, FLOAT))
        node = self.nodes[key]
        spread = (1,) * (len(shape) - len(node.shape)) + node.shape
        if spread != tuple(size if axis in axes else 1 for axis, size in enumerate(shape)):
            return None
        node = node.inputs[0] if isinstance(node.op, ops.Reshape) else node
        return self.names[node] if list(node.shape) == sizes else add.reshape(self.names[node], sizes)


def _number(node: Node) -> float | None:
    op = node.op
    return float(op.value) if isinstance(op, ops.Fill) and not op.sizes and not isinstance(op.value, Formula) else None


def function_of(node: Node) -> str | None:
    op = node.op
    if isinstance(op, ops.Reduce):
        return "sum" if op.combine == "add" else "max"
    return op.name if isinstance(op, Elementwise) else "reshape" if isinstance(op, ops.Reshape) else None


def matches(pattern: Any, node: Node, found: dict[str, Node]) -> Iterator[dict[str, Node]]:
    """Each way to extend what has been `found`, so that the pattern matches the node."""
    if isinstance(pattern, list):
        for choice in pattern:
            yield from matches(choice, node, found)
    elif isinstance(pattern, str):
        if found.get(pattern, node) is node and not (pattern.startswith("#") and _number(node) is None):
            yield {**found, pattern: node}
    elif not isinstance(pattern, tuple):
        if (number := _number(node)) is not None and agree(number, float(pattern)):
            yield found
    elif pattern[0] == "as":
        yield from _match_all(pattern[1:], (node, node), found)
    elif pattern[0] == function_of(node):
        yield from _match_all(pattern[1:], node.inputs, found)
        if pattern[0] in _COMMUTATIVE:
            yield from _match_all(pattern[1:], node.inputs[::-1], found)


def _match_all(patterns: Sequence[Any], nodes: Sequence[Node], found: dict[str, Node]) -> Iterator[dict[str, Node]]:
    if not patterns:
        yield found
        return
    for more in matches(patterns[0], nodes[0], found):
        yield from _match_all(patterns[1:], nodes[1:], more)
