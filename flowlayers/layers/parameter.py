"""A learned array's settings."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass
from typing import Literal

from flowlayers.errors import SettingError
from flowlayers.layers.initializers import Initializer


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
