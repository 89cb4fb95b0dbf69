"""Writes a data set so that it appears all at once or not at all."""

import contextlib
import fcntl
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from flowlayers.data import about
from flowlayers.data.about import About
from flowlayers.data.files import PathLike
from flowlayers.errors import DataError, SettingError
from flowlayers.files import flush, refuse_existing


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
        flush(ready / about.NAME)
        flush(scratch / "unfinished")
        os.rename(scratch / "unfinished", ready / name)
        if folder.exists():
            refuse_existing(folder / name, overwrite)
            os.replace(ready / name, folder / name)
            os.replace(ready / about.NAME, folder / about.NAME)
        else:
            os.rename(ready, folder)
            flush(folder.parent)
        flush(folder)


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
