"""Resuming with nothing to remember, early stopping, and the audit of the data."""

import json
import shutil
from dataclasses import replace

import cv2
import numpy as np
import pytest

import flowlayers as fl
from flowlayers.errors import SettingError
from flowlayers.tools.finetune import build
from flowlayers.tools.finetune.wrong_labels import left_out_guesses, suspect_labels
from flowlayers.training import checkpoints
from flowlayers.training.run_folder import read_metrics
from tests.finetune.sets import TINY, class_folders, classification, invoke, save


def without_times(run):
    return [{key: x for key, x in line.items() if key != "seconds"} for line in read_metrics(run)]


@pytest.mark.parametrize("frozen_stages", [3, 5])
def test_a_run_resumes_from_its_folder_alone_to_the_same_bits(frozen_stages, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    class_folders(tmp_path / "data", 40)
    settings = (
        f"backbone={TINY}",
        "size=32",
        "epochs=6",
        "validation=0.2",
        f"frozen_stages={frozen_stages}",
        "audit=false",
    )
    command = [
        "train",
        "finetune",
        "--data",
        "data",
        *(f"--set={each}" for each in settings),
        "--seed",
        3,
        "--checkpoint-every",
        1,
    ]
    invoke(*command, "--out", "whole")
    save_checkpoint = checkpoints.Saver.save

    def stop_at_step_4(saver, details):
        save_checkpoint(saver, details)
        if saver._state.model.step == 4:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(checkpoints.Saver, "save", stop_at_step_4)
        invoke(*command, "--out", "stopped", status=130)
    monkeypatch.chdir(tmp_path / "data")
    said = invoke("train", "--resume", "../stopped").stderr
    assert "repeating flowlayers train finetune --data=data" in said and "resuming after step 4" in said
    assert (tmp_path / "stopped/model.safetensors").read_bytes() == (tmp_path / "whole/model.safetensors").read_bytes()
    assert without_times(tmp_path / "stopped") == without_times(tmp_path / "whole")


JOB = """
import flowlayers as fl

def build(data, units=2):
    stream = fl.data.Folder(data, batch_size=4) | fl.parsers.Image(4, scale=0.01) | fl.parsers.Label()
    scores = fl.layers.InnerProduct(3, name="scores")(fl.layers.InnerProduct(units)(fl.Input("image", (3, 4, 4))))
    net = fl.Net(fl.layers.SoftmaxLoss()(scores, fl.Input("label")))
    return fl.Job(net, train=stream, optimizer=fl.optim.SGD(0.01), steps=2)
"""


def test_new_options_replace_a_runs_own_and_a_refused_command_is_not_kept(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "job.py").write_text(JOB)
    invoke("train", "job.py", "--data", class_folders(tmp_path / "data"), "--set", "units=5", "--out", "run")
    assert "another net" in invoke("train", "--resume", "run", "--set", "units=6", status=1).stderr
    assert "continue it with --resume" in invoke("train", "job.py", "--data", "data", "--out", "run", status=1).stderr
    shutil.move("data", "moved")
    invoke("train", "--resume", "run", "--steps", 4, "--data", "moved")
    invoke("train", "--resume", "run")
    assert fl.load("run").step == 4
    (tmp_path / "run/command.json").write_text("{}")
    assert "format version" in invoke("train", "--resume", "run", status=1).stderr
    (tmp_path / "run/command.json").unlink()
    assert "has no command.json" in invoke("train", "--resume", "run", status=1).stderr
    assert "holds no run" in invoke("train", "--resume", "moved", status=1).stderr


def test_messages_in_python_name_its_arguments_and_a_new_head_is_called_one(tmp_path, capsys):
    exec(JOB, names := {})
    job = names["build"](class_folders(tmp_path / "data"))
    weights = {name: x for name, x in job.run(tmp_path / "run").parameters.items() if "scores" not in name}
    with pytest.raises(SettingError, match="with resume=True, or replace it with overwrite=True"):
        job.run(tmp_path / "run")
    replace(job, weights=weights, partial=True).run()
    said = capsys.readouterr().err
    assert "loaded 2 parameters; a new head: scores" in said and "not loaded" not in said


def test_a_run_that_overfits_stops_and_ends_with_its_best_weights(tmp_path):
    data = classification(tmp_path / "data")
    shutil.copytree(data / "test", data / "val")
    # With every label wrong, the more it learns, the worse.
    for first, second in [("red", "other"), ("blue", "red"), ("green", "blue"), ("other", "green")]:
        (data / "val" / first).rename(data / "val" / second)
    job = build(str(data), backbone=str(TINY), size=32, frozen_stages=5, epochs=10, patience=2, rate=0.003, audit=False)
    model = job.run(tmp_path / "run", quiet=True)
    lines = read_metrics(tmp_path / "run")
    losses = [line["loss"] for line in lines if line["phase"] == "validation"]
    assert len(losses) == 3 and losses[0] < losses[-1] - 0.01
    assert model.evaluate(job.validation.epoch(0), phase="validation")["loss"] == pytest.approx(losses[0], rel=1e-4)
    assert model.evaluate(job.test.epoch(0))["loss"] == pytest.approx(lines[-1]["loss"], rel=1e-4)


def test_the_audit_finds_a_wrong_label_and_the_copies_that_cross_to_the_test_set(tmp_path):
    def textured(seed, color):
        blobs = cv2.resize(np.random.default_rng(seed).random((14, 14)), (96, 96), interpolation=cv2.INTER_CUBIC)
        return (60 * blobs[..., None] + 20 + 140 * np.eye(3)[color]).astype(np.uint8)

    for number in range(48):
        save(
            tmp_path / f"data/{'train' if number < 39 else 'test'}/{number % 3}/{number}.png",
            textured(number, number % 3),
        )
    (tmp_path / "data/train/1/4.png").rename(tmp_path / "data/train/2/wrong.png")
    save(tmp_path / "data/test/0/smaller.jpg", cv2.resize(textured(0, 0), (70, 70)), quality=90)
    save(tmp_path / "data/test/0/mirrored.png", textured(3, 0)[:, ::-1])
    job = build(str(tmp_path / "data"), backbone=str(TINY), size=64, frozen_stages=5, epochs=2)
    job.run(tmp_path / "run", quiet=True)
    audit = json.loads((tmp_path / "run/audit.json").read_text())
    worst = audit["wrong_labels"][0]
    assert (worst["record"].rpartition("/")[2], worst["label"], worst["guess"]) == ("wrong.png", "2", "1")
    pairs = {tuple(each["record"].rpartition("/")[2] for each in pair["records"]) for pair in audit["duplicates"]}
    assert pairs == {("smaller.jpg", "0.png"), ("mirrored.png", "3.png")}
    assert "2 of the 11 held-out images" in fl.report.write(tmp_path / "run").read_text()


def test_a_guess_does_not_know_its_own_label():
    random = np.random.default_rng(0)
    features = random.normal(size=(30, 50)).astype(np.float32)  # These many could fit any labels.
    assert np.corrcoef(left_out_guesses(features, noise := random.normal(size=(30, 1)))[:, 0], noise[:, 0])[0, 1] < 0.5
    features = random.normal(size=(200, 5)).astype(np.float32)
    numbers = features[:, :2] * [1, 1000] + random.normal(size=(200, 2)) * [0.01, 10]
    numbers[7, 0] += 1
    assert suspect_labels("regression", features, numbers)[0][0] == 7
    labels = (features[:, :2] > 0).astype(np.float32)
    labels[flipped := features[:, 1].argmax(), 1] = 0
    assert suspect_labels("multilabel", features, labels)[0][0] == flipped
