"""Several ranks in one process, for trying a partitioned net with no MPI."""

from __future__ import annotations

import collections
import pickle
import threading
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from flowlayers.net.ranks import Pending, Ranks, T


def in_one_process(count: int, work: Callable[[Ranks], T]) -> list[T]:
    """What `work` gives on each of `count` ranks. The first error on any of them ends all, and is raised.

    Each has a thread, rank 0 the caller's. They take turns: one runs until it must wait for another.
    """
    hub, results = _Hub(count), dict[int, T]()

    def serve(rank: int) -> None:
        with hub.turn:
            try:
                results[rank] = work(_Member(hub, rank))
            except BaseException as error:
                hub.failure = hub.failure or error
            hub.running -= 1
            hub.wake()

    threads = [threading.Thread(target=serve, args=(rank,), name="flowlayers rank") for rank in range(1, count)]
    try:
        with hub.turn:
            for thread in threads:
                thread.start()
            serve(0)
    finally:
        for thread in threads:
            thread.join()
    if hub.failure:
        raise hub.failure
    return [results[rank] for rank in range(count)]


class _Abandoned(BaseException):
    """Another rank has failed."""


class _Hub:
    def __init__(self, count: int) -> None:
        self.size = self.running = count
        self.turn = threading.Condition()
        self.mail: dict[Hashable, Any] = {}
        self.stuck: set[int] = set()
        """The ranks that have waited in vain since anything last changed."""
        self.failure: BaseException | None = None

    def wake(self) -> None:
        self.stuck.clear()
        self.turn.notify_all()


class _Member(Ranks):
    def __init__(self, hub: _Hub, rank: int) -> None:
        self._hub, self.rank, self.size = hub, rank, hub.size
        self._counts: collections.Counter[Hashable] = collections.Counter()

    def gather(self, value: T) -> list[T]:
        found: list[T] = []
        self.wait(self._collective("gather", pickle.dumps(value), lambda parts: found.extend(map(pickle.loads, parts))))
        return found

    def start_sum(self, array: np.ndarray) -> Pending:
        return self._collective(f"sum of {array.size}", array.copy(), lambda parts: np.sum(parts, axis=0, out=array))

    def start_send(self, array: np.ndarray, rank: int) -> Pending:
        """It is through only once it has been taken, as a long message is under MPI."""
        self._hub.mail[key := (self.rank, rank, self._next(("to", rank)), array.size)] = array
        self._hub.wake()
        return lambda: key not in self._hub.mail

    def start_receive(self, array: np.ndarray, rank: int) -> Pending:
        key = (rank, self.rank, self._next(("from", rank)), array.size)
        return self._taking([key], lambda parts: np.copyto(array, parts[0]))

    def wait(self, pending: Pending) -> None:
        hub = self._hub
        while not pending():
            if hub.failure:
                raise _Abandoned
            hub.stuck.add(self.rank)
            if len(hub.stuck) == hub.running:
                raise RuntimeError("the ranks wait for each other; every rank must make the same calls in one order")
            hub.turn.wait()

    def _collective(self, kind: str, value: Any, use: Callable[[list[Any]], object]) -> Pending:
        number = self._next("collective")
        self._hub.mail |= {(self.rank, rank, kind, number): value for rank in range(self.size)}
        self._hub.wake()
        return self._taking([(rank, self.rank, kind, number) for rank in range(self.size)], use)

    def _taking(self, keys: list[Any], use: Callable[[list[Any]], object]) -> Pending:
        def pending() -> bool:
            if keys and all(key in self._hub.mail for key in keys):
                with np.errstate(all="ignore"):
                    use([self._hub.mail.pop(key) for key in keys])
                keys.clear()
                self._hub.wake()
            return not keys

        return pending

    def _next(self, lane: Hashable) -> int:
        self._counts[lane] += 1
        return self._counts[lane]
