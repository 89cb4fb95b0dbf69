"""The operators that reduce along axes, and Softmax with its relatives."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from flowlayers.layers import validation
from flowlayers.onnx_import.operators.elementwise import divide
from flowlayers.onnx_import.operators.table import Flag, Ints, operator
from flowlayers.onnx_import.operators.values import (
    Value,
    alike,
    axes_of,
    check_table,
    ints,
    is_whole,
    positions,
    root,
    sliced,
)
from flowlayers.tensor.shapes import BOOL, Shape, resized
from flowlayers.tensor.tensor import Tensor, stop_gradient

Reduction = Callable[[Value, Shape], Value]
"""Reduces along the axes, and keeps them with size 1."""


def _filled(x: Value, axes: Shape, value: Any) -> np.ndarray:
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    return np.broadcast_to(np.array(value, x.dtype), shape)


def _sum(x: Value, axes: Shape) -> Value:
    return x.sum(axes, keepdims=True).astype(x.dtype)


def _mean(x: Value, axes: Shape) -> Value:
    if is_whole(x):
        return divide(*alike(_sum(x, axes), np.array(math.prod(x.shape[axis] for axis in axes), x.dtype)))
    return x.mean(axes, keepdims=True)


def _extreme(function: Any, x: Value, axes: Shape) -> Value:
    """The maximum of nothing is the least value of the type, and the minimum the greatest."""
    if x.size:
        return function(x.astype(np.int32) if x.dtype == BOOL else x, axes, keepdims=True).astype(x.dtype)
    if is_whole(x):
        limits: Any = np.iinfo(x.dtype).min, np.iinfo(x.dtype).max
    else:
        limits = (False, True) if x.dtype == BOOL else (-np.inf, np.inf)
    return _filled(x, axes, limits[function is np.min])


def _product(x: Value, axes: Shape) -> Value:
    """Multiplies halves, which is exact for zeros and negative numbers as logarithms would not be."""
    if not x.size:
        return _filled(x, axes, 1)
    for axis in axes:
        while (size := x.shape[axis]) > 1:
            half = size // 2
            paired = sliced(x, axis, 0, half) * sliced(x, axis, half, 2 * half)
            x = np.concatenate([paired, sliced(x, axis, 2 * half, size)], axis) if size % 2 else paired
    return x


def _top(x: Value, axes: Any) -> Value:
    """The maximum, as a shift that keeps exp from overflowing. It cancels, so it needs no gradient."""
    top = x.max(axes, keepdims=True)
    return stop_gradient(top) if isinstance(top, Tensor) else top


def _log_sum_exp(x: Value, axes: Shape) -> Value:
    if not x.size:
        return _filled(x, axes, -np.inf)
    top = _top(x, axes)
    top = np.where(np.isfinite(top), top, 0)
    return (np.log(_sum(np.exp(x - top), axes)) + top).astype(x.dtype)


def _add_reduction(name: str, reduction: Reduction) -> None:
    def reduce(x: Value, axes: Any, keepdims: int) -> Value:
        chosen = axes_of(x, axes)
        y = reduction(x, chosen)
        return y if keepdims else np.squeeze(y, chosen)

    @operator(name)
    def with_attribute(x: Value, *, axes: Ints = (), keepdims: Flag = 1) -> Value:
        return reduce(x, axes or range(x.ndim), keepdims)

    @operator(name, since=13 if name == "ReduceSum" else 18, known=[1])
    def with_input(
        x: Value, axes: np.ndarray | None = None, *, keepdims: Flag = 1, noop_with_empty_axes: Flag = 0
    ) -> Value:
        listed = [] if axes is None else ints(axes)
        return reduce(x, listed if listed or noop_with_empty_axes else range(x.ndim), keepdims)


_REDUCTIONS: dict[str, Reduction] = {
    "ReduceSum": _sum,
    "ReduceMean": _mean,
    "ReduceMax": functools.partial(_extreme, np.max),
    "ReduceMin": functools.partial(_extreme, np.min),
    "ReduceProd": _product,
    "ReduceL1": lambda x, axes: _sum(abs(x), axes),
    "ReduceL2": lambda x, axes: root(_sum(x * x, axes)).astype(x.dtype),
    "ReduceSumSquare": lambda x, axes: _sum(x * x, axes),
    "ReduceLogSum": lambda x, axes: np.log(_sum(x, axes)).astype(x.dtype),
    "ReduceLogSumExp": _log_sum_exp,
}
for _name, _reduction in _REDUCTIONS.items():
    _add_reduction(_name, _reduction)


def _add_search(name: str, function: Any) -> None:
    @operator(name)
    def search(x: Value, *, axis: int = 0, keepdims: Flag = 1, select_last_index: Flag = 0) -> Value:
        check_table(x.shape[axis])
        if select_last_index:
            return x.shape[axis] - 1 - function(np.flip(x, axis), axis, keepdims=bool(keepdims))
        return function(x, axis, keepdims=bool(keepdims))


_add_search("ArgMax", np.argmax)
_add_search("ArgMin", np.argmin)


@operator("CumSum", known=[1])
def _cumulative_sum(x: Value, axis: np.ndarray, *, exclusive: Flag = 0, reverse: Flag = 0) -> Value:
    """Each round adds what lies twice as far back, so an axis of n takes log n of them."""
    along = validation.axis_of(x.shape, axis.item())
    size = x.shape[along]

    def shifted(y: Value, distance: int) -> Value:
        widths = [(distance, 0) if each == along else (0, 0) for each in range(y.ndim)]
        return np.pad(sliced(y, along, 0, size - distance), widths)

    x = np.flip(x, along) if reverse else x
    x = shifted(x, 1) if exclusive and size else x
    for power in range(max(size - 1, 0).bit_length()):
        x = x + shifted(x, 2**power)
    return np.flip(x, along) if reverse else x


def softmax(x: Value, axis: int) -> Value:
    powers = np.exp(x - _top(x, axis))
    return powers / powers.sum(axis, keepdims=True)


def _log_softmax(x: Value, axis: int) -> Value:
    """The sum leaves out the 1 that the maximum brings, so that a probability near 1 keeps its digits."""
    shifted = x - _top(x, axis)
    is_top = shifted == 0
    others = np.where(is_top, np.expm1(shifted), np.exp(shifted)).sum(axis, keepdims=True)
    return shifted - np.log1p(others + (is_top.sum(axis, keepdims=True) - 1))


def _hardmax(x: Value, axis: int) -> Value:
    places = positions(x.shape[axis]).reshape(resized((1,) * x.ndim, axis, -1))
    return (x.argmax(axis, keepdims=True) == places).astype(x.dtype)


def _add_softmax(name: str, function: Callable[[Value, int], Value]) -> None:
    @operator(name)
    def over_the_rest(x: Value, *, axis: int = 1) -> Value:
        """Before opset 13, all axes from `axis` on count as one."""
        start = validation.axis_of(x.shape, axis)
        return function(x.reshape((*x.shape[:start], -1)), start).reshape(x.shape)

    @operator(name, since=13)
    def over_one_axis(x: Value, *, axis: int = -1) -> Value:
        return function(x, validation.axis_of(x.shape, axis))


_add_softmax("Softmax", softmax)
_add_softmax("LogSoftmax", _log_softmax)
_add_softmax("Hardmax", _hardmax)
