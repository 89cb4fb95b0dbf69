"""Reading and writing whole files of weights."""

from __future__ import annotations

import contextlib
import importlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from flowlayers.errors import ModelFileError, SettingError


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A path to write to. The file then appears whole or not at all, and a failure leaves an older one as it was."""
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield draft
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise ModelFileError(f"{path}: cannot be written: {error.strerror or error}") from error


def write_bytes(path: Path, contents: bytes) -> None:
    with replacing(path) as draft:
        draft.write_bytes(contents)


def read_bytes(path: Path, count: int = -1) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(count)
    except OSError as error:
        raise ModelFileError(f"{path}: {error.strerror}") from None


def extra(module: str, name: str) -> Any:
    """A module that comes with the optional extra `name`."""
    try:
        return importlib.import_module(module)
    except ImportError:
        raise SettingError(f"this needs {module}; in flowlayers' repository, run: pip install '.[{name}]'") from None
