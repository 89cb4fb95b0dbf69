"""Turns a Numba CUDA kernel into machine code, once: the result is kept on disk for later processes."""

from __future__ import annotations

import functools
import hashlib
import inspect
import logging
import re
import warnings
import zlib
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
from cuda.core import Linker, LinkerOptions, ObjectCode
from numba import cuda
from numba.cuda import types

from flowlayers.backends.cuda.driver import Array, Card, Function, load_function
from flowlayers.cache import cache_path, store

_TOOLS = ("numba", "numba-cuda", "llvmlite", "cuda-core", "nvidia-nvvm", "nvidia-nvjitlink")
_SHARED_SOURCE = ("compiling.py", "intrinsics.py", "tiling.py", "../llvm.py", "../../compiler/formula.py")
_OPTIONS = {"device": False, "abi": "numba", "output": "ltoir", "debug": False, "opt": True}
"""The last two override Numba's environment variables, so that one run with those set cannot spoil the cache."""

_log = logging.getLogger("flowlayers")


@dataclass(frozen=True)
class Kernel:
    """`make(*settings)` gives the Python function. Its blocks have `threads`, and `resident` of them fit on an SM."""

    make: Callable[..., Callable[..., None]] = field(repr=False)
    settings: tuple[Hashable, ...]
    threads: int
    resident: int = 1


@dataclass(frozen=True)
class Launch:
    """Arguments are ints, Arrays, NumPy arrays that are yet to be uploaded, and named tuples of these.

    The kernel sees an int as an int32, and an array as a pointer.
    """

    kernel: Kernel
    blocks: int
    arguments: tuple[Any, ...]

    def flat_arguments(self) -> Iterator[Any]:
        for argument in self.arguments:
            yield from argument if isinstance(argument, tuple) else [argument]


def function_for(card: Card, launch: Launch) -> Function:
    """The launch's kernel, loaded on the current card."""
    return _load(card, launch.kernel, tuple(map(_type_of, launch.arguments)))


def _type_of(argument: Any) -> Any:
    if isinstance(argument, tuple):
        return types.BaseTuple.from_types([_type_of(item) for item in argument], type(argument))
    if isinstance(argument, Array | np.ndarray):
        return types.CPointer(getattr(types, argument.dtype.name))
    return types.int32


@functools.cache
def _load(card: Card, kernel: Kernel, signature: tuple[Any, ...]) -> Function:
    cubin = machine_code(kernel, signature, card.capability)
    # Numba does not say what it named the kernel, but the section that holds its arguments bears that name.
    (name, *_) = re.findall(rb"\.nv\.constant0\.(\w+)", cubin)
    return Function(load_function(cubin, name), kernel.threads)


def machine_code(kernel: Kernel, signature: tuple[Any, ...], capability: tuple[int, int]) -> bytes:
    """A cubin, from the cache if it is there."""
    source = _source_digest(inspect.getfile(kernel.make))
    path = cache_path("cuda", [kernel.make.__name__, repr(kernel), str(signature), capability, source])
    try:
        cubin = zlib.decompress(path.read_bytes())  # That verifies a checksum; the driver would trust a damaged file.
    except (OSError, zlib.error):
        cubin = _compile(kernel, signature, capability)
        store(path, lambda file: file.write(zlib.compress(cubin)))
    return cubin


def _compile(kernel: Kernel, signature: tuple[Any, ...], capability: tuple[int, int]) -> bytes:
    _announce()
    function, bounds = kernel.make(*kernel.settings), (kernel.threads, kernel.resident)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Numba's notes on its own passes are of no use to a user.
        code, _ = cuda.compile(function, signature, cc=capability, launch_bounds=bounds, **_OPTIONS)
    # Where registers are limited, the assembler must not spend them on optional gains, and then spill in the loop.
    thrift = ["--register-usage-level=0"] if kernel.resident > 1 else None
    options = LinkerOptions(arch="sm_{}{}".format(*capability), link_time_optimization=True, ptxas_options=thrift)
    return bytes(Linker(ObjectCode.from_ltoir(code), options=options).link("cubin").code)


@functools.cache
def _announce() -> None:
    _log.info("compiling kernels for this GPU; they are cached for later runs")


@functools.cache
def _source_digest(kernel_file: str) -> str:
    """Covers the file of a kernel, the files that kernels share, and the versions of what compiles them."""
    files = [Path(kernel_file), *(Path(__file__).parent / name for name in _SHARED_SOURCE)]
    versions = [package.version for name in _TOOLS for package in metadata.distributions(name=name)]
    return hashlib.sha256(b"".join(file.read_bytes() for file in files) + repr(versions).encode()).hexdigest()
