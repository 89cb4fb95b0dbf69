"""Reading and writing whole files."""

import contextlib
import os
import secrets
from collections.abc import Iterator
from pathlib import Path

from flowlayers.arguments import spelled
from flowlayers.errors import Error, ModelFileError, SettingError


@contextlib.contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yields a temporary path, which replaces `path` if the block succeeds. A failure leaves `path` as it was.

    Threads, processes and hosts may write the same `path` at once; the last to finish wins.
    """
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        yield partial
        flush(partial)
        partial.replace(path)
        flush(path.parent)
    finally:
        partial.unlink(missing_ok=True)


def remove_partial_writes(path: Path) -> None:
    """Removes what killed writers of `path` left behind. Its name may be a pattern."""
    for partial in path.parent.glob(f".{path.name}.{'[0-9a-f]' * 8}"):
        partial.unlink()


@contextlib.contextmanager
def replacing(path: Path, failure: type[Error] = ModelFileError) -> Iterator[Path]:
    """Works as `atomic_write` does, but turns an OSError into a `failure` that names the file."""
    try:
        with atomic_write(path) as partial:
            yield partial
    except OSError as error:
        raise failure(f"{path}: cannot be written: {error.strerror or error}") from error


def refuse_existing(path: Path, overwrite: bool) -> None:
    """Raises `SettingError` if `path` exists and `overwrite` is false."""
    if path.exists() and not overwrite:
        argument = spelled("overwrite=True", "--overwrite")
        raise SettingError(f"{path} exists already; choose another name, or replace it with {argument}")


def flush(path: Path) -> None:
    """Returns once a file's contents, or a folder's names, are on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_bytes(path: Path, contents: bytes) -> None:
    with replacing(path) as partial:
        partial.write_bytes(contents)


def read_bytes(path: Path, count: int = -1) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(count)
    except OSError as error:
        raise ModelFileError(f"{path}: {error.strerror}") from None
