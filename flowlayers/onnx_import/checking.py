"""Finds all that is unsupported in a graph before any of it is run, and says so in one error."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Iterator

from flowlayers.errors import ModelFileError
from flowlayers.onnx_import.graph import Graph, Node, all_nodes
from flowlayers.onnx_import.operators import NEWEST_OPSET, OPERATORS, Operator, operator_for

_MOST_LISTED = 100


def check_graph(graph: Graph, found: Iterable[str] = ()) -> None:
    """Raises a ModelFileError that lists what was `found` already, and whatever else cannot be run."""
    problems = collections.Counter(found)
    from_data = set(graph.inputs)
    """The values that depend on what the inputs hold, and not only on their shapes."""
    for node in all_nodes(graph.nodes):
        operator = operator_for(node)
        if node.opset > NEWEST_OPSET:
            problems[f"opset {node.opset}, since the newest that is known is {NEWEST_OPSET}"] = 1
        if operator is None:
            problems[f"{node.operator} of opset {node.opset}" if node.operator in OPERATORS else node.operator] += 1
        else:
            problems.update(f"{node.operator} {problem}" for problem in _problems(node, operator, from_data))
        read = [name for place, name in enumerate(node.inputs) if not (operator and place in operator.shape_only)]
        if not from_data.isdisjoint([*read, *(name for branch in node.branches for name in branch.outputs)]):
            from_data.update(filter(None, node.outputs))
    if problems:
        listed = [text if count == 1 else f"{text} ({count} times)" for text, count in sorted(problems.items())]
        rest = f"; and {len(listed) - _MOST_LISTED} more" if len(listed) > _MOST_LISTED else ""
        raise ModelFileError(
            f"needs what is not supported: {'; '.join(listed[:_MOST_LISTED])}{rest}. docs/onnx.md lists what is"
        )


def _problems(node: Node, operator: Operator, from_data: set[str]) -> Iterator[str]:
    for name, value in node.attributes.items():
        if name not in operator.attributes:
            yield f"with the attribute {name}"
        elif not operator.accepts(name, value):
            yield f"with {name}={value!r:.60}"
    for name in sorted(operator.required_attributes - node.attributes.keys()):
        yield f"without the attribute {name}"
    if not operator.takes(node.inputs):
        yield f"with {len(list(filter(None, node.inputs)))} inputs"
    if not node.outputs or (operator.gives is not None and any(node.outputs[operator.gives :])):
        yield f"with {len(node.outputs)} outputs"
    for place, name in enumerate(node.inputs):
        if place in operator.known and name in from_data:
            yield f"whose input `{operator.input_names[place]}` depends on the data"
