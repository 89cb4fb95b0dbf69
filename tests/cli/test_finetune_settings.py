import pytest
import safetensors.numpy

import flowlayers as fl
from flowlayers.errors import Error
from flowlayers.stream.position import digest
from flowlayers.tools.finetune import build, resnet18
from tests.stream.sources import photo_folder


@pytest.mark.parametrize(
    ("inside", "settings", "message"),
    [
        ("cat", {}, "one subfolder of photos for each"),
        ("", {"folds": 2.0}, "folds must be a whole number"),
        ("", {"fold": 1.0}, "fold must be a whole number"),
        ("", {"folds": 7}, "from 2 to the 6 photos"),
        ("", {"fold": 5}, "fold under it"),
    ],
)
def test_what_cannot_work_is_refused_before_the_weights_are_read(inside, settings, message, tmp_path):
    with pytest.raises(Error, match=message):
        build(str(photo_folder(tmp_path) / inside), weights="absent", **settings)


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    backbone = fl.Model(fl.Net(resnet18(fl.Input("image", (3, 32, 32)))), device="cpu")
    safetensors.numpy.save_file(dict(backbone.parameters), path := tmp_path_factory.mktemp("weights") / "a.safetensors")
    return str(path)


def test_a_model_resizes_alike_with_or_without_a_test_set(tmp_path, weights):
    tested, untested = (build(str(photo_folder(tmp_path)), fold=fold, size=32, weights=weights) for fold in (0, None))
    described = untested.train.reseeded(3).preprocessing()
    assert untested.test is None and described == tested.test.preprocessing()
    assert described["fields"]["image"]["resize"] == 32


def test_a_folder_that_is_split_is_trained_and_tested_on_its_parts(tmp_path, weights):
    photo_folder(tmp_path / "train")
    (photo_folder(tmp_path / "val", 2) / "cat/0.jpg").unlink()
    job = build(str(tmp_path), size=32, weights=weights)
    assert (job.train.classes, len(job.train.source), job.test.source.labels().tolist()) == (["cat", "dog"], 6, [1])
    assert build(str(tmp_path), fold=None, size=32, weights=weights).test is None
    with pytest.raises(Error, match="has its own test set, val"):
        build(str(tmp_path), fold=2, weights=weights)


def test_a_test_part_with_no_labels_leaves_the_folds(tmp_path, weights, caplog):
    photo_folder(tmp_path / "train")
    (photo_folder(tmp_path / "other") / "cat").rename(tmp_path / "test")
    job = build(str(tmp_path), folds=3, size=32, weights=weights)
    assert (len(job.train.source), len(job.test.source)) == (4, 2) and "as it has no labels" in caplog.text


def test_with_no_backbone_the_job_is_that_of_the_first_release_so_its_runs_resume(tmp_path, weights):
    """The digests were recorded from release 966269c."""
    job = build(str(photo_folder(tmp_path)), weights=weights)
    layers = [(n.name, type(n.layer).__name__, n.inputs, n.parameters, n.layer.frozen) for n in job.net.nodes]
    with job.train.run() as batches:
        position = [batches.position[key] for key in ("parsers", "batch_size", "shuffle")]
    assert (digest(layers), position) == ("da3bd4c209ce0724", ["b88983d71a2754d7", 16, True])
    optimizer = fl.optim.AdamW(5e-4, weight_decay=0.05, schedule=fl.optim.WarmUp(10, fl.optim.Cosine()))
    assert (job.optimizer, job.epochs, job.average, job.validation) == (optimizer, 8, None, None)
