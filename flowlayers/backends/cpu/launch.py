"""A kernel with its arguments, and how kernels receive them and call each other.

Every kernel is `kernel(task, worker, scratch, words)`: the number of a task, that of the thread which runs it, that
thread's scratch memory, and the arguments as 64-bit words.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import from_dtype, types
from numba.extending import intrinsic

from flowlayers.backends.cpu.compiling import digest, native
from flowlayers.backends.cpu.vectors import FLOATS, INDEX
from flowlayers.compiler.views import Buffer

PARAMETERS = (INDEX, INDEX, FLOATS, INDEX.as_pointer())
"""Those of every kernel, as LLVM's types."""


class At(NamedTuple):
    """An argument that points into a buffer."""

    buffer: Buffer
    offset: int = 0


class Launch:
    """`tasks` independent calls of the kernel at the address `function`.

    Arguments are ints, float32s, arrays (as pointers), Ats, and tuples of these. `cost` is a rough count of cycles, and
    `scratch` the floats of scratch memory that a task needs. The launch keeps its arrays alive.
    """

    def __init__(self, function: int, tasks: int, cost: float, arguments: tuple[Any, ...], scratch: int = 0) -> None:
        self.function, self.tasks, self.cost, self.scratch = function, tasks, cost, scratch
        self._values = list(_flattened(arguments))
        self.words = np.array([_word(value) for value in self._values], np.int64)
        self.buffers = {number: value.buffer for number, value in enumerate(self._values) if type(value) is At}
        """The words that hold only an offset so far, and the buffer whose address each one lacks."""
        self.kept: list[Any] = []
        """What else the words point to."""

    def resolve(self) -> Launch:
        """Adds the addresses of the buffers, which must have their memory by now."""
        for number, buffer in self.buffers.items():
            self.words[number] += buffer.storage.ctypes.data
            self.kept.append(buffer.storage)
        return self


def compiled(body: Callable[..., None], arguments: tuple[Any, ...]) -> int:
    """The address of a kernel that runs `body(task, scratch, rest, *arguments)`, for arguments of these types.

    `rest` points to any further words of the launch.
    """
    return _compile(body, _kinds(arguments)).address


def as_float32(numbers: Sequence[float]) -> tuple[np.float32, ...]:
    with np.errstate(over="ignore"):
        return tuple(np.array(numbers, np.float32))


def _flattened(arguments: tuple[Any, ...]) -> Iterator[Any]:
    for value in arguments:
        if type(value) is tuple:
            yield from _flattened(value)
        else:
            yield value


def _word(value: Any) -> int:
    if type(value) is At:
        return 4 * value.offset
    if isinstance(value, np.ndarray):
        return value.ctypes.data
    return int(value.view(np.uint32)) if isinstance(value, np.float32) else value


def _kinds(value: Any) -> Any:
    """A dtype for each pointer, and None for each int."""
    if type(value) is tuple:
        return tuple(map(_kinds, value))
    return np.dtype(np.float32) if type(value) is At else value.dtype if isinstance(value, np.ndarray) else None


def _numba_type(kind: Any) -> types.Type:
    if isinstance(kind, tuple):
        return types.Tuple([_numba_type(item) for item in kind])
    return types.int64 if kind is None else types.CPointer(from_dtype(kind))


@functools.cache
def _compile(body: Callable[..., None], kinds: tuple[Any, ...]) -> Any:
    def entry(task: int, worker: int, scratch: Any, words: Any) -> None:
        body(task, scratch, advanced(words, 1), *words[0])

    entry.__qualname__ = f"{body.__name__}_{digest(str(kinds))}"
    words = types.CPointer(_numba_type(kinds))
    return native(entry, types.void(types.int64, types.int64, types.CPointer(types.float32), words))


@intrinsic
def call(_: Any, function: Any, arguments: Any) -> Any:
    """Calls the C function at an address with a tuple of ints and pointers."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, given: Any) -> None:
        values = [builder.extract_value(given[1], number) for number in range(len(arguments))]
        kind = ir.FunctionType(ir.VoidType(), [value.type for value in values])
        builder.call(builder.inttoptr(given[0], kind.as_pointer()), values)

    return types.void(types.int64, arguments), emit


@intrinsic
def advanced(_: Any, pointer: Any, offset: Any) -> Any:
    """pointer + offset, in elements."""
    return pointer(pointer, types.int64), lambda context, builder, signature, given: builder.gep(given[0], [given[1]])
