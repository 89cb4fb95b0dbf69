"""Against what Caffe 1.0 gave, as recorded in ../shared/data."""

import json

import numpy as np
import pytest

import flowlayers as fl
from flowlayers.interop.caffe.caffemodel import read_caffemodel
from tests.interop.writing import CPU, close, command, initial_weights, losses, run


@pytest.mark.parametrize("name", ["sgd", "nesterov", "adagrad", "rmsprop", "adadelta", "adam"])
def test_a_solver_follows_caffes_losses_and_ends_at_its_weights(name, shared, tmp_path, monkeypatch):
    monkeypatch.chdir(shared / "caffe")
    runs = shared / "caffe/runs/branches"
    _, lines = run(runs / f"{name}.prototxt", tmp_path, weights=initial_weights(runs, name, tmp_path))
    close(losses(lines), json.loads((runs / f"{name}.losses.json").read_text()))
    layers = read_caffemodel(tmp_path / f"{name}_iter_14.caffemodel")
    ours = {f"{layer}.{number}": blob for layer, blobs in layers.items() for number, blob in blobs.items()}
    expected = np.load(runs / f"{name}.final.npz")
    assert ours.keys() == set(expected)
    for key, blob in ours.items():
        close(blob, expected[key])


@pytest.mark.parametrize(
    "name",
    "convolution deconvolution inner_product lrn_channels lrn_spatial pooling_ave pooling_max softmax".split(),  # noqa: SIM905
)
def test_one_layer_gives_caffes_output(name, shared, tmp_path):
    stem = shared / f"caffe/layers/layer_{name}"
    own, weights = stem.with_suffix(".input.npy"), stem.with_suffix(".caffemodel")
    arguments = [own if own.exists() else stem.with_name("blob.npy"), *["--weights", weights] * weights.exists()]
    done = command("predict", stem.with_suffix(".prototxt"), *arguments, "--output", tmp_path / "out.npz")
    assert done.exit_code == 0, done.output
    close(np.load(tmp_path / "out.npz")["output"], np.load(stem.with_suffix(".npy")))


def test_reshapes_and_slices_give_their_input_back(shared):
    model = fl.interop.load(shared / "caffe/layers/reshape_and_slice_routines.prototxt", example=(4, 3), **CPU)
    values = np.arange(12, dtype=np.float32).reshape(4, 3)
    close(model.predict({"input": values})["output"], values, 0)


@pytest.mark.parametrize("name", ["det1", "det2"])
def test_mtcnn_gives_caffes_outputs_under_their_blob_names(name, shared, tmp_path):
    stem = shared / "caffe/models/mtcnn" / name
    files = [
        stem.with_suffix(".prototxt"),
        stem.with_suffix(".input.npy"),
        "--weights",
        stem.with_suffix(".caffemodel"),
    ]
    assert command("predict", *files, "--output", tmp_path / "out.npz").exit_code == 0
    ours, expected = np.load(tmp_path / "out.npz"), np.load(stem.with_suffix(".expected.npz"))
    assert set(ours) == set(expected)
    for key in expected:
        close(ours[key], expected[key])


def test_the_v1_lenet_reads_its_digit(shared):
    home = shared / "caffe/models/lenet_v1"
    net, image = home / "lenet_image_memory_data.prototxt", home / "mnist_sample_image.png"
    done = command("predict", net, image, "--weights", home / "lenet_iter_10000")
    _, digit, probability = done.stdout.split("\t")
    assert (digit, float(probability) > 0.9) == ("0", True)
    assert "images_in_color is a field of a fork of Caffe, and is honoured" in done.stderr
