"""A job's callbacks, and the `Progress` that they are given."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from flowlayers.model.model import Model
from flowlayers.model.training_model import TrainingModel


class _Requests:
    """Records what one step's callbacks ask for on rank 0: the whole model, or a stop."""

    def __init__(self, model: TrainingModel) -> None:
        self._model = model
        self._whole: Model | None = None
        self._version = 0
        self.stop = False

    def whole_model(self) -> Model:
        if self._whole is None:
            self._model.ranks.gather(None)  # This tells the other ranks to send their parts.
            self._whole = self._model.whole()
            self._version = TrainingModel.view(self._whole).version
        return self._whole

    def changed_parameters(self) -> dict[str, Any] | None:
        """Returns the parameters if the callbacks were given a copy of the model, and changed it."""
        if self._whole is None or self._model.ranks.size == 1:
            return None
        return dict(self._whole.parameters) if TrainingModel.view(self._whole).version != self._version else None


class Progress:
    """A run after `step` of its `steps` updates. `lines` are the lines that this step has added to its metrics."""

    def __init__(self, step: int, steps: int, lines: Sequence[Mapping[str, Any]], requests: _Requests) -> None:
        self.step, self.steps, self.lines = step, steps, lines
        self._requests = requests

    @property
    def model(self) -> Model:
        """The model with its live weights. Changes to its parameters carry on into training."""
        return self._requests.whole_model()

    def stop(self) -> None:
        """Ends the run after this step, as if it were the last."""
        self._requests.stop = True


Callback = Callable[[Progress], object]


def run_callbacks(
    callbacks: Sequence[Callback], model: TrainingModel, steps: int, lines: Sequence[Mapping[str, Any]]
) -> bool:
    """Runs the callbacks on rank 0, and returns on every rank whether one of them asked to stop.

    Meanwhile the other ranks wait for a message from rank 0. None asks for their parts of the model.
    """
    if model.ranks.leads:
        requests = _Requests(model)
        progress = Progress(model.step, steps, [dict(line) for line in lines], requests)
        for callback in callbacks:
            callback(progress)
        outcome: Any = model.ranks.gather((requests.stop, requests.changed_parameters()))[0]
    else:
        while (outcome := model.ranks.gather(None)[0]) is None:
            model.whole()
    stop, parameters = outcome
    if parameters:
        model.load_weights(parameters)
    return stop
