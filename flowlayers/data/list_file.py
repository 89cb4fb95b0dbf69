"""List files: on each line an image's path, and perhaps labels or further paths. Caffe's and CSV are both read."""

import array
import csv
import itertools
import logging
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from flowlayers.data.list_columns import Columns, Row, is_image_column, is_number
from flowlayers.data.list_labels import read_labels
from flowlayers.data.listing import Listing, Names
from flowlayers.data.names import is_image_name
from flowlayers.errors import DataError
from flowlayers.wire.images import SUFFIXES

_HEAD_LINES = 200
"""How many lines the layout is worked out from."""
_SPACES, _WORDS = "spaces", " "
_SEPARATORS = {"\t": "a tab", ",": "a comma", ";": "a semicolon", "|": "a bar", _SPACES: "a space", _WORDS: "a space"}
"""In order of preference. Under `_SPACES` paths come first and may hold spaces; under `_WORDS` every word is a cell."""
_PATH = re.compile(rf"""\s*(?:(["'])(.+?)\1|(\S.*?\.(?:{"|".join(sorted(SUFFIXES))})))(?=\s|$)""", re.IGNORECASE)
_PATH_AND_NUMBER = re.compile(r"(.*\S)\s+([+-]?[0-9]{1,18})")
_ROOTED = re.compile(r"/|[A-Za-z]:/")


def read_list(path: Path, root: Path, classes: list[str] | None) -> Listing:
    """The records of the list at `path`, whose paths start from `root`."""
    try:
        with open(path, encoding="utf-8-sig") as file:
            head = list(itertools.islice(file, _HEAD_LINES))
            reader = _Reader(path, root)
            separator = max(_SEPARATORS, key=lambda each: reader.fit(head, each))
            return reader.read(itertools.chain(head, file), separator, classes)
    except UnicodeDecodeError as error:
        raise DataError(f"{path} is not a list of images in UTF-8 text ({error.reason}); save it as UTF-8") from error


class _Reader:
    """A path may hold any separator, so the files on disk decide which one the list uses."""

    def __init__(self, path: Path, root: Path) -> None:
        self._path, self._root = path, os.fspath(root)
        self._prefix = ""

    def fit(self, lines: Sequence[str], separator: str) -> tuple[int, int]:
        """How many lines name a file when they are split at `separator`, and how many at least seem to."""
        rows = [cells for line in lines if (cells := self._split_alone(line, separator))]
        if separator != _SPACES:
            rows = [cells for cells in rows if len(cells) > 1]
        if separator == "\t" and all(self._is_path(cells[0]) and sum(map(bool, cells)) == 2 for cells in rows):
            rows = []  # a Caffe list, which may mix tabs and spaces
        named = sum(any(map(is_image_name, cells)) for cells in rows)
        return sum(any(map(self._exists, cells)) for cells in rows), named

    def read(self, lines: Iterable[str], separator: str, classes: list[str] | None) -> Listing:
        """The records, with `separator` between their cells."""
        rows = self._rows(lines, separator)
        header, head = self._split_off_header(list(itertools.islice(rows, _HEAD_LINES)))
        if not head:
            return Listing({"image": Names()}, np.zeros(0, np.int64), classes)
        columns = Columns.of(self._path, header, head, self._is_path, spaced=separator == _SPACES)
        self._prefix = self._foreign_prefix([cell for row in head for cell in columns.paths(row)])
        files = {field: Names() for field in columns.files}
        # Each different label is kept and read once, however many lines have it.
        numbers: dict[tuple[str, ...], int] = {}
        first_lines, which = array.array("q"), array.array("q")
        for row in itertools.chain(head, rows):
            if header and row.cells == header:  # lists that were joined with cat
                continue
            for names, cell in zip(files.values(), columns.paths(row), strict=True):
                names.append(self._local(cell).encode())
            which.append(numbers.setdefault(columns.labels(row), len(numbers)))
            if len(first_lines) < len(numbers):
                first_lines.append(row.line)
        places = [f"{self._path}, line {line}" for line in first_lines]
        labels, classes = read_labels(list(numbers), places, _SEPARATORS[separator], columns.label_names, classes)
        return Listing(files, labels[np.array(which)] if len(labels) else labels, classes)

    def _rows(self, lines: Iterable[str], separator: str) -> Iterator[Row]:
        """The lines that are neither blank nor comments, without empty cells at their ends."""
        lines = ("" if self._is_comment(line, separator) else line for line in lines)
        table = (
            None if separator == _SPACES else csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
        )
        try:
            for number, cells in enumerate(table or map(self._split_spaces, lines), 1):
                if table:
                    number, cells = table.line_num, [_unquoted(cell.strip()) for cell in cells]
                while cells and not cells[-1]:
                    cells.pop()
                if any("\0" in cell for cell in cells):
                    raise DataError(f"{self._path}, line {number}: expected text, but found {' '.join(cells)[:100]!r}")
                if cells:
                    yield Row(number, cells)
        except csv.Error as error:
            line = table.line_num if table else 0
            raise DataError(f"{self._path}, line {line}: a quote here or above is out of place ({error})") from error

    def _split_alone(self, line: str, separator: str) -> list[str]:
        try:
            return next(self._rows([line], separator), Row(0, [])).cells
        except DataError:
            return []

    def _split_spaces(self, line: str) -> list[str]:
        """The paths at the start, which end at an image's suffix or are quoted, and then each word."""
        line, paths, at = line.strip(), list[str](), 0
        while (match := _PATH.match(line, at)) and (not paths or is_image_name(match[2] or match[3])):
            paths.append(match[2] or match[3])
            at = match.end()
        rest = line[at:].strip()
        cells = paths + ([_unquoted(rest)] if _unquoted(rest) != rest else rest.split())
        if len(paths) == 1 and len(cells) <= 2:
            return cells
        # A name may have no suffix, or one in its middle.
        plain = list(whole.groups()) if (whole := _PATH_AND_NUMBER.fullmatch(line)) else [line]
        if self._exists(plain[0]) or (not paths and whole and not self._exists(cells[0])):
            return plain
        return cells

    def _is_comment(self, line: str, separator: str) -> bool:
        """A file's name may start with # too."""
        if not (line := line.strip()).startswith("#"):
            return False
        if separator == _SPACES:
            return not is_image_name(whole[1] if (whole := _PATH_AND_NUMBER.fullmatch(line)) else line.split()[0])
        return not is_image_name(line.partition(separator)[0].strip())

    def _split_off_header(self, rows: list[Row]) -> tuple[list[str] | None, list[Row]]:
        """The names of the columns, and the records. Titles above the names are dropped."""
        first = next((number for number, row in enumerate(rows) if any(map(self._is_path, row.cells))), 0)
        while first and _is_record_like(rows[first - 1].cells, rows[first].cells):
            first -= 1  # its file is missing, which must not pass for a header
        above = [row.cells for row in rows[:first]]
        return max(reversed(above), key=len, default=None), rows[first:]

    def _foreign_prefix(self, paths: Sequence[str]) -> str:
        """The start of rooted paths, such as `/` or `C:/data/`, that stands for the root here."""
        rooted = [slashed for path in paths if _ROOTED.match(slashed := path.replace("\\", "/"))]
        starts = [rooted[0][: at + 1] for at, letter in enumerate(rooted[0]) if letter == "/"] if rooted else []
        prefixes = ["", *(start for start in starts if all(path.startswith(start) for path in rooted))]

        def found(prefix: str) -> int:
            return sum(os.path.isfile(os.path.join(self._root, path.removeprefix(prefix))) for path in rooted)

        prefix = "" if found("") else max(prefixes, key=found)
        if prefix.strip("/"):
            logging.getLogger("flowlayers").warning(
                f"{self._path}: its files are not in {prefix}, so they are read from {self._root}, which has them"
            )
        return prefix

    def _local(self, path: str) -> str:
        """The path as it is from the root on this machine."""
        if "\\" in path and not os.path.exists(os.path.join(self._root, path)):
            path = path.replace("\\", "/")
        return path.removeprefix(self._prefix)

    def _exists(self, cell: str) -> bool:
        """Whether it names a file. A rooted path may have been written on another machine, so any end of it counts."""
        parts = (path := self._local(cell)).split("/")
        ends = ["/".join(parts[start:]) for start in range(len(parts) if _ROOTED.match(path) else 1)]
        return any(os.path.isfile(os.path.join(self._root, end)) for end in ends)

    def _is_path(self, cell: str) -> bool:
        return (is_image_name(cell) and "://" not in cell) or self._exists(cell)


def _unquoted(cell: str) -> str:
    return (
        cell[1:-1] if len(cell) > 1 and cell[0] == cell[-1] and cell[0] in "\"'" and cell[0] not in cell[1:-1] else cell
    )


def _is_record_like(cells: Sequence[str], record: Sequence[str]) -> bool:
    """Whether a line with no image's name has its numbers just where `record` has, and so is no header."""
    numbers = [is_number(cell) for cell in record]
    return any(numbers) and [is_number(cell) for cell in cells] == numbers and not any(map(is_image_column, cells))
