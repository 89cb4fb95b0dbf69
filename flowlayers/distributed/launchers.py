"""What the environment says about the launcher that started this process."""

from __future__ import annotations

import os

from flowlayers.errors import SettingError

_MPI_SIZES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE")
_MPI_RANKS = ("PMIX_RANK", "PMI_RANK", "PMI_ID")
_ALONE = "to train a model of its own in each process, pass ranks=1 or --ranks 1"


def launched() -> int | None:
    """How many ranks the launcher says that it started: 1 with no launcher, and None if it does not say."""
    for name in _MPI_SIZES:
        if name in os.environ:
            return int(os.environ[name])
    if (count := max(_srun_tasks(), _torchrun_workers())) > 1:
        return count
    return None if _offers_mpi() else 1


def require_mpi_launcher(count: int | None) -> None:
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
    """A batch script and an interactive shell also see the job's SLURM_NTASKS, but are one process."""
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
