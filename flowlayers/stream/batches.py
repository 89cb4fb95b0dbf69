"""The iterators over a running stream: `Batches` for plain loops, and `AsyncBatches` for loops inside trio."""

import contextlib
import logging
import os
import queue
import threading
import weakref
from collections import deque
from collections.abc import AsyncIterator, Callable, Mapping
from typing import Any, Self

import trio

from flowlayers.errors import DataError, SettingError
from flowlayers.stream.batch import Batch
from flowlayers.stream.batch_builder import Draft
from flowlayers.stream.pipeline import Flow, Packet
from flowlayers.stream.position import write_position
from flowlayers.stream.statistics import Meter, StageTimes, diagnose

_log = logging.getLogger("flowlayers")


class _Consumer:
    """What both kinds of loop share. Bad records are counted here, in order, so that timing changes nothing."""

    def __init__(self, flow: Flow, identity: Callable[[], Mapping[str, Any]]) -> None:
        self.flow, self.identity = flow, identity
        self.process = os.getpid()
        self.next_number = flow.first
        self.arrived: deque[Draft] = deque()
        self.bad_records: dict[object, str] = {}
        self.has_ended = False
        self.meter = Meter("Compute", 1, "a faster stream would not help", flow.clock)
        self._current_step: tuple[float, int, int] | None = None
        for message in flow.source.damage:
            self._skip(message, message)

    def position(self) -> dict[str, Any]:
        return write_position(self.next_number, self.flow.order.steps, self.identity())

    def refuse_fork(self) -> None:
        """A forked child has none of the run's threads, so it would wait for ever."""
        if os.getpid() != self.process:
            raise SettingError(
                "this run was started before the process forked, and its threads stay in the parent; start a run in the"
                " child with stream.run(), and pass start=batches.position to go on from here"
            )

    def end_step(self) -> None:
        if self._current_step:
            start, epoch, step = self._current_step
            self._current_step = None
            self.meter.work(-1)
            if self.flow.trace:
                self.flow.trace.add(self.meter.name, 0, start, self.flow.clock(), epoch=epoch, step=step)

    def next_batch(self) -> Batch | None:
        """The next batch of those that have arrived, if any."""
        while self.arrived:
            draft = self.arrived.popleft()
            for index, message in draft.skipped.items():
                self._skip(index, message)
            if isinstance(draft.error, StopIteration | StopAsyncIteration):  # it would look like the end of the data
                raise RuntimeError(f"a stage raised {draft.error!r}") from draft.error
            if draft.error is not None:
                raise draft.error
            self.next_number += 1
            batch, draft.batch = draft.batch, None
            assert batch is not None
            if len(batch.records) or self.flow.order.settings.world_size > 1:
                self.meter.wait("starved")
                self.meter.work(+1)
                self._current_step = self.flow.clock(), batch.epoch, batch.step
                return batch
        return None

    def _skip(self, key: object, message: str) -> None:
        if key in self.bad_records:
            return
        allowed = self.flow.order.settings.max_bad_records
        if len(self.bad_records) == allowed == 0:
            raise DataError(f"{message} (max_bad_records= on the source skips bad records)")
        if len(self.bad_records) == allowed:
            raise DataError(f"{message} (one bad record more than max_bad_records={allowed})")
        self.bad_records[key] = message
        _log.warning("skipped %s", message)

    def end(self) -> None:
        self.has_ended = True
        self.arrived.clear()
        self.end_step()
        self.meter.wait(None)


class _Run:
    """The progress and statistics that both kinds of iterator offer."""

    _consumer: _Consumer

    @property
    def position(self) -> dict[str, Any]:
        """Where the run stands after the batches handed out: small, JSON-ready, and the same on every rank."""
        return self._consumer.position()

    @property
    def bad_records(self) -> list[str]:
        """For each record skipped so far, its source and key and what is wrong with it."""
        return list(self._consumer.bad_records.values())

    def statistics(self) -> list[StageTimes]:
        """Each stage's times so far. The last is the caller's own loop, from its first batch on."""
        return [meter.times() for meter in (*self._consumer.flow.meters, self._consumer.meter)]

    def diagnosis(self) -> str:
        """One sentence on which stage limits the run, and what to change."""
        return diagnose([*self._consumer.flow.meters, self._consumer.meter])


class Batches(_Run):
    """An iterator over a running stream, and a context manager that closes it.

    The stream also closes at its end, at an error, and when the last reference to it goes, as after a `break`.
    """

    def __init__(self, flow: Flow, identity: Callable[[], Mapping[str, Any]]) -> None:
        self._consumer = _Consumer(flow, identity)
        self._bridge = Bridge(flow)
        self._release = weakref.finalize(self, self._shut, self._bridge, flow, self._consumer.process)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Batch:
        self._consumer.refuse_fork()
        self._consumer.end_step()
        try:
            while (batch := self._consumer.next_batch()) is None:
                if self._consumer.has_ended or (packet := self._bridge.take()) is None:
                    raise StopIteration
                self._consumer.arrived.extend(packet)
        except BaseException:
            self.close()
            raise
        return batch

    def __length_hint__(self) -> int:
        stop = self._consumer.flow.stop
        return NotImplemented if stop is None else max(stop - self._consumer.next_number, 0)

    def close(self) -> None:
        """Stops every stage and ends its threads. The position and the statistics stay readable."""
        if os.getpid() == self._consumer.process:
            self._consumer.end()
            self._release()

    @staticmethod
    def _shut(bridge: "Bridge", flow: Flow, process: int) -> None:
        if os.getpid() != process:  # the threads and the trace file are the parent's
            return
        bridge.close()
        if flow.trace:
            flow.trace.close()


class AsyncBatches(_Run):
    """An async iterator over a stream that runs in the caller's trio loop."""

    def __init__(
        self, consumer: _Consumer, receiver: trio.MemoryReceiveChannel[Packet], scope: trio.CancelScope
    ) -> None:
        self._consumer, self._receiver, self._scope = consumer, receiver, scope

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Batch:
        consumer = self._consumer
        consumer.refuse_fork()
        consumer.end_step()
        await trio.lowlevel.checkpoint()
        try:
            while (batch := consumer.next_batch()) is None:
                if consumer.has_ended:
                    raise StopAsyncIteration
                consumer.arrived.extend(await anext(self._receiver))
        except Exception:
            consumer.end()
            self._scope.cancel()
            raise
        return batch


@contextlib.asynccontextmanager
async def run_in_trio(flow: Flow, identity: Callable[[], Mapping[str, Any]]) -> AsyncIterator[AsyncBatches]:
    """Runs `flow` as tasks of the caller's trio loop, until the `async with` block ends."""
    consumer, scope = _Consumer(flow, identity), trio.CancelScope()
    sender, receiver = trio.open_memory_channel[Packet](flow.depth)

    async def produce() -> None:
        with scope, sender:
            await flow.run(sender.send)

    failure = None
    try:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(produce)
            try:
                yield AsyncBatches(consumer, receiver, scope)
            except BaseException as error:  # raised again below, so that the nursery does not wrap it
                failure = error
            scope.cancel()
    except BaseExceptionGroup as group:
        failure = sole_error(group)
    finally:
        consumer.end()
        if flow.trace:
            flow.trace.close()
    if failure is not None:
        raise failure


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
