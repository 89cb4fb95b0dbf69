import threading
import time
from dataclasses import replace

import numpy as np
import pytest

import flowlayers as fl
from flowlayers.errors import DataError, DivergedError, ModelFileError, NetError, SettingError
from flowlayers.training.run_folder import read_metrics

L = fl.layers
LABELS = np.arange(50) % 3
POINTS = np.eye(3, dtype=np.float32)[LABELS] + np.random.default_rng(0).normal(0, 0.1, (50, 3)).astype(np.float32)


def stream(labels=LABELS, **settings):
    source = fl.data.Arrays({"x": POINTS, "label": labels}, **{"batch_size": 16, **settings}, classes=["a", "b", "c"])
    return source | fl.parsers.Array("x") | fl.parsers.Label()


def job(**settings):
    net = fl.Net(L.SoftmaxLoss()(L.InnerProduct(3, name="scores")(fl.Input("x", (3,))), fl.Input("label")))
    return fl.Job(net, **{"train": stream(), "optimizer": fl.optim.SGD(0.5), "steps": 25, **settings})


def weight(**settings):
    return job(**settings).run(quiet=True).parameters["scores.weight"]


def test_a_run_is_the_hand_written_loop_with_its_metrics_and_model(tmp_path):
    job(test=stream(), validation=stream(), log_every=10, test_every=20).run(tmp_path, quiet=True)
    model, losses = fl.Model(job().net), []
    with stream().run(epochs=None) as batches:
        for _, batch in zip(range(25), batches, strict=False):
            losses.append(model.forward(batch)["loss"])
            model.backward()
            model.update(fl.optim.SGD(0.5))
    lines = read_metrics(tmp_path)
    at_20, at_25 = ([(phase, step) for phase in ("train", "validation", "test")] for step in (20, 25))
    assert [(line["phase"], line["step"]) for line in lines] == [("train", 10), *at_20, *at_25]
    means = [np.mean(losses[start : start + 10]) for start in (0, 10, 20)]
    assert [line["loss"] for line in lines if line["phase"] == "train"] == pytest.approx(means)
    whole = model.forward({"x": POINTS, "label": LABELS}, phase="test")
    assert (lines[-1]["loss"], lines[-1]["accuracy"]) == (pytest.approx(whole["loss"]), 1)
    assert [line["seconds"] for line in lines] == sorted(line["seconds"] for line in lines)
    loaded = fl.load(tmp_path / "model.safetensors")
    np.testing.assert_array_equal(loaded.parameters["scores.weight"], model.parameters["scores.weight"])
    assert loaded.classes == ["a", "b", "c"]


def test_accumulating_small_batches_is_a_large_batch():
    small, large = (stream(batch_size=size, last_batch="drop") for size in (8, 16))
    np.testing.assert_allclose(weight(train=small, accumulate=2), weight(train=large), atol=1e-6)


def test_epochs_set_the_length_and_an_open_schedule_spans_it(tmp_path):
    job(steps=None, epochs=2, log_every=1, optimizer=fl.optim.SGD(1, schedule=fl.optim.Polynomial())).run(tmp_path)
    assert [line["rate"] for line in read_metrics(tmp_path)] == [1 - step / 8 for step in range(8)]


@pytest.mark.parametrize("when", [{"test_every": 10}, {"test_every": 3}, {"evaluate_at": {"test": [3, 24]}}])
def test_polyak_gives_the_mean_of_snapshots_and_leaves_training_alone(when):
    averaged = weight(average=fl.optim.Polyak(3, every=2), test=stream(), **when)
    np.testing.assert_allclose(averaged, np.mean([weight(steps=steps) for steps in (21, 23, 25)], 0), atol=1e-6)


def test_a_plateau_lowers_the_rate(tmp_path):
    plateau = fl.optim.Plateau(0.1, window=2, threshold=1e9, most=1)
    job(validation=stream(), test_every=5, log_every=5, plateau=plateau).run(tmp_path, quiet=True)
    assert [line["rate"] for line in read_metrics(tmp_path) if "rate" in line] == pytest.approx(
        [0.5, 0.5, 0.05, 0.05, 0.05]
    )


def test_a_finished_run_is_not_overwritten_unasked(tmp_path):
    job().run(tmp_path, quiet=True)
    with pytest.raises(SettingError, match="already holds a run"):
        job(steps=3).run(tmp_path)
    assert fl.load(tmp_path).step == 25
    job(steps=3).run(tmp_path, overwrite=True, quiet=True)
    assert fl.load(tmp_path).step == 3


def failing(record):
    raise KeyError("mine")


@pytest.mark.parametrize(
    ("settings", "error", "complaint"),
    [
        ({"train": stream(np.where(np.arange(50) == 37, 7, LABELS))}, DataError, "record 37 has 7"),
        ({"test": stream() | fl.parsers.Map(failing)}, KeyError, "mine"),
        ({"optimizer": fl.optim.SGD(1e30, weight_decay=1)}, DivergedError, "arose in scores"),
    ],
)
def test_an_error_reaches_the_caller_as_itself_and_leaves_no_thread(settings, error, complaint):
    before = set(threading.enumerate())
    with pytest.raises(error, match=complaint):
        job(**settings).run(quiet=True)
    deadline = time.monotonic() + 20
    while (left := set(threading.enumerate()) - before) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not left


def test_jobs_that_cannot_work_fail_before_training(tmp_path):
    class Unregistered(L.ReLU):
        pass

    x = fl.Input("x", (3,))
    with pytest.raises(NetError, match="no loss"):
        replace(job(), net=fl.Net(L.ReLU()(x))).run()
    with pytest.raises(ModelFileError, match="register"):
        replace(job(), net=fl.Net(L.EuclideanLoss()(Unregistered()(x), x))).run(tmp_path)
    for settings in ({"epochs": 1}, {"steps": 0}, {"train": POINTS}, {"plateau": fl.optim.Plateau()}):
        with pytest.raises(SettingError, match="Job"):
            job(**settings)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_moving_average_weighs_each_update_by_its_age_and_covers_running_statistics(ranks):
    points = np.random.default_rng(0).normal(size=(40, 2))
    stream = fl.data.Arrays({"x": points, "label": (points[:, 0] > 0).astype(int)}, batch_size=8) | fl.parsers.Array(
        "x"
    )
    scores = fl.layers.InnerProduct(2)(fl.layers.BatchNorm()(fl.Input("x", (2,))))
    net, seen = fl.Net(fl.layers.SoftmaxLoss()(scores, fl.Input("label"))), []
    settings = {
        "average": fl.optim.EMA(0.8),
        "callbacks": [lambda progress: seen.append(dict(progress.model.parameters))],
    }
    model = fl.Job(net, train=stream, optimizer=fl.optim.SGD(0.5), steps=7, **settings).run(quiet=True, ranks=ranks)
    for name, values in model.parameters.items():
        wanted = np.average([each[name] for each in seen], 0, 0.8 ** np.arange(7)[::-1])
        np.testing.assert_allclose(values, wanted, atol=1e-6)
        assert np.abs(values - seen[-1][name]).max() > 1e-3
