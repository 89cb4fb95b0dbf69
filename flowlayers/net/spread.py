"""How an array lies over the ranks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from flowlayers.compiler.views import Shape, resized


@dataclass(frozen=True)
class Spread:
    """Rank k has the next `sizes[k]` indices of `axis`. With no axis, each rank whose size is 1 has all of it."""

    axis: int | None
    sizes: tuple[int, ...]

    @staticmethod
    def cut(axis: int, length: int, ranks: int) -> Spread:
        """Equal parts, with the remainder in the last, as in SINGA."""
        return Spread(axis, (length // ranks,) * (ranks - 1) + (length // ranks + length % ranks,))

    @staticmethod
    def whole_on(rank: int, ranks: int) -> Spread:
        return Spread(None, tuple(int(each == rank % ranks) for each in range(ranks)))

    @property
    def holders(self) -> list[int]:
        return [rank for rank, size in enumerate(self.sizes) if size]

    def span(self, rank: int) -> range:
        return range(sum(self.sizes[:rank]), sum(self.sizes[: rank + 1]))

    def shape(self, whole: Shape, rank: int) -> Shape:
        return whole if self.axis is None else resized(whole, self.axis, self.sizes[rank])

    def region(self, rank: int) -> tuple[slice, ...]:
        span = self.span(rank)
        return () if self.axis is None else (*[slice(None)] * self.axis, slice(span.start, span.stop))

    def joined(self, parts: Sequence[Any]) -> np.ndarray:
        """The whole array, from what each rank has."""
        held = [parts[rank] for rank in self.holders]
        return held[0] if self.axis is None else np.concatenate(held, self.axis)
