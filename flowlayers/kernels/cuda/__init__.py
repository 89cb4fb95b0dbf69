"""The CUDA back end. Its modules need the `cuda` extra, so they are imported only once a GPU is wanted."""

from __future__ import annotations

import ctypes
from importlib import metadata

from flowlayers.errors import DeviceError
from flowlayers.extras import install_command
from flowlayers.kernels.device import Device


def open_gpu(number: int, simulator_will_do: bool, turn: int = 0) -> Device:
    """The GPU that comes `turn` places after `number`, or an error that says why there is none."""
    try:
        if not simulator_will_do:
            ctypes.CDLL("libcuda.so.1")  # With no driver, this spares "auto" the second that importing CUDA takes.
    except OSError as error:
        raise DeviceError("cuda: found no NVIDIA driver") from error
    try:
        _check_numpy()
        from flowlayers.kernels.cuda.toolkit import SIMULATED, cuda
    except ImportError as error:
        fix = f"use --device cpu, or {install_command('cuda')}"
        raise DeviceError(f"cuda needs the `cuda` extra ({error}); {fix}") from error
    if SIMULATED and not simulator_will_do:
        raise DeviceError("cuda: only the simulator is here")
    if not cuda.is_available():
        raise DeviceError("cuda: found no GPU with a working NVIDIA driver; check `nvidia-smi`, or use --device cpu")
    count = 1 if SIMULATED else len(cuda.gpus)
    if number >= count:
        raise DeviceError(f"cuda:{number}: GPUs are numbered from 0, and there {'is' if count == 1 else 'are'} {count}")

    from flowlayers.kernels.cuda.device import Gpu

    return Gpu((number + turn) % count)


def _check_numpy() -> None:
    """numba-cuda 0.30 uses names that NumPy 2.5 has dropped, and would fail only in the middle of compiling."""
    toolkit, numpy = (tuple(map(int, metadata.version(name).split(".")[:2])) for name in ("numba-cuda", "numpy"))
    if toolkit <= (0, 30) and numpy >= (2, 5):
        raise DeviceError("cuda: this numba-cuda does not work with NumPy 2.5 or later; run pip install 'numpy<2.5'")
