"""Elementwise layers that learn a number for each channel."""

from __future__ import annotations

from typing import Any, ClassVar

import numpy as np

from flowlayers.kernels.views import Shape
from flowlayers.layers import checks
from flowlayers.layers.initializers import Constant, Slot
from flowlayers.layers.layer import Learned, register
from flowlayers.layers.neuron.elementwise import Elementwise


@register
class Bias(Elementwise):
    """x + bias[c]."""

    bias: Learned = True

    optional: ClassVar[tuple[str, ...]] = ()

    def slots(self, x: Shape) -> dict[str, Slot]:
        return {"bias": Slot((checks.channels(x),), Constant(0))}

    def value(self, x: Any, bias: Any) -> Any:
        return x + bias

    def derivative(self, x: Any, y: Any, bias: Any) -> Any:
        return 1, 1


@register
class Scale(Elementwise):
    """x·weight[c], plus bias[c] if there is one."""

    weight: Learned = True
    bias: Learned = False

    def slots(self, x: Shape) -> dict[str, Slot]:
        size = (checks.channels(x),)
        return {"weight": Slot(size, Constant(1)), "bias": Slot(size, Constant(0))}

    def value(self, x: Any, weight: Any, bias: Any = 0) -> Any:
        return x * weight + bias

    def derivative(self, x: Any, y: Any, weight: Any, bias: Any = 0) -> Any:
        return weight, x, 1


@register
class PReLU(Elementwise):
    """x where it is positive, else weight[c]·x. With `shared`, all channels have one slope."""

    shared: bool = False
    weight: Learned = True

    def slots(self, x: Shape) -> dict[str, Slot]:
        count = checks.channels(x)
        return {"weight": Slot((1 if self.shared else count,), Constant(0.25))}

    def value(self, x: Any, weight: Any) -> Any:
        return np.where(x > 0, x, weight * x)

    def derivative(self, x: Any, y: Any, weight: Any) -> Any:
        return np.where(x > 0, 1, weight), np.where(x > 0, 0, x)
