"""Opens a device by its name."""

from __future__ import annotations

from flowlayers.compiler.device import Device
from flowlayers.errors import SettingError

PRECISIONS = ("float32", "tf32")


def open_device(
    name: str | Device = "auto", threads: int | None = None, turn: int = 0, precision: str = "float32"
) -> Device:
    """ "cpu", "cuda", "cuda:N", or "auto": the first GPU if one can be used, else the CPU.

    The ranks of a host each give their `turn`, and so take the GPUs one after another. The precision "tf32" lets
    matrix products use tensor cores where there are any.
    """
    if precision not in PRECISIONS:
        raise SettingError(f"precision: expects {' or '.join(PRECISIONS)}, but got {precision!r}")
    if isinstance(name, Device):
        if precision not in ("float32", name.precision):
            raise SettingError(f"precision: {name} is open already, with {name.precision}; give the device by name")
        return name
    kind, _, number = name.partition(":")
    if name not in ("auto", "cpu", "cuda") and not (kind == "cuda" and number.isdecimal()):
        raise SettingError(f"device: expects auto, cpu, cuda or cuda:N, but got {name!r}")
    if kind != "cpu":
        from flowlayers.backends import cuda

        if kind == "cuda":
            return cuda.open_gpu(int(number or 0), turn, precision)
        if gpu := cuda.usable_gpu(turn, precision):
            return gpu
    from flowlayers.backends.cpu.device import Cpu

    return Cpu(threads)
