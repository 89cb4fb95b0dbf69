"""The state of a run in progress: its model, its history of metrics, and its weight average."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from flowlayers.errors import SettingError
from flowlayers.model.model import Model
from flowlayers.model.training_model import TrainingModel
from flowlayers.optim.policies import direction, rate_multiplier, should_stop
from flowlayers.training.averaging import Weights, average_for
from flowlayers.training.job_settings import JobSettings, evaluation_streams
from flowlayers.training.run_folder import Line


class RunState:
    """Everything that a checkpoint saves: the model, the metrics so far, and the place in the training stream."""

    def __init__(self, job: JobSettings, model: TrainingModel, outer: Model | None = None) -> None:
        self.job, self.model = job, model
        self.outer = outer
        """If `model` is only the head of a net whose other layers are frozen: that whole net, which is saved."""
        self.history = History(job, [])
        self.average = average_for(model, job.average)
        self.best_weights: Weights | None = None
        """The changing weights of the best evaluation, in a run that ends with those."""
        self.position: dict[str, Any] | None = None
        self.seconds = self.rate = 0.0
        self.concluded = False
        """Whether the latest step's evaluations and callbacks are done."""
        self.details: dict[str, Any] = {}
        """The contents of run.json."""

    def weights(self) -> Weights:
        """Returns the weights that an evaluation of this step uses: their average if there is one, or the live ones."""
        return {**self.model.parameters, **((self.average and self.average.mean()) or {})}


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
