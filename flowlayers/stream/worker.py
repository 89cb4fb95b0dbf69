"""Threads that do the blocking work for trio's tasks.

`trio.to_thread` would leave its idle threads behind for ten seconds. These end with their stream.
"""

import contextlib
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

import trio

T = TypeVar("T")
_JOIN_SECONDS = 0.7
"""Seconds to wait for a thread. One that is stuck in a user's function or the compiler ends when that returns."""


class Stopped(BaseException):
    """Raised on a worker's thread to abandon its work, once its stream has been closed."""


class _Local(threading.local):
    stop = threading.Event()


_local = _Local()


def stop_on(event: threading.Event) -> None:
    """Makes `check_stopped` raise on this thread once `event` is set."""
    _local.stop = event


def check_stopped() -> None:
    """Raises `Stopped` on a worker whose stream was closed. Loops over records call it, to end promptly."""
    if _local.stop.is_set():
        raise Stopped


def pause(seconds: float) -> None:
    """Sleeps for `seconds`, or raises `Stopped` as soon as the stream is closed."""
    _local.stop.wait(seconds)
    check_stopped()


class Worker:
    """One thread, started on first use, that runs one call at a time."""

    def __init__(self, name: str, stop: threading.Event) -> None:
        self._calls: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self.thread = threading.Thread(target=self._serve, args=(stop,), name=name, daemon=True)

    async def run(self, function: Callable[..., T], *arguments: Any) -> T:
        """Calls `function` on the thread. If cancelled, it returns at once and leaves the call to end by itself."""
        token, done = trio.lowlevel.current_trio_token(), trio.Event()
        result: Future[T] = Future()

        def call() -> None:
            try:
                result.set_result(function(*arguments))
            except BaseException as error:
                result.set_exception(error)
            with contextlib.suppress(trio.RunFinishedError):
                token.run_sync_soon(done.set)

        if self.thread.ident is None:
            self.thread.start()
        self._calls.put(call)
        await done.wait()
        return result.result()

    def close(self) -> None:
        """Lets the thread end after its present call."""
        self._calls.put(None)

    def _serve(self, stop: threading.Event) -> None:
        stop_on(stop)
        while call := self._calls.get():
            call()
            del call  # it holds a batch, whose memory should be free while this thread waits


class WorkerPool:
    """The worker threads of one run, which are stopped together."""

    def __init__(self) -> None:
        self._stop = threading.Event()
        self._workers: list[Worker] = []

    def add(self, name: str) -> Worker:
        """Adds a worker and returns it."""
        self._workers.append(Worker(f"flowlayers {name}", self._stop))
        return self._workers[-1]

    async def close(self) -> None:
        """Stops every worker and waits for the threads to end, even when cancelled."""
        self._stop.set()
        for worker in self._workers:
            worker.close()
        deadline = time.monotonic() + _JOIN_SECONDS
        for worker in self._workers:
            # Real time, in short waits: trio's clock may be a mock, and the user's other tasks must keep running.
            while worker.thread.is_alive() and time.monotonic() < deadline:
                worker.thread.join(0.002)
                await trio.lowlevel.cancel_shielded_checkpoint()
