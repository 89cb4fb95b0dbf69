import asyncio
import io
import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import trio
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import flowlayers as fl
from flowlayers.errors import SettingError
from flowlayers.optim.policies import should_stop
from flowlayers.training.progress import Display
from flowlayers.training.run_folder import read_metrics
from tests.training.comparing import CPU, assert_close, timeless
from tests.training.job_file import build


def test_callbacks_see_each_step_once_and_can_steer_and_stop_a_run_on_any_ranks(tmp_path):
    for ranks in (1, 3):
        seen = []

        def watch(progress, seen=seen):
            seen.append((progress.step, progress.steps, [line["phase"] for line in progress.lines]))
            if progress.step == 3:
                assert progress.model.predict({"image": np.zeros((2, 1, 6, 6))})["scores"].shape == (2, 3)
                progress.model.parameters["hidden.weight"] = np.zeros((11, 20))
            if progress.step == 4:
                assert 0 < abs(progress.model.parameters["hidden.weight"]).max() < 0.1
            if progress.step == 9:
                progress.stop()

        model = build(way="hybrid", log_every=4, callbacks=[watch]).run(tmp_path / str(ranks), ranks=ranks, **CPU)
        assert seen == [(step, 20, {4: ["train"], 8: ["train", "test"]}.get(step, [])) for step in range(1, 10)]
        assert model.step == 9
    assert [(line["phase"], line["step"]) for line in timeless(tmp_path / "1")[-2:]] == [("train", 9), ("test", 9)]
    assert_close(tmp_path / "3", tmp_path / "1")


def test_early_stopping_waits_out_its_patience_and_a_stopped_run_stays_stopped(tmp_path):
    stopping = fl.optim.EarlyStopping(2, threshold=0.1)
    assert [should_stop(stopping, [1, 0.8, 0.75, 0.6, 0.9, 0.55][:count]) for count in range(7)] == [False] * 6 + [True]
    assert should_stop(fl.optim.EarlyStopping(1, metric="accuracy"), [0.5, 0.4])
    job = build(test_every=3, log_every=100, early_stopping=replace(stopping, threshold=10))
    for _ in range(2):
        assert job.run(tmp_path, resume=True, **CPU).step == 9
        assert [(line["phase"], line["step"]) for line in read_metrics(tmp_path)] == [
            *(("test", step) for step in (3, 6, 9)),
            ("train", 9),
        ]
    with pytest.raises(SettingError, match=r"reports no 'f1' to watch; it reports loss, accuracy"):
        build(early_stopping=fl.optim.EarlyStopping(metric="f1")).run(**CPU)
    with pytest.raises(SettingError, match="early_stopping needs a validation or test stream"):
        build(early_stopping=stopping, test_every=None, plateau=None)


def test_tensorboard_has_each_line_once_after_a_resume(tmp_path):
    def crash(progress):
        assert progress.step < 8

    with pytest.raises(AssertionError):
        build(checkpoint_every=5, callbacks=[crash]).run(tmp_path, tensorboard=True, **CPU)
    build().run(tmp_path, resume=True, tensorboard=True, **CPU)
    events = EventAccumulator(str(tmp_path / "tensorboard"), purge_orphaned_data=False).Reload()
    for phase in ("train", "test"):
        expected = [
            (line["step"], pytest.approx(line["loss"])) for line in timeless(tmp_path) if line["phase"] == phase
        ]
        assert [(event.step, event.value) for event in events.Scalars(f"loss/{phase}")] == expected


@pytest.mark.parametrize("terminal", [False, True])
def test_progress_shows_rate_time_left_loss_and_waiting(terminal, monkeypatch):
    screen, clock = io.StringIO(), iter([0, 30, 32, 34])
    monkeypatch.setattr(screen, "isatty", lambda: terminal)
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setattr(time, "perf_counter", lambda: next(clock))
    display = Display(0, 40, 500, quiet=False)
    for step, waited in enumerate([5, 5.5, 6], 1):
        display.advance(step, waited)
    display.show("train", 3, {"loss": 0.5})
    display.close()
    if terminal:
        assert re.search(r"3/40 \[.*<.*step.*, loss 0.5, waiting for data 25%\]", screen.getvalue())
    else:
        assert screen.getvalue() == "step 3 train: loss 0.5; 250 records/s, 01:14 left, waiting for data 25%\n"


def test_a_job_runs_inside_another_event_loop_and_off_the_main_thread(tmp_path):
    def run(name):
        return build(steps=3).run(tmp_path / name, **CPU).parameters["scores.weight"].tolist()

    async def cell(name):
        return run(name)

    with ThreadPoolExecutor() as pool:
        assert asyncio.run(cell("a")) == trio.run(cell, "b") == pool.submit(run, "c").result() == run("d")
