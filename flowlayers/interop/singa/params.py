"""Makes Parameters from SINGA's params, with their initializers and their sharing."""

from __future__ import annotations

import collections
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from flowlayers.errors import NetError
from flowlayers.interop.documents import Notices
from flowlayers.layers.initializers import Initializer, Slot
from flowlayers.layers.parameter import Parameter
from flowlayers.wire.text import word


class Params:
    """A param with `share_from` uses its owner's Parameter, whose gradient is then the mean over all its users."""

    def __init__(self, layers: Sequence[Any], trained: Sequence[Any], gain: float, notices: Notices) -> None:
        """`trained` are the layers of the training phase. Every gradient is multiplied by `gain`."""
        self._specs: dict[str, Any] = {}
        users: dict[str, str] = {}
        for layer in layers:
            for at, spec in enumerate(layer.param):
                name = _name(layer, at)
                if users.setdefault(name, layer.name) != layer.name and not spec.share_from:
                    raise NetError(
                        f"{layer.name}: {users[name]} also has a param {name!r}; to share it, use share_from"
                    )
                self._specs.setdefault(name, spec)
                if spec.share_from:
                    reason = "has no effect beside share_from, which takes the owner's settings"
                    notices.warn_of_fields(name, spec, ("lr_scale", "wd_scale", "init"), reason)
        owners = (self._owner(_name(layer, at)) for layer in trained for at in range(len(layer.param)))
        self._share_counts, self._gain = collections.Counter(owners), gain
        self._made: dict[str, Parameter] = {}
        self.names: dict[str, str] = {}
        """SINGA's name for each parameter of the net."""

    def of(self, layer: Any, at: int, name: str) -> Parameter:
        """Returns the Parameter for the layer's param `at`. It is called `name` unless an earlier layer shares it."""
        owner = self._owner(_name(layer, at))
        if owner not in self._made:
            spec = self._specs[owner]
            name = f"{name}~{len(self.names)}" if name in self.names else name
            gain = self._gain / max(self._share_counts[owner], 1)
            self._made[owner] = Parameter(
                initializer(spec.init), rate=spec.lr_scale, decay=spec.wd_scale, gain=gain, name=name
            )
            self.names[name] = owner
        return self._made[owner]

    def _owner(self, name: str) -> str:
        chain = [name]
        while shared := self._specs[chain[-1]].share_from:
            if shared not in self._specs or shared in chain:
                problem = "leads back to it" if shared in chain else "no layer has"
                raise NetError(f"{chain[-1]}: has share_from {shared!r}, which {problem}")
            chain.append(shared)
        return chain[-1]


def initializer(init: Any) -> Initializer:
    kind = word(init, "type")

    def fill(slot: Slot, random: np.random.Generator) -> np.ndarray:
        rows, columns = (
            (slot.shape[0], math.prod(slot.shape[1:])) if len(slot.shape) > 1 else (1, math.prod(slot.shape))
        )
        fans = {"kGaussianSqrtFanIn": columns, "kUniformSqrtFanIn": columns / 3, "kUniformSqrtFanInOut": rows + columns}
        values = np.ones(slot.shape)
        if kind.startswith("kGaussian"):
            values = init.mean + init.std * random.standard_normal(slot.shape)
        elif kind.startswith("kUniform"):
            values = init.low + (init.high - init.low) * random.random(slot.shape)
        return values * (init.value / math.sqrt(fans.get(kind, 1)))

    return fill


def _name(layer: Any, at: int) -> str:
    return str(layer.param[at].name or f"{layer.name}_param{at}")
