"""Normalisation within each record, which is the same in training and in prediction."""

from __future__ import annotations

import math
from typing import ClassVar

import numpy as np

from flowlayers.layers import validation
from flowlayers.layers.call import Call
from flowlayers.layers.layer import Layer, Learned, register
from flowlayers.layers.parameter import Constant, Slot
from flowlayers.tensor.shapes import Shape
from flowlayers.tensor.tensor import Tensor


class _Normalisation(Layer):
    """The base for layers that bring groups of a record's values to unit size, and then scale and shift them."""

    optional: ClassVar[tuple[str, ...]] = ("weight", "bias")
    separable: ClassVar[tuple[int, ...]] = (0,)
    _centres: ClassVar[bool] = True

    def shape(self, x: Shape) -> Shape:
        validation.positive("epsilon", self.epsilon)  # type: ignore[attr-defined]
        self._groups(x)
        return x

    def slots(self, x: Shape) -> dict[str, Slot]:
        size = tuple(x[axis] for axis in self._learned_axes(x))
        return {"weight": Slot(size, Constant(1)), **({"bias": Slot(size, Constant(0))} if self._centres else {})}

    def forward(self, call: Call, x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None) -> Tensor:
        shape, axes = self._groups(x.shape)
        values = x.astype(float).reshape(shape)
        if self._centres:
            values = values - values.mean(axes, keepdims=True)
        inverse = 1 / np.sqrt((values * values).mean(axes, keepdims=True) + self.epsilon)  # type: ignore[attr-defined]
        call.saved.update(normal=values * inverse, inverse=inverse)
        y = call.saved["normal"].reshape(x.shape)
        y = y if weight is None else y * weight.reshape(self._aligned(x.shape))
        return y if bias is None else y + bias.reshape(self._aligned(x.shape))

    def curvature(self, call: Call, h: Tensor, x: Tensor, **parameters: Tensor) -> list[Tensor]:
        """In a group of m, ∂zᵢ/∂xⱼ = inverse·(δᵢⱼ - (c + zᵢzⱼ) / m). z is x normalised, and c is 1 if it is centred."""
        (shape, axes), aligned = self._groups(x.shape), self._aligned(x.shape)
        z, centres, count = call.saved["normal"], float(self._centres), math.prod(shape[axis] for axis in axes)
        terms = {"weight": h * (z * z).reshape(x.shape), "bias": h}
        learned = [terms[name].sum_to(aligned).reshape(values.shape) for name, values in parameters.items()]
        h = (h * parameters["weight"].reshape(aligned) ** 2 if "weight" in parameters else h).reshape(shape)
        total, first, second = (each.sum(axes, keepdims=True) for each in (h, h * z, h * z * z))
        h = h * (1 - 2 * (centres + z * z) / count) + (centres * (total + 2 * z * first) + z * z * second) / count**2
        return [(h * call.saved["inverse"] ** 2).reshape(x.shape), *learned]

    def _learned_axes(self, x: Shape) -> Shape:
        """The axes of x that the weight and the bias span."""
        first = validation.axis_of(x, self.axis)  # type: ignore[attr-defined]
        count = validation.whole("axes", self.axes, -1)  # type: ignore[attr-defined]
        validation.require(first > 0, "normalises each record alone, so axis cannot be that of the batch")
        validation.require(count != 0, "axes must be 1 or more, or -1 for all the rest")
        validation.require(first + count <= len(x), f"has no {count} axes from {first} on")
        return tuple(range(first, len(x) if count == -1 else first + count))

    def _groups(self, x: Shape) -> tuple[Shape, Shape]:
        """A shape for x, and the axes of that shape along which one group lies."""
        return x, self._learned_axes(x)

    def _aligned(self, x: Shape) -> Shape:
        axes = self._learned_axes(x)
        return tuple(size if axis in axes else 1 for axis, size in enumerate(x))[axes[0] :]


@register
class LayerNorm(_Normalisation):
    """(x - mean) / √(variance + epsilon)·weight + bias, over `axes` axes from `axis` on; -1 takes all the rest.

    The weight and the bias span the same axes. On images, `axis=1` normalises the channels of each pixel.
    """

    epsilon: float = 1e-5
    axis: int = -1
    axes: int = 1
    weight: Learned = True
    bias: Learned = True


@register
class RMSNorm(_Normalisation):
    """x / √(mean x² + epsilon)·weight, over `axes` axes from `axis` on; -1 takes all the rest."""

    epsilon: float = 1e-6
    axis: int = -1
    axes: int = 1
    weight: Learned = True

    _centres: ClassVar[bool] = False


@register
class GroupNorm(_Normalisation):
    """(x - mean) / √(variance + epsilon)·weight[c] + bias[c], for (N, C, ...).

    The statistics are those of all the values in each of `groups` runs of channels. With as many groups as channels,
    this is instance normalisation.
    """

    groups: int
    epsilon: float = 1e-5
    weight: Learned = True
    bias: Learned = True

    def _learned_axes(self, x: Shape) -> Shape:
        return (1,)

    def _groups(self, x: Shape) -> tuple[Shape, Shape]:
        channels, groups = validation.channels(x), validation.whole("groups", self.groups)
        validation.require(channels % groups == 0, f"cannot cut {channels} channels into {groups} equal groups")
        return (x[0], groups, channels // groups, *x[2:]), tuple(range(2, len(x) + 1))
