"""Weights in and out, and the command that moves them between formats."""

import struct
from pathlib import Path

import h5py
import numpy as np
import pytest

import flowlayers as fl
from flowlayers import layers as L
from flowlayers.errors import ModelFileError, NetError
from flowlayers.wire.binary import CaffeModel, packed
from tests.interop.exportable import FOR_CAFFE, net_of
from tests.interop.writing import CPU, close, command, dense, given, noise, randomised, write

IMAGES = {"image": noise(3, 4, 7, 6)}


@pytest.fixture
def model(folder):
    x = L.BatchNorm(name="bn")(L.Convolution(3, 3, name="block/conv")(fl.Input("image", (4, 7, 6))))
    model = randomised(fl.Net(L.SoftmaxLoss()(L.InnerProduct(2, name="scores")(x), fl.Input("label"))))
    model.classes, model.step = ["cat", "dog"], 7
    model.save("model.safetensors")
    return model


@pytest.fixture
def deploy(folder):
    return write("deploy.prototxt", given(1, 3), dense("a", "data", 2), dense("b", "a", 2))


@pytest.mark.parametrize(
    ("there", "back"),
    [
        ("out.h5", ["out.h5"]),
        ("out.caffemodel", ["out.prototxt", "--weights", "out.caffemodel"]),
        ("out.prototxt", ["out.prototxt", "--weights", "out.caffemodel"]),
        ("out.caffemodel.h5", ["out.prototxt", "--weights", "out.caffemodel.h5"]),
        ("out.caffemodel", ["model.safetensors", "--weights", "out.caffemodel"]),
        ("step7-worker0", ["model.safetensors", "--weights", "step7-worker0"]),
    ],
)
def test_a_model_predicts_the_same_after_a_round_trip(there, back, model):
    assert command("convert", "model.safetensors", there).exit_code == 0
    assert command("convert", *back, "back.safetensors").exit_code == 0
    close(fl.load("back.safetensors", **CPU).predict(IMAGES)["scores"], model.predict(IMAGES)["scores"], 1e-5)


def test_hdf5_has_a_dataset_for_each_parameter_and_keeps_the_rest(model):
    fl.interop.save(model, "out.h5")
    with h5py.File("out.h5") as file:
        for name, values in model.parameters.items():
            close(file[name][()], values, 0)
    again = fl.interop.load("out.h5", **CPU)
    assert (again.classes, again.step) == (["cat", "dog"], 7)


def test_every_layer_that_caffe_can_hold_comes_back_from_its_files(folder):
    model = randomised(net_of(FOR_CAFFE))
    fl.interop.save(model, "all.prototxt")
    again, expected = fl.interop.load("all.prototxt", "all.caffemodel", **CPU).predict(IMAGES), model.predict(IMAGES)
    assert again.keys() == expected.keys()
    for name, values in expected.items():
        close(again[name], values)


def test_layers_that_caffe_lacks_are_all_named(folder, caplog):
    model = fl.Model(fl.Net(L.Pad(1, name="border")(L.Upsample(name="up")(fl.Input("image", (1, 2, 2))))), **CPU)
    with pytest.raises(ModelFileError, match=r"to Caffe: up \(Upsample\), border \(Pad\)"):
        fl.interop.save(model, "out.prototxt")
    assert not list(folder.glob("out.*"))
    assert fl.interop.save(model, "out.caffemodel") == [Path("out.caffemodel")]
    assert "only the weights are written" in caplog.text


def test_old_blobs_doubles_and_unpacked_floats_are_read(deploy):
    weight, caffemodel = noise(2, 3), CaffeModel()
    old = caffemodel.layers.add(name="a")
    old.blobs.add(num=1, channels=1, height=2, width=3, data=packed(weight))
    old.blobs.add(num=1, channels=1, height=1, width=2, double_data=[1, 2])
    oldest = caffemodel.layers.add().layer
    oldest.name = "b"
    oldest.blobs.add(shape={"dim": [2, 2]}, data=packed(np.eye(2)))
    oldest.blobs.add(shape={"dim": [2]}).MergeFromString(b"".join(b"\x2d" + struct.pack("<f", v) for v in (3, 4)))
    caffemodel.layer.add(name="not in the net").blobs.add(shape={"dim": [1]}, data=packed(np.ones(1)))
    Path("old").write_bytes(caffemodel.SerializeToString())
    x = noise(5, 3)
    close(fl.interop.load(deploy, "old", **CPU).predict({"data": x})["b"], x @ weight.T + [4, 6])


def test_caffes_hdf5_may_leave_out_a_shared_blob(folder):
    shared = 'param { name: "w" }'
    write("net.prototxt", given(1, 2), dense("a", "data", 2, shared), dense("b", "a", 2, shared))
    with h5py.File("net.caffemodel.h5", "w") as file:
        file.update({"data/a/0": 2 * np.eye(2), "data/a/1": [0.0, 1.0], "data/b/1": [5.0, 5.0]})
    close(fl.interop.load("net.prototxt", "net.caffemodel.h5", **CPU).predict({"data": [[1, 1]]})["b"], [[9, 11]])


def test_convnets_edges_go_to_the_layers_that_they_lead_to(deploy):
    first, second = noise(3, 2), noise(2, 2)
    with h5py.File("convnet.h5", "w") as file:
        file.update({"data:a:weight": first, "a:b:weight": second, "a:b:weight_gradient_history": second})
        file.update({"data:a:bias": np.zeros((2, 1)), "a:b:bias": np.ones((2, 1))})
    x = noise(5, 3)
    close(fl.interop.load(deploy, "convnet.h5", **CPU).predict({"data": x})["b"], x @ first @ second + 1)


def test_weights_of_the_wrong_shape_name_the_layer_and_both_shapes(deploy):
    fl.interop.save(fl.interop.load(deploy, **CPU), "weights.caffemodel")
    write(deploy, given(1, 3), dense("a", "data", 2), dense("b", "a", 5))
    with pytest.raises(NetError, match=r"b: blob 0 is \(5, 2\) in the net, but \(2, 2\) in weights\.caffemodel"):
        fl.interop.load(deploy, "weights.caffemodel", **CPU)
    write(deploy, given(1, 3), dense("a", "data", 2, settings="bias_term: false"))
    with pytest.raises(NetError, match=r"a: the net has 1 blobs here, but weights\.caffemodel has 2"):
        fl.interop.load(deploy, "weights.caffemodel", **CPU)


@pytest.mark.parametrize(("name", "stride"), [("weights.caffemodel", 1), ("weights.caffemodel.h5", 397)])
def test_every_cut_of_a_model_is_an_error(name, stride, deploy):
    fl.interop.save(fl.interop.load(deploy, **CPU), name)
    whole = Path(name).read_bytes()
    for length in range(0, len(whole), stride):
        Path(name).write_bytes(whole[:length])
        with pytest.raises(ModelFileError, match="truncated"):
            fl.interop.load(deploy, name, **CPU)


def test_no_file_is_replaced_unasked(model):
    write("out.prototxt", "mine")
    assert "out.prototxt exists" in command("convert", "model.safetensors", "out.prototxt").stderr
    assert command("convert", "model.safetensors", "out.caffemodel").exit_code == 0
    assert Path("out.prototxt").read_text() == "mine"
    assert command("convert", "model.safetensors", "out.prototxt", "--overwrite").exit_code == 0
    assert "Convolution" in Path("out.prototxt").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["model.safetensors", "x.pt"], "the name must end in"),
        (["gone.prototxt", "x.onnx"], "gone.prototxt: No such file"),
        (["out.caffemodel", "x.onnx"], "give the net's file, and this one as --weights"),
        (["out.onnx", "x.prototxt"], "cannot be exported to Caffe"),
        (["out.prototxt", "x.h5", "--weights", "out.solverstate"], "give the .caffemodel beside it"),
        (["out.prototxt", "x.h5", "--mean", "grey"], "the mean must be a file, or numbers"),
    ],
)
def test_a_conversion_that_cannot_work_says_why(arguments, message, model, folder):
    fl.interop.save(model, "out.caffemodel")
    fl.interop.save(model, "out.onnx")
    done = command("convert", *arguments)
    assert (done.exit_code, message in done.stderr) == (1, True), done.stderr
    assert not list(folder.glob("x.*"))


def test_a_python_job_starts_from_caffes_weights(model):
    write(
        "job.py",
        "import numpy as np, flowlayers as fl",
        "def build():",
        "    source = fl.data.Arrays({'image': np.ones((2, 4, 7, 6)), 'label': [0, 1]}, batch_size=2)",
        "    net = fl.load('model.safetensors', device='cpu').net",
        "    return fl.Job(net, train=source | fl.Prefetch(), optimizer=fl.optim.SGD(0), steps=1)",
    )
    fl.interop.save(model, "out.caffemodel")
    assert command("train", "job.py", "--weights", "out.caffemodel", "--out", "run").exit_code == 0
    close(fl.load("run", **CPU).parameters["bn.weight"], model.parameters["bn.weight"], 0)
