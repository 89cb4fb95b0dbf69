"""Lays out a stream's source, parsers and Prefetch as concurrent stages, for one run."""

import itertools
import math
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import trio

from flowlayers.checks import whole
from flowlayers.errors import SettingError
from flowlayers.stream.batch import Batch
from flowlayers.stream.batch_builder import BatchBuilder, PendingBatch, catch_errors
from flowlayers.stream.buffers import BufferPool
from flowlayers.stream.interfaces import DataLayer, Parser, Reader, reader_of, transform_of
from flowlayers.stream.order import Order
from flowlayers.stream.position import Cursor
from flowlayers.stream.read_ahead import WindowReadAhead
from flowlayers.stream.stage import Stage, run_stages
from flowlayers.stream.statistics import StageTimer, Trace
from flowlayers.stream.worker import Worker, WorkerPool
from flowlayers.threads import cpus_per_rank

Packet = list[PendingBatch]
"""The unit that moves between stages. Small batches move in groups, since switching threads is their main cost."""
_PACKET_BATCHES = 8
_PACKET_BYTES = 8 << 20
_WINDOW_BATCHES = 8
_MOST_EARLY_BATCHES, _EARLY_SHARE = 6, 1 / 64

_READ_ADVICE = "raise the source's readers=, try shuffle='block', or pack the data on a faster disk"
_CPU_ADVICE = (
    "it has every CPU, so give Image a cache_bytes=, or pack the images smaller with `flowlayers pack --resize`"
)


@dataclass(frozen=True)
class Prefetch:
    """The last layer of a stream, which keeps up to `depth` finished batches waiting, in order.

    `upload`, if given, is called with each batch in turn, on a thread of its own, and returns the fields to yield
    instead, such as copies on a GPU.
    """

    depth: int = 2
    upload: Callable[[Batch], Mapping[str, Any]] | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "depth", whole("Prefetch's depth", self.depth, 1))
        if self.upload is not None and not callable(self.upload):
            raise SettingError(f"Prefetch's upload must be a function, but is {self.upload!r}")


class Pipeline:
    """Makes the batches from `start` to the end of `epochs`. With no `epochs` it is endless."""

    def __init__(
        self,
        source: DataLayer,
        parsers: Sequence[Parser],
        prefetch: Prefetch,
        order: Order,
        buffers: BufferPool,
        start: Cursor,
        epochs: int | None,
        workers: int,
        clock: Callable[[], float],
        trace: Trace | None,
    ) -> None:
        self.source, self.order, self.start, self.epochs = source, order, start, epochs
        self._first = first = self._number(start)
        self._stop = stop = None if epochs is None else epochs * order.steps
        self._numbers = itertools.count(first) if stop is None else iter(range(first, stop))
        self.depth, self.clock, self.trace = prefetch.depth, clock, trace
        self._upload = prefetch.upload
        self._pool = WorkerPool()
        reader = reader_of(source)
        runs_user_code = self._upload is not None or any(transform_of(parser).runs_user_code for parser in parsers)
        self._may_group = reader.is_local and not runs_user_code
        self._packet_size = 1
        buffers.spare = workers + prefetch.depth + 3
        buffers.spare_bytes = buffers.spare * _PACKET_BYTES
        self._builder = BatchBuilder(self._readable(), parsers, order, buffers)
        self._is_remote = reader.threads > 1
        self._has_delivered = trio.Event()
        readers = source.settings.readers or reader.threads
        self._read_ahead = self._plan_read_ahead(reader, readers)
        early = 0 if source.settings.shuffle else min(int(order.steps * _EARLY_SHARE), _MOST_EARLY_BATCHES)
        self._last_early = first + early
        """The batches up to this one are read at once, so that the parsers have work while the next are requested."""

        self._stages: list[Stage[Packet]] = []
        self._add_stage(type(source).__name__, readers, _READ_ADVICE, self._read_packet)
        self._add_parser_stages(parsers, workers)
        if self._upload is not None:
            self._add_stage("Upload", 1, "upload less, such as images with dtype='uint8'", self._upload_packet)
        self._prefetch_timer = StageTimer("Prefetch", 1, "raise Prefetch's depth", clock)
        self.timers = [*(stage.timer for stage in self._stages), self._prefetch_timer]

    async def run(self, deliver: Callable[[Packet], Awaitable[None]]) -> None:
        """Delivers every packet in order. However it ends, its threads end with it."""

        async def prepare_and_deliver(packet: Packet) -> None:
            self._before_delivery(packet)
            await deliver(packet)
            self._has_delivered.set()

        try:
            await run_stages(self._next_packet, self._stages, prepare_and_deliver, self._prefetch_timer)
        finally:
            self._builder.close()
            await self._pool.close()
            self._close()

    def after(self, pending: PendingBatch) -> Cursor:
        """Returns where the run stands once that batch has been taken."""
        return Cursor(*divmod(self._number(pending) + 1, self.order.steps))

    def damage_before(self, pending: PendingBatch) -> Sequence[str]:
        """Returns the damage that was found on the way to that batch, and not on opening the source."""
        return ()

    def remaining(self, cursor: Cursor) -> int | None:
        """Returns how many batches follow `cursor`, if that is known."""
        return None if self._stop is None else max(self._stop - self._number(cursor), 0)

    def _number(self, batch: PendingBatch | Cursor) -> int:
        """Numbers a batch over all epochs."""
        return batch.epoch * self.order.steps + batch.step

    def _readable(self) -> DataLayer:
        """Returns what the stages read records from, by their indices."""
        return self.source

    def _plan_read_ahead(self, reader: Reader, readers: int) -> WindowReadAhead | None:
        """Unshuffled, each reader's first batch has its own request, which is answered sooner than a window's."""
        settings = self.order.settings
        if reader.preload is not None and settings.shuffle == "block":
            return WindowReadAhead(reader.preload, self.order, self._first + 1, self._stop)
        steps = min(settings.block_size // settings.batch_size, _WINDOW_BATCHES)
        if reader.preload_in_order is not None and not (settings.shuffle or settings.balanced) and steps > 1:
            return WindowReadAhead(reader.preload_in_order, self.order, self._first + readers, self._stop, steps)
        return None

    async def _next_packet(self) -> Packet:
        if not (numbers := list(itertools.islice(self._numbers, self._packet_size))):
            raise trio.EndOfChannel
        return [PendingBatch(*divmod(number, self.order.steps)) for number in numbers]

    def _before_delivery(self, packet: Packet) -> None:
        """Sizes later packets by this one, and frees what only its batches needed."""
        if self._may_group and (batch := packet[0].batch) is not None and len(batch.records):
            size = packet[0].read_bytes + packet[0].batch_bytes
            size = size * self.order.settings.batch_size // (len(batch.records) * self.order.settings.world_size)
            self._packet_size = min(max(_PACKET_BYTES // max(size, 1), 1), _PACKET_BATCHES)
        if self._read_ahead is not None:
            self._read_ahead.release_before(self._number(packet[-1]) + 1)

    def _close(self) -> None:
        if self._read_ahead is not None:
            self._read_ahead.close()

    async def _read_packet(self, packet: Packet, worker: Worker) -> None:
        """Reads a packet. From a server the first few come alone, so that no read-ahead competes with them."""
        if self._is_remote and self._number(packet[0]) > self._last_early:
            await self._has_delivered.wait()
            if self._read_ahead is not None:
                self._read_ahead.advance(self._number(packet[0]))
        await self._builder.read(packet, worker)

    def _add_parser_stages(self, parsers: Sequence[Parser], workers: int) -> None:
        """Adds one stage for each run of neighbouring parsers. A parser with its own concurrency gets its own."""
        transforms = [transform_of(parser) for parser in parsers]
        start = 0
        for stop, transform in enumerate(transforms, 1):
            if transform.concurrency is None and stop < len(parsers) and transforms[stop].concurrency is None:
                continue

            async def parse(packet: Packet, worker: Worker, stop: int = stop) -> None:
                await self._builder.parse(packet, stop, worker)

            name = " | ".join(type(parser).__name__ for parser in parsers[start:stop])
            if transform.concurrency is not None:
                count = transform.concurrency
                if transform.parse_async and transform.per_record:  # A batch's records are awaited together.
                    count = min(count, math.ceil(count / self.order.settings.batch_size) + 1)
                self._add_stage(
                    name, count, f"raise its concurrency= above {transform.concurrency}, or its processes=", parse
                )
            elif workers < cpus_per_rank():
                self._add_stage(name, workers, f"raise workers= from {workers} to {cpus_per_rank()}", parse)
            elif not any(each.runs_user_code for each in transforms[start:stop]):
                self._add_stage(name, workers, _CPU_ADVICE, parse)
            else:
                self._add_stage(name, workers, "give Map a concurrency= or processes=, or make it per='batch'", parse)
            start = stop

    def _add_stage(self, name: str, count: int, advice: str, work: Callable[[Packet, Worker], Awaitable[None]]) -> None:
        if any(stage.timer.name == name for stage in self._stages):
            name = f"{name} (stage {len(self._stages) + 1})"
        workers = [self._pool.add(f"{name} {number}") for number in range(count)]

        async def traced(packet: Packet, number: int) -> None:
            start = self.clock()
            await work(packet, workers[number])
            if self.trace:
                self.trace.add(name, number, start, self.clock(), epoch=packet[0].epoch, step=packet[0].step)

        self._stages.append(Stage(traced, StageTimer(name, count, advice, self.clock)))

    async def _upload_packet(self, packet: Packet, worker: Worker) -> None:
        def upload(pending: PendingBatch) -> None:
            batch = pending.batch
            assert batch is not None and self._upload is not None
            describe = self._readable().describe
            pending.batch = Batch(self._upload(batch), batch.epoch, batch.step, batch.records, describe)

        await worker.run(catch_errors, upload, packet)
