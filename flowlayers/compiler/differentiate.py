"""The pass that adds the backward pass to a graph, by reverse-mode automatic differentiation.

It finds either gradients, Jᵀ·dy, or the diagonal Gauss-Newton curvature, (J∘J)ᵀ·h.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from flowlayers.errors import NetError
from flowlayers.tensor.elementwise import Elementwise
from flowlayers.tensor.graph import Graph, Node, Op, Origin, Tape, active_tape
from flowlayers.tensor.ops import Alias, Fill, Item, Reshape, StopGradient
from flowlayers.tensor.shapes import FLOAT
from flowlayers.tensor.tensor import Tensor, full

Method = Literal["backward", "curvature"]
Rule = Callable[[Method, list[Tensor]], Sequence[Tensor | None]]
"""From what reaches each result of a Group to what leaves by each of its arguments."""


class NoCurvature(NetError):
    """The layer has no second-order pass."""


@dataclass(frozen=True, eq=False)
class Group(Op):
    """Marks a part of the graph, such as a layer, that has its own gradient `rule`.

    The first `results` inputs are the part's results, which Items of this node pass on, and the others are its
    arguments. The rule runs `when` a gradient has "reached" a result, or "always", or "never".
    """

    name: str
    results: int = field(repr=False)
    rule: Rule = field(repr=False)
    when: Literal["reached", "always", "never"] = field(default="reached", repr=False)

    def evaluate(self, *arrays: np.ndarray) -> list[np.ndarray]:
        return list(arrays[: self.results])


def grouped(
    name: str, results: Sequence[Tensor], arguments: Sequence[Tensor], rule: Rule, when: Any = "reached"
) -> Any:
    """The results again, as a list. Their gradients go to `rule`, and from there straight to the arguments."""
    group = results[0].apply(Group(name, len(results), rule, when), *results[1:], *arguments)
    return [group.item_of(index, result.shape, result.dtype) for index, result in enumerate(results)]


def differentiate(graph: Graph, seeds: Mapping[Node, Node], method: Method = "backward") -> Graph:
    """The graph, and after it the nodes that carry the `seeds` back to each node on which their keys depend."""
    with Tape(graph) as tape:
        found = _backpropagate(graph.nodes, [(node, Tensor(seed)) for node, seed in seeds.items()], method)
        gradients = {node: gradient.node for node, gradient in found.items()}
    return Graph(tape.graph().nodes, gradients)


def pull_back(results: Sequence[Tensor], seeds: Sequence[Tensor], arguments: Sequence[Tensor], method: Method) -> Any:
    """For results that were computed from the arguments: what the seeds bring to each argument, or None."""
    pairs = [(result.node, seed) for result, seed in zip(results, seeds, strict=True)]
    ends, starts = [result.node for result in results], [argument.node for argument in arguments]
    if method == "curvature":
        return [_curvature(start, _between(ends, [start]), pairs) for start in starts]
    nodes = _between(ends, starts)
    found = _backpropagate(nodes, pairs, method, {*nodes, *starts})
    return [found.get(start) for start in starts]


def diagonal_slope(y: Tensor, x: Tensor) -> Any:
    """∂yᵢ/∂xᵢ, where each element of y depends on the same element of x alone. Raises NoCurvature otherwise."""
    slopes = {x.node: full(x.shape, 1)}
    for node in _between([y.node], [x.node]):
        if node.size != x.size or not isinstance(node.op, Elementwise | Reshape | Alias):
            raise _no_curvature()
        slopes[node] = _slope(node, slopes)
    return slopes.get(y.node) if y.node in slopes else np.zeros_like(y)


def depends_on(results: Sequence[Tensor], x: Tensor) -> bool:
    """Whether any result is computed from x, be it through a step that passes no gradient."""
    reached, pending = set(), [result.node for result in results]
    while pending:
        if (node := pending.pop()) not in reached and node.serial >= x.node.serial:
            reached.add(node)
            pending += node.inputs
    return x.node in reached


def _differentiable_inputs(node: Node) -> Sequence[Node]:
    op = node.op
    if isinstance(op, StopGradient):
        return ()
    if isinstance(op, Elementwise):
        return [source for position, source in enumerate(node.inputs) if source.dtype == FLOAT and op.slope(position)]
    return [source for source in node.inputs[op.results if isinstance(op, Group) else 0 :] if _carries_floats(source)]


def _carries_floats(node: Node) -> bool:
    return node.dtype == FLOAT or isinstance(node.op, Group)


def _between(ends: Iterable[Node], starts: Collection[Node]) -> list[Node]:
    """In program order, the nodes through which a gradient passes from the `ends` to the `starts`."""
    earliest = min((start.serial for start in starts), default=np.inf)
    reached, pending = set(starts), [end for end in ends if end.dtype == FLOAT]
    while pending:
        if (node := pending.pop()) not in reached and node.serial > earliest:
            reached.add(node)
            pending += _differentiable_inputs(node)
    dependent, nodes = set(starts), []
    for node in sorted(reached - dependent, key=lambda node: node.serial):
        if not dependent.isdisjoint(_differentiable_inputs(node)):
            dependent.add(node)
            nodes.append(node)
    return nodes


def _backpropagate(
    nodes: Sequence[Node], seeds: Iterable[tuple[Node, Tensor]], method: Method, within: Collection[Node] | None = None
) -> dict[Node, Tensor]:
    """Takes the nodes from last to first. Gradients are kept only for the nodes `within` a set, if one is given."""
    totals: dict[Node, Tensor] = {}
    items: dict[Node, dict[int, Tensor]] = {}

    def is_wanted(node: Node) -> bool:
        return node.dtype == FLOAT and not isinstance(node.op, Fill) and (within is None or node in within)

    def add(node: Node, gradient: Tensor | None) -> None:
        if gradient is not None and is_wanted(node):
            totals[node] = totals[node] + gradient if node in totals else gradient

    for end, seed in seeds:
        add(end, seed)
    for node in reversed(nodes):
        op = node.op
        if isinstance(op, Item) and node in totals:
            items.setdefault(node.inputs[0], {})[op.index] = totals[node]
        elif node.inputs and (node in totals or node in items or getattr(op, "when", "") == "always"):
            with active_tape().on_behalf_of(Origin(node.origin.layer, backward=True)):
                for pair in _step_back(node, totals.get(node), items.get(node), method, is_wanted):
                    add(*pair)
    return totals


def _step_back(
    node: Node, dy: Any, items: Mapping[int, Tensor] | None, method: Method, is_wanted: Callable[[Node], bool]
) -> Iterable[tuple[Node, Tensor | None]]:
    """What reaches each input of a node from `dy`, or from the gradients of its `items` if it has several results."""
    op, y, inputs = node.op, Tensor(node), [Tensor(source) for source in node.inputs]
    if isinstance(op, Group):
        if op.when == "never":
            return ()
        arriving = [(items or {}).get(index, full(x.shape, 0)) for index, x in enumerate(inputs[: op.results])]
        return zip(node.inputs[op.results :], op.rule(method, arriving), strict=False)
    if isinstance(op, Elementwise):
        slopes = [(x, op.slope(position)) for position, x in enumerate(inputs) if is_wanted(x.node)]
        return [(x.node, slope(dy, y, *inputs).sum_to(x.shape)) for x, slope in slopes if slope]
    rule = op.gradients if method == "backward" else op.curvatures
    return zip(node.inputs, rule(items or dy, y, *inputs), strict=True)


def _curvature(start: Node, nodes: Sequence[Node], seeds: Sequence[tuple[Node, Tensor]]) -> Tensor | None:
    """(J∘J)ᵀ·h from `start` through `nodes`, found one operation at a time.

    That is exact only if one path at most leads from each element of `start` to each element of a result. Paths that
    part and meet again inside an elementwise formula are allowed, since the formula's whole slope is squared.
    """
    sources = {start: start}
    """For each node, the node of which it is an elementwise formula, or else itself."""
    slopes: dict[Node, Any] = {start: full(start.shape, 1)}
    has_fanned_out = {start: False}
    for node in nodes:
        parents = [source for source in _differentiable_inputs(node) if source in sources]
        fanned_out = any(has_fanned_out[parent] for parent in parents)
        if isinstance(node.op, Elementwise | Alias) and len({sources[parent] for parent in parents}) == 1:
            sources[node], slopes[node] = sources[parents[0]], _slope(node, slopes)
            has_fanned_out[node] = fanned_out or node.size > sources[node].size
        elif isinstance(node.op, Elementwise | Group) or (node.op.fans_in and (fanned_out or len(parents) > 1)):
            raise _no_curvature()
        else:
            sources[node], slopes[node] = node, full(node.shape, 1)
            has_fanned_out[node] = fanned_out or node.op.fans_out

    totals: dict[Node, Tensor] = {}

    def add(node: Node, h: Tensor | None) -> None:
        if h is not None and node in sources:
            source = sources[node]
            h = h if source is node else (h * slopes[node] ** 2).sum_to(source.shape)
            totals[source] = totals[source] + h if source in totals else h

    for end, seed in seeds:
        add(end, seed)
    for node in reversed(nodes):
        if node in totals and isinstance(node.op, Item):
            pairs = _step_back(node.inputs[0], None, {node.op.index: totals[node]}, "curvature", sources.__contains__)
        elif node in totals:
            pairs = _step_back(node, totals[node], None, "curvature", sources.__contains__)
        else:
            continue
        for source, h in pairs:
            add(source, h)
    return totals.get(start)


def _slope(node: Node, slopes: Mapping[Node, Tensor]) -> Any:
    """The derivative of an elementwise node by one variable, from those of its inputs."""
    if not isinstance(node.op, Elementwise):
        return slopes[node.inputs[0]].reshape(node.shape)
    inputs = [Tensor(source) for source in node.inputs]
    rules = [
        (slopes[source], node.op.slope(position)) for position, source in enumerate(node.inputs) if source in slopes
    ]
    first, *others = (rule(slope, Tensor(node), *inputs) for slope, rule in rules if rule)
    return sum(others, first)


def _no_curvature() -> NoCurvature:
    return NoCurvature(
        "has no curvature, which LevenbergMarquardt needs. It cannot be derived, since an input may reach an output "
        "along several paths; write a curvature method, or for a loss a hessian method"
    )
