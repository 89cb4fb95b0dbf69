"""Walks a net forwards and backwards, letting each layer record its work in one program."""

from __future__ import annotations

import collections
from collections.abc import Callable, Collection, Mapping, Sequence

from flowlayers.compiler.program import Program
from flowlayers.compiler.views import Shape, View
from flowlayers.errors import NetError
from flowlayers.layers import checks
from flowlayers.layers.call import Call, Region
from flowlayers.layers.linear import Linear
from flowlayers.layers.passing import Identity, Probe, Split
from flowlayers.net.node import LayerNode, as_list
from flowlayers.net.topology import Topology
from flowlayers.tensor.tensor import Tensor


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
    """The forward pass of `nodes`, recorded as this object is made.

    With `fuse`, a value that only one layer reads is left as an expression, and so joins that layer's kernel.
    """

    def __init__(
        self,
        net: Topology,
        nodes: Sequence[LayerNode],
        program: Program,
        sources: Mapping[str, View],
        state: Callable[[str, Shape, float, Region], Tensor],
        *,
        training: bool,
        fuse: bool,
        shown: Collection[str],
    ) -> None:
        """`sources` has the inputs and the parameters. The host will read the values that are `shown`."""
        self.net, self.nodes, self.program, self.fuse = net, nodes, program, fuse
        self.values = {name: program.tensor(view) for name, view in sources.items()}
        self.shapes = {name: view.shape for name, view in sources.items()}
        self.calls = {node: self._call(node, Call(program, node.name, training, state)) for node in nodes}
        self.spans: dict[LayerNode, range] = {}
        """The operations that each node's forward pass added."""
        self.reverse_spans: dict[LayerNode, range] = {}
        self.gradients: dict[str, Tensor] = {}
        """What the reverse pass has brought to each value and parameter."""
        readers = collections.Counter(name for node in nodes for name in node.inputs)
        shared = {name for name, count in readers.items() if count > 1}
        shared |= {name for node in nodes if isinstance(node.layer, Split) for name in node.outputs}
        products = {node.name for node in nodes if isinstance(node.layer, Linear)}
        for node in nodes:
            start = len(program.operations)
            source = next(iter(node.inputs), "")
            self.calls[node].owns_input = fuse and source in products and readers[source] == 1 and source not in shown
            self._forward(node)
            # A value with several readers is stored only now, since the first may have had a place for it.
            for name in [name for name in node.inputs if name in shared] if fuse else node.outputs:
                self.values[name].stored()
            self.spans[node] = range(start, len(program.operations))

    @property
    def top(self) -> LayerNode | None:
        """The node that ends the net, if this rank works on it."""
        return self.nodes[-1]

    def arguments(self, node: LayerNode) -> tuple[list[Tensor], dict[str, Tensor]]:
        parameters = {field: self.values[name] for field, name in node.parameters.items()}
        return [self.values[name] for name in node.inputs], parameters

    def reverse(self, method: str, seeds: Mapping[str, Tensor], everywhere: bool = False) -> dict[str, Tensor]:
        """Runs each layer's `method`, "backward" or "curvature". Returns what reached each value and parameter.

        Layers before the first trainable parameter are left out, unless `everywhere`.
        """
        live = {name for name, variable in self.net.variables.items() if variable.trainable}
        for node in self.nodes:
            if (
                everywhere
                or isinstance(node.layer, Probe)
                or live.intersection([*node.inputs, *node.parameters.values()])
            ):
                live.update(node.outputs)
        self.gradients = dict(seeds)
        for node in reversed(self.nodes):
            if node.outputs[0] in live and any(name in self.gradients for name in node.outputs):
                self.calls[node].needs_input_gradient = everywhere or not live.isdisjoint(node.inputs)
                self._reverse(node, method)
        return self.gradients

    def _call(self, node: LayerNode, call: Call) -> Call:
        return call

    def _reverse(self, node: LayerNode, method: str) -> None:
        start, gradients = len(self.program.operations), self.gradients
        for name, gradient in self._backward(node, method, gradients):
            gradients[name] = gradients[name] + gradient if name in gradients else gradient
        self.reverse_spans[node] = range(start, len(self.program.operations))

    def _forward(self, node: LayerNode) -> None:
        self.shapes.update(node.output_shapes(self.shapes))
        slots = node.slots(self.shapes)
        inputs, parameters = self.arguments(node)
        with node.blamed(self.shapes):
            for field, slot in slots.items():
                held = parameters[field].shape
                checks.require(held == slot.shape, f"its {field} is {held}, but this input needs {slot.shape}")
            outputs = as_list(node.layer.forward(self.calls[node], *inputs, **parameters))
            for name, output in zip(node.outputs, outputs, strict=True):
                _check_result(output, self.shapes[name], "forward")
                self.values[name] = output.real()
        results = [self.values[name] for name in node.outputs]
        self.calls[node].output = results[0] if len(results) == 1 else results

    def _backward(self, node: LayerNode, method: str, gradients: Mapping[str, Tensor]) -> list[tuple[str, Tensor]]:
        arriving = [gradients.get(name, self.program.full(self.shapes[name], 0)) for name in node.outputs]
        for gradient in arriving:
            if not self.fuse or (len(node.inputs) > 1 and gradient.ndim):
                gradient.stored()
        inputs, parameters = self.arguments(node)
        learned = [name for name in node.parameters.values() if self.net.variables[name].slot.learned]
        with node.blamed(self.shapes):
            step = getattr(node.layer, method)
            results = as_list(step(self.calls[node], arriving if arriving[1:] else arriving[0], *inputs, **parameters))
            pairs = [pair for pair in zip([*node.inputs, *learned], results, strict=False) if pair[1] is not None]
            for name, gradient in pairs:
                _check_result(gradient, self.shapes[name], f"{method} for {name}")
        return [(name, gradient.real()) for name, gradient in pairs]


def _check_result(result: object, shape: Shape, source: str) -> None:
    if not isinstance(result, Tensor):
        raise NetError(f"{source} must give a tensor, but gave a {type(result).__name__}")
    checks.require(result.shape == shape, f"{source} gave {result.shape}, but the shape rule says {shape}")
