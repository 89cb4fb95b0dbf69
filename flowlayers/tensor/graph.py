"""The immutable graph that layers record and that the compiler's passes rewrite."""

from __future__ import annotations

import collections
import contextlib
import contextvars
import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import numpy as np

from flowlayers.errors import NetError
from flowlayers.tensor.shapes import Shape


class Op:
    """An operation, with its shape rule, its meaning in NumPy and its gradient rule. Its fields are its settings."""

    has_effect: ClassVar[bool] = False
    """An operation with an effect is never dropped or merged, and keeps its place in the program's order."""
    is_elementwise: ClassVar[bool] = False
    fans_out: ClassVar[bool] = True
    """Whether one element of an input may reach several elements of the result. A derived curvature relies on this."""
    fans_in: ClassVar[bool] = True
    """Whether several elements of an input may reach one element of the result."""

    def shape(self, *shapes: Any, **_: Any) -> Shape:
        return shapes[0]

    def dtype(self, *dtypes: Any, **_: Any) -> np.dtype:
        return dtypes[0]

    def evaluate(self, *arrays: Any, **_: Any) -> Any:
        """The result for NumPy arrays, with floats in float64. An operation with several results gives a list."""
        raise NotImplementedError(f"{type(self).__name__} cannot be interpreted")

    def gradients(self, dy: Any, y: Any, /, *inputs: Any, **_: Any) -> Sequence[Any]:
        """Jᵀ·dy for each input, or None. All arguments are tensors, and `y` is the result.

        For an operation with several results, `dy` maps the numbers of those that have a gradient to that.
        """
        raise NotImplementedError(f"{type(self).__name__} has no gradient")

    def curvatures(self, h: Any, y: Any, /, *inputs: Any, **_: Any) -> Sequence[Any]:
        """(J∘J)ᵀ·h for each input. This default is right where the Jacobian J holds only zeros and ones."""
        return self.gradients(h, y, *inputs)

    def __str__(self) -> str:
        shown = [each.name for each in dataclasses.fields(self) if each.repr]  # type: ignore[arg-type]
        settings = ", ".join(f"{name}={getattr(self, name)}" for name in shown)
        return f"{type(self).__name__}[{settings}]" if settings else type(self).__name__


class Origin(NamedTuple):
    """The layer on whose behalf a node was made, and whether that was in the backward pass."""

    layer: str = ""
    backward: bool = False

    def __str__(self) -> str:
        return f"{self.layer}, backward" if self.backward else self.layer


@dataclass(frozen=True, eq=False, repr=False, slots=True)
class Node:
    """One value: an operation on earlier nodes. Of two nodes, the one that was made later has the higher `serial`."""

    op: Op
    inputs: tuple[Node, ...]
    shape: Shape
    dtype: np.dtype
    origin: Origin
    serial: int = field(default_factory=itertools.count().__next__)

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class Graph:
    """Nodes in program order, each after its inputs. What the graph does is said by the nodes that have an effect."""

    nodes: tuple[Node, ...]
    gradients: Mapping[Node, Node] = field(default_factory=dict)
    """Set by the pass `differentiate`: the node that holds each node's gradient."""
    layouts: Mapping[Node, Any] = field(default_factory=dict)
    """Set by the pass `layouts`: where each node's values lie in memory."""

    def readers(self) -> dict[Node, list[Node]]:
        """The nodes that read each node, in order. One that reads it twice is listed twice."""
        readers = collections.defaultdict(list)
        for node in self.nodes:
            for source in node.inputs:
                readers[source].append(node)
        return readers

    def pruned(self) -> Graph:
        """The graph without the nodes on which no effect depends."""
        needed: set[Node] = set()
        for node in reversed(self.nodes):
            if node.op.has_effect or node in needed:
                needed.add(node)
                needed.update(node.inputs)
        return Graph(tuple(node for node in self.nodes if node in needed))

    def rewritten(self, rule: Callable[[Node, list[Node]], Node | None]) -> Graph:
        """A new, pruned graph in which each node is replaced by `rule(node, its new inputs)`.

        The rule records its nodes as a layer does. Where it gives None, the operation stays as it is.
        """
        new: dict[Node, Node] = {}
        with Tape() as tape:
            for node in self.nodes:
                tape.origin, inputs = node.origin, [new[source] for source in node.inputs]
                new[node] = rule(node, inputs) or record(node.op, *inputs)
        return tape.graph().pruned()

    def __str__(self) -> str:
        names = {node: f"%{number}" for number, node in enumerate(self.nodes)}
        lines = []
        for node, name in names.items():
            arguments = ", ".join(names[source] for source in node.inputs)
            layout = f" in {self.layouts[node]}" if node in self.layouts else ""
            line = f"{name}: {node.dtype}{list(node.shape)} = {node.op}({arguments}){layout}"
            lines.append(f"{line}  # {node.origin}" if node.origin.layer else line)
        return "\n".join(lines)


_active_tape: contextvars.ContextVar[Tape] = contextvars.ContextVar("tape")


class Tape:
    """Collects the nodes that are recorded inside its `with` block, after those of `start`.

    A tape that is `shapes_only` serves to find a layer's shapes, and does not know the types of the layer's inputs.
    """

    keeps_slices = False
    """Whether a slice that takes everything is recorded too, as x[:4] does of a short batch but not of a long one."""

    def __init__(self, start: Graph | None = None, shapes_only: bool = False) -> None:
        self.nodes = dict.fromkeys(start.nodes if start else ())
        self.origin, self.shapes_only = Origin(), shapes_only

    def __enter__(self) -> Tape:
        self._token = _active_tape.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        _active_tape.reset(self._token)

    def graph(self) -> Graph:
        return Graph(tuple(self.nodes))

    def extend(self, graph: Graph) -> None:
        """Goes on from `graph`, which starts with this tape's nodes."""
        self.nodes = dict.fromkeys(graph.nodes)

    @contextlib.contextmanager
    def on_behalf_of(self, origin: Origin) -> Iterator[None]:
        outer, self.origin = self.origin, origin
        try:
            yield
        finally:
            self.origin = outer


def mixes_values(nodes: Iterable[Node], sources: Iterable[Node]) -> bool:
    """Whether any of the nodes, which are in order, does more than elementwise work on what comes from `sources`."""
    dependent = set(sources)
    for node in nodes:
        if not dependent.isdisjoint(node.inputs):
            if not node.op.is_elementwise:
                return True
            dependent.add(node)
    return False


def active_tape() -> Tape:
    if (tape := _active_tape.get(None)) is None:
        raise NetError("a tensor can be used only while its layer's method runs")
    return tape


def record(op: Op, *inputs: Node) -> Node:
    """Adds a node to the active tape."""
    tape = active_tape()
    for source in inputs:
        if source not in tape.nodes:
            raise NetError("uses a tensor that was kept from another run; keep it in call.saved or call.memory instead")
    shape, dtype = op.shape(*[x.shape for x in inputs]), op.dtype(*[x.dtype for x in inputs])
    node = Node(op, inputs, shape, dtype, tape.origin)
    tape.nodes[node] = None
    return node
