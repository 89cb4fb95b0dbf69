"""Measures where each stage's time goes: as totals, as a diagnosis of the bottleneck, and as a timeline."""

import json
import os
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from flowlayers.errors import SettingError

Wait = Literal["starved", "blocked"]
_NEGLIGIBLE = 0.05


@dataclass(frozen=True)
class StageTimes:
    """Seconds that the average worker of a stage was busy, starved of input, or blocked by a full output."""

    name: str
    workers: int
    busy: float
    starved: float
    blocked: float

    @property
    def busy_share(self) -> float:
        """The busy part of the time, from 0 to 1."""
        total = self.busy + self.starved + self.blocked
        return self.busy / total if total else 0.0


class StageTimer:
    """Times one stage. An idle worker's time counts towards whatever the stage last waited for."""

    def __init__(self, name: str, workers: int, advice: str, clock: Callable[[], float]) -> None:
        self.name, self.workers, self.advice, self.clock = name, workers, advice, clock
        self._seconds = {"busy": 0.0, "starved": 0.0, "blocked": 0.0}
        self._busy = 0
        self._wait: Wait | None = None
        self._since = 0.0
        self._lock = threading.Lock()

    def wait(self, reason: Wait | None) -> None:
        """Counts idle time as `reason` from now on. With None, idle time is not counted."""
        self._change(0, reason)

    def work(self, change: int) -> None:
        """Adds `change` to the number of busy workers."""
        self._change(change, self._wait)

    def times(self) -> StageTimes:
        """Returns the times up to now."""
        with self._lock:
            self._accumulate()
            return StageTimes(self.name, self.workers, **self._seconds)

    def _change(self, change: int, wait: Wait | None) -> None:
        with self._lock:
            self._accumulate()
            self._busy += change
            self._wait = wait

    def _accumulate(self) -> None:
        now = self.clock()
        share = (now - self._since) / self.workers
        self._since = now
        self._seconds["busy"] += share * self._busy
        if self._wait:
            self._seconds[self._wait] += share * (self.workers - self._busy)


def diagnose(timers: Sequence[StageTimer]) -> str:
    """Says in one sentence which stage limits the run, and what to change. The last timer is the caller's loop."""
    *stages, loop = (timer.times() for timer in timers)
    if loop.busy + loop.starved == 0:
        return "No batch has been used yet, so nothing can be said about speed."
    waited = 1 - loop.busy_share
    if waited < _NEGLIGIBLE:
        return f"Compute limits this run: it waited for data {waited:.0%} of the time, so {timers[-1].advice}."
    slowest, timer = max(zip(stages, timers, strict=False), key=lambda pair: pair[0].busy_share)
    return (
        f"{slowest.name} limits this run: it was busy {slowest.busy_share:.0%} of the time, and compute waited for"
        f" data {waited:.0%} of the time; {timer.advice}."
    )


class Trace:
    """Writes a timeline in the Chrome trace format, which Perfetto reads. Any thread may add a span.

    Each span is written as it ends, so that a long run keeps none in memory.
    """

    def __init__(self, path: str | os.PathLike[str], start: float) -> None:
        try:
            # Buffered text would be written a second time by a forked child.
            self._file = open(path, "w", buffering=1, encoding="utf-8")  # noqa: SIM115
        except OSError as error:
            raise SettingError(f"cannot write the trace {path}: {error.strerror}") from error
        self._start = start
        self._lanes: dict[str, int] = {}
        self._lock = threading.Lock()
        first = {"ph": "M", "pid": 0, "name": "process_name", "args": {"name": "flowlayers"}}
        self._file.write('{"traceEvents": [\n' + json.dumps(first))

    def add(self, stage: str, worker: int, start: float, end: float, **details: Any) -> None:
        """Records that a worker of `stage` was busy from `start` to `end`."""
        lane = f"{stage} {worker}"
        with self._lock:
            if lane not in self._lanes:
                self._lanes[lane] = len(self._lanes) + 1
                self._write(ph="M", tid=self._lanes[lane], name="thread_name", args={"name": lane})
            at, length = (start - self._start) * 1e6, (end - start) * 1e6
            self._write(ph="X", tid=self._lanes[lane], name=stage, ts=at, dur=length, args=details)

    def close(self) -> None:
        """Completes the file. Later spans are dropped."""
        with self._lock:
            if not self._file.closed:
                self._file.write("\n]}\n")
                self._file.close()

    def _write(self, **event: Any) -> None:
        if not self._file.closed:
            self._file.write(",\n" + json.dumps({"pid": 0, **event}))
