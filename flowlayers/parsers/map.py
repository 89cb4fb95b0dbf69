"""A user's function as a parser."""

import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

import numpy as np
import trio

from flowlayers.checks import one_of, whole
from flowlayers.errors import DataError, SettingError
from flowlayers.parsers.processes import ProcessPool
from flowlayers.stream.interfaces import Context, Parser, Transform
from flowlayers.stream.rows import Rows, stack
from flowlayers.stream.worker import check_stopped

_ASYNC_CONCURRENCY = 8


@dataclass(frozen=True)
class Map(Parser):
    """Calls `function`, plain or async (on trio), and keeps what it returns.

    per: "record" gives it one record at a time; "batch" gives it arrays with a row for each record.
    field, to: with `field` it is given that field's value, and its result goes to `to`, or back to `field`. Otherwise
        it is given a dict of all fields, and returns the dict that replaces them.
    seeded: also give it a `numpy.random.Generator`, which is the same for any number of workers and after a resume.
    concurrency: the most calls at once, in a stage of its own. By default a plain function runs on the stream's
        workers, and an async one 8 times at once.
    processes: call a plain function in that many worker processes instead, so that pure Python runs in parallel. They
        start and end with each run, and each gets a copy of the function and of what it uses.

    A `DataError` from a call for one record marks that record as bad. Any other error ends the run, as itself.
    """

    function: Callable[..., Any]
    _: KW_ONLY
    per: Literal["record", "batch"] = "record"
    field: str | None = None
    to: str | None = None
    seeded: bool = False
    concurrency: int | None = None
    processes: int | None = None

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise SettingError(f"Map needs a function, not {self.function!r}")
        one_of("per", self.per, ("record", "batch"))
        if self.concurrency is not None:
            object.__setattr__(self, "concurrency", whole("concurrency", self.concurrency, 1))
        if self.processes is not None:
            object.__setattr__(self, "processes", whole("processes", self.processes, 1))
            if self.concurrency is not None:
                raise SettingError("Map takes concurrency= for threads or processes= for processes, but not both")
            if _is_async(self.function):
                raise SettingError("Map's processes= takes a plain function; give an async one concurrency=")
        if self.to is not None and self.field is None:
            raise SettingError("Map's to= goes with field=; without them, the function returns all the fields")

    def __transform__(self) -> Transform:
        is_async, pool = _is_async(self.function), ProcessPool(self.function)
        return Transform(
            functools.partial(self._parse_in_process, pool) if self.processes else self._parse,
            signature=lambda: [self.per, self.field, self.to, self.seeded],
            fields={} if self.field is None else {self.to or self.field: self.field},
            runs_user_code=True,
            per_record=self.per == "record",
            concurrency=self.processes or self.concurrency or (_ASYNC_CONCURRENCY if is_async else None),
            parse_async=self._parse_async if is_async else None,
            close=pool.close,
        )

    def _parse(self, rows: Rows, context: Context) -> None:
        results = {}
        for row, arguments in self._calls(rows, context).items():
            check_stopped()
            try:
                results[row] = self.function(*arguments)
            except DataError as error:
                self._mark(rows, row, error)
        self._store(rows, results)

    def _parse_in_process(self, pool: ProcessPool, rows: Rows, context: Context) -> None:
        calls, results = self._calls(rows, context), {}
        for row, outcome in zip(calls, pool.call_each(list(calls.values())), strict=True):
            if isinstance(outcome, DataError):
                self._mark(rows, row, outcome)
            else:
                results[row] = outcome
        self._store(rows, results)

    async def _parse_async(self, rows: Rows, context: Context, limiter: trio.CapacityLimiter) -> None:
        results: dict[int, Any] = {}
        failures: list[Exception] = []

        async def call(row: int, arguments: tuple[Any, ...]) -> None:
            try:
                async with limiter:
                    try:
                        results[row] = await self.function(*arguments)
                    except DataError as error:
                        self._mark(rows, row, error)
            except Exception as error:
                failures.append(error)
                nursery.cancel_scope.cancel()

        calls = self._calls(rows, context)
        async with trio.open_nursery() as nursery:
            for row, arguments in calls.items():
                nursery.start_soon(call, row, arguments)
        if failures:
            raise failures[0]
        self._store(rows, dict(sorted(results.items())))

    def _calls(self, rows: Rows, context: Context) -> dict[int, tuple[Any, ...]]:
        """Returns the arguments of each call, by its first row."""
        column = None if self.field is None else rows.column(self.field)
        inputs: dict[int, Any]
        if self.per == "record":
            good = (row for row in range(rows.count) if row not in rows.bad)
            inputs = {row: rows.record(row) if column is None else column[row] for row in good}
        elif rows.bad:
            raise DataError(f"Map with per='batch' needs its field in every record, but one {rows.bad[min(rows.bad)]}")
        else:
            inputs = {0: {name: stack(each) for name, each in rows.fields.items()} if column is None else stack(column)}
        return {row: (value, context.generator(row)) if self.seeded else (value,) for row, value in inputs.items()}

    def _mark(self, rows: Rows, row: int, error: DataError) -> None:
        if self.per == "batch":
            raise error
        rows.bad[row] = str(error)

    def _store(self, rows: Rows, results: Mapping[int, Any]) -> None:
        if unawaited := [result for result in results.values() if inspect.iscoroutine(result)]:
            for coroutine in unawaited:
                coroutine.close()
            raise SettingError("Map's function returned a coroutine; to have it awaited, define it with async def")
        for result in results.values():
            if result is None or (self.field is None and not isinstance(result, Mapping)):
                wanted = "a dict of fields" if self.field is None else f"the new value of {self.field!r}"
                raise SettingError(f"Map's function must return {wanted}, but it returned {type(result).__name__}")
        if self.field is None:
            rows.fields = {}
        else:
            results = {row: {self.to or self.field: result} for row, result in results.items()}
        if self.per == "record":
            rows.fields |= Rows.from_records([results.get(row, "") for row in range(rows.count)]).fields
            return
        for name, column in results[0].items():
            column = column if isinstance(column, list) else np.asarray(column)
            if getattr(column, "ndim", 1) == 0 or len(column) != rows.count:
                raise SettingError(f"Map's function must return one row of {name!r} for each of {rows.count} records")
            rows.fields[name] = column


def _is_async(function: Callable[..., Any]) -> bool:
    return any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
