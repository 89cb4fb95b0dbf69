"""The CUDA driver's cards, memory, streams, events and graphs as objects that free what they own.

Numba's own versions of these cost about a hundred times as much host time for each launch, and it has no graphs.
Every method needs its card to be current, as in `with card:`.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import gc
import struct
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from cuda.bindings import driver

from flowlayers.arguments import spelled
from flowlayers.errors import DeviceError

_SUCCESS = driver.CUresult.CUDA_SUCCESS
_BUSY = "it is busy, since another process has it to itself; see `nvidia-smi`"
_MEANINGS = {
    driver.CUresult.CUDA_ERROR_DEVICE_UNAVAILABLE: _BUSY,
    driver.CUresult.CUDA_ERROR_CONTEXT_ALREADY_IN_USE: _BUSY,
    driver.CUresult.CUDA_ERROR_NOT_INITIALIZED: "CUDA does not work in a forked process; start it with `spawn`",
}


class OutOfMemory(DeviceError):
    """The driver could not allocate."""


def call(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls a function of the driver, and returns its result or raises its error."""
    returned = function(*arguments)
    if (status := returned[0]) != _SUCCESS:
        kind = OutOfMemory if status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY else DeviceError
        raise kind(_MEANINGS.get(status, f"the CUDA driver's {function.__name__} gave {status.name}"))
    return returned[-1]


class Card:
    """A GPU. Its context is the primary one, which Numba, CuPy and PyTorch use too."""

    def __init__(self, number: int) -> None:
        call(driver.cuInit, 0)
        self.number, self._device = number, call(driver.cuDeviceGet, number)
        self.name = call(driver.cuDeviceGetName, 256, self._device).partition(b"\0")[0].decode()
        self.capability = self._attribute("COMPUTE_CAPABILITY_MAJOR"), self._attribute("COMPUTE_CAPABILITY_MINOR")
        self.multiprocessors = self._attribute("MULTIPROCESSOR_COUNT")

    @functools.cached_property
    def _context(self) -> Any:
        return call(driver.cuDevicePrimaryCtxRetain, self._device)

    def __enter__(self) -> None:
        call(driver.cuCtxPushCurrent, self._context)

    def __exit__(self, *_: object) -> None:
        driver.cuCtxPopCurrent()

    def free_with(self, owner: object, destroy: Callable[[Any], Any], handle: Any) -> None:
        """Destroys a handle once `owner` is gone, and all work that may use it has finished."""

        def free() -> None:
            # Errors are ignored: after a fault or a fork every call fails, and there is nobody to tell.
            if driver.cuCtxPushCurrent(self._context)[0] == _SUCCESS:
                driver.cuCtxSynchronize()
                destroy(handle)
                driver.cuCtxPopCurrent()

        weakref.finalize(owner, free).atexit = False

    def _attribute(self, name: str) -> int:
        attribute = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return call(driver.cuDeviceGetAttribute, attribute, self._device)


class Array:
    """`size` values in a card's memory. A slice is a view, which keeps the memory alive."""

    def __init__(self, address: int, size: int, dtype: Any, base: Array | None = None) -> None:
        self.address, self.size, self.dtype, self._base = address, size, np.dtype(dtype), base

    @staticmethod
    def empty(card: Card, size: int, dtype: Any) -> Array:
        allocate = functools.partial(call, driver.cuMemAlloc, max(size, 1) * np.dtype(dtype).itemsize)
        try:
            address = allocate()
        except OutOfMemory:
            gc.collect()  # Python does not know how much of a card its dead models and plans still hold.
            address = allocate()
        array = Array(int(address), size, dtype)
        card.free_with(array, driver.cuMemFree, array.address)
        return array

    def __getitem__(self, part: slice) -> Array:
        start, stop, _ = part.indices(self.size)
        return Array(self.address + start * self.dtype.itemsize, stop - start, self.dtype, self)


def pinned_array(card: Card, size: int, dtype: np.dtype) -> np.ndarray:
    """Host memory that a stream can copy from while the host goes on."""
    address = call(driver.cuMemHostAlloc, size * dtype.itemsize, 0)
    memory: Any = (ctypes.c_byte * (size * dtype.itemsize)).from_address(address)
    card.free_with(memory, driver.cuMemFreeHost, address)
    return np.frombuffer(memory, dtype)


class Event:
    def __init__(self, card: Card) -> None:
        # A blocking wait sleeps, where the default would spin on a core that the parsers need.
        flags = driver.CUevent_flags.CU_EVENT_DISABLE_TIMING | driver.CUevent_flags.CU_EVENT_BLOCKING_SYNC
        self.handle = call(driver.cuEventCreate, flags)
        card.free_with(self, driver.cuEventDestroy, self.handle)

    def synchronize(self) -> None:
        call(driver.cuEventSynchronize, self.handle)


class Stream:
    """A queue of work. It is independent of CUDA's default stream."""

    def __init__(self, card: Card) -> None:
        self.handle = call(driver.cuStreamCreate, driver.CUstream_flags.CU_STREAM_NON_BLOCKING)
        card.free_with(self, driver.cuStreamDestroy, self.handle)

    def synchronize(self) -> None:
        call(driver.cuStreamSynchronize, self.handle)

    def record(self, event: Event) -> None:
        call(driver.cuEventRecord, event.handle, self.handle)

    def wait_for(self, event: Event) -> None:
        call(driver.cuStreamWaitEvent, self.handle, event.handle, 0)

    def fill(self, target: Array, value: float) -> None:
        (bits,) = struct.unpack("I", struct.pack("f", value))
        call(driver.cuMemsetD32Async, target.address, bits, target.size, self.handle)

    def copy(self, target: Array, source: Array) -> None:
        call(driver.cuMemcpyDtoDAsync, target.address, source.address, source.size * source.dtype.itemsize, self.handle)

    def start_upload(self, target: Array, source: np.ndarray) -> None:
        """The source must be contiguous, and be left as it is until the stream has got this far."""
        call(driver.cuMemcpyHtoDAsync, target.address, source.ctypes.data, source.nbytes, self.handle)

    def upload(self, target: Array, source: np.ndarray) -> None:
        self.start_upload(target, source)
        self.synchronize()

    def download(self, source: Array) -> np.ndarray:
        values = np.empty(source.size, source.dtype)
        call(driver.cuMemcpyDtoHAsync, values.ctypes.data, source.address, values.nbytes, self.handle)
        self.synchronize()
        return values


class Function(NamedTuple):
    """A kernel that is loaded on a card, and the size of its blocks."""

    handle: Any
    threads: int


def load_function(cubin: bytes, name: bytes) -> Any:
    return call(driver.cuModuleGetFunction, call(driver.cuModuleLoadData, cubin), name)


class PackedLaunch:
    """A kernel with its arguments in the driver's form, so that starting it converts nothing."""

    def __init__(self, function: Function, blocks: int, arguments: Sequence[Array | int]) -> None:
        self.function, self.blocks, self._arguments = function, blocks, arguments
        # An int32 is read from the start of its word, which is its low half on every host that CUDA runs on.
        self._words = np.array([each.address if isinstance(each, Array) else each for each in arguments], np.int64)
        self._pointers = self._words.ctypes.data + 8 * np.arange(len(arguments))
        self.parameters = self._pointers.ctypes.data

    def start(self, stream: Stream) -> None:
        (handle, threads), blocks = self.function, self.blocks
        call(driver.cuLaunchKernel, handle, blocks, 1, 1, threads, 1, 1, 0, stream.handle, self.parameters, 0)


class Graph:
    """Launches that start with one call. They form a straight line, which is the shape that CUDA starts fastest."""

    def __init__(self, card: Card, launches: Sequence[PackedLaunch]) -> None:
        graph, previous = call(driver.cuGraphCreate, 0), list[Any]()
        try:
            for launch in launches:
                node = driver.CUDA_KERNEL_NODE_PARAMS()
                node.func, node.kernelParams = launch.function.handle, launch.parameters
                node.gridDimX, node.blockDimX = launch.blocks, launch.function.threads
                node.gridDimY = node.gridDimZ = node.blockDimY = node.blockDimZ = 1
                previous = [call(driver.cuGraphAddKernelNode, graph, previous, len(previous), node)]
            self._handle, self._launches = call(driver.cuGraphInstantiate, graph, 0), launches
        finally:
            driver.cuGraphDestroy(graph)
        card.free_with(self, driver.cuGraphExecDestroy, self._handle)

    def start(self, stream: Stream) -> None:
        call(driver.cuGraphLaunch, self._handle, stream.handle)


@contextlib.contextmanager
def allocating(card: Card, what: str) -> Iterator[None]:
    """Makes the card current, and explains a lack of memory for `what`."""
    try:
        with card:
            yield
    except OutOfMemory as error:
        other = spelled('device="cuda:N"', "--device cuda:N")
        advice = f"use a smaller batch with Job's accumulate, or another GPU with {other}"
        raise DeviceError(f"cuda:{card.number} has too little free memory for {what}; {advice}") from error
