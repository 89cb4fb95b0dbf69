"""The elementwise functions, each with its meaning in NumPy, its derivatives, and its form in simpler functions."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from flowlayers.tensor.graph import Op
from flowlayers.tensor.shapes import BOOL, FLOAT, INT, Shape

Rule = Callable[..., Any]


@dataclass(frozen=True)
class Function:
    """`slopes` has a rule for each argument: rule(g, y, *arguments) is g times the derivative of the result y.

    A function with no `slopes` passes no gradient. One with a `definition` has no instruction in the kernels, and is
    replaced by that. Where `dtype` is None, the result has the type of the last argument.
    """

    meaning: Rule
    slopes: tuple[Rule | None, ...] = ()
    definition: Rule | None = None
    dtype: np.dtype | None = None


def _chain(g: Any, slope: Any) -> Any:
    """g·slope, but 0 where g is 0 even if the slope is not finite, as in a branch that np.where did not take."""
    return g.elementwise("chain", slope)


def _chain_definition(g: Any, slope: Any) -> Any:
    is_plain = g.constant_value or slope.constant_value is not None
    return g * slope if is_plain else np.where(g == 0, 0, g * slope)


def _sigmoid(x: Any) -> Any:
    return 1 / (1 + np.exp(-x))


def _share_of_maximum(g: Any, own: Any, other: Any) -> Any:
    return np.where(own > other, g, np.where(own == other, g * 0.5, 0))


def _power(x: Any, exponent: Any) -> Any:
    if exponent.constant_value is not None and abs(exponent.constant_value) <= 2**24:
        return _constant_power(x, exponent.constant_value)
    is_whole, is_odd = np.floor(exponent) == exponent, np.floor(exponent / 2) * 2 != exponent
    size = np.where((exponent == 0) | (abs(x) == 1), 1, np.exp(exponent * np.log(abs(x))))
    return np.where(x < 0, np.where(is_whole, np.where(is_odd, -size, size), np.nan), size)


def _constant_power(x: Any, exponent: float) -> Any:
    """Whole exponents take multiplications, and LRN's usual 3/4 takes square roots."""
    if exponent < 0:
        return 1 / _constant_power(x, -exponent)
    if exponent in (0, 1):
        return x if exponent else np.ones_like(x)
    if exponent == int(exponent):
        root = _constant_power(x, exponent // 2)
        return root * root * x if exponent % 2 else root * root
    if exponent in (0.5, 0.75):
        root = np.sqrt(x)
        return root if exponent == 0.5 else root * np.sqrt(root)
    return np.exp(exponent * np.log(x))


def _power_by_base(g: Any, y: Any, x: Any, exponent: Any) -> Any:
    number = exponent.constant_value
    if number is None:
        return _chain(g, _chain(exponent, x ** (exponent - 1)))
    if number < 0:
        return _chain(g, number * y / x)
    return _chain(g, number * x ** (number - 1)) if number else np.zeros_like(g)


def _log1p(x: Any) -> Any:
    rounded = 1 + x
    return np.log(rounded) + np.where(abs(x) < 1, np.where(x > -0.5, (x - (rounded - 1)) / rounded, 0), 0)


def _expm1(x: Any) -> Any:
    half = np.tanh(x / 2)
    return np.where(abs(x) < 1, 2 * half / (1 - half), np.exp(x) - 1)


_ERF_NUMERATOR = (1.128379148, 0.1896658906, 0.05266797021, 0.003738309964, 0.0002850620373, 2.066488142e-06)
_ERF_DENOMINATOR = (1.0, 0.5014198008, 0.1138185822, 0.01491420303, 0.001157368709, 3.827016874e-05)


def _erf(x: Any) -> Any:
    """x·P(x²) / Q(x²), within 4e-7 in float32. It is a minimax fit up to 3.9, beyond which it passes 1 and is held."""

    def held(value: Any, bound: float) -> Any:
        value = np.where(value > bound, bound, value)
        return np.where(value < -bound, -bound, value)

    x = held(x, 8)
    square = x * x
    above, below = (
        functools.reduce(lambda total, k: total * square + k, reversed(each))
        for each in (_ERF_NUMERATOR, _ERF_DENOMINATOR)
    )
    return held(x * above / below, 1)


def _logaddexp(a: Any, b: Any) -> Any:
    return np.maximum(a, b) + _log1p(np.exp(np.where(a == b, 0, -abs(a - b))))


FUNCTIONS: dict[str, Function] = {
    "add": Function(np.add, (lambda g, *_: g, lambda g, *_: g)),
    "subtract": Function(np.subtract, (lambda g, *_: g, lambda g, *_: -g)),
    "multiply": Function(np.multiply, (lambda g, y, a, b: _chain(g, b), lambda g, y, a, b: _chain(g, a))),
    "divide": Function(np.divide, (lambda g, y, a, b: _chain(g, 1 / b), lambda g, y, a, b: _chain(g, -y * (1 / b)))),
    "chain": Function(
        lambda g, slope: np.where(g == 0, 0, g * slope),
        (lambda g, y, a, b: _chain(g, b), lambda g, y, a, b: _chain(g, a)),
        _chain_definition,
    ),
    "negative": Function(np.negative, (lambda g, *_: -g,)),
    "absolute": Function(np.absolute, (lambda g, y, x: _chain(g, np.sign(x)),)),
    "maximum": Function(
        np.maximum, (lambda g, y, a, b: _share_of_maximum(g, a, b), lambda g, y, a, b: _share_of_maximum(g, b, a))
    ),
    "minimum": Function(
        np.minimum, (lambda g, y, a, b: _share_of_maximum(g, b, a), lambda g, y, a, b: _share_of_maximum(g, a, b))
    ),
    # The derivatives of relu, tanh and sigmoid read the result, so that the argument need not be kept.
    "relu": Function(lambda x: np.maximum(x, 0), (lambda g, y, x: np.where(y > 0, g, 0),)),
    "tanh": Function(np.tanh, (lambda g, y, x: _chain(g, 1 - y * y),)),
    "sigmoid": Function(_sigmoid, (lambda g, y, x: _chain(g, y * (1 - y)),), _sigmoid),
    "sqrt": Function(np.sqrt, (lambda g, y, x: _chain(g, 0.5 / y),)),
    "exp": Function(np.exp, (lambda g, y, x: _chain(g, y),)),
    "log": Function(np.log, (lambda g, y, x: _chain(g, 1 / x),)),
    "expm1": Function(np.expm1, (lambda g, y, x: _chain(g, np.exp(x)),), _expm1),
    "log1p": Function(np.log1p, (lambda g, y, x: _chain(g, 1 / (1 + x)),), _log1p),
    "erf": Function(
        np.vectorize(math.erf, [float]), (lambda g, y, x: _chain(g, 2 / math.sqrt(math.pi) * np.exp(-x * x)),), _erf
    ),
    "logaddexp": Function(
        np.logaddexp,
        (
            lambda g, y, a, b: _chain(g, (a - b).elementwise("sigmoid")),
            lambda g, y, a, b: _chain(g, (b - a).elementwise("sigmoid")),
        ),
        _logaddexp,
    ),
    "power": Function(
        np.power, (_power_by_base, lambda g, y, x, _: _chain(g, np.where(x == 0, 0, y * np.log(x)))), _power
    ),
    "where": Function(
        np.where, (None, lambda g, y, test, *_: np.where(test, g, 0), lambda g, y, test, *_: np.where(test, 0, g))
    ),
    "floor": Function(np.floor),
    "floor_divide": Function(np.floor_divide),
    **{name: Function(getattr(np, name), dtype=BOOL) for name in ("less", "less_equal", "equal", "not_equal")},
    **{name: Function(getattr(np, name)) for name in ("bitwise_and", "bitwise_or", "bitwise_xor", "invert")},
    "right_shift": Function(np.right_shift),
    "to_float": Function(lambda x: np.asarray(x, float), dtype=FLOAT),
    "to_int": Function(lambda x: np.asarray(x).astype(INT), dtype=INT),
}


@dataclass(frozen=True)
class Elementwise(Op):
    """One of the FUNCTIONS, on inputs that are broadcast against each other. Their types agree, a condition aside."""

    name: str

    is_elementwise = True

    def shape(self, *shapes: Shape) -> Shape:
        distinct = set(shapes) - {()}
        return np.broadcast_shapes(*shapes) if len(distinct) > 1 else next(iter(distinct), ())

    def dtype(self, *dtypes: np.dtype) -> np.dtype:
        stated = FUNCTIONS[self.name].dtype
        return dtypes[-1] if stated is None else stated

    def evaluate(self, *arrays: np.ndarray) -> np.ndarray:
        return np.asarray(FUNCTIONS[self.name].meaning(*arrays))

    def slope(self, position: int) -> Rule | None:
        """The rule for the argument at `position`, or None if no gradient passes to it."""
        slopes = FUNCTIONS[self.name].slopes
        return slopes[position] if slopes else None

    def __str__(self) -> str:
        return self.name


elementwise_op = functools.cache(Elementwise)
