"""The CPU as a Device."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from flowlayers.backends.cpu import product
from flowlayers.backends.cpu.compiling import Launch
from flowlayers.backends.cpu.elementwise import launch_elementwise
from flowlayers.backends.cpu.gather import launch_gather
from flowlayers.backends.cpu.team import Schedule, aligned
from flowlayers.compiler.device import HostMemory
from flowlayers.compiler.kernels import Gather, Operation, Product
from flowlayers.errors import SettingError
from flowlayers.threads import available_cpus


class Cpu(HostMemory):
    suits_winograd = True

    def __init__(self, threads: int | None = None) -> None:
        if threads is not None and threads < 1:
            raise SettingError(f"threads: expects at least 1, but got {threads}")
        self.threads = threads or available_cpus()

    def __str__(self) -> str:
        return f"cpu ({self.threads} thread{'s' * (self.threads > 1)})"

    def allocate(self, size: int, fill: float) -> np.ndarray:
        storage = aligned(size)
        storage.fill(fill)
        return storage

    def depth_splits(self, stack: int, rows: int, columns: int, depth: int) -> int:
        return product.depth_splits(stack, rows, depth, self.threads)

    def bind(self, operations: Sequence[Operation]) -> Callable[[], None]:
        return Schedule([self._launch(operation) for operation in operations], self.threads, product.SCRATCH)

    def _launch(self, operation: Operation) -> Launch:
        if isinstance(operation, Product):
            return product.launch_product(operation, self.threads)
        if isinstance(operation, Gather):
            return launch_gather(operation, self.threads)
        return launch_elementwise(operation, self.threads)
