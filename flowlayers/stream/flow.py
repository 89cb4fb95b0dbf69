"""One run of a stream: its layers laid out as stages."""

import dataclasses
import itertools
from collections.abc import Awaitable, Callable, Iterator, Sequence

from flowlayers.stream.assembly import Assembly, Draft, guarded
from flowlayers.stream.buffers import Buffers
from flowlayers.stream.layers import DataLayer, Parser, Prefetch
from flowlayers.stream.order import Order
from flowlayers.stream.stage import Stage, run_stages
from flowlayers.stream.statistics import Meter
from flowlayers.stream.trace import Trace
from flowlayers.stream.worker import Crew, Worker
from flowlayers.threads import cpus_per_rank

Packet = list[Draft]
"""What moves from stage to stage: one batch, or several small ones, whose main cost would be the thread hops."""
_PACKET_BATCHES = 8
_PACKET_BYTES = 8 << 20

_READ_ADVICE = "raise the source's readers=, try shuffle='block', or pack the data on a faster disk"
_CPU_ADVICE = (
    "it has every CPU, so give Image a cache_bytes=, or pack the images smaller with `flowlayers pack --resize`"
)


class Flow:
    """Makes the batches numbered `first` up to `stop`, counted over all epochs. With no `stop` it is endless."""

    def __init__(
        self,
        source: DataLayer,
        parsers: Sequence[Parser],
        prefetch: Prefetch,
        order: Order,
        buffers: Buffers,
        first: int,
        stop: int | None,
        workers: int,
        clock: Callable[[], float],
        trace: Trace | None,
    ) -> None:
        self.source, self.order, self.first, self.stop = source, order, first, stop
        self.depth, self.clock, self.trace = prefetch.depth, clock, trace
        self._upload = prefetch.upload
        self._crew = Crew()
        self._may_group = source._local and all(parser._built_in for parser in parsers) and self._upload is None
        self._packet_size = 1
        buffers.spare = workers + prefetch.depth + 3
        buffers.spare_bytes = buffers.spare * _PACKET_BYTES
        self._assembly = Assembly(source, parsers, order, buffers)

        self._stages: list[Stage[Packet]] = []
        readers = source.settings.readers or source._readers
        self._add_stage(type(source).__name__, readers, _READ_ADVICE, self._assembly.read)
        self._add_parser_stages(parsers, workers)
        if self._upload is not None:
            self._add_stage("Upload", 1, "upload less, such as images with dtype='uint8'", self._upload_packet)
        self._outlet = Meter("Prefetch", 1, "raise Prefetch's depth", clock)
        self.meters = [*(stage.meter for stage in self._stages), self._outlet]

    async def run(self, deliver: Callable[[Packet], Awaitable[None]]) -> None:
        """Delivers every packet in order. However it ends, its threads end with it."""

        async def measure_and_deliver(packet: Packet) -> None:
            if self._may_group and (batch := packet[0].batch) is not None and len(batch.records):
                size = packet[0].read_bytes + sum(array.nbytes for array in batch._unchecked.values())
                size = size * self.order.settings.batch_size // (len(batch.records) * self.order.settings.world_size)
                self._packet_size = min(max(_PACKET_BYTES // max(size, 1), 1), _PACKET_BATCHES)
            await deliver(packet)

        try:
            await run_stages(self._packets(), self._stages, measure_and_deliver, self._outlet)
        finally:
            await self._crew.dismiss()

    def _packets(self) -> Iterator[Packet]:
        numbers = itertools.count(self.first) if self.stop is None else iter(range(self.first, self.stop))
        while some := list(itertools.islice(numbers, self._packet_size)):
            yield [Draft(*divmod(number, self.order.steps)) for number in some]

    def _add_parser_stages(self, parsers: Sequence[Parser], workers: int) -> None:
        """Neighbouring parsers share one stage, unless one has a concurrency of its own."""
        own = [parser._own_stage(self.order.settings.batch_size) for parser in parsers]
        start = 0
        for stop, limits in enumerate(own, 1):
            if limits is None and stop < len(own) and own[stop] is None:
                continue

            async def parse(packet: Packet, worker: Worker, stop: int = stop) -> None:
                await self._assembly.parse(packet, stop, worker)

            name = " | ".join(type(parser).__name__ for parser in parsers[start:stop])
            if limits is not None:
                self._add_stage(name, limits[0], f"raise its concurrency= above {limits[1]}", parse)
            elif workers < cpus_per_rank():
                self._add_stage(name, workers, f"raise workers= from {workers} to {cpus_per_rank()}", parse)
            elif all(parser._built_in for parser in parsers[start:stop]):
                self._add_stage(name, workers, _CPU_ADVICE, parse)
            else:
                self._add_stage(name, workers, "give Map a concurrency= of its own, or make it per='batch'", parse)
            start = stop

    def _add_stage(self, name: str, count: int, advice: str, work: Callable[[Packet, Worker], Awaitable[None]]) -> None:
        if any(stage.meter.name == name for stage in self._stages):
            name = f"{name} (stage {len(self._stages) + 1})"
        workers = [self._crew.hire(f"{name} {number}") for number in range(count)]

        async def traced(packet: Packet, number: int) -> None:
            start = self.clock()
            await work(packet, workers[number])
            if self.trace:
                self.trace.add(name, number, start, self.clock(), epoch=packet[0].epoch, step=packet[0].step)

        self._stages.append(Stage(traced, Meter(name, count, advice, self.clock)))

    async def _upload_packet(self, packet: Packet, worker: Worker) -> None:
        def upload(draft: Draft) -> None:
            assert draft.batch is not None and self._upload is not None
            draft.batch = dataclasses.replace(draft.batch, _fields=self._upload(draft.batch))

        await worker.run(guarded, upload, packet)
