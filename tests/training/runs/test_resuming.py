import errno
import io
import json
import os
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import flowlayers as fl
from flowlayers import files
from flowlayers.errors import DivergedError, ModelFileError, SettingError
from flowlayers.model import model_file
from flowlayers.training import checkpoints
from flowlayers.training.checkpoints import newest
from flowlayers.training.run_folder import read_metrics
from tests.training.comparing import CPU, assert_close, assert_same_bits, timeless
from tests.training.job_file import build

L = fl.layers


class Crash(Exception):
    pass


def at(step, action):
    return lambda progress: progress.step == step and action()


def crash():
    raise Crash


def crashed(job, folder, step, **options):
    with pytest.raises(Crash):
        replace(job, callbacks=[at(step, crash)]).run(folder, **CPU, **options)


def names(folder):
    return sorted(path.name for path in (folder / "checkpoints").iterdir())


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    build().run(folder := tmp_path_factory.mktemp("whole"), **CPU)
    return folder


def test_twenty_kills_leave_the_bits_of_an_unbroken_run(tmp_path):
    command = [sys.executable, "-m", "tests.training.runs.killing", tmp_path]
    result = subprocess.run(command, cwd=Path(__file__).parents[3], capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr[-3000:]
    kills = json.loads(result.stdout.splitlines()[-1])
    assert [kill["signal"] for kill in kills] == [signal.SIGKILL] * 20
    assert sum(kill["saving"] for kill in kills) >= 6 and len({kill["step"] for kill in kills}) > 10
    assert_same_bits(tmp_path / "killed", tmp_path / "whole")
    assert [line["step"] for line in timeless(tmp_path / "killed") if "rate" in line] == [*range(7, 400, 7), 400]
    assert names(tmp_path / "killed") == ["best.safetensors", *(f"step-{n:08}.safetensors" for n in (396, 399, 400))]


def persistent_rbm():
    job = build(average=None, plateau=None, algorithm=fl.optim.ContrastiveDivergence(persistent=True))
    return replace(job, net=fl.Net(L.RBM(4)(L.Sigmoid()(fl.Input("image", (1, 6, 6))))))


JOBS = {
    "adam": lambda: build(optimizer=fl.optim.AdamW(0.01), accumulate=2, log_every=6),
    "second order": lambda: build(optimizer=fl.optim.LevenbergMarquardt(0.001, inertia=0.5, every=8, samples=30)),
    "persistent chain": persistent_rbm,
    "evaluations in turn": lambda: replace(build(), test=build().test.with_settings(epoch_size=10), test_every=4),
}


@pytest.mark.parametrize("name", JOBS)
def test_every_kind_of_state_comes_back_on_any_number_of_ranks(name, tmp_path):
    job = replace(JOBS[name](), checkpoint_every=5)
    job.run(tmp_path / "whole", **CPU)
    crashed(job, tmp_path / "same", 13)
    job.run(tmp_path / "same", resume=True, **CPU)
    assert_same_bits(tmp_path / "same", tmp_path / "whole")
    crashed(job, tmp_path / "other", 7, ranks=3)
    crashed(job, tmp_path / "other", 13, resume=True)
    job.run(tmp_path / "other", resume=True, ranks=2, **CPU)
    assert_close(tmp_path / "other", tmp_path / "whole")


def test_a_run_resumes_under_another_partitioning(whole, tmp_path):
    crashed(build(way="feature", checkpoint_every=5), tmp_path, 7, ranks=2)
    build(way="hybrid").run(tmp_path, resume=True, ranks=3, **CPU)
    assert_close(tmp_path, whole)


@pytest.mark.parametrize(("number", "error"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)])
def test_a_signal_saves_first(whole, tmp_path, number, error):
    before = signal.getsignal(number)
    with pytest.raises(error):
        build(callbacks=[at(11, lambda: signal.raise_signal(number))]).run(tmp_path, **CPU)
    assert newest(tmp_path).step == 11 and signal.getsignal(number) == before
    build().run(tmp_path, resume=True, **CPU)
    assert_same_bits(tmp_path, whole)


def test_a_signal_cuts_an_evaluation_short_which_is_done_on_resuming(whole, tmp_path, monkeypatch):
    evaluate, seen = fl.Model._evaluate, []

    def interrupted(*arguments, **options):
        signal.raise_signal(signal.SIGINT)
        return evaluate(*arguments, **options)

    job = build(callbacks=[lambda progress: seen.append(progress.step)])
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(fl.Model, "_evaluate", interrupted)
        job.run(tmp_path, **CPU)
    assert [line["phase"] for line in read_metrics(tmp_path)] == ["train"] * 8
    job.run(tmp_path, resume=True, **CPU)
    assert_same_bits(tmp_path, whole)
    assert seen == list(range(1, 21))


def test_resuming_nothing_starts_and_resuming_a_finished_run_changes_nothing(whole, tmp_path):
    for _ in range(2):
        build().run(tmp_path / "new", resume=True, **CPU)
        assert_same_bits(tmp_path / "new", whole)
        details = json.loads((tmp_path / "new" / "run.json").read_text())
        assert details["batch"]["image"] == [7, 1, 6, 6] and details["review"]["step"] == 20
    build(steps=30).run(tmp_path / "new", resume=True, **CPU)
    lines = read_metrics(tmp_path / "new")
    assert [line["step"] for line in lines if line["phase"] == "train"] == list(range(1, 31))
    assert [line["seconds"] for line in lines] == sorted(line["seconds"] for line in lines)


def test_checkpoints_come_by_the_clock_unless_steps_are_given(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "INTERVAL_SECONDS", 0)
    monkeypatch.setattr(checkpoints, "TRAIN_TO_SAVE_RATIO", 0)
    crashed(build(keep_checkpoints=2), tmp_path, 5)
    assert names(tmp_path) == ["step-00000003.safetensors", "step-00000004.safetensors"]


def test_the_best_checkpoint_is_the_model_that_scored_best(tmp_path):
    job = build(test_every=2, optimizer=fl.optim.SGD(0.3, momentum=0.9), steps=14, keep_checkpoints=1)
    job.run(tmp_path, **CPU)
    best = max((line for line in read_metrics(tmp_path) if line["phase"] == "test"), key=lambda line: line["accuracy"])
    model = fl.load(tmp_path / "checkpoints" / "best.safetensors", device="cpu", threads=1)
    assert model.step == best["step"] < 14
    assert model.evaluate(job.test.for_evaluation().epoch(0))["loss"] == best["loss"]


def flip(path):
    contents = bytearray(path.read_bytes())
    contents[len(contents) - 2000] ^= 1
    path.write_bytes(contents)


@pytest.mark.parametrize("damage", [flip, lambda path: os.truncate(path, 3000), lambda path: os.truncate(path, 0)])
def test_a_damaged_checkpoint_is_named_and_the_one_before_it_is_used(whole, tmp_path, damage, caplog):
    crashed(build(checkpoint_every=3), tmp_path, 13)
    damage(tmp_path / "checkpoints" / "step-00000012.safetensors")
    build().run(tmp_path, resume=True, **CPU)
    assert "step-00000012.safetensors: " in caplog.text and "goes on from step-00000009" in caplog.text
    assert "step-00000012.damaged" in names(tmp_path)
    assert_same_bits(tmp_path, whole)


def test_with_no_usable_checkpoint_nothing_is_touched(tmp_path):
    crashed(build(checkpoint_every=3), tmp_path, 5)
    path, lines = tmp_path / "checkpoints" / "step-00000003.safetensors", read_metrics(tmp_path)
    tensors, header = model_file.read(path)
    model_file.write(path, tensors, header | {"checkpoint": {"version": 2}})
    with pytest.raises(ModelFileError, match="version 2, not 1; upgrade"):
        build().run(tmp_path, resume=True, **CPU)
    os.truncate(path, 100)
    with pytest.raises(ModelFileError, match="every checkpoint is damaged"):
        build().run(tmp_path, resume=True, **CPU)
    assert read_metrics(tmp_path) == lines and names(tmp_path) == [path.name]


def test_a_full_disk_loses_no_earlier_checkpoint(whole, tmp_path, monkeypatch):
    def full(path):
        if "step-00000006" in path.name:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(files, "flush", full)
        with pytest.raises(ModelFileError, match=r"No space left on device; resume=True goes on from .*step-00000003"):
            build(checkpoint_every=3, keep_checkpoints=1).run(tmp_path, **CPU)
    assert names(tmp_path) == ["step-00000003.safetensors"]
    build().run(tmp_path, resume=True, **CPU)
    assert_same_bits(tmp_path, whole)


def test_weights_that_have_diverged_are_not_saved_and_another_rate_carries_on(tmp_path, caplog):
    def spoil(progress):
        if progress.step == 4:
            progress.model.parameters["scores.bias"] = np.full(3, np.nan)

    with pytest.raises(DivergedError):
        build(checkpoint_every=1, average=None, callbacks=[spoil]).run(tmp_path, **CPU)
    assert newest(tmp_path).step == 3
    build(average=None, optimizer=fl.optim.SGD(0.01, momentum=0.9)).run(tmp_path, resume=True, **CPU)
    assert "optimizer changes from SGD(rate=0.05" in caplog.text and read_metrics(tmp_path)[3]["rate"] == 0.01


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: build(units=12), "another net, in which hidden differs"),
        (lambda: build(steps=5), "at step 20, past this job's 5"),
        (lambda: replace(build(), train=build().train.reseeded(1)), "seed=0, but this one has seed=1"),
    ],
)
def test_another_job_cannot_resume_a_run(whole, other, message):
    before = {path: path.read_bytes() for path in whole.rglob("*.*")}
    with pytest.raises(SettingError, match=message):
        other().run(whole, resume=True, **CPU)
    assert {path: path.read_bytes() for path in whole.rglob("*.*")} == before


def test_a_folder_in_use_is_refused_even_with_overwrite(tmp_path, monkeypatch):
    monkeypatch.setattr("flowlayers.training.run_folder.LOCK_WAIT_SECONDS", 0)

    def intrude():
        for options in ({}, {"overwrite": True}, {"resume": True}):
            with pytest.raises(SettingError, match="in use by another run"):
                build().run(tmp_path, **options, **CPU)
        crash()

    with pytest.raises(Crash):
        build(callbacks=[at(2, intrude)]).run(tmp_path, **CPU)


def test_overwriting_removes_the_old_runs_files_and_no_others(tmp_path):
    build().run(tmp_path, **CPU)
    (tmp_path / "checkpoints" / "notes.txt").write_text("mine")
    crashed(build(), tmp_path, 2, overwrite=True)
    assert names(tmp_path) == ["notes.txt"] and not (tmp_path / "model.safetensors").exists()


def test_ctrl_c_saves_though_it_has_also_ended_the_reader_of_the_log(tmp_path, monkeypatch):
    reader, writer = os.pipe()
    os.close(reader)
    with io.TextIOWrapper(io.FileIO(writer, "w"), write_through=True) as broken, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", broken)
        with pytest.raises(KeyboardInterrupt):
            build(callbacks=[at(3, lambda: signal.raise_signal(signal.SIGINT))]).run(tmp_path, device="cpu", threads=1)
    assert newest(tmp_path).step == 3


def test_a_last_update_that_diverges_gives_no_model(tmp_path):
    job = replace(build(steps=1, average=None, plateau=None, optimizer=fl.optim.SGD(1e38, weight_decay=1e9)), test=None)
    with pytest.raises(DivergedError, match="not finite after the last update"):
        job.run(tmp_path, **CPU)
    assert not list(tmp_path.rglob("*.safetensors"))


def test_a_run_that_was_extended_tells_of_its_new_length_and_of_its_old_model(tmp_path, caplog):
    build(steps=4).run(tmp_path, **CPU)
    crashed(build(checkpoint_every=2, test_every=2), tmp_path, 7, resume=True)
    assert "steps changes from 4 to 20" in caplog.text
    assert fl.load(tmp_path).step == 4 and "is of step 4; the run has since gone on to" in caplog.text
