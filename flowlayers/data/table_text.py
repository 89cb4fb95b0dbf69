"""Tables in text: CSV and TSV, as programs and spreadsheets save them, and JSON Lines. They are held in memory."""

import array
import csv
import io
import itertools
import json
import logging
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import IO, Any

import numpy as np

from flowlayers.data.list_columns import is_number
from flowlayers.data.list_file import UTF8_ADVICE
from flowlayers.data.names import PackedNames, is_image_name, some_of
from flowlayers.data.source import evenly_spaced
from flowlayers.data.storage import File
from flowlayers.data.table_numbers import NO_VALUE, Numerals, as_python, decimal_marks, is_whole
from flowlayers.data.table_rows import TableRows, WantedColumns, as_field, check_distinct, check_same_columns
from flowlayers.errors import DataError
from flowlayers.stream.rows import Rows

_HEAD_LINES = 200
"""How many lines the header is looked for in."""
_SEPARATORS = ",\t;|"
_LONGEST_CELL = 2**31 - 1
_log = logging.getLogger("flowlayers")


class _TextRows(TableRows):
    def __init__(self, files: Sequence[File], add: Callable[[File, IO[str]], None]) -> None:
        self.files, self.names, self._lines = files, [], array.array("q")
        starts = [0]
        for file in files:
            try:
                with io.TextIOWrapper(file.open(), encoding="utf-8-sig") as text:
                    add(file, text)
            except UnicodeDecodeError as error:
                raise DataError(f"{file.name} is not Parquet or UTF-8 text ({error.reason}); {UTF8_ADVICE}") from error
            starts.append(len(self._lines))
        self.starts = np.array(starts)

    def place(self, index: int) -> str:
        return f"{self.files[self.file_of(index)].name}, line {self._lines[index]}"


class CsvRows(_TextRows):
    """Separated values under a header. The separator and the header are those that name the `wanted` columns."""

    def __init__(self, files: Sequence[File], wanted: WantedColumns) -> None:
        self._wanted, self._has_semicolons = wanted, False
        self._cells: dict[str, PackedNames] = {}
        self._unnamed: set[str] = set()
        # The limit is the whole process's, and one mask in run-length encoding can exceed its default.
        csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))
        super().__init__(files, self._add)
        for name in self._unnamed:
            # pandas and R write their row numbers first, under no name.
            if not (cells := self._cells[name].joined) or (name == "column1" and cells.isdigit()):
                del self._cells[name]
        self.names = list(self._cells)
        image = wanted.image_in(self)  # A file may be named `1e5`.
        numerals = {name: Numerals.of(self._present(name)) for name in self.names if name != image}
        self._marks, guessed = decimal_marks(numerals, self._has_semicolons)
        self._types = {name: str if name == image else self._type(name) for name in self.names}
        for name in guessed:
            example = next(cell for cell in self._present(name) if "." in cell)
            _log.warning(
                f"{files[0].name}: in the column {name!r}, the point of {example!r} is taken for a decimal point; if "
                "it marks thousands, save the numbers without it"
            )

    def values(self, name: str) -> Iterable[str | None]:
        cells, mark = map(bytes.decode, self._cells[name]), self._marks.get(name)
        return ((as_python(cell, mark) if mark else cell) or None for cell in cells)

    def read(self, indices: np.ndarray, names: Sequence[str]) -> Rows:
        rows = Rows(len(indices))
        for name in names:
            kind, cells = self._types[name], [self._text(name, index) for index in indices.tolist()]
            if kind is str:
                rows.fields[name] = [cell or None for cell in cells]
            else:
                values = [None if cell.lower() in NO_VALUE else kind(cell) for cell in cells]
                rows.fields[name] = values if None in values else np.array(values)
        return rows

    def warn_of_text(self, name: str) -> None:
        if self._types[name] is not str:
            return
        rows = [index for index in evenly_spaced(len(self)) if self._text(name, index).lower() not in NO_VALUE]
        kinds = [Numerals.of([self._text(name, index)]).marks for index in rows]
        if 2 * sum(map(bool, kinds)) <= len(rows):
            return
        cells = ((index, self._text(name, index)) for index in range(len(self)))
        odd = (each for each in cells if each[1].lower() not in NO_VALUE and not is_number(each[1]))
        if (found := next(odd, None)) is not None:
            _log.warning(
                f"{self.place(found[0])}: the column {name!r} is read as text, since {found[1][:60]!r} is not clearly "
                "one number; for numbers, write it as in -1234.5"
            )

    def contents(self) -> object:
        return sorted(zlib.crc32(cells.joined) for cells in self._cells.values())

    def _add(self, file: File, text: IO[str]) -> None:
        head = list(itertools.islice(text, _HEAD_LINES))
        if any("\0" in line for line in head):
            raise DataError(f"{file.name} is not Parquet or UTF-8 text (it has zero bytes); {UTF8_ADVICE}")
        if not (found := self._find_header(head)):
            raise DataError(f"{file.name} is empty")
        separator, skipped, header = found
        self._has_semicolons |= separator == ";"
        columns = {at: name or f"column{at + 1}" for at, name in enumerate(header)}
        self._unnamed.update(columns[at] for at, name in enumerate(header) if not name)
        check_distinct(file, list(columns.values()))
        if not self.names:
            self.names = list(columns.values())
            self._cells = {name: PackedNames() for name in self.names}
        check_same_columns(file, columns.values(), self.files[0], self.names)
        stores = [(at, self._cells[name]) for at, name in columns.items()]
        lines = itertools.chain(head[skipped:], text)
        for line, cells in _records(file, lines, separator, skipped):
            is_comment = cells[0].startswith("#") and len(cells) == 1 < len(header) and not _is_file(cells[0])
            if is_comment or cells == header:  # tables that were joined with cat repeat their header
                continue
            if len(cells) > len(header):
                raise DataError(
                    f"{file.name}, line {line}: expected the {len(header)} columns {some_of(header)}, but found "
                    f"{some_of(cells)}; name every column, and put quotes around a cell that holds {separator!r}"
                )
            for at, store in stores:
                store.append(cells[at].encode() if at < len(cells) else b"")
            self._lines.append(line)

    def _find_header(self, head: Sequence[str]) -> tuple[str, int, list[str]] | None:
        """Returns the separator, the number of the header's last line, and its cells. Titles may lie above it."""
        found = []
        for separator in _SEPARATORS:
            reader = csv.reader(head, delimiter=separator, skipinitialspace=True)
            if rows := [(separator, reader.line_num, cells) for row in reader if (cells := _stripped(row))]:
                found.append(max(rows, key=lambda row: (self._wanted.matches(row[2]), sum(map(bool, row[2])) > 1)))
        return max(found, key=lambda row: (self._wanted.matches(row[2]), len(row[2])), default=None)

    def _text(self, name: str, index: int) -> str:
        """Returns a cell, with a number as Python writes it."""
        cell = self._cells[name][index].decode()
        return as_python(cell, self._marks[name]) if name in self._marks else cell

    def _present(self, name: str) -> Iterator[str]:
        return (cell for cell in map(bytes.decode, self._cells[name]) if cell.lower() not in NO_VALUE)

    def _type(self, name: str) -> Callable[[str], Any]:
        """Returns the function that converts every cell of a column."""
        if not any(self._present(name)):
            return str
        if name in self._marks:
            cells = (cell for cell in self._present(name) if not cell.isdecimal())
            return int if all(is_whole(as_python(cell, self._marks[name])) for cell in cells) else float
        return _truth if all(cell.lower() in ("true", "false") for cell in self._present(name)) else str


class JsonRows(_TextRows):
    """One JSON object on each line. The columns are all the keys that any of them has."""

    def __init__(self, files: Sequence[File]) -> None:
        self._objects, self._have_fractions = PackedNames(), set[str]()
        super().__init__(files, self._add)

    def values(self, name: str) -> Iterable[Any]:
        return (json.loads(self._objects[index]).get(name) for index in range(len(self)))

    def read(self, indices: np.ndarray, names: Sequence[str]) -> Rows:
        objects, rows = [json.loads(self._objects[index]) for index in indices.tolist()], Rows(len(indices))
        for name in names:
            values = [as_field(each.get(name)) for each in objects]
            if name in self._have_fractions:  # JavaScript writes 2.0 as 2
                values = [float(value) if type(value) is int else value for value in values]
            rows.fields[name] = values
        return rows

    def contents(self) -> object:
        return zlib.crc32(self._objects.joined)

    def _add(self, file: File, text: IO[str]) -> None:
        names = dict.fromkeys(self.names)
        for line, written in enumerate(text, 1):
            if not (written := written.removeprefix("\ufeff").strip()):
                continue
            found, reason = None, ""
            try:
                found = json.loads(written)
            except (ValueError, RecursionError) as error:
                reason = f" ({getattr(error, 'msg', error)})"
            if not isinstance(found, dict):
                raise DataError(
                    f"{file.name}, line {line}: expected one whole JSON object on each line, but found "
                    f"{written[:100]!r}{reason}"
                )
            names |= dict.fromkeys(found)
            self._have_fractions.update(name for name, value in found.items() if isinstance(value, float))
            self._objects.append(written.encode())
            self._lines.append(line)
        self.names = list(names)


def _records(file: File, lines: Iterable[str], separator: str, skipped: int) -> Iterator[tuple[int, list[str]]]:
    """Yields the first line and the cells of each record that is not blank. `skipped` lines came before `lines`."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    line = skipped + 1
    try:
        for row in reader:
            if cells := _stripped(row):
                yield line, cells
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise DataError(f"{file.name}, line {line}: a quote is out of place or never closed ({error})") from error


def _stripped(row: Sequence[str]) -> list[str]:
    """Returns the cells without the spaces around them, and without the empty ones at the end."""
    cells = [cell.removeprefix("\ufeff").strip() for cell in row]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _is_file(cell: str) -> bool:
    """Tells a record such as `#1.jpg,` from a comment such as `# see 1.jpg`."""
    return is_image_name(cell) and not cell.lstrip("#").startswith(" ")


def _truth(cell: str) -> bool:
    return cell.lower() == "true"
