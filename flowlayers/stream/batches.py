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
from flowlayers.stream.batch_builder import PendingBatch
from flowlayers.stream.pipeline import Packet, Pipeline
from flowlayers.stream.position import write_position
from flowlayers.stream.statistics import StageTimer, StageTimes, diagnose

_log = logging.getLogger("flowlayers")


class _Consumer:
    """The state that both iterators share. It counts bad records in batch order, so timing changes nothing."""

    def __init__(self, pipeline: Pipeline, identity: Callable[[], Mapping[str, Any]]) -> None:
        self.pipeline, self.identity = pipeline, identity
        self.process = os.getpid()
        self.cursor = pipeline.start
        self.arrived: deque[PendingBatch] = deque()
        self.bad_records: dict[object, str] = {}
        self.has_ended = False
        self.timer = StageTimer("Compute", 1, "a faster stream would not help", pipeline.clock)
        self.timers = [*pipeline.timers, self.timer]
        self._current_step: tuple[float, int, int] | None = None
        for message in pipeline.source.damage:
            self._skip(message, message)

    def position(self) -> dict[str, Any]:
        return write_position(self.cursor, self.identity())

    def refuse_fork(self) -> None:
        """Raises in a forked child, which has none of the run's threads and so would wait for ever."""
        if os.getpid() != self.process:
            raise SettingError(
                "this run was started before the process forked, and its threads stay in the parent; start a run in the"
                " child with stream.run(), and pass start=batches.position to go on from here"
            )

    def end_step(self) -> None:
        """Records that the caller's loop has finished with the last batch."""
        if self._current_step:
            start, epoch, step = self._current_step
            self._current_step = None
            self.timer.work(-1)
            if self.pipeline.trace:
                self.pipeline.trace.add(self.timer.name, 0, start, self.pipeline.clock(), epoch=epoch, step=step)

    def next_batch(self) -> Batch | None:
        """Returns the next batch that has arrived, or None. If the batch failed, this raises its error."""
        while self.arrived:
            pending = self.arrived.popleft()
            for message in self.pipeline.damage_before(pending):
                self._skip(message, message)
            for index, message in pending.skipped.items():
                self._skip(index, message)
            if isinstance(pending.error, StopIteration | StopAsyncIteration):  # it would look like the end of the data
                raise RuntimeError(f"a stage raised {pending.error!r}") from pending.error
            if pending.error is not None:
                raise pending.error
            self.cursor = self.pipeline.after(pending)
            batch, pending.batch = pending.batch, None
            assert batch is not None
            if len(batch.records) or self.pipeline.order.settings.world_size > 1:
                self.timer.wait("starved")
                self.timer.work(+1)
                self._current_step = self.pipeline.clock(), batch.epoch, batch.step
                return batch
        return None

    def _skip(self, key: object, message: str) -> None:
        if key in self.bad_records:
            return
        allowed = self.pipeline.order.settings.max_bad_records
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
        self.timer.wait(None)


class _Run:
    """The progress and statistics that both kinds of iterator offer."""

    _consumer: _Consumer

    @property
    def position(self) -> dict[str, Any]:
        """A small JSON-ready dict for `start=`, to resume after the batches so far. It is the same on every rank."""
        return self._consumer.position()

    @property
    def bad_records(self) -> list[str]:
        """For each record skipped so far, its source and key and what is wrong with it."""
        return list(self._consumer.bad_records.values())

    def statistics(self) -> list[StageTimes]:
        """Returns each stage's times so far. The last is the caller's own loop, from its first batch on."""
        return [timer.times() for timer in self._consumer.timers]

    def diagnosis(self) -> str:
        """Returns one sentence on which stage limits the run, and what to change."""
        return diagnose(self._consumer.timers)


class Batches(_Run):
    """An iterator over a running stream, and a context manager that closes it.

    The stream also closes at its end, at an error, and when the last reference to it goes, as after a `break`.
    """

    def __init__(self, pipeline: Pipeline, identity: Callable[[], Mapping[str, Any]]) -> None:
        self._consumer = _Consumer(pipeline, identity)
        self._trio_thread = TrioThread(pipeline)
        self._release = weakref.finalize(self, self._shut_down, self._trio_thread, pipeline, self._consumer.process)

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
                if self._consumer.has_ended or (packet := self._trio_thread.take()) is None:
                    raise StopIteration
                self._consumer.arrived.extend(packet)
        except BaseException:
            self.close()
            raise
        return batch

    def __length_hint__(self) -> int:
        remaining = self._consumer.pipeline.remaining(self._consumer.cursor)
        return NotImplemented if remaining is None else remaining

    def close(self) -> None:
        """Stops every stage and ends its threads. The position and the statistics stay readable."""
        if os.getpid() == self._consumer.process:
            self._consumer.end()
            self._release()

    @staticmethod
    def _shut_down(thread: "TrioThread", pipeline: Pipeline, process: int) -> None:
        if os.getpid() != process:  # the threads and the trace file are the parent's
            return
        thread.close()
        if pipeline.trace:
            pipeline.trace.close()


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
async def run_in_trio(pipeline: Pipeline, identity: Callable[[], Mapping[str, Any]]) -> AsyncIterator[AsyncBatches]:
    """Runs `pipeline` as tasks of the caller's trio loop, until the `async with` block ends."""
    consumer, scope = _Consumer(pipeline, identity), trio.CancelScope()
    sender, receiver = trio.open_memory_channel[Packet](pipeline.depth)

    async def produce() -> None:
        with scope, sender:
            await pipeline.run(sender.send)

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
        failure = unwrap_group(group)
    finally:
        consumer.end()
        if pipeline.trace:
            pipeline.trace.close()
    if failure is not None:
        raise failure


class TrioThread:
    """Runs a pipeline in trio on a thread of its own, for callers that are not async or use another event loop.

    It starts at once, and keeps up to `pipeline.depth` packets waiting for `take`.
    """

    def __init__(self, pipeline: Pipeline) -> None:
        self._arrivals: queue.SimpleQueue[Packet | BaseException | None] = queue.SimpleQueue()
        self._free_slots = trio.Semaphore(pipeline.depth)
        self._scope = trio.CancelScope()
        self._token: trio.lowlevel.TrioToken | None = None
        self._closed = False
        self._thread = threading.Thread(target=self._run_trio, args=(pipeline,), name="flowlayers trio", daemon=True)
        self._thread.start()

    def take(self) -> Packet | None:
        """Returns the next packet, or None after the last. Ctrl-C interrupts the wait."""
        while True:
            # A signal that lands on another thread does not wake this one, so the wait has a timeout.
            with contextlib.suppress(queue.Empty):
                arrival = self._arrivals.get(timeout=0.2)
                break
        if isinstance(arrival, BaseException):
            raise arrival
        if arrival is not None and self._token:
            with contextlib.suppress(trio.RunFinishedError):
                self._token.run_sync_soon(self._free_slots.release)
        return arrival

    def close(self) -> None:
        """Cancels the pipeline, and waits for its threads."""
        self._closed = True
        if self._token:
            with contextlib.suppress(trio.RunFinishedError):
                self._token.run_sync_soon(self._scope.cancel)
        if threading.current_thread() is not self._thread:  # the garbage collector may call this on any thread
            self._thread.join()
        while not self._arrivals.empty():
            self._arrivals.get()
        self._arrivals.put(None)

    def _run_trio(self, pipeline: Pipeline) -> None:
        async def deliver(packet: Packet) -> None:
            await self._free_slots.acquire()
            self._arrivals.put(packet)

        async def main() -> None:
            self._token = trio.lowlevel.current_trio_token()
            if not self._closed:
                with self._scope:
                    await pipeline.run(deliver)

        try:
            trio.run(main)
            self._arrivals.put(None)
        except BaseException as error:
            self._arrivals.put(unwrap_group(error))


def unwrap_group(error: BaseException) -> BaseException:
    """Returns the single error inside the exception groups that trio's nurseries wrap around it."""
    while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
        error = error.exceptions[0]
    return error
