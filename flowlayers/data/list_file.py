"""List files: on each line an image's path, and perhaps labels or further paths. Caffe's and CSV are both read."""

import array
import csv
import itertools
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from flowlayers.data.list_columns import Columns, Row, is_image_column, is_number
from flowlayers.data.list_labels import read_labels
from flowlayers.data.list_paths import PathFinder
from flowlayers.data.names import Listing, PackedNames, is_image_name
from flowlayers.errors import DataError
from flowlayers.wire.images import SUFFIXES

_HEAD_LINES = 200
"""How many lines the layout is worked out from."""
_SPACES, _WORDS = "spaces", " "
_SEPARATORS = {"\t": "a tab", ",": "a comma", ";": "a semicolon", "|": "a bar", _SPACES: "a space", _WORDS: "a space"}
"""In order of preference. Under `_SPACES` paths come first and may hold spaces; under `_WORDS` every word is a cell."""
_ANY_SUFFIX = "|".join(sorted(SUFFIXES))
_PATH = re.compile(rf"""\s*(?:(["'])(.+?)\1|(\S.*?\.(?:{_ANY_SUFFIX})))(?=\s|$)""", re.IGNORECASE)
_PLAIN_LINE = re.compile(rf"([\w/.-]+\.(?i:{_ANY_SUFFIX})) ([0-9]{{1,18}})\n?", re.ASCII)
UTF8_ADVICE = 'save it as UTF-8, which Excel calls "CSV UTF-8"'
_PATH_AND_NUMBER = re.compile(r"(.*\S)\s+([+-]?[0-9]{1,18})")
_REMARK = re.compile(r"\s#\s.*")
_QUOTED = re.compile(r"""(["'])(.*)\1""")
_SUFFIXED = re.compile(r"\S+\.\w{1,4}")


def read_list(path: Path, root: Path, classes: list[str] | None) -> Listing:
    """Returns the records of the list at `path`, whose paths start from `root`."""
    try:
        with open(path, encoding="utf-8-sig") as file:
            head = list(itertools.islice(file, _HEAD_LINES))
            if file.seekable():
                if listing := _read_plain(itertools.chain(head, file), root, classes):
                    return listing
                file.seek(0)
                head = list(itertools.islice(file, _HEAD_LINES))
            reader = _Reader(path, root)
            separator = max(_SEPARATORS, key=lambda each: reader.fit(head, each))
            return reader.read(itertools.chain(head, file), separator, classes)
    except UnicodeDecodeError as error:
        raise DataError(f"{path} is not a list of images in UTF-8 text ({error.reason}); {UTF8_ADVICE}") from error


def _read_plain(lines: Iterable[str], root: Path, classes: list[str] | None) -> Listing | None:
    """Quickly reads a list whose lines are all like `a/b.jpg 7`. Returns None for any other list."""
    names, labels = PackedNames(), array.array("q")
    for line in lines:
        if match := _PLAIN_LINE.fullmatch(line):
            names.append(match[1].encode())
            labels.append(int(match[2]))
        elif not line.isspace():
            return None
    if not labels or not os.path.isfile(root / names[0].decode()):  # its paths may be another machine's
        return None
    return Listing({"image": names}, np.array(labels, np.int64), classes)


class _Reader:
    """Reads a list in any dialect. A path may contain any separator, so the files on disk decide which one is used."""

    def __init__(self, path: Path, root: Path) -> None:
        self._path, self._finder = path, PathFinder(path, root)

    def fit(self, lines: Sequence[str], separator: str) -> tuple[int, int, bool]:
        """Scores `separator`: (lines that name an existing file, lines that name an image, whether any has it)."""
        lines = [line for line in lines if separator == _SPACES or separator in line.strip()]
        rows = [cells for line in lines if (cells := self._split_alone(line, separator))]
        if separator == "\t" and all(self._is_path(cells[0]) and sum(map(bool, cells)) <= 2 for cells in rows):
            rows = []  # a Caffe list, which may mix tabs and spaces
        named = sum(any(map(is_image_name, cells)) for cells in rows)
        return sum(any(map(self._finder.exists, cells)) for cells in rows), named, bool(rows)

    def read(self, lines: Iterable[str], separator: str, classes: list[str] | None) -> Listing:
        """Returns the records, with `separator` between their cells."""
        rows = self._with_suffixes(self._rows(lines, separator))
        header, head = self._split_off_header(list(itertools.islice(rows, _HEAD_LINES)))
        if not head:
            return Listing({"image": PackedNames()}, np.zeros(0, np.int64), classes)
        columns = Columns.of(self._path, header, head, self._is_path, spaced=separator == _SPACES)
        self._finder.learn_prefix([cell for row in head for cell in columns.paths(row)])
        files = {field: PackedNames() for field in columns.files}
        # Each different label is kept and read once, however many lines have it.
        numbers: dict[tuple[str, ...], int] = {}
        first_lines, which = array.array("q"), array.array("q")
        for row in itertools.chain(head, rows):
            if header and row.cells == header:  # lists that were joined with cat
                continue
            for names, cell in zip(files.values(), columns.paths(row), strict=True):
                names.append(self._finder.local(cell).encode())
            which.append(numbers.setdefault(columns.labels(row), len(numbers)))
            if len(first_lines) < len(numbers):
                first_lines.append(row.line)
        places = [f"{self._path}, line {line}" for line in first_lines]
        labels, classes = read_labels(list(numbers), places, _SEPARATORS[separator], columns.label_names, classes)
        return Listing(files, labels[np.array(which)] if len(labels) else labels, classes, [], columns.label_names)

    def _rows(self, lines: Iterable[str], separator: str) -> Iterator[Row]:
        """Yields the lines that are neither blank nor comments, without empty cells at their ends."""
        lines = (line.removeprefix("\ufeff") for line in lines)  # each of several joined lists may have a BOM
        lines = ("" if "#" in line and self._is_comment(line, separator) else line for line in lines)
        table = None
        if separator != _SPACES:
            table = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
        try:
            for number, cells in enumerate(table or map(self._split_spaces, lines), 1):
                if table:
                    number, cells = table.line_num, [_unquoted(cell.strip()) for cell in cells]
                while cells and not cells[-1]:
                    cells.pop()
                if "\0" in "".join(cells):
                    found = " ".join(cells)[:100]
                    raise DataError(f"{self._path}, line {number}: expected text, but found {found!r}; {UTF8_ADVICE}")
                if cells:
                    yield Row(number, cells)
        except csv.Error as error:
            line = table.line_num if table else 0
            raise DataError(f"{self._path}, line {line}: a quote here or above is out of place ({error})") from error

    def _with_suffixes(self, rows: Iterator[Row]) -> Iterator[Row]:
        """Completes `a` to `a.jpg` in each row if the list omits suffixes, as Kaggle's lists of ids do."""
        head = list(itertools.islice(rows, _HEAD_LINES))
        rows = itertools.chain(head, rows)
        if not head or any(self._is_path(cell) for row in head for cell in row.cells):
            return rows
        # A label such as `1` may be a file's name too, so only the first column and those named for images count.
        columns = [column for column, name in enumerate(head[0].cells) if is_image_column(name)] or [0]
        column = max(columns, key=lambda column: sum(self._completed(row, column) != row for row in head))
        if all(self._completed(row, column) == row for row in head):
            return rows
        return (self._completed(row, column) for row in rows)

    def _completed(self, row: Row, column: int) -> Row:
        """Returns the row, with a suffix added to one cell if that names a file."""
        try:
            cells = [self._finder.with_suffix(cell) if at == column else cell for at, cell in enumerate(row.cells)]
        except DataError as error:
            raise DataError(f"{self._path}, line {row.line}: {error}") from None
        return Row(row.line, cells)

    def _split_alone(self, line: str, separator: str) -> list[str]:
        try:
            return next(self._rows([line], separator), Row(0, [])).cells
        except DataError:
            return []

    def _split_spaces(self, line: str) -> list[str]:
        """Splits a line into its leading paths, which are quoted or end in an image suffix, and then words."""
        if plain_line := _PLAIN_LINE.fullmatch(line):
            return list(plain_line.groups())
        line, paths, at = line.strip(), list[str](), 0
        while (match := _PATH.match(line, at)) and (not paths or is_image_name(match[2] or match[3])):
            paths.append(match[2] or match[3])
            at = match.end()
        rest = _REMARK.sub("", line[at:]).strip() if paths else line
        cells = paths + ([_unquoted(rest)] if _QUOTED.fullmatch(rest) else rest.split())
        if len(paths) == 1 and len(cells) <= 2:
            return cells
        # A name may have no suffix, or one in its middle.
        plain = list(whole.groups()) if (whole := _PATH_AND_NUMBER.fullmatch(line)) else [line]
        if self._finder.exists(plain[0]) or (not paths and whole and not self._finder.exists(cells[0])):
            return plain
        return cells

    def _is_comment(self, line: str, separator: str) -> bool:
        """Returns whether a line is a comment. One that starts with a file name like `#1.jpg` is a record."""
        if not (line := line.strip()).startswith("#"):
            return False
        if separator == _SPACES:
            name = whole[1] if (whole := _PATH_AND_NUMBER.fullmatch(line)) else line.split()[0]
        else:
            name = line.partition(separator)[0].strip()
        is_struck_out = name.startswith("# ") or self._finder.exists(name.lstrip("# "))
        return not is_image_name(name) or (is_struck_out and not self._finder.exists(name))

    def _split_off_header(self, rows: list[Row]) -> tuple[list[str] | None, list[Row]]:
        """Returns the names of the columns, and the records. Titles above the names are dropped."""
        first = next((number for number, row in enumerate(rows) if any(map(self._is_path, row.cells))), None)
        if first is None:
            return (rows[0].cells, []) if len(rows) == 1 and _is_header(rows[0].cells) else (None, rows)
        # A record whose file is missing must not pass for a title or a header.
        if headers := [number for number in range(first) if _is_header(rows[number].cells)]:
            last = max(reversed(headers), key=lambda number: len(rows[number].cells))
            if len(rows[last].cells) == len(rows[first].cells):
                return rows[last].cells, rows[last + 1 :]
        while first and _is_record_like(rows[first - 1].cells, rows[first].cells):
            first -= 1
        return max((row.cells for row in reversed(rows[:first])), key=len, default=None), rows[first:]

    def _is_path(self, cell: str) -> bool:
        return (is_image_name(cell) and "://" not in cell) or self._finder.exists(cell)


def _unquoted(cell: str) -> str:
    return match[2] if (match := _QUOTED.fullmatch(cell)) and match[1] not in match[2] else cell


def _is_header(cells: Sequence[str]) -> bool:
    return any(map(is_image_column, cells))


def _is_record_like(cells: Sequence[str], record: Sequence[str]) -> bool:
    """Returns whether a line with no image name has its numbers, or a suffixed name, where `record` has them."""
    if len(cells) != len(record):
        return False
    numbers = [is_number(cell) for cell in record]
    has_suffix = any(is_image_name(own) and _SUFFIXED.fullmatch(cell) for cell, own in zip(cells, record, strict=True))
    return has_suffix or (any(numbers) and [is_number(cell) for cell in cells] == numbers)
