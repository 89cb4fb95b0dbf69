"""The programs that work on all parameters at once: the update, and running means of gradients."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from flowlayers.compiler.allocate import Layout
from flowlayers.compiler.program import Program
from flowlayers.distributed.messages import Messages
from flowlayers.net.node import Variable
from flowlayers.net.store import Store
from flowlayers.optim.optimizers import LevenbergMarquardt, Optimizer
from flowlayers.tensor.tensor import Tensor


class Update:
    """One pass over each named parameter. The rate is read from device memory, so a schedule rebuilds nothing.

    All parameters have one formula, and their own settings are its constants. So a GPU updates them in one launch.
    """

    def __init__(self, store: Store, optimizer: Optimizer, names: Sequence[str]) -> None:
        self._store, self._optimizer = store, optimizer
        program, keys = Program(store.device), ["rate", *optimizer._scalars(0)]
        self._scalars = store.device.array((len(keys),))
        scalars = {key: program.tensor(self._scalars)[k] for k, key in enumerate(keys)}
        gradients = {name: program.tensor(store.companion("backward", name)) for name in names if store.holds(name)}
        if optimizer.clip_norm is not None and names:
            squares = {name: (g * g).sum() for name, g in gradients.items()}
            terms = [square for name, square in squares.items() if name not in store.spreads]
            if not store.spreads.keys().isdisjoint(names):
                own = sum((squares[name] for name in squares if name in store.spreads), program.full((), 0))
                terms += Messages(program, store.ranks).total(own)
            norm = np.sqrt(functools.reduce(operator.add, terms))
            shrink = optimizer.clip_norm / np.maximum(norm, optimizer.clip_norm)
            scalars["shrink"] = shrink
        for name in names:  # A checkpoint asks every rank for the same arrays.
            for kind, start in optimizer._state().items():
                store.companion(kind, name, start)
            if isinstance(optimizer, LevenbergMarquardt):
                store.companion("mean curvature", name)
        with program.uncut():
            for name, gradient in gradients.items():
                # Broadcast first, a product of scalars is part of the formula and not a pass of its own.
                self._record(program, name, gradient, {k: x.broadcast_to(gradient.shape) for k, x in scalars.items()})
        for name in gradients:
            _constrain(program.tensor(store.parameters[name]), store.net.variables[name])
        (self._run,) = Layout(program).link()

    def __call__(self, rate: float, updates: int) -> None:
        self._store.touch()
        self._store.device.write(self._scalars, [rate, *self._optimizer._scalars(updates).values()])
        self._run()

    def _record(self, program: Program, name: str, gradient: Any, scalars: dict[str, Tensor]) -> None:
        store, optimizer = self._store, self._optimizer
        variable, weight = store.net.variables[name], program.tensor(store.parameters[name])
        rate = scalars["rate"] * variable.settings.rate
        gradient = (gradient * scalars["shrink"] if "shrink" in scalars else gradient) * variable.settings.gain
        decay = variable.settings.decay * optimizer.weight_decay * weight
        if optimizer._decays_gradient:
            gradient = gradient + decay
        if optimizer.l1_decay:
            gradient = gradient + variable.settings.decay * optimizer.l1_decay * np.sign(weight)
        state = {kind: program.tensor(store.companion(kind, name)) for kind in optimizer._state()}
        known = {**scalars, **state}
        if isinstance(optimizer, LevenbergMarquardt):
            known["curvature"] = program.tensor(store.companion("mean curvature", name))
        step, new = optimizer._rule(gradient, rate, known)
        if not optimizer._decays_gradient:
            step = step + rate * decay
        changes: list[Any] = [(weight, weight - step), *((array, new[kind]) for kind, array in state.items())]
        halted = program.tensor(store.fault) > 0
        program.assign(*((old, np.where(halted, old, changed)) for old, changed in changes))


def _constrain(weight: Tensor, variable: Variable) -> None:
    settings, kept = variable.settings, variable.norm_axes
    if settings.norm is None and settings.norm_limit is None:
        return
    norm = np.sqrt((weight * weight).sum([axis for axis in range(weight.ndim) if axis not in kept], keepdims=True))
    if settings.norm is not None:
        weight[:] = weight * np.where(norm > 0, settings.norm / norm, 1)
    else:
        weight[:] = weight * np.where(norm > settings.norm_limit, settings.norm_limit / norm, 1)


class Blend:
    """target += share·(source - target) for two kinds of companion of each named parameter."""

    def __init__(self, store: Store, target: str, source: str, names: Sequence[str]) -> None:
        self._device, self._share = store.device, store.device.array(())
        program = Program(store.device)
        share = program.tensor(self._share)
        for name in names:
            new: Any
            old, new = (program.tensor(store.companion(kind, name)) for kind in (target, source))
            program.assign((old, np.where(share == 1, new, old + share * (new - old))))
        (self._run,) = Layout(program).link()

    def __call__(self, share: float) -> None:
        self._device.write(self._share, share)
        self._run()
