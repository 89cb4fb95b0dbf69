"""Reads the text files of Caffe and SINGA, and warns of fields in them that are ignored."""

from __future__ import annotations

import contextlib
import difflib
import logging
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from google.protobuf.text_format import ParseError

from flowlayers.errors import Error, SettingError
from flowlayers.interop.data_paths import relative_path_hint
from flowlayers.wire.text import TextSchema, UnknownField, given, walk

MOST_CHARACTERS = 2**23
"""The longest text that is read. That of a net with a thousand convolutions has about a million."""

_log = logging.getLogger("flowlayers")


class Notices:
    """Warnings about one import. Each is logged once, however many phases or layers give rise to it."""

    def __init__(self) -> None:
        self._logged: set[str] = set()

    def warn(self, text: str) -> None:
        if text not in self._logged:
            self._logged.add(text)
            _log.warning(text)

    def warn_if_set(
        self, place: object, message: Any, fields: Collection[str], reason: str = "has no effect here"
    ) -> None:
        """Warns, with `reason`, of each of `fields` that the file sets in `message`."""
        for field in given(message):
            if field in fields:
                self.warn(f"{place}: {field} {reason}")


@contextlib.contextmanager
def error_prefix(place: object) -> Iterator[None]:
    """Puts `place`, such as a layer's name, in front of the errors raised inside."""
    try:
        yield
    except Error as error:
        raise type(error)(f"{place}: {error}") from error


def raise_if_unsupported(path: object, problems: Collection[str]) -> None:
    """Raises one error that lists all the `problems`, if there are any."""
    if problems:
        raise SettingError(f"{path}: cannot be run:" + "".join(f"\n  {problem}" for problem in dict.fromkeys(problems)))


def problems_by_type(layers: Sequence[tuple[str, str]], what: str) -> list[str]:
    """Groups (type, name) pairs of layers by type, and returns one line of text for each type."""
    names: dict[str, dict[str, None]] = {}
    for kind, name in layers:
        names.setdefault(kind, {})[name] = None
    return [f"the layer type {kind} {what} ({', '.join(found)})" for kind, found in names.items()]


@dataclass(frozen=True)
class Document:
    """A parsed text file: its protobuf `message`, and the fields in it that the schema lacks."""

    path: Path
    message: Any
    unknown_fields: list[UnknownField]

    def has_unknown_field(self, *names: str) -> bool:
        """Returns whether the top level has one of these fields, which shows that the file is of another kind."""
        return any(stray.owner is self.message and stray.entry.name in names for stray in self.unknown_fields)

    def check_unknown(
        self, notices: Notices, may_change_result: Callable[[UnknownField], bool], taken: Collection[UnknownField] = ()
    ) -> None:
        """Raises for unknown fields that look like typos or `may_change_result`, and warns of the rest.

        The fields in `taken` have been used elsewhere, and are passed over.
        """
        problems = []
        for stray in sorted(self.unknown_fields, key=lambda each: (each.entry.line, each.entry.column)):
            if any(stray is other for other in taken):
                continue
            entry, owner = stray.entry, stray.owner.DESCRIPTOR
            place = f"{self.path}:{entry.line}:{entry.column}"
            near = difflib.get_close_matches(entry.name, list(owner.fields_by_name), n=1, cutoff=0.84)
            if near and not entry.name.endswith(("_param", "_conf", "]")):
                raise SettingError(f"{place}: {owner.name} has no field {entry.name}; did you mean {near[0]}?")
            inside = dict.fromkeys(each.name for each in walk(entry.value)) if isinstance(entry.value, list) else {}
            held = f" (with {', '.join(inside)})" if inside else ""
            if may_change_result(stray):
                problems.append(
                    f"line {entry.line}: {entry.name}{held} is not a known field of {owner.name}, and may change the "
                    "result; delete it if you know that it does not"
                )
            else:
                notices.warn(f"{place}: ignoring {entry.name}{held}, which is not a known field of {owner.name}")
        raise_if_unsupported(self.path, problems)

    def override(self, settings: Mapping[str, Any]) -> None:
        """Replaces fields. A dot reaches into a block, as in `updater.momentum`."""
        for name, value in settings.items():
            *blocks, field = name.split(".")
            try:
                message = self.message
                for block in blocks:
                    message = getattr(message, block)
                message.ClearField(field)
                repeated = hasattr(getattr(message, field), "extend")
                listed = [value] if repeated and not isinstance(value, list | tuple) else value
                message.MergeFrom(type(message)(**{field: listed}))
            except (AttributeError, TypeError, ValueError) as error:
                raise SettingError(f"{self.path}: cannot set {name} to {value!r}: {error}") from None


def read_text(path: Path) -> str:
    try:
        with path.open(encoding="utf-8-sig", errors="replace") as file:  # Old comments come in all encodings.
            text = file.read(MOST_CHARACTERS + 1)
    except OSError as error:
        hint = "" if path.is_absolute() else f" ({relative_path_hint()})"
        raise SettingError(f"{path}: {error.strerror}{hint}") from None
    if "\0" in text:
        raise SettingError(f"{path}: is not UTF-8 text; if it is a net or a job, save it as UTF-8")
    if len(text) > MOST_CHARACTERS:
        raise SettingError(f"{path}: is longer than {MOST_CHARACTERS:,} characters, the limit for a net or a job")
    return text


def read_document(path: Path, schema: TextSchema, root: str) -> Document:
    text = read_text(path)
    try:
        return Document(path, *schema.parse(text, root))
    except ParseError as error:
        line, column = error.GetLine() or 1, error.GetColumn() or 1
        quoted = "'{}': ".format(text.split("\n")[line - 1])
        reason = str(error).split(" : ", 1)[-1].removeprefix(quoted).replace('"text.', '"').replace(".Value", "")
        hint = " Write the value's name." if "no value with number" in reason else ""
        raise SettingError(f"{path}:{line}:{column}: {reason}{hint}") from None
