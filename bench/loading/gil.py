"""Measures the share of this process's CPU time that is spent with the GIL held.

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
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import ours
from numba import cfunc, types

INTERVAL, EPOCHS = 0.001, 5
_holds_gil = types.ExternalFunction("PyGILState_Check", types.intc())
_write = types.ExternalFunction("write", types.intp(types.intc, types.uintp, types.uintp))


def share_under_gil(work: Callable[[], object]) -> tuple[float, int]:
    """Calls `work`, and returns the share and the number of samples."""
    marks = np.uint8([0, 1])
    with tempfile.TemporaryFile() as log:
        descriptor, address = log.fileno(), marks.ctypes.data

        @cfunc(types.void(types.intc))
        def sample(_: int) -> None:  # `write` is one of the few things that a signal handler may do.
            _write(np.intc(descriptor), np.uintp(address + _holds_gil()), np.uintp(1))

        ctypes.CDLL(None).signal(signal.SIGPROF, ctypes.c_void_p(sample.address))
        signal.setitimer(signal.ITIMER_PROF, INTERVAL, INTERVAL)
        try:
            work()
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)
            signal.signal(signal.SIGPROF, signal.SIG_IGN)
        samples = os.pread(descriptor, os.fstat(descriptor).st_size, 0)
    return sum(samples) / len(samples), len(samples)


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
        share, count = share_under_gil(lambda: [list(epoch(number)) for number in range(1, 1 + EPOCHS)])
        print(f"{share:.1%} of {count:,} samples")
        return
    with ThreadPoolExecutor(2) as pool:
        for known in (0, 0.05, 0.5):
            share, count = share_under_gil(lambda known=known: list(pool.map(_known_load, [known] * 2)))
            print(f"a load with {known:.0%} under the GIL measures {share:.1%}, of {count:,} samples")


if __name__ == "__main__":
    main()
