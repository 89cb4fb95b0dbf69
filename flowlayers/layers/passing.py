"""Layers whose output is their input."""

from __future__ import annotations

from typing import Any, ClassVar

import numpy as np

from flowlayers.layers import validation
from flowlayers.layers.call import Call
from flowlayers.layers.layer import Layer, register
from flowlayers.tensor.shapes import Shape
from flowlayers.tensor.tensor import Tensor, stop_gradient


@register
class Identity(Layer):
    """y = x, at no cost. It gives a value a name."""

    separable: ClassVar[tuple[int, ...]] = (0, 1)

    def forward(self, call: Call, x: Tensor) -> Tensor:
        return x


@register
class StopGradient(Layer):
    """y = x, but no gradient passes, and no work is done for one."""

    separable: ClassVar[tuple[int, ...]] = (0, 1)

    def forward(self, call: Call, x: Tensor) -> Tensor:
        return stop_gradient(x)


@register
class Probe(Identity):
    """y = x. Adds `<name>.min`, `.max`, `.l1` and `.l2` to the metrics, and `.gradient_min` and so on in training."""

    separable: ClassVar[tuple[int, ...]] = ()

    def forward(self, call: Call, x: Tensor) -> Tensor:
        return _measured(call, "", x)

    def backward(self, call: Call, dy: Tensor, x: Tensor) -> Tensor:
        return _measured(call, "gradient_", dy)


def _measured(call: Call, prefix: str, x: Any) -> Tensor:
    figures = {"min": x.min(), "max": x.max(), "l1": abs(x).sum(), "l2": np.sqrt((x * x).sum())}
    for key, value in figures.items():
        call.report(prefix + key, value)
    return x


@register
class Split(Layer):
    """`parts` copies of x, whose gradients add. Using one output in several places does the same."""

    parts: int = 2

    separable: ClassVar[tuple[int, ...]] = (0, 1)

    @property
    def gives(self) -> int:
        return validation.whole(f"{self.name or 'Split'}: parts", self.parts, most=validation.MOST_OUTPUTS)

    def shape(self, x: Shape) -> Any:
        return [x] * self.parts

    def forward(self, call: Call, x: Tensor) -> list[Tensor]:
        return [x] * self.parts
