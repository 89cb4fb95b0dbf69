"""Tensors: handles on the nodes of a graph, with which NumPy's notation is recorded instead of run."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from flowlayers.errors import NetError
from flowlayers.tensor import effects, indexing, ops
from flowlayers.tensor.elementwise import elementwise_op
from flowlayers.tensor.graph import Node, Op, record
from flowlayers.tensor.shapes import BOOL, FLOAT, INT, Shape

NUMPY_FUNCTIONS: dict[str, Callable[..., Any]] = {}
"""What each of NumPy's functions does with tensors, by its name. functions.py fills it."""
_METHODS = (
    *("all", "any", "argmax", "argmin", "clip", "cumsum", "dot", "max", "mean", "min", "ravel", "repeat", "squeeze"),
    *("std", "sum", "swapaxes", "take", "var"),
)
"""The methods of an array that are NumPy's function of the same name."""


class _NoSuchMember(NetError, AttributeError):
    pass


@contextlib.contextmanager
def _explained(construct: str) -> Iterator[None]:
    """Turns NumPy's and Python's complaints about arguments into errors that name what the layer wrote."""
    try:
        yield
    except NetError:
        raise
    except (ValueError, TypeError, IndexError, OverflowError) as error:
        raise NetError(f"{construct}: {str(error).rpartition('() ')[2]}") from None


class Tensor(NDArrayOperatorsMixin):
    """An array of float32, int32 or bool that a graph will compute.

    Nodes never change. An assignment points the handle at a new node, so what was computed from it before keeps its
    value. As in NumPy, slices, transposes and reshapes are views: they follow assignments to their base, and pass
    their own on to it.
    """

    __hash__ = object.__hash__

    def __init__(self, node: Node, base: Tensor | None = None) -> None:
        self._node, self._base, self._was_assigned = node, base, False

    @property
    def node(self) -> Node:
        if self._base is not None and (source := self._base.node) is not self._node.inputs[0]:
            self._node = record(self._node.op, source)
        return self._node

    @node.setter
    def node(self, node: Node) -> None:
        op, base, value = self._node.op, self._base, Tensor(node)
        if base is None:
            self._node, self._was_assigned = node, True
        elif isinstance(op, ops.Slice):
            base.node = base.apply(ops.Assign(op.ranges), value).node
        else:
            (undone,) = op.gradients(value, None, base)  # The gradient of a rearrangement is its inverse.
            base.node = undone.node

    @property
    def shape(self) -> Shape:
        return self._node.shape

    @property
    def dtype(self) -> np.dtype:
        return self._node.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def constant_value(self) -> float | None:
        """The value of every element, where that is known as the graph is recorded."""
        op = self.node.op
        return op.value if isinstance(op, ops.Fill) else None

    @property
    def is_scalar(self) -> bool:
        """Whether NumPy would have a number here, and not an array of no axes such as a memory or a parameter."""
        is_array = self._base is not None or self._was_assigned or isinstance(self._node.op, ops.Input | ops.Alias)
        return not (self.shape or is_array)

    def apply(self, op: Op, *others: Tensor) -> Any:
        """Records an operation on this tensor and the others."""
        return Tensor(record(op, self.node, *[other.node for other in others]))

    def elementwise(self, name: str, *others: Tensor) -> Any:
        """Records one of the elementwise functions, for operands whose types already fit."""
        return self.apply(elementwise_op(name), *others)

    def item_of(self, index: int, shape: Shape, dtype: np.dtype = FLOAT) -> Any:
        """One result of an operation that has several."""
        return self.apply(ops.Item(shape, dtype, index))

    def as_view(self, op: Op) -> Any:
        return Tensor(record(op, self.node), base=self)

    def copy(self, order: str = "C") -> Any:
        return Tensor(self.node)

    def astype(self, dtype: Any, *, copy: bool = True) -> Any:
        """Any float type gives float32, and any type of whole numbers int32."""
        with _explained("astype"):
            wanted = tensor_type(np.dtype(dtype))
        if wanted == self.dtype:
            return self.copy()
        if wanted == BOOL:
            return self != 0
        return self.elementwise("to_float" if wanted == FLOAT else "to_int")

    def reshape(self, *shape: Any, **options: Any) -> Any:
        return np.reshape(self, shape[0] if len(shape) == 1 else shape, **options)

    def transpose(self, *axes: Any) -> Any:
        return np.transpose(self, axes[0] if len(axes) == 1 else axes or None)

    def flatten(self, order: Any = "C") -> Any:
        return self.reshape(-1, order=order).copy()

    @property
    def T(self) -> Any:
        return self.transpose()

    @property
    def mT(self) -> Any:
        return self.swapaxes(-1, -2)

    def along(self, axis: int, start: int, stop: int) -> Any:
        """self[..., start:stop, ...] on one axis."""
        return self[(slice(None),) * (axis % self.ndim) + (slice(start, stop),)]

    def sum_to(self, shape: Shape) -> Any:
        """Sums over the axes along which an array of `shape` is broadcast to this one."""
        padded = (1,) * (self.ndim - len(shape)) + tuple(shape)
        axes = [axis for axis in range(self.ndim) if padded[axis] != self.shape[axis]]
        total = self.sum(axes, keepdims=True) if axes else self
        return total.copy() if total.shape == shape else total.reshape(shape).copy()

    def __getitem__(self, index: Any) -> Any:
        with _explained(f"indexing an array of {self.shape}"):
            return indexing.select(self, index)

    def __setitem__(self, index: Any, value: Any) -> None:
        with _explained(f"assigning to an array of {self.shape}"):
            indexing.assign(self, index, as_tensor(value).astype(self.dtype))

    def __getattr__(self, name: str) -> Any:
        if name in _METHODS:
            return functools.partial(getattr(np, name), self)
        raise _NoSuchMember(f"a tensor has no .{name}")

    def __len__(self) -> int:
        if not self.shape:
            raise NetError("a scalar has no length, and cannot be iterated over")
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return (self[row] for row in range(len(self)))

    def __repr__(self) -> str:
        return f"Tensor({self.shape}, {self.dtype})"

    def __bool__(self) -> bool:
        raise NetError("a formula works on whole arrays, so it cannot use `if`, `max` or `and`; use np.where")

    def __float__(self) -> float:
        raise NetError("a formula works on whole arrays, so it cannot use `math` or `float`; use np.exp and the like")

    def __round__(self, digits: Any = None) -> Any:
        raise NetError("a formula works on whole arrays, so it cannot use `round`; use np.floor(x + 0.5)")

    def __index__(self) -> int:
        raise NetError("a tensor's values are not known yet, so it cannot be a size or a Python int; use .astype(int)")

    def __array__(self, *_: Any, **__: Any) -> np.ndarray:
        raise NetError("a tensor cannot be a NumPy array, or index one; use np.stack or np.take_along_axis")

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *arguments: Any, **options: Any) -> Any:
        (target,) = options.pop("out", (None,))
        if method != "__call__":
            raise NetError(f"np.{ufunc.__name__}.{method} has no kernel")
        if not isinstance(target, Tensor | None):
            raise NetError(f"np.{ufunc.__name__} cannot write a tensor into a NumPy array; write a = a + x for a += x")
        result = self.__array_function__(ufunc, (), arguments, options)
        # In NumPy a computed scalar is no array, so `total += x` makes a new one.
        if target is None or target.is_scalar:
            return result
        if (target.dtype, result.dtype) == (INT, FLOAT):
            raise NetError(f"np.{ufunc.__name__} cannot write floats into whole numbers; write x = x + y for x += y")
        target[...] = result
        return target

    def __array_function__(self, function: Any, types: Any, arguments: Any, options: Any) -> Any:
        name = function.__name__
        title = f"np.linalg.{name}" if "linalg" in str(getattr(function, "__module__", "")) else f"np.{name}"
        if name not in NUMPY_FUNCTIONS:
            raise NetError(f"{title} has no kernel; a formula can use {', '.join(sorted(NUMPY_FUNCTIONS))}")
        with _explained(title):
            return NUMPY_FUNCTIONS[name](*arguments, **options)


def tensor_type(dtype: np.dtype) -> np.dtype:
    """The type in which a tensor holds values of NumPy's `dtype`."""
    if dtype.kind not in "fiub":
        raise NetError(f"a tensor holds floats, whole numbers or booleans, but not {dtype}")
    return {"f": FLOAT, "b": BOOL}.get(dtype.kind, INT)


def full(shape: int | Sequence[int], value: float, dtype: np.dtype = FLOAT) -> Any:
    sizes = tuple(map(int, shape)) if isinstance(shape, Sequence) else (int(shape),)
    return Tensor(record(ops.Fill(sizes, dtype, float(value) if dtype == FLOAT else dtype.type(value).item())))


def as_tensor(value: Any, dtype: np.dtype | None = None) -> Any:
    """A tensor as it is, and a number or an array as a constant. With `dtype`, either is converted to that."""
    if isinstance(value, Tensor):
        return value if dtype in (None, value.dtype) else value.astype(dtype)
    values = np.asarray(float(value) if isinstance(value, int) and abs(value) >= 2**31 else value)
    own = tensor_type(values.dtype)
    if own == INT and values.size and not (values.min() >= -(2**31) and values.max() < 2**31):
        own = FLOAT
    dtype = own if dtype is None else dtype
    if not values.shape:
        return full((), values.item(), dtype)
    return Tensor(record(ops.Constant(values.shape, dtype, values.astype(float if dtype == FLOAT else dtype))))


def placeholder(name: str, shape: Shape, dtype: np.dtype = FLOAT, array: Any = None) -> Any:
    """An input of the graph."""
    return Tensor(record(ops.Input(shape, dtype, name, array)))


def stop_gradient(x: Any) -> Any:
    return x.apply(ops.StopGradient())


def output(name: str, x: Tensor) -> None:
    x.apply(effects.Output(name))


def write_back(*pairs: tuple[Tensor, Any]) -> None:
    """Writes each value to the array behind its placeholder, in one pass. The placeholders have one shape."""
    values = [as_tensor(value, target.dtype) for target, value in pairs]
    shape = pairs[0][0].shape
    nodes = [(x if x.shape == shape else x.apply(ops.Broadcast(shape))).node for x in values]
    record(effects.WriteBack(), *(target.node for target, _ in pairs), *nodes)
