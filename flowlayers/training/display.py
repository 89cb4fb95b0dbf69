"""Shows a run's progress: as a bar on a terminal, and as plain lines anywhere else."""

from __future__ import annotations

import time
from collections.abc import Mapping
from typing import NamedTuple

from tqdm import tqdm

from flowlayers.telling import tell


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
            tell(text)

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
