"""A job's settings: their checks, what follows from them, and how those of two runs are compared."""

from __future__ import annotations

import os
import re
from collections.abc import Container, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

from flowlayers.checks import whole
from flowlayers.data.relabelling import relabelled
from flowlayers.data.source import Source
from flowlayers.errors import SettingError
from flowlayers.model.net import Net
from flowlayers.net.algorithms import Algorithm
from flowlayers.optim.optimizers import Optimizer
from flowlayers.optim.policies import EMA, EarlyStopping, Plateau, Polyak
from flowlayers.stream import Stream
from flowlayers.stream.position import digest, identify
from flowlayers.training.progress import Callback

_AFFECT_WEIGHTS = ("seed", "accumulate", "optimizer", "algorithm", "average", "plateau")
_AFFECT_TIMING = ("log_every", "test_every", "evaluate_at", "early_stopping", "checkpoint_every")


@dataclass(frozen=True)
class JobSettings:
    """The fields of a `Job`, whose docstring explains them."""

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
    average: Polyak | EMA | None = None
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
        if "train" in evaluation_streams(self):
            raise SettingError("Job: 'train' cannot name an evaluation")
        for name, stream in {"train": self.train, **evaluation_streams(self)}.items():
            if not isinstance(stream, Stream):
                raise SettingError(f"Job: {name} must be a stream, such as fl.data.Lmdb(...) | fl.parsers.Image()")
        for name in ("validation", "test"):
            if (stream := getattr(self, name)) is not None:
                object.__setattr__(self, name, self._labelled_as_train(stream))
        if self.evaluations:
            streams = {name: self._labelled_as_train(stream) for name, stream in self.evaluations.items()}
            object.__setattr__(self, "evaluations", streams)
        if unknown := set(self.evaluate_at or ()) - set(evaluation_streams(self)):
            raise SettingError(f"Job: evaluate_at names {', '.join(sorted(unknown))}, for which there is no stream")
        evaluates_midway = evaluation_streams(self) and (self.test_every or self.evaluate_at)
        if not isinstance(self.average, Polyak | EMA | None):
            raise SettingError(f"Job: average must be an fl.optim.Polyak or an fl.optim.EMA, but is {self.average!r}")
        for name, kind in (("plateau", Plateau), ("early_stopping", EarlyStopping)):
            if not isinstance(value := getattr(self, name), kind | None):
                raise SettingError(f"Job: {name} must be an fl.optim.{kind.__name__}, but is {value!r}")
            if value and not evaluates_midway:
                raise SettingError(f"Job: {name} needs a validation or test stream, and test_every")

    def _labelled_as_train(self, stream: Stream) -> Stream:
        """Renumbers the stream's labels to match the training set's, whose classes may be more or in another order."""
        if stream is None or not isinstance(stream.source, Source):
            return stream
        source = relabelled(stream.source, self.train.classes)
        return stream if source is stream.source else replace(stream, source=source)


def evaluation_streams(job: JobSettings) -> dict[str, Stream]:
    """Returns the streams to evaluate, by phase. The first is the one that Plateau and EarlyStopping watch."""
    streams = {"validation": job.validation, "test": job.test, **(job.evaluations or {})}
    return {phase: stream for phase, stream in streams.items() if stream is not None}


def total_steps(job: JobSettings) -> int:
    return job.steps or max(1, (job.epochs or 0) * job.train.steps_per_epoch // job.accumulate)


def phases_due(job: JobSettings, step: int) -> list[str]:
    """Returns the phases to evaluate after `step`, unless it is the last, after which all are evaluated."""
    own_steps = job.evaluate_at or {}
    is_regular = step > 0 and job.test_every and step % job.test_every == 0
    return [
        phase for phase in evaluation_streams(job) if (step in own_steps[phase] if phase in own_steps else is_regular)
    ]


def training_settings(job: JobSettings) -> dict[str, str]:
    """Returns, as text, the settings besides the net and the data on which the trained weights depend."""
    return {"steps": str(total_steps(job))} | {name: _text(getattr(job, name)) for name in _AFFECT_WEIGHTS}


def fingerprint(job: JobSettings) -> dict[str, Any]:
    """Returns everything about a job that must be the same on all ranks."""
    found = {
        "net": digest(_text((job.net.partition_dim, job.net.nodes, job.net.shapes()))),
        **training_settings(job),
        **{name: _text(getattr(job, name)) for name in _AFFECT_TIMING},
        "callbacks": len(job.callbacks),
    }
    for phase, stream in {"train": job.train, **evaluation_streams(job)}.items():
        found |= {f"{phase} {key}": value for key, value in identify(stream.source, stream.parsers).items()}
    return found


def differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> str:
    """Describes the first few entries that differ. The text is empty if none does."""
    changed = [key for key in {**old, **new} if old.get(key) != new.get(key)]
    return "; ".join(f"{key} changes from {old.get(key)} to {new.get(key)}" for key in changed[:4])


def _text(value: object) -> str:
    """Returns the repr without memory addresses, which differ from one process to the next."""
    return re.sub(r" at 0x[0-9a-f]+", "", repr(value))
