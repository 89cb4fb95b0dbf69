"""A device for programs that are recorded only to be looked at."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from flowlayers.compiler.device import Device
from flowlayers.compiler.kernels import Operation
from flowlayers.compiler.views import View


class Sketch(Device):
    """It has no memory and runs nothing. Its products are the plain ones, so their FLOPs are the definition's."""

    def allocate(self, size: int, fill: float) -> object:
        return object()

    def write(self, view: View, values: Any) -> None:
        pass

    def depth_splits(self, stack: int, rows: int, columns: int, depth: int) -> int:
        return 1

    def read(self, view: View) -> np.ndarray:
        raise TypeError("a sketch holds no values")

    def bind(self, operations: Sequence[Operation]) -> Callable[[], None]:
        raise TypeError("a sketch cannot run")
