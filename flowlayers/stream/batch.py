"""The batch that a stream yields, and the code that keeps each field's dtype the same for a whole run."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from flowlayers.errors import DataError
from flowlayers.stream.interfaces import Reader, Transform
from flowlayers.stream.order import Order
from flowlayers.stream.rows import Column, as_objects, stack

_SAMPLED_RECORDS, _SAMPLED_ROWS = 128, 16


class _MissingFieldError(DataError, KeyError):
    """A missing field. It is also a `KeyError`, which `Mapping.get` relies on."""

    __str__ = DataError.__str__  # KeyError's would put the message in quotes


@dataclass(frozen=True, eq=False, repr=False)
class Batch(Mapping[str, np.ndarray]):
    """Maps field names to arrays with one row for each record. The arrays stay valid while anyone holds them.

    `step` counts batches from 0 within `epoch`, and `records` holds each row's index in the source.
    """

    _fields: Any
    """A dict of arrays, or whichever mapping `Prefetch.upload` returned."""
    epoch: int
    step: int
    records: np.ndarray
    _describe: Callable[[int], str]
    _dtypes: dict[str, np.dtype] | None = None
    """The dtype that each field had when the run first read it, shared by the run's batches. None turns checks off."""

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self._fields:
            start = f" that starts with {self.describe(0)}" if len(self.records) else ""
            raise _MissingFieldError(
                f"the batch{start} has no field {name!r}; its fields are {list(self._fields)}. If only some records "
                f"have it, use batch.get({name!r}), or give the others a value with a Map"
            )
        array = self._fields[name]
        # Checking on access, which is in batch order, keeps the outcome independent of the workers. It also means that
        # a field that nobody reads cannot end a run.
        if self._dtypes is not None and array.dtype.kind in "buifO":
            dtype = self._dtypes.setdefault(name, array.dtype)
            if dtype != array.dtype:
                array = self._fields[name] = self._converted(name, array, dtype)
        return array

    def __contains__(self, name: object) -> bool:
        return name in self._fields

    def __iter__(self) -> Iterator[str]:
        return iter(self._fields)

    def __len__(self) -> int:
        return len(self._fields)

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}: {array.dtype} {tuple(array.shape)}" for name, array in self._fields.items())
        return f"<Batch {self.step} of epoch {self.epoch}: {fields}>"

    def describe(self, row: int) -> str:
        """Returns the source and key of the record in `row`, for messages."""
        return self._describe(int(self.records[row]))

    def _converted(self, name: str, array: np.ndarray, dtype: np.dtype) -> np.ndarray:
        """Converts `array` to `dtype`, or raises `DataError` if that would lose information."""
        if dtype.hasobject:
            return as_objects(array)
        if array.dtype.hasobject:
            found = "its records differ in shape or kind, or lack it"
            fix = f"parsers.Array({name!r}, dtype=object), which keeps each record's own array"
        else:
            with np.errstate(invalid="ignore", over="ignore"):
                converted = array.astype(dtype)
            if np.array_equal(converted, array, equal_nan=True):
                return converted
            found, fix = f"it holds {array.dtype} values that do not fit", f"parsers.Array({name!r}, dtype=...)"
        batch = f"the batch that starts with {self.describe(0)}" if len(array) else "this batch"
        raise DataError(f"the field {name!r} has been one array of {dtype}, but in {batch} {found}; add {fix}")


class DtypeSampler:
    """Stacks columns into arrays, choosing the dtype of each unparsed field from a sample of the first epoch.

    Whole batches are sampled, and not single records, so that batches of one, or of records that were sorted by size,
    stay plain arrays. Nothing is sampled if that would run the user's code or reach a server.
    """

    def __init__(self, reader: Reader, transforms: Sequence[Transform], order: Order) -> None:
        self._reader, self._order = reader, order
        self._may_sample = reader.is_local and all(transform.fields for transform in transforms)
        self._written = {name for transform in transforms for name in transform.fields}

    def stack(self, name: str, column: Column) -> np.ndarray:
        """Returns the column of field `name` as one array."""
        array = stack(column)
        if array is column or array.dtype.hasobject or not self._may_sample or name in self._written:
            return array
        dtype = self._dtypes.get(name, array.dtype)
        return as_objects(column) if dtype.hasobject else array.astype(np.result_type(dtype, array.dtype), copy=False)

    @functools.cached_property
    def _dtypes(self) -> dict[str, np.dtype]:
        order, dtypes = self._order, dict[str, np.dtype]()
        count = min(order.steps, _SAMPLED_RECORDS // min(order.settings.batch_size, _SAMPLED_ROWS))
        for step in np.linspace(0, order.steps - 1, count).astype(int).tolist():
            if len(places := order.places(step)[:_SAMPLED_ROWS]) == 0:
                continue
            rows = self._reader.read(order.records(0, places))
            good = [row for row in range(rows.count) if row not in rows.bad]
            if not good:
                continue
            for name, column in rows.fields.items():
                dtype = stack([column[row] for row in good]).dtype
                dtypes[name] = np.result_type(dtypes.get(name, dtype), dtype)
        return dtypes
