"""Walks a net, and lets each layer record its work on the tape as a Group whose rule is the layer's `backward`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from flowlayers.compiler.differentiate import Method, differentiate, grouped
from flowlayers.errors import NetError
from flowlayers.layers import validation
from flowlayers.layers.call import Call, Region
from flowlayers.layers.layer import as_list, derivative_of
from flowlayers.layers.passing import Identity, Probe
from flowlayers.net.node import LayerNode
from flowlayers.net.topology import Topology
from flowlayers.tensor.graph import Origin, active_tape
from flowlayers.tensor.ops import Alias, FusionBarrier
from flowlayers.tensor.shapes import BOOL, FLOAT, Shape
from flowlayers.tensor.tensor import Tensor, as_tensor


def nodes_for(net: Topology, phase: str, wanted: Collection[str]) -> list[LayerNode]:
    """The nodes that `phase` runs to give what it can of the `wanted` values."""
    shapes, present, nodes = net.shapes(), set(net.inputs), []
    for node in net.nodes:
        if not present.issuperset(node.inputs):
            continue
        if not node.runs_in(phase):
            if [shapes[name] for name in node.outputs] != [shapes[node.inputs[0]]]:
                continue
            placed = Identity(partition_dim=node.layer.partition_dim, on_rank=node.layer.on_rank)
            node = LayerNode(node.name, placed, node.inputs[:1], {})
        present.update(node.outputs)
        nodes.append(node)
    needed, kept = set(wanted), []
    for node in reversed(nodes):
        if not needed.isdisjoint(node.outputs):
            needed.update(node.inputs)
            kept.append(node)
    return kept[::-1]


class Recording:
    """The forward pass of `nodes` on the active tape, recorded as this object is made."""

    def __init__(
        self,
        net: Topology,
        nodes: Sequence[LayerNode],
        sources: Mapping[str, Tensor],
        state: Callable[[str, Shape, float, Region], Tensor],
        *,
        training: bool,
        fuse: bool,
        everywhere: bool = False,
    ) -> None:
        """`sources` has the inputs and the parameters. Without `fuse`, each layer gets kernels of its own.

        Gradients stop at the first trainable parameter, unless they are wanted `everywhere`.
        """
        self.net, self.nodes, self._fuse, self._sources = net, nodes, fuse, sources
        self.values = dict(sources)
        """The latest value for each name. A parameter has a new one once a layer has assigned to it."""
        self.shapes = {name: x.shape for name, x in sources.items()}
        self.calls: dict[LayerNode, Call] = {}
        self.reversed_nodes: set[LayerNode] = set()
        """The nodes whose `backward` or `curvature` has been recorded."""
        self.gradients: dict[str, Tensor] = {}
        self._live = {name for name, variable in net.variables.items() if variable.trainable}
        """The values whose gradients matter."""
        for node in nodes:
            reads_live = not self._live.isdisjoint([*node.inputs, *node.parameters.values()])
            if everywhere or reads_live or isinstance(node.layer, Probe):
                self._live.update(node.outputs)
            with active_tape().on_behalf_of(Origin(node.name)):
                self._forward(node, Call(node.name, training, state))

    def backpropagate(self, seeds: Mapping[str, Any], method: Method) -> dict[str, Tensor]:
        """Carries the seeds back, and gives what reaches each value and parameter."""
        tape, starts = active_tape(), {}
        for name, seed in seeds.items():
            starts[self.values[name].node] = as_tensor(seed, FLOAT).node
            _check_result(Tensor(starts[self.values[name].node]), self.shapes[name], f"the gradient for {name}")
        tape.extend(graph := differentiate(tape.graph(), starts, method))
        found = {name: graph.gradients.get(x.node) for name, x in {**self.values, **self._sources}.items()}
        self.gradients = {name: Tensor(node) for name, node in found.items() if node}
        return self.gradients

    def _forward(self, node: LayerNode, call: Call) -> None:
        self.shapes.update(node.output_shapes(self.shapes))
        names, slots = [*node.inputs, *node.parameters.values()], node.slots(self.shapes)
        call.layer, call.arguments = node.layer, [self.values[name].apply(Alias()) for name in names]
        call.learned = [True] * len(node.inputs) + [slots[field].learned for field in node.parameters]
        call.fields, call.latest, self.calls[node] = list(node.parameters), call.arguments, call
        with node.blamed(self.shapes):
            for field, slot in slots.items():
                held = self.shapes[node.parameters[field]]
                validation.require(held == slot.shape, f"its {field} is {held}, but this input needs {slot.shape}")
            outputs = self._run(node, node.layer.forward)
            counts = len(outputs), len(node.outputs)
            validation.require(counts[0] == counts[1], "forward gave {} outputs, but `gives` is {}".format(*counts))
            for name, output in zip(node.outputs, outputs, strict=True):
                _check_result(output, self.shapes[name], "forward")
        results = [output.astype(FLOAT) if output.dtype == BOOL else output.copy() for output in outputs]
        call.output = results[0] if len(results) == 1 else results
        rule = functools.partial(self._backward, node)
        results = grouped(node.name, self._kept_apart(results), call.arguments, rule, self._when_reversed(node))
        self.values.update(zip(node.outputs, results, strict=True))

    def _when_reversed(self, node: LayerNode) -> str:
        return "reached" if node.outputs[0] in self._live else "never"

    def _backward(self, node: LayerNode, method: Method, arriving: list[Tensor]) -> list[Tensor | None]:
        """What the layer's `backward` or `curvature` gives for each of its arguments."""
        self.reversed_nodes.add(node)
        call, arriving = self.calls[node], [gradient.copy() for gradient in self._kept_apart(arriving)]
        with node.blamed(self.shapes):
            rule = functools.partial(derivative_of(node.layer, "forward", method), node.layer)
            given = iter(self._run(node, rule, arriving if arriving[1:] else arriving[0]))
            gradients = [next(given, None) if is_learned else None for is_learned in call.learned]
            for name, gradient in zip([*node.inputs, *node.parameters.values()], gradients, strict=True):
                if gradient is not None:
                    _check_result(gradient, self.shapes[name], f"{method} for {name}")
        return [None if gradient is None else gradient.astype(FLOAT) for gradient in gradients]

    def _run(self, node: LayerNode, method: Callable[..., Any], *gradient: Any) -> list[Any]:
        """Calls a method of a layer with handles of its own, and notes what it assigns to its parameters."""
        call, count = self.calls[node], len(node.inputs)
        handles = [x.copy() for x in call.latest]
        results = method(call, *gradient, *handles[:count], **dict(zip(node.parameters, handles[count:], strict=True)))
        for name, handle, before in zip(node.parameters.values(), handles[count:], call.latest[count:], strict=True):
            if handle.node is not before.node:
                # The gradient of a later use of the new value counts as the parameter's.
                (self.values[name],) = grouped("assigned", [handle], [self._sources[name]], lambda _, found: found)
        call.latest = [*call.latest[:count], *handles[count:]]
        return as_list(results)

    def _kept_apart(self, values: list[Tensor]) -> list[Tensor]:
        return values if self._fuse else [x.apply(FusionBarrier()) for x in values]


def _check_result(result: object, shape: Shape, source: str) -> None:
    if not isinstance(result, Tensor):
        raise NetError(f"{source} must give a tensor, but gave a {type(result).__name__}")
    validation.require(result.shape == shape, f"{source} gave {result.shape}, but the shape rule says {shape}")
