"""Runs a graph's nodes in order: on tensors where they depend on data or weights, and otherwise at once, in NumPy.

So shape arithmetic keeps its 64 bits, and leaves no trace in the plan.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from flowlayers.errors import NetError
from flowlayers.layers import validation
from flowlayers.layers.call import Call
from flowlayers.onnx_import.graph import TYPES, Graph, Node, all_nodes
from flowlayers.onnx_import.operators import Context, Operator, operator_for
from flowlayers.onnx_import.operators.values import LARGEST_FOLDED, tensor_of, wrapped
from flowlayers.tensor.graph import Tape, active_tape
from flowlayers.tensor.ops import Constant
from flowlayers.tensor.shapes import BOOL, FLOAT, INT
from flowlayers.tensor.tensor import Tensor, placeholder, tensor_type

MOST_FOLDED = 2**25
"""The most values that NumPy computes for one plan. Further work on large constants is left to the kernels."""
MOST_CONSTANTS = 2**26
"""The most values that those and the constants of the plan may have together."""
MOST_STEPS = 2**20
"""The most operations on tensors that one graph may record."""
_SMALL = 64
_WRAPPING = ("Abs", "Add", "CumSum", "Div", "Mul", "Neg", "Pow", "ReduceProd", "ReduceSum", "Sub", "Sum")
_COMPARING = ("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Max", "Min")
_INDICES = {("ArgMax", 0), ("ArgMin", 0), ("MaxPool", 1)}
"""The outputs that are int64, whatever the type of the input is."""


def run(graph: Graph, call: Call, given: Mapping[str, Tensor], wanted: Sequence[str]) -> list[tuple[Tensor, np.dtype]]:
    """Records the graph for the `given` inputs and weights. Returns each wanted value, with its type in the file."""
    state = _State(call, {**graph.constants, **given}, {name: port.dtype for name, port in graph.inputs.items()})
    for name, port in graph.inputs.items():
        state.values[name] = given[name].astype(port.dtype)
    with np.errstate(all="ignore"):
        state.run(graph.nodes)
    _check_reshapes(graph, state.values)
    for name in wanted:
        validation.require(not isinstance(state.find(name), list), f"the output {name!r} is a sequence, not a tensor")
    return [(tensor_of(state.values[name]), state.type_of(name)) for name in wanted]


def _check_reshapes(graph: Graph, values: Mapping[str, Any]) -> None:
    """For a batch of another size than the file fixes: refuses a Reshape that has the file's size written into it.

    With a -1 among its other sizes, it would mix the records, and a later Reshape could hide that.
    """
    for name, port in graph.inputs.items():
        if not port.sizes or isinstance(fixed := port.sizes[0], str) or (records := values[name].shape[0]) == fixed:
            continue
        from_data = {name}
        for node in all_nodes(graph.nodes):
            read = [*node.inputs, *(output for branch in node.branches for output in branch.outputs)]
            if from_data.isdisjoint(read):
                continue
            from_data.update(output for output in node.outputs if isinstance(values.get(output), Tensor | list))
            if node.operator == "Reshape" and node.outputs[0] in from_data:
                before, after = values[node.inputs[0]].shape[:1], values[node.outputs[0]].shape[:1]
                validation.require(
                    (before, after) != ((records,), (fixed,)),
                    f"the file fixes {name!r} at {fixed} records, but it has {records}, which {node} would mix; "
                    "export it with a free batch axis",
                )


class _State:
    def __init__(self, call: Call, values: dict[str, Any], whole_types: dict[str, np.dtype]) -> None:
        self.values, self._call, self._folded = values, call, 0
        self._whole_types = whole_types
        """A tensor holds all whole numbers as int32. This has their types in the file."""
        self._first_step = self._counted = len(active_tape().nodes)

    def find(self, name: str) -> Any:
        validation.require(name in self.values, f"reads {name!r}, which nothing before it gives")
        return self.values[name]

    def type_of(self, name: str) -> np.dtype:
        value = self.values[name]
        value = value[0] if isinstance(value, list) else value
        return self._whole_types[name] if isinstance(value, Tensor) and value.dtype == INT else value.dtype

    def run(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            try:
                self._run_node(node)
            except NetError as error:
                raise NetError(f"{node}{self._inputs_of(node)}: {error}") from None
            except (ValueError, TypeError, LookupError, ArithmeticError, AttributeError) as error:
                raise NetError(
                    f"{node}{self._inputs_of(node)}: its inputs or attributes do not fit: {error}"
                ) from error

    def _inputs_of(self, node: Node) -> str:
        shapes = [str(self.values[name].shape) for name in node.inputs[:8] if hasattr(self.values.get(name), "shape")]
        return f", from {' and '.join(shapes)}" if shapes else ""

    def _run_node(self, node: Node) -> None:
        operator = operator_for(node)
        assert operator is not None
        inputs = [self.find(name) if name else None for name in node.inputs]
        for place in operator.known:
            if place < len(inputs) and isinstance(inputs[place], Tensor):
                name = operator.input_names[place]
                raise NetError(f"its input `{name}` must be known when the plan is made, but is left to the kernels")
        if node.operator == "If":
            branch = operator.function(*inputs, **node.attributes)
            self.run(branch.nodes)
            results, types = list(map(self.find, branch.outputs)), list(map(self.type_of, branch.outputs))
        else:
            results = self._apply(node, operator, inputs)
            types = [self._whole_type(node, place) for place in range(len(results))]
        validation.require(not any(node.outputs[len(results) :]), f"has only {len(results)} outputs")
        self._check_budget()
        for name, result, whole_type in zip(node.outputs, results, types, strict=False):
            if isinstance(result, Tensor) and result.dtype == INT and node.operator in _WRAPPING:
                result = wrapped(result, whole_type)
            if not isinstance(result, list):
                validation.fits_an_array("its output", result.shape)
            self.values[name], self._whole_types[name] = result, whole_type

    def _check_budget(self) -> None:
        steps = active_tape().nodes
        new, self._counted = itertools.islice(reversed(steps), len(steps) - self._counted), len(steps)
        self._folded += sum(step.size for step in new if isinstance(step.op, Constant))
        validation.require(self._folded <= MOST_CONSTANTS, f"brings the constants to over {MOST_CONSTANTS:,} values")
        validation.require(
            len(steps) - self._first_step <= MOST_STEPS, f"brings the graph to over {MOST_STEPS:,} steps"
        )

    def _whole_type(self, node: Node, place: int) -> np.dtype:
        """The type of one of the node's results, if that holds whole numbers."""
        if (node.operator, place) in _INDICES:
            return np.dtype(np.int64)
        if node.operator == "Cast":
            return TYPES[node.attributes["to"]]
        first = {"CastLike": 1, "OneHot": 2}.get(node.operator, 0)
        types = (self.type_of(name) for name in node.inputs[first:] if name)
        return next((dtype for dtype in types if dtype not in (FLOAT, BOOL)), np.dtype(np.int64))

    def _apply(self, node: Node, operator: Operator, inputs: list[Any]) -> list[Any]:
        def apply(arguments: Sequence[Any]) -> list[Any]:
            options = dict(node.attributes)
            if operator.takes_context:
                types = [self.type_of(name) if name else None for name in node.inputs]
                options["context"] = Context(self._call, node.outputs, types)
            results = operator.function(*arguments, **options)
            return list(results) if isinstance(results, tuple) else [results]

        def converted(convert: Any) -> list[Any]:
            is_kept = [place in operator.kept or not isinstance(x, np.ndarray) for place, x in enumerate(inputs)]
            return [x if kept else convert(x) for x, kept in zip(inputs, is_kept, strict=True)]

        read = [x for place, x in enumerate(inputs) if place not in operator.shape_only and x is not None]
        if operator.folds and all(isinstance(x, np.ndarray) for x in read):
            # A rehearsal on tensors, which hold no values, shows how much memory NumPy would need.
            with Tape(shapes_only=True) as rehearsal:
                if any(place not in operator.kept for place in range(len(inputs))):
                    apply(converted(lambda x: placeholder("", x.shape, tensor_type(x.dtype))))
            size = max((step.size for step in rehearsal.nodes), default=0)
            if size <= _SMALL or size <= min(LARGEST_FOLDED, MOST_FOLDED - self._folded):
                results = [_folded(result) for result in apply(inputs)]
                self._folded += max([size, *(x.size for x in results if isinstance(x, np.ndarray) and any(x.strides))])
                return results
        return apply(converted(functools.partial(tensor_of, is_bound=node.operator in _COMPARING)))


def _folded(result: Any) -> Any:
    if not isinstance(result, np.ndarray | np.generic):
        return result
    return np.asarray(result, FLOAT if result.dtype.kind == "f" else None)
