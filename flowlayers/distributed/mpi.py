"""Ranks under MPI: detecting the launcher, exchanging messages, and aborting all ranks when one fails."""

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

from flowlayers.errors import Error, SettingError
from flowlayers.extras import extra
from flowlayers.net.ranks import Pending, Ranks, T
from flowlayers.threads import cpu_numbers, share_of_cpus

INLINE_BYTES = 248
"""This many bytes of a gathered value are sent with its length, so that most values need only one message."""

CHUNK_BYTES = 2**24
"""The rest goes in pieces of this size, since MPI counts in 32 bits."""

SPIN_SECONDS = 0.02
"""A rank that has waited this long sleeps between polls, and so leaves its core to others."""
TIMEOUT_SECONDS = 1800

_MPI_SIZES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE")
_MPI_RANKS = ("PMIX_RANK", "PMI_RANK", "PMI_ID")
_ALONE = "to train a model of its own in each process, pass ranks=1 or --ranks 1"


class CoordinatedExit:
    """Marks an exception that all ranks raise at the same step, so that there is no need to abort them."""


def time_limit() -> float:
    """Returns how many seconds a rank waits for the others before it aborts the job."""
    written = os.environ.get("FLOWLAYERS_RANK_TIMEOUT", str(TIMEOUT_SECONDS))
    with contextlib.suppress(ValueError):
        if (seconds := float(written)) > 0:
            return min(seconds, 1e9)
    raise SettingError(f"FLOWLAYERS_RANK_TIMEOUT must be a number of seconds above 0, but is {written!r}")


@functools.cache
def world() -> Ranks:
    """Returns the ranks that the launcher started together with this process, or a single rank without a launcher."""
    if (expected := launched_ranks()) == 1:
        return Ranks()
    _require_mpi_launcher(expected)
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
    ranks, previous_hook = Mpi(mpi), sys.excepthook

    def on_uncaught(kind: type[BaseException], error: BaseException, trace: Any) -> None:
        """Aborts all ranks. A script that fails between two runs would otherwise leave the others waiting."""
        if not isinstance(error, CoordinatedExit):
            ranks.abort(error)
        previous_hook(kind, error, trace)

    sys.excepthook = on_uncaught
    return ranks


@contextlib.contextmanager
def abort_on_error(ranks: Ranks) -> Iterator[None]:
    """Under MPI, prints an error on this rank and aborts all ranks, since the others would wait for ever."""
    try:
        yield
    except BaseException as error:
        if not isinstance(ranks, Mpi) or isinstance(error, CoordinatedExit):
            raise
        ranks.abort(error)


class Mpi(Ranks):
    """The ranks of MPI_COMM_WORLD, through the module `mpi4py.MPI`."""

    def __init__(self, mpi: Any) -> None:
        self._mpi, self._time_limit = mpi, time_limit()
        self.rank, self.size = mpi.COMM_WORLD.Get_rank(), mpi.COMM_WORLD.Get_size()
        # A communicator of our own keeps clear of the messages of the user's program.
        self._comm, request = mpi.COMM_WORLD.Idup()
        self.wait(request.Test)

    def gather(self, value: T) -> list[T]:
        own = pickle.dumps(value)
        heads = self._gather_bytes(len(own).to_bytes(8) + own[:INLINE_BYTES], [8 + INLINE_BYTES] * self.size)
        lengths, pieces = [int.from_bytes(head[:8]) for head in heads], [[head[8:]] for head in heads]
        for start in range(INLINE_BYTES, max(lengths), CHUNK_BYTES):
            counts = [min(max(length - start, 0), CHUNK_BYTES) for length in lengths]
            for piece, more in zip(pieces, self._gather_bytes(own[start : start + CHUNK_BYTES], counts), strict=True):
                piece.append(more)
        return [pickle.loads(b"".join(piece)) for piece in pieces]

    def start_sum(self, array: np.ndarray) -> Pending:
        return self._comm.Iallreduce(self._mpi.IN_PLACE, array).Test

    def start_send(self, array: np.ndarray, rank: int) -> Pending:
        return self._comm.Isend(array, rank).Test

    def start_receive(self, array: np.ndarray, rank: int) -> Pending:
        return self._comm.Irecv(array, rank).Test

    def wait(self, pending: Pending) -> None:
        """Polls, since MPI's own wait spins, which would starve this rank's parsers and any rank on the same core."""
        start = time.monotonic()
        while not pending():
            waited = time.monotonic() - start
            if waited < SPIN_SECONDS:
                os.sched_yield()
            elif waited < self._time_limit:
                time.sleep(1e-4)
            else:
                advice = "it may hang, or its host may be gone; if it is only slow, raise FLOWLAYERS_RANK_TIMEOUT"
                self.abort(Error(f"timed out after waiting {self._time_limit:g} s for another rank: {advice}"))

    def host(self) -> tuple[int, int]:
        here, cpus = socket.gethostname(), cpu_numbers()
        neighbours = {rank: theirs for rank, (host, theirs) in enumerate(self.gather((here, cpus))) if host == here}
        sharing_cpus = sum(not cpus.isdisjoint(theirs) for theirs in neighbours.values())
        return list(neighbours).index(self.rank), share_of_cpus(len(neighbours), sharing_cpus)

    def abort(self, error: BaseException) -> NoReturn:
        if not self.leads:
            time.sleep(0.5)  # If all ranks have the same error, only rank 0 gets to print it.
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


def launched_ranks() -> int | None:
    """Returns how many ranks the launcher started: 1 with no launcher, and None if it does not say."""
    for name in _MPI_SIZES:
        if name in os.environ:
            return int(os.environ[name])
    if (count := max(_srun_tasks(), _torchrun_workers())) > 1:
        return count
    return None if _offers_mpi() else 1


def _require_mpi_launcher(count: int | None) -> None:
    """Refuses a launcher that starts `count` processes but gives MPI no way to connect them."""
    if _offers_mpi():
        return
    if _torchrun_workers() > 1:
        raise SettingError(f"torchrun started {count} processes, and each would train alone; use mpiexec, or {_ALONE}")
    raise SettingError(
        f"srun started {count} tasks with no PMI, so each would train alone; use srun --mpi=pmix or --mpi=pmi2, "
        f"whichever your MPI takes, or mpiexec; or {_ALONE}"
    )


def _offers_mpi() -> bool:
    return any(name in os.environ for name in (*_MPI_SIZES, *_MPI_RANKS))


def _srun_tasks() -> int:
    """Returns how many tasks srun started. A batch script or a shell also sees SLURM_NTASKS, but is one process."""
    variables = os.environ
    if "SLURM_PTY_PORT" in variables:
        return 1
    if "SLURM_STEP_NUM_TASKS" in variables:
        return int(variables["SLURM_STEP_NUM_TASKS"])
    step = variables.get("SLURM_STEP_ID", variables.get("SLURM_STEPID", ""))
    # Slurm numbers its own steps, such as the batch script, from 2^32 downwards.
    is_task = (step.isdecimal() and int(step) < 2**31) or variables.get("SLURM_PROCID", "0") != "0"
    return int(variables.get("SLURM_NTASKS", 1)) if is_task else 1


def _torchrun_workers() -> int:
    return int(os.environ.get("WORLD_SIZE", 1)) if "TORCHELASTIC_RUN_ID" in os.environ else 1
