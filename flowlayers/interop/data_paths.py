"""Finds the data sets and mean files that a Caffe or SINGA job names."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from flowlayers.arguments import spelled
from flowlayers.errors import DataError


def relative_path_hint() -> str:
    return f"relative paths start from the working folder, {Path.cwd()}"


@dataclass(frozen=True)
class DataPaths:
    """The user's overrides for a job's data folder and batch size. None keeps what the job says."""

    data: Path | None = None
    batch_size: int | None = None

    def find_source(self, written: str) -> str:
        """Returns a data set's path. `data` is one data set to use for all, or a folder that has each by base name."""
        if self.data is not None and any((self.data / mark).is_file() for mark in ("data.mdb", "shard.dat")):
            return str(self.data)
        path = Path(written) if self.data is None else self.data / Path(written).name
        if not written or not path.exists():
            message = f"{path if written else 'the source'} does not exist"
            if self.data is None:
                message += f" ({relative_path_hint()}; or say where it is with {spelled('data=', '--data')})"
            raise DataError(message)
        return str(path)

    def find_file(self, written: str) -> str:
        """Returns a mean file's path, looking in `data`, then in its parent, and then where the job says."""
        folders = () if self.data is None else (self.data, self.data.parent)
        return str(next((path for folder in folders if (path := folder / Path(written).name).is_file()), written))

    def settings(self, batch_size: int, skip: int) -> dict[str, Any]:
        """Returns settings with which a source reads as Caffe's does, wrapping around in the middle of a batch."""
        size = batch_size if self.batch_size is None else self.batch_size
        return {"batch_size": size, "random_skip": skip, "last_batch": "wrap"}
