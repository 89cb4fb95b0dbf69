"""Reports a run's progress: to the job's callbacks, and on the screen as a bar or as plain lines."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from tqdm import tqdm

from flowlayers.console import echo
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


class _Bar(tqdm):
    monitor_interval = 0  # Its watcher thread would outlive the run.


class _Reading(NamedTuple):
    step: int
    clock: float
    waited: float
    """The seconds that training has waited for data so far."""


class Display:
    def __init__(self, step: int, steps: int, records_per_step: int, quiet: bool) -> None:
        self._steps, self._records, self.quiet = steps, records_per_step, quiet
        self._bar = _Bar(total=steps, initial=step, unit="step", disable=quiet or None, dynamic_ncols=True)
        self._metrics_text = ""
        self._first = self._at_last_line = self._latest = _Reading(step, time.perf_counter(), 0.0)
        self._warmed_up = False

    def say(self, text: str) -> None:
        if not self.quiet:
            echo(text)

    def advance(self, step: int, waited: float) -> None:
        """Counts a step. `waited` is the seconds that training has waited for data so far."""
        self._latest = _Reading(step, time.perf_counter(), waited)
        if not self._warmed_up:  # The first step compiles, so speeds are measured from its end.
            self._first = self._at_last_line = self._latest
            self._warmed_up = True
        if not self._bar.disable:
            self._bar.set_postfix_str(self._postfix(), refresh=False)
            self._bar.update()

    def show(self, phase: str, step: int, metrics: Mapping[str, float]) -> None:
        text = ", ".join(f"{key} {value:.4g}" for key, value in metrics.items())
        if phase != "train":
            self.say(f"step {step} {phase}: {text}")
        elif self._bar.disable:
            self.say(f"step {step} train: {text}{self._speed_text()}")
        else:
            self._metrics_text = text
            self._bar.set_postfix_str(self._postfix())
        if phase == "train":
            self._at_last_line = self._latest

    def close(self) -> None:
        self._bar.close()

    def _postfix(self) -> str:
        return ", ".join(filter(None, [self._metrics_text, self._waiting_text()]))

    def _waiting_text(self) -> str:
        """Describes the share of the time since the last training line that was spent waiting for data."""
        if self._latest.step == self._at_last_line.step:
            return ""
        now, then = self._latest, self._at_last_line
        return f"waiting for data {min(1, (now.waited - then.waited) / (now.clock - then.clock)):.0%}"

    def _speed_text(self) -> str:
        if not self._waiting_text():
            return ""
        now, then, first = self._latest, self._at_last_line, self._first
        rate = self._records * (now.step - then.step) / (now.clock - then.clock)
        left = tqdm.format_interval((self._steps - now.step) * (now.clock - first.clock) / (now.step - first.step))
        decimals = 1 if rate < 100 else 0
        return f"; {rate:,.{decimals}f} records/s, {left} left, {self._waiting_text()}"
