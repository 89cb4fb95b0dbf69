"""A job.conf as a Job, or as a net for predicting."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from flowlayers.errors import ModelFileError, SettingError
from flowlayers.interop.documents import Notices, naming
from flowlayers.interop.feeds import batch_shapes, described, stream_of
from flowlayers.interop.imported_job import ImportedHooks, ImportedJob, Saving, every
from flowlayers.interop.singa.checkpoint import write_checkpoint
from flowlayers.interop.singa.conf import Conf, read_conf
from flowlayers.interop.singa.data import feeds_for_predicting, feeds_of
from flowlayers.interop.singa.net import build_net, check_supported
from flowlayers.interop.singa.updater import optimizer_of
from flowlayers.interop.weights import fitting_weights
from flowlayers.interop.whereabouts import Whereabouts
from flowlayers.model.net import Net
from flowlayers.net.algorithms import ContrastiveDivergence
from flowlayers.tensor.shapes import Shape
from flowlayers.wire.text import word

_UNHONOURED = {
    "nworker_groups": "there are no asynchronous worker groups; all ranks train one model in step",
    "nworkers_per_procs": "each rank is one worker, with threads of its own",
    **dict.fromkeys(
        ("nserver_groups", "nservers_per_group", "nservers_per_procs", "sync_freq"),
        "there are no parameter servers; the ranks sum their gradients at every step",
    ),
}


def read_job(path: Path, where: Whereabouts, weights: Sequence[Path], settings: Mapping[str, Any]) -> ImportedJob:
    conf, notices = read_conf(path, settings), Notices()
    job = conf.job
    check_supported(conf, notices)
    if job.train_steps < 1 or not job.HasField("updater"):
        raise SettingError(f"{path}: needs train_steps, from 1 up, and an updater")
    _tell_of_the_unheeded(conf, notices)
    optimizer = optimizer_of(path, job.updater, notices)
    evaluations = {phase: plan for phase, plan in _evaluations(job).items() if plan[0] > 0}
    with naming(path):
        feeds = {phase: feeds_of(conf, phase, where, notices) for phase in ("train", *evaluations)}
        train = stream_of("train", feeds["train"])
        streams = {phase: stream_of(phase, feeds[phase], plan[0]) for phase, plan in evaluations.items()}
        net, names = build_net(conf, {phase: batch_shapes(own) for phase, own in feeds.items()}, notices)
    files, algorithm = weights or _checkpoints(path, job), job.train_one_batch
    contrastive = ContrastiveDivergence(algorithm.cd_conf.cd_k, sample_visible=conf.is_early)
    return ImportedJob(
        net,
        train=train,
        test=streams.get("test"),
        validation=streams.get("validation"),
        evaluate_at={phase: every(interval, first) for phase, (_, interval, first) in evaluations.items()},
        optimizer=optimizer,
        algorithm=contrastive if word(algorithm, "alg") == "kCD" else None,
        steps=job.train_steps,
        log_every=job.disp_freq if job.disp_freq > 0 else 100,
        weights=fitting_weights(net, files, names) if files else None,
        partial=True,
        hooks=ImportedHooks(
            workers=job.cluster.nworkers_per_group,
            saving=Saving(
                functools.partial(write_checkpoint, names=names),
                Path(job.cluster.workspace, "checkpoint") if job.cluster.workspace else None,
                lambda step: f"step{step}-worker0" + ".bin" * conf.is_early,
                every(job.checkpoint_freq, job.checkpoint_after),
            ),
        ),
    )


def read_for_predicting(path: Path, example: Shape | None) -> tuple[Net, dict[str, Any], dict[str, str]]:
    """The net of the test phase, its preprocessing, and SINGA's name for each parameter."""
    conf, notices = read_conf(path), Notices()
    check_supported(conf, notices)
    with naming(path):
        feeds = feeds_for_predicting(conf, example, notices)
        net, names = build_net(conf, {"test": batch_shapes(feeds)}, notices)
    return net, described(feeds), names


def _evaluations(job: Any) -> dict[str, tuple[int, int, int]]:
    """Batches, interval and first step."""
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
                f"{path}: the checkpoint {file} does not exist; {hint}, or name another with --weights"
            )
    return files


def _tell_of_the_unheeded(conf: Conf, notices: Notices) -> None:
    job, path = conf.job, conf.document.path
    for field, reason in _UNHONOURED.items():
        notices.unheeded(path, job.cluster, [field] * (getattr(job.cluster, field) != 1), f"has no effect: {reason}")
    notices.unheeded(path, job, [field for field in ("debug", "disp_after") if getattr(job, field)])
    if word(job.train_one_batch, "alg") != "kCD":
        notices.unheeded(path, job.train_one_batch, ["cd_conf"], "has no effect on kBP")
    for phase, (batches, interval, _) in _evaluations(job).items():
        if interval > 0 >= batches:
            notices.say(f"{path}: there is no {phase}, since its frequency is given but not its steps")
