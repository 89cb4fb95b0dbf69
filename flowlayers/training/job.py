"""A whole training run: streams in, metrics and a model out."""

from __future__ import annotations

import os
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from pathlib import Path
from typing import Any

from flowlayers.checks import whole
from flowlayers.compiler.device import Device
from flowlayers.data.relabelling import relabelled
from flowlayers.data.source import Source
from flowlayers.distributed import mpi
from flowlayers.distributed.in_process import in_one_process
from flowlayers.errors import NetError, SettingError
from flowlayers.layers.loss import Loss
from flowlayers.model.model import Model
from flowlayers.model.net import Net
from flowlayers.net.algorithms import Algorithm, ContrastiveDivergence
from flowlayers.net.ranks import Ranks
from flowlayers.net.recording import nodes_for
from flowlayers.optim.early_stopping import EarlyStopping
from flowlayers.optim.optimizers import Optimizer
from flowlayers.optim.plateau import Plateau
from flowlayers.optim.polyak import Polyak
from flowlayers.stream import Stream
from flowlayers.training.callbacks import Callback
from flowlayers.training.journal import event_writer
from flowlayers.training.start import Options, run_on


@dataclass(frozen=True)
class Job:
    """Trains `net` on `train` for `steps` updates, or for `epochs`.

    `validation` and `test` are each evaluated in full every `test_every` steps and at the end, as are further streams
    in `evaluations`, whose keys name their phases. An update averages the gradients of `accumulate` batches. `weights`
    is a file or a mapping to start from; with `partial`, what does not fit is reported and skipped.

    `evaluate_at` gives a phase its own steps in place of `test_every`; 0 is before the first update. A stream with an
    `epoch_size` is evaluated on that many records at a time, carrying on where it left off. Each of the `callbacks`
    is called with a Progress after each update and its evaluations.

    A checkpoint is saved every `checkpoint_every` steps, or by default every minute. The last `keep_checkpoints` stay,
    and so does the best.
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
    early_stopping: EarlyStopping | None = None
    callbacks: Sequence[Callback] = ()
    checkpoint_every: int | None = None
    keep_checkpoints: int = 3

    def __post_init__(self) -> None:
        if (self.steps is None) == (self.epochs is None):
            raise SettingError("Job: takes either steps or epochs")
        optional = ("steps", "epochs", "test_every", "checkpoint_every")
        for name in (*optional, "log_every", "accumulate", "keep_checkpoints"):
            if getattr(self, name) is not None or name not in optional:
                object.__setattr__(self, name, whole(f"Job: {name}", getattr(self, name)))
        if not isinstance(self.callbacks, Sequence) or not all(map(callable, self.callbacks)):
            raise SettingError(f"Job: callbacks must be a list of functions, but is {self.callbacks!r}")
        if not isinstance(self.optimizer, Optimizer):
            raise SettingError(f"Job: optimizer must be one such as fl.optim.SGD(0.01), but is {self.optimizer!r}")
        if "train" in self._evaluated:
            raise SettingError("Job: 'train' cannot name an evaluation")
        for name, stream in {"train": self.train, **self._evaluated}.items():
            if not isinstance(stream, Stream):
                raise SettingError(f"Job: {name} must be a stream, such as fl.data.Lmdb(...) | fl.parsers.Image()")
        for name in ("validation", "test"):
            if (stream := getattr(self, name)) is not None:
                object.__setattr__(self, name, self._labelled_as_train(stream))
        if self.evaluations:
            streams = {name: self._labelled_as_train(stream) for name, stream in self.evaluations.items()}
            object.__setattr__(self, "evaluations", streams)
        if unknown := set(self.evaluate_at or ()) - set(self._evaluated):
            raise SettingError(f"Job: evaluate_at names {', '.join(sorted(unknown))}, for which there is no stream")
        for name, kind in (("plateau", Plateau), ("early_stopping", EarlyStopping), ("average", Polyak)):
            if not isinstance(value := getattr(self, name), kind | None):
                raise SettingError(f"Job: {name} must be an fl.optim.{kind.__name__}, but is {value!r}")
            if value and kind is not Polyak and not (self._evaluated and (self.test_every or self.evaluate_at)):
                raise SettingError(f"Job: {name} needs a validation or test stream, and test_every")

    def run(
        self,
        out: str | os.PathLike[str] | None = None,
        *,
        device: str = "auto",
        threads: int | None = None,
        precision: str = "float32",
        ranks: int | None = None,
        resume: bool = False,
        overwrite: bool = False,
        tensorboard: bool = False,
        quiet: bool = False,
    ) -> Model:
        """Trains a model. The folder `out` gets metrics and checkpoints as it goes, and the model at the end.

        With `resume`, the run in `out` goes on from its last checkpoint, or from the start if it has none. Ctrl-C and
        SIGTERM save before they take effect. Under mpiexec, all ranks train one model together, and each gets it whole.
        With `ranks`, this process instead plays that many ranks by itself. `precision` is as for a Model.
        """
        nodes = nodes_for(self.net, "train", self.net.outputs)
        if not isinstance(self.algorithm, ContrastiveDivergence) and not any(isinstance(n.layer, Loss) for n in nodes):
            raise NetError("Job: the net has no loss to train on; end it in a layer such as SoftmaxLoss")
        if out is None and (resume or tensorboard):
            raise SettingError(f"Job: {'resume' if resume else 'tensorboard'} needs the run's folder, as out")
        if tensorboard:
            event_writer()
        folder = None if out is None else Path(out)
        options = Options(folder, device, threads, precision, resume, overwrite, tensorboard, quiet)
        if ranks is not None and whole("ranks", ranks) > 1:
            return in_one_process(ranks, lambda member: run_on(member, self, options))[0]
        with mpi.ending_together(team := Ranks() if ranks else mpi.world()):
            return run_on(team, self, options)

    @property
    def _evaluated(self) -> dict[str, Stream]:
        streams = {"validation": self.validation, "test": self.test, **(self.evaluations or {})}
        return {phase: stream for phase, stream in streams.items() if stream is not None}

    @property
    def _steps(self) -> int:
        return self.steps or max(1, (self.epochs or 0) * self.train.steps_per_epoch // self.accumulate)

    def _labelled_as_train(self, stream: Stream) -> Stream:
        """A test set that lacks a class, or lists them in another order, must still give each its training label."""
        if stream is None or not isinstance(stream.source, Source):
            return stream
        source = relabelled(stream.source, self.train.classes)
        return stream if source is stream.source else replace(stream, source=source)

    def _due(self, step: int) -> list[str]:
        """The phases to evaluate after `step`, if it is not the last."""
        own, regular = self.evaluate_at or {}, step > 0 and self.test_every and step % self.test_every == 0
        return [phase for phase in self._evaluated if (step in own[phase] if phase in own else regular)]

    def _device(self, asked: str, ranks: Ranks, opener: Callable[[str], Device]) -> Device:
        """Hook: an imported Caffe or SINGA job overrides this and the next two, to do what its file says.

        `opener(name)` opens this rank's device.
        """
        return opener(asked)

    def _callbacks(self, folder: Path | None) -> Sequence[Callback]:
        return self.callbacks

    def _finished(self, model: Model, folder: Path | None) -> None:
        """Is called on the leading rank."""
