"""The base of the loss layers."""

from __future__ import annotations

import functools
from dataclasses import KW_ONLY
from typing import Any, ClassVar, Literal

import numpy as np

from flowlayers.compiler.differentiate import NoCurvature, diagonal_slope
from flowlayers.layers.call import Call, repeated
from flowlayers.layers.layer import Layer, as_list, derivative_of, derive, formula_behind, overrides
from flowlayers.tensor.tensor import Tensor, full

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
        """The derivative of `value` for each input; None, or nothing at the end, for one that has none.

        By default it is derived from `value`.
        """
        value = functools.partial(formula_behind(self, "value", "gradient"), self, repeated(call))
        return derive(value, "backward", full((), 1), inputs, _)

    def hessian(self, call: Call, *inputs: Any, **_: Any) -> list[Any]:
        """The second derivative of `value` in each single element, which seeds the curvature pass.

        By default it is derived, if each element of the gradient depends on that element of the input alone.
        """
        gradients = derivative_of(self, "value", "gradient")(self, call, *inputs, **_)
        pairs = zip(as_list(gradients), [*inputs, *_.values()], strict=False)
        return [None if gradient is None else diagonal_slope(gradient, x) for gradient, x in pairs]

    def forward(self, call: Call, *inputs: Tensor, **parameters: Tensor) -> Tensor:
        value = self.value(call, *inputs, **parameters)
        if self.scale == 0:
            # The ranks' values add up, whereas their reports are averaged.
            share = call.rank_slice
            call.report("unscaled", value * (share.whole / share.size) if share else value)
        return value * float(self.scale)

    def backward(self, call: Call, dy: Tensor, *inputs: Tensor, **parameters: Tensor) -> list[Tensor]:
        if (gradient := derivative_of(self, "value", "gradient")) is Loss.gradient:
            return super().backward(call, dy, *inputs, **parameters)
        return self._scaled(gradient(self, call, *inputs, **parameters), dy)

    def curvature(self, call: Call, h: Tensor, *inputs: Tensor, **parameters: Tensor) -> list[Tensor]:
        hessian = derivative_of(self, "value", "hessian")
        if hessian is Loss.hessian and (overrides(self, "forward") or overrides(self, "backward")):
            raise NoCurvature("has its own forward or backward but no hessian method, which LevenbergMarquardt needs")
        return self._scaled(hessian(self, call, *inputs, **parameters), h)

    def _scaled(self, derivatives: Any, upstream: Tensor) -> list[Any]:
        return [
            None if derivative is None else derivative * (upstream * self.scale) for derivative in as_list(derivatives)
        ]


def counted(targets: Any, ignore_label: int | None) -> Any:
    """1 for each target that counts, and 0 for each that is ignored."""
    return np.ones_like(targets, float) if ignore_label is None else np.where(targets == ignore_label, 0, 1)


def divisor(call: Call, normalization: Normalization, valid: Any) -> Any:
    """Over all ranks. `valid` is 1 for each term that counts, and 0 for each that is ignored."""
    if normalization == "valid" and valid.constant_value is None:
        return np.maximum(call.total(valid.sum())[0], 1)
    records = call.records(valid)
    return {"batch": records, "none": 1}.get(normalization, valid.size // valid.shape[0] * records)
