"""Runs calls that mostly wait, such as requests to a server, on threads of their own.

Each thread ends with its call. So there is no pool to exhaust when such a call starts others, and none to lose in a
fork. Starting a thread costs far less than the request that it makes.
"""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, Generic, TypeVar

from flowlayers.stream.worker import check_stopped, stop_on

T = TypeVar("T")
R = TypeVar("R")
CALLS_AT_ONCE = 32


class Background(Generic[R]):
    """A call that has started on another thread."""

    def __init__(self, function: Callable[..., R], *arguments: Any) -> None:
        self._stop, self._done = threading.Event(), threading.Event()
        self._outcome: Future[R] = Future()
        threading.Thread(target=self._run, args=(function, arguments), name="flowlayers request", daemon=True).start()

    def wait(self) -> bool:
        """Waits for the call to end, and returns whether it succeeded. Closing the stream, or Ctrl-C, ends the wait."""
        while not self._done.wait(0.05):
            check_stopped()
        return self._outcome.exception() is None

    def result(self) -> R:
        """Waits for the call, and returns its result or raises its exception."""
        self.wait()
        return self._outcome.result()

    def cancel(self) -> None:
        """Makes the call end at its next `check_stopped`."""
        self._stop.set()

    def _run(self, function: Callable[..., R], arguments: tuple[Any, ...]) -> None:
        stop_on(self._stop)
        try:
            self._outcome.set_result(function(*arguments))
        except BaseException as error:
            self._outcome.set_exception(error)
        self._done.set()


def concurrently(function: Callable[[T], R], items: Sequence[T], at_once: int = CALLS_AT_ONCE) -> list[R]:
    """Returns `function(item)` for each item, with up to `at_once` calls at once.

    If several calls fail, the earliest item's exception is raised, so that timing does not decide the message.
    """
    if len(items) <= 1:
        return [function(item) for item in items]
    waiting = enumerate(items)
    results: dict[int, R] = {}
    failures: dict[int, Exception] = {}

    def work() -> None:
        while not failures and (taken := next(waiting, None)):
            check_stopped()
            number, item = taken
            try:
                results[number] = function(item)
            except Exception as error:
                failures[number] = error

    calls: list[Background[None]] = []
    try:
        calls.extend(Background(work) for _ in range(min(len(items), at_once)))
        for call in calls:
            call.result()
    finally:
        for call in calls:
            call.cancel()
    if failures:
        raise failures[min(failures)]
    return [results.pop(number) for number in range(len(items))]


def for_each(function: Callable[[T], R], items: Sequence[T], is_remote: bool) -> list[R]:
    """Returns `function(item)` for each item: side by side if the calls wait for servers, and otherwise in turn."""
    return concurrently(function, items) if is_remote else [function(item) for item in items]
