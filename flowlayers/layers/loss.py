"""The base of the loss layers."""

from __future__ import annotations

from dataclasses import KW_ONLY
from typing import Any, ClassVar, Literal

import numpy as np

from flowlayers.layers.call import Call
from flowlayers.layers.layer import Layer
from flowlayers.tensor.tensor import Tensor

Normalization = Literal["valid", "all", "batch", "none"]
"""What a summed loss is divided by: the terms that are not ignored, all terms, the batch size, or 1."""


class Loss(Layer):
    """A scalar that training lowers. A net's loss is the sum of its Loss layers, each times its `scale`.

    One with a scale of 0 is only watched, and reports what it would be as `<name>.unscaled`.
    """

    _: KW_ONLY
    scale: float = 1.0

    takes: ClassVar[tuple[int, int | None]] = (2, 2)

    def value(self, call: Call, *inputs: Any, **_: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} has no value method")

    def gradient(self, call: Call, *inputs: Any, **_: Any) -> list[Any]:
        """The derivative of `value` for each input; None, or nothing at the end, for one that has none."""
        raise NotImplementedError(f"{type(self).__name__} has no gradient method")

    def hessian(self, call: Call, *inputs: Any, **_: Any) -> list[Any]:
        """The second derivative of `value` in each single element, which seeds the curvature pass."""
        return super().curvature(call, None)

    def forward(self, call: Call, *inputs: Tensor) -> Tensor:
        value = self.value(call, *inputs)
        if self.scale == 0:
            # The ranks' values add up, whereas their reports are averaged.
            call.report("unscaled", value * (call.portion.whole / call.portion.size) if call.portion else value)
        return value * self.scale

    def backward(self, call: Call, dy: Tensor, *inputs: Tensor) -> list[Tensor]:
        return self._scaled(self.gradient(call, *inputs), dy)

    def curvature(self, call: Call, h: Tensor, *inputs: Tensor) -> list[Tensor]:
        return self._scaled(self.hessian(call, *inputs), h)

    def _scaled(self, derivatives: Any, upstream: Tensor) -> list[Any]:
        # Iterating over a lone tensor would take its rows for the inputs' derivatives.
        listed = [derivatives] if isinstance(derivatives, Tensor | None) else derivatives
        return [None if derivative is None else derivative * (upstream * self.scale) for derivative in listed]


def divisor(call: Call, normalization: Normalization, valid: Any) -> Any:
    """Over all ranks. `valid` is 1 for each term that counts, and 0 for each that is ignored."""
    if normalization == "valid" and valid.step != "constant":
        count: Any = call.total(valid.sum())[0]
        return np.maximum(count, 1)
    records = call.records(valid)
    return {"batch": records, "none": 1}.get(normalization, valid.size // valid.shape[0] * records)
