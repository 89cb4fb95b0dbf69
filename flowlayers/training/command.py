"""The command that started a run, kept in its folder so that `flowlayers train --resume RUN` needs nothing else."""

from __future__ import annotations

import json
import shlex
from dataclasses import asdict, dataclass
from pathlib import Path

from flowlayers.errors import ModelFileError
from flowlayers.files import read_bytes, write_bytes
from flowlayers.model.model_file import check_version

COMMAND_FILE, VERSION = "command.json", 1


@dataclass(frozen=True)
class Command:
    """`flowlayers train job`, with the words of each of its `options`, as it was run in the folder `directory`."""

    job: str
    options: dict[str, list[str]]
    directory: str

    def words(self) -> list[str]:
        """Returns what follows `flowlayers train`. An option with no values is a flag."""
        given = ([f"{flag}={value}" for value in values] or [flag] for flag, values in self.options.items())
        return [self.job, *(word for words in given for word in words)]

    def __str__(self) -> str:
        return shlex.join(["flowlayers", "train", *self.words()])

    def write(self, folder: Path) -> None:
        write_bytes(folder / COMMAND_FILE, json.dumps({"version": VERSION, **asdict(self)}, indent=1).encode())

    @staticmethod
    def read(folder: Path) -> Command | None:
        """Returns None for a run that Python, or a release that kept no command, has started."""
        if not (path := folder / COMMAND_FILE).is_file():
            return None
        try:
            stored = dict(json.loads(read_bytes(path)))
            check_version(path, stored, VERSION)
            options = {str(flag): list(map(str, values)) for flag, values in stored["options"].items()}
            return Command(str(stored["job"]), options, str(stored["directory"]))
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            raise ModelFileError(f"{path}: is damaged ({error!r}); delete it, and give the whole command") from error
