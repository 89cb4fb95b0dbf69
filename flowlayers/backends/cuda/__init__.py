"""The CUDA back end. Its modules need the `cuda` extra, so they are imported only once a GPU has been found."""

from __future__ import annotations

import ctypes
import functools
import logging
from importlib import metadata
from typing import TYPE_CHECKING

from flowlayers.arguments import spelled
from flowlayers.compiler.device import Device
from flowlayers.errors import DeviceError
from flowlayers.extras import install_command

if TYPE_CHECKING:
    from flowlayers.backends.cuda.driver import Card

LEAST_CAPABILITY = (7, 5)
"""The oldest card that CUDA 13 compiles for."""

_NO_DEVICE, _STUB_LIBRARY = 100, 34
_FIRST_DRIVERS = {12: 525, 13: 580}
"""The first release of NVIDIA's driver for each major version of CUDA."""


class NoGpu(DeviceError):
    """There is no GPU, as against one that cannot be used."""


def usable_gpu(turn: int, precision: str) -> Device | None:
    """For "auto". If there is a GPU that cannot be used, one line says why."""
    try:
        return _open(0, turn, precision)
    except NoGpu:
        return None
    except DeviceError as error:
        _warn_once(f"using the CPU, because {' '.join(str(error).split())}")
        return None


def open_gpu(number: int, turn: int, precision: str) -> Device:
    """The GPU that comes `turn` places after `number`, or Numba's simulator if that is turned on."""
    if not _simulated():
        try:
            return _open(number, turn, precision)
        except NoGpu as error:
            if any(metadata.distributions(name="numba-cuda")):
                raise
            raise NoGpu(f"{error}. A GPU also needs the `cuda` extra; {install_command('cuda')}") from None
    _check_number(number, 1)
    from flowlayers.backends.cuda.simulator import Simulator

    return Simulator()


def _open(number: int, turn: int, precision: str) -> Device:
    count, driver_version = _ask_driver()
    if _simulated():
        raise NoGpu("cuda: only the simulator is here")
    _check_number(number, count)
    _check_packages(driver_version)
    from flowlayers.backends.cuda.device import Gpu

    number = (number + turn) % count
    try:
        card = _card(number)
        _self_check(card, precision)
        return Gpu(card, precision, open_gpu)
    except Exception as error:  # Numba and NVIDIA's compiler have many classes of error, and any may come here.
        cause = str(error) if isinstance(error, DeviceError) else f"its kernels cannot be built: {error!r:.300}"
        raise DeviceError(f"cuda:{number} cannot be used: {cause}") from error


def _ask_driver() -> tuple[int, int]:
    """The number of GPUs, and the driver's major version of CUDA. This needs no package, and takes no time."""
    absent = f"cuda: found no GPU with a working NVIDIA driver; check `nvidia-smi`, or use {_cpu_argument()}"
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        raise NoGpu(absent) from None
    count, version = ctypes.c_int(), ctypes.c_int()
    status = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    if status in (_NO_DEVICE, _STUB_LIBRARY) or not (status or count.value):
        raise NoGpu(absent)
    if status:
        advice = "check `nvidia-smi`; a process that was forked after CUDA had started cannot use it"
        raise DeviceError(f"NVIDIA's driver does not start (CUDA error {status}); {advice}")
    driver.cuDriverGetVersion(ctypes.byref(version))
    return count.value, version.value // 1000


def _simulated() -> bool:
    from numba import config

    return bool(config.ENABLE_CUDASIM)


def _check_number(number: int, count: int) -> None:
    if number >= count:
        raise DeviceError(f"cuda:{number}: GPUs are numbered from 0, and there {'is' if count == 1 else 'are'} {count}")


def _check_packages(driver_version: int) -> None:
    fix = f"use {_cpu_argument()}, or {install_command('cuda')}"
    try:
        toolkit, numpy, bindings = map(_version, ("numba-cuda", "numpy", "cuda-bindings"))
    except metadata.PackageNotFoundError as error:
        raise DeviceError(f"cuda needs the `cuda` extra ({error}); {fix}") from None
    # This numba-cuda uses names that NumPy 2.5 has dropped, and would fail only in the middle of compiling.
    if toolkit <= (0, 30) and numpy >= (2, 5):
        raise DeviceError("cuda: this numba-cuda does not work with NumPy 2.5 or later; run pip install 'numpy<2.5'")
    if driver_version < bindings[0]:
        release = f"release {_FIRST_DRIVERS[bindings[0]]} or later" if bindings[0] in _FIRST_DRIVERS else "a newer one"
        raise DeviceError(f"NVIDIA's driver is for CUDA {driver_version}, and CUDA {bindings[0]} needs {release}")
    try:
        import flowlayers.backends.cuda.device  # noqa: F401
    except Exception as error:  # A mismatch shows as an ImportError, an AttributeError or a RuntimeError.
        raise DeviceError(f"the packages of the `cuda` extra do not work together ({error}); {fix}") from error


def _version(package: str) -> tuple[int, ...]:
    return tuple(map(int, metadata.version(package).split(".")[:2]))


@functools.cache
def _card(number: int) -> Card:
    from flowlayers.backends.cuda.driver import Card

    card = Card(number)
    if card.capability < LEAST_CAPABILITY:
        found, least = (f"{major}.{minor}" for major, minor in (card.capability, LEAST_CAPABILITY))
        raise DeviceError(f"{card.name} has compute capability {found}, and the kernels need {least}")
    return card


@functools.cache
def _self_check(card: Card, precision: str) -> None:
    from flowlayers.backends.cuda import self_check
    from flowlayers.backends.cuda.device import Gpu

    self_check.check(Gpu(card, precision, open_gpu))


@functools.cache
def _warn_once(text: str) -> None:
    logging.getLogger("flowlayers").warning(text)


def _cpu_argument() -> str:
    return spelled('device="cpu"', "--device cpu")
