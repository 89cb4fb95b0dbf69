"""Turns a kernel and its arguments into a native launch, compiled once and cached on disk."""

from __future__ import annotations

import functools
import hashlib
import logging
import struct
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numba import cfunc, from_dtype, njit, types
from numba.core import event
from numba.extending import models, register_jitable, register_model

kernel = register_jitable(error_model="numpy", _nrt=False)
"""Marks a function that kernels may call, or a kernel itself: `kernel(task, scratch, *arguments)`."""

_log = logging.getLogger("flowlayers")


@dataclass(frozen=True)
class Static:
    """An argument whose value is compiled into the kernel."""

    value: Hashable


class StaticType(types.Dummy):
    def __init__(self, value: Any) -> None:
        self.value = value
        super().__init__(f"static_{_digest(repr(value))}")


register_model(StaticType)(models.OpaqueModel)


class Launch:
    """`tasks` independent calls of a kernel. Arguments are ints, floats, arrays (as pointers), Statics and tuples.

    `cost` is a rough count of cycles. The launch keeps its arrays alive.
    """

    def __init__(self, body: Callable[..., None], tasks: int, cost: float, *arguments: Any) -> None:
        self.tasks, self.cost, self.arguments = tasks, cost, arguments
        self.function = _compile(body, _type_of(arguments))
        self.words = np.array(list(_words(arguments)), np.int64)


def _type_of(value: Any) -> types.Type:
    if isinstance(value, tuple):
        return types.Tuple([_type_of(item) for item in value])
    if isinstance(value, np.ndarray):
        return types.CPointer(from_dtype(value.dtype))
    if isinstance(value, Static):
        return StaticType(value.value)
    return types.float64 if isinstance(value, float) else types.int64


def _words(value: Any) -> Iterator[int]:
    if isinstance(value, tuple):
        for item in value:
            yield from _words(item)
    elif isinstance(value, np.ndarray):
        yield value.ctypes.data
    elif isinstance(value, float):
        yield from struct.unpack("q", struct.pack("d", value))
    else:
        yield 0 if isinstance(value, Static) else int(value)


@functools.cache
def _compile(body: Callable[..., None], arguments: types.Type) -> Any:
    def entry(task: int, scratch: Any, words: Any) -> None:
        body(task, scratch, *words[0])

    entry.__qualname__ = f"{body.__name__}_{_digest(str(arguments))}"
    return native(entry, types.void(types.int64, types.CPointer(types.float32), types.CPointer(arguments)))


def native(function: Callable[..., Any], signature: Any) -> Any:
    """Compiles a C-callable function, or loads it from the cache.

    Numba checks only the file that a cached function stands in. The name, which is also the cache entry's, is
    therefore made to depend on all the source that goes into kernels.
    """
    function.__qualname__ += f"_{_source_digest()}"
    with event.install_listener("numba:compile", _Announcer()):
        return cfunc(signature, cache=_can_cache(), error_model="numpy", _nrt=False)(function)


@functools.cache
def _can_cache() -> bool:
    """Numba tries the package's own folder and then the user's cache, and raises if it may write to neither."""
    try:
        njit(cache=True)(_digest)
    except RuntimeError:
        _log.warning("found no folder to cache kernels in, so each run compiles them anew; set NUMBA_CACHE_DIR")
        return False
    return True


class _Announcer(event.Listener):
    said = False

    def on_start(self, _: Any) -> None:
        if not _Announcer.said:
            _Announcer.said = True
            _log.info("compiling kernels for this CPU; they are cached for later runs")

    def on_end(self, _: Any) -> None:
        pass


@functools.cache
def _source_digest() -> str:
    folder = Path(__file__).parent
    files = [*sorted(folder.glob("*.py")), folder.parent / "llvm.py", folder.parents[1] / "compiler" / "formula.py"]
    return _digest("".join(file.read_text("utf-8") for file in files))


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
