"""The note that is packed with a data set, for what its format has no place for."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

from flowlayers.checks import one_of
from flowlayers.data.files import File
from flowlayers.data.source import class_names
from flowlayers.errors import DataError

NAME = "flowlayers.json"
VERSION = 1


@dataclass(frozen=True)
class About:
    """The names of the classes, and the order in which raw colour images are stored."""

    classes: Sequence[str] | None = None
    color_order: str | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "classes", class_names(self.classes))
        one_of("color_order", self.color_order, (None, "rgb", "bgr"))

    def to_bytes(self) -> bytes:
        """The note as JSON."""
        return json.dumps({"version": VERSION, "classes": self.classes, "color_order": self.color_order}).encode()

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
    def beside(cls, file: File) -> "About":
        """The note in the folder of a data.mdb or a shard.dat, or an empty one."""
        folder, slash, name = file.name.rpartition("/")
        data = file.read_beside(NAME) if name in ("data.mdb", "shard.dat") else None
        return cls() if data is None else cls.from_bytes(data, folder + slash + NAME)
