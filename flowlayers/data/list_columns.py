"""Works out which columns of a list file hold paths, and which hold labels."""

import functools
import logging
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from flowlayers.data.names import some_of
from flowlayers.errors import DataError

_NUMBER = re.compile(r"[+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?")
_IMAGE_NAME = re.compile(r"(?:image|img|photo|picture|input|file|f)?(?:file|path|name|id)*s?")
_LABEL_NAMES = [
    re.compile(rf"{word}{ending}")
    for word in ("labels?", "class(?:es)?", "categor(?:y|ies)", "targets?", "tags?", "y")
    for ending in ("", "names?", "(?:id|index|idx)s?")
]
"""In order of preference."""
PLURALS = ("labels", "classes", "categories", "tags")
_COUNTER_NAME = re.compile(r"|index|idx|no|row|unnamed0")
_SPLIT_NAME = re.compile(r"split|set|subset|dataset|fold|phase|usage|isvalid")


class Row(NamedTuple):
    """The cells of a line, and its number from 1."""

    line: int
    cells: list[str]


def is_number(cell: str) -> bool:
    """Returns whether it is a number in digits, whole or not."""
    return bool(_NUMBER.fullmatch(cell))


def is_image_column(name: str) -> bool:
    """Returns whether it is a usual name for the column of images, such as `filename` or `image_path`."""
    return bool(plain_name(name).removesuffix("s") and _IMAGE_NAME.fullmatch(plain_name(name)))


def usual_label_column(names: Sequence[str]) -> str | None:
    """Returns the one of `names` that is most usual for the column of labels, such as `label` or `class_name`."""
    return next((name for pattern in _LABEL_NAMES for name in names if pattern.fullmatch(plain_name(name))), None)


@dataclass(frozen=True)
class Columns:
    """The layout of the list at `place`.

    files: the column of each field that is a file, "image" first.
    label_columns: None where the labels are all the other cells, however many a line has.
    label_names: the header's names for those.
    width: the number of cells in the header, which no line may exceed.
    """

    place: Path
    files: dict[str, int]
    label_columns: Sequence[int] | None = None
    label_names: Sequence[str] = ()
    width: int = 0

    @classmethod
    def of(
        cls, place: Path, header: list[str] | None, rows: Sequence[Row], is_path: Callable[[str], bool], spaced: bool
    ) -> "Columns":
        """Infers the layout from `header` and the first `rows`. If `spaced`, one label may take several cells."""
        sample = next((row for row in rows if any(map(is_path, row.cells))), rows[0]).cells
        paths = [column for column, cell in enumerate(sample) if is_path(cell)] or [0]
        paths = [column for column in paths if not is_number(sample[column])] or paths[:1]
        if header and spaced:
            header = _spaced_header(header, len(sample))
        if header is None or len(header) <= max(paths[-1], 1):
            return cls._unnamed(place, rows, paths, spaced)
        image = next((column for column in paths if is_image_column(header[column])), paths[0])
        further = [column for column in paths if column != image]
        files = {"image": image} | {_field(header[column], number): column for number, column in enumerate(further)}
        if len(files) < len(paths):
            raise DataError(f"{place}: its columns of paths need different names, but the header is {some_of(header)}")
        others = [column for column in range(len(header)) if column not in paths]
        if others == [len(header) - 1] and (spaced or plain_name(header[-1]) in PLURALS):
            return cls(place, files, None, header[-1:])
        labels = _label_columns(place, header, rows, others)
        return cls(place, files, labels, [header[column] for column in labels], len(header))

    @classmethod
    def _unnamed(cls, place: Path, rows: Sequence[Row], paths: Sequence[int], spaced: bool) -> "Columns":
        others = [cell for column, cell in enumerate(rows[0].cells) if column not in paths]
        is_table = not spaced and len({len(row.cells) for row in rows}) == 1
        if len(others) > 1 and (paths[0] > 0 or (is_table and not all(map(is_number, others)))):
            raise DataError(
                f"{place}, line {rows[0].line}: it is not clear which of {some_of(others)} is the label; add a first "
                "line that names the columns, with `label` for that one, or `labels` as the last name to take all"
            )
        return cls(place, {"image": paths[0]} | {_field("", n): column for n, column in enumerate(paths[1:])})

    @functools.cached_property
    def _last_first(self) -> list[int]:
        return sorted(self.files.values(), reverse=True)

    def paths(self, row: Row) -> list[str]:
        """Returns the row's path for each of `files`."""
        paths = [row.cells[column] if column < len(row.cells) else "" for column in self.files.values()]
        if not all(paths) or (self.width and len(row.cells) > self.width):
            expected = f"{self.width} columns" if all(paths) else f"a path for {' and '.join(self.files)}"
            raise DataError(f"{self.place}, line {row.line}: expected {expected}, but found {some_of(row.cells)}")
        return paths

    def labels(self, row: Row) -> tuple[str, ...]:
        """Returns the row's cells that hold labels."""
        if self.label_columns is None:
            cells = row.cells.copy()
            for column in self._last_first:
                del cells[column]
            return tuple(cells)
        return tuple(row.cells[column] if column < len(row.cells) else "" for column in self.label_columns)


def plain_name(name: str) -> str:
    """Returns a column's name in lower case, without spaces or punctuation."""
    return re.sub(r"[\W_]", "", name.lower())


def _spaced_header(words: list[str], cells: int) -> list[str] | None:
    """Returns the column names, or None if the line is a title. CelebA's header omits the image column."""
    if len(words) == cells - 1 > 2:
        return ["image", *words]
    return words if len(words) == cells and any(map(is_image_column, words)) else None


def _field(name: str, number: int) -> str:
    """Names the field of an extra path column: its header without a word like `path`, or "mask", "mask2" and so on."""
    name = re.sub(r"[ _-]?(?:file)?[ _-]?(?:path|file|filename)$", "", name.lower())
    return name if name not in ("", "image", "label") else f"mask{number + 1 if number else ''}"


def _label_columns(place: Path, header: Sequence[str], rows: Sequence[Row], others: Sequence[int]) -> list[int]:
    """Returns the column with a name like `label`, or else the only one, or else all if they hold numbers."""
    names = {column: plain_name(header[column]) for column in others}
    others = [column for column in others if column > 0 or not _COUNTER_NAME.fullmatch(names[column])]
    usable = [column for column in others if not _SPLIT_NAME.fullmatch(names[column])]
    if len(usable) > 1:  # If `id` is the only column, it may be the label, such as a person's identity.
        usable = [column for column in usable if names[column] != "id"]
    named = [column for pattern in _LABEL_NAMES for column in usable if pattern.fullmatch(names[column])]
    numeric = {column for row in rows for column, cell in enumerate(row.cells) if is_number(cell)}
    is_numeric = numeric.issuperset(usable)
    if named and not (is_numeric and names[named[0]] == "y" and "x" in names.values()):
        usable = named[:1]
    elif len(usable) > 1 and not is_numeric:
        choices = some_of([header[column] for column in usable])
        raise DataError(
            f"{place}: it is not clear which of the columns {choices} holds the labels; name that one `label`"
        )
    if unread := [header[column] for column in others if column not in usable]:
        chosen = some_of([header[column] for column in usable])
        taken = f"the label is the column {chosen}" if usable else "it has no labels"
        logging.getLogger("flowlayers").warning(f"{place}: {taken}; every line is read, but not {some_of(unread)}")
    return usable
