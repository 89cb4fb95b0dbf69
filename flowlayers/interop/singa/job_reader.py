"""Reads a job.conf as a Job, or as a net for predicting."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from flowlayers.arguments import spelled
from flowlayers.errors import ModelFileError, SettingError
from flowlayers.interop.data_paths import DataPaths
from flowlayers.interop.documents import Notices, error_prefix
from flowlayers.interop.feeds import batch_shapes, preprocessing_of, stream_of
from flowlayers.interop.imported_job import ImportedHooks, ImportedJob, SnapshotPolicy, steps_every
from flowlayers.interop.singa.checkpoint import write_checkpoint
from flowlayers.interop.singa.conf import Conf, read_conf
from flowlayers.interop.singa.input_layers import feeds_for_predicting, feeds_of
from flowlayers.interop.singa.neuralnet import build_net, check_supported
from flowlayers.interop.weight_files import read_matching_weights
from flowlayers.model.net import Net
from flowlayers.net.algorithms import ContrastiveDivergence
from flowlayers.optim import optimizers, schedules
from flowlayers.tensor.shapes import Shape
from flowlayers.wire.text import given, word

_IGNORED_CLUSTER_FIELDS = {
    "nworker_groups": "there are no asynchronous worker groups; all ranks train one model in step",
    "nworkers_per_procs": "each rank is one worker, with threads of its own",
    **dict.fromkeys(
        ("nserver_groups", "nservers_per_group", "nservers_per_procs", "sync_freq"),
        "there are no parameter servers; the ranks sum their gradients at every step",
    ),
}


def read_job(path: Path, paths: DataPaths, weights: Sequence[Path], settings: Mapping[str, Any]) -> ImportedJob:
    conf, notices = read_conf(path, settings), Notices()
    job = conf.job
    check_supported(conf, notices)
    if job.train_steps < 1 or not job.HasField("updater"):
        raise SettingError(f"{path}: needs train_steps, from 1 up, and an updater")
    _warn_of_ignored_fields(conf, notices)
    optimizer = _optimizer(path, job.updater, notices)
    evaluations = {phase: plan for phase, plan in _evaluations(job).items() if plan[0] > 0}
    with error_prefix(path):
        feeds = {phase: feeds_of(conf, phase, paths, notices) for phase in ("train", *evaluations)}
        train = stream_of("train", feeds["train"])
        streams = {phase: stream_of(phase, feeds[phase], plan[0]) for phase, plan in evaluations.items()}
        net, names = build_net(conf, {phase: batch_shapes(own) for phase, own in feeds.items()}, notices)
    files, algorithm = weights or _checkpoints(path, job), job.train_one_batch
    contrastive = ContrastiveDivergence(algorithm.cd_conf.cd_k, sample_visible=conf.is_early_dialect)
    return ImportedJob(
        net,
        train=train,
        test=streams.get("test"),
        validation=streams.get("validation"),
        evaluate_at={phase: steps_every(interval, first) for phase, (_, interval, first) in evaluations.items()},
        optimizer=optimizer,
        algorithm=contrastive if word(algorithm, "alg") == "kCD" else None,
        steps=job.train_steps,
        log_every=job.disp_freq if job.disp_freq > 0 else 100,
        weights=read_matching_weights(net, files, names) if files else None,
        partial=True,
        hooks=ImportedHooks(
            workers=job.cluster.nworkers_per_group,
            snapshots=SnapshotPolicy(
                functools.partial(write_checkpoint, names=names),
                Path(job.cluster.workspace, "checkpoint") if job.cluster.workspace else None,
                lambda step: f"step{step}-worker0.bin" if conf.is_early_dialect else f"step{step}-worker0",
                steps_every(job.checkpoint_freq, job.checkpoint_after),
            ),
        ),
    )


def read_for_predicting(path: Path, example: Shape | None) -> tuple[Net, dict[str, Any], dict[str, str]]:
    """Returns the net of the test phase, its preprocessing, and SINGA's name for each parameter."""
    conf, notices = read_conf(path), Notices()
    check_supported(conf, notices)
    with error_prefix(path):
        feeds = feeds_for_predicting(conf, example, notices)
        net, names = build_net(conf, {"test": batch_shapes(feeds)}, notices)
    return net, preprocessing_of(feeds), names


def _evaluations(job: Any) -> dict[str, tuple[int, int, int]]:
    """Returns (batches, interval, first step) for the validation and test phases."""
    stem = "validate" if job.validate_steps else "valid"
    return {
        phase: (getattr(job, f"{name}_steps"), getattr(job, f"{name}_freq"), getattr(job, f"{name}_after"))
        for phase, name in (("validation", stem), ("test", "test"))
    }


def _checkpoints(path: Path, job: Any) -> list[Path]:
    files = [Path(name) for name in job.checkpoint_path]
    for file in files:
        if not file.is_file():
            others = ", ".join(sorted(other.name for other in file.parent.glob("step*")))
            hint = f"its folder has {others}" if others else "run the job that writes it"
            raise ModelFileError(
                f"{path}: the checkpoint {file} does not exist; {hint}, or name another with "
                f"{spelled('weights=', '--weights')}"
            )
    return files


def _warn_of_ignored_fields(conf: Conf, notices: Notices) -> None:
    job, path = conf.job, conf.document.path
    for field, reason in _IGNORED_CLUSTER_FIELDS.items():
        if getattr(job.cluster, field) != 1:
            notices.warn_if_set(path, job.cluster, [field], f"has no effect: {reason}")
    notices.warn_if_set(path, job, [field for field in ("debug", "disp_after") if getattr(job, field)])
    if word(job.train_one_batch, "alg") != "kCD":
        notices.warn_if_set(path, job.train_one_batch, ["cd_conf"], "has no effect on kBP")
    for phase, (batches, interval, _) in _evaluations(job).items():
        if interval > 0 and batches <= 0:
            notices.warn(f"{path}: there is no {phase}, since its frequency is given but not its steps")


def _optimizer(path: Path, updater: Any, notices: Notices) -> optimizers.Optimizer:
    kind = word(updater, "type")
    unused = {"kAdaGrad": ("momentum", "rmsprop_conf"), "kRMSProp": ("momentum",)}.get(kind, ("delta", "rmsprop_conf"))
    notices.warn_if_set(path, updater, unused, f"has no effect on the updater {kind}")
    with error_prefix(f"{path}: updater"):
        rate, schedule = _rate(path, updater.learning_rate, notices)
        common: dict[str, Any] = {"schedule": schedule, "weight_decay": updater.weight_decay}
        if kind == "kAdaGrad":  # SINGA's delta is under the root.
            return optimizers.AdaGrad(rate, epsilon=0 if updater.delta else 1e-30, initial=updater.delta, **common)
        if kind == "kRMSProp":
            return optimizers.RMSProp(rate, updater.rmsprop_conf.rho, updater.delta, **common)
        return (optimizers.SGD if kind == "kSGD" else optimizers.Nesterov)(rate, updater.momentum, **common)


def _rate(path: Path, rate: Any, notices: Notices) -> tuple[float, schedules.Schedule | None]:
    kind, base = word(rate, "type"), rate.base_lr
    own = f"{kind[1:].lower()}_conf"
    others = [field for field in given(rate) if field.endswith("_conf") and field != own]
    notices.warn_if_set(path, rate, others, f"has no effect on a learning_rate of type {kind}")
    if kind == "kFixed":
        return base, None
    block = getattr(rate, own)
    if not rate.HasField(own) or getattr(block, "change_freq", 1) < 1 or (kind == "kInverseT" and block.final_lr <= 0):
        raise SettingError(f"a learning_rate of type {kind} needs a {own}, with any change_freq or final_lr above 0")
    if kind == "kStep":
        return base, schedules.Step(block.gamma, block.change_freq)
    if kind == "kExponential":
        return base, schedules.Exponential(0.5, block.change_freq)
    if kind == "kInverse":
        return base, schedules.Inverse(block.gamma, block.pow)
    if kind == "kInverseT":
        return base, schedules.Inverse(1 / block.final_lr)
    if kind == "kLinear":  # The line goes on past change_freq.
        return 1.0, lambda step: base + (block.final_lr - base) * step / block.change_freq
    if not block.step or len(block.step) != len(block.step_lr):
        raise SettingError("fixedstep_conf needs a step_lr for each step")
    return 1.0, schedules.Piecewise((0, *block.step[1:]), tuple(block.step_lr))
