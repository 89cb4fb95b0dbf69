"""The restricted Boltzmann machine."""

from __future__ import annotations

import math
from typing import ClassVar

from flowlayers.layers import validation
from flowlayers.layers.call import Call
from flowlayers.layers.layer import Layer, Learned, register
from flowlayers.layers.parameter import Constant, Gaussian, Slot
from flowlayers.tensor.functions import sigmoid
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
        validation.channels(x)
        return x[0], validation.whole("units", self.units)

    def slots(self, x: Shape) -> dict[str, Slot]:
        visible = math.prod(x[1:])
        return {
            "weight": Slot((self.units, visible), Gaussian(std=0.01)),
            "bias": Slot((self.units,), Constant(0)),
            "visible_bias": Slot((visible,), Constant(0)),
        }

    def forward(self, call: Call, x: Tensor, weight: Tensor, bias: Tensor, visible_bias: object = None) -> Tensor:
        total = x.reshape(x.shape[0], -1) @ weight.T + bias
        return total if self.gaussian else sigmoid(total)
