"""Formulas in the batch size, and how to find one from the values that it takes at several batch sizes.

Each `fit_` function takes a mapping from batch size to value. It returns the value itself if that never changes, or
else a Formula that gives every one of the values, and raises NoFormula if it finds none.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

_TOLERANCE = 1e-6
"""Relative. A layer may have computed a constant in float32."""
_SPARE_SAMPLES = 2
"""A formula must hold at so many more batch sizes than it has coefficients."""


class NoFormula(Exception):
    """Something changes with the batch size in a way that no Formula follows."""


@dataclass(frozen=True)
class Formula:
    """One of ONNX's operators on formulas, numbers and arrays. Whole numbers are int64, and others float32.

    "Batch" is the batch size, "Float" converts a whole number, and "Indices" is arange(size).reshape(shape).
    """

    operator: str
    operands: tuple[Any, ...] = ()


BATCH = Formula("Batch")
Size = int | Formula


def _divide(a: Any, b: Any) -> Any:
    """As ONNX's Div, which rounds a quotient of whole numbers towards zero."""
    return np.divide(a, b) if np.result_type(a, b).kind == "f" else np.sign(a) * (abs(a) // b)


_MEANINGS: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": _divide,
    "Min": np.minimum,
    "Max": np.maximum,
    "Sqrt": np.sqrt,
    "Log": np.log,
    "Equal": np.equal,
    "Less": np.less,
    "Where": np.where,
    "Float": lambda x: np.asarray(x, float),
    "Indices": lambda size, shape: np.arange(size).reshape(shape),
}


def value_at(x: Any, batch: int) -> Any:
    """The value of a formula at one batch size. Anything else is its own value."""
    if not isinstance(x, Formula):
        return x
    if x.operator == "Batch":
        return batch
    with np.errstate(all="ignore"):
        value = _MEANINGS[x.operator](*(value_at(operand, batch) for operand in x.operands))
    return value if np.ndim(value) else np.asarray(value).item()


def plus(a: Any, b: Any) -> Any:
    return _combined("Add", 0, a, b)


def times(a: Any, b: Any) -> Any:
    return _combined("Mul", 1, a, b)


def product(sizes: Sequence[Size]) -> Size:
    """The numbers are multiplied first, so that the formula is the one that `fit_size` finds for c·n."""
    constant = math.prod(size for size in sizes if isinstance(size, int))
    return times(functools.reduce(times, [size for size in sizes if isinstance(size, Formula)], 1), constant)


def _combined(operator: str, neutral: int, a: Any, b: Any) -> Any:
    if not isinstance(a, Formula) and not isinstance(b, Formula):
        return _MEANINGS[operator](a, b) if np.ndim(a) or np.ndim(b) else _MEANINGS[operator](a, b).item()
    for one, other in ((a, b), (b, a)):
        if not isinstance(one, Formula) and np.all(one == neutral):
            return other
    return Formula(operator, (a, b))


def agree(a: Any, b: Any) -> bool:
    """Whether a is b: exactly if b holds whole numbers, and otherwise but for rounding."""
    a, b = np.asarray(a), np.asarray(b)
    if b.dtype.kind != "f":
        return bool(np.all(a == b))
    largest = np.abs(b[np.isfinite(b)]).max(initial=0)
    return bool(np.allclose(a, b, rtol=_TOLERANCE, atol=largest * 1e-12, equal_nan=True))


def _first_that_fits(candidates: Iterator[Any], samples: Mapping[int, Any]) -> Any:
    with np.errstate(all="ignore"):
        for candidate in candidates:
            if all(agree(value_at(candidate, batch), value) for batch, value in samples.items()):
                return candidate
    raise NoFormula


def fit_size(samples: Mapping[int, int]) -> Size:
    """Finds polynomials up to the cube, quotients such as 3·(n // 2) + 1, and either with a bound, as in min(n, 4)."""
    values = set(samples.values())
    return int(values.pop()) if len(values) == 1 else _fit_size(tuple(sorted(samples.items())))


@functools.lru_cache(maxsize=1024)
def _fit_size(pairs: tuple[tuple[int, int], ...]) -> Size:
    samples = {batch: int(value) for batch, value in pairs}
    return _first_that_fits(itertools.chain(_unbounded(samples), _bounded(samples)), samples)


def _unbounded(samples: Mapping[int, int]) -> Iterator[Size]:
    points = list(samples.items())
    for count in range(2, min(4, len(points) - _SPARE_SAMPLES) + 1):
        coefficients = _interpolated(points[:count])
        divisor = math.lcm(*(each.denominator for each in coefficients))
        yield _quotient(_polynomial([int(each * divisor) for each in coefficients], BATCH), divisor)
    (first, start), (last, end) = points[0], points[-1]
    if len(points) < 4 + _SPARE_SAMPLES or start == end:
        return
    unit = math.gcd(*(value - start for _, value in points)) * (1 if end > start else -1)
    slope = Fraction((end - start) // unit, last - first).limit_denominator(256)
    # The least offset at which slope·n + offset, rounded down, is not below any of the values.
    offset = max((value - start) // unit * slope.denominator - slope.numerator * batch for batch, value in points)
    whole, offset = divmod(offset, slope.denominator)  # Div rounds down only what is not negative.
    steps = _quotient(plus(times(BATCH, slope.numerator), offset), slope.denominator)
    yield plus(times(steps, unit), start + whole * unit)


def _bounded(samples: Mapping[int, int]) -> Iterator[Size]:
    for operator, bound in (("Min", max(samples.values())), ("Max", min(samples.values()))):
        free = {batch: value for batch, value in samples.items() if value != bound}
        if len(samples) <= 3 + _SPARE_SAMPLES:
            return
        (batch, value), *_ = free.items()
        lines = [times(BATCH, value // batch)] if len(free) < 4 else []
        if 1 < len(free) < 4:
            lines.append(_polynomial([int(each) for each in _interpolated(list(free.items())[:2])], BATCH))
        yield from (Formula(operator, (line, bound)) for line in (*lines, *_unbounded(free)))


def _interpolated(points: list[tuple[int, int]]) -> list[Fraction]:
    """The coefficients of the polynomial through the points, the constant first, by Lagrange's formula."""
    total = np.full(len(points), Fraction(0))
    for batch, value in points:
        term = np.array([Fraction(value)])
        for other, _ in points:
            if other != batch:
                term = np.convolve(term, np.array([Fraction(-other), Fraction(1)])) / (batch - other)
        total = total + term
    return list(total)


def _polynomial(coefficients: list[Any], x: Formula) -> Any:
    total = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        total = plus(times(x, total), coefficient) if total else coefficient
    return total


def _quotient(x: Size, divisor: int) -> Size:
    return x if divisor == 1 else Formula("Div", (x, divisor))


def fit_float(samples: Mapping[int, float]) -> float | Formula:
    """Finds a size or a ratio of polynomials, and the reciprocal, the square root or the logarithm of one."""
    return _first_that_fits(_float_candidates(samples), samples)


def _float_candidates(samples: Mapping[int, float]) -> Iterator[Any]:
    batches, values = np.array(list(samples), float), np.array(list(samples.values()), float)
    yield values[0].item()
    sign = float(np.sign(values[-1]))
    inverses: list[tuple[np.ndarray, Callable[[Any], Any]]] = [
        (values, lambda x: x),
        (1 / values, lambda x: Formula("Div", (1.0, x))),
        (values**2, lambda x: times(Formula("Sqrt", (x,)), sign)),
        (values**-2, lambda x: Formula("Div", (sign, Formula("Sqrt", (x,))))),
        (np.exp(values), lambda x: Formula("Log", (x,))),
    ]
    for inner, outer in inverses:
        if not np.isfinite(inner).all():
            continue
        if abs(inner).max() < 2**53 and agree(inner.round(), inner):
            with contextlib.suppress(NoFormula):
                yield outer(Formula("Float", (fit_size(dict(zip(samples, map(round, inner), strict=True))),)))
        for above, below in ((1, 0), (2, 0), (1, 1)):
            if len(samples) >= above + below + 1 + _SPARE_SAMPLES:
                yield outer(_ratio(batches, inner, above, below))


def _ratio(batches: np.ndarray, values: np.ndarray, above: int, below: int) -> Any:
    """p(n) / q(n) for polynomials of the degrees `above` and `below`, of which q has the leading coefficient 1."""
    count = above + below + 1
    n, y = batches[:count, None], values[:count, None]
    terms = np.hstack([n ** np.arange(above + 1), -y * n ** np.arange(below)])
    solution = np.linalg.lstsq(terms, (y * n**below)[:, 0])[0]
    solution = np.where(abs(solution * terms[-1]) < _TOLERANCE * abs(solution * terms[-1]).max(), 0, solution).tolist()
    batch = Formula("Float", (BATCH,))
    numerator = _polynomial(solution[: above + 1], batch)
    return Formula("Div", (numerator, _polynomial([*solution[above + 1 :], 1.0], batch))) if below else numerator


def fit_table(samples: Mapping[int, np.ndarray], shape: tuple[Size, ...]) -> Any:
    """Finds what gives each of the arrays when it is broadcast to `shape`. Booleans are taken as whole numbers.

    Along the axes that change with the batch, the values may be constant, or rise evenly as np.arange's do. Across two
    such axes they may also be a diagonal or a triangle.
    """
    tables = {n: x.astype(float if x.dtype.kind == "f" else np.int64) for n, x in samples.items() if x.size}
    return _first_that_fits(_table_candidates(tables, shape), tables) if tables else 0


def _table_candidates(tables: Mapping[int, np.ndarray], shape: tuple[Size, ...]) -> Iterator[Any]:
    axes = [axis for axis, size in enumerate(shape) if isinstance(size, Formula)]
    indices = [Formula("Indices", (shape[axis], (-1,) + (1,) * (len(shape) - axis - 1))) for axis in axes]
    is_float = next(iter(tables.values())).dtype.kind == "f"

    def entries(*place: int) -> dict[int, np.ndarray]:
        """What lies at one place along the changing axes, in each table that is large enough to have it."""
        index = [slice(None)] * len(shape)
        for axis, at in zip(axes, place, strict=True):
            index[axis] = slice(at, at + 1)
        return {batch: part for batch, table in tables.items() if (part := table[tuple(index)]).size}

    corner = entries(*[0] * len(axes))
    with contextlib.suppress(NoFormula):
        total = _fit_array(corner)
        yield total
        for index, place in zip(indices, np.eye(len(axes), dtype=int), strict=True):
            step = _fit_array({batch: part - corner[batch] for batch, part in entries(*place).items()})
            total = plus(total, times(Formula("Float", (index,)) if is_float else index, step))
        yield total
    if len(axes) == 2:
        with contextlib.suppress(NoFormula):
            diagonal, above, below = (_fit_array(entries(*place)) for place in ((0, 0), (0, 1), (1, 0)))
            beside = Formula("Where", (Formula("Less", tuple(indices)), above, below))
            yield Formula("Where", (Formula("Equal", tuple(indices)), diagonal, beside))


def _fit_array(samples: Mapping[int, np.ndarray]) -> Any:
    """For arrays of one shape: a + b·f(n), where f is the formula of the entry that changes least."""
    if not samples:
        raise NoFormula
    first, last = samples[min(samples)], samples[max(samples)]
    if all(agree(each, first) for each in samples.values()):
        return first
    change = np.where(last == first, 0, last - first)
    place = np.where(change == 0, np.inf, abs(change)).argmin()
    series = {batch: each.flat[place].item() for batch, each in samples.items()}
    if first.dtype.kind == "f":
        slope = change / change.flat[place]
        rest = first - slope * first.flat[place]
        return plus(times(fit_float(series), slope), np.where(abs(rest) < _TOLERANCE * abs(first), 0, rest))
    slope = change // (change.flat[place] or 1)
    return plus(times(fit_size(series), slope), first - slope * first.flat[place])
