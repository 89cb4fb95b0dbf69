"""Reading and writing whole files."""

from __future__ import annotations

import contextlib
import os
import secrets
from collections.abc import Iterator
from pathlib import Path

from flowlayers.errors import Error, ModelFileError, SettingError


@contextlib.contextmanager
def drafting(path: Path) -> Iterator[Path]:
    """A path to write to. The file then appears whole or not at all, and a failure leaves an older one as it was.

    Threads, processes and hosts may write the same `path` at once; the last to finish wins.
    """
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        yield draft
        flush(draft)
        draft.replace(path)
        flush(path.parent)
    finally:
        draft.unlink(missing_ok=True)


def remove_drafts(path: Path) -> None:
    """Removes what killed writers of `path` left behind. Its name may be a pattern."""
    for draft in path.parent.glob(f".{path.name}.{'[0-9a-f]' * 8}"):
        draft.unlink()


@contextlib.contextmanager
def replacing(path: Path, failure: type[Error] = ModelFileError) -> Iterator[Path]:
    """As `drafting`, but an OSError becomes a `failure` that names the file."""
    try:
        with drafting(path) as draft:
            yield draft
    except OSError as error:
        raise failure(f"{path}: cannot be written: {error.strerror or error}") from error


def refuse_existing(path: Path, overwrite: bool) -> None:
    """Stops a write that would replace something unasked."""
    if path.exists() and not overwrite:
        raise SettingError(f"{path} exists already; choose another name, or replace it with --overwrite")


def flush(path: Path) -> None:
    """Returns once a file's contents, or a folder's names, are on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_bytes(path: Path, contents: bytes) -> None:
    with replacing(path) as draft:
        draft.write_bytes(contents)


def read_bytes(path: Path, count: int = -1) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(count)
    except OSError as error:
        raise ModelFileError(f"{path}: {error.strerror}") from None
