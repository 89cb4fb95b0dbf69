"""The consumer's end of a run, for plain and for async loops."""

import contextlib
import logging
import os
import weakref
from collections import deque
from collections.abc import AsyncIterator, Callable, Mapping
from typing import Any, Self

import trio

from flowlayers.errors import DataError, SettingError
from flowlayers.stream.assembly import Draft
from flowlayers.stream.batch import Batch
from flowlayers.stream.bridge import Bridge, sole_error
from flowlayers.stream.flow import Flow, Packet
from flowlayers.stream.position import write_position
from flowlayers.stream.statistics import Meter, StageTimes, diagnose

_log = logging.getLogger("flowlayers")


class _Consumer:
    """What both kinds of loop share. Bad records are counted here, in order, so that timing changes nothing."""

    def __init__(self, flow: Flow, identity: Callable[[], Mapping[str, Any]]) -> None:
        self._flow, self._identity = flow, identity
        self._process = os.getpid()
        self._number = flow.first
        self._drafts: deque[Draft] = deque()
        self._bad: dict[object, str] = {}
        self._ended = False
        self._meter = Meter("Compute", 1, "a faster stream would not help", flow.clock)
        self._handed_out: tuple[float, int, int] | None = None
        for message in flow.source.damage:
            self._skip(message, message)

    @property
    def position(self) -> dict[str, Any]:
        """Where the run stands after the batches handed out: small, JSON-ready, and the same on every rank."""
        return write_position(self._number, self._flow.order.steps, self._identity())

    @property
    def bad_records(self) -> list[str]:
        """For each record skipped so far, its source and key and what is wrong with it."""
        return list(self._bad.values())

    def statistics(self) -> list[StageTimes]:
        """Each stage's times so far. The last is the caller's own loop, from its first batch on."""
        return [meter.times() for meter in (*self._flow.meters, self._meter)]

    def diagnosis(self) -> str:
        """One sentence on which stage limits the run, and what to change."""
        return diagnose([*self._flow.meters, self._meter])

    def _refuse_fork(self) -> None:
        """A forked child has none of the run's threads, so it would wait for ever."""
        if os.getpid() != self._process:
            raise SettingError(
                "this run was started before the process forked, and its threads stay in the parent; start a run in the"
                " child with stream.run(), and pass start=batches.position to go on from here"
            )

    def _come_back(self) -> None:
        if self._handed_out:
            start, epoch, step = self._handed_out
            self._handed_out = None
            self._meter.work(-1)
            if self._flow.trace:
                self._flow.trace.add(self._meter.name, 0, start, self._flow.clock(), epoch=epoch, step=step)

    def _hand_out(self) -> Batch | None:
        """The next batch of those that have arrived, if any."""
        while self._drafts:
            draft = self._drafts.popleft()
            for index, message in draft.skipped.items():
                self._skip(index, message)
            if isinstance(draft.error, StopIteration | StopAsyncIteration):  # it would look like the end of the data
                raise RuntimeError(f"a stage raised {draft.error!r}") from draft.error
            if draft.error is not None:
                raise draft.error
            self._number += 1
            batch, draft.batch = draft.batch, None
            assert batch is not None
            if len(batch.records) or self._flow.order.settings.world_size > 1:
                self._meter.wait("starved")
                self._meter.work(+1)
                self._handed_out = self._flow.clock(), batch.epoch, batch.step
                return batch
        return None

    def _skip(self, key: object, message: str) -> None:
        if key in self._bad:
            return
        allowed = self._flow.order.settings.max_bad_records
        if len(self._bad) == allowed == 0:
            raise DataError(f"{message} (max_bad_records= on the source skips bad records)")
        if len(self._bad) == allowed:
            raise DataError(f"{message} (one bad record more than max_bad_records={allowed})")
        self._bad[key] = message
        _log.warning("skipped %s", message)

    def _end(self) -> None:
        self._ended = True
        self._drafts.clear()
        self._come_back()
        self._meter.wait(None)


class Batches(_Consumer):
    """An iterator over a running stream, and a context manager that closes it.

    The stream also closes at its end, at an error, and when the last reference to it goes, as after a `break`.
    """

    def __init__(self, flow: Flow, identity: Callable[[], Mapping[str, Any]]) -> None:
        super().__init__(flow, identity)
        self._bridge = Bridge(flow)
        self._release = weakref.finalize(self, self._shut, self._bridge, flow, self._process)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Batch:
        self._refuse_fork()
        self._come_back()
        try:
            while (batch := self._hand_out()) is None:
                if self._ended or (packet := self._bridge.take()) is None:
                    raise StopIteration
                self._drafts.extend(packet)
        except BaseException:
            self.close()
            raise
        return batch

    def __length_hint__(self) -> int:
        return NotImplemented if self._flow.stop is None else max(self._flow.stop - self._number, 0)

    def close(self) -> None:
        """Stops every stage and ends its threads. The position and the statistics stay readable."""
        if os.getpid() == self._process:
            self._end()
            self._release()

    @staticmethod
    def _shut(bridge: Bridge, flow: Flow, process: int) -> None:
        if os.getpid() != process:  # the threads and the trace file are the parent's
            return
        bridge.close()
        if flow.trace:
            flow.trace.close()


class AsyncBatches(_Consumer):
    """An async iterator over a stream that runs in the caller's trio loop."""

    def __init__(self, flow: Flow, identity: Callable[[], Mapping[str, Any]]) -> None:
        super().__init__(flow, identity)
        self._sender, self._receiver = trio.open_memory_channel[Packet](flow.depth)
        self._scope = trio.CancelScope()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Batch:
        self._refuse_fork()
        self._come_back()
        await trio.lowlevel.checkpoint()
        try:
            while (batch := self._hand_out()) is None:
                if self._ended:
                    raise StopAsyncIteration
                self._drafts.extend(await anext(self._receiver))
        except Exception:
            self._end()
            self._scope.cancel()
            raise
        return batch

    @contextlib.asynccontextmanager
    async def _running(self) -> AsyncIterator[Self]:
        async def produce() -> None:
            with self._scope, self._sender:
                await self._flow.run(self._sender.send)

        failure = None
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(produce)
                try:
                    yield self
                except BaseException as error:  # raised again below, so that the nursery does not wrap it
                    failure = error
                self._scope.cancel()
        except BaseExceptionGroup as group:
            failure = sole_error(group)
        finally:
            self._end()
            if self._flow.trace:
                self._flow.trace.close()
        if failure is not None:
            raise failure
