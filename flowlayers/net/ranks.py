"""The ranks of a run, as one of them sees the others."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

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
