"""Reads and writes positions. A position is an epoch and a step, with enough to recognise its stream."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

from flowlayers.errors import SettingError
from flowlayers.stream.interfaces import DataLayer, Parser, transform_of

VERSION = 1
_SETTINGS = ("batch_size", "shuffle", "seed", "random_skip", "last_batch", "epoch_size", "balanced")
_BLOCK_SETTINGS = ("block_size", "block_window")


def digest(*parts: object) -> str:
    """Returns a short hash of JSON-ready values."""
    return hashlib.blake2b(json.dumps(parts, sort_keys=True).encode(), digest_size=8).hexdigest()


def identify(source: DataLayer, parsers: Sequence[Parser]) -> dict[str, Any]:
    """Returns everything that decides the global batches. Paths, ranks, workers and depth do not, and are left out."""
    names = _SETTINGS + (_BLOCK_SETTINGS if source.settings.shuffle == "block" else ())
    return {
        "records": len(source),
        "data": digest(source.fingerprint(), source.color_order),
        **{name: getattr(source.settings, name) for name in names},
        "parsers": digest(*((type(parser).__name__, transform_of(parser).signature()) for parser in parsers)),
    }


def write_position(number: int, steps: int, identity: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the position before batch `number`, counted over epochs of `steps` batches."""
    epoch, step = divmod(number, steps)
    return {"version": VERSION, "epoch": epoch, "step": step, **identity}


def read_position(position: object, steps: int, identity: Mapping[str, Any]) -> int:
    """Returns the number of the next batch, if `position` comes from a stream with this `identity`."""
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
            advice = "give the same data and settings as then, or start afresh"
            raise SettingError(f"cannot resume: the position comes from {reason}; {advice}")
    epoch, step = position.get("epoch"), position.get("step")
    if not (isinstance(epoch, int) and isinstance(step, int) and epoch >= 0 and 0 <= step < steps):
        raise SettingError(f"the position is damaged: there is no step {step!r} of epoch {epoch!r}")
    return epoch * steps + step
