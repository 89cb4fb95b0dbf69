"""Parses protobuf's text format, and reports the line and column of each field that the schema lacks."""

import ast
import collections
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from google.protobuf import text_format

from flowlayers.wire.schema import Field, build_messages

_ENTRY = re.compile(r"(?P<name>\w+):(?P<type>\w+)(?P<repeated>\*)?(=(?P<default>\S+))?")
_CLOSERS = {"{": "}", "<": ">"}
_DEEPEST = 32
_UNNUMBERED = 2**30
"""Enum values with no number of their own are numbered from here, far from any number that a file gives."""


@dataclass(frozen=True)
class Entry:
    """A field as it was written. Its value is a token, or a block's entries."""

    name: str
    line: int
    column: int
    value: "str | list[Entry]"


@dataclass(frozen=True)
class UnknownField:
    """An entry for which the schema has no field, and the parsed messages that it stood in, outermost first."""

    entry: Entry
    parents: tuple[Any, ...]

    @property
    def owner(self) -> Any:
        return self.parents[-1]


@dataclass(frozen=True)
class TextSchema:
    """A schema for messages that are only ever stored as text, so that their fields need no numbers.

    A table lists `name:type`, with `*` after a repeated field and `=value` for a default. An enum lists
    `NAME=number`, its default first; a value listed with no number can be written only by name. The enum `Word` also
    takes any other bare word, so that layer types that are not supported can all be named at once.
    """

    tables: Mapping[str, str]
    enums: Mapping[str, str]

    def parse(self, text: str, root: str) -> tuple[Any, list[UnknownField]]:
        """Returns the message of type `root` and its unknown fields, or raises `text_format.ParseError`."""
        entries = _block(text_format.Tokenizer(text.split("\n")), "", 0)
        enums = {name: _numbers(values.split()) for name, values in self.enums.items()}
        words = [str(entry.value) for entry in walk(entries) if entry.name == "type" and _is_word(entry.value)]
        enums["Word"] = _numbers(["_", *words]) | enums["Word"]
        message = build_messages("text", {name: _fields(table) for name, table in self.tables.items()}, enums)[root]()
        text_format.Parse(text, message, allow_unknown_field=True, allow_unknown_extension=True)
        return message, list(_unknown_fields(entries, (message,)))


def word(message: Any, field: str) -> str:
    """Returns the name of an enum field's value."""
    return words(message, field)[0]


def words(message: Any, field: str) -> list[str]:
    """Returns the names of the values of an enum field, which may be repeated."""
    value, names = getattr(message, field), message.DESCRIPTOR.fields_by_name[field].enum_type.values_by_number
    return [names[number].name for number in ([value] if isinstance(value, int) else value)]


def given(message: Any) -> list[str]:
    """Returns the fields that were written."""
    return [field.name for field, _ in message.ListFields()]


def literal(token: str) -> Any:
    """Returns the number, truth value or text that a token stands for."""
    try:
        return ast.literal_eval({"true": "True", "false": "False"}.get(token, token))
    except (ValueError, SyntaxError):
        return token


def walk(entries: list[Entry]) -> Iterator[Entry]:
    for entry in entries:
        yield entry
        if isinstance(entry.value, list):
            yield from walk(entry.value)


def _is_word(value: object) -> bool:
    return isinstance(value, str) and value.isascii() and value.isidentifier()


def _numbers(values: list[str]) -> dict[str, int]:
    parts = enumerate((value.partition("=") for value in values), _UNNUMBERED)
    return {name: int(number or unused) for unused, (name, _, number) in parts}


def _fields(table: str) -> list[Field]:
    matches = enumerate(_ENTRY.finditer(table), 1)
    return [Field(m["name"], number, m["type"], bool(m["repeated"]), default=m["default"]) for number, m in matches]


def _block(tokens: Any, closer: str, depth: int) -> list[Entry]:
    if depth > _DEEPEST:
        raise tokens.ParseError("Blocks are nested too deeply.")
    entries = []
    while not tokens.LookingAt(closer):
        if tokens.AtEnd():
            raise tokens.ParseErrorPreviousToken(f'The file ends here, where a "{closer}" is still missing.')
        name, place = _name(tokens)
        if not tokens.TryConsume(":") and tokens.token not in _CLOSERS:
            raise tokens.ParseErrorPreviousToken(f'Expected ":" or "{{" after {name}.')
        entries += [Entry(name, place.GetLine(), place.GetColumn(), value) for value in _values(tokens, depth)]
        if not tokens.TryConsume(","):
            tokens.TryConsume(";")
    tokens.NextToken()
    return entries


def _name(tokens: Any) -> tuple[str, Any]:
    """Returns a field's name, and an unraised error that holds its position, which the tokenizer has no getter for."""
    if not tokens.TryConsume("["):
        if not _is_word(tokens.token):
            raise tokens.ParseError(f"Expected the name of a field, but found {tokens.token[:40]!r}.")
        return str(tokens.ConsumeIdentifier()), tokens.ParseErrorPreviousToken("")
    place, parts = tokens.ParseErrorPreviousToken(""), [tokens.ConsumeIdentifier()]
    while tokens.TryConsume("."):
        parts.append(tokens.ConsumeIdentifier())
    tokens.Consume("]")
    return f"[{'.'.join(parts)}]", place


def _values(tokens: Any, depth: int) -> list[str | list[Entry]]:
    if not tokens.TryConsume("["):
        return [_value(tokens, depth)]
    values: list[str | list[Entry]] = []
    while not tokens.TryConsume("]"):
        if values:
            tokens.Consume(",")
        values.append(_value(tokens, depth))
    return values


def _value(tokens: Any, depth: int) -> str | list[Entry]:
    token = str(tokens.token)
    if token in _CLOSERS:
        tokens.NextToken()
        return _block(tokens, _CLOSERS[token], depth + 1)
    if token.startswith(("'", '"')):
        return repr(tokens.ConsumeString())
    if not re.match(r"[\w.+-]", token, re.ASCII):
        raise tokens.ParseError(f"Expected a value, but found {token!r}." if token else "The file ends before a value.")
    tokens.NextToken()
    return token


def _unknown_fields(entries: list[Entry], parents: tuple[Any, ...]) -> Iterator[UnknownField]:
    message, seen = parents[-1], collections.Counter[str]()
    for entry in entries:
        if entry.name not in message.DESCRIPTOR.fields_by_name:
            yield UnknownField(entry, parents)
        elif isinstance(entry.value, list):
            parsed = getattr(message, entry.name)
            block = parsed if hasattr(parsed, "ListFields") else parsed[seen[entry.name]]
            yield from _unknown_fields(entry.value, (*parents, block))
            seen[entry.name] += 1
