"""What the formats of a table have in common: rows in one or more files, and columns that are chosen by name."""

import difflib
import enum
import logging
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from flowlayers.data.list_columns import is_image_column, plain_name, usual_label_column
from flowlayers.data.names import some_of
from flowlayers.data.source import evenly_spaced
from flowlayers.data.storage import File
from flowlayers.errors import DataError, SettingError
from flowlayers.stream.rows import Rows


class TableRows(ABC):
    """The rows of `files`, numbered from 0 through all of them. File i starts at row `starts[i]`."""

    files: Sequence[File]
    starts: np.ndarray
    names: list[str]
    """The names of the columns."""
    holds_files: Collection[str] = ()
    """The columns whose type says that they hold the contents of files, and not their paths."""

    def __len__(self) -> int:
        return int(self.starts[-1])

    def file_of(self, index: int) -> int:
        """Returns the number of the file that holds a row."""
        return int(self.starts.searchsorted(index, side="right")) - 1

    def sample(self, file: int) -> list[int]:
        """Returns some rows of a file that are cheap to read."""
        first, stop = self.starts[file : file + 2].tolist()
        return [first + row for row in evenly_spaced(stop - first)]

    def stored_classes(self, name: str) -> list[str] | None:
        """Returns the class names that the files' metadata gives to the numbers in a column."""
        return None

    def holds_integers(self, name: str) -> bool:
        """Returns whether a column's type says that it holds integers, so that no value need be read to know it."""
        return False

    def warn_of_text(self, name: str) -> None:
        """Warns if a column was taken for text although it seems meant to hold numbers. Only a CSV has no types."""
        return

    @abstractmethod
    def place(self, index: int) -> str:
        """Returns the file and the line or row, for messages."""

    @abstractmethod
    def values(self, name: str) -> Iterable[Any]:
        """Yields a whole column as Python values, with None for a missing one. No other column is read."""

    @abstractmethod
    def read(self, indices: np.ndarray, names: Sequence[str]) -> Rows:
        """Returns the columns `names` of some rows."""

    @abstractmethod
    def contents(self) -> object:
        """Returns JSON-ready values that sample the contents, for a fingerprint."""


class Guess(enum.Enum):
    """Stands for a column that is to be recognised by its name or its type. The commands open tables so."""

    GUESS = enum.auto()


@dataclass(frozen=True)
class WantedColumns:
    """The columns that a table was asked for. None is no column."""

    image: str | Guess | None
    label: str | Sequence[str] | Guess | None

    def __post_init__(self) -> None:
        if not isinstance(self.image, str | Guess | None):
            raise SettingError(f"image must be the name of a column, or None, but is {self.image!r}")
        is_names = isinstance(self.label, Sequence) and self.label and all(isinstance(each, str) for each in self.label)
        if not (is_names or isinstance(self.label, Guess | None)):
            raise SettingError(f"label must be the name of a column, a list of names, or None, but is {self.label!r}")

    def matches(self, cells: Sequence[str]) -> int:
        """Counts the wanted columns that `cells` name, to tell a header from a title or a record."""
        if self.image is Guess.GUESS:
            return any(map(is_image_column, cells)) + (usual_label_column(cells) is not None)
        wanted = [self.image, *self._label_names()] if self.image else self._label_names()
        return sum(bool(_spellings(name, cells)) for name in wanted)

    def image_in(self, table: TableRows) -> str | None:
        """Returns the table's own name for the column of images."""
        if self.image is Guess.GUESS:
            return _guess_image(table)
        return None if self.image is None else _find("image", self.image, table)

    def labels_in(self, table: TableRows) -> list[str]:
        """Returns the table's own names for the columns of the label."""
        if self.label is Guess.GUESS:
            image = self.image_in(table)
            return _guess_label(table, [name for name in table.names if name != image])
        if self.label == "label" and not _spellings("label", table.names):
            return []
        return [_find("label", name, table) for name in self._label_names()]

    def _label_names(self) -> list[str]:
        if isinstance(self.label, Guess | None):
            return []
        return [self.label] if isinstance(self.label, str) else list(self.label)


def check_same_columns(file: File, names: Collection[str], first: File, expected: Collection[str]) -> None:
    """Raises unless a file has the columns of the table's first one, in any order."""
    if different := sorted(set(names).symmetric_difference(expected)):
        raise DataError(f"{file.name} and {first.name} are not one table, as only one of them has {some_of(different)}")


def check_distinct(file: File, names: Sequence[str]) -> None:
    """Raises if two columns have one name."""
    if repeated := [name for number, name in enumerate(names) if name in names[:number]]:
        raise DataError(f"{file.name} has several columns named {repeated[0]!r}; give each a name of its own")


def as_field(value: Any, dtype: Any = None) -> Any:
    """Converts a list of numbers to an array, and Hugging Face's `{bytes, path}` to the bytes if it has them."""
    if isinstance(value, dict) and value.keys() == {"bytes", "path"} and isinstance(value["bytes"], bytes):
        return value["bytes"]
    if not isinstance(value, list):
        return value
    try:
        array = np.array(value)
    except ValueError:  # its rows differ in length
        return value
    return array.astype(dtype or array.dtype, copy=False) if array.dtype.kind in "biuf" else value


def _spellings(name: str, names: Sequence[str]) -> list[str]:
    """Returns `name` if it is among `names`, or else those that differ from it only in case, spaces or punctuation."""
    if name in names:
        return [name]
    return [each for each in names if plain_name(each) == plain_name(name) != ""]


def _find(setting: str, name: str, table: TableRows) -> str:
    found = _spellings(name, table.names)
    if len(found) == 1:
        return found[0]
    near = found or difflib.get_close_matches(name, table.names, n=1)
    if not near and setting == "image":
        near = [*table.holds_files, *filter(is_image_column, table.names)]
    advice = f"did you mean {setting}={near[0]!r}?" if near else f"name one with {setting}="
    raise DataError(f"{table.files[0].name} has no column {name!r}, but {some_of(table.names, 40)}; {advice}")


def _guess_image(table: TableRows) -> str:
    usual = [name for name in table.names if is_image_column(name)]
    stored = [name for name in table.names if name in table.holds_files]
    for found in (
        [name for name in usual if name in stored],
        stored,
        [name for name in usual if not plain_name(name).endswith("id")],
        usual,
    ):
        if len(found) == 1 or "image" in found:
            return "image" if "image" in found else found[0]
        if found:
            break
    raise DataError(
        f"{table.files[0].name}: it is not clear which of the columns {some_of(found or table.names)} holds the "
        "images; name that one `image`, give finetune and eval --set image=NAME, or use fl.data.Table(path, image=...)"
    )


def _guess_label(table: TableRows, others: Sequence[str]) -> list[str]:
    named = [name for name in others if table.stored_classes(name)]
    # Beside a column `x`, a column `y` is a coordinate.
    usable = [name for name in others if plain_name(name) != "y" or not _spellings("x", others)]
    if found := named[0] if len(named) == 1 else usual_label_column(usable):
        return [found]
    if others:
        logging.getLogger("flowlayers").warning(
            f"{table.files[0].name} is read without labels, as it is not clear which of {some_of(named or others)} "
            "holds them; name that one `label`, or open the table in Python with fl.data.Table(path, label=...)"
        )
    return []
