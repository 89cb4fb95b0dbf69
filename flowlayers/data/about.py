"""The note that is packed with a data set, for what its format has no place for."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from flowlayers.errors import DataError

NAME = "flowlayers.json"
VERSION = 1


@dataclass(frozen=True)
class About:
    """The names of the classes, and the order in which raw colour images are stored."""

    classes: Sequence[str] | None = None
    color_order: str | None = None

    def to_bytes(self) -> bytes:
        """The note as JSON."""
        classes = None if self.classes is None else [str(name) for name in self.classes]
        return json.dumps({"version": VERSION, "classes": classes, "color_order": self.color_order}).encode()

    @classmethod
    def from_bytes(cls, data: bytes | str, place: object) -> "About":
        """The note in `data`, which came from `place`."""
        try:
            note = json.loads(data)
            if note["version"] != VERSION:
                raise DataError(f"{place} has version {note['version']}; this flowlayers reads version {VERSION}")
            return cls(note["classes"], note["color_order"])
        except (ValueError, KeyError, TypeError) as error:
            raise DataError(f"{place} is damaged ({error}); the data can be read without it") from error

    @classmethod
    def beside(cls, data_file: str) -> "About":
        """The note in the folder of a data.mdb or a shard.dat, or an empty one."""
        path = Path(data_file).with_name(NAME)
        if Path(data_file).name in ("data.mdb", "shard.dat") and path.is_file():
            return cls.from_bytes(path.read_bytes(), path)
        return cls()
