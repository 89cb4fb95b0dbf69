"""What a layer can ask of the net while it records its work."""

from __future__ import annotations

import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from flowlayers.kernels import randomness
from flowlayers.kernels.program import Program
from flowlayers.kernels.tensor import Tensor
from flowlayers.kernels.views import Shape


@dataclass
class Call:
    """One use of a layer in one plan. `backward` gets the Call that `forward` got, with `output` filled in."""

    program: Program
    name: str
    training: bool
    state: Callable[[str, Shape, float], Tensor]
    """The model's array for a key and a shape, which starts at the given value and lasts from step to step."""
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
        return randomness.uniform(*self._next_key(), shape)

    def normal(self, shape: Shape) -> Tensor:
        return randomness.normal(*self._next_key(), shape)

    def memory(self, key: str, shape: Shape, start: float = 0.0) -> Tensor:
        """An array of this layer's own that lasts between steps. It is not saved with the model."""
        return self.state(f"{self.name}.{key}", shape, start)

    def report(self, key: str, value: Tensor, count: Tensor | None = None) -> None:
        """Adds a scalar to the metrics. Its mean over batches is weighted by `count`, or else by their size."""
        self.reports[key] = (value, count)

    def _next_key(self) -> tuple[Tensor, int]:
        self._draws += 1
        return self.state(RANDOM_KEY, (2,), 0.0), zlib.crc32(f"{self.name} {self._draws}".encode()) & 0xFFFFFE


RANDOM_KEY = "random key"
