"""Polyak averaging."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import astuple, dataclass

import numpy as np

from flowlayers.errors import SettingError
from flowlayers.layers.checks import is_whole
from flowlayers.training.model import Model


@dataclass(frozen=True)
class Polyak:
    """Evaluations and the final model use the mean of the last `size` sets of weights, taken `every` steps apart.

    Training itself goes on from the live weights.
    """

    size: int
    every: int = 1

    def __post_init__(self) -> None:
        if not all(is_whole(number) and number >= 1 for number in (self.size, self.every)):
            raise SettingError(f"Polyak: size and every must be whole numbers from 1 up, not {self.size}, {self.every}")


class Snapshots:
    def __init__(self, model: Model, settings: Polyak) -> None:
        self._model, self._settings = model, settings
        self._taken: dict[int, dict[str, np.ndarray]] = {}

    def consider(self, is_due: Callable[[int], bool]) -> None:
        """Takes a snapshot if the mean at some step that `is_due` will want this one."""
        step, (size, every) = self._model.step, astuple(self._settings)
        self._taken = {at: values for at, values in self._taken.items() if at > step - size * every}
        if any(is_due(step + count * every) for count in range(size)):
            self._taken[step] = dict(self._model.parameters)

    def adopt(self) -> None:
        chosen = [values for at, values in self._taken.items() if (self._model.step - at) % self._settings.every == 0]
        for name in self._model.parameters:
            self._model.parameters[name] = sum(each[name].astype(np.float64) for each in chosen) / len(chosen)

    @contextlib.contextmanager
    def adopted(self) -> Iterator[None]:
        live = dict(self._model.parameters)
        self.adopt()
        try:
            yield
        finally:
            self._model.load_weights(live)
