"""The files in version1/ were written by format version 1, and every release must open them. Never make them again."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import flowlayers as fl
from flowlayers.training.command import Command
from flowlayers.training.run_folder import read_metrics
from tests.training.comparing import CPU, timeless

L = fl.layers
STORED = Path(__file__).with_name("version1")
LABELS = np.arange(10) % 2
IMAGES = (np.arange(10 * 3 * 36).reshape(10, 3, 6, 6) ** 2 % 101 + 90 * LABELS[:, None, None, None]).astype(np.uint8)


def job(**settings):
    """The job whose checkpoint after step 7 is stored, with the model and the metrics at its end."""
    source = fl.data.Arrays({"image": IMAGES, "label": LABELS}, batch_size=4, shuffle=True, classes=["dark", "light"])
    image = fl.parsers.Image(5, crop="random", mirror=True, mean=IMAGES.mean(0), std=(50, 60, 70))
    x = L.Convolution(3, 3, pad=1, bias=False, name="conv")(fl.Input("image", (3, 5, 5)))
    x = L.Dropout(0.2)(L.Pooling("max", 2)(L.ReLU()(L.BatchNorm(name="norm")(x))))
    scores = L.InnerProduct(2, name="scores", partition_dim=1)(x)
    return fl.Job(
        fl.Net(L.SoftmaxLoss()(scores, fl.Input("label"))),
        train=source | image | fl.parsers.Label(),
        test=source | image | fl.parsers.Label(),
        optimizer=fl.optim.Adam(0.02, schedule=fl.optim.Cosine()),
        average=fl.optim.Polyak(2, 2),
        steps=12,
        log_every=5,
        test_every=4,
        **settings,
    )


def test_a_model_predicts_what_it_did():
    model = fl.load(STORED / "model.safetensors", device="cpu")
    scores = model.predict(fl.parsers.prepare(model.preprocessing, IMAGES, (3, 5, 5)))["scores"]
    assert (model.classes, model.step) == (["dark", "light"], 12)
    np.testing.assert_allclose(scores, json.loads((STORED / "scores.json").read_text()), rtol=0, atol=1e-5)


def test_a_checkpoint_resumes_to_the_end_that_it_had(tmp_path, caplog):
    shutil.copytree(STORED / "checkpoints", tmp_path / "checkpoints")
    seen = []
    model = job(callbacks=[lambda progress: seen.append(progress.step)]).run(tmp_path, resume=True, **CPU)
    assert seen == [8, 9, 10, 11, 12] and "damaged" not in caplog.text
    assert timeless(tmp_path) == [pytest.approx(line, abs=1e-5) for line in timeless(STORED)]
    for name, values in fl.load(STORED, device="cpu").parameters.items():
        np.testing.assert_allclose(model.parameters[name], values, rtol=0, atol=1e-5, err_msg=name)


def test_a_run_can_be_reported(tmp_path):
    page = fl.report.write(STORED, tmp_path / "report.html").read_text("utf-8")
    assert f"{read_metrics(STORED)[-1]['loss']:.4g}" in page and "of 10 test records were right at step 12" in page


def test_a_command_can_be_repeated():
    command = Command.read(STORED / "finetune")
    settings = "--set=backbone=tiny --set=size=32 --set=frozen_stages=5 --set=epochs=2"
    assert str(command) == f"flowlayers train finetune --data=data {settings} --tensorboard"
    assert command.directory == "/data/project"


def test_an_audit_can_be_reported(tmp_path):
    run = shutil.copytree(STORED, tmp_path / "run")
    shutil.copy(STORED / "finetune/audit.json", run)
    page = fl.report.write(run).read_text("utf-8")
    assert "wrong.png" in page and "1 of the 4 held-out images nearly repeat" in page
