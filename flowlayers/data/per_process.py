"""State that a forked child, or an unpickled copy, must not take over: connections, locks and what they guard."""

import os
from collections.abc import Callable
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class PerProcess(Generic[T]):
    """The result of `make(*arguments)`, made once in each process that asks for it."""

    def __init__(self, make: Callable[..., T], *arguments: Any) -> None:
        self._make, self._arguments = make, arguments
        # A child keeps its parent's too: freeing that would close connections that the two processes share.
        self._by_process: dict[int, T] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._make, *self._arguments)

    def get(self) -> T:
        """That of this process."""
        process = os.getpid()
        if process not in self._by_process:
            self._by_process.setdefault(process, self._make(*self._arguments))
        return self._by_process[process]
