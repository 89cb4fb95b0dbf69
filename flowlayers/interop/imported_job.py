"""A Job that also does what its foreign file says about the device and about saving."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Container
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from flowlayers.errors import ModelFileError
from flowlayers.kernels.cpu.device import Cpu
from flowlayers.kernels.device import open_device
from flowlayers.training.job import Job
from flowlayers.training.model import Model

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
    """`mode` is "CPU", which `device="auto"` obeys, or "GPU" with the number `gpu`, or None."""

    saving: Saving
    mode: str | None = None
    gpu: int = 0

    def run(self, out: str | os.PathLike[str] | None = None, *, device: str = "auto", **options: Any) -> Model:
        folder = None if out is None else Path(out)

        def save(model: Model) -> None:
            if model.step in self.saving.at:
                self.saving.save(model, folder)
            if self.after_step:
                self.after_step(model)

        model = Job.run(replace(self, after_step=save), out, device=self._device(device), **options)
        if self.saving.at_end and model.step not in self.saving.at:
            self.saving.save(model, folder)
        return model

    def _device(self, asked: str) -> str:
        if self.mode == "GPU" and isinstance(open_device(asked, 1), Cpu):
            reason = "the CPU was asked for" if asked == "cpu" else "no GPU can be used"
            _log.warning(f"solver_mode is GPU, but {reason}; training on the CPU")
            return "cpu"
        if asked == "auto" and self.mode:
            return "cpu" if self.mode == "CPU" else f"cuda:{self.gpu}"
        return asked


def every(interval: int, first: int) -> Container[int]:
    """The steps from `first` on at `interval`; none if that is 0."""
    return range(first, 2**62, interval) if interval > 0 else ()
