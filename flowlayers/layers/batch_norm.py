"""Batch normalisation."""

from __future__ import annotations

import math
from typing import Any, ClassVar

import numpy as np

from flowlayers.layers import checks
from flowlayers.layers.call import Call
from flowlayers.layers.elementwise import per_channel
from flowlayers.layers.initializers import Constant, Slot
from flowlayers.layers.layer import Layer, Learned, register
from flowlayers.tensor.shapes import Shape
from flowlayers.tensor.tensor import Tensor

_OUTLIER_DEVIATIONS = 5
"""Measured from this many standard deviations off the mean, the variance still has five good digits."""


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
        checks.require(0 <= self.momentum <= 1, f"momentum must be from 0 to 1, but is {self.momentum}")
        checks.require(self.epsilon > 0, f"epsilon must be above 0, but is {self.epsilon}")
        return x

    def slots(self, x: Shape) -> dict[str, Slot]:
        size = (checks.channels(x),)
        return {
            "weight": Slot(size, Constant(1)),
            "bias": Slot(size, Constant(0)),
            "running_mean": Slot(size, Constant(0), learned=False),
            "running_var": Slot(size, Constant(1), learned=False),
            **({"running_count": Slot((1,), Constant(0), learned=False)} if self.debiased else {}),
        }

    def forward(self, call: Call, x: Tensor, **parameters: Tensor) -> Tensor:
        values: dict[str, Any] = {name: per_channel(each, x) for name, each in parameters.items()}
        mean, variance = values["running_mean"], values["running_var"]
        if self._uses_batch(call):
            running, count = (mean, variance), self._count(call, x)
            mean, variance = _moments(x)
            if call.shares_batch and not self.per_rank:
                own, (mean,) = mean, _averaged(call, x, mean)
                (variance,) = _averaged(call, x, variance + (own - mean) ** 2)
            if call.training and not self.frozen:
                targets = [mean, variance * (count / max(1, count - 1))]
                if call.shares_batch and self.per_rank:
                    targets = _averaged(call, x, *targets)
                pairs = zip(running, targets, strict=True)
                share = self._advance(values["running_count"]) if self.debiased else self.momentum
                # One bad batch must not spoil them for good.
                moved = ((old, np.where(abs(new) < np.inf, old + share * (new - old), old)) for old, new in pairs)
                call.program.assign(*moved)
        inverse = 1 / np.sqrt(variance + self.epsilon)
        call.saved.update(mean=mean, inverse=inverse, gain=inverse * values.get("weight", 1))
        return (x - mean) * call.saved["gain"] + values.get("bias", 0)

    def backward(self, call: Call, dy: Tensor, x: Tensor, **parameters: Tensor) -> list[Tensor]:
        centred, inverse, count = x - call.saved["mean"], call.saved["inverse"], self._count(call, x)
        total, moment = _sums(dy, dy * centred)
        learned = self._learned(moment * inverse, total)
        if self._uses_batch(call):
            total, moment = self._totals(call, total, moment)
            dy = dy - total * (1 / count) - centred * (moment * inverse * inverse * (1 / count))
        return [dy * call.saved["gain"], *learned]

    def curvature(self, call: Call, h: Tensor, x: Tensor, **parameters: Tensor) -> list[Tensor]:
        """On a batch of m, ∂yᵢ/∂xⱼ = gain·(δᵢⱼ - (1 + zᵢzⱼ) / m), where z is x normalised."""
        z, count = (x - call.saved["mean"]) * call.saved["inverse"], self._count(call, x)
        total, first, second = _sums(h, h * z, h * z * z)
        learned = self._learned(second, total)
        if self._uses_batch(call):
            total, first, second = self._totals(call, total, first, second)
            h = h * (1 - 2 * (1 + z * z) / count) + (total + z * (2 * first + z * second)) / count**2
        return [h * call.saved["gain"] ** 2, *learned]

    def _count(self, call: Call, x: Tensor) -> int:
        """The values of one channel from which its statistics come."""
        return math.prod(x.shape[2:]) * (x.shape[0] if self.per_rank else call.records(x))

    def _totals(self, call: Call, *sums: Tensor) -> list[Tensor]:
        return list(sums) if self.per_rank else call.total(*sums)

    def _advance(self, count: Tensor) -> Tensor:
        """Counts one more batch, and returns its share of the running values."""
        count[:] = (1 - self.momentum) * count + 1
        return 1 / count

    def _uses_batch(self, call: Call) -> bool:
        return call.training and not self.frozen if self.running is None else not self.running

    def _learned(self, weight: Tensor, bias: Tensor) -> list[Tensor]:
        return [gradient.reshape(-1) for gradient, used in ((weight, self.weight), (bias, self.bias)) if used]


def _sums(*values: Tensor) -> list[Tensor]:
    return values[0].program.reduce("add", values, [axis for axis in range(values[0].ndim) if axis != 1])


def _averaged(call: Call, x: Tensor, *values: Any) -> list[Any]:
    """Means over the ranks, each weighted by its share `x` of the batch."""
    return call.total(*(value * (x.shape[0] / call.records(x)) for value in values))


def _moments(x: Tensor) -> tuple[Any, Any]:
    """The mean and the biased variance of each channel, in one pass.

    Values are measured from a sample of the channel, so that a large mean does not cancel the variance. That fails if
    the sample is an outlier, so the same pass also measures them from a spare one, in another record, row and column.
    """
    centre = x[(slice(1), slice(None), *(slice(size // 2, size // 2 + 1) for size in x.shape[2:]))]
    spare = x[(slice(-1, None), slice(None), *(slice(size // 4, size // 4 + 1) for size in x.shape[2:]))]
    shifted, spare_shifted = x - centre, x - spare
    totals: list[Any] = _sums(shifted, shifted * shifted, spare_shifted, spare_shifted * spare_shifted)
    first, second, spare_first, spare_second = (total * (x.shape[1] / x.size) for total in totals)
    variance = second - first * first
    is_outlier = (first * first > _OUTLIER_DEVIATIONS**2 * variance) & (spare_second < second)
    mean = np.where(is_outlier, spare + spare_first, centre + first)
    return mean, np.maximum(np.where(is_outlier, spare_second - spare_first * spare_first, variance), 0)
