"""Records in memory: `Rows` holds several as one column for each field, and the functions convert their values."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

Record = dict[str, Any]
Column = np.ndarray | list[Any]

_WHOLE = re.compile(rb"\s*[+-]?\d{1,18}\s*")


@dataclass
class Rows:
    """Holds `count` records by column. A column is an array with a row for each record, or else a list.

    None in a list is a missing value. `bad` maps each unusable row to the reason, and that row's values mean nothing.
    `may_be_ragged` tells a parser that its output need not have one shape, because the next parser reads it one record
    at a time. `ragged` names the fields whose rows do differ in shape.
    """

    count: int
    fields: dict[str, Column] = field(default_factory=dict)
    bad: dict[int, str] = field(default_factory=dict)
    may_be_ragged: bool = False
    ragged: set[str] = field(default_factory=set)

    @classmethod
    def from_records(cls, records: Sequence[Mapping[str, Any] | str]) -> "Rows":
        """Builds rows from records. A string stands for a bad record, and says what is wrong with it."""
        rows = cls(len(records))
        for row, record in enumerate(records):
            if isinstance(record, str):
                rows.bad[row] = record
                continue
            for name, value in record.items():
                if name not in rows.fields:
                    rows.fields[name] = [None] * rows.count
                rows.fields[name][row] = value
        return rows

    @property
    def nbytes(self) -> int:
        """About how much memory the values take."""
        columns = (column if isinstance(column, list) else [column] for column in self.fields.values())
        values = itertools.chain.from_iterable(columns)
        return sum(len(value) if isinstance(value, bytes) else getattr(value, "nbytes", 8) for value in values)

    def record(self, row: int) -> Record:
        """Returns the fields of one row."""
        return {name: value for name, column in self.fields.items() if (value := column[row]) is not None}

    def column(self, name: str) -> Column:
        """Returns the column of field `name`. Rows that lack the field are marked bad."""
        column = self.fields[name] if name in self.fields else [None] * self.count
        if isinstance(column, list):
            for row, value in enumerate(column):
                if value is None:
                    self.bad.setdefault(row, f"has no field {name!r}; its fields are {list(self.record(row))}")
        return column

    def split(self, counts: Sequence[int]) -> Iterator["Rows"]:
        """Splits the rows into consecutive parts of the given sizes."""
        start = 0
        for count in counts:
            fields = {name: column[start : start + count] for name, column in self.fields.items()}
            yield Rows(count, fields, {row - start: why for row, why in self.bad.items() if 0 <= row - start < count})
            start += count

    def put(self, rows: Sequence[int], other: "Rows") -> None:
        """Replaces `rows`, which must ascend, with the rows of `other`. The old columns are not written to."""
        if len(rows) == self.count:
            self.fields, self.bad = dict(other.fields), dict(other.bad)
            return
        for name in self.fields | other.fields:
            old, new = self.fields.get(name, [None] * self.count), other.fields.get(name, [None] * other.count)
            if isinstance(old, np.ndarray) and isinstance(new, np.ndarray) and _alike(old, new):
                old = old.copy(order="K")
                old[rows] = new
            else:
                old = list(old)
                for row, value in zip(rows, new, strict=True):
                    old[row] = value
            self.fields[name] = old
        for row in rows:
            self.bad.pop(row, None)
        self.bad.update({rows[row]: reason for row, reason in other.bad.items()})


def _alike(a: np.ndarray, b: np.ndarray) -> bool:
    return a.shape[1:] == b.shape[1:] and a.dtype == b.dtype


def stack(column: Column) -> np.ndarray:
    """Stacks a column: into a numeric array if it holds numbers or arrays of one shape, and otherwise into objects."""
    if isinstance(column, np.ndarray):
        return column
    numeric = all(isinstance(value, np.ndarray | np.number | np.bool_ | int | float) for value in column)
    if numeric and len({np.shape(value) for value in column}) == 1:
        return np.stack(column)
    return as_objects(column)


def as_objects(column: Column) -> np.ndarray:
    """Returns the column as (N,) objects, also if its values have one shape."""
    return np.fromiter(column, dtype=object, count=len(column))


def class_number(value: object) -> int | None:
    """Returns `value` as an int, if it is one whole number: a number, an array of one element, or digits as text."""
    if isinstance(value, str):
        value = value.encode(errors="replace")
    if isinstance(value, bytes):
        return int(value) if _WHOLE.fullmatch(value) else None
    if isinstance(value, np.ndarray | np.generic) and value.size == 1:
        value = value.item()
    if isinstance(value, int | float) and abs(value) < 2**63 and value == int(value):
        return int(value)
    return None
