"""The ranks that mpiexec started."""

from __future__ import annotations

import contextlib
import faulthandler
import functools
import os
import pickle
import socket
import sys
import time
import traceback
from collections.abc import Iterator
from typing import Any, NoReturn

import numpy as np

from flowlayers.distributed.launchers import launched, require_mpi_launcher
from flowlayers.errors import Error, SettingError
from flowlayers.extras import extra
from flowlayers.net.ranks import Pending, Ranks, T
from flowlayers.threads import cpu_numbers, share_of_cpus
from flowlayers.training.signals import Stopped

SHORT = 248
"""Bytes of a gathered value that travel with its length, so that most take one message."""

LONG = 2**24
"""The rest goes in pieces of this size, since MPI counts in 32 bits."""

EAGER_SECONDS = 0.02
"""A rank that has waited this long sleeps between looks, and so leaves its core to others."""
TIMEOUT_SECONDS = 1800


def time_limit() -> float:
    """The seconds for which a rank waits for the others before it ends the job."""
    written = os.environ.get("FLOWLAYERS_RANK_TIMEOUT", str(TIMEOUT_SECONDS))
    with contextlib.suppress(ValueError):
        if (seconds := float(written)) > 0:
            return min(seconds, 1e9)
    raise SettingError(f"FLOWLAYERS_RANK_TIMEOUT must be a number of seconds above 0, but is {written!r}")


@functools.cache
def world() -> Ranks:
    """All the ranks that were started with this one."""
    if (expected := launched()) == 1:
        return Ranks()
    require_mpi_launcher(expected)
    # MPI starts by waiting for all ranks, in a call that only the end of the process can interrupt.
    faulthandler.dump_traceback_later(time_limit(), exit=True, file=2)
    try:
        mpi = extra("mpi4py.MPI", "mpi", "training under mpiexec")
    finally:
        faulthandler.cancel_dump_traceback_later()
    if expected not in (None, size := mpi.COMM_WORLD.Get_size()):
        raise SettingError(
            f"the launcher started {expected} ranks, but mpi4py sees {size}; use the mpiexec that belongs to "
            f"{mpi.get_vendor()[0]}, which mpi4py has loaded, or the srun --mpi= that it takes"
        )
    if size == 1:
        return Ranks()
    ranks, usual = Mpi(mpi), sys.excepthook

    def on_uncaught(kind: type[BaseException], error: BaseException, trace: Any) -> None:
        """A script that fails between two runs would otherwise wait in MPI for ranks that wait for it."""
        if not isinstance(error, Stopped):
            ranks.abort(error)
        usual(kind, error, trace)

    sys.excepthook = on_uncaught
    return ranks


@contextlib.contextmanager
def ending_together(ranks: Ranks) -> Iterator[None]:
    """Under MPI, an error on this rank is printed and ends them all, since the others would wait for ever."""
    try:
        yield
    except BaseException as error:
        if not isinstance(ranks, Mpi) or isinstance(error, Stopped):
            raise
        ranks.abort(error)


class Mpi(Ranks):
    def __init__(self, mpi: Any) -> None:
        self._mpi, self._time_limit = mpi, time_limit()
        self.rank, self.size = mpi.COMM_WORLD.Get_rank(), mpi.COMM_WORLD.Get_size()
        # A communicator of our own keeps clear of the messages of the user's program.
        self._comm, request = mpi.COMM_WORLD.Idup()
        self.wait(request.Test)

    def gather(self, value: T) -> list[T]:
        own = pickle.dumps(value)
        heads = self._gather_bytes(len(own).to_bytes(8) + own[:SHORT], [8 + SHORT] * self.size)
        lengths, pieces = [int.from_bytes(head[:8]) for head in heads], [[head[8:]] for head in heads]
        for start in range(SHORT, max(lengths), LONG):
            counts = [min(max(length - start, 0), LONG) for length in lengths]
            for piece, more in zip(pieces, self._gather_bytes(own[start : start + LONG], counts), strict=True):
                piece.append(more)
        return [pickle.loads(b"".join(piece)) for piece in pieces]

    def start_sum(self, array: np.ndarray) -> Pending:
        return self._comm.Iallreduce(self._mpi.IN_PLACE, array).Test

    def start_send(self, array: np.ndarray, rank: int) -> Pending:
        return self._comm.Isend(array, rank).Test

    def start_receive(self, array: np.ndarray, rank: int) -> Pending:
        return self._comm.Irecv(array, rank).Test

    def wait(self, pending: Pending) -> None:
        """MPI's own wait spins. That would starve this rank's parsers, and any rank with which it shares a core."""
        start = time.monotonic()
        while not pending():
            waited = time.monotonic() - start
            if waited < EAGER_SECONDS:
                os.sched_yield()
            elif waited < self._time_limit:
                time.sleep(1e-4)
            else:
                advice = "it may hang, or its host may be gone; if it is only slow, raise FLOWLAYERS_RANK_TIMEOUT"
                self.abort(Error(f"timed out after waiting {self._time_limit:g} s for another rank: {advice}"))

    def host(self) -> tuple[int, int]:
        here, cpus = socket.gethostname(), cpu_numbers()
        neighbours = {rank: theirs for rank, (host, theirs) in enumerate(self.gather((here, cpus))) if host == here}
        rivals = sum(not cpus.isdisjoint(theirs) for theirs in neighbours.values())
        return list(neighbours).index(self.rank), share_of_cpus(len(neighbours), rivals)

    def abort(self, error: BaseException) -> NoReturn:
        if not self.leads:
            time.sleep(0.5)  # Where all ranks have the same error, the first then ends the run, and it is told once.
        plain = isinstance(error, Error | OSError)
        text = f"Error: {error}\n" if plain else "".join(traceback.format_exception(error))
        print(f"rank {self.rank} on {socket.gethostname()}: {text}", end="", file=sys.stderr, flush=True)
        time.sleep(0.1)  # The launcher drops output that it has not yet passed on.
        self._mpi.COMM_WORLD.Abort(1)
        os._exit(1)  # Abort may return before the launcher has ended this process.

    def _gather_bytes(self, own: bytes, counts: list[int]) -> list[bytes]:
        everything, sent = np.empty(sum(counts), np.uint8), own.ljust(counts[self.rank], b"\0")
        self.wait(self._comm.Iallgatherv(sent, (everything, counts)).Test)
        return [piece.tobytes() for piece in np.split(everything, np.cumsum(counts[:-1]))]
