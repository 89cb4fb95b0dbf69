"""What every writer shares: which records to write, and a way to finish all at once or not at all."""

import contextlib
import fcntl
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from flowlayers.checks import one_of
from flowlayers.data import about
from flowlayers.data.about import About
from flowlayers.data.files import PathLike
from flowlayers.data.source import Source
from flowlayers.errors import DataError, SettingError

T = TypeVar("T")
_KEY_BYTES = 511  # LMDB's limit


@dataclass
class Contents:
    """Records to write, each with its name in the data that it came from, and what is known about them."""

    named_records: Iterable[tuple[str, Mapping[str, Any]]]
    classes: Sequence[str] | None = None
    rgb: bool = False
    """Whether raw colour images are known to be RGB."""

    @classmethod
    def of(cls, records: "Writable") -> "Contents":
        """The contents of a source, or of any iterable of records."""
        if isinstance(records, Contents):
            return records
        if not isinstance(records, Source):
            return cls(("", record) for record in records)
        if records.damage:
            raise DataError(records.damage[0])
        names = map(records.key, range(len(records)))
        return cls(zip(names, records, strict=True), records.classes, records.color_order is not None)

    def about(self, color_order: str | None) -> About:
        """The note to store, if raw images are stored in `color_order`."""
        one_of("color_order", color_order, (None, "rgb", "bgr"))
        return About(self.classes, color_order or ("rgb" if self.rgb else None))

    def encoded(
        self, encode: Callable[[Mapping[str, Any]], T], color_order: str | None, first: int = 0
    ) -> Iterator[tuple[bytes, T]]:
        """Keys in Caffe's style, which sort in this order, and what `encode` makes of each record."""
        number = first
        for name, record in self.named_records:
            key = f"{number:08d}" if number < 10**8 else f"x{number:015d}"
            key += f"_{name}" if name and not name.isdecimal() else ""
            image = record.get("image")
            if color_order == "bgr" and isinstance(image, np.ndarray) and image.ndim == 3 and len(image) == 3:
                record = {**record, "image": image[::-1]}
            try:
                yield key.encode(errors="replace")[:_KEY_BYTES], encode(record)
            except DataError as error:
                raise DataError(f"record {name or number - first} {error}") from error
            number += 1
        if number == first:
            raise DataError("there are no records to write")


Writable = Source | Contents | Iterable[Mapping[str, Any]]


@contextlib.contextmanager
def staging(target: Path) -> Iterator[Path]:
    """A hidden folder beside `target` to write in. It is removed, whatever happens short of a kill."""
    try:
        target.absolute().parent.mkdir(parents=True, exist_ok=True)
        prefix = f".{target.absolute().name}.partial-"
        with tempfile.TemporaryDirectory(dir=target.absolute().parent, prefix=prefix) as folder:
            yield Path(folder)
    except OSError as error:
        raise DataError(f"cannot write {target}: {error.strerror or error}; what was there is unchanged") from error


def flush_to_disk(path: Path) -> None:
    """Returns once the file or folder is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def refuse_existing(target: Path, overwrite: bool) -> None:
    """Stops a write that would replace data unasked."""
    if target.exists() and not overwrite:
        raise SettingError(f"{target} exists already; choose another path, or overwrite it (--overwrite)")


@contextlib.contextmanager
def new_data_file(path: PathLike, name: str, note: Callable[[], About], overwrite: bool) -> Iterator[Path]:
    """A path to write at. If the block ends well, that file becomes `path/name`, in one step, with its note.

    Until then it has another name, so what a killed writer leaves behind cannot be opened as data. Two writers cannot
    work on one existing folder at once.
    """
    folder = Path(path).expanduser().resolve()
    if folder.exists() and not folder.is_dir():
        raise SettingError(f"{path} is a file, but this format is a folder; choose another path")
    refuse_existing(folder / name, overwrite)
    with staging(folder / name if folder.exists() else folder) as scratch, _locked(folder):
        yield scratch / "unfinished"
        ready = scratch / "ready"
        ready.mkdir()
        (ready / about.NAME).write_bytes(note().to_bytes())
        flush_to_disk(ready / about.NAME)
        flush_to_disk(scratch / "unfinished")
        os.rename(scratch / "unfinished", ready / name)
        if folder.exists():
            refuse_existing(folder / name, overwrite)
            os.replace(ready / name, folder / name)
            os.replace(ready / about.NAME, folder / about.NAME)
        else:
            shutil.move(ready, folder)
        flush_to_disk(folder)


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    if not folder.exists():
        yield
        return
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise DataError(f"{folder} is being written by another process; try again when that has ended") from None
        yield
    finally:
        os.close(descriptor)
