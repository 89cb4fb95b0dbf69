"""What a run shows: a bar on a terminal, and plain lines anywhere else."""

from __future__ import annotations

import time
from collections.abc import Mapping

from tqdm import tqdm

from flowlayers.console import echo


class _Bar(tqdm):
    monitor_interval = 0  # Its watcher thread would outlive the run.


class Display:
    def __init__(self, step: int, steps: int, records_per_step: int, quiet: bool) -> None:
        self._steps, self._records, self.quiet = steps, records_per_step, quiet
        self._bar = _Bar(total=steps, initial=step, unit="step", disable=quiet or None, dynamic_ncols=True)
        self._figures = ""
        self._mark: tuple[int, float, float] | None = None
        """The step, the time and the seconds waited at the last line."""
        self._first, self._start = step, time.perf_counter()

    def say(self, text: str) -> None:
        if not self.quiet:
            echo(text)

    def advance(self, step: int, waited: float) -> None:
        """`waited` is the seconds so far that training has waited for data."""
        now = time.perf_counter()
        if self._mark is None:  # The first step compiles, so it says nothing about the rest.
            self._mark, self._first, self._start = (step, now, waited), step, now
        self._now = step, now, waited
        if not self._bar.disable:
            self._bar.set_postfix_str(", ".join(filter(None, [self._figures, self._waiting()])), refresh=False)
            self._bar.update()

    def show(self, phase: str, step: int, metrics: Mapping[str, float]) -> None:
        figures = ", ".join(f"{key} {value:.4g}" for key, value in metrics.items())
        if phase != "train":
            self.say(f"step {step} {phase}: {figures}")
        elif self._bar.disable:
            self.say(f"step {step} train: {figures}{self._pace()}")
        else:
            self._figures = figures
            self._bar.set_postfix_str(", ".join(filter(None, [figures, self._waiting()])))
        if phase == "train" and self._mark:
            self._mark = self._now

    def close(self) -> None:
        self._bar.close()

    def _waiting(self) -> str:
        """Since the last line."""
        if self._mark is None or self._now[0] == self._mark[0]:
            return ""
        return f"waiting for data {min(1, (self._now[2] - self._mark[2]) / (self._now[1] - self._mark[1])):.0%}"

    def _pace(self) -> str:
        if not (self._mark and self._waiting()):
            return ""
        step, now, _ = self._now
        rate = self._records * (step - self._mark[0]) / (now - self._mark[1])
        left = tqdm.format_interval((self._steps - step) * (now - self._start) / (step - self._first))
        return f"; {rate:,.{int(rate < 100)}f} records/s, {left} left, {self._waiting()}"
