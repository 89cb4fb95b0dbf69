"""The share of the CPUs that a process takes, on imitations of hosts and containers."""

import os

import pytest

from flowlayers import threads


@pytest.fixture
def host(tmp_path, monkeypatch):
    """Sets up a host of 64 CPUs. `mounts` has (root, folder, type, options), and `files` lie under those folders."""

    def imitate(cpus=range(64), groups="", mounts=(), files=None, **variables):
        lines = [f"1 0 0:1 {root} {tmp_path / at} rw - {kind} none {options}\n" for root, at, kind, options in mounts]
        for name, text in {"cgroup": groups, "mountinfo": "".join(lines), **(files or {})}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        monkeypatch.setattr(threads, "_PROCESS", tmp_path)
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(cpus), raising=False)
        monkeypatch.setattr(os, "cpu_count", lambda: 64)
        monkeypatch.setattr(os, "environ", variables)

    return imitate


V2 = {"groups": "0::/job/step\n", "mounts": [("/", "v2", "cgroup2", "rw")]}


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 64),
        ({"v2/job/step/cpu.max": "max 100000\n"}, 64),
        ({"v2/job/step/cpu.max": "250000 100000\n"}, 3),
        ({"v2/job/step/cpu.max": "800000 100000\n", "v2/job/cpu.max": "100000 50000\n"}, 2),
        ({"v2/cpu.max": "400000 100000\n", "v2/other/cpu.max": "100000 100000\n"}, 4),
    ],
)
def test_the_tightest_quota_above_the_process_counts(host, files, expected):
    host(**V2, files=files)
    assert threads.available_cpus() == expected


@pytest.mark.parametrize(("root", "folder"), [("/", "v1/docker/abc"), ("/docker/abc", "v1")])
def test_a_version_1_quota_is_found_from_the_host_and_from_inside_a_container(host, root, folder):
    files = {
        f"{folder}/cpu.cfs_quota_us": "500000\n",
        f"{folder}/cpu.cfs_period_us": "100000\n",
        f"{folder}/inner/cpu.cfs_quota_us": "-1\n",
        f"{folder}/inner/cpu.cfs_period_us": "100000\n",
    }
    mounts = [(root, "v1", "cgroup", "rw,cpu,cpuacct"), ("/", "v2", "cgroup2", "rw")]
    host(groups="4:memory:/other\n3:cpu,cpuacct:/docker/abc/inner\n0::/\n", mounts=mounts, files=files)
    assert threads.available_cpus() == 5


@pytest.mark.parametrize(
    ("cpus", "files", "variables", "expected"),
    [
        (64, {}, {"MPI_LOCALNRANKS": "4"}, 16),
        (16, {}, {"MPI_LOCALNRANKS": "4"}, 16),
        (32, {}, {"OMPI_COMM_WORLD_LOCAL_SIZE": "4"}, 16),
        (8, {"v2/job/cpuset.cpus.effective": "0-5,6,7\n"}, {"LOCAL_WORLD_SIZE": "4"}, 2),
        (16, {"v2/job/cpu.max": "800000 100000\n"}, {"MPI_LOCALNRANKS": "4"}, 2),
        (6, {}, {"SLURM_STEP_TASKS_PER_NODE": "4", "SLURM_CPUS_ON_NODE": "24"}, 6),
        (24, {}, {"SLURM_STEP_TASKS_PER_NODE": "4(x2),3", "SLURM_NODEID": "2", "SLURM_CPUS_ON_NODE": "24"}, 8),
    ],
)
def test_cpus_are_divided_among_ranks_once(host, cpus, files, variables, expected):
    host(range(cpus), **V2, files=files, **variables)
    assert threads.cpus_per_rank() == expected
