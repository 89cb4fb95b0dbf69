"""Checkpoints: model files that also hold all that a run needs to go on."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from flowlayers.errors import ModelFileError
from flowlayers.files import write_bytes
from flowlayers.model import model_file
from flowlayers.training.folder import BEST, MODEL_FILE, checkpoint_path, checkpoints_in

VERSION = 1
PREFIX = model_file.CHECKPOINT_PREFIX

_log = logging.getLogger("flowlayers")


@dataclass(frozen=True)
class Checkpoint:
    """`parameters` and `header` are a model file's. The run's own part is `arrays`, and `notes` for JSON."""

    parameters: Mapping[str, np.ndarray]
    header: dict[str, Any]
    arrays: Mapping[str, np.ndarray]
    notes: dict[str, Any]

    @property
    def step(self) -> int:
        return self.header["step"]

    def encode(self) -> bytes:
        tensors = {**self.parameters, **{PREFIX + name: values for name, values in self.arrays.items()}}
        return model_file.encode(tensors, {**self.header, "checkpoint": {"version": VERSION, **self.notes}})

    @staticmethod
    def read(path: Path) -> Checkpoint:
        tensors, header = model_file.read_unverified(path)
        if header is None or not isinstance(header.get("checkpoint"), dict):
            raise ModelFileError(f"{path}: is not a checkpoint")
        model_file.check_version(path, header["checkpoint"], VERSION)
        model_file.verify(path, tensors, header)
        del header["version"]
        if header.pop("checksum", None) is None:
            raise ModelFileError(f"{path}: has lost its checksum")
        arrays = {name.removeprefix(PREFIX): tensors.pop(name) for name in list(tensors) if name.startswith(PREFIX)}
        return Checkpoint(tensors, header, arrays, header.pop("checkpoint"))


def save(folder: Path, checkpoint: Checkpoint, keep: int, best: bool) -> None:
    """Older ones go only once the new one is on the disk."""
    contents = checkpoint.encode()
    write_bytes(checkpoint_path(folder, checkpoint.step), contents)
    if best:
        write_bytes(folder / BEST, contents)
    for path in checkpoints_in(folder)[keep:]:
        path.unlink()


def newest(folder: Path) -> Checkpoint | None:
    """The latest that is whole, or None if none was saved. Damaged ones after it are told of and set aside."""
    damaged: dict[Path, ModelFileError] = {}
    for path in (*checkpoints_in(folder), *folder.glob(BEST)):
        try:
            checkpoint = Checkpoint.read(path)
        except model_file.NewerFormat:
            raise
        except ModelFileError as error:
            damaged[path] = error
            continue
        for bad, reason in damaged.items():
            kept = bad.replace(bad.with_suffix(".damaged"))
            _log.warning(f"{reason}. It is now {kept.name}, and the run goes on from {path.name}")
        return checkpoint
    if damaged:
        reasons = "".join(f"\n  {error}" for error in damaged.values())
        raise ModelFileError(f"{folder}: every checkpoint is damaged; start again with --overwrite{reasons}")
    if (folder / MODEL_FILE).exists():
        raise ModelFileError(
            f"{folder}: has a model but no checkpoint to resume from; start from it with --weights and another --out"
        )
    return None
