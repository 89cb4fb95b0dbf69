"""The one thread budget that parsers and kernels share."""

import math
import os
from pathlib import Path

_CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")
_LOCAL_RANK_VARIABLES = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS", "SLURM_NTASKS_PER_NODE")


def cpu_numbers() -> set[int]:
    """The CPUs that this process may run on, by its affinity."""
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def available_cpus() -> int:
    """The number of CPUs that this process may run on, by its affinity and its container's quota."""
    cpus = len(cpu_numbers())
    if _CPU_QUOTA.exists():
        quota, period = _CPU_QUOTA.read_text().split()
        if quota != "max":
            cpus = min(cpus, math.ceil(int(quota) / int(period)))
    return cpus


def cpus_per_rank() -> int:
    """This rank's share of the available CPUs, given how many ranks torchrun, mpiexec or Slurm put on the host."""
    counts = (os.environ.get(name, "") for name in _LOCAL_RANK_VARIABLES)
    ranks = next((int(count) for count in counts if count.isdecimal()), 1)
    return max(1, available_cpus() // max(1, ranks))
