"""The state of a run in progress: its model, its history of metrics, and its weight average."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import astuple
from typing import Any

import numpy as np

from flowlayers.errors import SettingError
from flowlayers.model.model import Model
from flowlayers.model.training_model import TrainingModel
from flowlayers.optim.policies import Polyak, direction, rate_multiplier, should_stop
from flowlayers.training.job_settings import JobSettings, evaluation_streams
from flowlayers.training.run_folder import Line


class RunState:
    """Everything that a checkpoint saves: the model, the metrics so far, and the place in the training stream."""

    def __init__(self, job: JobSettings, model: TrainingModel) -> None:
        self.job, self.model = job, model
        self.history = History(job, [])
        self.average = WeightAverage(model, job.average) if job.average else None
        self.position: dict[str, Any] | None = None
        self.seconds = self.rate = 0.0
        self.concluded = False
        """Whether the latest step's evaluations and callbacks are done."""
        self.details: dict[str, Any] = {}
        """The contents of run.json."""

    def weights(self) -> dict[str, np.ndarray]:
        """Returns the weights that an evaluation of this step uses: their average if there is one, or the live ones."""
        return (self.average and self.average.mean()) or dict(self.model.parameters)


class History:
    """The lines of metrics so far, and the decisions that follow from them.

    The decisions depend on nothing but the lines, so a resumed run makes the same ones.
    """

    def __init__(self, job: JobSettings, lines: Sequence[Line]) -> None:
        self._job, self._phase = job, next(iter(evaluation_streams(job)), None)
        self.lines = list(lines)
        self._update_decisions()

    def add(self, line: Line) -> None:
        self.lines.append(line)
        if line["phase"] == self._phase:
            self._update_decisions()

    def at(self, step: int) -> list[Line]:
        """Returns the lines of `step`, which must be the latest step."""
        return list(itertools.takewhile(lambda line: line["step"] == step, reversed(self.lines)))[::-1]

    def _update_decisions(self) -> None:
        """Sets the plateau's `multiplier` on the rate, early stopping's verdict `stalled`, and the `best` step."""
        plateau, stopping = self._job.plateau, self._job.early_stopping
        watched = [line for line in self.lines if line["phase"] == self._phase]

        def values(metric: str) -> list[float]:
            if watched and metric not in watched[0]:
                known = ", ".join(key for key in watched[0] if key not in ("phase", "step", "seconds"))
                raise SettingError(f"Job: the net reports no {metric!r} to watch; it reports {known}")
            return [line[metric] for line in watched]

        self.multiplier = rate_multiplier(plateau, values(plateau.metric)) if plateau else 1.0
        self.stalled = stopping is not None and should_stop(stopping, values(stopping.metric))
        if stopping:
            metric = stopping.metric
        elif watched and "accuracy" in watched[0]:
            metric = "accuracy"
        else:
            metric = "loss"
        scored = [line for line in watched if metric in line]
        self.best = max(scored, key=lambda line: direction(metric) * line[metric])["step"] if scored else None


class WeightAverage:
    """Polyak averaging. It keeps only the snapshots of the weights that a coming evaluation will average."""

    def __init__(self, model: Model, settings: Polyak) -> None:
        self._model, self._settings = model, settings
        self.snapshots: dict[int, dict[str, np.ndarray]] = {}

    def snapshot_if_needed(self, is_due: Callable[[int], bool]) -> None:
        """Drops old snapshots, and takes one now if the mean will need it at a step for which `is_due` is true."""
        step, (size, every) = self._model.step, astuple(self._settings)
        self.snapshots = {at: values for at, values in self.snapshots.items() if at > step - size * every}
        if step not in self.snapshots and any(is_due(step + count * every) for count in range(size)):
            self.snapshots[step] = dict(self._model.parameters)

    def mean(self) -> dict[str, np.ndarray] | None:
        """Returns the mean weights for the current step, or None if no snapshot was taken at this step."""
        step, every = self._model.step, self._settings.every
        if step not in self.snapshots:
            return None
        chosen = [values for at, values in sorted(self.snapshots.items()) if (step - at) % every == 0]
        totals = {name: sum(each[name].astype(np.float64) for each in chosen) for name in chosen[0]}
        return {name: np.asarray(total / len(chosen), np.float32) for name, total in totals.items()}

    @contextlib.contextmanager
    def swapped_in(self) -> Iterator[None]:
        """Gives the model the mean weights inside the `with` block, and its live weights again afterwards."""
        live = dict(self._model.parameters)
        self._model.load_weights(self.mean() or live)
        try:
            yield
        finally:
            self._model.load_weights(live)
