"""A GPU, or Numba's simulator of one, as a Device. All its work is queued, in order, on one CUDA stream."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import numpy as np

from flowlayers.errors import DeviceError
from flowlayers.kernels.cuda.copying import poke, widen
from flowlayers.kernels.cuda.launches import GPU, SIMULATOR, Launch, Storage, depth_splits, launches
from flowlayers.kernels.cuda.toolkit import SIMULATED, cuda
from flowlayers.kernels.cuda.uploading import Uploaded, Uploader
from flowlayers.kernels.device import Device
from flowlayers.kernels.operations import Operation
from flowlayers.kernels.views import View

POKED = 4
"""Writes of up to this many floats travel as a kernel's arguments."""

# A bias has too few values to fill a GPU, and Numba would say so for each such launch.
warnings.filterwarnings("ignore", message=r".*Grid size \d+ will likely result in GPU under-utilization")


class Gpu(Device):
    queues_work = True

    def __init__(self, number: int) -> None:
        self._number = number
        self._geometry = SIMULATOR if SIMULATED else GPU
        self._current: Any = contextlib.nullcontext() if SIMULATED else cuda.gpus[number]
        with self._allocating("a CUDA context"):
            self._stream = cuda.stream()

    def __reduce__(self) -> tuple[Any, ...]:
        return Gpu, (self._number,)

    def __str__(self) -> str:
        if SIMULATED:
            return "cuda (Numba's simulator)"
        name = self._current.name
        return f"cuda:{self._number} ({name.decode() if isinstance(name, bytes) else name})"

    def allocate(self, size: int, fill: float) -> Any:
        with self._allocating(f"{4 * size / 2**20:,.0f} MiB more"):
            storage = cuda.device_array(size, np.float32)
            storage[:] = np.float32(fill)
        return storage

    def part(self, storage: Any, start: int, size: int) -> Any:
        with self._current:  # Outside a context, Numba would open one on GPU 0.
            return super().part(storage, start, size)

    def write(self, view: View, values: Any) -> None:
        storage, geometry = view.buffer.storage, self._geometry
        with self._current:
            if isinstance(values, Uploaded):
                values.slot.filled.wait(self._stream)
                blocks = min(geometry.blocks, -(-view.buffer.size // geometry.threads))
                widen[blocks, geometry.threads, self._stream](values.slot.device, storage)
                values.slot.emptied.record(self._stream)
                return
            staged = np.zeros(max(view.buffer.size, POKED), np.float32)
            view.over(staged)[...] = values
            if view.buffer.size <= POKED:
                poke[1, 1, self._stream](storage, tuple(staged))
            else:
                storage.copy_to_device(staged, stream=self._stream)
                self._stream.synchronize()

    def read(self, view: View) -> np.ndarray:
        with self._current:
            self._stream.synchronize()
            return view.over(view.buffer.storage.copy_to_host()).copy()

    def wait(self) -> None:
        with self._current:
            self._stream.synchronize()

    def uploader(self, fields: Collection[str], depth: int) -> Uploader:
        # Besides those that wait, one batch is being filled, one is handed over and one is being read.
        return Uploader(self._current, fields, ring=depth + 3)

    def depth_splits(self, stack: int, rows: int, columns: int, depth: int) -> int:
        return depth_splits(stack, rows, columns, depth, self._geometry)

    def bind(self, operations: Sequence[Operation]) -> Callable[[], None]:
        with self._allocating("its kernels and their tables"):
            bound = [self._bound(launch) for operation in operations for launch in launches(operation, self._geometry)]

        def run() -> None:
            with self._current:
                for launch in bound:
                    launch()

        return run

    def _bound(self, launch: Launch) -> Callable[[], None]:
        grid, arguments = (
            (launch.blocks, launch.threads, self._stream, launch.shared_bytes),
            _on_device(launch.arguments),
        )
        if SIMULATED:  # The simulator keeps a grid on the kernel itself, where the next launch replaces it.
            return lambda: launch.kernel[grid](*arguments)
        return functools.partial(launch.kernel.specialize(*arguments)[grid], *arguments)

    @contextlib.contextmanager
    def _allocating(self, what: str) -> Iterator[None]:
        try:
            with self._current:
                yield
        except Exception as error:  # The class depends on the version of the driver's binding; the code does not.
            if "OUT_OF_MEMORY" not in str(error):
                raise
            advice = "use a smaller batch with Job's accumulate, or another GPU with --device cuda:N"
            raise DeviceError(f"cuda:{self._number} has too little free memory for {what}; {advice}") from error


def _on_device(argument: Any) -> Any:
    if isinstance(argument, tuple):
        return tuple(map(_on_device, argument))
    if isinstance(argument, Storage):
        return argument.buffer.storage[argument.offset :]
    return cuda.to_device(argument) if isinstance(argument, np.ndarray) else int(argument)
