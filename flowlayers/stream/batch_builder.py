"""Builds batches: reads their records, runs the parsers, and replaces bad records with good ones."""

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import trio

from flowlayers.errors import DataError
from flowlayers.stream.batch import Batch, DtypeSampler
from flowlayers.stream.buffers import BufferPool
from flowlayers.stream.interfaces import Context, DataLayer, Parser, Transform, reader_of, transform_of
from flowlayers.stream.order import Order
from flowlayers.stream.rows import Rows
from flowlayers.stream.worker import Worker, check_stopped

_MOST_ATTEMPTS = 200


@dataclass
class PendingBatch:
    """A batch under construction. An error is stored in it, so that it is raised after the earlier batches."""

    epoch: int
    step: int
    places: np.ndarray = field(init=False)
    records: np.ndarray = field(init=False)
    rows: Rows = field(init=False)
    read_bytes: int = 0
    batch_bytes: int = 0
    parsed: int = 0
    """How many parsers it has been through."""
    attempt: int = 0
    """If above 0, this is no batch of its own, and holds the replacements for another batch's bad records."""
    skipped: dict[int, str] = field(default_factory=dict)
    """Maps the index of each bad record to what is wrong with it."""
    masked: set[int] = field(default_factory=set)
    """The rows to drop at the end. They hold stand-ins for bad records, or neighbours that belong to another rank."""
    has_replaced_odd_shapes: bool = False
    error: BaseException | None = None
    batch: Batch | None = None


def catch_errors(action: Callable[[PendingBatch], None], packet: Sequence[PendingBatch]) -> None:
    """Calls `action` on each batch that has no error yet, and stores any exception in that batch."""
    for pending in packet:
        check_stopped()
        if pending.error is None:
            try:
                action(pending)
            except (Exception, SystemExit, KeyboardInterrupt) as error:
                pending.error = error


class BatchBuilder:
    """Builds the batches of one run. A bad record is replaced at once, so that no parser is ever given one."""

    def __init__(self, source: DataLayer, parsers: Sequence[Parser], order: Order, buffers: BufferPool) -> None:
        self._source, self._reader, self._order, self._buffers = source, reader_of(source), order, buffers
        self._transforms = transforms = [transform_of(parser) for parser in parsers]
        self._limiters: dict[int, trio.CapacityLimiter] = {}
        self._color_orders: list[str | None] = []
        self._may_be_ragged: list[bool] = []
        for number, transform in enumerate(transforms):
            if transform.concurrency is not None:
                self._limiters[number] = trio.CapacityLimiter(transform.concurrency)
            main_input = next(iter(transform.fields.values()), None)
            self._color_orders.append(None if main_input is None else self._reader.color_order(main_input))
            self._may_be_ragged.append(_may_write_ragged(transform, transforms[number + 1 :]))
        self._consumed = _consumed_fields(transforms)
        self._needs_neighbours = order.settings.world_size > 1 and any(each.mixes_neighbours for each in transforms)
        self._dtype_sampler = DtypeSampler(self._reader, transforms, order)
        self._dtypes: dict[str, np.dtype] = {}

    async def read(self, packet: Sequence[PendingBatch], worker: Worker) -> None:
        """Reads the records of `packet`."""
        await worker.run(self._read_all, packet)
        await self._replace_all_bad_rows(packet, worker)

    async def parse(self, packet: Sequence[PendingBatch], stop: int, worker: Worker) -> None:
        """Runs the parsers numbered below `stop`. That takes one call on the worker, unless a record is bad."""
        while waiting := [pending for pending in packet if pending.error is None and pending.parsed < stop]:
            number = min(pending.parsed for pending in waiting)
            waiting = [pending for pending in waiting if pending.parsed == number]
            if self._transforms[number].parse_async:
                for pending in waiting:
                    await self._parse_async(pending)
            elif number in self._limiters:
                async with self._limiters[number]:
                    await worker.run(catch_errors, self._parse_up_to(number + 1), waiting)
            else:
                end = min([stop, *(own for own in self._limiters if own > number)])
                await worker.run(catch_errors, self._parse_up_to(end), waiting)
            await self._replace_all_bad_rows(waiting, worker)

    def close(self) -> None:
        """Ends whatever the parsers have started for this run."""
        for transform in self._transforms:
            transform.close()

    def _read_all(self, packet: Sequence[PendingBatch]) -> None:
        """Reads all the batches in one call of the source, so an error in that call fails them all."""

        def read(first: PendingBatch) -> None:
            for pending in packet:
                self._locate(pending)
            rows = self._reader.read(np.concatenate([pending.records for pending in packet]))
            for pending, part in zip(packet, rows.split([len(pending.records) for pending in packet]), strict=True):
                pending.rows, pending.read_bytes = part, part.nbytes
                self._finish(pending)

        catch_errors(read, packet[:1])
        for pending in packet:
            pending.error = packet[0].error

    def _locate(self, pending: PendingBatch) -> None:
        if pending.attempt == 0:
            pending.places = self._order.places(pending.step)
            if len(pending.places) == 0:  # An empty slice still needs its fields' shapes, so one record is parsed.
                pending.places, pending.masked = np.array([pending.step * self._order.settings.batch_size]), {0}
            elif self._needs_neighbours:
                self._add_neighbours(pending)
            pending.records = self._order.records(pending.epoch, pending.places)
        else:
            pending.records = self._order.replacements(pending.epoch, pending.places, pending.attempt)

    def _add_neighbours(self, pending: PendingBatch) -> None:
        """Widens this rank's slice to whole pairs of places, so that its rows are those of a run with one rank."""
        batch, first, last = self._order.whole_batch(pending.step), int(pending.places[0]), int(pending.places[-1])
        places = range(max(first - first % 2, batch.start), min(last - last % 2 + 2, batch.stop))
        pending.places = np.array(places)
        pending.masked = {row for row, place in enumerate(places) if not first <= place <= last}

    def _parse_up_to(self, stop: int) -> Callable[[PendingBatch], None]:
        def parse(pending: PendingBatch) -> None:
            while pending.parsed < stop and not pending.rows.bad:
                pending.rows.may_be_ragged = self._may_be_ragged[pending.parsed]
                self._transforms[pending.parsed].parse(pending.rows, self._context(pending))
                pending.parsed += 1
            self._finish(pending)

        return parse

    async def _parse_async(self, pending: PendingBatch) -> None:
        parse = self._transforms[pending.parsed].parse_async
        assert parse is not None
        try:
            await parse(pending.rows, self._context(pending), self._limiters[pending.parsed])
        except Exception as error:
            pending.error = error
        pending.parsed += 1
        catch_errors(self._finish, [pending])

    def _context(self, pending: PendingBatch) -> Context:
        seed, number = self._order.settings.seed, pending.parsed
        return Context(seed, pending.epoch, pending.places, number, self._buffers, self._color_orders[number])

    async def _replace_all_bad_rows(self, packet: Sequence[PendingBatch], worker: Worker) -> None:
        """Replaces each bad row with another record, which is first parsed as far as the rest of its batch."""
        for pending in packet:
            # This loops because finishing a repaired batch may find further images of the wrong shape.
            while pending.error is None and pending.rows.bad:
                await self._replace_bad_rows(pending, worker)

    async def _replace_bad_rows(self, pending: PendingBatch, worker: Worker) -> None:
        bad_rows = sorted(pending.rows.bad)
        for row in bad_rows:
            index = int(pending.records[row])
            pending.skipped.setdefault(index, f"{self._source.describe(index)}: {pending.rows.bad[row]}")
        if len(pending.skipped) > self._order.settings.max_bad_records or pending.attempt == _MOST_ATTEMPTS:
            pending.error = DataError(f"{next(iter(pending.skipped.values()))}; no good record could take its place")
            return
        substitute = PendingBatch(pending.epoch, pending.step, attempt=pending.attempt + 1, skipped=pending.skipped)
        substitute.places = pending.places[bad_rows]
        await self.read([substitute], worker)
        await self.parse([substitute], pending.parsed, worker)
        pending.error = substitute.error
        if substitute.error is None:
            pending.records[bad_rows] = substitute.records
            if not self._order.refills:
                pending.masked.update(bad_rows)
            await worker.run(catch_errors, functools.partial(self._fill, bad_rows, substitute.rows), [pending])

    def _fill(self, bad_rows: Sequence[int], replacements: Rows, pending: PendingBatch) -> None:
        """Copies the parsed replacements into the bad rows, after checking that their shapes fit."""
        done = zip(self._transforms[: pending.parsed], self._may_be_ragged, strict=False)
        for name, may_be_ragged in {name: may for transform, may in done for name in transform.fields}.items():
            old, new = pending.rows.fields.get(name, []), replacements.fields.get(name, [])
            if not (isinstance(old, np.ndarray) and isinstance(new, np.ndarray)):
                continue
            have, need = new.shape[1:], old.shape[1:]
            if have == need or len(bad_rows) == pending.rows.count:
                continue
            if not may_be_ragged:
                place = self._source.describe(int(pending.records[bad_rows[0]]))
                raise DataError(f"{place}: its {name!r} has shape {have}, but its batch {need}; give the parser a size")
            pending.rows.ragged.add(name)
        pending.rows.ragged |= replacements.ragged
        pending.rows.put(bad_rows, replacements)
        self._finish(pending)

    def _finish(self, pending: PendingBatch) -> None:
        """Stacks the rows into `pending.batch`, if every parser has run and no row is bad."""
        if pending.parsed < len(self._transforms) or pending.rows.bad or pending.attempt:
            return
        if pending.rows.ragged and not self._check_shapes(pending):
            return
        columns = {name: column for name, column in pending.rows.fields.items() if name not in self._consumed}
        fields = {name: self._dtype_sampler.stack(name, column) for name, column in columns.items()}
        records = pending.records
        if pending.masked:
            kept = [row for row in range(len(records)) if row not in pending.masked]
            fields, records = {name: array[kept] for name, array in fields.items()}, records[kept]
        pending.batch_bytes = sum(array.nbytes for array in fields.values())
        pending.batch = Batch(fields, pending.epoch, pending.step, records, self._source.describe, self._dtypes)
        pending.rows = Rows(0)

    def _check_shapes(self, pending: PendingBatch) -> bool:
        """Returns whether each field's rows have one shape. If not, rows of the rarer shapes are marked bad."""
        for name in sorted(pending.rows.ragged & pending.rows.fields.keys() - self._consumed):
            shapes = [getattr(value, "shape", ()) for value in pending.rows.fields[name]]
            usual = Counter(shapes).most_common(1)[0][0]
            for row in (row for row, shape in enumerate(shapes) if shape != usual):
                reason = f"its {name!r} has shape {shapes[row]}, but its batch {usual}; give Image a size="
                if pending.has_replaced_odd_shapes:
                    raise DataError(f"{self._source.describe(int(pending.records[row]))}: {reason}")
                pending.rows.bad[row] = reason
        pending.has_replaced_odd_shapes = True
        return not pending.rows.bad


def _consumed_fields(transforms: Sequence[Transform]) -> set[str]:
    """Returns the fields that are read but never written, since the last parser that replaced all fields."""
    mappings = list(itertools.takewhile(bool, (transform.fields for transform in reversed(transforms))))
    return {name for fields in mappings for name in fields.values()}.difference(*mappings)


def _may_write_ragged(transform: Transform, later: Sequence[Transform]) -> bool:
    """Returns whether both `transform` and the next one to read its main field accept records of several shapes."""
    if not transform.per_record or not (written := next(iter(transform.fields), None)):
        return False
    consumer = next((each for each in later if not each.fields or written in each.fields.values()), None)
    return consumer is not None and consumer.per_record
