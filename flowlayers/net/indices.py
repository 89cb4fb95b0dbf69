"""Finds the inputs that layers read as labels or indices, so that a batch can be checked before it runs."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from flowlayers.layers.classification import Classifier
from flowlayers.layers.dice import DiceLoss
from flowlayers.layers.embeddings import Embedding
from flowlayers.layers.targets import are_soft
from flowlayers.net.node import LayerNode
from flowlayers.tensor.shapes import Shape


class Indices(NamedTuple):
    """The `layer` reads the value `source` as whole numbers from 0 to `limit` - 1, or equal to `ignored`.

    Soft targets are checked too: they are probabilities, from 0 to 1.
    """

    layer: str
    source: str
    limit: int
    ignored: int | None
    are_labels: bool
    are_soft: bool = False


def indices_of(node: LayerNode, shapes: Mapping[str, Shape]) -> Indices | None:
    layer = node.layer
    if isinstance(layer, Embedding):
        return Indices(node.name, node.inputs[0], layer.count, None, are_labels=False)
    if isinstance(layer, Classifier) or (isinstance(layer, DiceLoss) and not layer.sigmoid):
        scores, targets = (shapes[name] for name in node.inputs[:2])
        return Indices(node.name, node.inputs[1], scores[1], layer.ignore_label, True, are_soft(scores, targets))
    return None
