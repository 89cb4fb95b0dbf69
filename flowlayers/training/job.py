"""A whole training run: streams in, metrics and a model out."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, replace
from pathlib import Path
from typing import Any

from flowlayers.errors import DataError, NetError, SettingError
from flowlayers.layers.checks import is_whole
from flowlayers.layers.loss.loss import Loss
from flowlayers.net.algorithms import Algorithm, ContrastiveDivergence
from flowlayers.net.description import describe
from flowlayers.net.net import Net
from flowlayers.net.recording import nodes_for
from flowlayers.stream import Batch, Prefetch, Stream
from flowlayers.training.averaging import Polyak, Snapshots
from flowlayers.training.journal import MODEL_FILE, Journal, check_free, open_journal
from flowlayers.training.model import Model
from flowlayers.training.optimizers import Optimizer
from flowlayers.training.plateau import Plateau
from flowlayers.training.schedules import spanning


@dataclass(frozen=True)
class Job:
    """Trains `net` on `train` for `steps` updates, or for `epochs`.

    `validation` and `test` are each evaluated in full every `test_every` steps and at the end, as are further streams
    in `evaluations`, whose keys name their phases. An update averages the gradients of `accumulate` batches. `weights`
    is a file or a mapping to start from; with `partial`, what does not fit is reported and skipped.

    `evaluate_at` gives a phase its own steps in place of `test_every`; 0 is before the first update. A stream with an
    `epoch_size` is evaluated on that many records at a time, carrying on where it left off. `after_step` is called
    with the model after each update and its evaluations, as for saving it now and then.
    """

    net: Net
    _: KW_ONLY
    train: Stream
    optimizer: Optimizer
    steps: int | None = None
    epochs: int | None = None
    test: Stream | None = None
    validation: Stream | None = None
    evaluations: Mapping[str, Stream] | None = None
    test_every: int | None = None
    log_every: int = 100
    seed: int = 0
    accumulate: int = 1
    algorithm: Algorithm | None = None
    average: Polyak | None = None
    plateau: Plateau | None = None
    weights: str | os.PathLike[str] | Mapping[str, Any] | None = None
    partial: bool = False
    evaluate_at: Mapping[str, Container[int]] | None = None
    after_step: Callable[[Model], None] | None = None

    def __post_init__(self) -> None:
        if (self.steps is None) == (self.epochs is None):
            raise SettingError("Job: takes either steps or epochs")
        for name in ("steps", "epochs", "test_every", "log_every", "accumulate"):
            if (value := getattr(self, name)) is not None and not (is_whole(value) and value >= 1):
                raise SettingError(f"Job: {name} must be a whole number from 1 up, but is {value!r}")
        if not isinstance(self.optimizer, Optimizer):
            raise SettingError(f"Job: optimizer must be one such as fl.optim.SGD(0.01), but is {self.optimizer!r}")
        if "train" in self._evaluated:
            raise SettingError("Job: 'train' cannot name an evaluation")
        for name, stream in {"train": self.train, **self._evaluated}.items():
            if not isinstance(stream, Stream):
                raise SettingError(f"Job: {name} must be a stream, such as fl.data.Lmdb(...) | fl.parsers.Image()")
        if unknown := set(self.evaluate_at or ()) - set(self._evaluated):
            raise SettingError(f"Job: evaluate_at names {', '.join(sorted(unknown))}, for which there is no stream")
        if self.plateau and not (self.test_every and self._evaluated):
            raise SettingError("Job: plateau needs a validation or test stream, and test_every")

    def run(
        self,
        out: str | os.PathLike[str] | None = None,
        *,
        device: str = "auto",
        threads: int | None = None,
        overwrite: bool = False,
        quiet: bool = False,
    ) -> Model:
        """Trains a new model. The folder `out` gets metrics.jsonl as it goes, and model.safetensors at the end."""
        folder = None if out is None else Path(out)
        if folder is not None:
            check_free(folder, overwrite)
        model = Model(self.net, device=device, threads=threads, seed=self.seed, algorithm=self.algorithm)
        nodes = nodes_for(self.net, "train", self.net.outputs)
        if not isinstance(self.algorithm, ContrastiveDivergence) and not any(isinstance(n.layer, Loss) for n in nodes):
            raise NetError("Job: the net has no loss to train on; end it in a layer such as SoftmaxLoss")
        if folder is not None:
            describe(self.net)  # A net that cannot be saved should say so before it is trained.
        model.preprocessing = next(iter(self._evaluated.values()), self.train).preprocessing()
        model.classes = None if self.train.classes is None else list(self.train.classes)
        report = None if self.weights is None else model.load_weights(self.weights, partial=self.partial)
        steps = self.steps or max(1, (self.epochs or 0) * self.train.steps_per_epoch // self.accumulate)
        with open_journal(folder, steps, quiet) as journal:
            journal.say(f"training on {model.device}" + (f"; {report}" if report else ""))
            # The compute stage runs on the caller's thread, where Ctrl-C arrives and a CUDA context lives.
            with feeding(model, self.train).run(epochs=None, workers=threads) as batches:
                self._train(model, iter(batches), steps, journal, threads)
        if folder is not None:
            model.save(folder / MODEL_FILE)
        return model

    @property
    def _evaluated(self) -> dict[str, Stream]:
        streams = {"validation": self.validation, "test": self.test, **(self.evaluations or {})}
        return {phase: stream for phase, stream in streams.items() if stream is not None}

    def _train(self, model: Model, batches: Iterator[Batch], steps: int, journal: Journal, workers: int | None) -> None:
        optimizer = planned = replace(self.optimizer, schedule=spanning(self.optimizer.schedule, steps))
        snapshots = Snapshots(model, self.average) if self.average else None
        journal.start_clock()
        self._evaluate(model, journal, workers, self._due(0, steps))
        journal.start_clock()
        for step in range(1, steps + 1):
            for _ in range(self.accumulate):
                if (batch := next(batches, None)) is None:
                    raise DataError(f"the training stream ended at step {step} of {steps}")
                model.learn(batch)
            model.update(optimizer)
            journal.advance()
            if step % self.log_every == 0 or step == steps:
                rate = optimizer.rate * (optimizer.schedule(step - 1) if optimizer.schedule else 1)
                journal.record("train", step, model.take_metrics(), rate=rate)
            if snapshots:
                snapshots.consider(lambda at: at == steps or bool(self._due(at, steps)))
            if due := self._due(step, steps):
                with snapshots.adopted() if snapshots else contextlib.nullcontext():
                    self._evaluate(model, journal, workers, due)
                optimizer = replace(planned, rate=planned.rate * self._plateau_multiplier(journal))
            if self.after_step:
                self.after_step(model)
        if snapshots:
            snapshots.adopt()

    def _due(self, step: int, steps: int) -> list[str]:
        """The phases to evaluate after `step` of `steps`."""
        own, regular = self.evaluate_at or {}, step > 0 and step % (self.test_every or steps) == 0
        return [
            phase for phase in self._evaluated if step == steps or (step in own[phase] if phase in own else regular)
        ]

    def _evaluate(self, model: Model, journal: Journal, workers: int | None, phases: list[str]) -> None:
        for phase in phases:
            stream = self._evaluated[phase].for_evaluation()
            epoch = sum(line["phase"] == phase for line in journal.lines) if stream.source.settings.epoch_size else 0
            with feeding(model, stream).epoch(epoch, workers=workers) as batches:
                journal.record(phase, model.step, model.evaluate(batches, phase=phase))

    def _plateau_multiplier(self, journal: Journal) -> float:
        if self.plateau is None:
            return 1.0
        lines = [line for line in journal.lines if line["phase"] == next(iter(self._evaluated))]
        if lines and self.plateau.metric not in lines[0]:
            raise SettingError(f"Plateau: the net reports no {self.plateau.metric!r}")
        return self.plateau.multiplier([line[self.plateau.metric] for line in lines])


def feeding(model: Model, stream: Stream) -> Stream:
    """The stream with the model's device handed to its Prefetch, so that copies overlap the computing."""
    prefetch = stream.prefetch or Prefetch()
    upload = prefetch.upload or model.device.uploader(model.net.inputs, prefetch.depth)
    return replace(stream, prefetch=replace(prefetch, upload=upload)) if upload else stream
