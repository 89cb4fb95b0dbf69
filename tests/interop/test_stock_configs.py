"""Every stock net and job of Caffe and SINGA, on stand-in data with tiny batches."""

import dataclasses
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import flowlayers as fl
from flowlayers.errors import SettingError
from flowlayers.training.run_folder import read_metrics
from flowlayers.wire.binary import mean_bytes
from tests.interop.writing import CPU, command, losses, noise, run

CONFIGS = Path(__file__).resolve().parents[3] / "shared/data"
CAFFE = sorted(str(path.relative_to(CONFIGS)) for path in CONFIGS.glob("caffe/configs/*/*.prototxt"))
SOLVERS = [name for name in CAFFE if "solver" in name and "lenet_auto" not in name]
DEPLOYS = [name for name in CAFFE if not re.search("solver|train_|autoencoder", name)]
SHAPES = {"mnist": (1, 28, 28), "siamese": (2, 28, 28), "cifar10": (3, 32, 32), "ilsvrc12": (3, 256, 256)}


@pytest.fixture(scope="module")
def checkout(shared, tmp_path_factory):
    """The folders of Caffe's and SINGA's repositories, with four records of noise for each data set."""
    root, random = tmp_path_factory.mktemp("checkout"), np.random.default_rng(0)
    for source in (shared / "caffe/configs").glob("*/*.prototxt"):
        home = root / ("models" if source.parent.name.startswith("bvlc") else "examples") / source.parent.name
        home.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, home / source.name)
    texts = [
        path.read_text()
        for pattern in ("*/configs/**/*.prototxt", "*/configs/**/*.conf")
        for path in shared.glob(pattern)
    ]
    for name in {name for text in texts for name in re.findall(r'"(\S+(?:_lmdb|_leveldb|_shard|mean\.bin\w*))"', text)}:
        if shape := next((shape for key, shape in reversed(SHAPES.items()) if key in name), None):
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            records = [{"image": random.integers(0, 256, shape, np.uint8), "label": k % 2} for k in range(4)]
            if "mean" in name:
                (root / name).write_bytes(mean_bytes(np.full(shape, 128.0)))
            else:
                (fl.data.write_shard if name.endswith("shard") else fl.data.write_lmdb)(root / name, records)
    return root


def one_step(path, **settings):
    job = fl.interop.load_job(path, settings={"batch_size": 2, **settings})
    model = job.run("run", overwrite=True, quiet=True, **CPU)
    lines = read_metrics(Path("run"))
    assert model.step == 1
    assert 0 < losses(lines)[0] < np.inf
    return lines


@pytest.mark.parametrize("name", SOLVERS or ["none"])
def test_a_stock_solver_trains_and_tests(name, shared, checkout, monkeypatch):
    monkeypatch.chdir(checkout)
    tests = len(re.findall("^test_iter", (shared / name).read_text(), re.MULTILINE))
    brief = {"max_iter": 1, "test_iter": [1] * tests, "test_initialization": False, "snapshot_after_train": False}
    if "bvlc" in name:
        job = fl.interop.load_job(shared / name, settings={"batch_size": 1, **brief})
        assert dataclasses.replace(job, test=None, evaluate_at=None).run(quiet=True, **CPU).metrics["loss"] > 1
    else:
        assert len({line["phase"] for line in one_step(shared / name, **brief)}) == 1 + tests


@pytest.mark.parametrize("name", DEPLOYS or ["none"])
def test_a_stock_deploy_net_predicts(name, shared):
    model = fl.interop.load(shared / name, **CPU)
    (output,) = model.predict({"data": noise(1, *model.net.inputs["data"].shape)}).values()
    assert output.shape in [(1, 2), (1, 10), (1, 1000)]
    assert np.isfinite(output).all()


def test_the_solver_whose_nets_a_notebook_writes_names_the_missing_file(shared, checkout, monkeypatch):
    monkeypatch.chdir(checkout)
    with pytest.raises(SettingError, match=r"mnist/lenet_auto_train\.prototxt: No such file"):
        fl.interop.load_job(shared / "caffe/configs/mnist/lenet_auto_solver.prototxt")


def test_the_siamese_solver_names_both_its_leveldbs(shared, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(shared / "caffe/configs/siamese", "examples/siamese", copy_function=shutil.copyfile)
    with pytest.raises(SettingError, match=r"(?s)train_leveldb is a LevelDB.*test_leveldb is a LevelDB"):
        fl.interop.load_job("examples/siamese/mnist_siamese_solver.prototxt")


@pytest.mark.parametrize("dialect", ["134c891a", "v0.1.0"])
@pytest.mark.parametrize("name", ["cifar10/job.conf", "mnist/job.conf", "mnist/conv.conf"])
def test_a_stock_singa_job_trains_and_tests(dialect, name, shared, checkout, monkeypatch):
    monkeypatch.chdir(checkout)
    lines = one_step(shared / "singa/configs" / dialect / name, train_steps=1, test_steps=1)
    assert [(line["phase"], line["step"]) for line in lines] == [("test", 0), ("train", 1), ("test", 1)]


@pytest.mark.parametrize(("dialect", "suffix"), [("134c891a", ".bin"), ("v0.1.0", "")])
def test_the_stock_chain_of_rbms_feeds_the_autoencoder(dialect, suffix, shared, checkout, monkeypatch):
    monkeypatch.chdir(checkout)
    home, tops = shared / "singa/configs" / dialect / "rbm", []
    for conf in sorted(home.glob("rbm?.conf")):
        model, _ = run(conf, settings={"batch_size": 2, "train_steps": 2, "test_steps": 1})
        written = Path("examples/rbm", conf.stem, "checkpoint", f"step2-worker0{suffix}")
        written.rename(written.with_name(f"step6000-worker0{suffix}"))
        tops.append(model.parameters["RBMHid.weight"])
    job = fl.interop.load_job(home / "autoencoder.conf")
    assert job.weights.keys() == job.net.variables.keys()
    for loaded, trained in zip([job.weights[n] for n in job.net.variables if n.endswith("weight")], tops, strict=True):
        np.testing.assert_array_equal(loaded, trained)
    one_step(home / "autoencoder.conf", train_steps=1, test_steps=1)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("134c891a/mnist/rbm_job.conf", "it has model"),
        ("v0.1.0/mnist/rbm_job.conf", "it has model"),
        ("v0.1.0/rnnlm/job.conf", "(?s)kData is a user_type.*kLabel.*kEmbedding.*kHidden.*kLoss"),
    ],
)
def test_the_stock_jobs_that_cannot_run_say_why(name, message, shared):
    with pytest.raises(SettingError, match=message):
        fl.interop.load_job(shared / "singa/configs" / name)


def test_singas_conv_job_learns_fashion(shared, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    conf, shard = shared / "singa/configs/v0.1.0/mnist/conv.conf", shared / "singa/fashion_shard"
    assert (
        command("train", conf, "--data", shard, "--steps", 150, "--set", "test_steps=5", "--out", "run").exit_code == 0
    )
    before, after = (line["accuracy"] for line in read_metrics(Path("run")) if line["phase"] == "test")
    assert before < 0.25
    assert after > 0.75
