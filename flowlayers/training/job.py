"""The public `Job`, and the setting up of a run on each rank."""

from __future__ import annotations

import contextlib
import hashlib
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from flowlayers.backends.opening import open_device
from flowlayers.checks import whole
from flowlayers.compiler.device import Device
from flowlayers.distributed import mpi
from flowlayers.distributed.in_process import in_one_process
from flowlayers.distributed.rank_plan import rewired
from flowlayers.errors import DivergedError, NetError, SettingError
from flowlayers.layers.loss import Loss
from flowlayers.model.description import describe
from flowlayers.model.model import Model
from flowlayers.model.model_file import MODEL_FILE
from flowlayers.model.rank_model import ModelPart
from flowlayers.model.training_model import TrainingModel
from flowlayers.net.algorithms import Algorithm
from flowlayers.net.ranks import Ranks
from flowlayers.net.recording import nodes_for
from flowlayers.parsers import Map
from flowlayers.training import checkpoints, run_folder
from flowlayers.training.command import Command
from flowlayers.training.hooks import Hooks
from flowlayers.training.job_settings import JobSettings, differences, evaluation_streams, fingerprint, total_steps
from flowlayers.training.loop import Loop
from flowlayers.training.progress import Display
from flowlayers.training.run_state import RunState


@dataclass(frozen=True)
class Job(JobSettings):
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
        folder = None if out is None else Path(out)
        options = RunOptions(folder, device, threads, precision, ranks, resume, overwrite, tensorboard, quiet)
        return run_job(self, options)

    def _hooks(self) -> Hooks:
        return Hooks()


@dataclass(frozen=True)
class RunOptions:
    """The arguments of `Job.run`, and the command that started the run if one did."""

    folder: Path | None
    device: str
    threads: int | None
    precision: str
    ranks: int | None
    resume: bool
    overwrite: bool
    tensorboard: bool
    quiet: bool = False
    command: Command | None = None


def run_job(job: Job, options: RunOptions) -> Model:
    """Implements `Job.run`."""
    nodes = nodes_for(job.net, "train", job.net.outputs)
    has_own_loss = isinstance(job.algorithm, Algorithm) and type(job.algorithm).loss is not Algorithm.loss
    if not has_own_loss and not any(isinstance(n.layer, Loss) for n in nodes):
        raise NetError("Job: the net has no loss to train on; end it in a layer such as SoftmaxLoss")
    if options.folder is None and (options.resume or options.tensorboard):
        raise SettingError(f"Job: {'resume' if options.resume else 'tensorboard'} needs the run's folder, as out")
    if options.tensorboard:
        run_folder.event_writer()  # Names a missing extra before any work is done.
    if options.ranks is not None and whole("ranks", options.ranks) > 1:
        return in_one_process(options.ranks, lambda member: run_on(member, job, options))[0]
    world = Ranks() if options.ranks else mpi.world()
    with mpi.abort_on_error(world):
        return run_on(world, job, options)


def run_on(ranks: Ranks, job: Job, options: RunOptions) -> Model:
    """Runs a job on one rank. Only rank 0 touches the run's folder, so the hosts need not share a disk."""
    folder, resume = ranks.from_lead(lambda: (options.folder, options.resume))
    own_folder, hooks = folder if ranks.leads else None, job._hooks()  # noqa: SLF001
    quiet = options.quiet or not ranks.leads
    if ranks.size > 1:
        _check_same_on_all_ranks(ranks, fingerprint(job))
    if folder:
        describe(job.net)  # A net that cannot be saved should say so before it is trained.
    with contextlib.ExitStack() as stack:
        if own_folder:
            stack.enter_context(run_folder.locked_folder(own_folder, resume=resume, overwrite=options.overwrite))
        local_rank, cpu_share = ranks.host()
        threads = cpu_share if options.threads is None else options.threads
        device = hooks.choose_device(
            options.device, ranks, lambda name: open_device(name, threads, local_rank, options.precision)
        )
        # A new run that is stopped while it computes features can be resumed too.
        if own_folder and options.command and not run_folder.holds_run(own_folder):
            options.command.write(own_folder)
        job, outer = hooks.trained_part(job, device, threads, quiet)
        model = _new_model(job, ranks, device)
        state = RunState(job, model, outer)
        start_note = _load_start(state, folder if resume else None, hooks)
        stream = model.device_stream(job.train)
        batches = stack.enter_context(stream.run(epochs=None, workers=threads, start=state.position))
        sinks = []
        if own_folder:
            if options.overwrite:
                run_folder.clear(own_folder)
            if options.command:
                options.command.write(own_folder)
            sinks.append(stack.enter_context(run_folder.metrics_file(own_folder, state.history.lines)))
            if options.tensorboard:
                sinks.append(stack.enter_context(run_folder.events_file(own_folder, state.history.lines)))
        display = Display(model.step, total_steps(job), stream.batch_size * job.accumulate, quiet)
        stack.callback(display.close)
        destination = f", into {folder}" if folder else ""
        display.say(f"training on {_describe_hardware(model)}{destination}{start_note}")
        if ranks.size > 1 and ranks.leads:
            for notice in _partitioning_notices(job, ranks.size):
                display.say(notice)
        saver = checkpoints.Saver(folder, state) if folder else None
        callbacks = [*hooks.callbacks(own_folder), *job.callbacks]
        Loop(
            state, batches, hooks, saver=saver, display=display, sinks=sinks, callbacks=callbacks, workers=threads
        ).run()
        weights, whole = state.weights() | (state.best_weights or {}), outer or model.whole()
        if names := checkpoints.non_finite(weights):
            raise DivergedError(f"{names[0]} is not finite after the last update; lower the rate or set clip_norm")
        TrainingModel.view(whole).assign(weights)
        whole.step = model.step
        if own_folder:
            whole.save(own_folder / MODEL_FILE)
    ranks.from_lead(lambda: hooks.on_finish(whole, own_folder))
    if own_folder:
        hooks.after_run(whole, own_folder, threads, quiet)
    return whole


def _new_model(job: Job, ranks: Ranks, device: Device) -> TrainingModel:
    settings: dict[str, Any] = {"device": device, "seed": job.seed, "algorithm": job.algorithm}
    model = ModelPart(job.net, ranks, **settings) if ranks.size > 1 else TrainingModel.view(Model(job.net, **settings))
    model.preprocessing = next(iter(evaluation_streams(job).values()), job.train).preprocessing()
    model.classes = None if job.train.classes is None else list(job.train.classes)
    return model


def _load_start(state: RunState, resume_from: Path | None, hooks: Hooks) -> str:
    """Loads the newest checkpoint, or else the job's initial weights. Returns a note for the run's first message."""
    job, model, ranks = state.job, state.model, state.model.ranks
    note = ""
    if resume_from:
        if checkpoint := ranks.from_lead(lambda: checkpoints.newest(resume_from)):
            checkpoint.restore(state)
            return f"; resuming after step {checkpoint.step}"
        note += "; no checkpoint to resume from, so from the start"
    if job.weights is not None:
        note += f"; {model.load_weights(job.weights, partial=job.partial)}"
    note += hooks.on_start(state)
    if ranks.size > 1:
        hashes = {
            f"first values of {name}": hashlib.blake2b(values.tobytes(), digest_size=4).hexdigest()
            for name, values in model.parameters.items()
        }
        _check_same_on_all_ranks(ranks, hashes)
    return note


def _check_same_on_all_ranks(ranks: Ranks, own: Mapping[str, Any]) -> None:
    first, *others = ranks.gather(own)
    for rank, other in enumerate(others, 1):
        if changes := differences(first, other):
            raise SettingError(f"all ranks need the same job and data, but from rank 0 to rank {rank}, {changes}")


def _describe_hardware(model: TrainingModel) -> str:
    count, devices = model.ranks.size, list(dict.fromkeys(model.ranks.gather(str(model.device))))
    if count == 1:
        return devices[0]
    return f"{count} ranks, each {devices[0]}" if len(devices) == 1 else f"{count} ranks: {', '.join(devices)}"


def _partitioning_notices(job: Job, ranks: int) -> list[str]:
    """Returns what the user should know about how the job is split over `ranks`."""
    notices = rewired(job.net, job.train.batch_size, ranks)[0].notices
    parsers = (parser for stream in (job.train, *evaluation_streams(job).values()) for parser in stream.parsers)
    if any(isinstance(parser, Map) and parser.per == "batch" for parser in parsers):
        notices.append("a Map with per='batch' sees only its rank's share, so results may differ from one process's")
    return notices
