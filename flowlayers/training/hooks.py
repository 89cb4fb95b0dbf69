"""The points at which a special job, such as a Caffe solver or a fine-tuning, departs from a plain one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

from flowlayers.compiler.device import Device
from flowlayers.model.model import Model
from flowlayers.model.reviews import Review, review_for
from flowlayers.model.task import task_of
from flowlayers.net.ranks import Ranks
from flowlayers.training.job_settings import JobSettings
from flowlayers.training.progress import Callback
from flowlayers.training.run_state import RunState

AnyJob = TypeVar("AnyJob", bound=JobSettings)
_MOST_KEPT_SCORES = 1000


class Hooks:
    """Each rank asks its job for its hooks once, as a run starts. These are a plain job's."""

    keeps_best = False
    """Whether the run ends with the weights of its best validation, and evaluates its other streams on those."""
    logs_reviews = False
    """Whether each evaluation's line of metrics also has those of its review, such as the mean IoU."""

    def choose_device(self, asked: str, ranks: Ranks, open_named: Callable[[str], Device]) -> Device:
        return open_named(asked)

    def trained_part(
        self, job: AnyJob, device: Device, workers: int | None, quiet: bool
    ) -> tuple[AnyJob, Model | None]:
        """Returns the job to run. If that trains only the end of the job's net, the model of all of it comes second."""
        return job, None

    def review(self, model: Model, phase: str) -> Review | None:
        """A review of labels or numbers keeps every record's scores, so a net with very many gets none."""
        task = task_of(model.net, phase)
        if task and task.kind in ("multilabel", "regression") and task.count > _MOST_KEPT_SCORES:
            return None
        return review_for(model, phase)

    def callbacks(self, folder: Path | None) -> Sequence[Callback]:
        """Returns callbacks to run before the job's own."""
        return ()

    def on_start(self, state: RunState) -> str:
        """Runs on every rank once a new run has its weights. Returns a note for the run's first message."""
        return ""

    def on_finish(self, model: Model, folder: Path | None) -> None:
        """Runs on rank 0, after the final model has been saved."""

    def after_run(self, model: Model, folder: Path, workers: int | None, quiet: bool) -> None:
        """Runs last, on rank 0 of a run with a folder. It may take long, so the other ranks do not wait for it."""
