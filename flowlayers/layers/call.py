"""What a layer can ask of the net while it records its work."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Protocol

import numpy as np

from flowlayers.compiler.differentiate import grouped
from flowlayers.tensor import randomness
from flowlayers.tensor.shapes import FLOAT, Shape, resized
from flowlayers.tensor.tensor import Tensor, full

Region = tuple[slice, ...]
RANDOM_KEY = "random key"


class Messenger(Protocol):
    """Records messages to the other ranks."""

    def send(self, x: Tensor, rank: int) -> None: ...

    def receive(self, shape: Shape, dtype: np.dtype, rank: int) -> Tensor: ...

    def total(self, *values: Tensor) -> list[Tensor]: ...


@dataclass(frozen=True)
class RankSlice:
    """The `size` records (`axis` 0) or features (1) from `start` on, of `whole`, that one rank works on.

    A rank with no records is `idle`. It goes through the layer on one row of zeros, to take part in its totals.
    """

    axis: int
    start: int
    size: int
    whole: int
    idle: bool = False


class _NewArrays:
    def empty(self, shape: Shape) -> Any:
        """An array to assign to. What is left unassigned is NaN."""
        return full(shape, np.nan)

    def full(self, shape: Shape, value: float) -> Any:
        return full(shape, value)


@dataclass
class Call:
    """One use of a layer in one plan. `backward` gets the Call that `forward` got, with `output` filled in."""

    name: str
    training: bool
    state: Callable[[str, Shape, float, Region], Tensor]
    """A region of the model's array for a key and a shape, which starts at a value and lasts from step to step."""
    rank_slice: RankSlice | None = None
    messenger: Messenger | None = None
    layer: Any = None
    arguments: Sequence[Tensor] = ()
    """The inputs and then the parameters that the net gave to `layer`."""
    fields: Sequence[str] = ()
    """The names of those parameters."""
    latest: Sequence[Tensor] = ()
    """The arguments as the layer has left them, since it may assign to its parameters."""
    learned: Sequence[bool] = ()
    """Whether each argument can have a gradient, which a running mean cannot."""
    output: Any = None
    saved: dict[str, Any] = field(default_factory=dict)
    reports: dict[str, tuple[Tensor, Tensor | None]] = field(default_factory=dict)
    runs: list[tuple[Any, ...]] = field(default_factory=list)
    """The function, arguments and results of each built-in `forward` that a user's layer has called."""
    sizes: set[Shape] = field(default_factory=set)
    """The shapes of the layer's memories and random draws. On a rank, they are those of the uncut layer."""
    _first_values: dict[tuple[str, Shape], Tensor] = field(default_factory=dict)
    _is_repeated: bool = False
    _draws: int = 0

    program: ClassVar[_NewArrays] = _NewArrays()

    def uniform(self, shape: Shape) -> Any:
        """Random values between 0 and 1, fixed by the seed, the step, the layer's name and their index."""
        return randomness.uniform(*self._next_key(), *self._within(shape))

    def normal(self, shape: Shape) -> Any:
        return randomness.normal(*self._next_key(), *self._within(shape))

    def memory(self, key: str, shape: Shape, start: float = 0.0) -> Any:
        """An array of this layer's own that lasts between steps. Checkpoints hold it, but model files do not."""
        whole, region = self._within(tuple(shape))
        if self.rank_slice and self.rank_slice.idle and region:
            self.state(f"{self.name}.{key}", whole, start, (slice(0, 0),))
            return full(shape, start)
        memory = self.state(f"{self.name}.{key}", whole, start, region)
        first = self._first_values.setdefault((key, whole), memory.copy())
        return first.copy() if self._is_repeated else memory

    def report(self, key: str, value: Tensor, count: Tensor | None = None) -> None:
        """Adds a scalar to the metrics. Its mean over batches and ranks is weighted by `count`, or else by size."""
        self.reports[key] = (value, count)

    def records(self, x: Tensor) -> int:
        """The length of the batch, over all ranks, of which `x` is this rank's share."""
        return self.rank_slice.whole if self.shares_batch and self.rank_slice else x.shape[0]

    def total(self, *values: Tensor) -> list[Any]:
        """Each value, summed over the ranks that share the batch. The gradients are summed in the same way."""
        if not (self.shares_batch and self.rank_slice and self.messenger):
            return list(values)
        values = tuple(x.astype(FLOAT) for x in values)
        totals = self.messenger.total(*(full(x.shape, 0) if self.rank_slice.idle else x for x in values))
        return grouped("total", totals, values, lambda _, gradients: self.total(*gradients))

    @property
    def shares_batch(self) -> bool:
        return self.rank_slice is not None and self.rank_slice.axis == 0

    def _within(self, shape: Shape) -> tuple[Shape, Region]:
        """The shape over all ranks of an array that has `shape` on this one, and this rank's region of it."""
        share = self.rank_slice
        if share is None:
            self.sizes.add(tuple(shape))
            return shape, ()
        fits = shape[share.axis : share.axis + 1] == (share.size,)
        if not fits or resized(shape, share.axis, share.whole) not in self.sizes:
            return shape, ()
        own = slice(share.start, share.start + share.size)
        return resized(shape, share.axis, share.whole), (*[slice(None)] * share.axis, own)

    def _next_key(self) -> tuple[Tensor, int]:
        self._draws += 1
        return self.state(RANDOM_KEY, (2,), 0.0, ()), zlib.crc32(f"{self.name} {self._draws}".encode()) & 0xFFFFFE


def repeated(call: Call) -> Call:
    """A Call for recording a layer's work once more. It has the same random draws and memories, and leaves no trace."""
    return replace(call, saved={}, reports={}, runs=[], _is_repeated=True, _draws=0)
