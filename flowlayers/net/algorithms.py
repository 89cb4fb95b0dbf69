"""How a step finds its loss and its gradients."""

from __future__ import annotations

import functools
import operator
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from flowlayers.checks import whole
from flowlayers.errors import NetError, SettingError
from flowlayers.layers.loss import Loss
from flowlayers.layers.rbm import RBM
from flowlayers.net.node import LayerNode
from flowlayers.net.recording import Recording
from flowlayers.tensor.tensor import Tensor


@dataclass(frozen=True)
class BackPropagation:
    """The loss is the sum of the Loss layers, and its gradient flows back through the net."""

    def _loss(self, recording: Recording) -> Tensor | None:
        losses = [recording.values[node.name] for node in recording.nodes if isinstance(node.layer, Loss)]
        return functools.reduce(operator.add, losses) if losses else None

    def _reverse(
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
        whole("ContrastiveDivergence: k", self.k)

    def _loss(self, recording: Recording) -> Tensor | None:
        if (node := recording.top) is None:
            return None
        rbm, data, parameters = self._opened(recording, node)
        call, hidden = recording.calls[node], recording.values[node.name]
        error = rbm._reconstruct(call, hidden, parameters["weight"], parameters["visible_bias"]) - data
        return (error * error).sum() / call.records(data)

    def _reverse(
        self, recording: Recording, method: str, seeds: Mapping[str, Tensor], everywhere: bool
    ) -> dict[str, Tensor]:
        if method != "backward" or seeds:
            raise SettingError("ContrastiveDivergence has no curvature pass, and takes no gradients from outside")
        if (node := recording.top) is None:
            return {}
        rbm, data, parameters = self._opened(recording, node)
        call, hidden = recording.calls[node], recording.values[node.name]
        chain = call.memory("chain", hidden.shape, 0.5) if self.persistent else hidden
        dream: Any = chain
        for _ in range(self.k):
            visible = rbm._reconstruct(call, rbm._sample(call, dream), parameters["weight"], parameters["visible_bias"])
            if self.sample_visible:
                visible = (call.uniform(visible.shape) < visible).real()
            dream = rbm.forward(call, visible, **parameters)
        gradients = {
            "weight": (dream.T @ visible - hidden.T @ data) / call.records(data),
            "bias": (dream - hidden).sum(0) / call.records(data),
            "visible_bias": (visible - data).sum(0) / call.records(data),
        }
        if self.persistent:
            chain[:] = dream
        return {node.parameters[field]: gradient for field, gradient in gradients.items()}

    def _opened(self, recording: Recording, node: LayerNode) -> tuple[RBM, Tensor, dict[str, Tensor]]:
        if not isinstance(node.layer, RBM):
            raise NetError(f"{node.name}: ContrastiveDivergence needs a net that ends in an RBM")
        (data,), parameters = recording.arguments(node)
        return node.layer, data.reshape(data.shape[0], -1), parameters


Algorithm = BackPropagation | ContrastiveDivergence
