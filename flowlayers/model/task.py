"""Reads from a net's losses what it is for: one class for each record, several, numbers, or a class for each pixel."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, get_args

from flowlayers.layers import DiceLoss, EuclideanLoss, FocalLoss, HuberLoss, SigmoidCrossEntropyLoss
from flowlayers.layers.classification import Classifier
from flowlayers.layers.for_tasks import StandardisedLoss
from flowlayers.layers.targets import are_soft
from flowlayers.net.recording import nodes_for
from flowlayers.net.scores import softmax_behind
from flowlayers.net.topology import Topology
from flowlayers.onnx_import.layer import onnx_layer

Kind = Literal["classification", "multilabel", "regression", "segmentation"]
KINDS: tuple[Kind, ...] = get_args(Kind)
_FOR_LABELS, _FOR_NUMBERS = SigmoidCrossEntropyLoss | FocalLoss, EuclideanLoss | HuberLoss | StandardisedLoss
TASK_KEY = "flowlayers.task"
"""The key under which an ONNX file's metadata has the kind, unless that is classification."""


@dataclass(frozen=True)
class Task:
    """The net's value `scores`, of `count` channels, is compared with its input `target`, unless that is `ignore`."""

    kind: Kind
    scores: str
    count: int
    target: str
    ignore: int | None = None
    is_softmax: bool = False
    """Whether the scores are probabilities already."""
    is_soft: bool = False
    """Whether the target has a probability for each class, and is not a label."""


def task_of(net: Topology, phase: str = "test") -> Task | None:
    """Returns the first task in `phase`. A classifier is preferred, and then a target named "label"."""
    return min(_tasks(net, phase), key=lambda task: (KINDS.index(task.kind), task.target != "label"), default=None)


def kind_of(net: Topology) -> tuple[Kind, str] | None:
    """Returns the kind of task and the name of its scores. An ONNX file of ours has no loss, but states the kind."""
    if task := task_of(net):
        return task.kind, task.scores
    layer = onnx_layer(net)
    return next(((kind, net.outputs[0]) for kind in KINDS if layer and layer.task == kind), None)


def _tasks(net: Topology, phase: str) -> Iterator[Task]:
    shapes = net.shapes()
    for node in nodes_for(net, phase, net.outputs):
        if len(node.inputs) != 2 or node.inputs[1] not in net.inputs:
            continue
        layer, (scores, target) = node.layer, node.inputs
        shape, given = shapes[scores], shapes[target]
        if len(shape) < 2 or shape[0] != given[0]:
            continue
        is_flat, is_soft = math.prod(shape[2:]) == 1, are_soft(shape, given)
        facts = scores, shape[1], target, getattr(layer, "ignore_label", None)
        if isinstance(layer, Classifier) and is_flat:
            yield Task("classification", *facts, softmax_behind(net, scores) is not None, is_soft)
        elif isinstance(layer, Classifier) or (isinstance(layer, DiceLoss) and not layer.sigmoid):
            if len(shape) == 4 and not is_flat and not is_soft:
                yield Task("segmentation", *facts)
        elif is_flat and isinstance(layer, _FOR_LABELS | _FOR_NUMBERS) and not _reads(net, scores, target):
            yield Task("multilabel" if isinstance(layer, _FOR_LABELS) else "regression", *facts)


def _reads(net: Topology, scores: str, target: str) -> bool:
    """Returns whether the scores come from the target itself, as an autoencoder's do."""
    return scores == target or any(target in node.inputs for node in nodes_for(net, "test", [scores]))
