"""A Job that also does what its foreign file says about the device and about saving."""

from __future__ import annotations

import logging
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from pathlib import Path

from flowlayers.backends.cpu.device import Cpu
from flowlayers.compiler.device import Device
from flowlayers.errors import ModelFileError
from flowlayers.model.model import Model
from flowlayers.net.ranks import Ranks
from flowlayers.training.callbacks import Callback, Progress
from flowlayers.training.job import Hooks, Job

_log = logging.getLogger("flowlayers")


@dataclass(frozen=True)
class Saving:
    """Weights go to `folder`, or with None to the run's own, after the steps in `at` and perhaps at the end."""

    write: Callable[[Model, Path], None]
    folder: Path | None
    file_name: Callable[[int], str]
    at: Container[int]
    at_end: bool = True

    def save(self, model: Model, run: Path | None) -> None:
        """A folder that cannot be written to is no reason to lose a run, so the run's own takes its place."""
        for folder in (self.folder, run):
            if folder is not None:
                try:
                    self.write(model, path := folder / self.file_name(model.step))
                except ModelFileError as error:
                    _log.warning(str(error))
                else:
                    _log.info(f"Saved {path}")
                    return


@dataclass(frozen=True, kw_only=True)
class ImportedJob(Job):
    hooks: ImportedHooks

    def _hooks(self) -> Hooks:
        return self.hooks


@dataclass(frozen=True, kw_only=True)
class ImportedHooks(Hooks):
    """`mode` is "CPU", which `device="auto"` obeys, or "GPU" with the number `gpu`, or None."""

    saving: Saving
    mode: str | None = None
    gpu: int = 0
    workers: int = 1
    """The number of ranks that the file is written for."""

    def callbacks(self, folder: Path | None) -> Sequence[Callback]:
        def save(progress: Progress) -> None:
            if progress.step in self.saving.at:
                self.saving.save(progress.model, folder)

        return [save]

    def on_finish(self, model: Model, folder: Path | None) -> None:
        if self.saving.at_end and model.step not in self.saving.at:
            self.saving.save(model, folder)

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


def every(interval: int, first: int) -> Container[int]:
    """The steps from `first` on at `interval`; none if that is 0."""
    return range(first, 2**62, interval) if interval > 0 else ()
