"""A learned array's settings, and the ways in which it can start."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Literal

import numpy as np

from flowlayers.errors import SettingError
from flowlayers.tensor.shapes import Shape

Fan = Literal["in", "out", "average", "in+units"]


@dataclass(frozen=True)
class Slot:
    """A parameter as its layer sees it: the shape, and the `default` initializer.

    `units` are the axes that run over output units. `mask`, if given, zeroes the entries that the layer never uses.
    A slot that is not `learned`, such as a running mean, is saved with the model but has no gradient.
    """

    shape: Shape
    default: Initializer
    units: tuple[int, ...] = (0,)
    learned: bool = True
    mask: np.ndarray | None = None

    @property
    def inputs_axis(self) -> int:
        """The axis that runs over input channels: the first that is not one of `units`."""
        return next((axis for axis in range(len(self.shape)) if axis not in self.units), 0)

    def fan(self, kind: Fan) -> float:
        """Weights into one output unit ("in"), out of one input channel ("out"), or a mix of these."""
        used = math.prod(self.shape) * (1 if self.mask is None else float(self.mask.mean()))
        units = math.prod(self.shape[axis] for axis in self.units)
        inward, outward = used / units, used / self.shape[self.inputs_axis]
        fans = {"in": inward, "out": outward, "average": (inward + outward) / 2, "in+units": inward + units}
        if kind not in fans:
            raise SettingError(f"fan: expects one of {', '.join(fans)}, but got {kind!r}")
        return fans[kind]


Initializer = Callable[[Slot, np.random.Generator], np.ndarray]


@dataclass(frozen=True)
class Constant:
    value: float = 0.0

    def __call__(self, slot: Slot, random: np.random.Generator) -> np.ndarray:
        return np.full(slot.shape, self.value)


@dataclass(frozen=True)
class Uniform:
    """Between `low` and `high`, divided by fan^`power` where a `fan` is named."""

    low: float = -1.0
    high: float = 1.0
    fan: Fan | None = None
    power: float = 0.5

    def __call__(self, slot: Slot, random: np.random.Generator) -> np.ndarray:
        return random.uniform(self.low, self.high, slot.shape) / (slot.fan(self.fan) ** self.power if self.fan else 1)


@dataclass(frozen=True)
class Gaussian:
    """Normal, divided by √fan where a `fan` is named. `sparse` is how many outputs an input reaches, on average."""

    mean: float = 0.0
    std: float = 1.0
    fan: Fan | None = None
    sparse: float | None = None

    def __call__(self, slot: Slot, random: np.random.Generator) -> np.ndarray:
        values = random.normal(self.mean, self.std, slot.shape) / (math.sqrt(slot.fan(self.fan)) if self.fan else 1)
        if self.sparse is not None:
            values *= random.random(slot.shape) < self.sparse / slot.shape[slot.units[-1]]
        return values


@dataclass(frozen=True)
class Xavier:
    """Uniform with variance 1 / fan."""

    fan: Fan = "in"

    def __call__(self, slot: Slot, random: np.random.Generator) -> np.ndarray:
        return Uniform(-math.sqrt(3), math.sqrt(3), self.fan)(slot, random)


@dataclass(frozen=True)
class Msra:
    """Normal with variance 2 / fan, which suits ReLU nets."""

    fan: Fan = "in"

    def __call__(self, slot: Slot, random: np.random.Generator) -> np.ndarray:
        return Gaussian(0, math.sqrt(2), self.fan)(slot, random)


@dataclass(frozen=True, eq=False)
class Parameter:
    """Layers that are given the same Parameter object share its values; equal settings alone tie nothing.

    `rate` and `decay` multiply the optimizer's, and `gain` multiplies the gradient before decay is added: 1/2 gives the
    mean over two layers that share it. After each update, the weights of each unit are scaled to an L2 norm of exactly
    `norm`, or of at most `norm_limit`: an output unit's incoming weights, or with `norm_per="input"` an input's
    outgoing ones. The name defaults to `<first layer that uses it>.<field>`.
    """

    initializer: Initializer | None = None
    _: KW_ONLY
    rate: float = 1.0
    decay: float = 1.0
    gain: float = 1.0
    frozen: bool = False
    norm: float | None = None
    norm_limit: float | None = None
    norm_per: Literal["output", "input"] = "output"
    name: str | None = None

    def __post_init__(self) -> None:
        if self.initializer is not None and not callable(self.initializer):
            raise SettingError(f"Parameter: expects an initializer such as fl.init.Xavier(), not {self.initializer!r}")
        if not (self.rate >= 0 and self.decay >= 0):
            raise SettingError(f"Parameter: rate and decay cannot be negative, but are {self.rate} and {self.decay}")
        if not self.gain > 0:
            raise SettingError(f"Parameter: gain must be above 0, but is {self.gain}")
        if any(norm is not None and not norm > 0 for norm in (self.norm, self.norm_limit)):
            raise SettingError("Parameter: norm and norm_limit must be above 0, or None to switch them off")
        if self.norm_per not in ("output", "input"):
            raise SettingError(f"Parameter: norm_per expects 'output' or 'input', but got {self.norm_per!r}")
