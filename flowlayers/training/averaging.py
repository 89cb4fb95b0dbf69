"""Polyak averaging."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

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
        self._ring: collections.deque[dict[str, np.ndarray]] = collections.deque(maxlen=settings.size)

    def consider(self, steps_to_use: int) -> None:
        """Takes a snapshot if the next mean, which is due in so many steps, wants this one."""
        count, rest = divmod(steps_to_use, self._settings.every)
        if rest == 0 and count < self._settings.size:
            self._ring.append(dict(self._model.parameters))

    def adopt(self) -> None:
        for name in self._model.parameters:
            self._model.parameters[name] = sum(each[name].astype(np.float64) for each in self._ring) / len(self._ring)

    @contextlib.contextmanager
    def adopted(self) -> Iterator[None]:
        live = dict(self._model.parameters)
        self.adopt()
        try:
            yield
        finally:
            self._model.load_weights(live)
