"""Multi-head attention."""

from __future__ import annotations

import math
from typing import Any, ClassVar

import numpy as np

from flowlayers.layers import validation
from flowlayers.layers.activations import dropped, softmax
from flowlayers.layers.call import Call
from flowlayers.layers.layer import Layer, Learned, register
from flowlayers.layers.parameter import Constant, Slot, Xavier
from flowlayers.tensor.shapes import Shape
from flowlayers.tensor.tensor import Tensor


@register
class Attention(Layer):
    """softmax(q·kᵀ / √(width / heads))·v for each head, and then a projection, on tokens (N, T, width).

    `qkv_weight` (3·width, width) stacks the projections to queries, keys and values, as in PyTorch. The keys and the
    values come from a second input (N, S, width) if there is one. In training, a share `dropout` of the attention
    weights is zeroed. With `causal`, token i attends only to the keys up to i.
    """

    heads: int
    dropout: float = 0.0
    causal: bool = False
    qkv_weight: Learned = True
    qkv_bias: Learned = True
    out_weight: Learned = True
    out_bias: Learned = True

    takes: ClassVar[tuple[int, int | None]] = (1, 2)
    optional: ClassVar[tuple[str, ...]] = ("qkv_bias", "out_bias")
    separable: ClassVar[tuple[int, ...]] = (0,)

    def shape(self, x: Shape, context: Shape | None = None) -> Shape:
        heads, context = validation.whole("heads", self.heads), x if context is None else context
        validation.share("dropout", self.dropout)
        validation.flag("causal", self.causal)
        validation.require(len(x) == 3, "expects tokens (N, tokens, width)")
        validation.require(x[2] % heads == 0, f"cannot cut a width of {x[2]} into {heads} equal heads")
        fits = len(context) == 3 and (context[0], context[2]) == (x[0], x[2])
        validation.require(fits, f"expects a second input of ({x[0]}, tokens, {x[2]})")
        validation.fits_an_array("its table of attention weights", (x[0], heads, x[1], context[1]))
        return x

    def slots(self, x: Shape, context: Shape | None = None) -> dict[str, Slot]:
        width = x[2]
        return {
            "qkv_weight": Slot((3 * width, width), Xavier("average")),
            "qkv_bias": Slot((3 * width,), Constant(0)),
            "out_weight": Slot((width, width), Xavier()),
            "out_bias": Slot((width,), Constant(0)),
        }

    def forward(self, call: Call, x: Tensor, context: Tensor | None = None, **parameters: Tensor) -> Tensor:
        weight, bias, width = parameters["qkv_weight"], parameters.get("qkv_bias"), x.shape[2]
        if context is None:
            projected = np.split(_linear(x, weight, bias), 3, 2)
        else:
            first, rest = (None, None) if bias is None else (bias[:width], bias[width:])
            projected = [_linear(x, weight[:width], first), *np.split(_linear(context, weight[width:], rest), 2, 2)]
        queries, keys, values = (each.reshape(*each.shape[:2], self.heads, -1).swapaxes(1, 2) for each in projected)
        scores = queries @ keys.mT * (1 / math.sqrt(width // self.heads))
        if self.causal:
            scores = np.where(np.tri(*scores.shape[2:]) > 0, scores, -np.inf)
        weights = softmax(scores, -1)
        if call.training and self.dropout:
            weights = dropped(weights, call.uniform(weights.shape), self.dropout)
        mixed = (weights @ values).swapaxes(1, 2).reshape(x.shape)
        return _linear(mixed, parameters["out_weight"], parameters.get("out_bias"))


def _linear(tokens: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
    rows = tokens.reshape(-1, tokens.shape[2]) @ weight.T
    return (rows if bias is None else rows + bias).reshape(*tokens.shape[:2], -1)
