"""Polyak averaging."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import astuple

import numpy as np

from flowlayers.model.model import Model
from flowlayers.optim.polyak import Polyak


class Snapshots:
    def __init__(self, model: Model, settings: Polyak) -> None:
        self._model, self._settings = model, settings
        self.taken: dict[int, dict[str, np.ndarray]] = {}

    def consider(self, is_due: Callable[[int], bool]) -> None:
        """Takes a snapshot if the mean at some step that `is_due` will want this one."""
        step, (size, every) = self._model.step, astuple(self._settings)
        self.taken = {at: values for at, values in self.taken.items() if at > step - size * every}
        if step not in self.taken and any(is_due(step + count * every) for count in range(size)):
            self.taken[step] = dict(self._model.parameters)

    def mean(self) -> dict[str, np.ndarray] | None:
        """The mean for the model's step, if it was prepared for."""
        step, every = self._model.step, self._settings.every
        if step not in self.taken:
            return None
        chosen = [values for at, values in sorted(self.taken.items()) if (step - at) % every == 0]
        totals = {name: sum(each[name].astype(np.float64) for each in chosen) for name in chosen[0]}
        return {name: np.asarray(total / len(chosen), np.float32) for name, total in totals.items()}

    @contextlib.contextmanager
    def adopted(self) -> Iterator[None]:
        live = dict(self._model.parameters)
        self._model.load_weights(self.mean() or live)
        try:
            yield
        finally:
            self._model.load_weights(live)
