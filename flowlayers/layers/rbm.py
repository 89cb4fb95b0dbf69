"""The restricted Boltzmann machine."""

from __future__ import annotations

import math
from typing import Any, ClassVar

import numpy as np

from flowlayers.layers import checks
from flowlayers.layers.activations import sigmoid
from flowlayers.layers.call import Call
from flowlayers.layers.initializers import Constant, Gaussian, Slot
from flowlayers.layers.layer import Layer, Learned, register
from flowlayers.tensor.shapes import Shape
from flowlayers.tensor.tensor import Tensor


@register
class RBM(Layer):
    """The mean of the hidden units: sigmoid(v·weightᵀ + bias), or with `gaussian` units that without the sigmoid.

    The input is flattened to visible units from 0 to 1. ContrastiveDivergence trains the RBM that ends a net; under
    back-propagation it is an ordinary layer.
    """

    units: int
    gaussian: bool = False
    weight: Learned = True
    bias: Learned = True
    visible_bias: Learned = True

    optional: ClassVar[tuple[str, ...]] = ()
    separable: ClassVar[tuple[int, ...]] = (0,)

    def shape(self, x: Shape) -> Shape:
        checks.channels(x)
        return x[0], checks.whole("units", self.units)

    def slots(self, x: Shape) -> dict[str, Slot]:
        visible = math.prod(x[1:])
        return {
            "weight": Slot((self.units, visible), Gaussian(std=0.01)),
            "bias": Slot((self.units,), Constant(0)),
            "visible_bias": Slot((visible,), Constant(0)),
        }

    def forward(self, call: Call, x: Tensor, weight: Tensor, bias: Tensor, visible_bias: object = None) -> Tensor:
        total = call.program.einsum("nv,hv->nh", x.reshape(x.shape[0], -1), weight, bias=bias)
        return total if self.gaussian else sigmoid(total)

    def _sample(self, call: Call, hidden: Any) -> Any:
        """Hidden states drawn around their means."""
        if self.gaussian:
            return hidden + call.normal(hidden.shape)
        return np.where(call.uniform(hidden.shape) < hidden, 1, 0)

    def _reconstruct(self, call: Call, hidden: Tensor, weight: Tensor, visible_bias: Tensor) -> Tensor:
        """The means of the visible units."""
        return sigmoid(call.program.einsum("nh,hv->nv", hidden, weight, bias=visible_bias))

    def backward(self, call: Call, dy: Tensor, x: Tensor, weight: Tensor, **biases: Tensor) -> tuple[Tensor, ...]:
        return _linear_gradients(dy * self._slope(call), x, weight)

    def curvature(self, call: Call, h: Tensor, x: Tensor, weight: Tensor, **biases: Tensor) -> tuple[Tensor, ...]:
        return _linear_gradients(h * self._slope(call) ** 2, x * x, weight * weight)

    def _slope(self, call: Call) -> Any:
        return 1 if self.gaussian else call.output * (1 - call.output)


def _linear_gradients(dy: Tensor, x: Tensor, weight: Tensor) -> tuple[Tensor, ...]:
    return (dy @ weight).reshape(*x.shape), dy.T @ x.reshape(x.shape[0], -1), dy.sum(0)
