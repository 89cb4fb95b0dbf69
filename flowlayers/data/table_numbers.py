"""Works out which columns of a CSV hold numbers, and whether a point or a comma is their decimal mark."""

import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass

NO_VALUE = frozenset({"", "na", "n/a", "#n/a", "nan", "null", "none"})
_EXPONENT = r"(?:[eE][+-]?[0-9]+)?"
_NUMBERS = {
    mark: re.compile(
        rf"[+-]?(?:(?:[0-9]+|[1-9][0-9]{{0,2}}(?:[{grouping}'][0-9]{{3}})+)(?:[{mark}][0-9]*)?|[{mark}][0-9]+){_EXPONENT}"
        r"|[+-]?(?i:inf|infinity)"
    )
    for mark, grouping in (".,", ",.")
}
_WHOLE = re.compile(r"[+-]?[0-9]+")
_CODE = re.compile(r"0[0-9]+|[+-]?[0-9]{19,}")
"""Digits that a number would not keep: leading zeros, or too many of them."""
_GROUPING_SPACES = re.compile("[\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{THIN SPACE}]")
"""A plain space is not among them, since it also lies between the numbers of a list."""


@dataclass(frozen=True)
class Numerals:
    """What the cells of a column say about its numbers."""

    marks: frozenset[str]
    """The decimal marks under which every cell is a number. `1.234` is one under both."""
    punctuation: frozenset[str]
    """Which of the point and the comma occur."""

    @classmethod
    def of(cls, cells: Iterable[str]) -> "Numerals":
        marks, punctuation = set(_NUMBERS), set[str]()
        for cell in map(_plain, cells):
            if _CODE.fullmatch(cell):
                marks.clear()
            elif not cell.isdecimal():
                for mark, number in _NUMBERS.items():
                    if mark in marks and not number.fullmatch(cell):
                        marks.remove(mark)
                    if mark in cell:
                        punctuation.add(mark)
            if not marks:
                break
        return cls(frozenset(marks), frozenset(punctuation))


def decimal_marks(columns: dict[str, Numerals], has_semicolons: bool) -> tuple[dict[str, str], list[str]]:
    """Returns the decimal mark of each column of numbers, and the columns for which a point is only a guess.

    Spreadsheets put semicolons between cells where a comma is the decimal mark. In other files `0,5` may be a list of
    two numbers, so it is not read as one. A column that suits both marks follows the others.
    """
    allowed = {".", ","} if has_semicolons else {"."}
    shown = {mark for column in columns.values() if len(column.marks) == 1 for mark in column.marks}
    marks, guessed = {}, []
    for name, column in columns.items():
        if len(column.marks) == 1 or not column.punctuation:
            found = column.marks
        elif len(shown) == 1 and (shown <= allowed or column.punctuation == {","}):
            found = column.marks & shown
        else:
            found = column.marks & column.punctuation
            if has_semicolons and found == {"."}:
                guessed.append(name)
        if found & allowed:
            marks[name] = max(found & allowed)
    return marks, guessed


def as_python(cell: str, mark: str) -> str:
    """Rewrites a number whose decimal mark is `mark` as `int` or `float` reads it."""
    return _plain(cell).replace("'", "").replace("," if mark == "." else ".", "").replace(",", ".")


def is_whole(number: str) -> bool:
    """Returns whether a result of `as_python` is written as an integer that fits 64 bits."""
    return bool(_WHOLE.fullmatch(number)) and not _CODE.fullmatch(number)


def _plain(cell: str) -> str:
    if cell.isascii():
        return cell
    cell = (
        _GROUPING_SPACES.sub("'", cell).replace("\N{MINUS SIGN}", "-").replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")
    )
    return "".join(str(unicodedata.decimal(letter, letter)) for letter in cell).replace("\N{FULLWIDTH FULL STOP}", ".")
