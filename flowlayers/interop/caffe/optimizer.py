"""A solver's type and rate policy."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

from flowlayers.errors import SettingError
from flowlayers.interop.documents import Notices, naming
from flowlayers.optim import optimizers, schedules
from flowlayers.wire.text import word

_TYPES: dict[str, tuple[type[optimizers.Optimizer], dict[str, str]]] = {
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
_OPTIONS = {"momentum", "momentum2", "rms_decay", "delta", "gamma", "power", "stepsize", "stepvalue"}


def optimizer_of(path: Path, solver: Any, notices: Notices) -> optimizers.Optimizer:
    kind = solver.type
    if solver.HasField("solver_type"):
        if solver.HasField("type"):
            raise SettingError(f"{path}: takes type or the older solver_type, not both")
        kind = next(name for name in _TYPES if name.upper() == word(solver, "solver_type"))
    decays = {"L2": "weight_decay", "L1": "l1_decay"}
    for field, value, choices in (
        ("type", kind, _TYPES),
        ("lr_policy", solver.lr_policy, _POLICIES),
        ("regularization_type", solver.regularization_type, decays),
    ):
        if value not in choices:
            raise SettingError(f"{path}: {field} must be one of {', '.join(choices)}, but is {value!r}")
    if not solver.HasField("base_lr"):
        raise SettingError(f"{path}: needs a base_lr")
    if solver.lr_policy == "step" and solver.stepsize < 1:
        raise SettingError(f"{path}: the lr_policy 'step' needs a stepsize from 1 up")
    (optimizer, names), (schedule, fields) = _TYPES[kind], _POLICIES[solver.lr_policy]
    idle = {field for field in _OPTIONS.difference(names, fields) if getattr(solver, field)}
    notices.unheeded(path, solver, idle, f"has no effect with the type {kind} and the lr_policy {solver.lr_policy}")
    with naming(path):
        return optimizer(
            solver.base_lr,
            schedule=schedule(*(getattr(solver, field) for field in fields)),
            # Caffe clips the sum of the accumulated gradients, and the optimizer their mean.
            clip_norm=solver.clip_gradients / solver.iter_size if solver.clip_gradients >= 0 else None,
            **{decays[solver.regularization_type]: solver.weight_decay},
            **{name: getattr(solver, field) for field, name in names.items()},
        )
