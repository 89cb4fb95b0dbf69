"""Arithmetic, comparisons, casts and activations."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from flowlayers.layers import validation
from flowlayers.onnx_import.graph import TYPES
from flowlayers.onnx_import.operators.table import Context, Flag, operator
from flowlayers.onnx_import.operators.values import Value, is_whole, tensor_of, wrapped
from flowlayers.tensor.functions import erf, relu, sigmoid
from flowlayers.tensor.tensor import Tensor

TypeNumber = Literal[1, 2, 3, 4, 5, 6, 7, 9, 10, 11, 12, 13, 16]
RoundMode = Literal["up", "down", "nearest"]


def _unary(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x: function(x)


def _binary(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda a, b: function(a, b)


def _variadic(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *values: functools.reduce(function, values)


_function: Callable[..., Any]
for _name, _function in {
    **{"Abs": np.abs, "Neg": np.negative, "Floor": np.floor, "Ceil": np.ceil, "Reciprocal": np.reciprocal},
    **{"Exp": np.exp, "Expm1": np.expm1, "Log": np.log, "Log1p": np.log1p, "Sqrt": np.sqrt, "Sign": np.sign},
    **{"Tanh": np.tanh, "Sinh": np.sinh, "Cosh": np.cosh, "Not": np.logical_not, "IsNaN": np.isnan},
}.items():
    operator(_name)(_unary(_function))
for _name, _function in {
    **{"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Equal": np.equal},
    **{"Less": np.less, "LessOrEqual": np.less_equal, "Greater": np.greater, "GreaterOrEqual": np.greater_equal},
    **{"And": np.logical_and, "Or": np.logical_or, "Xor": np.logical_xor},
    **{"BitwiseAnd": np.bitwise_and, "BitwiseOr": np.bitwise_or, "BitwiseXor": np.bitwise_xor},
}.items():
    operator(_name)(_binary(_function))
for _name, _function in {"Sum": np.add, "Max": np.maximum, "Min": np.minimum}.items():
    operator(_name)(_variadic(_function))
operator("Sigmoid", folds=False)(_unary(sigmoid))
operator("Erf", folds=False)(_unary(erf))


@operator("Identity")
def _identity(x: Value) -> Value:
    return x


@operator("Mean")
def _mean(*values: Value) -> Value:
    return functools.reduce(np.add, values) / len(values)


@operator("Div")
def divide(a: Value, b: Value) -> Value:
    """Whole numbers are rounded towards zero."""
    if not is_whole(a):
        return a / b
    quotient = a // b
    return np.where((quotient < 0) & (quotient * b != a), quotient + 1, quotient)


@operator("Mod")
def _mod(a: Value, b: Value, *, fmod: Flag = 0) -> Value:
    if not isinstance(a, Tensor):
        return np.fmod(a, b) if fmod else np.mod(a, b)
    if is_whole(a):
        return a - b * (divide(a, b) if fmod else a // b)
    rest = np.where(abs(a) < abs(b), abs(a), abs(a) - np.floor(abs(a / b)) * abs(b))
    rest = np.where(a < 0, -rest, rest)
    return rest if fmod else np.where((rest != 0) & ((rest < 0) != (b < 0)), rest + b, rest)


@operator("Pow", settings=[1])
def _pow(x: Value, exponent: Value) -> Value:
    if not isinstance(x, Tensor):
        return np.power(x, exponent).astype(x.dtype)
    base: Any = x
    exponent = tensor_of(exponent)
    if not (is_whole(base) and is_whole(exponent)):
        y = base.astype(float) ** exponent.astype(float)
        # exp and log may leave a power that should be whole just below that.
        return (y * (1 + 2**-20)).astype(int) if is_whole(base) else y
    y = np.ones_like(base + exponent)
    for bit in range(31):
        y, base = np.where((exponent >> bit) & 1, y * base, y), base * base
    return np.where((exponent < 0) & (abs(x) != 1), 0, y)


@operator("Round")
def _round(x: Value) -> Value:
    """Halves go to the even neighbour."""
    below = np.floor(x)
    is_odd = np.floor(below / 2) * 2 != below
    return np.where((x - below > 0.5) | ((x - below == 0.5) & is_odd), below + 1, below)


@operator("IsInf")
def _is_inf(x: Value, *, detect_negative: Flag = 1, detect_positive: Flag = 1) -> Value:
    return ((x == np.inf) & bool(detect_positive)) | ((x == -np.inf) & bool(detect_negative))


@operator("Where")
def _where(condition: Value, a: Value, b: Value) -> Value:
    return np.where(condition, a, b)


@operator("Clip", settings=[1, 2])
def _clip(x: Value, low: Value = None, high: Value = None) -> Value:
    if any(isinstance(each, Tensor) for each in (x, low, high)):
        x, (low, high) = (
            tensor_of(x),
            (None if each is None else tensor_of(each, is_bound=True) for each in (low, high)),
        )
    for bound in (low, high):
        validation.require(bound is None or bound.size == 1, "expects one number for each bound")
    x = x if low is None else np.where(x < low.reshape(()), low.reshape(()), x)
    return x if high is None else np.where(x > high.reshape(()), high.reshape(()), x)


def _converted(x: Value, dtype: np.dtype) -> Value:
    return wrapped(x.astype(dtype), dtype) if isinstance(x, Tensor) and dtype.kind in "iu" else x.astype(dtype)


@operator("Cast")
def _cast(x: Value, *, to: TypeNumber, saturate: Flag = 1, round_mode: RoundMode = "up") -> Value:
    """`saturate` and `round_mode` apply only to floats of 8 bits, which `to` cannot name."""
    return _converted(x, TYPES[to])


@operator("CastLike", shape_only=[1])
def _cast_like(x: Value, like: Value, *, saturate: Flag = 1, round_mode: RoundMode = "up", context: Context) -> Value:
    return _converted(x, context.types[1])


@operator("Dropout", since=7, gives=2)
def _dropout(x: Value, *, ratio: float = 0.5) -> tuple[Value, Value]:
    """Before opset 12, a file has no way to switch it on."""
    return x, np.broadcast_to(True, x.shape)


@operator("Dropout", since=12, known=[1, 2], gives=2, folds=False)
def _dropout_12(
    x: Value, ratio: Value = None, training_mode: Value = None, *, seed: int = 0, context: Context
) -> tuple[Value, Value]:
    """The draws come from the model's seed and step, as a Dropout layer's do. ONNX fixes no generator for `seed`."""
    share = 0.5 if ratio is None else ratio.item()
    if training_mode is None or not training_mode.item() or not share:
        return _dropout(x)
    validation.require(0 <= share < 1, f"the ratio must be from 0 to under 1, but is {share}")
    kept = context.call.uniform(x.shape) >= share
    return np.where(kept, x / (1 - share), 0), kept


@operator("Relu")
def _relu(x: Value) -> Value:
    return relu(x) if isinstance(x, Tensor) and not is_whole(x) else np.maximum(x, 0)


@operator("LeakyRelu")
def _leaky_relu(x: Value, *, alpha: float = 0.01) -> Value:
    return np.where(x > 0, x, alpha * x)


@operator("PRelu", since=7)
def _prelu(x: Value, slope: Value) -> Value:
    return np.where(x > 0, x, slope * x)


@operator("ThresholdedRelu")
def _thresholded_relu(x: Value, *, alpha: float = 1.0) -> Value:
    return np.where(x > alpha, x, 0)


@operator("Elu")
def _elu(x: Value, *, alpha: float = 1.0) -> Value:
    return np.where(x > 0, x, alpha * np.expm1(x))


@operator("Celu")
def _celu(x: Value, *, alpha: float = 1.0) -> Value:
    return np.where(x > 0, x, alpha * np.expm1(x / alpha))


@operator("Selu", since=6)
def _selu(x: Value, *, alpha: float = 1.6732632423543772, gamma: float = 1.0507009873554805) -> Value:
    return gamma * _elu(x, alpha=alpha)


@operator("HardSigmoid")
def _hard_sigmoid(x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return np.clip(alpha * x + beta, 0, 1)


@operator("HardSwish")
def _hard_swish(x: Value) -> Value:
    return x * _hard_sigmoid(x, alpha=1 / 6)


@operator("Swish", folds=False)
def _swish(x: Value, *, alpha: float = 1.0) -> Value:
    return x * sigmoid(alpha * x)


@operator("Gelu", folds=False)
def _gelu(x: Value, *, approximate: Literal["none", "tanh"] = "none") -> Value:
    if approximate == "tanh":
        return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    return 0.5 * x * (1 + erf(x * math.sqrt(0.5)))


@operator("Softplus")
def _softplus(x: Value) -> Value:
    return np.logaddexp(x, 0)


@operator("Softsign")
def _softsign(x: Value) -> Value:
    return x / (1 + abs(x))


@operator("Mish")
def _mish(x: Value) -> Value:
    return x * np.tanh(_softplus(x))


@operator("Shrink")
def _shrink(x: Value, *, bias: float = 0.0, lambd: float = 0.5) -> Value:
    return np.where(x < -lambd, x + bias, np.where(x > lambd, x - bias, 0)).astype(x.dtype)
