"""Real processes under mpiexec."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from flowlayers.training.checkpoints import newest
from tests.training import job_file
from tests.training.comparing import CPU, assert_close

MPIEXEC = Path(sys.executable).with_name("mpiexec")


def mpiexec(ranks, *arguments, **options):
    command = [MPIEXEC, "-n", ranks, sys.executable, *arguments]
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=300, **options)


def train(ranks, *arguments, **options):
    return mpiexec(ranks, "-m", "flowlayers", "train", job_file.__file__, "--device", "cpu", *arguments, **options)


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    job_file.build().run(folder := tmp_path_factory.mktemp("alone"), **CPU)
    return folder


@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize("way", ["data", "feature", "hybrid"])
def test_ranks_follow_one_process_for_20_steps_and_one_of_them_speaks(alone, tmp_path, way, ranks):
    result = train(ranks, "--set", f"way={way}", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert [path.name for path in (tmp_path / "runs").iterdir()] == ["job_file"]
    assert_close(tmp_path / "runs" / "job_file", alone)
    assert result.stdout.count("Saved") == result.stderr.count(f"training on {ranks} ranks") == 1
    assert result.stderr.count("step 20 test") == 1


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("error", "the disk is on fire"),
        ("kill", "signal 9"),
        ("terminate", "flowlayers train --resume {folder}/run goes on from"),
    ],
)
def test_a_fault_on_one_rank_ends_all_and_the_run_resumes_on_another_number(tmp_path, fault, message):
    settings = {"way": "hybrid", "steps": 100, "test_every": 50, "log_every": 10}
    flags = [f"--set={name}={value}" for name, value in settings.items()]
    result = train(2, *flags, "--set", f"fault={fault}", "--checkpoint-every", 2, "--out", tmp_path / "run")
    assert result.returncode != 0 and message.format(folder=tmp_path) in result.stderr + result.stdout
    assert ("rank 1 on" in result.stderr) == (fault == "error")
    assert 0 < newest(tmp_path / "run").step < 100
    job = job_file.build(fault="none", **settings)
    job.run(tmp_path / "run", resume=True, ranks=3, **CPU)
    job.run(tmp_path / "alone", **CPU)
    assert_close(tmp_path / "run", tmp_path / "alone")


@pytest.mark.parametrize(("fault", "message"), [("other data", "train data changes"), ("other job", "rate=0.06")])
def test_ranks_that_differ_are_refused_before_anything_is_written(tmp_path, fault, message):
    result = train(2, "--set", f"fault={fault}", "--out", tmp_path / "run")
    assert result.returncode != 0 and "the same job and data" in result.stderr and message in result.stderr
    assert not (tmp_path / "run").exists() and "Saved" not in result.stdout


def test_a_script_that_fails_on_one_rank_between_runs_ends_all():
    script = """
from tests.training.job_file import RANK, build
build(steps=1).run(device="cpu")
assert RANK == 0, "only this rank is unhappy"
build(steps=1).run(device="cpu")
"""
    result = mpiexec(2, "-c", script, cwd=Path(__file__).parents[3])
    assert result.returncode != 0 and "rank 1 on" in result.stderr and "only this rank is unhappy" in result.stderr


def test_without_the_extra_it_says_so_and_trains_nothing(tmp_path):
    (tmp_path / "mpi4py.py").write_text("raise ModuleNotFoundError(\"No module named 'mpi4py'\")")
    path = os.pathsep.join([str(tmp_path), *sys.path])
    result = train(2, "--out", tmp_path / "run", env=os.environ | {"PYTHONPATH": path})
    assert result.returncode != 0 and "pip install '.[mpi]'" in result.stderr and "Traceback" not in result.stderr
    assert not (tmp_path / "run").exists()


def test_values_of_any_length_are_gathered_and_a_host_shares_its_cores():
    script = """
from flowlayers.threads import available_cpus
from flowlayers.distributed import mpi
mpi.CHUNK_BYTES = 1000
ranks = mpi.world()
values = [None, bytes(range(250)) * 11, "x" * 233]
assert ranks.gather(values[ranks.rank]) == values
assert ranks.host() == (ranks.rank, max(1, available_cpus() // 3))
"""
    result = mpiexec(3, "-c", script)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    ("when", "message"), [("in a run", "waiting 2 s for another rank"), ("at the start", "Timeout")]
)
def test_a_rank_that_hangs_ends_the_job(when, message):
    script = f"""
import os, time
from tests.training.job_file import RANK, build
from flowlayers.distributed import mpi
if {when == "at the start"}:
    os.environ["FLOWLAYERS_RANK_TIMEOUT"] = "2"
    time.sleep(1000 * RANK)
ranks = mpi.world()
def shorten_limit_once_compiled(progress):
    ranks._time_limit = 2 if progress.step > 20 else 200
job = build(steps=100, fault="hang", callbacks=[shorten_limit_once_compiled])
job.run(device="cpu")
"""
    result = mpiexec(2, "-c", script, cwd=Path(__file__).parents[3])
    assert result.returncode != 0 and message in result.stderr
