"""The base for layers that are linear in their input and in their weight."""

from __future__ import annotations

from dataclasses import KW_ONLY, replace
from typing import Any, ClassVar

from flowlayers.layers.call import Call
from flowlayers.layers.layer import Layer, Learned
from flowlayers.tensor.tensor import Tensor


class Linear(Layer):
    """Each entry of the Jacobian is one weight or one input, so the curvature is the gradient with those squared."""

    _: KW_ONLY
    weight: Learned = True
    bias: Learned = True

    separable: ClassVar[tuple[int, ...]] = (0,)

    def curvature(self, call: Call, h: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
        return self.backward(replace(call, saved={}), h, x * x, weight=weight * weight)
