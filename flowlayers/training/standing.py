"""Where a run stands, and the way from there to a checkpoint and back."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING, Any

import numpy as np

from flowlayers.errors import SettingError
from flowlayers.model.description import rebuild
from flowlayers.model.model import Model
from flowlayers.training import identity, journal
from flowlayers.training.averaging import Snapshots
from flowlayers.training.checkpoints import Checkpoint
from flowlayers.training.history import History
from flowlayers.training.state import model_state, restore_state

if TYPE_CHECKING:
    from flowlayers.training.job import Job

_log = logging.getLogger("flowlayers")

_NOTED = ("position", "seconds", "rate", "concluded", "details")


class Standing:
    def __init__(self, job: Job, model: Model) -> None:
        self._job, self.model = job, model
        self.history = History(job, [])
        self.snapshots = Snapshots(model, job.average) if job.average else None
        self.position: dict[str, Any] | None = None
        self.seconds = self.rate = 0.0
        self.concluded = False
        """Whether the latest step's evaluations and callbacks are done."""
        self.details: dict[str, Any] = {}

    def weights(self) -> dict[str, np.ndarray]:
        """Those that an evaluation of this step sees: the live ones, or their average."""
        return (self.snapshots and self.snapshots.mean()) or dict(self.model.parameters)

    def checkpoint(self) -> Checkpoint:
        """All ranks take it together."""
        arrays, state = model_state(self.model)
        arrays["metrics"] = np.frombuffer(journal.as_bytes(self.history.lines), np.uint8)
        # With averaging, the file's own parameters may be a mean.
        for key, weights in [("live", self.model.parameters), *self.snapshots.taken.items()] if self.snapshots else []:
            arrays |= {f"weights:{key}:{name}": values for name, values in weights.items()}
        notes = {name: getattr(self, name) for name in _NOTED} | {"job": identity.steering(self._job), "model": state}
        return Checkpoint(self.weights(), self.model._header(), arrays, notes)

    def restore(self, checkpoint: Checkpoint) -> None:
        job, model, notes = self._job, self.model, checkpoint.notes
        identity.check_same_net(rebuild(checkpoint.header["net"]), model.net)
        if checkpoint.step > job._steps:
            raise SettingError(f"cannot resume: the run is at step {checkpoint.step}, past this job's {job._steps}")
        if model._store.ranks.leads and (changes := identity.differences(notes["job"], identity.steering(job))):
            _log.warning(f"resuming with other settings: {changes}")
        sets: dict[str, dict[str, np.ndarray]] = {}
        for key, values in checkpoint.arrays.items():
            if key.startswith("weights:"):
                _, which, name = key.split(":", 2)
                sets.setdefault(which, {})[name] = values
        model.load_weights(sets.pop("live", checkpoint.parameters))
        model.step = checkpoint.step
        restore_state(model, checkpoint.arrays, notes["model"])
        if self.snapshots:
            self.snapshots.taken = {int(step): weights for step, weights in sets.items()}
        self.history = History(job, journal.from_bytes(checkpoint.arrays["metrics"].tobytes()))
        vars(self).update({name: notes[name] for name in _NOTED})
