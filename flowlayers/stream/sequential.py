"""The pipeline of a source that can only be read in sequence. One thread draws the batches, and the stages follow."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
import trio

from flowlayers.stream.batch_builder import PendingBatch
from flowlayers.stream.buffers import BufferPool
from flowlayers.stream.counter_rng import make_key, uniform
from flowlayers.stream.interfaces import DataLayer, Parser, Reader, Sample, Sequential, reader_of
from flowlayers.stream.order import Order, share_of
from flowlayers.stream.pipeline import Packet, Pipeline, Prefetch
from flowlayers.stream.position import Cursor
from flowlayers.stream.rows import Rows
from flowlayers.stream.settings import Settings
from flowlayers.stream.shuffle_buffer import Draw, ShuffleBuffer
from flowlayers.stream.statistics import StageTimer, Trace
from flowlayers.stream.worker import Worker

_ADVICE = "every rank reads all of it, on one thread; give it an index with `flowlayers index` or `flowlayers pack`"


class _DrawnOrder(Order):
    """The order of the batches that have been drawn and not yet delivered."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings.batch_size, settings)
        self.draws: dict[tuple[int, int], Draw] = {}

    def whole_batch(self, step: int) -> range:
        """Returns the places of batch `step`, over all ranks. It is as long in every epoch."""
        count = next(len(draw.samples) for draw in list(self.draws.values()) if draw.step == step)
        return range(step * self.settings.batch_size, step * self.settings.batch_size + count)

    def places(self, step: int) -> np.ndarray:
        batch = self.whole_batch(step)
        own = share_of(len(batch), self.settings.rank, self.settings.world_size)
        return np.arange(batch.start + own.start, batch.start + own.stop)

    def records(self, epoch: int, places: np.ndarray) -> np.ndarray:
        steps, rows = np.divmod(places, self.settings.batch_size)
        samples = self.draws[epoch, int(steps[0])].samples
        return np.array([samples[row].number for row in rows.tolist()], np.int64)

    def replacements(self, epoch: int, places: np.ndarray, attempt: int) -> np.ndarray:
        spares = self.draws[epoch, int(places[0]) // self.settings.batch_size].spares
        chosen = uniform(make_key(self.settings.seed, "refill", epoch, attempt), places, 1)[:, 0] * len(spares)
        return np.array([spares[int(each)].number for each in chosen], np.int64)


class _DrawnRecords(DataLayer):
    """The samples of those batches, as a source that can be read in any order."""

    def __init__(self, source: DataLayer, sequential: Sequential) -> None:
        self._source, self._decode, self.settings = source, sequential.decode, source.settings
        self._samples: dict[int, Sample] = {}
        self._uses: dict[int, int] = {}

    def add(self, draw: Draw) -> None:
        for sample in (*draw.samples, *draw.spares):
            self._samples[number := sample.number] = sample
            self._uses[number] = self._uses.get(number, 0) + 1

    def remove(self, draw: Draw) -> None:
        for sample in (*draw.samples, *draw.spares):
            number = sample.number
            self._uses[number] -= 1
            if self._uses[number] == 0:
                del self._samples[number], self._uses[number]

    def __len__(self) -> int:
        return len(self._samples)

    def describe(self, index: int) -> str:
        return self._samples[index].name

    def fingerprint(self) -> str:
        return self._source.fingerprint()

    def with_settings(self, **changes: Any) -> Self:
        raise TypeError("the records of a run keep its settings")

    def __reader__(self) -> Reader:
        return dataclasses.replace(reader_of(self._source), read=self._read)

    def _read(self, indices: np.ndarray) -> Rows:
        return self._decode([self._samples[index] for index in indices.tolist()])


@dataclasses.dataclass
class _DrawnBatch(PendingBatch):
    after: Cursor = dataclasses.field(kw_only=True)
    damage: Sequence[str] = ()


class SequentialPipeline(Pipeline):
    """Makes the batches from `start` to the end of `epochs`. It learns where an epoch ends by reading to there."""

    def __init__(
        self,
        source: DataLayer,
        parsers: Sequence[Parser],
        prefetch: Prefetch,
        buffers: BufferPool,
        start: Cursor,
        epochs: int | None,
        workers: int,
        clock: Callable[[], float],
        trace: Trace | None,
    ) -> None:
        sequential = reader_of(source).sequential
        assert sequential is not None
        self._drawn, self._records = _DrawnOrder(source.settings), _DrawnRecords(source, sequential)
        self._draws = ShuffleBuffer(sequential, source.settings, repr(source)).draws(start, epochs)
        self._has_failed = False
        super().__init__(source, parsers, prefetch, self._drawn, buffers, start, epochs, workers, clock, trace)
        self._drawer = self._pool.add(type(source).__name__)
        self._timer = StageTimer(type(source).__name__, 1, _ADVICE, clock)
        self.timers[0].name, self.timers[0].advice = "Decode", "give the source more readers="
        self.timers.insert(0, self._timer)

    def after(self, pending: PendingBatch) -> Cursor:
        assert isinstance(pending, _DrawnBatch)
        return pending.after

    def damage_before(self, pending: PendingBatch) -> Sequence[str]:
        return pending.damage if isinstance(pending, _DrawnBatch) else ()

    def remaining(self, cursor: Cursor) -> int | None:
        has_ended = self.epochs is not None and cursor.epoch >= self.epochs
        return super().remaining(cursor) if self.order.settings.epoch_size or has_ended else None

    def _readable(self) -> DataLayer:
        return self._records

    async def _next_packet(self) -> Packet:
        if self._has_failed:
            raise trio.EndOfChannel
        if self._drawn.draws:  # The first batch comes alone, so that no read-ahead competes with it.
            await self._has_delivered.wait()
        self._timer.wait("blocked")
        self._timer.work(+1)
        try:
            draw = await self._drawer.run(next, self._draws, None)
        except Exception as error:  # It travels as a batch, to be raised after the earlier ones.
            self._has_failed = True
            return [PendingBatch(self.start.epoch, self.start.step, error=error)]
        finally:
            self._timer.work(-1)
        if draw is None:
            self._timer.wait(None)
            raise trio.EndOfChannel
        self._drawn.draws[draw.epoch, draw.step] = draw
        self._records.add(draw)
        return [_DrawnBatch(draw.epoch, draw.step, after=draw.after, damage=draw.damage)]

    async def _read_packet(self, packet: Packet, worker: Worker) -> None:
        if packet[0].error is None:
            await self._builder.read(packet, worker)

    def _before_delivery(self, packet: Packet) -> None:
        """Lets go of a batch's samples. The batch keeps their names."""
        (pending,) = packet
        if (batch := pending.batch) is not None:
            names = {index: self._records.describe(index) for index in batch.records.tolist()}
            pending.batch = dataclasses.replace(batch, _describe=names.__getitem__)
        if isinstance(pending, _DrawnBatch):
            self._records.remove(self._drawn.draws.pop((pending.epoch, pending.step)))

    def _close(self) -> None:
        """Ends the requests that are under way. If the thread is still drawing, they end as it stops."""
        with contextlib.suppress(ValueError):
            self._draws.close()
        self._timer.wait(None)
