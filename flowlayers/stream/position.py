"""Reads and writes positions. A position is an epoch and a step, with enough to recognise its stream."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from flowlayers.errors import SettingError
from flowlayers.stream.interfaces import DataLayer, Mark, Parser, reader_of, transform_of

VERSION = 1
_SETTINGS = ("batch_size", "shuffle", "seed", "random_skip", "last_batch", "epoch_size", "balanced")
_BLOCK_SETTINGS = ("block_size", "block_window")


@dataclass(frozen=True)
class WindowStart:
    """Where a window of a sequential source's shuffle buffer starts: its first batch, and its first sample."""

    step: int
    turn: int
    """How many passes over the files the epoch has finished."""
    mark: Mark


@dataclass(frozen=True)
class Cursor:
    """The next batch of a run. Within an epoch of a sequential source, `window` is the one that holds it."""

    epoch: int
    step: int = 0
    window: WindowStart | None = None


def digest(*parts: object) -> str:
    """Returns a short hash of JSON-ready values."""
    return hashlib.blake2b(json.dumps(parts, sort_keys=True).encode(), digest_size=8).hexdigest()


def identify(source: DataLayer, parsers: Sequence[Parser]) -> dict[str, Any]:
    """Returns everything that decides the global batches. Paths, ranks, workers and depth do not, and are left out."""
    is_sequential, shuffle = reader_of(source).sequential is not None, source.settings.shuffle
    names = _SETTINGS + (_BLOCK_SETTINGS if shuffle == "block" or (shuffle and is_sequential) else ())
    return {
        "records": None if is_sequential else len(source),
        "data": digest(source.fingerprint(), source.color_order),
        **{name: getattr(source.settings, name) for name in names},
        "parsers": digest(*((type(parser).__name__, transform_of(parser).signature()) for parser in parsers)),
    }


def write_position(cursor: Cursor, identity: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the position before the batch at `cursor`."""
    window = {"window": [cursor.window.step, cursor.window.turn, *cursor.window.mark]} if cursor.window else {}
    return {"version": VERSION, "epoch": cursor.epoch, "step": cursor.step, **window, **identity}


def read_position(position: object, steps: int | None, identity: Mapping[str, Any]) -> Cursor:
    """Returns the next batch, if `position` comes from a stream with this `identity` and `steps` in an epoch."""
    if not isinstance(position, Mapping) or "version" not in position:
        raise SettingError(f"start= takes the `position` of an earlier run, not {position!r}")
    if position["version"] != VERSION:
        raise SettingError(f"the position has version {position['version']!r}; this flowlayers reads version {VERSION}")
    for name, value in identity.items():
        if (saved := position.get(name)) != value:
            reason = {
                "records": f"other data, with {saved} records where this has {value}",
                "data": "other data, with as many records but other keys or contents",
                "parsers": "a stream with other parsers, or other settings of them",
            }.get(name, f"a stream with {name}={saved!r}, but this one has {name}={value!r}")
            if name == "records" and "records" in position and None in (saved, value):
                reason = f"a source with index={saved is not None}, which has another order than this one"
            advice = "give the same data and settings as then, or start afresh"
            raise SettingError(f"cannot resume: the position comes from {reason}; {advice}")
    epoch, step = position.get("epoch"), position.get("step")
    if not (isinstance(epoch, int) and isinstance(step, int) and epoch >= 0 and 0 <= step < (steps or step + 1)):
        raise SettingError(f"the position is damaged: there is no step {step!r} of epoch {epoch!r}")
    if identity["records"] is not None or step == 0:
        return Cursor(epoch, step)
    window = position.get("window")
    is_whole = isinstance(window, Sequence) and len(window) == 2 + len(Mark._fields)
    if not (window and is_whole and all(isinstance(each, int) and each >= 0 for each in window) and window[0] <= step):
        raise SettingError(f"the position is damaged: its window is {window!r}")
    return Cursor(epoch, step, WindowStart(window[0], window[1], Mark(*window[2:])))
