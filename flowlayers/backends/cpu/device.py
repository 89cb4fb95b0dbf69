"""The CPU as a Device."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from flowlayers.backends.cpu import product
from flowlayers.backends.cpu.chain import launch_chain
from flowlayers.backends.cpu.elementwise import launch_elementwise
from flowlayers.backends.cpu.gather import launch_gather
from flowlayers.backends.cpu.launch import Launch
from flowlayers.backends.cpu.team import Schedule, aligned
from flowlayers.compiler.device import Caches, HostMemory
from flowlayers.compiler.kernels import Chain, Gather, Operation, Product
from flowlayers.errors import SettingError
from flowlayers.threads import available_cpus


class Cpu(HostMemory):
    suits_winograd = True
    vectorises_stacks = True
    parameter_order = (2, 3, 1, 0)  # A convolution's filters are the columns of its product.
    least_contiguous_run = 1024

    def __init__(self, threads: int | None = None) -> None:
        if threads is not None and threads < 1:
            raise SettingError(f"threads: expects at least 1, but got {threads}")
        self.threads = threads or available_cpus()
        self.caches = Caches(self.threads, inner=2**16, outer=2**20)

    def __str__(self) -> str:
        return f"cpu ({self.threads} thread{'s' * (self.threads > 1)})"

    def allocate(self, size: int, fill: float) -> np.ndarray:
        storage = aligned(size)
        storage.fill(fill)
        return storage

    def depth_splits(self, stack: int, rows: int, columns: int, depth: int) -> int:
        return product.depth_splits(1 if columns == 1 else stack, rows, depth, self.threads)

    def panel_width(self, columns: int) -> int:
        return product.panel_width(columns)

    def bind(self, operations: Sequence[Operation | Chain]) -> Callable[[], None]:
        return Schedule([_launch(operation, self.threads).resolve() for operation in operations], self.threads)


def _launch(operation: Operation | Chain, threads: int = 1) -> Launch:
    if isinstance(operation, Chain):
        return launch_chain(operation, _launch)
    if isinstance(operation, Product):
        return product.launch_product(operation, threads)
    if isinstance(operation, Gather):
        return launch_gather(operation, threads)
    return launch_elementwise(operation, threads)
