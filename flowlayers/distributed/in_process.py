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
    """Runs `work` on each of `count` simulated ranks, and returns the results. The first error ends all, and is raised.

    Each rank is a thread, and rank 0 is the caller's. Only one runs at a time, until it must wait for another.
    """
    shared, results = _SharedState(count), dict[int, T]()

    def serve(rank: int) -> None:
        with shared.turn:
            try:
                results[rank] = work(_ThreadRank(shared, rank))
            except BaseException as error:
                shared.failure = shared.failure or error
            shared.running -= 1
            shared.wake()

    threads = [threading.Thread(target=serve, args=(rank,), name="flowlayers rank") for rank in range(1, count)]
    try:
        with shared.turn:
            for thread in threads:
                thread.start()
            serve(0)
    finally:
        for thread in threads:
            thread.join()
    if shared.failure:
        raise shared.failure
    return [results[rank] for rank in range(count)]


class _OtherRankFailed(BaseException):
    """Another rank has failed."""


class _SharedState:
    """The messages in flight, and the lock `turn` that the running rank holds."""

    def __init__(self, count: int) -> None:
        self.size = self.running = count
        self.turn = threading.Condition()
        self.messages: dict[Hashable, Any] = {}
        self.blocked: set[int] = set()
        """The ranks that have found nothing to do since the last change. If that is all of them, it is a deadlock."""
        self.failure: BaseException | None = None

    def wake(self) -> None:
        self.blocked.clear()
        self.turn.notify_all()


class _ThreadRank(Ranks):
    def __init__(self, shared: _SharedState, rank: int) -> None:
        self._shared, self.rank, self.size = shared, rank, shared.size
        self._counts: collections.Counter[Hashable] = collections.Counter()

    def gather(self, value: T) -> list[T]:
        found: list[T] = []
        self.wait(self._collective("gather", pickle.dumps(value), lambda parts: found.extend(map(pickle.loads, parts))))
        return found

    def start_sum(self, array: np.ndarray) -> Pending:
        return self._collective(f"sum of {array.size}", array.copy(), lambda parts: np.sum(parts, axis=0, out=array))

    def start_send(self, array: np.ndarray, rank: int) -> Pending:
        """Starts a send that completes only once it has been received, as a long message does under MPI."""
        self._shared.messages[key := (self.rank, rank, self._next(("to", rank)), array.size)] = array
        self._shared.wake()
        return lambda: key not in self._shared.messages

    def start_receive(self, array: np.ndarray, rank: int) -> Pending:
        key = (rank, self.rank, self._next(("from", rank)), array.size)
        return self._receive([key], lambda parts: np.copyto(array, parts[0]))

    def wait(self, pending: Pending) -> None:
        shared = self._shared
        while not pending():
            if shared.failure:
                raise _OtherRankFailed
            shared.blocked.add(self.rank)
            if len(shared.blocked) == shared.running:
                raise RuntimeError("the ranks wait for each other; every rank must make the same calls in one order")
            shared.turn.wait()

    def _collective(self, kind: str, value: Any, use: Callable[[list[Any]], object]) -> Pending:
        number = self._next("collective")
        self._shared.messages |= {(self.rank, rank, kind, number): value for rank in range(self.size)}
        self._shared.wake()
        return self._receive([(rank, self.rank, kind, number) for rank in range(self.size)], use)

    def _receive(self, keys: list[Any], use: Callable[[list[Any]], object]) -> Pending:
        """Returns a poll that passes the messages `keys` to `use` once they have all arrived."""

        def pending() -> bool:
            if keys and all(key in self._shared.messages for key in keys):
                with np.errstate(all="ignore"):
                    use([self._shared.messages.pop(key) for key in keys])
                keys.clear()
                self._shared.wake()
            return not keys

        return pending

    def _next(self, channel: Hashable) -> int:
        self._counts[channel] += 1
        return self._counts[channel]
