"""When a run saves."""

from __future__ import annotations

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from flowlayers.errors import ModelFileError
from flowlayers.net.ranks import Ranks
from flowlayers.training import checkpoints
from flowlayers.training.folder import checkpoints_in, write_details
from flowlayers.training.standing import Standing

INTERVAL_SECONDS = 60.0

PATIENCE = 20
"""By the clock, a run trains at least this many times as long as its last save took."""


def spoilt(weights: Mapping[str, np.ndarray]) -> list[str]:
    """The names of those that are not finite."""
    return [name for name, values in weights.items() if not np.isfinite(values).all()]


class Saver:
    """Every rank calls it, and the leading one writes to `folder`."""

    def __init__(self, folder: Path, ranks: Ranks, every: int | None, keep: int) -> None:
        self._folder, self._ranks, self._every, self._keep = folder, ranks, every, keep
        self._next = time.monotonic() + INTERVAL_SECONDS

    def is_due(self, step: int) -> bool:
        return time.monotonic() > self._next if self._every is None else step > 0 and step % self._every == 0

    def save(self, standing: Standing, details: Mapping[str, Any]) -> None:
        start, checkpoint = time.monotonic(), standing.checkpoint()
        # The next step, or the end, will name such a fault. Saved, it would be what the run resumed from.
        if self._ranks.leads and not spoilt(checkpoint.parameters):
            try:
                write_details(self._folder, details)
                checkpoints.save(self._folder, checkpoint, self._keep, best=standing.history.best == checkpoint.step)
            except ModelFileError as error:
                raise ModelFileError(f"{error}; {self.advice()}") from error
        self._ranks.gather(None)  # No rank may end before the file is whole.
        self._next = time.monotonic() + max(INTERVAL_SECONDS, PATIENCE * (time.monotonic() - start))

    def advice(self) -> str:
        latest = checkpoints_in(self._folder)[:1]
        return f"--resume goes on from {latest[0]}" if latest else "no checkpoint has been saved"
