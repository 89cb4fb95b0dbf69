"""A run's lines of metrics so far, and what follows from them. It needs no other state, so it resumes exactly."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING

from flowlayers.errors import SettingError
from flowlayers.optim.early_stopping import direction
from flowlayers.training.journal import Line

if TYPE_CHECKING:
    from flowlayers.training.job import Job


class History:
    def __init__(self, job: Job, lines: Sequence[Line]) -> None:
        self._job, self._phase = job, next(iter(job._evaluated), None)
        self.lines = list(lines)
        self._judge()

    def add(self, line: Line) -> None:
        self.lines.append(line)
        if line["phase"] == self._phase:
            self._judge()

    def at(self, step: int) -> list[Line]:
        """The lines of the latest step, `step`."""
        return list(itertools.takewhile(lambda line: line["step"] == step, reversed(self.lines)))[::-1]

    def _judge(self) -> None:
        """Sets the factor on the rate, whether the run has stalled, and the step of its best evaluation."""
        plateau, stopping = self._job.plateau, self._job.early_stopping
        watched = [line for line in self.lines if line["phase"] == self._phase]

        def values(metric: str) -> list[float]:
            if watched and metric not in watched[0]:
                known = ", ".join(key for key in watched[0] if key not in ("phase", "step", "seconds"))
                raise SettingError(f"Job: the net reports no {metric!r} to watch; it reports {known}")
            return [line[metric] for line in watched]

        self.multiplier = plateau._multiplier(values(plateau.metric)) if plateau else 1.0
        self.stalled = stopping is not None and stopping._is_due(values(stopping.metric))
        metric = stopping.metric if stopping else "accuracy" if watched and "accuracy" in watched[0] else "loss"
        judged = [line for line in watched if metric in line]
        self.best = max(judged, key=lambda line: direction(metric) * line[metric])["step"] if judged else None
