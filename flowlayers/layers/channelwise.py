"""Elementwise layers that learn a number for each channel."""

from __future__ import annotations

from dataclasses import KW_ONLY
from typing import Any, ClassVar

import numpy as np

from flowlayers.layers import validation
from flowlayers.layers.elementwise import Elementwise
from flowlayers.layers.layer import Learned, register
from flowlayers.layers.parameter import Constant, Slot
from flowlayers.tensor.shapes import Shape


class _Affine(Elementwise):
    """The parameters span `axes` axes from `axis` on: by default the channels. 0 is one number, and -1 all the rest."""

    _: KW_ONLY
    axis: int = 1
    axes: int = 1

    def aligned(self, shape: Shape, axes: int) -> Shape:
        first = self.axis % axes if shape else 0
        return (*(1,) * first, *shape, *(1,) * (axes - first - len(shape)))

    def _spanned(self, x: Shape) -> Shape:
        rest = x[validation.axis_of(x, self.axis) :] if self.axes else ()
        validation.require(
            validation.whole("axes", self.axes, -1) <= len(rest), f"has no {self.axes} axes from {self.axis} on"
        )
        return rest if self.axes == -1 else rest[: self.axes]


@register
class Bias(_Affine):
    """x + bias[c]."""

    bias: Learned = True

    optional: ClassVar[tuple[str, ...]] = ()

    def slots(self, x: Shape) -> dict[str, Slot]:
        return {"bias": Slot(self._spanned(x), Constant(0))}

    def value(self, x: Any, bias: Any) -> Any:
        return x + bias


@register
class Scale(_Affine):
    """x·weight[c], plus bias[c] if there is one."""

    weight: Learned = True
    bias: Learned = False

    def slots(self, x: Shape) -> dict[str, Slot]:
        size = self._spanned(x)
        return {"weight": Slot(size, Constant(1)), "bias": Slot(size, Constant(0))}

    def value(self, x: Any, weight: Any, bias: Any = 0) -> Any:
        return x * weight + bias


@register
class PReLU(Elementwise):
    """x where it is positive, else weight[c]·x. With `shared`, all channels have one slope."""

    shared: bool = False
    weight: Learned = True

    def slots(self, x: Shape) -> dict[str, Slot]:
        count = validation.channels(x)
        return {"weight": Slot((1 if self.shared else count,), Constant(0.25))}

    def value(self, x: Any, weight: Any) -> Any:
        return np.where(x > 0, x, weight * x)
