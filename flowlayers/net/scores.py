"""Finds a net's class scores: the Softmax layer whose probabilities a value holds, or a pretrained head."""

from __future__ import annotations

from flowlayers.layers import Dropout, Flatten, Identity, InnerProduct, Reshape, Softmax, Split, StopGradient
from flowlayers.net.node import LayerNode
from flowlayers.net.topology import Topology

_KEEP_VALUES = (Dropout, Flatten, Identity, Reshape, Split, StopGradient)
"""Outside training, these give their input's values in the same order."""


def softmax_behind(net: Topology, name: str) -> LayerNode | None:
    """The Softmax that gives the value `name`, directly or through layers that only rename or reshape it."""
    for node in reversed(net.nodes):
        if name in node.outputs:
            if not isinstance(node.layer, _KEEP_VALUES):
                return node if isinstance(node.layer, Softmax) else None
            name = node.inputs[0]
    return None


def pretrained_head(net: Topology) -> LayerNode | None:
    """The layer that gives the logits, if the net ends as a pretrained model does: in features and their scores."""
    last = net.nodes[-1]
    is_head = isinstance(last.layer, InnerProduct) and last.inputs == ("features",)
    return last if is_head and net.outputs == ("features", "scores") else None
