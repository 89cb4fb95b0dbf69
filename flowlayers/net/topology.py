"""The graph of layers."""

from __future__ import annotations

import collections
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal

import numpy as np

from flowlayers.errors import NetError
from flowlayers.layers import validation
from flowlayers.layers.classification import Classifier
from flowlayers.layers.layer import Span, overrides
from flowlayers.layers.loss import Loss
from flowlayers.layers.parameter import Parameter
from flowlayers.layers.wiring import Input, Output, Use
from flowlayers.net.indices import indices_of
from flowlayers.net.node import LayerNode, Variable
from flowlayers.net.stored import implied_settings
from flowlayers.tensor.shapes import FLOAT, INT, Shape


class Topology:
    """The layers, values and parameters that `outputs` depend on, named and checked. `Net` is its public form."""

    def __init__(self, *outputs: Output, partition_dim: Literal[0, 1] | None = 0) -> None:
        validation.one_of("partition_dim", partition_dim, 0, 1, None)
        self.partition_dim = partition_dim
        if not outputs or not all(isinstance(output, Output) for output in outputs):
            raise NetError("fl.Net expects one or more outputs of layers, such as fl.Net(loss) or fl.Net(*parts)")
        uses = _uses(outputs)
        self.inputs = _inputs(uses)
        names = _names(uses, taken=self.inputs)
        nodes: dict[Use, LayerNode] = {}

        def value(source: Input | Output) -> str:
            return source.name if isinstance(source, Input) else nodes[source.use].outputs[source.index]

        for use in uses:
            nodes[use] = LayerNode(names[use], use.layer, tuple(map(value, use.inputs)), {})
        self.nodes = list(nodes.values())
        counts = collections.Counter([*self.inputs, *(name for node in self.nodes for name in node.outputs)])
        if repeated := [name for name, count in counts.items() if count > 1]:
            raise NetError(f"{repeated[0]}: two values have this name; an ONNX graph keeps the names in its file")
        self.outputs = tuple(dict.fromkeys(map(value, outputs)))
        self.variables: dict[str, Variable] = {}
        self._name_parameters()

    @property
    def predictions(self) -> tuple[str, ...]:
        """What `predict` gives: the net's outputs, with each loss or accuracy replaced by the scores that it judges."""
        judges = [node for node in self.nodes if isinstance(node.layer, Loss | Classifier)]
        judged = {node.name: min(node.inputs, key=lambda name: name in self.inputs) for node in judges}
        return tuple(dict.fromkeys(judged.get(name, name) for name in self.outputs))

    def shapes(self, inputs: Mapping[str, Sequence[int]] | None = None) -> dict[str, Shape]:
        """The shape of every value, batch axis included, for the declared inputs or for those given.

        What depends on an input that is not given is left out.
        """
        inputs = self._declared_shapes() if inputs is None else inputs
        check_names(self, inputs)
        shapes = {name: tuple(shape) for name, shape in inputs.items()}
        for node in self.nodes:
            if all(name in shapes for name in node.inputs):
                shapes.update(node.output_shapes(shapes))
        return shapes

    def receptive_field(self, name: str, row: int = 0, column: int = 0) -> dict[str, tuple[int, int, int, int]]:
        """For each image input, the (top, left, height, width) on which one position of the value `name` depends.

        The box is not clipped, so it shows how far padding is reached into.
        """
        check_names(self, [name])
        shapes = self.shapes()
        spans: dict[str, Sequence[Span]] = {name: [(row, row), (column, column)]}
        for node in reversed(self.nodes):
            for output, source in ((o, s) for o in node.outputs if o in spans for s in node.inputs):
                if len(shapes[source]) != 4:
                    spans[source] = []
                    continue
                if len(shapes[output]) == 4 and spans[output]:
                    reached = [node.layer.reach(k, spans[output][k], shapes[source], shapes[output]) for k in (0, 1)]
                else:
                    reached = [(0, size - 1) for size in shapes[source][2:]]
                pairs = zip(reached, spans.get(source, reached), strict=True)
                spans[source] = [(min(new[0], old[0]), max(new[1], old[1])) for new, old in pairs]
        boxes = {source: spans[source] for source in self.inputs if spans.get(source)}
        return {
            key: (down[0], across[0], down[1] - down[0] + 1, across[1] - across[0] + 1)
            for key, (down, across) in boxes.items()
        }

    def _declared_shapes(self) -> dict[str, Shape]:
        batch = max(source.batch_size for source in self.inputs.values())
        # The inputs of an ONNX graph need not be of one length.
        own = {name for node in self.nodes if hasattr(node.layer, "output_names") for name in node.inputs}
        return {name: (x.batch_size if name in own else batch, *x.shape) for name, x in self.inputs.items()}

    def _name_parameters(self) -> None:
        shapes = self._declared_shapes()
        owners: dict[object, str] = {}
        for node in self.nodes:
            shapes.update(node.output_shapes(shapes))
            node.check_sizes(shapes)
        for node in self.nodes:
            for field, slot in node.slots(shapes).items():
                given = getattr(node.layer, field, None)
                settings = given if isinstance(given, Parameter) else implied_settings(node.layer, field)
                identity = given if isinstance(given, Parameter) else (node.layer, field)
                if identity not in owners:
                    name = owners[identity] = settings.name or f"{node.name}.{field}"
                    if name in self.variables or name in shapes:
                        raise NetError(f"{node.name}: the name {name!r} is taken; to tie weights, pass one Parameter")
                    self.variables[name] = Variable(settings, slot, slot.learned and not settings.frozen)
                    if slot.mask is not None and (unused := np.flatnonzero(~slot.mask.any((0, 2, 3))).tolist()):
                        warnings.warn(f"{node.name}: the table uses no input channel of {unused}", stacklevel=3)
                name = node.parameters[field] = owners[identity]
                first = self.variables[name]
                if slot.shape != first.slot.shape:
                    hint = "; set transposed=True" if slot.shape == first.slot.shape[::-1] else ""
                    raise NetError(f"{node.name}: needs a {field} {slot.shape}, but {name} is {first.slot.shape}{hint}")
                if node.layer.frozen:
                    self.variables[name] = Variable(first.settings, first.slot, trainable=False)


def check_names(net: Topology, names: Iterable[str]) -> None:
    known = dict.fromkeys([*net.inputs, *(output for node in net.nodes for output in node.outputs)])
    for name in names:
        if name not in known:
            raise NetError(f"the net has no value named {name!r}; it has {', '.join(known)}")


def input_types(net: Topology) -> dict[str, np.dtype]:
    """Each input's type: as declared, or else whole numbers if it is read only as indices, and otherwise floats."""
    types: dict[str, np.dtype] = dict.fromkeys(net.inputs, INT)
    shapes = net.shapes()
    for node in net.nodes:
        indices, as_floats = indices_of(node, shapes), list(node.inputs)
        is_built_in = not (overrides(node.layer, "forward") or overrides(node.layer, "value"))
        if indices and is_built_in and not indices.are_soft:
            ignored = indices.ignored or 0
            if validation.is_whole(ignored) and abs(ignored) < 2**31:
                as_floats.remove(indices.source)
        types.update({name: FLOAT for name in as_floats if name in types})
    return {name: types[name] if source.dtype is None else source.dtype for name, source in net.inputs.items()}


def _uses(outputs: Sequence[Output]) -> list[Use]:
    found: set[Use] = set()
    pending = [output.use for output in outputs]
    while pending:
        if (use := pending.pop()) not in found:
            found.add(use)
            pending.extend(source.use for source in use.inputs if isinstance(source, Output))
    return sorted(found, key=lambda use: use.serial)


def _inputs(uses: Sequence[Use]) -> dict[str, Input]:
    inputs: dict[str, Input] = {}
    for source in (source for use in uses for source in use.inputs if isinstance(source, Input)):
        if inputs.setdefault(source.name, source).shape != source.shape:
            raise NetError(f"{source.name}: two inputs have this name, {inputs[source.name].shape} and {source.shape}")
        if str(inputs[source.name].dtype) != str(source.dtype):
            raise NetError(f"{source.name}: two inputs have this name, but not the same dtype")
    if not inputs:
        raise NetError(f"{uses[0].layer.name or type(uses[0].layer).__name__}: was called with no input")
    return inputs


def _names(uses: Sequence[Use], taken: Iterable[str]) -> dict[Use, str]:
    """Names that were asked for come first, so that a numbered one never takes them."""
    used, names = set(taken), {}
    calls: collections.Counter[object] = collections.Counter()
    for use in uses:
        calls[use.layer] += 1
        if name := use.name or (use.layer.name if calls[use.layer] == 1 else None):
            if name in used or not isinstance(name, str) or ":" in name:
                raise NetError(f"{name}: each layer and input needs a name of its own, as text with no colon")
            used.add(name)
            names[use] = name
    numbers: dict[str, int] = {}
    for use in uses:
        if use not in names:
            stem = f"{use.layer.name}_" if use.layer.name else type(use.layer).__name__.lower()
            number = numbers.get(stem, 2 if use.layer.name else 1)
            while f"{stem}{number}" in used:
                number += 1
            names[use], numbers[stem] = f"{stem}{number}", number
            used.add(names[use])
    return names
