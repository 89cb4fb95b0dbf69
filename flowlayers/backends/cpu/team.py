"""Runs a list of launches on several threads, without returning to Python between them.

Each thread has its own stretch of a launch's tasks, so that the same images stay in the same core's cache from one
launch to the next. When that is done it helps with the others', and it moves on once all are done. No thread waits for
another to arrive, so one that a parser has pushed off its core costs only the task that it holds. Tasks never depend
on who runs them, so the results are the same bits each time.
"""

from __future__ import annotations

import ctypes
import functools
import itertools
import os
import queue
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from flowlayers.backends.cpu.compiling import native
from flowlayers.backends.cpu.launch import Launch, call
from flowlayers.backends.cpu.vectors import X86
from flowlayers.backends.llvm import INT

LINE = 8
"""Counters lie this many words apart, each in its own cache line. Word 0 tells the helpers to give up."""

SEGMENT_CYCLES = 2e8
"""The calling thread looks in on Python about this often, so that Ctrl-C is prompt."""

IDLE_SECONDS = 0.25
"""A helper thread ends after this long without work."""


def task_count(cost: float, threads: int) -> int:
    """How many tasks work of `cost` cycles is worth."""
    return 1 if threads == 1 or cost < 10_000 else min(4 * threads, 2 * max(1, int(cost) // 20_000))


def aligned(size: int) -> np.ndarray:
    """Uninitialised floats that start on a cache line."""
    spare = np.empty(size + 16, np.float32)
    start = -spare.ctypes.data % 64 // 4
    return spare[start : start + size]


class Schedule:
    """Launches in order. Calling it runs them all."""

    def __init__(self, launches: Sequence[Launch], threads: int) -> None:
        self._launches, self._scratch = launches, max((launch.scratch for launch in launches), default=0)
        rows = [(launch.function, launch.words.ctypes.data, launch.tasks) for launch in launches]
        self._table = np.array(rows, np.int64)
        self._helpers = min(threads, max((launch.tasks for launch in launches), default=1)) - 1
        segments = np.cumsum([launch.cost for launch in launches]) // (SEGMENT_CYCLES * threads)
        self._stops = [*(np.flatnonzero(np.diff(segments)) + 1).tolist(), len(launches)]
        self._work = _worker().ctypes

    def __call__(self) -> None:
        counters = np.zeros(LINE * (len(self._launches) * (self._helpers + 2) + 1), np.int64)
        try:
            for member in range(1, self._helpers + 1):
                _helpers.submit(functools.partial(self._join, counters, member, 0, self._stops[-1]), self._helpers)
            for start, stop in itertools.pairwise([0, *self._stops]):
                self._join(counters, 0, start, stop)
        finally:
            counters[0] = 1

    def _join(self, counters: np.ndarray, member: int, start: int, stop: int) -> None:
        if not hasattr(_local, "scratch") or len(_local.scratch) < self._scratch:
            _local.scratch = aligned(self._scratch)
        addresses = (self._table.ctypes.data, counters.ctypes.data, _local.scratch.ctypes.data, _yield())
        self._work(*addresses, member, self._helpers + 1, start, stop)


class _Helpers:
    """Threads that start when needed, sleep between calls, and end by themselves."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._lock, self._alive = threading.Lock(), 0

    def submit(self, job: Any, wanted: int) -> None:
        with self._lock:
            self._jobs.put(job)
            if self._alive < wanted:
                self._alive += 1
                threading.Thread(target=self._serve, name="flowlayers kernels", daemon=True).start()

    def _serve(self) -> None:
        while True:
            try:
                self._jobs.get(timeout=IDLE_SECONDS)()
            except queue.Empty:
                with self._lock:
                    if self._jobs.empty():
                        self._alive -= 1
                        return


_helpers, _local = _Helpers(), threading.local()
os.register_at_fork(after_in_child=lambda: _Helpers.__init__(_helpers))


@functools.cache
def _yield() -> int | None:
    return ctypes.cast(ctypes.CDLL(None).sched_yield, ctypes.c_void_p).value


@functools.cache
def _worker() -> Any:
    return native(_work, types.void(*[types.int64] * 8))


def _work(table: int, counters: int, scratch: int, give_way: int, me: int, members: int, start: int, stop: int) -> None:
    """Each launch has a counter of finished tasks, and then one of claimed tasks for each member's stretch."""
    mode = _swap_float_mode(-1)
    for launch in range(start, stop):
        row, done = table + 24 * launch, counters + 8 * LINE * (launch * (members + 1) + 1)
        tasks = _read(row + 16)
        # A launch too small to share is left to the caller's thread, which has the small arrays at hand.
        for turn in range(members if tasks > 1 or me == 0 else 0):
            owner = (me + turn) % members
            first, last = -(-tasks * owner // members), -(-tasks * (owner + 1) // members)
            claimed = done + 8 * LINE * (owner + 1)
            while first + _read(claimed) < last and _read(counters) == 0:
                task = first + _increment(claimed)
                if task < last:
                    call(_read(row), (task, me, scratch, _read(row + 8)))
                    _increment(done)
        spins = 0
        while _read(done) < tasks and _read(counters) == 0:
            spins += 1
            if spins > 2000:
                call(give_way, ())
    _swap_float_mode(mode)


@intrinsic
def _read(_: Any, address: Any) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        return builder.load_atomic(builder.inttoptr(arguments[0], arguments[0].type.as_pointer()), "acquire", 8)

    return types.int64(types.int64), emit


@intrinsic
def _increment(_: Any, address: Any) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        word = arguments[0].type
        return builder.atomic_rmw("add", builder.inttoptr(arguments[0], word.as_pointer()), word(1), "acq_rel")

    return types.int64(types.int64), emit


@intrinsic
def _swap_float_mode(_: Any, mode: Any) -> Any:
    """Sets x86's floating-point mode and returns the old one; -1 flushes subnormals, which cost some CPUs 100 times."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        if not X86:
            return arguments[0]
        slot = cgutils.alloca_once(builder, INT)
        kind = ir.FunctionType(ir.VoidType(), [slot.type])
        builder.call(cgutils.get_or_insert_function(builder.module, kind, "llvm.x86.sse.stmxcsr"), [slot])
        old = builder.load(slot)
        flush = builder.icmp_signed("<", arguments[0], INT(0))
        builder.store(builder.select(flush, builder.or_(old, INT(0x8040)), arguments[0]), slot)
        builder.call(cgutils.get_or_insert_function(builder.module, kind, "llvm.x86.sse.ldmxcsr"), [slot])
        return old

    return types.int32(types.int32), emit
