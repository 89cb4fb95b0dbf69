"""The training loop of a job, on one rank."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

from flowlayers.errors import DataError
from flowlayers.model.reviews import merged
from flowlayers.optim.optimizers import Optimizer, rate_at
from flowlayers.optim.schedules import with_total_steps
from flowlayers.stream import Batch, Batches
from flowlayers.training.checkpoints import Saver
from flowlayers.training.hooks import Hooks
from flowlayers.training.job_settings import evaluation_streams, phases_due, total_steps
from flowlayers.training.progress import Callback, Display, run_callbacks
from flowlayers.training.run_folder import Line
from flowlayers.training.run_state import RunState
from flowlayers.training.signals import Signals, exception_for


class _EvaluationInterrupted(Exception):
    """A signal arrived during an evaluation."""


class Loop:
    """Trains from a run's current state to its end. It runs on the caller's thread, which holds the CUDA context."""

    def __init__(
        self,
        state: RunState,
        batches: Batches,
        hooks: Hooks,
        *,
        saver: Saver | None,
        display: Display,
        sinks: Sequence[Callable[[Line], None]],
        callbacks: Sequence[Callback],
        workers: int | None,
    ) -> None:
        job, self._hooks = state.job, hooks
        self._job, self._state, self._batches, self._saver = job, state, batches, saver
        self._display, self._sinks, self._callbacks, self._workers = display, sinks, callbacks, workers
        self._model, self._history, self._ranks = state.model, state.history, state.model.ranks
        self._evaluations, self._steps = evaluation_streams(job), total_steps(job)
        self._signals = Signals(display.quiet)
        self._base_optimizer = replace(job.optimizer, schedule=with_total_steps(job.optimizer.schedule, self._steps))
        self._optimizer: Optimizer = self._base_optimizer
        self._shapes: dict[str, list[int]] = {}
        self._waited = 0.0
        self._resumed_at = None if state.position is None else self._progress()

    def run(self) -> None:
        with self._signals.caught() if self._saver else contextlib.nullcontext():
            self._restart_clock()
            while not self._conclude_step():
                if self._model.step == 0:
                    self._state.seconds = 0.0
                    self._restart_clock()
                self._step()

    def _progress(self) -> tuple[int, int, bool]:
        """Returns a value that changes whenever there is something new to save."""
        return self._model.step, len(self._history.lines), self._state.concluded

    def _restart_clock(self) -> None:
        self._start = time.perf_counter() - self._state.seconds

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
        if self._optimizer.rate != (rate := self._base_optimizer.rate * self._history.multiplier):
            self._optimizer = replace(self._base_optimizer, rate=rate)
        model.update(self._optimizer)
        if self._state.average:
            self._state.average.after_update()
        self._state.rate = rate_at(self._optimizer, model.step - 1)
        self._state.concluded = False
        self._display.advance(model.step, self._waited)

    def _conclude_step(self) -> bool:
        """Logs, evaluates, runs callbacks and saves after the latest update. Returns whether the run has ended.

        Work that the restored state shows as done is skipped, so a run can be stopped and resumed at any point in here.
        """
        state, step = self._state, self._model.step
        finished = step == self._steps
        with contextlib.suppress(_EvaluationInterrupted):
            self._report(finished)
            if self._history.stalled and not finished:
                self._display.say(f"stopping early: the best evaluation is still that of step {self._history.best}")
                finished = True
                self._report(last=True)
            if self._callbacks and step and not state.concluded:
                lines = self._history.at(step)
                if run_callbacks(self._callbacks, self._model, self._steps, lines) and not finished:
                    state.concluded = finished = True
                    self._report(last=True)
            state.concluded = True
        if self._saver is None:
            return finished
        signals, due = zip(*self._ranks.gather((self._signals.received, self._saver.is_due(step))), strict=True)
        # A resumed run does not write the same checkpoint again, so it starts even on a full disk. The exception is
        # the best step, whose copy in best.safetensors may not have been written.
        is_new = self._progress() != self._resumed_at
        if (is_new and (finished or any(signals) or due[0])) or self._history.best == step:
            state.seconds, state.position = time.perf_counter() - self._start, self._batches.position
            self._saver.save(self._details())
        if any(signals):
            self._display.say(f"stopped after step {step}; {self._saver.resume_hint()}")
            raise exception_for(max(signals), self._ranks.leads)
        return finished

    def _report(self, last: bool) -> None:
        """Logs the training metrics and runs the evaluations that are due at this step, unless already logged."""
        job, state, step = self._job, self._state, self._model.step
        written = {line["phase"] for line in self._history.at(step)}
        # A run that takes over from a foreign one has no metrics at its first step.
        is_due = step and (last or step % job.log_every == 0) and "train" not in written
        if is_due and (metrics := self._model.take_metrics()):
            self._record("train", metrics, rate=state.rate)
        if state.average and step:
            state.average.snapshot_if_needed(
                lambda at: (last and at == step) or at == self._steps or bool(phases_due(job, at))
            )
        phases = self._evaluations if last else phases_due(job, step)
        if not (due := [phase for phase in phases if phase not in written]):
            return
        watched = next(iter(self._evaluations))
        with self._model.using(state.average.mean() if state.average else None):
            for phase in due:
                if self._hooks.keeps_best and phase != watched and self._history.best not in (step, None):
                    self._display.say(f"{phase}: on the best weights, which are those of step {self._history.best}")
                with self._model.using(None if phase == watched else state.best_weights):
                    self._evaluate(phase)
                if self._hooks.keeps_best and phase == watched and self._history.best == step:
                    state.best_weights = self._model.changing_parameters()

    def _evaluate(self, phase: str) -> None:
        model, streams = self._model, self._evaluations
        is_reported = phase == ("test" if "test" in streams else next(iter(streams)))
        is_reviewed = self._hooks.logs_reviews or (self._saver and is_reported)
        review = self._hooks.review(model, phase) if is_reviewed else None
        stream, epoch = streams[phase], 0
        if stream.source.settings.epoch_size:  # Each evaluation carries on where the last one ended.
            epoch = sum(line["phase"] == phase for line in self._history.lines)
        with model.device_stream(stream.for_evaluation()).epoch(epoch, workers=self._workers) as batches:
            metrics = model.evaluate_and_review(self._until_signal(batches), phase, review)
        if review:
            findings = merged(self._ranks.gather(review.findings))
            if self._hooks.logs_reviews:
                metrics |= findings.metrics()
            if is_reported:
                self._state.details["review"] = {"phase": phase, "step": model.step, **findings.to_json()}
        self._record(phase, metrics)

    def _until_signal(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        """Yields the batches of which any rank has records. Raises on all ranks once one of them has had a signal."""
        for batch in batches:
            records, signals = zip(*self._ranks.gather((len(batch.records), self._signals.received)), strict=True)
            if any(signals):
                raise _EvaluationInterrupted
            if any(records):
                yield batch

    def _record(self, phase: str, metrics: Mapping[str, float], **more: float) -> None:
        seconds = round(time.perf_counter() - self._start, 4)
        line = {"phase": phase, "step": self._model.step, **metrics, **more, "seconds": seconds}
        for sink in self._sinks:
            sink(line)
        self._display.show(phase, self._model.step, metrics)
        self._history.add(line)

    def _details(self) -> dict[str, Any]:
        """Returns the contents of run.json. A resumed run keeps its checkpoint's until it has taken a step."""
        details = self._state.details
        if self._shapes or "stages" not in details:
            outer = self._state.outer
            shapes = {name: list(each.shape) for name, each in outer.net.inputs.items()} if outer else self._shapes
            details |= {
                "device": str(self._model.device),
                "ranks": self._ranks.size,
                "batch": {name: [self._job.train.batch_size, *shape] for name, shape in shapes.items()},
                "stages": list(map(asdict, self._batches.statistics())),
                "diagnosis": self._batches.diagnosis(),
            }
        return {"review": None, **details, "steps": self._steps}
