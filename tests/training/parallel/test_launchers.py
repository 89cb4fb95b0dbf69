"""Processes that were started together but cannot reach each other, as their environments show them."""

import subprocess
import sys

import pytest

from flowlayers.distributed import mpi
from flowlayers.errors import SettingError
from tests.interop.writing import command
from tests.training import job_file
from tests.training.comparing import CPU


@pytest.fixture
def launch(monkeypatch):
    def set_variables(variables):
        for pair in variables.split():
            monkeypatch.setenv(*pair.split("="))
        mpi.world.cache_clear()

    yield set_variables
    mpi.world.cache_clear()


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ("SLURM_STEP_NUM_TASKS=4 SLURM_PROCID=0", "srun started 4 tasks with no PMI"),
        ("SLURM_NTASKS=2 SLURM_STEP_ID=0 SLURM_PROCID=0", "srun started 2 tasks with no PMI"),
        ("SLURM_NTASKS=2 SLURM_PROCID=1", "srun started 2 tasks with no PMI"),
        ("TORCHELASTIC_RUN_ID=none WORLD_SIZE=3", "torchrun started 3 processes"),
    ],
)
def test_processes_that_would_each_train_alone_are_refused_unless_that_is_asked(launch, variables, message, tmp_path):
    launch(variables)
    with pytest.raises(SettingError, match=message):
        job_file.build(steps=1).run(tmp_path / "run", **CPU)
    assert not (tmp_path / "run").exists()
    assert job_file.build(steps=1).run(ranks=1, **CPU).step == 1


@pytest.mark.parametrize(
    "variables",
    [
        "SLURM_NTASKS=4 SLURM_PROCID=0",
        "SLURM_NTASKS=4 SLURM_PROCID=0 SLURM_STEP_ID=4294967290",
        "SLURM_NTASKS=4 SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=1",
        "SLURM_STEP_NUM_TASKS=4 SLURM_PTY_PORT=4000",
    ],
)
def test_one_process_in_a_larger_allocation_trains(launch, variables):
    launch(variables)
    assert mpi.world().size == 1


def test_an_mpi_that_does_not_speak_the_pmi_of_srun_is_refused():
    script = """
import os
from mpi4py import MPI
os.environ.update(SLURM_STEP_NUM_TASKS="2", PMIX_RANK="0")
from flowlayers.distributed.mpi import world
world()
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "the launcher started 2 ranks, but mpi4py sees 1" in result.stderr


@pytest.mark.parametrize("way", ["data", "feature"])
def test_the_model_of_several_ranks_has_the_metrics_and_gradients_of_one_process(way):
    job = job_file.build(way=way, steps=3)
    alone, together = job.run(**CPU), job.run(ranks=2, **CPU)
    assert together.metrics == pytest.approx(alone.metrics, abs=1e-4) and "loss" in alone.metrics
    assert together.gradients.keys() == alone.gradients.keys()
    for name, gradient in alone.gradients.items():
        assert together.gradients[name] == pytest.approx(gradient, abs=1e-4)


def test_the_command_trains_alone_under_srun_only_if_it_is_told_to(launch, tmp_path):
    launch("SLURM_STEP_NUM_TASKS=4")
    arguments = ("train", job_file.__file__, "--steps", 1, "--out", tmp_path)
    assert "--ranks 1" in command(*arguments).stderr
    assert command(*arguments, "--ranks", 1).exit_code == 0
