"""Any backbone trains, and a frozen one computes each image's features once."""

import dataclasses

import numpy as np
import onnx
import pytest
from safetensors.numpy import load_file

import flowlayers as fl
from flowlayers.errors import Error
from flowlayers.tools.finetune import build
from flowlayers.training.run_folder import read_metrics
from tests.backbones.inputs import RECORDED
from tests.backbones.tiny import edited
from tests.finetune.sets import TINY, WRITERS, class_folders, picture, save

QUIET = {"quiet": True, "threads": 2}


def built(data, backbone=TINY, **settings):
    return build(str(data), **{"backbone": str(backbone), "size": 32, "audit": False} | settings)


@pytest.fixture
def passes(monkeypatch):
    """Counts the images that go through `predict`, which is how a frozen backbone is run."""
    counts, predict = [], fl.Model.predict
    monkeypatch.setattr(
        fl.Model, "predict", lambda self, x, **more: counts.append(len(x["image"])) or predict(self, x, **more)
    )
    return counts


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    fl.interop.save(fl.pretrained(TINY, size=32), path := tmp_path_factory.mktemp("onnx") / "tiny.onnx")
    return path


@pytest.mark.parametrize("task", ["classification", "segmentation"])
@pytest.mark.parametrize("name", ["dinov2", "convnext_atto", "onnx"])
def test_kept_features_train_the_model_that_the_whole_net_then_is(name, task, exported, tmp_path):
    job = built(
        WRITERS[task](tmp_path / "data"), exported if name == "onnx" else RECORDED / name, frozen_stages=5, epochs=8
    )
    job.run(tmp_path / "run", **QUIET)
    for path in (tmp_path / "run", tmp_path / "run/checkpoints/best.safetensors"):
        loss = fl.load(path).evaluate(job.test.epoch(0))["loss"]
        assert loss == pytest.approx(read_metrics(tmp_path / "run")[-1]["loss"], rel=1e-4)
    assert loss < 0.97 * fl.Model(job.net).evaluate(job.test.epoch(0))["loss"]


def test_features_are_kept_by_content_for_other_folds_and_runs(tmp_path, passes):
    data = class_folders(tmp_path / "data", 20)
    first = built(data, frozen_stages=5, epochs=2).run(**QUIET)
    assert sum(passes) == 40
    passes.clear()
    built(data, frozen_stages=5, epochs=2, fold=3).run(**QUIET)
    np.testing.assert_equal(
        dict(built(data, frozen_stages=5, epochs=2).run(**QUIET).parameters), dict(first.parameters)
    )
    assert passes == []
    save(data / "red/2.png", picture(999))
    built(data, frozen_stages=5, epochs=2).run(**QUIET)
    assert len(passes) == 1
    weights = {name: values * 1.5 for name, values in fl.pretrained(TINY).parameters.items()}
    built(data, frozen_stages=5, epochs=2, weights=weights).run(**QUIET)
    assert sum(passes[1:]) == 40


def test_a_damaged_cache_and_bad_records_cost_only_a_warning(tmp_path, caplog):
    job = built(class_folders(tmp_path / "data"), frozen_stages=5, epochs=2, max_bad_records=1)
    (tmp_path / "data/red/2.png").write_bytes(b"no picture")
    wanted = job.run(**QUIET).parameters["scores.weight"]
    for path in (tmp_path / "cache/features").iterdir():
        path.write_bytes(b"?" * 5000)
    np.testing.assert_array_equal(job.run(**QUIET).parameters["scores.weight"], wanted)
    assert "cannot keep features" in caplog.text and "2.png" in caplog.text


def test_a_mirrored_view_is_part_of_the_model(tmp_path):
    pixels = np.random.default_rng(0).integers(256, size=(2, 3, 32, 32), dtype=np.uint8)
    both = {"image": np.concatenate([pixels, pixels[..., ::-1]])}
    for task in ("classification", "segmentation"):
        data = WRITERS[task](tmp_path / task)
        plain, mirrored = (built(data, epochs=1, tta=tta).run(**QUIET).predict(both)["scores"] for tta in (False, True))
        mean = (plain[:2] + (plain[2:, ..., ::-1] if task == "segmentation" else plain[2:])) / 2
        np.testing.assert_allclose(mirrored[:2], mean, atol=1e-5)
        assert np.abs(plain[:2] - mean).max() > 1e-4


@pytest.mark.parametrize("as_onnx", [False, True])
def test_each_stage_has_its_own_rate_and_frozen_ones_stay(as_onnx, exported, tmp_path):
    settings = {"frozen_stages": 2, "layer_decay": 0.5, "ema": False, "warm_up": 0, "weight_decay": 0, "rate": 0.01}
    job = built(class_folders(tmp_path), exported if as_onnx else TINY, **settings)
    model, before = fl.Model(job.net), fl.pretrained(TINY).parameters
    model.parameters["scores.weight"] = np.eye(3, 16)
    model.learn(next(job.train.epoch(0)))
    model.update(dataclasses.replace(job.optimizer, schedule=None))
    names = [f"layer{stage}.0.conv2.weight" for stage in (1, 2, 3, 4)]
    moved = [np.abs(model.parameters[name] - before[name]).max() for name in names]
    assert moved == pytest.approx([0, 0.0025, 0.005, 0.01], rel=0.01)  # Adam's first step is its rate.


def test_the_default_rate_follows_the_size_of_the_weights(tmp_path):
    tensors = load_file(TINY / "model.safetensors")
    (tmp_path / "small").mkdir()
    small = edited(
        "resnet18", tmp_path / "small", tensors={name: x / 4 if x.ndim > 1 else x for name, x in tensors.items()}
    )
    rates = [built(class_folders(tmp_path / "data"), each).optimizer.rate for each in (TINY, small)]
    assert rates == pytest.approx([0.006 / 12, 0.006 / 48], rel=0.05)  # Most kernels have 144 inputs.


@pytest.mark.parametrize(
    "settings", [{"augment": "trivial", "erase": 0.5}, {"augment": "rand", "mixup": 0.4, "cutmix": 1}]
)
def test_the_recipes_train_and_are_reviewed(settings, tmp_path):
    job = built(class_folders(tmp_path / "data"), epochs=1, **settings)
    job.run(tmp_path / "run", **QUIET)
    plain = built(tmp_path / "data", epochs=1)
    assert not np.array_equal(*(next(each.train.epoch(0))["image"] for each in (job, plain)))
    assert "macro_f1" in read_metrics(tmp_path / "run")[-1]


def test_rare_classes_weigh_more(tmp_path):
    data = class_folders(tmp_path, 12)
    for number in range(12):
        save(data / f"red/more{number}.png", picture(number))
    weights = [
        built(data, fold=None, class_weights=each).net.nodes[-1].layer.class_weights for each in ("auto", True, None)
    ]
    assert weights == [pytest.approx((2**0.5, 2**0.5, 0.5**0.5)), (2, 2, 0.5), None]


def test_two_ranks_train_the_same_head(tmp_path):
    job = built(WRITERS["multilabel"](tmp_path / "data"), frozen_stages=5, epochs=3, validation=0.2)
    one, two = (job.run(tmp_path / str(ranks), ranks=ranks, quiet=True).parameters["scores.weight"] for ranks in (1, 2))
    np.testing.assert_allclose(two, one, atol=1e-5)
    lines = [read_metrics(tmp_path / str(ranks))[-1] for ranks in (1, 2)]
    assert lines[0]["mean_average_precision"] == pytest.approx(lines[1]["mean_average_precision"])


def test_an_onnx_backbone_may_name_its_features(exported, tmp_path):
    with pytest.raises(Error, match="has no value 'pool' of features; give features= one such as"):
        built(class_folders(tmp_path), exported, features="pool")
    assert built(tmp_path, exported, features="scores").net.shapes()["features"] == (1, 5)
    with pytest.raises(Error, match="cannot take the size"):
        built(tmp_path, exported, size=64)


def _onnx_file(path, outputs, nodes):
    graph = onnx.parser.parse_model(
        f"""<ir_version: 8, opset_import: ["" : 17]> net (float[1, 3, 32, 32] x) => ({outputs}) {{
            fine = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (x)
            coarse = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (fine)
            {nodes}
        }}"""
    )
    onnx.save(graph, path)
    return path


def test_of_several_maps_in_an_onnx_file_the_head_reads_the_coarsest(tmp_path, caplog):
    path = _onnx_file(tmp_path / "maps.onnx", "float[1, 3, 16, 16] fine, float[1, 3, 8, 8] coarse", "")
    with caplog.at_level("INFO", "flowlayers"):
        built(class_folders(tmp_path / "data"), path)
    assert "the new head reads 'coarse'" in caplog.text


def test_an_onnx_file_that_needs_its_own_batch_size_is_refused(tmp_path):
    nodes = "shape = Constant <value_ints = [1, 3, 64]> ()\n tokens = Reshape (coarse, shape)\n y = Relu (tokens)"
    path = _onnx_file(tmp_path / "fixed.onnx", "float[1, 3, 64] y", nodes)
    with pytest.raises(Error, match="works only on batches of 1; export it with a free batch axis"):
        built(class_folders(tmp_path / "data"), path)
