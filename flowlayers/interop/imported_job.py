"""A Job that also follows its Caffe or SINGA file's choice of device and schedule of snapshots."""

from __future__ import annotations

import logging
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from flowlayers.arguments import spelled
from flowlayers.backends.cpu.device import Cpu
from flowlayers.compiler.device import Device
from flowlayers.errors import ModelFileError, SettingError
from flowlayers.model.model import Model
from flowlayers.net.ranks import Ranks
from flowlayers.training.hooks import Hooks
from flowlayers.training.job import Job
from flowlayers.training.job_settings import total_steps
from flowlayers.training.progress import Callback, Progress
from flowlayers.training.run_state import RunState

_log = logging.getLogger("flowlayers")


@dataclass(frozen=True)
class SnapshotPolicy:
    """Says to write weights after the steps in `at`, and perhaps at the end. A `folder` of None is the run's own."""

    write: Callable[[Model, Path], None]
    folder: Path | None
    file_name: Callable[[int], str]
    at: Container[int]
    at_end: bool = True

    def save(self, model: Model, run: Path | None) -> None:
        """Writes a snapshot. If `folder` cannot be written to, it warns and uses the run's folder instead."""
        for folder in (self.folder, run):
            if folder is not None:
                try:
                    self.write(model, path := folder / self.file_name(model.step))
                except ModelFileError as error:
                    _log.warning(str(error))
                else:
                    _log.info(f"Saved {path}")
                    return


@dataclass(frozen=True)
class OptimizerState:
    """How far a foreign run got, as the file `path` says. `arrays` has the optimizer's state by kind and parameter."""

    path: Path
    step: int
    arrays: Mapping[tuple[str, str], np.ndarray]

    def restore(self, state: RunState) -> None:
        job, model = state.job, state.model
        if self.step >= total_steps(job):
            raise SettingError(
                f"{self.path}: is at iteration {self.step}, and the job ends at {total_steps(job)}; "
                f"raise max_iter or {spelled('the steps of the job', '--steps')} to go on"
            )
        metadata = model.training_state()[1]
        metadata["counters"][f"{type(job.optimizer).__name__} updates"] = self.step
        arrays = {f"optimizer:{kind}:{name}": values for (kind, name), values in self.arrays.items()}
        model.load_training_state(arrays, metadata)
        # The step counts as concluded, so that its snapshot, which is being read, is not written again.
        model.step, state.concluded = self.step, True


@dataclass(frozen=True, kw_only=True)
class ImportedJob(Job):
    hooks: ImportedHooks

    def _hooks(self) -> Hooks:
        return self.hooks


@dataclass(frozen=True, kw_only=True)
class ImportedHooks(Hooks):
    """`mode` is Caffe's solver_mode: "CPU", which `device="auto"` obeys; "GPU", with the index `gpu`; or None."""

    snapshots: SnapshotPolicy
    mode: str | None = None
    gpu: int = 0
    workers: int = 1
    """The number of ranks that the file is written for."""
    resumed: OptimizerState | None = None

    def on_start(self, state: RunState) -> str:
        if self.resumed is None:
            return ""
        self.resumed.restore(state)
        return f"; going on from {self.resumed.path}, after step {self.resumed.step}"

    def callbacks(self, folder: Path | None) -> Sequence[Callback]:
        def save(progress: Progress) -> None:
            if progress.step in self.snapshots.at:
                self.snapshots.save(progress.model, folder)

        return [save]

    def on_finish(self, model: Model, folder: Path | None) -> None:
        if self.snapshots.at_end and model.step not in self.snapshots.at:
            self.snapshots.save(model, folder)

    def choose_device(self, asked: str, ranks: Ranks, open_named: Callable[[str], Device]) -> Device:
        warn = _log.warning if ranks.leads else _log.debug
        if self.workers not in (1, ranks.size):
            warn(
                f"nworkers_per_group is {self.workers}, but the job runs on {ranks.size}, with the same results; "
                f"start it with mpiexec -n {self.workers} for a rank for each worker"
            )
        if asked == "auto" and self.mode == "CPU":
            asked = "cpu"
        device = open_named(asked)
        if self.mode == "GPU" and isinstance(device, Cpu):
            reason = "the CPU was asked for" if asked == "cpu" else "no GPU can be used"
            warn(f"solver_mode is GPU, but {reason}; training on the CPU")
        elif self.mode == "GPU" and asked == "auto" and self.gpu:
            return open_named(f"cuda:{self.gpu}")
        return device


def steps_every(interval: int, first: int) -> Container[int]:
    """Returns the steps from `first` on, `interval` apart. An interval of 0 gives no steps."""
    return range(first, 2**62, interval) if interval > 0 else ()
