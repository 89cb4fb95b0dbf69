"""Chooses a table's columns of labels, and splits its rows by a column that says `train`, `val` or `test`."""

from __future__ import annotations

import csv
import itertools
import logging
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from flowlayers.arguments import spelled
from flowlayers.data.combine import Zip
from flowlayers.data.list_columns import PLURALS, is_image_column, is_number, plain_name, usual_label_column
from flowlayers.data.names import is_image_name, part_named, some_of
from flowlayers.data.source import Source
from flowlayers.data.storage import LocalFile
from flowlayers.data.table import Table, rows_of
from flowlayers.data.table_rows import Guess, TableRows, WantedColumns
from flowlayers.errors import DataError
from flowlayers.tools.tasks.layout import Layout
from flowlayers.tools.tasks.masks import is_mask_name

_SPLIT_COLUMN = re.compile(r"split|set|subset|partition|phase|usage|isvalid")
_NEVER_LABELS = re.compile(r"fold|dataset|imageid|unnamed[0-9]*")
_COUNTER = re.compile(r"index|idx|no|row")
_IDENTIFIER = re.compile(r"(?i:(.*[ _.-])?id)|.*[a-z](Id|ID)")
_IS_VALID = {"false": "train", "0": "train", "true": "val", "1": "val"}
_HEAD_BYTES, _HEAD_LINES, _MOST_TITLES = 1 << 16, 20, 10


def has_named_columns(path: str) -> bool:
    """Returns whether a local CSV should be read by `Table`: it has a header that names its one column of images.

    Other files are left to the reader of list files. That finds images under any column name, takes a second path for
    a mask, and lets `file,labels` have any number of labels on a line.
    """
    lines = LocalFile(path).read(0, _HEAD_BYTES).decode(errors="replace").splitlines()[:_HEAD_LINES]
    for separator in ",\t;|":
        rows = [[cell.strip() for cell in row] for row in csv.reader(lines, delimiter=separator) if len(row) > 1]
        above = itertools.takewhile(lambda row: not any(map(is_image_name, row)), rows[:_MOST_TITLES])
        if header := next((row for row in above if any(map(is_image_column, row))), None):
            records = rows[rows.index(header) + 1 :]
            if any(_SPLIT_COLUMN.fullmatch(plain_name(name)) for name in header):
                return True
            paths = {name for row in records for name, cell in zip(header, row, strict=False) if is_image_name(cell)}
            usual = {name for name in header if is_image_column(name) and not (paths and _IDENTIFIER.fullmatch(name))}
            is_ragged = plain_name(header[-1]) in PLURALS and len(header) == 2
            return len(usual) == 1 and paths <= usual and not is_ragged
    return False


class LabelledTable:
    """The files `paths` as one table. If it is `held_out`, it may lack the columns of labels, as a contest's does."""

    def __init__(self, paths: Sequence[str], layout: Layout, held_out: bool = False) -> None:
        self._paths, self._layout = paths, layout
        guess: Any = Guess.GUESS
        self._image = layout.image or guess
        self._rows = rows = rows_of(Table(paths, self._image, None, layout.root))
        image = WantedColumns(self._image, None).image_in(rows)
        self._split = next((name for name in rows.names if _is_split_column(rows, name)), None)
        others = [name for name in rows.names if name not in (image, self._split)]
        self._mask = layout.masks if layout.masks in others else None
        if not (self._mask or layout.label or layout.has_masks is False):
            self._mask = next((name for name in others if _holds_masks(rows, name)), None)
        self._labels = None if self._mask or layout.masks else layout.label or _guessed_labels(rows, others) or None
        if held_out and set(map(plain_name, self._labels or ())).isdisjoint(map(plain_name, others)):
            self._labels = None

    def open(self, **settings: Any) -> Source:
        root, classes = self._layout.root, self._layout.classes if self._labels else None
        table = Table(self._paths, self._image, self._labels, root, classes=classes, **settings)
        return Zip(table, {"mask": Table(self._paths, self._mask, None, root)}) if self._mask else table

    def parts(self) -> dict[str, np.ndarray]:
        """Returns the rows of each part, or nothing if no column names them."""
        if self._split is None:
            return {}
        names = np.array([_part_in(self._split, cell) or "" for cell in self._rows.values(self._split)])
        if (odd := np.flatnonzero(names == "")).size:
            raise DataError(f"{self._rows.place(int(odd[0]))}: its {self._split!r} is not train, val or test")
        parts = {part: np.flatnonzero(names == part) for part in ("train", "val", "test") if part in names}
        return parts if len(parts) > 1 else {}


def _part_in(column: str, cell: Any) -> str | None:
    text = str(cell).strip().lower()
    return _IS_VALID.get(text) if plain_name(column) == "isvalid" else part_named(text)


def _is_split_column(rows: TableRows, name: str) -> bool:
    """A column `set` or `phase` may as well hold labels, so its cells must name parts too."""
    return bool(_SPLIT_COLUMN.fullmatch(plain_name(name))) and any(_part_in(name, cell) for cell in rows.values(name))


def _holds_masks(rows: TableRows, name: str) -> bool:
    """A column `mask` may as well say whether a face wears one, so its cells must be files too."""
    if name in rows.holds_files or not is_mask_name(name):
        return name in rows.holds_files
    return any(isinstance(cell, bytes | dict) or is_image_name(str(cell)) for cell in _cells(rows, name))


def _guessed_labels(rows: TableRows, others: Sequence[str]) -> list[str]:
    """Returns the column with a name like `label`, or else the only one, or else all if they hold numbers."""
    named = [name for name in others if rows.stored_classes(name)]
    is_point = {"x", "y"} <= set(map(plain_name, others))
    usual = usual_label_column([name for name in others if not (is_point and plain_name(name) == "y")])
    if found := named[0] if len(named) == 1 else usual:
        return [found]
    usable = [name for name in others if not _NEVER_LABELS.fullmatch(plain_name(name))]
    usable = [name for name in usable if name != rows.names[0] or not _COUNTER.fullmatch(plain_name(name))]
    if len(usable) > 1:  # An identifier is the label only where there is no other, as a person's may be.
        usable = [name for name in usable if not _IDENTIFIER.fullmatch(name)]
    if len(usable) > 1 and not all(_is_mostly_numbers(_cells(rows, name)) for name in usable):
        example = spelled(f"label={usable[0]!r}", f"--set label={usable[0]}")
        raise DataError(
            f"{rows.files[0].name}: it is not clear which of the columns {some_of(usable)} hold the labels; "
            f"name one or several, as in {example}"
        )
    if usable and (unread := [name for name in others if name not in usable]):
        logging.getLogger("flowlayers").warning(
            f"{rows.files[0].name}: the labels are taken from {some_of(usable)}, and not from {some_of(unread)}"
        )
    return usable


def _is_mostly_numbers(cells: Sequence[Any]) -> bool:
    """A few other cells are mistakes, which the table then names by their line."""
    return 2 * sum(isinstance(cell, int | float | None) or is_number(str(cell)) for cell in cells) > len(cells)


def _cells(rows: TableRows, name: str) -> list[Any]:
    """Returns some of a column's values, as a record has them."""
    column = rows.read(np.array(rows.sample(0), np.int64), [name]).fields[name]
    return [cell.item() if isinstance(cell, np.generic) else cell for cell in column]
