"""Finds the data that a foreign job names."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from flowlayers.errors import DataError


@dataclass(frozen=True)
class Whereabouts:
    """Where a job's data is, and its batch size, if the user says otherwise than the job does."""

    data: Path | None = None
    batch_size: int | None = None

    def of_source(self, written: str) -> str:
        """`data` is either one data set that stands for all, or a folder that holds each under its last name."""
        if self.data is not None and any((self.data / mark).is_file() for mark in ("data.mdb", "shard.dat")):
            return str(self.data)
        path = Path(written) if self.data is None else self.data / Path(written).name
        if not written or not path.exists():
            hint = f"relative paths start from the working folder, {Path.cwd()}; or say where it is with --data"
            raise DataError(f"{path if written else 'the source'} does not exist" + f" ({hint})" * (self.data is None))
        return str(path)

    def of_file(self, written: str) -> str:
        """A mean file is looked for in `data` and beside it, and then where the job says."""
        folders = () if self.data is None else (self.data, self.data.parent)
        return str(next((path for folder in folders if (path := folder / Path(written).name).is_file()), written))

    def order(self, batch_size: int, skip: int) -> dict[str, Any]:
        """A source's settings for reading round and round, wrapping in the middle of a batch."""
        size = batch_size if self.batch_size is None else self.batch_size
        return {"batch_size": size, "random_skip": skip, "last_batch": "wrap"}
