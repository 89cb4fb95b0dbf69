"""NumPy's functions for tensors, written with the graph's few operations. Each has NumPy's name and arguments.

Types follow NumPy but for one rule: arithmetic gives whole numbers only if a tensor of whole numbers takes part. So
masks and Python's numbers alone give floats, as in `np.where(x > 0, 1, 0)`.
"""

from __future__ import annotations

import functools
import itertools
import math
import string
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from flowlayers.tensor import ops
from flowlayers.tensor.graph import active_tape
from flowlayers.tensor.shapes import BOOL, FLOAT, INT, Shape, resized
from flowlayers.tensor.tensor import NUMPY_FUNCTIONS, Tensor, as_tensor, full, stop_gradient, tensor_type

_Function = TypeVar("_Function", bound=Callable[..., Any])


def _implements(function: _Function) -> _Function:
    NUMPY_FUNCTIONS[function.__name__.lstrip("_")] = function
    return function


def _promoted(*operands: Any, keeps_bool: bool = False) -> list[Any]:
    """The operands as tensors of one type."""
    tensors = [as_tensor(operand) for operand in operands]
    if keeps_bool and all(x.dtype == BOOL for x in tensors):
        return tensors
    has_whole_tensor = any(isinstance(x, Tensor) and x.dtype == INT for x in operands)
    dtype = INT if has_whole_tensor and all(x.dtype != FLOAT for x in tensors) else FLOAT
    if has_whole_tensor and any(isinstance(x, int | np.integer) and not -(2**31) <= x < 2**31 for x in operands):
        raise OverflowError("whole numbers have 32 bits, but a constant needs more; use .astype(float)")
    return [x if x.dtype == dtype else as_tensor(given, dtype) for x, given in zip(tensors, operands, strict=True)]


def _arithmetic(name: str, *operands: Any) -> Any:
    first, *others = _promoted(*operands)
    return first.elementwise(name, *others)


def _on_floats(name: str, *operands: Any) -> Any:
    first, *others = (as_tensor(operand, FLOAT) for operand in operands)
    return first.elementwise(name, *others)


def _on_bits(name: str, *operands: Any) -> Any:
    tensors = [as_tensor(operand) for operand in operands]
    if any(x.dtype == FLOAT for x in tensors) and not active_tape().shapes_only:
        raise TypeError("expects whole numbers or booleans, but got floats; compare them, or use .astype(int)")
    dtype = BOOL if all(x.dtype == BOOL for x in tensors) and name != "right_shift" else INT
    first, *others = (as_tensor(operand, dtype) for operand in operands)
    if name == "right_shift" and others[0].constant_value not in range(32):  # A processor defines no other shift.
        others = [np.where((others[0] < 0) | (others[0] > 31), 31, others[0])]
    return first.elementwise(name, *others)


for _names, _rule in (
    ("add subtract multiply negative absolute maximum minimum less less_equal equal not_equal", _arithmetic),
    ("divide sqrt exp expm1 log log1p logaddexp tanh", _on_floats),
    ("bitwise_and bitwise_or bitwise_xor invert right_shift", _on_bits),
):
    NUMPY_FUNCTIONS.update({name: functools.partial(_rule, name) for name in _names.split()})

NUMPY_FUNCTIONS.update(
    greater=lambda a, b: np.less(b, a),
    greater_equal=lambda a, b: np.less_equal(b, a),
    positive=lambda x: x.copy(),
    copy=lambda x: x.copy(),
    square=lambda x: x * x,
    reciprocal=lambda x: 1 / x,
    floor=lambda x: x.copy() if x.dtype == INT else _on_floats("floor", x),
    ceil=lambda x: -np.floor(-x),
    sign=lambda x: np.where(x > 0, 1, np.where(x < 0, -1, stop_gradient(x))),
    log2=lambda x: np.log(x) / math.log(2),
    log10=lambda x: np.log(x) / math.log(10),
    sinh=lambda x: (np.expm1(x) - np.expm1(-x)) / 2,
    cosh=lambda x: (np.exp(x) + np.exp(-x)) / 2,
    isnan=lambda x: x != x,
    isinf=lambda x: abs(x) == np.inf,
    isfinite=lambda x: abs(x) < np.inf,
    logical_and=lambda a, b: as_tensor(a, BOOL) & as_tensor(b, BOOL),
    logical_or=lambda a, b: as_tensor(a, BOOL) | as_tensor(b, BOOL),
    logical_xor=lambda a, b: as_tensor(a, BOOL) ^ as_tensor(b, BOOL),
    logical_not=lambda x: ~as_tensor(x, BOOL),
    zeros_like=lambda x, dtype=None: np.full_like(x, 0, dtype),
    ones_like=lambda x, dtype=None: np.full_like(x, 1, dtype),
    shape=lambda x: x.shape,
    ndim=lambda x: x.ndim,
    ravel=lambda x: x.reshape(-1),
    amax=lambda x, *arguments, **options: x.max(*arguments, **options),
    amin=lambda x, *arguments, **options: x.min(*arguments, **options),
)


@_implements
def _full_like(x: Tensor, fill_value: float, dtype: Any = None) -> Any:
    return full(x.shape, fill_value, x.dtype if dtype is None else tensor_type(np.dtype(dtype)))


@_implements
def _where(condition: Any, x: Any, y: Any) -> Any:
    return as_tensor(condition, BOOL).elementwise("where", *_promoted(x, y, keeps_bool=True))


@_implements
def _clip(x: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    """The gradient reaches x at the bounds too, as in PyTorch."""
    low, high = (min if a_min is None else a_min), (max if a_max is None else a_max)
    x = x if low is None else np.where(x < low, low, x)
    return +x if high is None else np.where(x > high, high, x)


@_implements
def _power(x: Any, exponent: Any) -> Any:
    base, exponent = _promoted(x, exponent)
    if base.dtype == INT and (exponent.constant_value is None or exponent.constant_value < 0):
        power = _on_floats("power", base, exponent)
        return np.where(exponent < 0, power, np.floor(power + 0.5))
    return base.elementwise("power", exponent)


@_implements
def _floor_divide(a: Any, b: Any) -> Any:
    a, b = _promoted(a, b)
    return a.elementwise("floor_divide", b) if a.dtype == INT else np.floor(a / b)


@_implements
def _remainder(a: Any, b: Any) -> Any:
    a, b = _promoted(a, b)
    return np.where(b == 0, 0 if a.dtype == INT else np.nan, np.where(a // b == 0, a, a - a // b * b))


def relu(x: Tensor) -> Any:
    """max(x, 0), with a slope of 0 at 0. A product before it applies it as it stores."""
    return _on_floats("relu", x)


def sigmoid(x: Tensor) -> Any:
    return _on_floats("sigmoid", x)


def erf(x: Tensor) -> Any:
    return _on_floats("erf", x)


def _axes(x: Tensor, axis: Any) -> Shape:
    return normalize_axis_tuple(range(x.ndim) if axis is None else axis, x.ndim)


def _reduced(combine: Any, x: Tensor, axis: Any, keepdims: bool) -> Any:
    axes = _axes(x, axis)
    if combine == "maximum" and any(x.shape[each] == 0 for each in axes):
        raise ValueError("an axis of size 0 has no largest or smallest value")
    long_axes = tuple(sorted(each for each in axes if x.shape[each] != 1))
    result = x.apply(ops.Reduce(combine, long_axes)) if long_axes else x
    return (result if keepdims else result.squeeze(axes)).copy()


@_implements
def _sum(x: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Any:
    if dtype is not None:
        return x.astype(dtype).sum(axis, keepdims=keepdims).astype(dtype)
    return _reduced("add", _promoted(x)[0], axis, keepdims)


@_implements
def _cumsum(x: Any, axis: int | None = None) -> Any:
    """Each result is a sum of its own, so the work grows with the square of the axis."""
    x, axis = (x.ravel(), 0) if axis is None else (x, axis)
    steps = np.arange(x.shape[axis])
    return np.moveaxis(np.where(steps <= steps[:, None], np.moveaxis(x, axis, -1)[..., None, :], 0).sum(-1), -1, axis)


@_implements
def _max(x: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return _reduced("maximum", _promoted(x)[0], axis, keepdims)


@_implements
def _min(x: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    reverse = np.invert if x.dtype == INT else np.negative
    return reverse(reverse(x).max(axis, keepdims=keepdims))


@_implements
def _any(x: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return x.astype(BOOL).sum(axis, keepdims=keepdims) > 0


@_implements
def _all(x: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return ~(~x.astype(BOOL)).any(axis, keepdims=keepdims)


def _count(x: Tensor, axis: Any) -> int:
    return math.prod(x.shape[each] for each in _axes(x, axis))


@_implements
def _mean(x: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return x.astype(FLOAT).sum(axis, keepdims=keepdims) / _count(x, axis)


@_implements
def _var(x: Any, axis: Any = None, *, ddof: int = 0, keepdims: bool = False) -> Any:
    return ((x - x.mean(axis, keepdims=True)) ** 2).sum(axis, keepdims=keepdims) / max(_count(x, axis) - ddof, 0)


@_implements
def _std(x: Any, axis: Any = None, *, ddof: int = 0, keepdims: bool = False) -> Any:
    return _root(x.var(axis, ddof=ddof, keepdims=keepdims))


@_implements
def _norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    if ord is not None and (ord not in (1, 2) or len(_axes(x, axis)) != 1):
        raise ValueError("has the default norm, and for vectors ord=1 and ord=2")
    if ord == 1:
        return abs(x).sum(axis, keepdims=keepdims)
    return _root((x.astype(FLOAT) ** 2).sum(axis, keepdims=keepdims))


def _root(square: Any) -> Any:
    """A length, whose gradient is 0 where the length is, as in PyTorch."""
    return np.where(square == 0, 0, np.sqrt(square))


@_implements
def _argmax(x: Any, axis: int | None = None, *, keepdims: bool = False) -> Any:
    if axis is None:
        return x.ravel().argmax(0).reshape((1,) * x.ndim if keepdims else ())
    axis = normalize_axis_index(axis, x.ndim)
    places = as_tensor(np.arange(x.shape[axis]).reshape(resized((1,) * x.ndim, axis, -1)))
    is_largest = (x == x.max(axis, keepdims=True)) | np.isnan(x)
    return np.where(is_largest, places, x.shape[axis]).min(axis, keepdims=keepdims)


@_implements
def _argmin(x: Any, axis: int | None = None, *, keepdims: bool = False) -> Any:
    return (~x if x.dtype == INT else -x).argmax(axis, keepdims=keepdims)


def _stand_in(x: Any) -> np.ndarray:
    """An array of x's shape that uses no memory. NumPy checks arguments on it, and finds the shape of the result."""
    return np.broadcast_to(0, x.shape)


@_implements
def _reshape(x: Tensor, shape: Any, order: str = "C") -> Any:
    if order != "C":
        raise ValueError("has only the order C; transpose first")
    sizes = _stand_in(x).reshape(shape).shape
    return x if sizes == x.shape else x.as_view(ops.Reshape(sizes))


@_implements
def _squeeze(x: Tensor, axis: Any = None) -> Any:
    return x.reshape(_stand_in(x).squeeze(axis).shape)


@_implements
def _expand_dims(x: Tensor, axis: Any) -> Any:
    return x.reshape(np.expand_dims(_stand_in(x), axis).shape)


@_implements
def _broadcast_to(x: Tensor, shape: Any) -> Any:
    sizes = np.broadcast_to(_stand_in(x), shape).shape
    return x.copy() if sizes == x.shape else x.apply(ops.Broadcast(sizes))


@_implements
def _transpose(x: Tensor, axes: Any = None) -> Any:
    order = normalize_axis_tuple(range(x.ndim)[::-1] if axes is None else axes, x.ndim)
    if len(order) != x.ndim:
        raise ValueError(f"expects all {x.ndim} axes, but got {axes}")
    return x if order == tuple(range(x.ndim)) else x.as_view(ops.Transpose(order))


@_implements
def _moveaxis(x: Tensor, source: Any, destination: Any) -> Any:
    moved = dict(zip(_axes(x, destination), _axes(x, source), strict=True))
    others = (axis for axis in range(x.ndim) if axis not in moved.values())
    return x.transpose([moved[place] if place in moved else next(others) for place in range(x.ndim)])


@_implements
def _swapaxes(x: Tensor, axis1: int, axis2: int) -> Any:
    order = list(range(x.ndim))
    order[axis1], order[axis2] = order[axis2], order[axis1]
    return x.transpose(order)


@_implements
def _flip(x: Tensor, axis: Any = None) -> Any:
    return x[tuple(slice(None, None, -1 if each in _axes(x, axis) else 1) for each in range(x.ndim))]


@_implements
def _concatenate(arrays: Sequence[Any], axis: int = 0) -> Any:
    first, *others = parts = _promoted(*arrays, keeps_bool=True)
    axis = normalize_axis_index(axis, first.ndim)
    if len({(part.ndim, resized(part.shape, axis, 0)) for part in parts}) > 1:
        raise ValueError(f"{' and '.join(str(part.shape) for part in parts)} differ along more than axis {axis}")
    return first.apply(ops.Concatenate(axis), *others)


@_implements
def _stack(arrays: Sequence[Any], axis: int = 0) -> Any:
    return np.concatenate([np.expand_dims(part, axis) for part in arrays], axis)


@_implements
def _array_split(x: Tensor, indices_or_sections: Any, axis: int = 0) -> list[Any]:
    pieces = np.array_split(np.arange(x.shape[axis]), indices_or_sections)
    return [x.along(axis, piece[0], piece[-1] + 1) if len(piece) else x.along(axis, 0, 0) for piece in pieces]


@_implements
def _split(x: Tensor, indices_or_sections: Any, axis: int = 0) -> list[Any]:
    np.split(_stand_in(x), indices_or_sections, axis)
    return _array_split(x, indices_or_sections, axis)


@_implements
def _take(x: Any, indices: Any, axis: int | None = None) -> Any:
    x, axis = (x.ravel(), 0) if axis is None else (x, normalize_axis_index(axis, x.ndim))
    indices = indices if isinstance(indices, Tensor) else np.asarray(indices)
    return x[(slice(None),) * axis + (indices.astype(int) if indices.dtype == BOOL else indices,)].copy()


@_implements
def _take_along_axis(x: Any, indices: Any, axis: int = -1) -> Any:
    grid: list[Any] = list(np.ix_(*map(range, x.shape)))
    grid[axis] = indices
    return as_tensor(x)[tuple(grid)]


@_implements
def _roll(x: Any, shift: Any, axis: Any = None) -> Any:
    if axis is None:
        return _roll(x.ravel(), shift, 0).reshape(x.shape)
    for distance, along in np.broadcast(shift, axis):
        size = x.shape[along]
        cut = -distance % max(size, 1)
        x = np.concatenate([x.along(along, cut, size), x.along(along, 0, cut)], along)
    return x


@_implements
def _tile(x: Any, reps: Any) -> Any:
    counts = np.atleast_1d(reps).tolist()
    x = x.reshape((1,) * (len(counts) - x.ndim) + x.shape)
    for axis, count in enumerate(counts, x.ndim - len(counts)):
        x = np.concatenate([x] * count, axis)
    return x


@_implements
def _repeat(x: Any, repeats: Any, axis: int | None = None) -> Any:
    x, axis = (x.ravel(), 0) if axis is None else (x, normalize_axis_index(axis, x.ndim))
    if np.ndim(repeats):
        return x.take(np.arange(x.shape[axis]).repeat(repeats), axis)
    spread = np.expand_dims(x, axis + 1)
    repeated = np.broadcast_to(spread, resized(spread.shape, axis + 1, repeats))
    return repeated.reshape(resized(x.shape, axis, x.shape[axis] * repeats))


@_implements
def _pad(x: Any, pad_width: Any, mode: str = "constant", *, constant_values: float = 0) -> Any:
    widths = np.broadcast_to(pad_width, (x.ndim, 2)).tolist()
    if np.min(pad_width) < 0 or mode not in ("constant", "edge", "reflect", "symmetric", "wrap"):
        raise ValueError("expects widths from 0 up, and the mode constant, edge, reflect, symmetric or wrap")
    if mode == "constant" and constant_values == 0:
        return x.apply(ops.Pad(tuple(map(tuple, widths))))
    for axis, (before, after) in enumerate(widths):
        if (before or after) and mode == "constant":
            left, right = (full(resized(x.shape, axis, size), constant_values, x.dtype) for size in (before, after))
            x = np.concatenate([left, x, right], axis)
        elif before or after:
            x = x.take(np.pad(np.arange(x.shape[axis]), (before, after), mode), axis)  # type: ignore[call-overload]
    return x.copy()


@_implements
def _matmul(a: Any, b: Any) -> Any:
    a, b = as_tensor(a), as_tensor(b)
    if not a.ndim or not b.ndim or a.shape[-1] != b.shape[-min(2, b.ndim)]:
        raise ValueError(f"cannot multiply {a.shape} by {b.shape}")
    rows, columns = ("i" if a.ndim > 1 else ""), ("j" if b.ndim > 1 else "")
    return _einsum(f"...{rows}k,...k{columns}->...{rows}{columns}", a, b)


@_implements
def _dot(a: Any, b: Any) -> Any:
    if np.ndim(b) > 2:
        raise ValueError("takes a vector or a matrix on the right; use @ or np.einsum")
    return a @ b if np.ndim(a) and np.ndim(b) else a * b


@_implements
def _einsum(subscripts: str, *operands: Any, optimize: Any = None) -> Any:
    """Operands are multiplied from left to right. No operand may repeat a letter."""
    tensors = [as_tensor(operand, FLOAT) for operand in operands]
    terms, result = _spelled_out(subscripts, [x.ndim for x in tensors])
    sizes: dict[str, int] = {}
    for letters, x in zip(terms, tensors, strict=True):
        if len(set(letters)) != x.ndim or len(letters) != x.ndim:
            raise ValueError(f"{subscripts!r} needs {x.ndim} different letters for an operand of {x.shape}")
        for letter, size in zip(letters, x.shape, strict=True):
            (sizes[letter],) = np.broadcast_shapes((sizes.get(letter, 1),), (size,))
    if len(set(result)) != len(result) or not set(result) <= sizes.keys():
        raise ValueError(f"the result of {subscripts!r} must have different letters, each from an operand")
    total, letters = _without(tensors[0], terms[0], sizes, result + "".join(terms[1:]))
    for number in range(1, len(terms)):
        needed = result + "".join(terms[number + 1 :])
        factor, own = _without(tensors[number], terms[number], sizes, needed + letters)
        total, letters = _without(total, letters, sizes, needed + own)
        kept = "".join(letter for letter in dict.fromkeys(needed) if letter in letters + own)
        total, letters = _contracted(total, letters, factor, own, kept), kept
    return total.transpose([letters.index(letter) for letter in result]).copy()


def _spelled_out(subscripts: str, ranks: Sequence[int]) -> tuple[list[str], str]:
    """The letters of each operand and of the result, with unused letters in place of `...`."""
    given, arrow, result = subscripts.replace(" ", "").partition("->")
    terms = given.split(",")
    if len(terms) != len(ranks):
        raise ValueError(f"{subscripts!r} names {len(terms)} operands, but got {len(ranks)}")
    if not arrow:
        result = "..." + "".join(sorted(letter for letter in given if letter.isalpha() and given.count(letter) == 1))
    counts = [rank - len(term) + 3 if "..." in term else 0 for term, rank in zip(terms, ranks, strict=True)]
    spare = "".join(itertools.islice((x for x in string.ascii_letters if x not in subscripts), max(0, *counts)))
    terms = [term.replace("...", spare[len(spare) - count :]) for term, count in zip(terms, counts, strict=True)]
    return terms, result.replace("...", spare)


def _without(x: Any, letters: str, sizes: dict[str, int], needed: str) -> tuple[Any, str]:
    """Sums over the axes whose letters are not `needed`, and drops those that are only broadcast."""
    axes = [axis for axis, letter in enumerate(letters) if letter not in needed or x.shape[axis] != sizes[letter]]
    return (x.sum(axes) if axes else x), "".join(letter for axis, letter in enumerate(letters) if axis not in axes)


def _contracted(a: Tensor, left: str, b: Tensor, right: str, result: str) -> Any:
    """Transposed operands are read as they lie, so that their gradients come out in their own order."""
    factors = []
    for x, letters in ((a, left), (b, right)):
        while isinstance(op := x.node.op, ops.Transpose):
            x, letters = Tensor(x.node.inputs[0]), "".join(letters[op.axes.index(axis)] for axis in range(x.ndim))
        factors.append((x, letters))
    if result and result[-1] not in right:
        factors.reverse()  # The kernels vectorise along the columns of the right factor.
    (a, left), (b, right) = factors
    return a.apply(ops.Contract(left, right, result), b)
