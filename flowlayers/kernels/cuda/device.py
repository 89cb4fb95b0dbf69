"""A GPU, or Numba's simulator of one, as a Device."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from flowlayers.kernels.cuda.launches import GPU, SIMULATOR, Storage, depth_splits, launches
from flowlayers.kernels.cuda.toolkit import SIMULATED, cuda
from flowlayers.kernels.device import Device
from flowlayers.kernels.operations import Operation
from flowlayers.kernels.views import View


class Gpu(Device):
    def __init__(self, number: int) -> None:
        self._number = number
        self._geometry = SIMULATOR if SIMULATED else GPU
        self._current: Any = contextlib.nullcontext() if SIMULATED else cuda.gpus[number]

    def __str__(self) -> str:
        if SIMULATED:
            return "cuda (Numba's simulator)"
        name = self._current.name
        return f"cuda:{self._number} ({name.decode() if isinstance(name, bytes) else name})"

    def allocate(self, size: int, fill: float) -> Any:
        with self._current:
            return cuda.to_device(np.full(size, fill, np.float32))

    def write(self, view: View, values: Any) -> None:
        staged = np.empty(view.buffer.size, np.float32)
        view.over(staged)[...] = values
        with self._current:
            view.buffer.storage.copy_to_device(staged)

    def read(self, view: View) -> np.ndarray:
        with self._current:
            return view.over(view.buffer.storage.copy_to_host()).copy()

    def wait(self) -> None:
        with self._current:
            cuda.synchronize()

    def depth_splits(self, stack: int, rows: int, columns: int, depth: int) -> int:
        return depth_splits(stack, rows, columns, depth, self._geometry)

    def bind(self, operations: Sequence[Operation]) -> Callable[[], None]:
        wanted = [launch for operation in operations for launch in launches(operation, self._geometry)]
        with self._current, warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=".*Grid size")  # A bias has too few values to fill a GPU.
            bound: list[Any] = [
                (each.kernel, (each.blocks, each.threads, 0, each.shared_bytes), _on_device(each.arguments))
                for each in wanted
            ]
            if not SIMULATED:  # The simulator keeps a grid on the kernel itself, where the next launch replaces it.
                bound = [(kernel[grid], (), arguments) for kernel, grid, arguments in bound]

        def run() -> None:
            with self._current:
                for kernel, grid, arguments in bound:
                    (kernel[grid] if grid else kernel)(*arguments)

        return run


def _on_device(argument: Any) -> Any:
    if isinstance(argument, tuple):
        return tuple(map(_on_device, argument))
    if isinstance(argument, Storage):
        return argument.buffer.storage[argument.offset :]
    return cuda.to_device(argument) if isinstance(argument, np.ndarray) else int(argument)
