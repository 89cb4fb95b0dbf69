"""A job's updater and its learning rate."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from flowlayers.errors import SettingError
from flowlayers.interop.documents import Notices, naming
from flowlayers.optim import optimizers, schedules
from flowlayers.wire.text import given, word


def optimizer_of(path: Path, updater: Any, notices: Notices) -> optimizers.Optimizer:
    kind = word(updater, "type")
    idle = {"kAdaGrad": ("momentum", "rmsprop_conf"), "kRMSProp": ("momentum",)}.get(kind, ("delta", "rmsprop_conf"))
    notices.unheeded(path, updater, idle, f"has no effect on the updater {kind}")
    with naming(f"{path}: updater"):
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
    notices.unheeded(path, rate, others, f"has no effect on a learning_rate of type {kind}")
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
