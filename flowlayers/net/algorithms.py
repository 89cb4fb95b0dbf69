"""How a training step finds its loss and its gradients."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from flowlayers.checks import whole
from flowlayers.errors import NetError
from flowlayers.layers.call import Call
from flowlayers.layers.loss import Loss
from flowlayers.layers.rbm import RBM
from flowlayers.net.node import LayerNode
from flowlayers.tensor.functions import sigmoid
from flowlayers.tensor.tensor import Tensor


@dataclass(frozen=True)
class ForwardPass:
    """What an Algorithm sees of a step: the `nodes` of the net that run, and their `calls` by name.

    `values` has the inputs, the layers' outputs and the parameters by name. On several ranks, `calls` and `values`
    have only this rank's parts. A rank with no records has a row of zeros for each value, and no calls.
    """

    nodes: Sequence[LayerNode]
    calls: Mapping[str, Call]
    values: Mapping[str, Tensor]
    _backpropagate: Callable[[Mapping[str, Any]], dict[str, Tensor]] = field(repr=False)

    def backpropagate(self, gradients: Mapping[str, Any] | None = None) -> dict[str, Tensor]:
        """The gradients of the Loss layers' sum by name, plus what flows from the `gradients` given for any values.

        One given for a Loss layer stands in for its 1. Those of the parameters are summed over the ranks.
        """
        return self._backpropagate(gradients or {})


@dataclass(frozen=True)
class Algorithm:
    """Back-propagation, and the base for other ways to find a step. Its methods record tensors, as a layer's do."""

    def loss(self, forward: ForwardPass) -> Tensor | None:
        """The scalar that is shown as the loss: here the sum of the Loss layers. The ranks' values are added."""
        names = [node.name for node in forward.nodes if isinstance(node.layer, Loss) and node.name in forward.values]
        return functools.reduce(operator.add, (forward.values[name] for name in names)) if names else None

    def gradients(self, forward: ForwardPass) -> Mapping[str, Tensor]:
        """The gradient of each parameter. Unless this calls `backpropagate`, the ranks' values are added."""
        return forward.backpropagate()


@dataclass(frozen=True)
class ContrastiveDivergence(Algorithm):
    """Trains the RBM that ends the net, by `k` steps of Gibbs sampling; the layers under it stay as they are.

    Hidden units are sampled, and visible ones only with `sample_visible`. A `persistent` chain goes on from where the
    last step left it, not from the data. The loss shown is the squared error per record of one reconstruction from the
    hidden means.
    """

    k: int = 1
    persistent: bool = False
    sample_visible: bool = False

    def __post_init__(self) -> None:
        whole("ContrastiveDivergence: k", self.k)

    def loss(self, forward: ForwardPass) -> Tensor | None:
        if (call := _top_call(forward)) is None:
            return None
        data, weight, _, visible_bias = call.arguments
        error = sigmoid(call.output @ weight + visible_bias) - data.reshape(data.shape[0], -1)
        return (error * error).sum() / call.records(data)

    def gradients(self, forward: ForwardPass) -> Mapping[str, Tensor]:
        if (call := _top_call(forward)) is None:
            return {}
        (data, weight, bias, visible_bias), hidden, rbm = call.arguments, call.output, call.layer
        data = data.reshape(data.shape[0], -1)
        chain = sampled = call.memory("chain", hidden.shape, 0.5) if self.persistent else hidden
        for _ in range(self.k):
            if rbm.gaussian:
                states = sampled + call.normal(sampled.shape)
            else:
                states = np.where(call.uniform(sampled.shape) < sampled, 1, 0)
            visible = sigmoid(states @ weight + visible_bias)
            if self.sample_visible:
                visible = np.where(call.uniform(visible.shape) < visible, 1, 0)
            sampled = rbm.forward(call, visible, weight=weight, bias=bias, visible_bias=visible_bias)
        if self.persistent:
            chain[:] = sampled
        sums = {
            "weight": sampled.T @ visible - hidden.T @ data,
            "bias": (sampled - hidden).sum(0),
            "visible_bias": (visible - data).sum(0),
        }
        return {forward.nodes[-1].parameters[key]: total / call.records(data) for key, total in sums.items()}


def _top_call(forward: ForwardPass) -> Call | None:
    """The call of the RBM that ends the net, if this rank works on it."""
    top = forward.nodes[-1]
    if not isinstance(top.layer, RBM):
        raise NetError(f"{top.name}: ContrastiveDivergence needs a net that ends in an RBM")
    return forward.calls.get(top.name)
