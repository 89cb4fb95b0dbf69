"""Runs a flow in trio on a thread of its own, for callers that are not async or that live in another event loop."""

import contextlib
import queue
import threading

import trio

from flowlayers.stream.flow import Flow, Packet


class Bridge:
    """Starts `flow` at once, and keeps up to its depth of packets for `take`."""

    def __init__(self, flow: Flow) -> None:
        self._arrivals: queue.SimpleQueue[Packet | BaseException | None] = queue.SimpleQueue()
        self._room = trio.Semaphore(flow.depth)
        self._scope = trio.CancelScope()
        self._token: trio.lowlevel.TrioToken | None = None
        self._closed = False
        self._thread = threading.Thread(target=self._conduct, args=(flow,), name="flowlayers trio", daemon=True)
        self._thread.start()

    def take(self) -> Packet | None:
        """The next packet, or None after the last. Ctrl-C interrupts the wait."""
        while True:
            # A signal that lands on another thread does not wake this one, so it looks up now and then.
            with contextlib.suppress(queue.Empty):
                arrival = self._arrivals.get(timeout=0.2)
                break
        if isinstance(arrival, BaseException):
            raise arrival
        if arrival is not None and self._token:
            with contextlib.suppress(trio.RunFinishedError):
                self._token.run_sync_soon(self._room.release)
        return arrival

    def close(self) -> None:
        """Cancels the flow, and waits for its threads."""
        self._closed = True
        if self._token:
            with contextlib.suppress(trio.RunFinishedError):
                self._token.run_sync_soon(self._scope.cancel)
        if threading.current_thread() is not self._thread:  # the garbage collector may call this on any thread
            self._thread.join()
        while not self._arrivals.empty():
            self._arrivals.get()
        self._arrivals.put(None)

    def _conduct(self, flow: Flow) -> None:
        async def deliver(packet: Packet) -> None:
            await self._room.acquire()
            self._arrivals.put(packet)

        async def main() -> None:
            self._token = trio.lowlevel.current_trio_token()
            if not self._closed:
                with self._scope:
                    await flow.run(deliver)

        try:
            trio.run(main)
            self._arrivals.put(None)
        except BaseException as error:
            self._arrivals.put(sole_error(error))


def sole_error(error: BaseException) -> BaseException:
    """The error inside the groups that trio's nurseries wrap round it."""
    while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
        error = error.exceptions[0]
    return error
