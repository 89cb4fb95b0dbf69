"""Measures the share of this process's CPU time that is spent with the GIL held, on Linux.

A profiling timer sends a signal to whichever thread is using the CPU. The handler is compiled, so it runs at once and
on that thread, and it counts whether the thread holds the GIL.

Given photos, as a folder or a list file, it measures the JPEG pipeline. Without, it checks the method on known loads.
"""

import ctypes
import hashlib
import os
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import ours
from numba import cfunc, types

INTERVAL, EPOCHS, THREADS = 0.001, 5, 1 << 15
_holds_gil = types.ExternalFunction("PyGILState_Check", types.intc())
_thread_id = types.ExternalFunction("gettid", types.intc())
_write = types.ExternalFunction("write", types.intp(types.intc, types.uintp, types.uintp))


def sample(work: Callable[[], object]) -> tuple[np.ndarray, list[str]]:
    """Calls `work`. Returns for each sample whether its thread held the GIL, and that thread's name if it is new."""
    marks, names = np.arange(2 * THREADS, dtype=np.uint16), {}

    def note_name(*_: object) -> None:
        names[threading.get_native_id() % THREADS] = threading.current_thread().name
        sys.setprofile(None)

    with tempfile.TemporaryFile() as log:
        descriptor, address = log.fileno(), marks.ctypes.data

        @cfunc(types.void(types.intc))
        def handle(_: int) -> None:  # `write` is one of the few things that a signal handler may do.
            mark = 2 * (_thread_id() % THREADS) + _holds_gil()
            _write(np.intc(descriptor), np.uintp(address + 2 * mark), np.uintp(2))

        threading.setprofile(note_name)
        ctypes.CDLL(None).signal(signal.SIGPROF, ctypes.c_void_p(handle.address))
        signal.setitimer(signal.ITIMER_PROF, INTERVAL, INTERVAL)
        try:
            work()
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)
            signal.signal(signal.SIGPROF, signal.SIG_IGN)
            threading.setprofile(None)
        samples = np.frombuffer(os.pread(descriptor, os.fstat(descriptor).st_size, 0), np.uint16)
    return samples % 2, [names.get(thread, "") for thread in (samples // 2).tolist()]


def _known_load(share: float) -> None:
    """Alternates between plain Python and hashing, which releases the GIL, for two seconds of this thread's time."""
    block, spent = bytes(400_000), [0.0, 0.0]
    while sum(spent) < 2:
        start, in_python = time.thread_time(), spent[True] < share * sum(spent)
        sum(range(2_000)) if in_python else hashlib.md5(block)
        spent[in_python] += time.thread_time() - start


def main() -> None:
    if len(sys.argv) > 1:
        epoch = ours.photos(sys.argv[1])
        list(epoch(0))  # This loads the kernels.
        held, names = sample(lambda: [list(epoch(number)) for number in range(1, 1 + EPOCHS)])
        workers = held[[name.startswith("flowlayers Image") for name in names]]
        print(f"workers {workers.mean():.1%}, all threads {held.mean():.1%}, of {len(held):,} samples")
        return
    with ThreadPoolExecutor(2) as pool:
        for known in (0, 0.05, 0.5):
            held, _ = sample(lambda known=known: list(pool.map(_known_load, [known] * 2)))
            print(f"a load with {known:.0%} under the GIL measures {held.mean():.1%}, of {len(held):,} samples")


if __name__ == "__main__":
    main()
