from pathlib import Path

import cv2
import numpy as np
import pytest

import flowlayers as fl
from flowlayers.errors import DataError, NetError
from flowlayers.tools import finetune
from flowlayers.tools.demo import SAMPLE
from flowlayers.tools.jobs import load_job
from flowlayers.training.run_folder import read_metrics

PIPELINES = Path(__file__).resolve().parents[2] / "pipelines"


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("lenet", {}),
        ("lenet5", {}),
        ("rbm", {"units": 50}),
        ("autoencoder", {"pretraining": 1}),
        ("resnet", {"width": 8}),
        ("siamese", {}),
        ("segment", {}),
    ],
)
def test_each_pipeline_learns_and_saves_a_model_that_loads(name, settings, tmp_path):
    job = load_job(str(PIPELINES / f"{name}.py"), str(SAMPLE), settings, steps=40, log_every=10)
    model = job.run(tmp_path, quiet=True)
    first, *_, last, test = read_metrics(tmp_path)
    assert max(last["loss"], test["loss"]) < first["loss"]
    with job.test.run() as batches:
        batch = next(iter(batches))
    np.testing.assert_equal(fl.load(tmp_path).predict(batch), model.predict(batch))


@pytest.fixture(scope="module")
def backbone(tmp_path_factory):
    """Random weights under the names of the pretrained ones."""
    path = tmp_path_factory.mktemp("backbone") / "model.safetensors"
    fl.Model(fl.Net(fl.layers.InnerProduct(1000, name="fc")(finetune.resnet18(fl.Input("image", (3, 32, 32)))))).save(
        path
    )
    return str(path)


@pytest.fixture
def photos(tmp_path):
    for label, name in enumerate(["blue", "green"]):
        (tmp_path / "photos" / name).mkdir(parents=True)
        for number in range(7):
            picture = np.random.default_rng(number).integers(60, size=(40, 36, 3), dtype=np.uint8)
            picture[:, :, label] += 190
            cv2.imwrite(str(tmp_path / "photos" / name / f"{number}.jpg"), picture)
    return str(tmp_path / "photos")


def test_finetune_trains_a_new_head_and_leaves_frozen_stages(photos, backbone, tmp_path):
    model = load_job("finetune", photos, {"size": 32}, weights=backbone, steps=12).run(tmp_path / "run", quiet=True)
    before = fl.load(backbone).parameters
    changed = {
        name.split(".")[0]
        for name in before
        if name in model.parameters and (before[name] != model.parameters[name]).any()
    }
    assert (changed, model.classes) == ({"layer4"}, ["blue", "green"])
    assert read_metrics(tmp_path / "run")[-1]["accuracy"] == 1


def test_finetune_passes_a_value_range_to_both_parts(tmp_path, backbone):
    for number in range(4):
        (folder := tmp_path / "scans" / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        cv2.imwrite(str(folder / f"{number}.png"), np.full((40, 40), 4095, np.uint16))
    job = finetune.build(
        str(tmp_path / "scans"), folds=2, batch_size=2, size=32, weights=backbone, value_range=(0, 4095)
    )
    for stream in (job.train, job.test):
        np.testing.assert_allclose(next(stream.epoch(0))["image"][:, 0], (255 - 123.675) / 58.395, rtol=1e-5)
    assert job.train.preprocessing()["fields"]["image"]["value_range"] == [0, 4095]


def test_five_folds_test_each_photo_once_and_never_train_on_it(photos, backbone):
    tested = []
    for fold in range(5):
        job = finetune.build(photos, fold=fold, size=32, weights=backbone)
        train, test = ({stream.source.key(k) for k in range(len(stream.source))} for stream in (job.train, job.test))
        assert (len(train | test), train & test) == (14, set())
        tested += test
    assert len(tested) == len(set(tested)) == 14


def test_finetune_refuses_one_class_and_weights_of_another_net(photos, backbone, tmp_path):
    with pytest.raises(DataError, match="two or more classes"):
        finetune.build(f"{photos}/blue", weights=backbone)
    fl.Model(fl.Net(fl.layers.Convolution(64, 7, name="conv1")(fl.Input("image", (3, 9, 9))))).save(tmp_path / "other")
    with pytest.raises(NetError, match=r"bn1.weight: missing"):
        finetune.build(photos, size=32, weights=str(tmp_path / "other"))
