"""Converts the labels of a list file from text to numbers."""

import logging
import re
import statistics
import unicodedata
from collections import Counter
from collections.abc import Sequence, Set

import numpy as np

from flowlayers.data.list_columns import is_number
from flowlayers.data.names import labels_by_name
from flowlayers.errors import DataError

Cells = tuple[str, ...]
_BETWEEN_NUMBERS = re.compile(r"[\s,;|]+")
_BETWEEN_NAMES = re.compile(r"[;|]|,(?! )")
_DECIMAL_COMMA = re.compile(r"[+-]?[0-9]+,[0-9]+")
_NO_VALUE = frozenset({"nan", "n/a", "#n/a", "null"})
_log = logging.getLogger("flowlayers")


def read_labels(
    labels: Sequence[Cells], places: Sequence[str], separator: str, columns: Sequence[str], classes: list[str] | None
) -> tuple[np.ndarray, list[str] | None]:
    """Returns a number or a row for each distinct label, and the classes. If all are blank, the array is empty.

    `places` says where each first occurs, and `separator` what lies between cells. `columns` has the header's names.
    A table, whose label is a column of its own, has "" for `separator`.
    """
    if not any(map(any, labels)):
        return np.zeros(0, np.int64), classes
    if separator == "a space" and classes is None:
        labels = _without_names(labels, places)
    rows = [[word for cell in cells for word in _words(cell)] for cells in labels]
    numeric = [bool(row) and all(map(is_number, row)) for row in rows]
    if all(numeric) and len(set(map(len, rows))) == 1:
        numbers = _numbers(labels, rows, places)
        if numbers.ndim == 1 or len(columns) != numbers.shape[1] or not np.isin(numbers, (-1, 0, 1)).all():
            return numbers, classes
        return (numbers, list(columns)) if classes is None else (_in_order(numbers, columns, classes), classes)
    if len(columns) > 1 or (any(numeric) and classes is None):
        _refuse_gaps(labels, places, columns)
        counts = [len(row) if ok else 0 for row, ok in zip(rows, numeric, strict=True)]
        usual = statistics.mode(counts) if any(labels[0]) else 0
        raise _mixed(labels, places, separator, counts, len(columns) if len(columns) > 1 else usual)
    return _by_name([(" ".join(cells),) if separator == "a space" else cells for cells in labels], places, classes)


def _without_names(labels: Sequence[Cells], places: Sequence[str]) -> Sequence[Cells]:
    """Keeps only the numbers, if every label is a number followed by its name, as in `a.jpg 3 cat`."""
    if not all(len(cells) > 1 and cells[0].isdecimal() and cells[1][:1].isalpha() for cells in labels):
        return labels
    first = " ".join(labels[0])
    advice = "if the labels are all names of classes, list those in classes="
    if not len(labels) == len({cells[0] for cells in labels}) == len({cells[1:] for cells in labels}):
        raise DataError(f"{places[0]}: it is not clear which part of {first!r} is the label; {advice}")
    _log.warning(f"{places[0]}: of labels such as {first!r}, the number is read; {advice}")
    return [cells[:1] for cells in labels]


def _in_order(rows: np.ndarray, columns: Sequence[str], classes: Sequence[str]) -> np.ndarray:
    """Reorders the columns of a multi-hot table to match `classes`, if their names are all classes."""
    if not set(columns) <= set(classes):
        return rows
    ordered = np.zeros((len(rows), len(classes)), rows.dtype)
    ordered[:, [classes.index(name) for name in columns]] = rows
    return ordered


def _words(cell: str) -> list[str]:
    """Splits a cell into possible numbers. `(5)` keeps its brackets, since in accounting it means -5."""
    text = unicodedata.normalize("NFKC", cell).replace("\N{MINUS SIGN}", "-")
    return _BETWEEN_NUMBERS.split(text.strip("[]() " if "," in text else "[] "))


def _numbers(labels: Sequence[Cells], rows: Sequence[Sequence[str]], places: Sequence[str]) -> np.ndarray:
    """Parses the rows as int64 if all are whole, or else float32. The shape is (N,), or (N, K) for K numbers."""
    for cells, place in zip(labels, places, strict=True):
        if odd := next(filter(_DECIMAL_COMMA.fullmatch, cells), None):
            raise DataError(f"{place}: {odd!r} may be one number or two; write a decimal point, or a space between two")
    try:
        numbers = np.array([[int(word) for word in row] for row in rows], np.int64)
    except (ValueError, OverflowError):
        numbers = np.array(rows, np.float64)
        if (too_large := ~(np.abs(numbers) < 2.0**63).all(axis=1)).any():
            raise DataError(f"{places[int(too_large.argmax())]}: the label is too large a number") from None
        numbers = numbers.astype(np.int64 if (numbers == np.rint(numbers)).all() else np.float32)
    return numbers[:, 0] if numbers.shape[1] == 1 else numbers


def _refuse_gaps(labels: Sequence[Cells], places: Sequence[str], columns: Sequence[str]) -> None:
    """Raises if several columns hold numbers, but for cells that have no value."""
    gaps = {"", *_NO_VALUE}
    if len(columns) > 1 and all(is_number(cell) or cell.lower() in gaps for cells in labels for cell in cells):
        for cells, place in zip(labels, places, strict=True):
            if empty := [name for name, cell in zip(columns, cells, strict=False) if cell.lower() in gaps]:
                raise DataError(
                    f"{place}: expected {len(columns)} numbers, but {empty[0]!r} has none; write one there, such as 0 "
                    "for a class that the image lacks, or remove the line"
                )


def _mixed(
    labels: Sequence[Cells], places: Sequence[str], separator: str, counts: Sequence[int], usual: int
) -> DataError:
    """Builds the error for the first label that does not have the `usual` count of numbers. A name counts as 0."""
    odd = next(number for number, count in enumerate(counts) if count != usual)
    expected = {0: "a class name, as on other lines", 1: "a whole number" if separator else "a number"}.get(
        usual, f"{usual} numbers"
    )
    if separator:
        expected = f"a path, {separator} and {expected}"
    if not any(labels[0]) and not usual:
        expected = "a path alone, as on the first line" if separator else "no label, as in the first row"
    return DataError(
        f"{places[odd]}: expected {expected}, but found the label {' '.join(labels[odd]).strip()[:100]!r}; "
        "if the labels are all names of classes, list those in classes="
    )


def _by_name(labels: Sequence[Cells], places: Sequence[str], classes: list[str] | None) -> tuple[np.ndarray, list[str]]:
    """Converts class names to labels, or to multi-hot rows if any line names several. Also returns the classes."""
    labels = [tuple(map(_composed, cells)) for cells in labels]
    given = set(map(_composed, classes or ()))
    commas = bool(given) or _commas_separate({cell for cells in labels for cell in cells})
    named = [[name for cell in cells for name in _names_in(cell, given, commas)] for cells in labels]
    several = any(len(names) > 1 for names in named)
    if classes is None:
        classes = sorted({name for names in named for name in names})
        _warn_of_suspect_classes(classes, named, places)
    numbers = labels_by_name(list(map(_composed, classes)))
    for names, place in zip(named, places, strict=True):
        if not names and not several:
            raise DataError(f"{place}: the label is missing, though other lines have one")
        if unknown := [name for name in names if name not in numbers]:
            raise DataError(f"{place}: {unknown[0]!r} is not one of the classes {classes}")
    if not several:
        return np.array([numbers[name] for (name,) in named], np.int64), classes
    rows = np.zeros((len(named), len(classes)), np.int64)
    for row, names in zip(rows, named, strict=True):
        row[[numbers[name] for name in names]] = 1
    return rows, classes


def _composed(name: str) -> str:
    """Normalises `name` to NFC, so that an accented letter compares equal however it was typed."""
    return unicodedata.normalize("NFC", name)


def _commas_separate(cells: set[str]) -> bool:
    """Returns whether ", " lies between classes, and not within a name such as "tench, Tinca tinca".

    Classes recur in other cells. Of ImageNet's names just a few share a part, as "projectile, missile" does.
    """
    counts = Counter(part for cell in cells for part in set(cell.split(", ")))
    recurs = [any(counts[part] > 1 for part in cell.split(", ")) for cell in cells if ", " in cell]
    return 2 * sum(recurs) > len(recurs)


def _names_in(cell: str, given: set[str], commas: bool) -> list[str]:
    """Splits a cell into class names: at ", " only with `commas`, and at spaces only between `given` names."""
    if cell in given:
        return [cell]
    if cell.startswith("[") and cell.endswith("]"):
        return [name for part in cell[1:-1].split(",") if (name := part.strip(" '\""))]
    parts = _BETWEEN_NAMES.split(cell)
    if len(parts) == 1 and commas and ", " in cell:
        parts = cell.split(", ")
    elif len(parts) == 1 and given.issuperset(cell.split()):
        parts = cell.split()
    return [name for part in parts if (name := part.strip())]


def _look_like_tags(names: Set[str]) -> bool:
    """Guesses whether names with spaces are lists of tags, because their words recur or also stand alone."""
    alone = [not names.isdisjoint(name.split()) for name in names if " " in name]
    return len({word for name in names for word in name.split()}) <= len(names) or 2 * sum(alone) > len(alone)


def _warn_of_suspect_classes(classes: Sequence[str], named: Sequence[Sequence[str]], places: Sequence[str]) -> None:
    """Warns about the first class name that may be a mistake. It is still used as written."""
    plain = {name: unicodedata.normalize("NFKC", name).casefold().rstrip(".") for name in classes}
    spelt, suspects = {plain[name]: name for name in classes}, {}
    are_tags = _look_like_tags(spelt.keys())
    for name in classes:
        if (twin := spelt[plain[name]]) != name:
            suspects[name] = f"a class apart from {twin!r}"
        elif name.lower() in _NO_VALUE:
            suspects[name] = "a class, and not for a missing label"
        elif " " in name and are_tags:
            suspects[name] = "one class; if it is several, put ; between them, or list the classes in classes="
    found = ((place, name) for place, names in zip(places, named, strict=True) for name in names if name in suspects)
    if first := next(found, None):
        _log.warning(f"{first[0]}: {first[1]!r} is taken for {suspects[first[1]]}")
