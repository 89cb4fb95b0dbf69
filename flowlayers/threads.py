"""Counts the CPUs that parsers and kernels may share, given the affinity, cgroups and the ranks on the host."""

import contextlib
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_PROCESS = Path("/proc/self")
_LOCAL_RANK_VARIABLES = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")


def cpu_numbers() -> set[int]:
    """Returns the CPUs that this process may run on, by its affinity."""
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def available_cpus() -> int:
    """Returns the number of CPUs that this process may run on, by its affinity and its container's quota."""
    cpus = len(cpu_numbers())
    return min(cpus, _cpu_quota() or cpus)


def cpus_per_rank() -> int:
    """Returns this rank's share of the available CPUs, given how many ranks torchrun, mpiexec or Slurm put on the host.

    A rank that is bound to a part of the host's CPUs shares them with only that part of the ranks.
    """
    ranks = _local_ranks()
    return share_of_cpus(ranks, min(ranks, math.ceil(ranks * len(cpu_numbers()) / _cpus_of_job())))


def share_of_cpus(ranks: int, on_same_cpus: int) -> int:
    """Returns one rank's threads. All `ranks` share the host's quota, and `on_same_cpus` share its CPUs."""
    share, quota = available_cpus() // on_same_cpus, _cpu_quota()
    return max(1, share if quota is None else min(share, quota // ranks))


def _local_ranks() -> int:
    counts = [os.environ.get(name, "") for name in _LOCAL_RANK_VARIABLES]
    # srun lists the tasks of each node, such as "4(x2),3".
    listed = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    by_node = [count for count, nodes in listed for _ in range(int(nodes or 1))]
    counts += [*by_node[int(os.environ.get("SLURM_NODEID", 0)) :][:1], os.environ.get("SLURM_NTASKS_PER_NODE", "")]
    return max(1, next((int(count) for count in counts if count.isdecimal()), 1))


def _cpus_of_job() -> int:
    """Returns the CPUs that all the ranks on this host have between them."""
    if (given := os.environ.get("SLURM_CPUS_ON_NODE", "")).isdecimal():
        return max(1, int(given))
    cpuset = _cpuset()
    return len(cpuset) if cpuset >= cpu_numbers() else os.cpu_count() or 1


def _cpu_quota() -> int | None:
    """Returns the tightest CPU quota of this process's cgroups and their parents, in CPUs, or None."""
    quotas = []
    for folder in _cgroup_folders("cpu"):
        words = _words(folder / "cpu.max") or _words(folder / "cpu.cfs_quota_us") + _words(folder / "cpu.cfs_period_us")
        if len(words) == 2 and words[0].isdecimal():  # No quota is "max" in version 2, and -1 in version 1.
            quotas.append(math.ceil(int(words[0]) / int(words[1])))
    return min(quotas, default=None)


def _cpuset() -> set[int]:
    """Returns the CPUs that this process's container or job was given, or none if that is not known."""
    for folder in _cgroup_folders("cpuset"):
        if listed := _words(folder / "cpuset.cpus.effective") or _words(folder / "cpuset.effective_cpus"):
            spans = (span.split("-") for span in listed[0].split(","))
            return {cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1)}
    return set()


def _cgroup_folders(controller: str) -> Iterator[Path]:
    """Yields the folders of this process's cgroup and its parents, in each hierarchy that may have `controller`."""
    entries = (line.split(":", 2) for line in _read(_PROCESS / "cgroup").splitlines())
    groups = {name: PurePosixPath(path) for _, names, path in entries for name in names.split(",")}
    for line in _read(_PROCESS / "mountinfo").splitlines():
        fields = line.split(" ")
        root, mount, kind, options = fields[3], Path(fields[4]), fields[-3], fields[-1].split(",")
        has_controller = kind == "cgroup2" or (kind == "cgroup" and controller in options)
        name = controller if kind == "cgroup" else ""  # Version 2 has a single hierarchy, with no name.
        if has_controller and name in groups:
            # A container sees only a part of the hierarchy, which starts at `root`.
            inside = groups[name].relative_to(root).parts if groups[name].is_relative_to(root) else ()
            yield from (mount.joinpath(*inside[:depth]) for depth in range(len(inside), -1, -1))


def _words(path: Path) -> list[str]:
    return _read(path).split()


def _read(path: Path) -> str:
    with contextlib.suppress(OSError):
        return path.read_text(errors="surrogateescape")
    return ""
