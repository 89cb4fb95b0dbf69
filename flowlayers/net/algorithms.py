"""How a step finds its loss and its gradients."""

from __future__ import annotations

import functools
import operator
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from flowlayers.errors import NetError, SettingError
from flowlayers.kernels.tensor import Tensor
from flowlayers.layers.checks import is_whole
from flowlayers.layers.loss.loss import Loss
from flowlayers.layers.neuron.rbm import RBM
from flowlayers.net.node import Node
from flowlayers.net.recording import Recording


@dataclass(frozen=True)
class BackPropagation:
    """The loss is the sum of the Loss layers, and its gradient flows back through the net."""

    def loss(self, recording: Recording) -> Tensor | None:
        losses = [recording.values[node.name] for node in recording.nodes if isinstance(node.layer, Loss)]
        return functools.reduce(operator.add, losses) if losses else None

    def reverse(
        self, recording: Recording, method: str, seeds: Mapping[str, Tensor], everywhere: bool
    ) -> dict[str, Tensor]:
        ones = {node.name: recording.program.full((), 1) for node in recording.nodes if isinstance(node.layer, Loss)}
        return recording.reverse(method, {**ones, **seeds}, everywhere)


@dataclass(frozen=True)
class ContrastiveDivergence:
    """Trains the RBM that ends the net, by `k` steps of Gibbs sampling; the layers under it stay as they are.

    Hidden units are sampled, and visible ones only with `sample_visible`. A `persistent` chain goes on from where the
    last step left it, not from the data. The loss shown is the squared error per record of one reconstruction from the
    hidden means.
    """

    k: int = 1
    persistent: bool = False
    sample_visible: bool = False

    def __post_init__(self) -> None:
        if not is_whole(self.k) or self.k < 1:
            raise SettingError(f"ContrastiveDivergence: k must be a whole number from 1 up, but is {self.k!r}")

    def loss(self, recording: Recording) -> Tensor:
        node, rbm, data, parameters = self._top(recording)
        hidden = recording.values[node.name]
        error = rbm.reconstruct(recording.calls[node], hidden, parameters["weight"], parameters["visible_bias"]) - data
        return (error * error).sum() / data.shape[0]

    def reverse(
        self, recording: Recording, method: str, seeds: Mapping[str, Tensor], everywhere: bool
    ) -> dict[str, Tensor]:
        if method != "backward" or seeds:
            raise SettingError("ContrastiveDivergence has no curvature pass, and takes no gradients from outside")
        node, rbm, data, parameters = self._top(recording)
        call, hidden = recording.calls[node], recording.values[node.name]
        chain = call.memory("chain", hidden.shape, 0.5) if self.persistent else hidden
        dream: Any = chain
        for _ in range(self.k):
            visible = rbm.reconstruct(call, rbm.sample(call, dream), parameters["weight"], parameters["visible_bias"])
            if self.sample_visible:
                visible = (call.uniform(visible.shape) < visible).real()
            dream = rbm.forward(call, visible, **parameters)
        gradients = {
            "weight": (dream.T @ visible - hidden.T @ data) / data.shape[0],
            "bias": (dream - hidden).mean(0),
            "visible_bias": (visible - data).mean(0),
        }
        if self.persistent:
            chain[:] = dream
        return {node.parameters[field]: gradient for field, gradient in gradients.items()}

    def _top(self, recording: Recording) -> tuple[Node, RBM, Tensor, dict[str, Tensor]]:
        node = recording.nodes[-1]
        if not isinstance(node.layer, RBM):
            raise NetError(f"{node.name}: ContrastiveDivergence needs a net that ends in an RBM")
        (data,), parameters = recording.arguments(node)
        return node, node.layer, data.reshape(data.shape[0], -1), parameters


Algorithm = BackPropagation | ContrastiveDivergence
