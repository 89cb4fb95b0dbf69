"""The normalisations. Each is computed in float32, whichever float type its `stash_type` names."""

from __future__ import annotations

import functools
from typing import Literal

import numpy as np

from flowlayers.layers import validation
from flowlayers.onnx_import.operators.table import Flag, Ints, operator
from flowlayers.onnx_import.operators.values import Value, per_channel, sliced
from flowlayers.tensor.shapes import Shape

FloatType = Literal[1, 10, 11, 16]


def _moments(x: Value, axes: Shape) -> tuple[Value, Value]:
    mean = x.mean(axes, keepdims=True)
    return mean, np.square(x - mean).mean(axes, keepdims=True)


def _standardized(x: Value, axes: Shape, epsilon: float) -> Value:
    mean, variance = _moments(x, axes)
    return (x - mean) * (1 / np.sqrt(variance + epsilon))


def _axes_from(x: Value, axis: int) -> Shape:
    return tuple(range(validation.axis_of(x.shape, axis), x.ndim))


@operator("BatchNormalization", since=7)
def _batch_norm(
    x: Value, scale: Value, bias: Value, mean: Value, variance: Value, *, epsilon: float = 1e-5, momentum: float = 0.9
) -> Value:
    if x.ndim == 1:
        return _batch_norm(x[:, None], scale, bias, mean, variance, epsilon=epsilon)[:, 0]
    gain = scale / np.sqrt(variance + epsilon)
    return (x - per_channel(mean, x)) * per_channel(gain, x) + per_channel(bias, x)


@operator("BatchNormalization", since=14, gives=3)
def _batch_norm_14(
    x: Value,
    scale: Value,
    bias: Value,
    mean: Value,
    variance: Value,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: Flag = 0,
) -> Value:
    if not training_mode:
        return _batch_norm(x, scale, bias, mean, variance, epsilon=epsilon)
    own_mean, own_variance = (each.ravel() for each in _moments(x, (0, *range(2, x.ndim))))
    y = _batch_norm(x, scale, bias, own_mean, own_variance, epsilon=epsilon)
    return y, mean * momentum + own_mean * (1 - momentum), variance * momentum + own_variance * (1 - momentum)


@operator("InstanceNormalization")
def _instance_norm(x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5) -> Value:
    return _standardized(x, _axes_from(x, 2), epsilon) * per_channel(scale, x) + per_channel(bias, x)


@operator("GroupNormalization", since=21)
def _group_norm(
    x: Value, scale: Value, bias: Value, *, num_groups: int, epsilon: float = 1e-5, stash_type: FloatType = 1
) -> Value:
    groups = x.reshape(x.shape[0], validation.whole("num_groups", num_groups), -1, *x.shape[2:])
    y = _standardized(groups, _axes_from(groups, 2), epsilon).reshape(x.shape)
    return y * per_channel(scale, x) + per_channel(bias, x)


@operator("GroupNormalization", since=18)
def _group_norm_18(x: Value, scale: Value, bias: Value, *, num_groups: int, epsilon: float = 1e-5) -> Value:
    """In this version, `scale` and `bias` have a value for each group."""
    scale, bias = (np.repeat(each, x.shape[1] // num_groups) for each in (scale, bias))
    return _group_norm(x, scale, bias, num_groups=num_groups, epsilon=epsilon)


@operator("LayerNormalization", gives=3)
def _layer_norm(
    x: Value, scale: Value, bias: Value = None, *, axis: int = -1, epsilon: float = 1e-5, stash_type: FloatType = 1
) -> tuple[Value, Value, Value]:
    mean, variance = _moments(x, _axes_from(x, axis))
    inverse = 1 / np.sqrt(variance + epsilon)
    y = (x - mean) * inverse * scale
    return y if bias is None else y + bias, mean, inverse


@operator("RMSNormalization")
def _rms_norm(x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: FloatType = 1) -> Value:
    return x * (1 / np.sqrt((x * x).mean(_axes_from(x, axis), keepdims=True) + epsilon)) * scale


@operator("MeanVarianceNormalization")
def _mean_variance_norm(x: Value, *, axes: Ints = (0, 2, 3), epsilon: float = 1e-9) -> Value:
    mean, variance = _moments(x, axes)
    return (x - mean) / (np.sqrt(variance) + epsilon)


@operator("LpNormalization")
def _lp_norm(x: Value, *, axis: int = -1, p: Literal[1, 2] = 2) -> Value:
    norm = abs(x).sum(axis, keepdims=True) if p == 1 else np.sqrt((x * x).sum(axis, keepdims=True))
    return np.where(norm == 0, 0, x / norm)


@operator("LRN")
def _local_response_norm(x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Value:
    channels, size = validation.channels(x.shape), validation.whole("size", size, most=validation.MOST_OUTPUTS)
    before, after = (min(width, channels - 1) for width in ((size - 1) // 2, size // 2))
    squares = np.pad(x * x, [(0, 0), (before, after)] + [(0, 0)] * (x.ndim - 2))
    total = functools.reduce(np.add, (sliced(squares, 1, at, at + channels) for at in range(before + after + 1)))
    return x * (bias + alpha / size * total) ** -beta
