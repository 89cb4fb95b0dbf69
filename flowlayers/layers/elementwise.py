"""The base for layers that are one scalar formula."""

from __future__ import annotations

import functools
from typing import Any, ClassVar

import numpy as np

from flowlayers.layers import validation
from flowlayers.layers.call import Call
from flowlayers.layers.layer import Layer, as_list, derive, formula_behind, overrides, parameter_fields
from flowlayers.layers.parameter import Constant, Slot
from flowlayers.tensor.shapes import Shape
from flowlayers.tensor.tensor import Tensor


class Elementwise(Layer):
    """y = value(x), written with NumPy's operators and functions, which are compiled for each back end.

    Each field of type Parameter is learned per channel, starts at 1 unless it has an initializer, and is passed to
    `value` by name.
    """

    separable: ClassVar[tuple[int, ...]] = (0, 1)

    def value(self, x: Any, *_: Any, **parameters: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} has no value method")

    def derivative(self, x: Any, y: Any, *_: Any, **parameters: Any) -> Any:
        """dy/dx, or None for no gradient. With parameters: a tuple of that and the derivative for each.

        By default it is derived from `value`.
        """
        value, positional = functools.partial(formula_behind(self, "value", "derivative"), self), _
        inputs = [None if each is None else np.broadcast_to(each, x.shape) for each in (x, *positional)]
        named = {name: np.broadcast_to(each, x.shape) for name, each in parameters.items()}
        slopes = derive(value, "backward", np.ones_like(x), inputs, named)
        return tuple(slopes) if slopes[1:] else slopes[0]

    def shape(self, *shapes: Any, **_: Any) -> Any:
        return shapes[0]

    def slots(self, x: Shape) -> dict[str, Slot]:
        return {name: Slot((validation.channels(x),), Constant(1)) for name in parameter_fields(self)}

    def aligned(self, shape: Shape, axes: int) -> Shape:
        """The shape in which a parameter of `shape` is broadcast against an input with so many axes."""
        return (1, *shape, *(1,) * (axes - 1 - len(shape)))

    def forward(self, call: Call, x: Tensor, **parameters: Tensor) -> Tensor:
        return self.value(x, **self._spread(parameters, x))

    def _spread(self, parameters: dict[str, Tensor], x: Tensor) -> dict[str, Tensor]:
        return {name: values.reshape(*self.aligned(values.shape, x.ndim)) for name, values in parameters.items()}

    def backward(self, call: Call, dy: Tensor, x: Tensor, **parameters: Tensor) -> list[Tensor | None]:
        if overrides(self, "derivative"):
            return self._chain(call, dy, x, parameters, power=1)
        return as_list(super().backward(call, dy, x, **parameters))

    def curvature(self, call: Call, h: Tensor, x: Tensor, **parameters: Tensor) -> list[Tensor | None]:
        if overrides(self, "derivative"):
            return self._chain(call, h, x, parameters, power=2)
        return as_list(super().curvature(call, h, x, **parameters))

    def _chain(self, call: Call, dy: Tensor, x: Tensor, parameters: dict[str, Tensor], power: int) -> list[Any]:
        spread = self._spread(parameters, x)
        slopes = self.derivative(x, call.output, **spread)
        dx, *rest = slopes if isinstance(slopes, tuple | list) else (slopes,)
        validation.require(len(rest) >= len(spread), "derivative must return dy/dx and then one for each parameter")
        pairs = zip(rest, spread.values(), parameters.values(), strict=False)
        learned = [
            None if slope is None else (dy * slope**power).sum_to(wide.shape).reshape(*own.shape)
            for slope, wide, own in pairs
        ]
        return [None if dx is None else dy * dx**power, *learned]


def per_channel(values: Tensor, like: Tensor) -> Tensor:
    """(C,) as (1, C, 1, ...), to broadcast against `like`."""
    return values.reshape(1, -1, *(1,) * (like.ndim - 2))
