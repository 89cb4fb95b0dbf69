"""Converts the label columns of a table to numbers. What text means is as in a list file."""

import array
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from flowlayers.data.list_columns import is_number
from flowlayers.data.list_labels import read_labels
from flowlayers.data.names import labels_by_name, some_of
from flowlayers.data.source import NO_LABEL
from flowlayers.data.table_rows import TableRows
from flowlayers.errors import DataError
from flowlayers.stream.rows import Rows

_TRUTHS = {"false": "0", "true": "1"}
_UNLABELLED = -1
"""The label that Hugging Face gives to the records of a test set."""


class TableLabels:
    """The labels in the columns `names`, and their classes.

    A column that is typed as integers is read along with the images. Any other is read whole at once, since its
    classes and its shape depend on all of it.
    """

    def __init__(self, table: TableRows, names: Sequence[str], classes: list[str] | None) -> None:
        self._table, self._numbers = table, np.zeros(0, np.int64)
        stored = table.stored_classes(names[0]) if len(names) == 1 else None
        self._renumbered = None if stored is None else _renumbering(table, stored, classes)
        self.classes = classes or stored
        self.column: str | None = None
        """The column that `fill` needs, if there is one."""
        if len(names) == 1 and table.holds_integers(names[0]) and (stored or classes is None):
            self.column = names[0]
        elif names:
            self._read_whole(names)

    def fill(self, rows: Rows, indices: np.ndarray, stored: Sequence[Any] | np.ndarray) -> None:
        """Gives `rows` their field "label". `stored` holds their values in `column`."""
        if self.column is None:
            if len(self._numbers):
                rows.fields["label"] = self._numbers[indices]
            return
        labels: list[Any] = [None] * rows.count
        for row, value in enumerate(stored):
            try:
                labels[row] = self._label(value)
            except DataError as error:
                rows.bad.setdefault(row, str(error))
        rows.fields["label"] = labels if None in labels else np.array(labels, np.int64)

    def class_numbers(self) -> np.ndarray:
        """Returns every record's label, or `NO_LABEL` where it is not one whole number."""
        if self.column is not None:
            return np.fromiter(map(self._label_or_none, self._table.values(self.column)), np.int64, len(self._table))
        is_class = self._numbers.shape == (len(self._table),) and self._numbers.dtype == np.int64
        return self._numbers if is_class else np.full(len(self._table), NO_LABEL)

    def contents(self) -> bytes:
        """Returns what a fingerprint needs beside the table's own contents."""
        return self._numbers.tobytes() + np.array(self._renumbered or (), np.int64).tobytes()

    def _label(self, value: Any) -> np.int64 | None:
        if value is None or (self._renumbered is not None and value == _UNLABELLED):
            return None
        if self._renumbered is None:
            if int(value) >= 2**63:
                raise DataError(f"has the label {value}, which is too large a number")
            return np.int64(value)
        if not 0 <= value < len(self._renumbered):
            raise DataError(f"has the label {value}, but the file names only {len(self._renumbered)} classes")
        return np.int64(self._renumbered[value])

    def _label_or_none(self, value: Any) -> int:
        try:
            return NO_LABEL if (label := self._label(value)) is None else int(label)
        except DataError:  # It is a bad record when it is read.
            return NO_LABEL

    def _read_whole(self, names: Sequence[str]) -> None:
        # Each different label is kept and converted once, however many rows have it.
        distinct: dict[tuple[Any, ...], int] = {}
        places, which = list[str](), array.array("q")
        for index, values in enumerate(zip(*map(self._table.values, names), strict=True)):
            try:
                which.append(distinct.setdefault(tuple(map(_cell, values)), len(distinct)))
            except DataError as error:
                raise DataError(f"{self._table.place(index)}: {error}") from None
            if len(places) < len(distinct):
                places.append(self._table.place(index))
        labels = list(distinct)
        if len(names) == 1 and any(isinstance(cell, tuple) for (cell,) in labels):
            numbers, self.classes = self._from_lists([cell for (cell,) in labels], places)
        else:
            numbers, self.classes = _from_text([_flat(cells) for cells in labels], places, names, self.classes)
        self._numbers = numbers[np.array(which)] if len(numbers) else numbers

    def _from_lists(self, labels: Sequence[Any], places: Sequence[str]) -> tuple[np.ndarray, list[str] | None]:
        """Converts lists of classes to multi-hot rows, and lists of other numbers to rows of those."""
        for label, place in zip(labels, places, strict=True):
            if not isinstance(label, tuple):
                found = f"the label {label!r}" if label else "none"
                raise DataError(f"{place}: expected a list of labels, as in other rows, but found {found}")
        cells = {cell for label in labels for cell in label}
        if self._renumbered is not None:
            numbers = {str(old): new for old, new in enumerate(self._renumbered)}
        elif not all(map(is_number, cells)) or (self.classes and cells.issubset(self.classes) and cells - {"0", "1"}):
            self.classes = self.classes or sorted(cells - {""})
            numbers = labels_by_name(self.classes)
        elif self.classes is None or {len(label) for label in labels} == {len(self.classes)}:
            _check_lengths(labels, places)
            return _from_text(labels, places, (), self.classes)
        else:
            numbers = {str(number): number for number in range(len(self.classes))}
        rows = np.zeros((len(labels), len(self.classes or ())), np.int64)
        for row, label, place in zip(rows, labels, places, strict=True):
            if unknown := [cell for cell in label if cell not in numbers]:
                raise DataError(f"{place}: {unknown[0]!r} is not one of the classes {some_of(self.classes or ())}")
            row[[numbers[cell] for cell in label]] = 1
        return rows, self.classes


def _renumbering(table: TableRows, stored: list[str], classes: list[str] | None) -> list[int]:
    """Returns the label for each stored number. Classes are matched by name, or else are new names in order."""
    if not classes or classes == stored or (len(classes) == len(stored) and set(classes).isdisjoint(stored)):
        return list(range(len(stored)))
    labels = labels_by_name(classes)
    if unknown := [name for name in stored if name not in labels]:
        raise DataError(f"{table.files[0].name} has classes that are not in classes=: {some_of(unknown)}")
    return [labels[name] for name in stored]


def _cell(value: Any) -> str | tuple[str, ...]:
    """Writes a value as a CSV would hold it, and a list as a tuple of those."""
    if isinstance(value, list):
        cells = tuple(cell for each in value if isinstance(cell := _cell(each), str))
        if len(cells) == len(value):
            return cells
    elif value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    elif isinstance(value, str | int | float):
        return str(value).strip()
    raise DataError(f"a label is a name, a number or a list of those, but this one is {value!r:.60}")


def _flat(cells: Sequence[str | tuple[str, ...]]) -> tuple[str, ...]:
    return tuple(each for cell in cells for each in ((cell,) if isinstance(cell, str) else cell))


def _check_lengths(labels: Sequence[tuple[str, ...]], places: Sequence[str]) -> None:
    for label, place in zip(labels, places, strict=True):
        if len(label) != len(labels[0]):
            raise DataError(
                f"{place}: expected {len(labels[0])} numbers, as in the first row, but found {len(label)}; if they are "
                "the numbers of classes, list the classes in classes="
            )


def _from_text(
    labels: Sequence[tuple[str, ...]], places: Sequence[str], names: Sequence[str], classes: list[str] | None
) -> tuple[np.ndarray, list[str] | None]:
    """Returns a number or a row for each distinct label, and the classes."""
    cells = {cell for label in labels for cell in label}
    if len(names) == 1 and classes and cells.issubset(classes):  # A class may be named `747`.
        numbers = labels_by_name(classes)
        return np.array([numbers[cell] for (cell,) in labels], np.int64), classes
    truths = {name.lower(): label for label, name in enumerate(classes or ()) if name.lower() in _TRUTHS}
    if len(names) == 1 and all(cell.lower() in truths for cell in cells):  # A spreadsheet saves `true` as `TRUE`.
        return np.array([truths[cell.lower()] for (cell,) in labels], np.int64), classes
    are_numbers = any(map(is_number, cells)) if classes is None else all(map(is_number, cells - {""}))
    if len(names) == 1 and "" in cells and len(cells) > 1 and are_numbers:
        raise DataError(f"{places[list(labels).index(('',))]}: the label is missing, though other rows have one")
    words = {cell.lower() for cell in cells if not is_number(cell)}
    if words - {""} and words.issubset({"", *_TRUTHS}):
        labels = [tuple(_TRUTHS.get(cell.lower(), cell) for cell in label) for label in labels]
        classes = classes or (list(_TRUTHS) if len(names) == 1 and not any(map(is_number, cells)) else None)
    elif not any(map(is_number, cells)):  # Several columns of names give the classes that a record has.
        names = ()
    return read_labels(labels, places, "", names, classes)
