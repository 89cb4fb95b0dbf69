"""What a layer can ask of the net while it records its work."""

from __future__ import annotations

import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

from flowlayers.compiler.program import Program
from flowlayers.compiler.views import Shape, resized
from flowlayers.tensor import randomness
from flowlayers.tensor.tensor import Tensor

Region = tuple[slice, ...]


class Wire(Protocol):
    """Records messages to the other ranks."""

    def send(self, x: Tensor, rank: int) -> None: ...

    def receive(self, shape: Shape, rank: int) -> Tensor: ...

    def total(self, *values: Tensor) -> list[Tensor]: ...


@dataclass(frozen=True)
class Portion:
    """The `size` records (`axis` 0) or features (1) from `start` on, of `whole`, that one rank works on.

    A rank with no records is `idle`. It goes through the layer on one row of zeros, to take part in its totals.
    """

    axis: int
    start: int
    size: int
    whole: int
    idle: bool = False


@dataclass
class Call:
    """One use of a layer in one plan. `backward` gets the Call that `forward` got, with `output` filled in."""

    program: Program
    name: str
    training: bool
    state: Callable[[str, Shape, float, Region], Tensor]
    """A region of the model's array for a key and a shape, which starts at a value and lasts from step to step."""
    portion: Portion | None = None
    wire: Wire | None = None
    output: Any = None
    owns_input: bool = False
    """Whether nothing else, forward or backward, will read the first input."""
    needs_input_gradient: bool = True
    """Unread gradients are dropped anyway; this is for a layer that would lay memory out differently for one."""
    saved: dict[str, Any] = field(default_factory=dict)
    reports: dict[str, tuple[Tensor, Tensor | None]] = field(default_factory=dict)
    _draws: int = 0

    def uniform(self, shape: Shape) -> Tensor:
        """Random values between 0 and 1, fixed by the seed, the step, the layer's name and their index."""
        return randomness.uniform(*self._next_key(), *self._within(shape))

    def normal(self, shape: Shape) -> Tensor:
        return randomness.normal(*self._next_key(), *self._within(shape))

    def memory(self, key: str, shape: Shape, start: float = 0.0) -> Tensor:
        """An array of this layer's own that lasts between steps. Checkpoints hold it, but model files do not."""
        whole, region = self._within(shape)
        if self.portion and self.portion.idle and region:
            self.state(f"{self.name}.{key}", whole, start, (slice(0, 0),))
            return self.program.empty(shape)
        return self.state(f"{self.name}.{key}", whole, start, region)

    def report(self, key: str, value: Tensor, count: Tensor | None = None) -> None:
        """Adds a scalar to the metrics. Its mean over batches and ranks is weighted by `count`, or else by size."""
        self.reports[key] = (value, count)

    def records(self, x: Tensor) -> int:
        """The length of the batch, over all ranks, of which `x` is this rank's share."""
        return self.portion.whole if self.shares_batch and self.portion else x.shape[0]

    def total(self, *values: Tensor) -> list[Tensor]:
        """Each value, summed over the ranks that share the batch."""
        if not (self.shares_batch and self.portion and self.wire):
            return list(values)
        return self.wire.total(*(self.program.full(x.shape, 0) if self.portion.idle else x for x in values))

    @property
    def shares_batch(self) -> bool:
        return self.portion is not None and self.portion.axis == 0

    def _within(self, shape: Shape) -> tuple[Shape, Region]:
        """The shape over all ranks of an array that has `shape` on this one, and this rank's region of it."""
        portion = self.portion
        if portion is None or shape[portion.axis : portion.axis + 1] != (portion.size,):
            return shape, ()
        axis, own = portion.axis, slice(portion.start, portion.start + portion.size)
        return resized(shape, axis, portion.whole), (*[slice(None)] * axis, own)

    def _next_key(self) -> tuple[Tensor, int]:
        self._draws += 1
        return self.state(RANDOM_KEY, (2,), 0.0, ()), zlib.crc32(f"{self.name} {self._draws}".encode()) & 0xFFFFFE


RANDOM_KEY = "random key"
