"""Tensors: NumPy's notation, recorded instead of run.

Elementwise arithmetic only builds an expression. It becomes one kernel when something needs it in memory, which is
how neighbouring layers fuse.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.lib.mixins import NDArrayOperatorsMixin

from flowlayers.compiler.formula import PRIMITIVES
from flowlayers.compiler.views import Shape, View, channels_last
from flowlayers.errors import NetError

if TYPE_CHECKING:
    from flowlayers.compiler.program import Program

Axes = int | Sequence[int] | None

MOST_OPERANDS = 8
"""An expression that reads more arrays than this is cut, since its addresses would not fit in registers."""
DEEPEST = 200
"""An expression that is nested more deeply than this is cut too, so that a net can chain any number of layers."""


class Tensor(NDArrayOperatorsMixin):
    """An array that a program will compute: either a `view` of memory, or a `step` on `arguments`."""

    __hash__ = object.__hash__

    def __init__(
        self,
        program: Program,
        shape: Shape,
        view: View | None = None,
        step: str = "",
        arguments: tuple[Any, ...] = (),
        kind: type = float,
    ) -> None:
        self.program, self.shape, self.view = program, shape, view
        self.step, self.arguments, self.kind = step, arguments, kind
        self.depth: int = 1 + max((x.depth for x in arguments if isinstance(x, Tensor) and x.view is None), default=0)
        self.zeros_around = (0, 0, 0, 0)
        """For images: the rows and columns of zeros that lie above, below, left and right of `view`."""

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __bool__(self) -> bool:
        raise NetError("a formula works on whole arrays, so it cannot use `if`, `max` or `and`; use np.where")

    def __float__(self) -> float:
        raise NetError("a formula works on whole arrays, so it cannot use `math` or `float`; use np.exp and the like")

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *arguments: Any, **options: Any) -> Any:
        if method != "__call__" or options:
            raise NetError(f"np.{ufunc.__name__} works on tensors only as a plain call; write x = x + y for x += y")
        return self.__array_function__(ufunc, (), arguments, {})

    def __array_function__(self, function: Any, types: Any, arguments: Any, options: Any) -> Any:
        name = function.__name__
        if name in COMPOSITES:
            return COMPOSITES[name](*arguments, **options)
        if name in PRIMITIVES:
            return self.apply(name, *arguments)
        known = ", ".join(sorted(name for name in (*PRIMITIVES, *COMPOSITES) if hasattr(np, name)))
        raise NetError(f"np.{name} has no kernel; a formula can use {known}")

    def apply(self, step: str, *operands: Any) -> Tensor:
        """One primitive step, with NumPy's broadcasting. Numbers and NumPy arrays become constants."""
        tensors = [operand for operand in operands if isinstance(operand, Tensor)]
        on_bits = step.startswith("bitwise") or step in ("invert", "right_shift")
        as_they_are = on_bits or step == "to_float" or all(tensor.kind is int for tensor in tensors)
        kind = tensors[0].kind if as_they_are else float
        arguments = [self._operand(operand, kind) for operand in operands]
        if step == "where":
            condition = operands[0]
            arguments[0] = condition if getattr(condition, "kind", None) is bool else arguments[0] != 0
        shape = np.broadcast_shapes(*(argument.shape for argument in arguments))
        crowded = self.program.cuts_expressions and len(operands_of(arguments)) > MOST_OPERANDS
        for argument in arguments:
            # What is broadcast, such as a per-channel scale, is computed once and not again for each pixel.
            stands_alone = crowded or argument.size < math.prod(shape) or argument.depth >= DEEPEST
            if argument.kind is float and stands_alone and operands_of([argument]):
                argument.stored()
        if step in ("less", "less_equal", "equal", "not_equal"):
            kind = bool
        kind = {"to_float": float, "to_int": int}.get(step, kind)
        return Tensor(self.program, shape, step=step, arguments=tuple(arguments), kind=kind)

    def _operand(self, value: Any, kind: type) -> Tensor:
        if isinstance(value, Tensor):
            return value if value.kind is kind else value.real()
        if kind is int:
            return Tensor(self.program, (), step="integer", arguments=(int(value),), kind=int)
        return self.program.constant(value)

    def real(self) -> Tensor:
        """As floats: a comparison becomes 1 or 0."""
        return self if self.kind is float else self.apply("to_float", self)

    def stored(self) -> View:
        """Where the values are, computing them now if they are still an expression."""
        if self.view is None:
            target = self.program.empty(self.shape, memory_order([self], self.shape))
            self.program.assign((target, self))
            if self.kind is not float:
                return target.stored()
            self.view = target.view
        assert self.view is not None
        return self.view

    def dense(self, order: Sequence[int] | None = None) -> View:
        """The values with no gaps and with their axes in `order`, copied only if they are not so already."""
        if self.view is not None and self.view.is_dense(order):
            return self.view
        target = self.program.empty(self.shape, order or range(self.ndim))
        self.move_into(target)
        return target.stored()

    def move_into(self, target: Tensor) -> None:
        """Copies to `target`, which must never change afterwards: an expression is read from there from now on."""
        self.program.assign((target, self))
        if self.view is None and self.kind is float:
            self.view = target.view

    def __getitem__(self, index: Any) -> Tensor:
        return self.program.tensor(self.stored().select(index if isinstance(index, tuple) else (index,)))

    def __setitem__(self, index: Any, value: Any) -> None:
        self.program.assign((self[index], value))

    def along(self, axis: int, start: int, stop: int) -> Tensor:
        """self[..., start:stop, ...] on one axis."""
        return self[(slice(None),) * (axis % self.ndim) + (slice(start, stop),)]

    def transpose(self, *axes: int) -> Tensor:
        return self.program.tensor(self.stored().transpose(axes))

    @property
    def T(self) -> Tensor:
        return self.transpose(*reversed(range(self.ndim)))

    def reshape(self, *sizes: int) -> Tensor:
        shape = np.broadcast_to(0, self.shape).reshape(sizes).shape
        if shape == self.shape:
            return self
        view = self.stored().reshape(shape) or self.dense().reshape(shape)
        assert view is not None
        return self.program.tensor(view)

    def broadcast_to(self, shape: Shape) -> Tensor:
        return self.program.tensor(self.stored().broadcast(shape))

    def strided(self, shape: Shape, strides: Shape) -> Tensor:
        """Another walk over the same memory, from the same first element."""
        return self.program.tensor(replace(self.stored(), shape=shape, strides=strides))

    def sum(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        return self._reduce("add", axis, keepdims)

    def max(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        return self._reduce("maximum", axis, keepdims)

    def mean(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        total = self.sum(axis, keepdims)
        return total * (total.size / self.size)

    def sum_to(self, shape: Shape) -> Tensor:
        """Sums over the axes along which an array of `shape` is broadcast to this one."""
        padded = (1,) * (self.ndim - len(shape)) + shape
        axes = [axis for axis in range(self.ndim) if padded[axis] != self.shape[axis]]
        return (self.sum(axes) if axes else self).reshape(*shape)

    def _reduce(self, combine: Any, axis: Axes, keepdims: bool) -> Tensor:
        axes = normalize_axis_tuple(range(self.ndim) if axis is None else axis, self.ndim)
        (result,) = self.program.reduce(combine, [self], axes)
        return result if keepdims else result.reshape(*(n for i, n in enumerate(self.shape) if i not in axes))


def operands_of(tensors: Iterable[Tensor]) -> list[View]:
    """The arrays that evaluating `tensors` would read."""
    views: dict[View, None] = {}
    seen: set[int] = set()
    pending = list(tensors)[::-1]
    while pending:
        tensor = pending.pop()
        if tensor.view is not None:
            views[tensor.view] = None
        elif id(tensor) not in seen and tensor.step in PRIMITIVES:
            seen.add(id(tensor))
            pending.extend(reversed(tensor.arguments))
    return list(views)


def memory_order(tensors: Iterable[Tensor], shape: Shape) -> list[int]:
    """The order of axes in which evaluating `tensors` walks straight through an operand."""
    for view in operands_of(tensors):
        if view.shape == shape and 0 not in view.strides:
            return view.order
    return channels_last(len(shape))


def _power(x: Any, exponent: Any) -> Any:
    if np.ndim(exponent) if not isinstance(exponent, Tensor) else True:
        return np.exp(exponent * np.log(x))
    if exponent == 0:
        return x.program.full(x.shape, 1.0)
    if exponent < 0:
        return 1 / _power(x, -exponent)
    if exponent == 1:
        return x
    if exponent > 2**24:  # In float32, every such number is even.
        return np.exp(exponent * np.log(abs(x)))
    if exponent == int(exponent):
        root = _power(x, exponent // 2)
        return root * root * x if exponent % 2 else root * root
    if exponent == 0.5:
        return np.sqrt(x)
    if exponent == 0.75:  # The usual exponent of LRN.
        root = np.sqrt(x)
        return root * np.sqrt(root)
    return np.exp(exponent * np.log(x))


def _log1p(x: Tensor) -> Any:
    rounded = 1 + x
    return np.log(rounded) + np.where(abs(x) < 1, np.where(x > -0.5, (x - (rounded - 1)) / rounded, 0), 0)


def _expm1(x: Tensor) -> Any:
    half = np.tanh(x / 2)
    return np.where(abs(x) < 1, 2 * half / (1 - half), np.exp(x) - 1)


def _concatenate(parts: Sequence[Tensor], axis: int = 0) -> Tensor:
    shape = list(parts[0].shape)
    shape[axis] = sum(part.shape[axis] for part in parts)
    whole, start = parts[0].program.empty(tuple(shape)), 0
    for part in parts:
        part.move_into(whole.along(axis, start, start + part.shape[axis]))
        start += part.shape[axis]
    return whole


COMPOSITES: dict[str, Callable[..., Any]] = {
    "greater": lambda a, b: np.less(b, a),
    "greater_equal": lambda a, b: np.less_equal(b, a),
    "positive": lambda x: x,
    "square": lambda x: x * x,
    "sign": lambda x: (x > 0) - (x < 0),
    "clip": lambda x, low, high: np.minimum(np.maximum(x, low), high),
    "zeros_like": lambda x: x.program.full(x.shape, 0.0),
    "ones_like": lambda x: x.program.full(x.shape, 1.0),
    "power": _power,
    "log1p": _log1p,
    "expm1": _expm1,
    "concatenate": _concatenate,
    "matmul": lambda a, b: a.program.einsum("ik,kj->ij", a, b),
}
"""The NumPy functions that are written in terms of the primitives."""
