"""Each command that takes a model takes an ONNX file."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper
from PIL import Image

import flowlayers as fl
from tests.interop.writing import command
from tests.onnx_import.building import assert_close, keras_classifier, model_of, node, noise, runtime

CLASSES = ["ant", "bee", "cat"]
LABELS = np.array([0, 0, 1, 1, 2])


@pytest.fixture
def pixels():
    """Five pictures in class folders, as (N, H, W, C)."""
    random = np.random.default_rng(0)
    pictures = (random.integers(0, 128, (5, 9, 9, 3)) + random.integers(0, 128, (5, 1, 1, 3))).astype(np.uint8)
    for number, (picture, label) in enumerate(zip(pictures, LABELS, strict=True)):
        Path("photos", CLASSES[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(picture).save(f"photos/{CLASSES[label]}/{number}.png")
    return pictures


def run(*arguments):
    done = command(*arguments)
    assert done.exit_code == 0, done.stderr or done.exception
    return done.stdout


def saved(kind, pixels):
    """Writes a classifier, and returns onnxruntime's probabilities for the pixels."""
    if kind == "logits for one record":
        arrays = {"flat": [1, -1], "w": noise(243, 3) / 2000}
        proto = model_of([node("Reshape", "x flat", "row"), node("MatMul", "row w")], {"x": [1, 3, 9, 9]}, "y", arrays)
        images = pixels.transpose(0, 3, 1, 2).astype(np.float32)
        powers = np.exp(np.concatenate([runtime(proto, {"x": image[None]})["y"] for image in images]))
        probabilities = powers / powers.sum(1, keepdims=True)
    else:
        dtype = np.uint8 if kind == "keras with bytes" else np.float32
        proto = keras_classifier(dtype=dtype)
        probabilities = runtime(proto, {"input_1:0": pixels.astype(dtype)})["Identity:0"]
    helper.set_model_props(proto, {"classes": json.dumps(CLASSES)})
    onnx.save(proto, "net.onnx")
    return probabilities


@pytest.mark.parametrize("kind", ["keras", "keras with bytes", "logits for one record"])
def test_predict_and_eval(kind, pixels):
    expected = saved(kind, pixels)
    np.save("pixels.npy", pixels if "keras" in kind else pixels.transpose(0, 3, 1, 2))
    for inputs in ("photos", "pixels.npy"):
        rows = [line.split("\t") for line in run("predict", "net.onnx", inputs).splitlines()]
        assert [row[1] for row in rows] == [CLASSES[best] for best in expected.argmax(1)]
        np.testing.assert_allclose([float(row[2]) for row in rows], expected.max(1), atol=6e-4)
    found = json.loads(run("eval", "net.onnx", "--data", "photos", "--json"))
    assert found["accuracy"] == pytest.approx((expected.argmax(1) == LABELS).mean())
    assert found["loss"] == pytest.approx(-np.log(expected[range(5), LABELS]).mean(), 1e-4)


def test_convert_records_a_mean_for_channels_that_come_last(pixels):
    onnx.save(proto := keras_classifier(), "net.onnx")
    run("convert", "net.onnx", "net.safetensors", "--mean", "10,60,110", "--scale", "2")
    run("predict", "net.safetensors", "photos", "--output", "out.npz")
    expected = runtime(proto, {"input_1:0": 2 * (pixels - np.float32([10, 60, 110]))})["Identity:0"]
    assert_close(np.load("out.npz")["Identity:0"], expected)
    assert_close(fl.load("net.safetensors").predict({"input_1:0": pixels})["Identity:0"], expected)


def test_pictures_keep_their_size_where_the_file_leaves_it_free(pixels):
    onnx.save(model_of([node("Neg", "x")], {"x": ["n", 3, "h", "w"]}), "net.onnx")
    run("predict", "net.onnx", "photos", "--output", "out.npz")
    assert np.array_equal(np.load("out.npz")["y"], -pixels.transpose(0, 3, 1, 2).astype(float))


def test_a_job_trains_the_graph_under_a_new_head_from_the_files_weights(pixels):
    nodes = [node("Conv", "x conv.w", "a"), node("Tanh", "a", "b"), node("GlobalAveragePool", "b")]
    onnx.save(model_of(nodes, {"x": ["n", 3, 9, 9]}, arrays={"conv.w": noise(4, 3, 3, 3)}), "net.onnx")
    Path("job.py").write_text(
        "import flowlayers as fl\n"
        "def build(data):\n"
        "    features = fl.load('net.onnx').net.nodes[0].layer(fl.Input('image', (3, 9, 9)))\n"
        "    loss = fl.layers.SoftmaxLoss()(fl.layers.InnerProduct(3)(features), fl.Input('label'))\n"
        "    stream = fl.data.Folder(data, batch_size=5) | fl.parsers.Image(9, scale=1 / 255) | fl.parsers.Label()\n"
        "    return fl.Job(fl.Net(loss), train=stream, optimizer=fl.optim.SGD(0.01), steps=3, partial=True)\n"
    )
    run("train", "job.py", "--data", "photos", "--weights", "net.onnx", "--out", "run")
    assert 0 < np.abs(fl.load("run").parameters["conv.w"] - noise(4, 3, 3, 3)).max() < 0.05
    assert run("predict", "run", "photos").count("\n") == 5
    assert "OnnxGraph" in fl.report.write("run").read_text("utf-8")
