"""Decides how each layer, and each parameter, lies over the ranks."""

from __future__ import annotations

import collections
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from flowlayers.errors import NetError
from flowlayers.layers.activations import Softmax
from flowlayers.layers.classification import Classifier
from flowlayers.layers.layer import Layer
from flowlayers.layers.loss import Loss
from flowlayers.net.node import LayerNode
from flowlayers.net.ranks import Spread
from flowlayers.net.topology import Topology
from flowlayers.tensor.shapes import Shape, resized

Shapes = Mapping[str, Shape]


class Placement:
    """A layer is split as it asks if it can be; failing features, by its batch; and failing that, it stays whole.

    `parameters` has the spread of each parameter that the ranks divide among them. Every rank has all the others.
    """

    def __init__(self, net: Topology, ranks: int) -> None:
        self.net, self.ranks = net, ranks
        self._read = {name for node in net.nodes for name in node.inputs}
        shapes = net.shapes()
        self._by_features = {node.name for node in net.nodes if self._asks(node) == 1}
        while True:
            uses: dict[str, dict[str, Spread | None]] = collections.defaultdict(dict)
            for node in net.nodes:
                for field, spread in self._parameter_spreads(node, shapes).items():
                    uses[node.parameters[field]][node.name] = spread
            mixed = {name for name, spreads in uses.items() if len(set(spreads.values())) > 1}
            conflicting = {
                user for name in mixed for user, spread in uses[name].items() if spread and spread.axis is not None
            }
            if not conflicting:
                break
            self._by_features -= conflicting
        agreed = {name: next(iter(spreads.values())) for name, spreads in uses.items() if name not in mixed}
        self.parameters = {name: spread for name, spread in agreed.items() if spread}

    def spread(self, node: LayerNode, shapes: Shapes, row_spreads: Sequence[Spread]) -> Spread:
        """That of the node's outputs. A split batch follows the first of `row_spreads` that is as long."""
        if features := self._features(node, shapes):
            return features
        if self._asks(node) is not None and (rows := shapes[node.inputs[0]][:1]):
            fitting = (spread for spread in row_spreads if spread.axis == 0 and sum(spread.sizes) == rows[0])
            spread = next(fitting, None) or Spread.cut(0, rows[0], self.ranks)
            if self._splits(node, shapes, 0, {max(size, 1) for size in spread.sizes}):
                return spread
        return Spread.whole_on(node.layer.on_rank, self.ranks)

    def notice(self, node: LayerNode, spread: Spread) -> str | None:
        """What to tell of a node that does not lie as was asked, unless that is only to be expected."""
        asked = self._asks(node)
        if spread.axis == asked:
            return None
        if spread.axis is None:
            return f"{node.name} cannot be split, so it runs whole on rank {spread.holders[0]}"
        if node.layer.partition_dim == 1 or node.parameters:
            return f"{node.name} cannot be split by its features, so its batch is split"
        return None

    def _asks(self, node: LayerNode) -> int | None:
        asked = node.layer.partition_dim
        return self.net.partition_dim if asked == "net" else asked

    def _features(self, node: LayerNode, shapes: Shapes) -> Spread | None:
        features = shapes[node.outputs[0]][1:2]
        if node.name not in self._by_features or not features:
            return None
        spread = Spread.cut(1, features[0], self.ranks)
        return spread if self._splits(node, shapes, 1, set(spread.sizes) - {0}) else None

    def _splits(self, node: LayerNode, shapes: Shapes, axis: int, sizes: Collection[int]) -> bool:
        """Whether the layer allows it, and its own shape rule confirms it for parts of each of the `sizes`."""
        inputs, outputs = ([shapes[name] for name in names] for names in (node.inputs, node.outputs))
        adds_up = axis == 0 and isinstance(node.layer, Loss | Classifier) and node.name not in self._read
        dense = axis == 1 and is_dense(node.layer)
        cut = [*([] if dense else inputs), *([] if adds_up else outputs)]
        if len({shape[axis : axis + 1] for shape in cut}) > 1 or len(cut[0]) <= axis:
            return False
        if not dense and _mixes(node.layer, axis, inputs[0]):
            return False
        try:
            for size in sizes:
                part, given = _part(node, shapes, axis, size)
                wanted = outputs if adds_up else [resized(shape, axis, size) for shape in outputs]
                if list(part.output_shapes(given).values()) != wanted:
                    return False
            return all(
                axes == []
                or (
                    axis == 1 and axes is not None and len(axes) == 1 and self._may_cut(node.parameters[field], axes[0])
                )
                for field, axes in _growing_axes(node, shapes, axis, cut[0][axis]).items()
            )
        except NetError:
            return False

    def _may_cut(self, name: str, axis: int) -> bool:
        """A limit on the norm of each unit's weights needs those on one rank."""
        variable = self.net.variables[name]
        return variable.settings.norm is variable.settings.norm_limit is None or axis in variable.norm_axes

    def _parameter_spreads(self, node: LayerNode, shapes: Shapes) -> dict[str, Spread | None]:
        if node.parameters and (features := self._features(node, shapes)):
            growing = _growing_axes(node, shapes, 1, sum(features.sizes))
            return {field: Spread(axes[0], features.sizes) if axes else None for field, axes in growing.items()}
        whole = Spread.whole_on(node.layer.on_rank, self.ranks) if self._asks(node) is None else None
        return dict.fromkeys(node.parameters, whole)


def is_dense(layer: Layer) -> bool:
    """Whether each output feature reads all the input."""
    return layer.narrowed(1) is not None


def _mixes(layer: Layer, axis: int, x: Shape) -> bool:
    """Whether the values at one index of `axis` depend on those at another."""
    return axis not in layer.separable or (isinstance(layer, Softmax) and axis == layer.axis % len(x))


def _part(node: LayerNode, shapes: Shapes, axis: int, size: int) -> tuple[LayerNode, Shapes]:
    """The node, and its inputs' shapes, for `size` indices of `axis`."""
    if axis == 1 and (narrow := node.layer.narrowed(size)):
        return replace(node, layer=narrow), shapes
    return node, {name: resized(shapes[name], axis, size) for name in node.inputs}


def _growing_axes(node: LayerNode, shapes: Shapes, axis: int, length: int) -> dict[str, list[int] | None]:
    """For each parameter, its axes that follow `axis` of the output, or None if an axis grows in another way."""
    if not node.parameters:
        return {}
    wider, given = _part(node, shapes, axis, length + 1)
    grown, found = wider.slots(given), dict[str, list[int] | None]()
    for field, slot in node.slots(shapes).items():
        pairs = enumerate(zip(slot.shape, grown[field].shape, strict=True))
        changed = {k: pair for k, pair in pairs if pair[0] != pair[1]}
        found[field] = list(changed) if set(changed.values()) <= {(length, length + 1)} else None
    return found
