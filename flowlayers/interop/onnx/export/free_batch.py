"""Makes one graph for every batch size out of the graphs that a layer records at several.

In that graph, a size, a slice's bound or a constant may be a Formula. Nothing but the exporter can read it.
"""

from __future__ import annotations

import collections
import dataclasses
import hashlib
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from flowlayers.compiler.fold import fold
from flowlayers.interop.inference_graph import NotExportable
from flowlayers.interop.onnx.export.formulas import (
    NoFormula,
    Size,
    agree,
    fit_float,
    fit_size,
    fit_table,
    plus,
    times,
    value_at,
)
from flowlayers.tensor import ops
from flowlayers.tensor.elementwise import Elementwise
from flowlayers.tensor.graph import Graph, Node, Op, Tape, record
from flowlayers.tensor.image_ops import PixelMatrix
from flowlayers.tensor.interpreter import interpret
from flowlayers.tensor.shapes import FLOAT

_MAY_CHANGE = ("sizes", "widths", "ranges", "value", "values")
"""The settings of operations that may depend on the batch size."""
_MOST_GROWTH = 2**24
"""No larger batch is tried once it might add so many values to the graph's constants."""
_VALUES_PER_NODE = 2**10
"""What a node counts for in that, since a layer may loop over its records."""
_MOST_INTERPRETED = 2**28
"""The most values that a graph may have for its results to be compared."""
_LARGEST_INTERPRETED_BATCH = 100


class FixedBatch(Exception):
    """A layer works only at one batch size, or differently at each. The message says how."""


class Span(NamedTuple):
    """A range that rises from `start`, and is then reversed if it goes `backwards`."""

    start: Size
    length: Size
    step: Size
    backwards: bool


def recordings(record_at: Callable[[int], Graph], batches: Sequence[int]) -> tuple[dict[int, Graph], set[int]]:
    """Returns the graph at each of the rising batch sizes that is tried, and the sizes that the layer refuses."""
    graphs: dict[int, Graph] = {}
    known: dict[Hashable, Any] = {}
    refused, costs = set(), [0]
    for batch in batches:
        if graphs and (costs[-1] - costs[min(3, len(graphs))]) * (batch / max(graphs)) ** 2 > _MOST_GROWTH:
            break
        try:
            graph = record_at(batch)
        except NotExportable as error:
            raise FixedBatch(f"is a layer {error} at a batch size of {batch}") from None
        except Exception:  # A user's forward may raise anything at a size for which it was not written.
            refused.add(batch)
            continue
        graphs[batch] = _with_shared_tables(graph, known)
        costs.append(sum(node.size if isinstance(node.op, ops.Constant) else _VALUES_PER_NODE for node in graph.nodes))
    return graphs, refused


def _with_shared_tables(graph: Graph, known: dict[Hashable, Any]) -> Graph:
    """Equal constants and pixel matrices become one object, which saves memory and lets `is` compare them."""

    def shared(value: Any) -> Any:
        parts = vars(value).values() if isinstance(value, PixelMatrix) else [value]
        arrays = [np.ascontiguousarray(part) for part in parts]
        return known.setdefault(tuple((x.shape, x.dtype, hashlib.sha256(x.data).digest()) for x in arrays), value)

    def rule(node: Node, inputs: list[Node]) -> Node | None:
        tables = {key: shared(x) for key, x in _settings(node.op).items() if isinstance(x, np.ndarray | PixelMatrix)}
        return record(_changed(node.op, tables), *inputs) if tables else None

    return graph.rewritten(rule)


def free_batch(graphs: Mapping[int, Graph], parameters: Mapping[str, np.ndarray]) -> Graph:
    """The graph that is each of `graphs` at its batch size. Raises FixedBatch if none is found.

    It is fitted to the graphs that have the most common structure. The others, such as that for one record, from which
    sums over the batch are missing, must give the same results as it does.
    """
    alike: dict[Hashable, dict[int, Graph]] = collections.defaultdict(dict)
    for batch, graph in graphs.items():
        alike[_structure(graph)][batch] = graph
    usual = max(reversed(alike.values()), key=len)
    if 2 * len(usual) <= len(graphs):
        raise FixedBatch("takes other steps at each batch size")
    try:
        fitted = _fitted(usual)
    except NoFormula:
        raise FixedBatch("has a size or a constant for which no formula in the batch size was found") from None
    for batch, graph in graphs.items():
        if batch not in usual and not _holds_at(fitted, batch, graph, parameters):
            raise FixedBatch(f"takes other steps at a batch size of {batch}")
    return _simplified(fitted)


def _settings(op: Any) -> dict[str, Any]:
    return {field.name: getattr(op, field.name) for field in dataclasses.fields(op)}


def _changed(op: Any, settings: Mapping[str, Any]) -> Op:
    return dataclasses.replace(op, **settings)


def _structure(graph: Graph) -> tuple[Any, ...]:
    numbers = {node: number for number, node in enumerate(graph.nodes)}
    return tuple(
        (
            type(node.op),
            *(value for key, value in _settings(node.op).items() if key not in _MAY_CHANGE),
            tuple(numbers[source] for source in node.inputs),
            len(node.shape),
        )
        for node in graph.nodes
    )


def _fitted(graphs: Mapping[int, Graph]) -> Graph:
    new: dict[Node, Node] = {}
    for nodes in zip(*(graph.nodes for graph in graphs.values()), strict=True):
        first, samples = nodes[0], dict(zip(graphs, nodes, strict=True))
        shape = _fit({batch: node.shape for batch, node in samples.items()}, ())
        settings = {
            key: _fit({batch: getattr(node.op, key) for batch, node in samples.items()}, shape)
            for key in _settings(first.op)
            if key in _MAY_CHANGE
        }
        inputs = tuple(new[source] for source in first.inputs)
        new[first] = Node(_changed(first.op, settings), inputs, shape, first.dtype, first.origin)
    return Graph(tuple(new.values()))


def _fit(samples: Mapping[int, Any], shape: tuple[Size, ...]) -> Any:
    """Fits one setting of an operation whose result has `shape`."""
    first = next(iter(samples.values()))
    if isinstance(first, tuple):
        return tuple(_fit({n: each[k] for n, each in samples.items()}, shape) for k in range(len(first)))
    if isinstance(first, range):
        return _fit_span(samples)
    if all(each is first for each in samples.values()):
        return first
    if isinstance(first, np.ndarray):
        return fit_table(samples, shape)
    return fit_float(samples) if isinstance(first, float) else fit_size(samples)


def _fit_span(samples: Mapping[int, range]) -> Span:
    """An empty range says nothing about the start, and a range of one nothing about the step."""
    starts = {batch: each[0] for batch, each in samples.items() if each}
    steps = {batch: each.step for batch, each in samples.items() if len(each) > 1}
    if len(directions := {step < 0 for step in steps.values()}) > 1:
        raise NoFormula
    start, length = fit_size(starts) if starts else 0, fit_size({batch: len(each) for batch, each in samples.items()})
    step = fit_size({batch: abs(step) for batch, step in steps.items()}) if steps else 1
    if True in directions:
        return Span(plus(plus(start, step), times(times(length, step), -1)), length, step, backwards=True)
    return Span(start, length, step, backwards=False)


def _at(graph: Graph, batch: int) -> Graph:
    """An ordinary graph for one batch size."""

    def concrete(setting: Any) -> Any:
        if isinstance(setting, Span):
            start, length, step = (value_at(part, batch) for part in setting[:3])
            return range(start, start + length * step, step)[:: -1 if setting.backwards else 1]
        return tuple(map(concrete, setting)) if type(setting) is tuple else value_at(setting, batch)

    new: dict[Node, Node] = {}
    with Tape() as tape:
        for node in graph.nodes:
            settings = {key: concrete(value) for key, value in _settings(node.op).items() if key in _MAY_CHANGE}
            if "values" in settings:
                values = np.asarray(settings["values"], float if node.dtype == FLOAT else node.dtype)
                settings["values"] = np.broadcast_to(values, settings["sizes"])
            new[node] = record(_changed(node.op, settings), *(new[source] for source in node.inputs))
            if new[node].shape != concrete(node.shape) or min(new[node].shape, default=0) < 0:
                raise ValueError("a shape's formula does not hold")
    return tape.graph()


def _holds_at(fitted: Graph, batch: int, recorded: Graph, parameters: Mapping[str, np.ndarray]) -> bool:
    try:
        ours = _at(fitted, batch)
        if _is_same(fold(ours), fold(recorded)):
            return True
        is_small = batch <= _LARGEST_INTERPRETED_BATCH and sum(node.size for node in ours.nodes) <= _MOST_INTERPRETED
        return is_small and _computes_same(ours, recorded, parameters)
    except (ValueError, IndexError):  # The shapes do not fit each other.
        return False


def _is_same(ours: Graph, theirs: Graph) -> bool:
    def same(a: Any, b: Any) -> bool:
        return agree(a, b) if isinstance(b, np.ndarray | float) else a == b

    return _structure(ours) == _structure(theirs) and all(
        a.shape == b.shape and all(map(same, _settings(a.op).values(), _settings(b.op).values()))
        for a, b in zip(ours.nodes, theirs.nodes, strict=True)
    )


def _computes_same(ours: Graph, theirs: Graph, parameters: Mapping[str, np.ndarray]) -> bool:
    """Compares the results for inputs of both signs, and for positive ones, of which a logarithm is not NaN."""
    random = np.random.default_rng(0)
    for low in (-3, 0):
        inputs = {
            node.op.name: parameters[node.op.name] if node.op.name in parameters else random.uniform(low, 3, node.shape)
            for node in theirs.nodes
            if isinstance(node.op, ops.Input)
        }
        results = interpret(ours, inputs)
        for name, expected in interpret(theirs, inputs).items():
            found, slack = results[name], 1e-6 * np.abs(expected[np.isfinite(expected)]).max(initial=0)
            if (found.shape, found.dtype.kind) != (expected.shape, expected.dtype.kind):
                return False
            if not np.allclose(found, expected, rtol=0, atol=slack, equal_nan=True):
                return False
    return True


def _simplified(graph: Graph) -> Graph:
    """Merges equal nodes, and drops the steps that do nothing at any batch size, so that patterns can be found."""
    new: dict[Node, Node] = {}
    known: dict[Hashable, Node] = {}
    for node in graph.nodes:
        op, inputs = node.op, tuple(new[source] for source in node.inputs)
        if isinstance(op, ops.Reshape) and isinstance(inputs[0].op, ops.Reshape):
            inputs = inputs[0].inputs
        if isinstance(op, ops.Transpose) and isinstance(inputs[0].op, ops.Transpose):
            op, inputs = ops.Transpose(tuple(inputs[0].op.axes[axis] for axis in op.axes)), inputs[0].inputs
        if isinstance(op, ops.Concatenate):
            inputs = tuple(part for part in inputs if 0 not in part.shape)
        if 0 in node.shape or (isinstance(op, ops.Reduce | ops.Contract | ops.Pad) and 0 in inputs[0].shape):
            op, inputs = ops.Fill(node.shape, node.dtype, 0), ()
        if _changes_nothing(op, inputs, node.shape):
            new[node] = inputs[0]
        elif isinstance(op, Elementwise) and (operand := _only_operand(op.name, inputs)):
            new[node] = operand
        else:
            new[node] = known.setdefault((op, inputs), Node(op, inputs, node.shape, node.dtype, node.origin))
    return Graph(tuple(known.values())).pruned()


def _changes_nothing(op: Op, inputs: Sequence[Node], shape: tuple[Size, ...]) -> bool:
    if isinstance(op, ops.Transpose):
        return op.axes == tuple(range(len(shape)))
    if isinstance(op, ops.Assign):
        return 0 in inputs[1].shape
    if isinstance(op, ops.Slice) and any(span.backwards for span in spans_of(op)):
        return False
    moves = isinstance(op, ops.Reshape | ops.Broadcast | ops.Pad | ops.Slice | ops.Concatenate)
    return moves and shape == inputs[0].shape and len(inputs) == 1


def _only_operand(function: str, inputs: Sequence[Node]) -> Node | None:
    """x, for x·1 and x + 0."""
    if function in ("multiply", "add"):
        for x, other in (inputs, inputs[::-1]):
            if other.op == ops.Fill((), other.dtype, int(function == "multiply")):
                return x
    return None


def spans_of(op: ops.Slice | ops.Assign) -> tuple[Span, ...]:
    """What stands for the operation's ranges in a graph for every batch size."""
    return op.ranges  # type: ignore[return-value]
