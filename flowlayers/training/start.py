"""Sets a job going on one rank: its folder, its model, its stream and its loop."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from flowlayers.backends.opening import open_device
from flowlayers.distributed.traffic import rewired
from flowlayers.errors import DivergedError
from flowlayers.model.description import describe
from flowlayers.model.model import Model
from flowlayers.model.rank_model import ModelPart
from flowlayers.net.ranks import Ranks
from flowlayers.parsers import Map
from flowlayers.training import checkpoints, identity, journal
from flowlayers.training.display import Display
from flowlayers.training.evaluating import feeding
from flowlayers.training.folder import MODEL_FILE, claimed, clear
from flowlayers.training.loop import Loop
from flowlayers.training.saving import Saver, spoilt
from flowlayers.training.standing import Standing

if TYPE_CHECKING:
    from flowlayers.training.job import Job


@dataclass(frozen=True)
class Options:
    """The arguments of `Job.run`."""

    folder: Path | None
    device: str
    threads: int | None
    precision: str
    resume: bool
    overwrite: bool
    tensorboard: bool
    quiet: bool


def run_on(ranks: Ranks, job: Job, options: Options) -> Model:
    """Only the leading rank touches the folder, so the hosts need share no disk."""
    folder, resume = ranks.from_lead(lambda: (options.folder, options.resume))
    own = folder if ranks.leads else None
    if ranks.size > 1:
        identity.insist_on_agreement(ranks, identity.whole_job(job))
    if folder:
        describe(job.net)  # A net that cannot be saved should say so before it is trained.
    with contextlib.ExitStack() as stack:
        if own:
            stack.enter_context(claimed(own, resume=resume, overwrite=options.overwrite))
        turn, share = ranks.host()
        threads = share if options.threads is None else options.threads
        device = job._device(options.device, ranks, lambda name: open_device(name, threads, turn, options.precision))
        model = _new_model(job, ranks, device)
        standing = Standing(job, model)
        opening = _begin(job, standing, folder if resume else None)
        stream = feeding(model, job.train)
        batches = stack.enter_context(stream.run(epochs=None, workers=threads, start=standing.position))
        if own and options.overwrite:
            clear(own)
        files: list[Any] = [journal.metrics_file, *[journal.events_file] * options.tensorboard]
        sinks = [stack.enter_context(file(own, standing.history.lines)) for file in files if own]
        display = Display(model.step, job._steps, stream.batch_size * job.accumulate, options.quiet or not ranks.leads)
        stack.callback(display.close)
        destination = f", into {folder}" if folder else ""
        display.say(f"training on {_hardware(ranks, model)}{destination}{opening}")
        for notice in _notices(job, ranks.size) if ranks.size > 1 and ranks.leads else ():
            display.say(notice)
        saver = folder and Saver(folder, ranks, job.checkpoint_every, job.keep_checkpoints)
        callbacks = job._callbacks(own)
        Loop(
            job, standing, batches, saver=saver, display=display, sinks=sinks, callbacks=callbacks, workers=threads
        ).run()
        weights, whole = standing.weights(), model._whole()
        if names := spoilt(weights):
            raise DivergedError(f"{names[0]} is not finite after the last update; lower the rate or set clip_norm")
        whole.load_weights(weights)
        if own:
            whole.save(own / MODEL_FILE)
    ranks.from_lead(lambda: job._finished(whole, own))
    return whole


def _hardware(ranks: Ranks, model: Model) -> str:
    devices = list(dict.fromkeys(ranks.gather(str(model.device))))
    if ranks.size == 1:
        return devices[0]
    return (
        f"{ranks.size} ranks, each {devices[0]}" if len(devices) == 1 else f"{ranks.size} ranks: {', '.join(devices)}"
    )


def _new_model(job: Job, ranks: Ranks, device: Any) -> Model:
    settings: dict[str, Any] = {"device": device, "seed": job.seed, "algorithm": job.algorithm}
    model = ModelPart(job.net, ranks, **settings) if ranks.size > 1 else Model(job.net, **settings)
    model.preprocessing = next(iter(job._evaluated.values()), job.train).preprocessing()
    model.classes = None if job.train.classes is None else list(job.train.classes)
    return model


def _begin(job: Job, standing: Standing, resumed: Path | None) -> str:
    """Puts the model at its starting point, and says what that is."""
    model, ranks = standing.model, standing.model._store.ranks
    if resumed and (checkpoint := ranks.from_lead(lambda: checkpoints.newest(resumed))):
        standing.restore(checkpoint)
        return f"; resuming after step {checkpoint.step}"
    report = None if job.weights is None else model.load_weights(job.weights, partial=job.partial)
    if ranks.size > 1:
        identity.insist_on_agreement(ranks, identity.weights(model.parameters))
    return "; no checkpoint to resume from, so from the start" * bool(resumed) + f"; {report}" * bool(report)


def _notices(job: Job, ranks: int) -> list[str]:
    notices = rewired(job.net, job.train.batch_size, ranks)[0].notices
    parsers = (parser for stream in (job.train, *job._evaluated.values()) for parser in stream.parsers)
    if any(isinstance(parser, Map) and parser.per == "batch" for parser in parsers):
        notices.append("a Map with per='batch' sees only its rank's share, so results may differ from one process's")
    return notices
