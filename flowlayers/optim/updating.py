"""The programs that work on all parameters at once: the update, and running means of gradients."""

from __future__ import annotations

import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from flowlayers.compiler.passes import compile_graph
from flowlayers.errors import SettingError
from flowlayers.net.messages import Messages
from flowlayers.net.node import Variable
from flowlayers.net.store import Store, array_input
from flowlayers.optim.optimizers import AdamW, LevenbergMarquardt, Optimizer
from flowlayers.tensor.graph import Tape, active_tape, mixes_values
from flowlayers.tensor.tensor import Tensor, full, write_back


class Update:
    """One pass over each named parameter. The rate is read from device memory, so a schedule rebuilds nothing.

    All parameters have one formula, and their own settings are its constants. So a GPU updates them in one launch.
    """

    def __init__(self, store: Store, optimizer: Optimizer, names: Sequence[str]) -> None:
        self._store, self._optimizer, keys = store, optimizer, ["rate", *optimizer.scalars(0)]
        self._scalars = store.device.array((len(keys),))
        for name in names:  # A checkpoint asks every rank for the same arrays.
            for kind, start in optimizer.state().items():
                store.buffer_for(kind, name, start)
            if isinstance(optimizer, LevenbergMarquardt):
                store.buffer_for("mean curvature", name)
        with Tape() as tape:
            scalars = dict(zip(keys, array_input("scalars", self._scalars), strict=True))
            fault = array_input("fault", store.fault)
            gradients = {name: self._buffer("backward", name) for name in names if store.holds(name)}
            if optimizer.clip_norm is not None and names:
                scalars["shrink"] = optimizer.clip_norm / np.maximum(self._norm(gradients, names), optimizer.clip_norm)
            for name, gradient in gradients.items():
                # Broadcast first, a product of scalars is part of the formula and not a kernel of its own.
                spread = {key: np.broadcast_to(x, gradient.shape) for key, x in scalars.items()}
                self._record(name, gradient, spread, np.broadcast_to(fault, gradient.shape) > 0)
        (self._run,) = compile_graph(tape.graph(), store.device, folds=False).link()

    def __call__(self, rate: float, updates: int) -> None:
        self._store.touch()
        self._store.device.write(self._scalars, [rate, *self._optimizer.scalars(updates).values()])
        self._run()

    def _buffer(self, kind: str, name: str) -> Any:
        return array_input(f"{kind} of {name}", self._store.buffer_for(kind, name))

    def _norm(self, gradients: Mapping[str, Tensor], names: Sequence[str]) -> Any:
        """The joint L2 norm, also over the parts of parameters that other ranks hold."""
        spreads, squares = self._store.spreads, {name: (g * g).sum() for name, g in gradients.items()}
        terms = [square for name, square in squares.items() if name not in spreads]
        if not spreads.keys().isdisjoint(names):
            own = sum((squares[name] for name in squares if name in spreads), full((), 0))
            terms += Messages(self._store.ranks).total(own)
        return np.sqrt(functools.reduce(operator.add, terms))

    def _record(self, name: str, gradient: Any, scalars: Mapping[str, Any], halted: Any) -> None:
        optimizer, variable = self._optimizer, self._store.net.variables[name]
        weight, rate = array_input(name, self._store.parameters[name]), scalars["rate"] * variable.settings.rate
        gradient = (gradient * scalars["shrink"] if "shrink" in scalars else gradient) * variable.settings.gain
        decay = variable.settings.decay * optimizer.weight_decay * weight
        if not isinstance(optimizer, AdamW):
            gradient = gradient + decay
        if optimizer.l1_decay:
            gradient = gradient + variable.settings.decay * optimizer.l1_decay * np.sign(weight)
        state = {kind: self._buffer(kind, name) for kind in optimizer.state()}
        known = {key: x.copy() for key, x in {"weight": weight, **scalars, **state}.items()}
        if isinstance(optimizer, LevenbergMarquardt):
            known["curvature"] = self._buffer("mean curvature", name)
        title, start = type(optimizer).__name__, len(active_tape().nodes)
        result = optimizer.rule(gradient, rate, known)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
            raise SettingError(f"{title}: rule must give the step and then a dict of the new state")
        step, new = result
        sources = [x.node for x in (gradient, weight, *state.values())]
        if self._store.is_cut(name) and mixes_values(active_tape().graph().nodes[start:], sources):
            raise SettingError(f"{title} is not elementwise, so it needs {name} whole; do not split it by features")
        if missing := state.keys() - new.keys():
            raise SettingError(f"{title}: rule gave no new {', '.join(sorted(missing))}")
        if isinstance(optimizer, AdamW):
            step = step + rate * decay
        changes = [(weight, _constrained(weight - step, variable)), *((x, new[kind]) for kind, x in state.items())]
        write_back(*((old, np.where(halted, old, changed)) for old, changed in changes))


def _constrained(weight: Any, variable: Variable) -> Any:
    settings, kept = variable.settings, variable.norm_axes
    if settings.norm is None and settings.norm_limit is None:
        return weight
    norm = np.linalg.norm(weight, axis=tuple(axis for axis in range(weight.ndim) if axis not in kept), keepdims=True)
    if settings.norm is not None:
        return weight * np.where(norm > 0, settings.norm / norm, 1)
    return weight * np.where(norm > settings.norm_limit, settings.norm_limit / norm, 1)


class Blend:
    """target += share·(source - target), for two kinds of buffer of each named parameter.

    A `source` of None is the parameter itself.
    """

    def __init__(self, store: Store, target: str, source: str | None, names: Sequence[str]) -> None:
        self._device, self._share = store.device, store.device.array(())
        with Tape() as tape:
            scalar = array_input("share", self._share)
            for name in names:
                old = array_input(f"{target} of {name}", store.buffer_for(target, name))
                new = array_input(name, store.buffer_for(source, name) if source else store.parameters[name])
                share = np.broadcast_to(scalar, old.shape)
                write_back((old, np.where(share == 1, new, old + share * (new - old))))
        (self._run,) = compile_graph(tape.graph(), store.device).link()

    def __call__(self, share: float) -> None:
        self._device.write(self._share, share)
        self._run()
