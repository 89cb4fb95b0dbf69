"""Runs a graph in NumPy with float64. It is the oracle for the compiler's passes and for `check_layer`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from flowlayers.tensor.effects import Output, WriteBack
from flowlayers.tensor.graph import Graph, Node
from flowlayers.tensor.ops import VIEWS, Alias, Input, Item
from flowlayers.tensor.shapes import FLOAT


def interpret(
    graph: Graph, inputs: Mapping[str, Any], rounding: np.random.Generator | None = None
) -> dict[str, np.ndarray]:
    """The graph's outputs by name, and what it stores under the name of each Input that it writes.

    With `rounding`, each computed float is moved at random by about as much as float32 would round it. The change in
    the results then shows how much of them float32 can hold.
    """
    values: dict[Node, Any] = {}
    results = {}
    with np.errstate(all="ignore"):
        for node in graph.nodes:
            op, arguments = node.op, [values.get(source) for source in node.inputs]
            if isinstance(op, Input):
                if op.name in inputs:  # An array that is only written need not be given.
                    values[node] = np.asarray(inputs[op.name], float if node.dtype == FLOAT else node.dtype)
            elif isinstance(op, Output):
                results[op.name] = np.asarray(arguments[0])
            elif isinstance(op, WriteBack):
                count = len(arguments) // 2
                names = [target.op.name for target in node.inputs[:count] if isinstance(target.op, Input)]
                results.update(zip(names, map(np.asarray, arguments[count:]), strict=True))
            else:
                values[node] = op.evaluate(*arguments)
                if rounding and _rounds(node, values[node]):
                    values[node] = _rounded(values[node], rounding)
    return results


def _rounds(node: Node, value: Any) -> bool:
    only_moves = isinstance(node.op, (*VIEWS, Alias, Item))
    return isinstance(value, np.ndarray) and node.dtype == FLOAT and bool(node.inputs) and not only_moves


def _rounded(value: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Values that float32 holds exactly are left alone, since they may be compared with their sources."""
    error = random.uniform(-1, 1, value.shape) * np.finfo(np.float32).eps
    return np.where(value.astype(np.float32) == value, value, (value * (1 + error)).astype(np.float32))
