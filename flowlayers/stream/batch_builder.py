"""How one batch is made: read, parsed, and mended where records are bad."""

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import trio

from flowlayers.errors import DataError
from flowlayers.stream.batch import Batch, Fields, SampledForms
from flowlayers.stream.buffers import Buffers
from flowlayers.stream.interfaces import Context, DataLayer, Parser, Transform, reader_of, transform_of
from flowlayers.stream.order import Order
from flowlayers.stream.rows import Rows
from flowlayers.stream.worker import Worker, check_stopped

_MOST_ATTEMPTS = 200


@dataclass
class Draft:
    """A batch on its way. It carries its own error, which therefore arrives after the batches before it."""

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
    """Above 0, it holds stand-ins for another draft's bad records."""
    skipped: dict[int, str] = field(default_factory=dict)
    """What is wrong with each bad record met, by index."""
    masked: set[int] = field(default_factory=set)
    """Rows that hold stand-ins only so that parsers see whole batches."""
    evened: bool = False
    """Whether the images that did not fit its shape have been replaced."""
    error: BaseException | None = None
    batch: Batch | None = None


def guarded(action: Callable[[Draft], None], drafts: Sequence[Draft]) -> None:
    """Calls `action` on each draft that has no error yet, and keeps what it raises in the draft."""
    for draft in drafts:
        check_stopped()
        if draft.error is None:
            try:
                action(draft)
            except (Exception, SystemExit, KeyboardInterrupt) as error:
                draft.error = error


class Assembly:
    """The steps that make batches for one run. A bad record is replaced at once, so no parser is given one."""

    def __init__(self, source: DataLayer, parsers: Sequence[Parser], order: Order, buffers: Buffers) -> None:
        self._source, self._reader, self._order, self._buffers = source, reader_of(source), order, buffers
        self._transforms = transforms = [transform_of(parser) for parser in parsers]
        self._limiters: dict[int, trio.CapacityLimiter] = {}
        self._color_orders: list[str | None] = []
        self._may_differ: list[bool] = []
        for number, transform in enumerate(transforms):
            if transform.concurrency is not None:
                self._limiters[number] = trio.CapacityLimiter(transform.concurrency)
            main_input = next(iter(transform.fields.values()), None)
            self._color_orders.append(None if main_input is None else self._reader.color_order(main_input))
            self._may_differ.append(_may_write_ragged(transform, transforms[number + 1 :]))
        self._used_up = _consumed_fields(transforms)
        self._sampled_forms = SampledForms(self._reader, transforms, order)
        self._forms: dict[str, np.dtype] = {}

    async def read(self, drafts: Sequence[Draft], worker: Worker) -> None:
        """Reads the records of `drafts`."""
        await worker.run(self._read_all, drafts)
        await self._mend(drafts, worker)

    async def parse(self, drafts: Sequence[Draft], stop: int, worker: Worker) -> None:
        """Takes `drafts` through the parsers before number `stop`: in one thread hop, unless a record is bad."""
        while waiting := [draft for draft in drafts if draft.error is None and draft.parsed < stop]:
            number = min(draft.parsed for draft in waiting)
            waiting = [draft for draft in waiting if draft.parsed == number]
            if self._transforms[number].parse_async:
                for draft in waiting:
                    await self._parse_async(draft)
            elif number in self._limiters:
                async with self._limiters[number]:
                    await worker.run(guarded, self._parser_of(number + 1), waiting)
            else:
                end = min([stop, *(own for own in self._limiters if own > number)])
                await worker.run(guarded, self._parser_of(end), waiting)
            await self._mend(waiting, worker)

    def _read_all(self, drafts: Sequence[Draft]) -> None:
        """One call of the source serves them all, so they also fail together."""

        def read(first: Draft) -> None:
            for draft in drafts:
                self._locate(draft)
            rows = self._reader.read(np.concatenate([draft.records for draft in drafts]))
            for draft, part in zip(drafts, rows.split([len(draft.records) for draft in drafts]), strict=True):
                draft.rows, draft.read_bytes = part, part.nbytes
                self._finish(draft)

        guarded(read, drafts[:1])
        for draft in drafts:
            draft.error = drafts[0].error

    def _locate(self, draft: Draft) -> None:
        if draft.attempt == 0:
            draft.places = self._order.places(draft.step)
            if len(draft.places) == 0:  # an empty share still needs its fields' shapes, so one record is parsed
                draft.places, draft.masked = np.array([draft.step * self._order.settings.batch_size]), {0}
            draft.records = self._order.records(draft.epoch, draft.places)
        else:
            draft.records = self._order.stand_ins(draft.epoch, draft.places, draft.attempt)

    def _parser_of(self, stop: int) -> Callable[[Draft], None]:
        def parse(draft: Draft) -> None:
            while draft.parsed < stop and not draft.rows.bad:
                draft.rows.may_differ = self._may_differ[draft.parsed]
                self._transforms[draft.parsed].parse(draft.rows, self._context(draft))
                draft.parsed += 1
            self._finish(draft)

        return parse

    async def _parse_async(self, draft: Draft) -> None:
        parse = self._transforms[draft.parsed].parse_async
        assert parse is not None
        try:
            await parse(draft.rows, self._context(draft), self._limiters[draft.parsed])
        except Exception as error:
            draft.error = error
        draft.parsed += 1
        guarded(self._finish, [draft])

    def _context(self, draft: Draft) -> Context:
        seed = self._order.settings.seed
        return Context(seed, draft.epoch, draft.places, draft.parsed, self._buffers, self._color_orders[draft.parsed])

    async def _mend(self, drafts: Sequence[Draft], worker: Worker) -> None:
        """Puts stand-ins, parsed as far as their neighbours, in the place of bad rows."""
        for draft in drafts:
            while draft.error is None and draft.rows.bad:  # finishing a mended batch may find images that do not fit
                await self._replace_bad_rows(draft, worker)

    async def _replace_bad_rows(self, draft: Draft, worker: Worker) -> None:
        holes = sorted(draft.rows.bad)
        for row in holes:
            index = int(draft.records[row])
            draft.skipped.setdefault(index, f"{self._source.describe(index)}: {draft.rows.bad[row]}")
        if len(draft.skipped) > self._order.settings.max_bad_records or draft.attempt == _MOST_ATTEMPTS:
            draft.error = DataError(f"{next(iter(draft.skipped.values()))}; no good record could take its place")
            return
        spare = Draft(draft.epoch, draft.step, attempt=draft.attempt + 1, skipped=draft.skipped)
        spare.places = draft.places[holes]
        await self.read([spare], worker)
        await self.parse([spare], draft.parsed, worker)
        draft.error = spare.error
        if spare.error is None:
            draft.records[holes] = spare.records
            if not self._order.refills:
                draft.masked.update(holes)
            await worker.run(guarded, functools.partial(self._fill, holes, spare.rows), [draft])

    def _fill(self, holes: Sequence[int], stand_ins: Rows, draft: Draft) -> None:
        done = zip(self._transforms[: draft.parsed], self._may_differ, strict=False)
        for name, may_differ in {name: may for transform, may in done for name in transform.fields}.items():
            old, new = draft.rows.fields.get(name, []), stand_ins.fields.get(name, [])
            arrays = isinstance(old, np.ndarray) and isinstance(new, np.ndarray)
            if arrays and len(holes) < draft.rows.count and (have := np.shape(new)[1:]) != (need := np.shape(old)[1:]):
                if may_differ:
                    draft.rows.uneven.add(name)
                    continue
                place = self._source.describe(int(draft.records[holes[0]]))
                raise DataError(f"{place}: its {name!r} has shape {have}, but its batch {need}; give the parser a size")
        draft.rows.uneven |= stand_ins.uneven
        draft.rows.put(holes, stand_ins)
        self._finish(draft)

    def _finish(self, draft: Draft) -> None:
        """Makes the batch, if nothing is left to do."""
        if draft.parsed < len(self._transforms) or draft.rows.bad or draft.attempt:
            return
        if draft.rows.uneven and not self._is_even(draft):
            return
        columns = draft.rows.fields.items()
        fields = {
            name: self._sampled_forms.stack(name, column) for name, column in columns if name not in self._used_up
        }
        records = draft.records
        if draft.masked:
            kept = [row for row in range(len(records)) if row not in draft.masked]
            fields, records = {name: array[kept] for name, array in fields.items()}, records[kept]
        draft.batch_bytes = sum(array.nbytes for array in fields.values())
        describe = self._source.describe
        draft.batch = Batch(Fields(fields, self._forms, records, describe), draft.epoch, draft.step, records, describe)
        draft.rows = Rows(0)

    def _is_even(self, draft: Draft) -> bool:
        """Whether images of several shapes have been brought to one. If not, the odd ones are bad records."""
        for name in sorted(draft.rows.uneven & draft.rows.fields.keys() - self._used_up):
            shapes = [getattr(value, "shape", ()) for value in draft.rows.fields[name]]
            usual = Counter(shapes).most_common(1)[0][0]
            for row in (row for row, shape in enumerate(shapes) if shape != usual):
                reason = f"its {name!r} has shape {shapes[row]}, but its batch {usual}; give Image a size="
                if draft.evened:
                    raise DataError(f"{self._source.describe(int(draft.records[row]))}: {reason}")
                draft.rows.bad[row] = reason
        draft.evened = True
        return not draft.rows.bad


def _consumed_fields(transforms: Sequence[Transform]) -> set[str]:
    """Returns the fields that are read but never written, since the last parser that replaced all fields."""
    mappings = list(itertools.takewhile(bool, (transform.fields for transform in reversed(transforms))))
    return {name for fields in mappings for name in fields.values()}.difference(*mappings)


def _may_write_ragged(transform: Transform, later: Sequence[Transform]) -> bool:
    """Returns whether both `transform` and the next one to read its main field accept records of several shapes."""
    if not transform.accepts_ragged or not (written := next(iter(transform.fields), None)):
        return False
    consumer = next((each for each in later if not each.fields or written in each.fields.values()), None)
    return consumer is not None and consumer.accepts_ragged
