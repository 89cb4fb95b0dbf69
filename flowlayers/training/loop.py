"""The compute stage: the loop of a job on one rank."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any

from flowlayers.errors import DataError
from flowlayers.model.review import Review
from flowlayers.optim.optimizers import Optimizer, rate_at
from flowlayers.optim.schedules import spanning
from flowlayers.stream import Batches
from flowlayers.training.callbacks import Callback, call_back
from flowlayers.training.display import Display
from flowlayers.training.evaluating import CutShort, evaluate
from flowlayers.training.journal import Line
from flowlayers.training.saving import Saver
from flowlayers.training.signals import Signals, stop_for
from flowlayers.training.standing import Standing

if TYPE_CHECKING:
    from flowlayers.training.job import Job


class Loop:
    """Takes a run from where it stands to its end. It runs on the caller's thread, where a CUDA context lives."""

    def __init__(
        self,
        job: Job,
        standing: Standing,
        batches: Batches,
        *,
        saver: Saver | None,
        display: Display,
        sinks: Sequence[Callable[[Line], None]],
        callbacks: Sequence[Callback],
        workers: int | None,
    ) -> None:
        self._job, self._standing, self._batches, self._saver = job, standing, batches, saver
        self._display, self._sinks, self._callbacks, self._workers = display, sinks, callbacks, workers
        self._model, self._history, self._ranks = standing.model, standing.history, standing.model._store.ranks
        self._steps, self._signals = job._steps, Signals(display.quiet)
        self._planned = replace(job.optimizer, schedule=spanning(job.optimizer.schedule, self._steps))
        self._optimizer: Optimizer = self._planned
        self._shapes: dict[str, list[int]] = {}
        self._waited = 0.0
        self._resumed_at = None if standing.position is None else self._mark()

    def run(self) -> None:
        with self._signals.caught() if self._saver else contextlib.nullcontext():
            self._restart_clock()
            while not self._conclude():
                if self._model.step == 0:
                    self._standing.seconds = 0.0
                    self._restart_clock()
                self._step()

    def _mark(self) -> tuple[int, int, bool]:
        return self._model.step, len(self._history.lines), self._standing.concluded

    def _restart_clock(self) -> None:
        self._start = time.perf_counter() - self._standing.seconds

    def _step(self) -> None:
        model = self._model
        for _ in range(self._job.accumulate):
            start, batch = time.perf_counter(), next(self._batches, None)
            self._waited += time.perf_counter() - start
            if batch is None:
                raise DataError(f"the training stream ended at step {model.step + 1} of {self._steps}")
            model.learn(batch)
            self._shapes = self._shapes or {
                name: list(batch[name].shape[1:]) for name in model.net.inputs if name in batch
            }
        if self._optimizer.rate != (rate := self._planned.rate * self._history.multiplier):
            self._optimizer = replace(self._planned, rate=rate)
        model.update(self._optimizer)
        self._standing.rate = rate_at(self._optimizer, model.step - 1)
        self._standing.concluded = False
        self._display.advance(model.step, self._waited)

    def _conclude(self) -> bool:
        """Does what is left to do after the model's latest update, and says whether the run is over.

        What a checkpoint shows as done is not done again, so a run may be stopped and resumed anywhere in here.
        """
        standing, step = self._standing, self._model.step
        over = step == self._steps
        with contextlib.suppress(CutShort):
            self._report(over)
            if self._history.stalled and not over:
                self._display.say(f"stopping early: the best evaluation is still that of step {self._history.best}")
                self._report(over := True)
            if self._callbacks and step and not standing.concluded:
                lines = self._history.at(step)
                if call_back(self._callbacks, self._model, self._ranks, self._steps, lines) and not over:
                    standing.concluded = True
                    self._report(over := True)
            standing.concluded = True
        if self._saver is None:
            return over
        signals, timely = zip(*self._ranks.gather((self._signals.received, self._saver.is_due(step))), strict=True)
        # Resuming needs no room on the disk, unless the copy of the best may have been cut short.
        is_new = self._mark() != self._resumed_at
        if (is_new and (over or any(signals) or timely[0])) or self._history.best == step:
            standing.seconds, standing.position = time.perf_counter() - self._start, self._batches.position
            self._saver.save(standing, self._details())
        if any(signals):
            self._display.say(f"stopped after step {step}; {self._saver.advice()}")
            raise stop_for(max(signals), self._ranks.leads)
        return over

    def _report(self, last: bool) -> None:
        """Writes the lines that are due at this step and not yet there."""
        job, standing, step = self._job, self._standing, self._model.step
        written = {line["phase"] for line in self._history.at(step)}
        if step and (last or step % job.log_every == 0) and "train" not in written:
            self._record("train", self._model.take_metrics(), rate=standing.rate)
        if standing.snapshots and step:
            standing.snapshots.consider(lambda at: (last and at == step) or at == self._steps or bool(job._due(at)))
        if due := [phase for phase in (job._evaluated if last else job._due(step)) if phase not in written]:
            with standing.snapshots.adopted() if standing.snapshots else contextlib.nullcontext():
                for phase in due:
                    self._evaluate(phase)

    def _evaluate(self, phase: str) -> None:
        streams = self._job._evaluated
        reviewed = self._saver is not None and phase == ("test" if "test" in streams else next(iter(streams)))
        review = Review.of(self._model, phase) if reviewed else None
        turn = sum(line["phase"] == phase for line in self._history.lines)
        metrics = evaluate(
            self._model, streams[phase], phase, turn, self._workers, review, lambda: bool(self._signals.received)
        )
        if review:
            found = Review.merged(self._ranks.gather(review)).to_json()
            self._standing.details["review"] = {"phase": phase, "step": self._model.step, **found}
        self._record(phase, metrics)

    def _record(self, phase: str, metrics: Mapping[str, float], **more: float) -> None:
        seconds = round(time.perf_counter() - self._start, 4)
        line = {"phase": phase, "step": self._model.step, **metrics, **more, "seconds": seconds}
        for sink in self._sinks:
            sink(line)
        self._display.show(phase, self._model.step, metrics)
        self._history.add(line)

    def _details(self) -> dict[str, Any]:
        """For the report. Those of the checkpoint stay until a step has been taken."""
        details = self._standing.details
        if self._shapes or "stages" not in details:
            details |= {
                "device": str(self._model.device),
                "ranks": self._ranks.size,
                "batch": {name: [self._job.train.batch_size, *shape] for name, shape in self._shapes.items()},
                "stages": list(map(asdict, self._batches.statistics())),
                "diagnosis": self._batches.diagnosis(),
            }
        return {"review": None, **details, "steps": self._steps}
