"""The ranks of a run, as one of them sees the others, and how an array lies over them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from flowlayers.tensor.shapes import Shape, resized

T = TypeVar("T")

Pending = Callable[[], bool]
"""Moves a message on, and says whether it is through."""


class Ranks:
    """One rank alone, and the interface of several.

    All ranks make their calls of `gather` and `start_sum` in the same order. Messages from one rank to another arrive
    in the order in which they were sent. An array must be left alone until its message is through.
    """

    rank, size = 0, 1

    @property
    def leads(self) -> bool:
        """Whether this is the rank that prints and writes."""
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        """Each rank's `value`, on every rank."""
        return [value]

    def from_lead(self, make: Callable[[], Any]) -> Any:
        """What `make` gives on the leading rank, where alone it is called."""
        return self.gather(make() if self.leads else None)[0]

    def start_sum(self, array: np.ndarray) -> Pending:
        """Replaces `array` by its sum over the ranks, with the same bits on each."""
        return lambda: True

    def start_send(self, array: np.ndarray, rank: int) -> Pending:
        raise NotImplementedError

    def start_receive(self, array: np.ndarray, rank: int) -> Pending:
        raise NotImplementedError

    def wait(self, pending: Pending) -> None:
        """Returns once the message is through."""

    def host(self) -> tuple[int, int | None]:
        """This rank's turn among those on its host, and the threads that are its share, or None for all."""
        return 0, None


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
