"""Averages of a run's weights, which evaluations and the final model use in place of the live ones."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import astuple

import numpy as np

from flowlayers.model.training_model import TrainingModel
from flowlayers.optim.policies import EMA, Polyak

Weights = dict[str, np.ndarray]


class SnapshotAverage:
    """Polyak averaging. It keeps only the snapshots of the weights that a coming evaluation will average."""

    def __init__(self, model: TrainingModel, settings: Polyak) -> None:
        self._model, self._settings = model, settings
        self.snapshots: dict[int, Weights] = {}

    def after_update(self) -> None:
        """Does nothing, since whether a snapshot is needed depends on whether the run ends here."""

    def snapshot_if_needed(self, is_due: Callable[[int], bool]) -> None:
        """Drops old snapshots, and takes one now if the mean will need it at a step for which `is_due` is true."""
        step, (size, every) = self._model.step, astuple(self._settings)
        self.snapshots = {at: values for at, values in self.snapshots.items() if at > step - size * every}
        if step not in self.snapshots and any(is_due(step + count * every) for count in range(size)):
            self.snapshots[step] = dict(self._model.parameters)

    def mean(self) -> Weights | None:
        """Returns the mean weights for the current step, or None if no snapshot was taken at this step."""
        step, every = self._model.step, self._settings.every
        if step not in self.snapshots:
            return None
        chosen = [values for at, values in sorted(self.snapshots.items()) if (step - at) % every == 0]
        totals = {name: sum(each[name].astype(np.float64) for each in chosen) for name in chosen[0]}
        return {name: np.asarray(total / len(chosen), np.float32) for name, total in totals.items()}


class MovingAverage:
    """An exponential moving average. It lies on the device beside the optimizer's state, and is saved with that."""

    def __init__(self, model: TrainingModel, settings: EMA) -> None:
        self._model, self._decay = model, settings.decay
        self.snapshots: dict[int, Weights] = {}

    def after_update(self) -> None:
        self._model.update_average(self._decay)

    def snapshot_if_needed(self, is_due: Callable[[int], bool]) -> None:
        """Does nothing, since the average is always up to date."""

    def mean(self) -> Weights | None:
        """Returns the average of each parameter that training changes, or None before the first update."""
        return self._model.averaged_parameters()


def average_for(model: TrainingModel, settings: Polyak | EMA | None) -> SnapshotAverage | MovingAverage | None:
    if settings is None:
        return None
    return MovingAverage(model, settings) if isinstance(settings, EMA) else SnapshotAverage(model, settings)
