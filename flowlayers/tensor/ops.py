"""The operations that make, move, reduce and multiply arrays. Gradient rules work on tensors, in NumPy's notation."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from flowlayers.tensor.graph import Op
from flowlayers.tensor.shapes import FLOAT, Shape, inverse_order, resized


@dataclass(frozen=True, eq=False)
class Source(Op):
    """An operation that states its own shape and type."""

    sizes: Shape = field(repr=False)
    kind: np.dtype = field(repr=False)

    def shape(self, *shapes: Shape) -> Shape:
        return self.sizes

    def dtype(self, *dtypes: np.dtype) -> np.dtype:
        return self.kind


@dataclass(frozen=True, eq=False)
class Input(Source):
    """An array outside the graph, as it is when the graph starts. `array` says where it lies on a device."""

    name: str
    array: Any = field(default=None, repr=False)

    has_effect = True  # The host may write it, even if nothing reads it.


@dataclass(frozen=True)
class Fill(Source):
    """An array with one value everywhere."""

    value: float

    def evaluate(self) -> np.ndarray:
        return np.broadcast_to(np.array(self.value, float if self.kind == FLOAT else self.kind), self.sizes)


@dataclass(frozen=True, eq=False)
class Constant(Source):
    values: np.ndarray = field(repr=False)

    def evaluate(self) -> np.ndarray:
        return self.values


@dataclass(frozen=True)
class Item(Source):
    """One of the results of an operation that has several."""

    index: int

    fans_in = fans_out = False

    def evaluate(self, results: Sequence[np.ndarray]) -> np.ndarray:
        return results[self.index]


class OneToOne(Op):
    """An operation that only moves elements, each to one place at most."""

    fans_in = fans_out = False


@dataclass(frozen=True)
class Alias(OneToOne):
    """The same values under a new node, which has a gradient of its own."""

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        return x

    def gradients(self, dy: Any, y: Any, x: Any) -> list[Any]:
        return [dy]


@dataclass(frozen=True)
class StopGradient(Alias):
    def gradients(self, dy: Any, y: Any, x: Any) -> list[Any]:
        return [None]


@dataclass(frozen=True)
class FusionBarrier(Alias):
    """The same values, which are written to memory and not fused into their readers."""


@dataclass(frozen=True)
class Reshape(OneToOne):
    sizes: Shape = field(repr=False)

    def shape(self, x: Shape) -> Shape:
        return self.sizes

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        return np.reshape(x, self.sizes)

    def gradients(self, dy: Any, y: Any, x: Any) -> list[Any]:
        return [dy.reshape(x.shape)]


@dataclass(frozen=True)
class Transpose(OneToOne):
    axes: Shape

    def shape(self, x: Shape) -> Shape:
        return tuple(x[axis] for axis in self.axes)

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        return np.transpose(x, self.axes)

    def gradients(self, dy: Any, y: Any, x: Any) -> list[Any]:
        return [dy.transpose(inverse_order(self.axes))]


@dataclass(frozen=True)
class Broadcast(Op):
    sizes: Shape = field(repr=False)

    fans_in = False

    def shape(self, x: Shape) -> Shape:
        return self.sizes

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        return np.broadcast_to(x, self.sizes)

    def gradients(self, dy: Any, y: Any, x: Any) -> list[Any]:
        return [dy.sum_to(x.shape)]


@dataclass(frozen=True)
class Slice(OneToOne):
    """The indices in one range along each axis."""

    ranges: tuple[range, ...]

    def shape(self, x: Shape) -> Shape:
        return tuple(map(len, self.ranges))

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        return np.asarray(x)[np.ix_(*self.ranges)]

    def gradients(self, dy: Any, y: Any, x: Any) -> list[Any]:
        if dy.size and all(chosen.step == 1 for chosen in self.ranges):
            widths = tuple((r.start, size - r.start - len(r)) for r, size in zip(self.ranges, x.shape, strict=True))
            return [dy.apply(Pad(widths))]
        return [np.zeros_like(x).apply(Assign(self.ranges), dy)]


@dataclass(frozen=True)
class Assign(Op):
    """A copy of the first input, with the second in place of a Slice of it."""

    ranges: tuple[range, ...]

    fans_in = False

    def evaluate(self, base: np.ndarray, value: np.ndarray) -> np.ndarray:
        result = np.array(base)
        result[np.ix_(*self.ranges)] = value
        return result

    def gradients(self, dy: Any, y: Any, base: Any, value: Any) -> list[Any]:
        return [dy.apply(self, np.zeros_like(value)), dy.apply(Slice(self.ranges))]


@dataclass(frozen=True)
class Pad(OneToOne):
    """The input with a border of zeros. `widths` has a (before, after) pair for each axis."""

    widths: tuple[tuple[int, int], ...]

    def shape(self, x: Shape) -> Shape:
        return tuple(before + size + after for size, (before, after) in zip(x, self.widths, strict=True))

    def interior(self, x: Shape) -> tuple[range, ...]:
        """Where an input of the shape `x` lies in the result."""
        return tuple(range(before, before + size) for size, (before, _) in zip(x, self.widths, strict=True))

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        return np.pad(x, self.widths) if self.widths else x

    def gradients(self, dy: Any, y: Any, x: Any) -> list[Any]:
        return [dy.apply(Slice(self.interior(x.shape)))]


@dataclass(frozen=True)
class Concatenate(Op):
    axis: int

    fans_in = False  # It may fan out, since several of its inputs may hold the same element.

    def shape(self, *shapes: Shape) -> Shape:
        return resized(shapes[0], self.axis, sum(shape[self.axis] for shape in shapes))

    def regions(self, shapes: Sequence[Shape]) -> list[tuple[range, ...]]:
        """Where each input lies in the result."""
        regions, start = [], 0
        for shape in shapes:
            ranges = [range(size) for size in shape]
            ranges[self.axis] = range(start, start + shape[self.axis])
            regions.append(tuple(ranges))
            start += shape[self.axis]
        return regions

    def evaluate(self, *parts: np.ndarray) -> np.ndarray:
        return np.concatenate(parts, self.axis)

    def gradients(self, dy: Any, y: Any, *parts: Any) -> list[Any]:
        return [dy.apply(Slice(region)) for region in self.regions([part.shape for part in parts])]


@dataclass(frozen=True)
class Reduce(Op):
    """The sum or the maximum along `axes`, which stay with size 1. Equal maxima share the gradient evenly."""

    combine: Literal["add", "maximum"]
    axes: Shape

    fans_out = False

    def shape(self, x: Shape) -> Shape:
        return tuple(1 if axis in self.axes else size for axis, size in enumerate(x))

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        return getattr(np, self.combine).reduce(x, self.axes, x.dtype, keepdims=True)

    def gradients(self, dy: Any, y: Any, x: Any) -> list[Any]:
        if self.combine == "add":
            return [np.broadcast_to(dy, x.shape)]
        chosen = x == y
        return [np.where(chosen, dy / chosen.sum(self.axes, keepdims=True), 0)]


@dataclass(frozen=True)
class Contract(Op):
    """np.einsum of two inputs, with a letter for each axis. Each letter is in at least two of the three strings."""

    left: str
    right: str
    result: str

    def shape(self, a: Shape, b: Shape, *_: Shape) -> Shape:
        sizes = dict(zip(self.left + self.right, a + b, strict=True))
        return tuple(sizes[letter] for letter in self.result)

    def evaluate(self, a: np.ndarray, b: np.ndarray, *_: np.ndarray) -> np.ndarray:
        return np.einsum(f"{self.left},{self.right}->{self.result}", a, b)

    def gradients(self, dy: Any, y: Any, a: Any, b: Any) -> list[Any]:
        da = np.einsum(f"{self.result},{self.right}->{self.left}", dy, b)
        return [da, np.einsum(f"{self.left},{self.result}->{self.right}", a, dy)]

    def curvatures(self, h: Any, y: Any, a: Any, b: Any) -> list[Any]:
        return self.gradients(h, y, a * a, b * b)


VIEWS = (Reshape, Transpose, Broadcast, Slice)
"""The operations that only choose another walk over their input's values."""
