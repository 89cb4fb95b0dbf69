"""Reads a Caffe solver as a Job."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from flowlayers.errors import SettingError
from flowlayers.interop.caffe.data_layers import BLOCKS, feed_of, is_leveldb
from flowlayers.interop.caffe.forks import honour_fork_fields, may_change_result
from flowlayers.interop.caffe.net_reader import build_net, unsupported
from flowlayers.interop.caffe.prototxt import active, layers_of, read_net, state_of, trains
from flowlayers.interop.caffe.solverstate import SolverState, is_solverstate
from flowlayers.interop.data_paths import DataPaths
from flowlayers.interop.documents import Document, Notices, error_prefix, raise_if_unsupported, read_document
from flowlayers.interop.feeds import batch_shapes, stream_of
from flowlayers.interop.imported_job import ImportedHooks, ImportedJob, SnapshotPolicy, steps_every
from flowlayers.interop.weight_files import read_matching_weights, write_caffe_weights
from flowlayers.optim import optimizers, schedules
from flowlayers.wire.caffe_text import SCHEMA
from flowlayers.wire.text import given, word

_OPTIMIZERS: dict[str, tuple[type[optimizers.Optimizer], dict[str, str]]] = {
    "SGD": (optimizers.SGD, {"momentum": "momentum"}),
    "Nesterov": (optimizers.Nesterov, {"momentum": "momentum"}),
    "AdaGrad": (optimizers.AdaGrad, {"delta": "epsilon"}),
    "RMSProp": (optimizers.RMSProp, {"rms_decay": "rho", "delta": "epsilon"}),
    "AdaDelta": (optimizers.AdaDelta, {"momentum": "rho", "delta": "epsilon"}),
    "Adam": (optimizers.Adam, {"momentum": "beta1", "momentum2": "beta2", "delta": "epsilon"}),
}
"""Each type's optimizer, and our name for each field that it takes."""

_POLICIES: dict[str, tuple[Callable[..., Any], tuple[str, ...]]] = {
    "fixed": (lambda: None, ()),
    "step": (schedules.Step, ("gamma", "stepsize")),
    "exp": (schedules.Exponential, ("gamma",)),
    "inv": (schedules.Inverse, ("gamma", "power")),
    "multistep": (lambda gamma, steps: schedules.MultiStep(gamma, tuple(steps)), ("gamma", "stepvalue")),
    "poly": (schedules.Polynomial, ("power", "max_iter")),
    "sigmoid": (schedules.Sigmoid, ("gamma", "stepsize")),
}
_NET_FIELDS = ("net", "net_param", "train_net", "train_net_param")
_OPTIONS = {"momentum", "momentum2", "rms_decay", "delta", "gamma", "power", "stepsize", "stepvalue"}


class _Phase(NamedTuple):
    layers: list[Any]
    state: Any
    batches: int | None

    @property
    def data_layers(self) -> list[Any]:
        return [layer for layer in self.layers if layer.type in BLOCKS]


def read_solver(path: Path, paths: DataPaths, weights: Sequence[Path], settings: Mapping[str, Any]) -> ImportedJob:
    document, notices = read_document(path, SCHEMA, "solver"), Notices()
    if document.has_unknown_field("layer", "layers"):
        raise SettingError(f"{path} is a net; to train it, give a solver that names it")
    document.override(settings)
    solver, nets = document.message, dict[str, Document]()
    if not any(solver.HasField(field) for field in _NET_FIELDS):
        document.check_unknown(notices, lambda stray: False)
    phases = _phases(document, nets)
    _refuse_unsupported(path, phases, paths)
    states = [phase.state for phase in phases.values()]
    for each in (document, *nets.values()):
        each.check_unknown(notices, lambda stray: may_change_result(stray, states, training=True))
        notices.warn_if_set(
            each.path, each.message, ("debug_info", "snapshot_diff", "layer_wise_reduce", "force_backward")
        )
    if solver.average_loss not in (1, solver.display):
        notices.warn(f"{path}: average_loss has no effect here; a line's loss is the mean since the line before")
    if solver.max_iter < 1 or solver.iter_size < 1:
        raise SettingError(f"{path}: needs a max_iter, and any iter_size, from 1 up")
    optimizer, seed = _optimizer(path, solver, notices), max(solver.random_seed, 0)

    layers = {name: phase.layers for name, phase in phases.items()}
    with error_prefix(" and ".join(nets) or path):
        for layer in (layer for own in layers.values() for layer in own):
            honour_fork_fields(layer, notices)
        feeds = {
            name: [feed_of(layer, trains(layer, phase.state), paths, notices) for layer in phase.data_layers]
            for name, phase in phases.items()
        }
        streams = {name: stream_of(name, feeds[name], phase.batches).reseeded(seed) for name, phase in phases.items()}
        shapes = {name: batch_shapes(own) for name, own in feeds.items()}
        if len(phases) > 1 and "test" not in phases:  # Predictions are made in the phase of that name.
            layers["test"], shapes["test"] = list(layers.values())[1], list(shapes.values())[1]
        net = build_net(layers, shapes, notices)
    files = weights or [Path(name.strip()) for entry in solver.weights for name in entry.split(",")]
    state = None
    if any(map(is_solverstate, files)):
        if len(files) > 1:
            raise SettingError(f"{path}: a .solverstate names its own weights, so give no other file with it")
        state = SolverState.read(files[0])
        files = [state.weights_file()]
    values = read_matching_weights(net, files) if files else None
    resumed = state.for_optimizer(optimizer, net, layers["train"], files[0]) if state else None
    train, first_test = streams.pop("train"), 0 if solver.test_initialization else solver.test_interval
    return ImportedJob(
        net,
        train=train,
        evaluate_at=dict.fromkeys(streams, steps_every(solver.test_interval, first_test)),
        test=streams.pop("test", None),
        evaluations=streams,
        optimizer=optimizer,
        steps=solver.max_iter,
        accumulate=solver.iter_size,
        log_every=solver.display if solver.display > 0 else 100,
        seed=seed,
        weights=values,
        partial=True,
        hooks=ImportedHooks(
            snapshots=_snapshot_policy(path, solver),
            mode=word(solver, "solver_mode") if solver.HasField("solver_mode") else None,
            gpu=solver.device_id,
            resumed=resumed,
        ),
    )


def _phases(document: Document, nets: dict[str, Document]) -> dict[str, _Phase]:
    """Returns the training net and each test net, by phase. The files that it reads are added to `nets`."""
    path, solver = document.path, document.message

    def phase(net: Any, kind: str, states: Sequence[Any], batches: int | None = None) -> _Phase:
        origin = path
        if isinstance(net, str):
            nets[net] = nets.get(net) or read_net(Path(net))
            origin, net = nets[net].path, nets[net].message
        state = state_of(net, kind, *states)
        return _Phase(active(layers_of(net, origin), state), state, batches)

    named = [field for field in given(solver) if field in _NET_FIELDS]
    if len(named) != 1:
        raise SettingError(f"{path}: a solver needs exactly one of net, net_param, train_net and train_net_param")
    tested = [*solver.test_net_param, *solver.test_net]
    if named[0] in ("net", "net_param"):
        tested += [getattr(solver, named[0])] * (len(solver.test_iter) - len(tested))
    if len(solver.test_iter) != len(tested) or len(solver.test_state) not in (0, len(tested)):
        raise SettingError(f"{path}: needs a test_iter for each test net, and a test_state for each or for none")
    if min(solver.test_iter, default=1) < 1:
        raise SettingError(f"{path}: test_iter must be from 1 up")
    phases = {"train": phase(getattr(solver, named[0]), "TRAIN", [solver.train_state])}
    for at, net in enumerate(tested):
        test = phase(net, "TEST", solver.test_state[at : at + 1], solver.test_iter[at])
        name = "+".join(test.state.stage) if len(tested) > 1 else ""
        if not name or name in phases:
            name = "test" if "test" not in phases else f"test{at + 1}"
        phases[name] = test
    return phases


def _refuse_unsupported(path: Path, phases: Mapping[str, _Phase], paths: DataPaths) -> None:
    layers = [layer for phase in phases.values() for layer in phase.layers]
    problems = unsupported(layers)
    for layer in layers:
        if is_leveldb(layer, paths):
            source = layer.data_param.source
            problems.append(
                f"the source {source} is a LevelDB ({layer.name}); rewrite it as an LMDB, with backend: LMDB"
            )
        if layer.type == "Input":
            problems.append(f"an Input layer has no data to train on ({layer.name}); use Data or ImageData")
    raise_if_unsupported(path, problems)


def _snapshot_policy(path: Path, solver: Any) -> SnapshotPolicy:
    """Without a snapshot_prefix, snapshots go into the run's folder."""
    prefix = solver.snapshot_prefix
    folder, stem = (prefix, "") if os.path.isdir(prefix) else os.path.split(prefix)
    suffix = ".caffemodel.h5" if word(solver, "snapshot_format") == "HDF5" else ".caffemodel"
    return SnapshotPolicy(
        write_caffe_weights,
        Path(folder) if prefix else None,
        lambda step: f"{stem or path.stem}_iter_{step}{suffix}",
        steps_every(solver.snapshot, solver.snapshot),
        solver.snapshot_after_train,
    )


def _optimizer(path: Path, solver: Any, notices: Notices) -> optimizers.Optimizer:
    kind = solver.type
    if solver.HasField("solver_type"):
        if solver.HasField("type"):
            raise SettingError(f"{path}: takes type or the older solver_type, not both")
        kind = next(name for name in _OPTIMIZERS if name.upper() == word(solver, "solver_type"))
    decays = {"L2": "weight_decay", "L1": "l1_decay"}
    for field, value, choices in (
        ("type", kind, _OPTIMIZERS),
        ("lr_policy", solver.lr_policy, _POLICIES),
        ("regularization_type", solver.regularization_type, decays),
    ):
        if value not in choices:
            raise SettingError(f"{path}: {field} must be one of {', '.join(choices)}, but is {value!r}")
    if not solver.HasField("base_lr"):
        raise SettingError(f"{path}: needs a base_lr")
    if solver.lr_policy == "step" and solver.stepsize < 1:
        raise SettingError(f"{path}: the lr_policy 'step' needs a stepsize from 1 up")
    (optimizer, names), (schedule, fields) = _OPTIMIZERS[kind], _POLICIES[solver.lr_policy]
    unused = {field for field in _OPTIONS.difference(names, fields) if getattr(solver, field)}
    notices.warn_if_set(
        path, solver, unused, f"has no effect with the type {kind} and the lr_policy {solver.lr_policy}"
    )
    with error_prefix(path):
        return optimizer(
            solver.base_lr,
            schedule=schedule(*(getattr(solver, field) for field in fields)),
            # Caffe clips the sum of the accumulated gradients, and the optimizer their mean.
            clip_norm=solver.clip_gradients / solver.iter_size if solver.clip_gradients >= 0 else None,
            **{decays[solver.regularization_type]: solver.weight_decay},
            **{name: getattr(solver, field) for field, name in names.items()},
        )
