"""The model file: safetensors, with the graph and the preprocessing as versioned JSON in its metadata."""

from __future__ import annotations

import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from flowlayers.errors import ModelFileError
from flowlayers.files import write_bytes
from flowlayers.training.runs.folder import MODEL_FILE, checkpoints_in, step_of

VERSION = 1
KEY = "flowlayers"

_log = logging.getLogger("flowlayers")


class NewerFormat(ModelFileError):
    """The file is not damaged, but from a later release."""


def write(path: Path, tensors: Mapping[str, np.ndarray], header: dict[str, Any]) -> None:
    """The file appears whole or not at all, and a failure leaves an older one as it was."""
    write_bytes(path, encode(tensors, header))


def encode(tensors: Mapping[str, np.ndarray], header: dict[str, Any]) -> bytes:
    dense = {name: np.asarray(values, order="C") for name, values in tensors.items()}
    return safetensors.numpy.save(dense, {KEY: json.dumps({"version": VERSION, **header})})


def read(path: Path) -> tuple[dict[str, np.ndarray], dict[str, Any] | None]:
    """The tensors of any safetensors file, or of the model in a run's folder, and our header if there is one."""
    path = path / MODEL_FILE if path.is_dir() else path
    latest = checkpoints_in(path.parent)[:1] if path.name == MODEL_FILE else []
    if not path.is_file():
        hint = f"; the run has not ended, so resume it, or name its checkpoint {latest[0]}" if latest else ""
        raise ModelFileError(f"{path}: no such file{hint}")
    try:
        with safetensors.safe_open(path, "numpy") as file:
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118  It is no mapping.
            text = (file.metadata() or {}).get(KEY)
        header = None if text is None else dict(json.loads(text))
    except (safetensors.SafetensorError, OSError, ValueError, TypeError) as error:
        raise ModelFileError(f"{path}: cannot be read as a safetensors file: {error}") from error
    if header is not None:
        check_version(path, header, VERSION)
        if latest and step_of(latest[0]) > header.get("step", 0):
            _log.warning(f"{path} is of step {header.get('step')}; the run has since gone on to {latest[0]}")
    return tensors, header


def check_version(path: Path, header: Mapping[str, Any], known: int) -> None:
    if header.get("version") != known:
        raise NewerFormat(f"{path}: has format version {header.get('version')}, not {known}; upgrade flowlayers")
