"""Batch normalisation."""

from __future__ import annotations

import math
from typing import Any, ClassVar

import numpy as np

from flowlayers.compiler.differentiate import grouped
from flowlayers.layers import validation
from flowlayers.layers.call import Call
from flowlayers.layers.elementwise import per_channel
from flowlayers.layers.layer import Layer, Learned, register
from flowlayers.layers.parameter import Constant, Slot
from flowlayers.tensor.shapes import Shape
from flowlayers.tensor.tensor import Tensor

_SAMPLE_SHARE = 8
"""The mean of an eighth of any data lies within √7 standard deviations of the mean of all."""
_LEAST_PIXELS = 128


@register
class BatchNorm(Layer):
    """(x - mean) / √(variance + epsilon)·weight + bias, for each channel of (N, C, ...).

    Training takes the batch's mean and biased variance, and moves `running_mean` and `running_var` (unbiased) a share
    `momentum` of the way to them. Other phases, and a frozen layer, take the running ones. `running` overrides that.
    With `debiased` they are weighted means of the batches alone, with no trace of their starting values; the sum of
    the weights is kept in `running_count`.

    Ranks that share a batch use the statistics of all of it, or with `per_rank` each those of its own share.
    """

    momentum: float = 0.1
    epsilon: float = 1e-5
    running: bool | None = None
    weight: Learned = True
    bias: Learned = True
    debiased: bool = False
    per_rank: bool = False

    optional: ClassVar[tuple[str, ...]] = ("weight", "bias")
    separable: ClassVar[tuple[int, ...]] = (0, 1)

    def shape(self, x: Shape) -> Shape:
        validation.require(0 <= self.momentum <= 1, f"momentum must be from 0 to 1, but is {self.momentum}")
        validation.require(self.epsilon > 0, f"epsilon must be above 0, but is {self.epsilon}")
        return x

    def slots(self, x: Shape) -> dict[str, Slot]:
        size = (validation.channels(x),)
        return {
            "weight": Slot(size, Constant(1)),
            "bias": Slot(size, Constant(0)),
            "running_mean": Slot(size, Constant(0), learned=False),
            "running_var": Slot(size, Constant(1), learned=False),
            **({"running_count": Slot((1,), Constant(0), learned=False)} if self.debiased else {}),
        }

    def forward(self, call: Call, x: Tensor, **parameters: Tensor) -> Tensor:
        values = {name: per_channel(each, x) for name, each in parameters.items()}
        mean, variance = self._batch_statistics(call, x, values) if self._uses_batch(call) else _running(values)
        inverse = 1 / np.sqrt(variance + self.epsilon)
        call.saved.update(mean=mean, inverse=inverse, gain=inverse * values.get("weight", 1))
        y = (x - mean) * call.saved["gain"] + values.get("bias", 0)
        if not self._uses_batch(call):
            return y
        # The derived gradient goes back through the sample's mean too, with more passes over x and more messages.
        arguments = [x, *(parameters[name] for name in ("weight", "bias") if name in parameters)]
        (y,) = grouped("BatchNorm", [y], arguments, lambda _, arriving: self._gradients(call, arriving[0], x))
        return y

    def curvature(self, call: Call, h: Tensor, x: Tensor, **parameters: Tensor) -> list[Tensor]:
        """On a batch of m, ∂yᵢ/∂xⱼ = gain·(δᵢⱼ - (1 + zᵢzⱼ) / m), where z is x normalised."""
        z, count = (x - call.saved["mean"]) * call.saved["inverse"], self._count(call, x)
        total, first, second = _sums(h, h * z, h * z * z)
        learned = self._learned(second, total)
        if self._uses_batch(call):
            total, first, second = self._totals(call, total, first, second)
            h = h * (1 - 2 * (1 + z * z) / count) + (total + z * (2 * first + z * second)) / count**2
        return [h * call.saved["gain"] ** 2, *learned]

    def _gradients(self, call: Call, dy: Tensor, x: Tensor) -> list[Tensor]:
        centred, inverse, count = x - call.saved["mean"], call.saved["inverse"], self._count(call, x)
        total, moment = _sums(dy, dy * centred)
        learned = self._learned(moment * inverse, total)
        total, moment = self._totals(call, total, moment)
        return [
            (dy - total * (1 / count) - centred * (moment * inverse * inverse * (1 / count))) * call.saved["gain"],
            *learned,
        ]

    def _batch_statistics(self, call: Call, x: Tensor, values: dict[str, Any]) -> tuple[Any, Any]:
        """The mean and the biased variance. In training, the running ones among the `values` move towards them."""
        mean, variance = _moments(x)
        if call.shares_batch and not self.per_rank:
            own, (mean,) = mean, _averaged(call, x, mean)
            (variance,) = _averaged(call, x, variance + (own - mean) ** 2)
        if call.training and not self.frozen:
            count = self._count(call, x)
            targets = [mean, variance * (count / max(1, count - 1))]
            if call.shares_batch and self.per_rank:
                targets = _averaged(call, x, *targets)
            share = self.momentum
            if self.debiased:
                values["running_count"][:] = (1 - self.momentum) * values["running_count"] + 1
                share = 1 / values["running_count"]
            for old, new in zip(_running(values), targets, strict=True):
                old[:] = np.where(np.isfinite(new), old + share * (new - old), old)  # One bad batch must not ruin it.
        return mean, variance

    def _count(self, call: Call, x: Tensor) -> int:
        """The values of one channel from which its statistics come."""
        return math.prod(x.shape[2:]) * (x.shape[0] if self.per_rank else call.records(x))

    def _totals(self, call: Call, *sums: Tensor) -> list[Tensor]:
        return list(sums) if self.per_rank else call.total(*sums)

    def _uses_batch(self, call: Call) -> bool:
        return call.training and not self.frozen if self.running is None else not self.running

    def _learned(self, weight: Tensor, bias: Tensor) -> list[Tensor]:
        return [gradient.reshape(-1) for gradient, used in ((weight, self.weight), (bias, self.bias)) if used]


def _running(values: dict[str, Any]) -> tuple[Any, Any]:
    return values["running_mean"], values["running_var"]


def _sums(*values: Tensor) -> list[Any]:
    return [x.sum([axis for axis in range(x.ndim) if axis != 1], keepdims=True) for x in values]


def _averaged(call: Call, x: Tensor, *values: Any) -> list[Any]:
    """Means over the ranks, each weighted by its share `x` of the batch."""
    return call.total(*(value * (x.shape[0] / call.records(x)) for value in values))


def _moments(x: Tensor) -> tuple[Any, Any]:
    """The mean and the biased variance of each channel.

    Those of large images are found image by image, while each is in the cache, and then combined.
    """
    pixels = list(range(2, x.ndim))
    if len(x) == 1 or math.prod(x.shape[2:]) < _LEAST_PIXELS:
        return _moments_over(x, [0, *pixels])
    means, variances = _moments_over(x, pixels)
    mean = means.mean(0, keepdims=True)
    return mean, (variances + (means - mean) ** 2).mean(0, keepdims=True)


def _moments_over(x: Tensor, axes: list[int]) -> tuple[Any, Any]:
    """In little more than one pass.

    Values are measured from the mean of a sample, so that a large mean does not cancel the variance.
    """
    sample = x
    for axis in axes:
        if sample.size * _SAMPLE_SHARE >= 2 * x.size:
            sample = sample.along(axis, 0, -(-sample.shape[axis] * x.size // (sample.size * _SAMPLE_SHARE)))
    centre = sample.mean(axes, keepdims=True)
    shifted = x - centre
    sums = [each.sum(axes, keepdims=True) for each in (shifted, shifted * shifted)]
    first, second = (total / (x.size // centre.size) for total in sums)
    return centre + first, np.maximum(second - first * first, 0)
