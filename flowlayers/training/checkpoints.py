"""Checkpoints: capturing a run's state, writing it, finding the newest, and restoring from it."""

from __future__ import annotations

import logging
import shlex
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from flowlayers.arguments import spelled
from flowlayers.errors import ModelFileError, SettingError
from flowlayers.files import write_bytes
from flowlayers.model import model_file
from flowlayers.model.description import describe, rebuild
from flowlayers.model.model import header_of
from flowlayers.model.model_file import MODEL_FILE, checkpoint_path, checkpoints_in
from flowlayers.model.net import Net
from flowlayers.training.job_settings import differences, total_steps, training_settings
from flowlayers.training.run_folder import BEST, decode_lines, encode_lines, write_details
from flowlayers.training.run_state import History, RunState

VERSION = 1
PREFIX = model_file.CHECKPOINT_PREFIX
INTERVAL_SECONDS = 60.0
TRAIN_TO_SAVE_RATIO = 20
"""When it saves by the clock, a run trains at least this many times as long as its last save took."""

_STATE_FIELDS = ("position", "seconds", "rate", "concluded", "details")
"""The attributes of a RunState that are stored as they are, under these keys."""

_log = logging.getLogger("flowlayers")


@dataclass(frozen=True)
class Checkpoint:
    """A model file's `parameters` and `header`, and the further `arrays` and JSON `metadata` needed to resume."""

    parameters: Mapping[str, np.ndarray]
    header: dict[str, Any]
    arrays: Mapping[str, np.ndarray]
    metadata: dict[str, Any]

    @property
    def step(self) -> int:
        return self.header["step"]

    @staticmethod
    def capture(state: RunState) -> Checkpoint:
        """Copies a run's state off the device. All ranks must call this together."""
        arrays, model_state = state.model.training_state()
        arrays["metrics"] = np.frombuffer(encode_lines(state.history.lines), np.uint8)
        kept: dict[str, Mapping[str, np.ndarray]] = {}
        if state.average:  # The file's own parameters may then be a mean, so the live ones are stored too.
            kept["live"] = state.model.changing_parameters()
            kept |= {str(step): weights for step, weights in state.average.snapshots.items()}
        if state.best_weights:
            kept["best"] = state.best_weights
        for key, weights in kept.items():
            arrays |= {f"weights:{key}:{name}": values for name, values in weights.items()}
        metadata = {name: getattr(state, name) for name in _STATE_FIELDS}
        metadata |= {"job": training_settings(state.job), "model": model_state}
        if state.outer is None:
            return Checkpoint(state.weights(), header_of(state.model), arrays, metadata)
        header = header_of(state.outer) | {"step": state.model.step}
        return Checkpoint({**state.outer.parameters, **state.weights()}, header, arrays, metadata)

    def restore(self, state: RunState) -> None:
        """Puts a new run's `state` back to where this checkpoint was captured."""
        job, model = state.job, state.model
        _check_same_net(rebuild(self.header["net"]), (state.outer or model).net)
        if self.step > total_steps(job):
            raise SettingError(f"cannot resume: the run is at step {self.step}, past this job's {total_steps(job)}")
        if model.ranks.leads and (changes := differences(self.metadata["job"], training_settings(job))):
            _log.warning(f"resuming with other settings: {changes}")
        snapshots: dict[str, dict[str, np.ndarray]] = {}
        for key, values in self.arrays.items():
            if key.startswith("weights:"):
                _, which, name = key.split(":", 2)
                snapshots.setdefault(which, {})[name] = values
        live = {**self.parameters, **snapshots.pop("live", {})}
        model.load_weights({name: live[name] for name in model.parameters if name in live})
        state.best_weights = snapshots.pop("best", None)
        model.step = self.step
        model.load_training_state(self.arrays, self.metadata["model"])
        if state.average:
            state.average.snapshots = {int(step): weights for step, weights in snapshots.items()}
        state.history = History(job, decode_lines(self.arrays["metrics"].tobytes()))
        for name in _STATE_FIELDS:
            setattr(state, name, self.metadata[name])

    def encode(self) -> bytes:
        tensors = {**self.parameters, **{PREFIX + name: values for name, values in self.arrays.items()}}
        return model_file.encode(tensors, {**self.header, "checkpoint": {"version": VERSION, **self.metadata}})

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


class Saver:
    """Decides when a run saves, and writes its checkpoints. Every rank calls it, but only rank 0 writes."""

    def __init__(self, folder: Path, state: RunState) -> None:
        self._folder, self._state = folder, state
        self._next = time.monotonic() + INTERVAL_SECONDS

    def is_due(self, step: int) -> bool:
        every = self._state.job.checkpoint_every
        if every is None:
            return time.monotonic() > self._next
        return step > 0 and step % every == 0

    def save(self, details: Mapping[str, Any]) -> None:
        start, ranks = time.monotonic(), self._state.model.ranks
        checkpoint = Checkpoint.capture(self._state)
        # A run must not resume from weights that are not finite. The next step, or the end of the run, reports them.
        if ranks.leads and not non_finite(checkpoint.parameters):
            try:
                write_details(self._folder, details)
                self._write(checkpoint)
            except ModelFileError as error:
                raise ModelFileError(f"{error}; {self.resume_hint()}") from error
        ranks.gather(None)  # This is a barrier: no rank may exit before the file is complete.
        self._next = time.monotonic() + max(INTERVAL_SECONDS, TRAIN_TO_SAVE_RATIO * (time.monotonic() - start))

    def resume_hint(self) -> str:
        saved = checkpoints_in(self._folder)
        how = spelled("resume=True", f"flowlayers train --resume {shlex.quote(str(self._folder))}")
        return f"{how} goes on from {saved[0]}" if saved else "no checkpoint has been saved"

    def _write(self, checkpoint: Checkpoint) -> None:
        """Writes the checkpoint, and only then deletes older ones."""
        contents = checkpoint.encode()
        write_bytes(checkpoint_path(self._folder, checkpoint.step), contents)
        if self._state.history.best == checkpoint.step:
            write_bytes(self._folder / BEST, contents)
        for path in checkpoints_in(self._folder)[self._state.job.keep_checkpoints :]:
            path.unlink()


def newest(folder: Path) -> Checkpoint | None:
    """Returns the newest intact checkpoint, or None if there is none. Newer, damaged ones are renamed and logged."""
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
        overwrite = spelled("overwrite=True", "--overwrite")
        raise ModelFileError(f"{folder}: every checkpoint is damaged; start again with {overwrite}{reasons}")
    if (folder / MODEL_FILE).exists():
        raise ModelFileError(
            f"{folder}: has a model but no checkpoint to resume from; start from it with "
            + spelled("the job's weights= and another out=", "--weights and another --out")
        )
    return None


def non_finite(weights: Mapping[str, np.ndarray]) -> list[str]:
    """Returns the names of the arrays that hold NaN or infinity."""
    return [name for name, values in weights.items() if not np.isfinite(values).all()]


def _check_same_net(saved: Net, own: Net) -> None:
    """Raises if the nets differ in anything but how they are partitioned over ranks."""

    def nodes(net: Net) -> dict[str, Any]:
        unplaced = {"partition_dim": None, "on_rank": None}
        return {
            node["name"]: node | {"settings": node.get("settings", {}) | unplaced} for node in describe(net)["nodes"]
        }

    before, now = nodes(saved), nodes(own)
    if changed := [name for name in now | before if before.get(name) != now.get(name)]:
        verb = "differs" if len(changed) == 1 else "differ"
        raise SettingError(
            f"cannot resume: the checkpoint is of another net, in which {', '.join(changed[:4])} {verb}; "
            f"give the same job and settings, or start a new run from it with {spelled('weights=', '--weights')}"
        )
