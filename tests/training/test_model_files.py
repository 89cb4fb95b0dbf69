"""Model files and weights that are damaged, foreign, or meant for another net."""

import json
import pickle
import shutil
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest
import safetensors.numpy

import flowlayers as fl
from flowlayers.errors import Error, ModelFileError
from tests.interop.writing import CPU, close, command, data, dense, given, layer, noise, write
from tests.training.test_version1 import STORED

L = fl.layers


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", noise(1, 3))
    made = fl.Model(fl.Net(L.InnerProduct(2, name="ip")(fl.Input("x", (3,)))), **CPU)
    made.classes = ["cat", "dog"]
    made.save("model.safetensors")
    return made


def replace_bytes(path, old, new):
    contents = Path(path).read_bytes()
    assert old in contents
    Path(path).write_bytes(contents.replace(old, new))


def write_tensors(path, tensors, metadata=None):
    """A safetensors file from (type, shape, bytes), since NumPy lacks some of the types."""
    header, end = {"__metadata__": metadata or {}}, 0
    for name, (kind, shape, raw) in tensors.items():
        header[name] = {"dtype": kind, "shape": shape, "data_offsets": [end, end := end + len(raw)]}
    text = json.dumps(header).encode()
    Path(path).write_bytes(len(text).to_bytes(8, "little") + text + b"".join(each[2] for each in tensors.values()))


@pytest.mark.parametrize("path", ["model.safetensors", "model.h5"])
@pytest.mark.parametrize("part", ["weight", "header"])
def test_every_loader_notices_a_changed_bit(model, path, part):
    fl.interop.save(model, path)
    weight = model.parameters["ip.weight"].tobytes()
    replace_bytes(path, *((weight, bytes([weight[0] ^ 1]) + weight[1:]) if part == "weight" else (b"cat", b"cau")))
    loaders = [fl.interop.load, lambda path: fl.interop.read_weights(model.net, path)]
    for load in loaders + [fl.load, model.load_weights] * (path == "model.safetensors"):
        with pytest.raises(ModelFileError, match=rf"{path}: .*checksum"):
            load(path)
    assert "checksum" in command("predict", path, "x.npy").stderr


def test_a_checkpoint_of_the_first_release_is_checked_when_it_is_opened_as_a_model(model, caplog):
    path = shutil.copy(STORED / "checkpoints" / "step-00000007.safetensors", "old.safetensors")
    bias = fl.load(path, **CPU).parameters["scores.bias"]
    assert not caplog.text
    replace_bytes(path, bias.tobytes(), (-bias).tobytes())
    with pytest.raises(ModelFileError, match="checksum"):
        fl.load(path)


def test_bfloat16_and_float16_are_read_exactly(model, caplog):
    weight = np.array([[1, -2.5, 2.0**100], [0.15625, 0, -(2.0**-100)]], "<f4")
    tensors = {
        "ip.weight": ("BF16", [2, 3], weight.view("<u2")[:, 1::2].tobytes()),
        "ip.bias": ("F16", [2], np.array([0.5, -3], "<f2").tobytes()),
    }
    write_tensors("half.safetensors", tensors)
    model.load_weights("half.safetensors")
    np.testing.assert_equal(dict(model.parameters), {"ip.weight": weight, "ip.bias": [0.5, -3]})
    with safetensors.safe_open("model.safetensors", "numpy") as file:
        write_tensors("converted.safetensors", tensors, file.metadata())
    close(fl.load("converted.safetensors", **CPU).parameters["ip.weight"], weight, 0)
    assert "its checksum no longer applies" in caplog.text
    write_tensors("tiny.safetensors", {"ip.bias": ("F8_E4M3", [2], b"ab")})
    with pytest.raises(ModelFileError, match=r"ip\.bias is F8_E4M3"):
        model.load_weights("tiny.safetensors")


def test_unused_tensors_are_named_on_every_way_in(model, caplog):
    more = {**model.parameters, "deeper.weight": noise(2), "norm.num_batches_tracked": np.array(3)}
    safetensors.numpy.save_file(more, "more.safetensors")
    write("short.prototxt", given(1, 3), dense("ip", "data"))
    fl.interop.save(
        fl.interop.load(write("long.prototxt", given(1, 3), dense("ip", "data"), dense("deeper", "ip"))),
        "long.caffemodel",
    )
    for load in (
        lambda: model.load_weights(more),
        lambda: model.load_weights("more.safetensors", partial=True),
        lambda: fl.interop.load("model.safetensors", "more.safetensors", **CPU),
        lambda: fl.interop.load("short.prototxt", "long.caffemodel", **CPU),
    ):
        caplog.clear()
        load()
        (message,) = caplog.messages
        assert "unused" in message and "deeper" in message and "num_batches_tracked" not in message


@pytest.mark.parametrize("path", ["weights.pt", "pytorch_model.bin", "renamed.safetensors"])
@pytest.mark.parametrize("kind", ["zip", "pickle", "pointer"])
def test_files_of_other_kinds_are_named_for_what_they_are(model, path, kind):
    if kind == "zip":
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("weights/data.pkl", pickle.dumps({}))
    else:
        pointer = b"version https://git-lfs.github.com/spec/v1\n"
        Path(path).write_bytes(pickle.dumps(0x1950A86A20F9469CFC6C, 2) if kind == "pickle" else pointer)
    for load in (fl.load, fl.interop.load, model.load_weights, lambda path: fl.interop.read_weights(model.net, path)):
        with pytest.raises(ModelFileError, match="Git LFS" if kind == "pointer" else r"torch\.save.*save_file"):
            load(path)


def write_description(kind, settings, shape=(1, 4, 4), **more):
    parameters = {"weight": "w"} if kind in ("Convolution", "InnerProduct") else {}
    net = {
        "inputs": [{"name": "x", "shape": shape}],
        "parameters": {name: {} for name in parameters.values()},
        "nodes": [{"name": "y", "inputs": ["x"], "type": kind, "settings": settings, "parameters": parameters}],
        "outputs": ["y"],
    }
    header = {"version": 1, "net": net, "step": 0, "preprocessing": None, "classes": None, **more}
    safetensors.numpy.save_file({"w": noise(1)}, "edited.safetensors", {"flowlayers": json.dumps(header)})
    return "edited.safetensors"


@pytest.mark.parametrize(
    ("kind", "settings", "shape", "message"),
    [
        ("InnerProduct", {"units": 10**8}, [16], r"w: the net has \(100000000, 16\), the weights \(1,\)"),
        ("InnerProduct", {"units": 10**9}, [16], "y: its weight is too large"),
        ("Convolution", {"filters": 1, "kernel": 1, "table": [[0]]}, [10**9, 1, 1], "filters times channels"),
        ("Pooling", {"kind": "max", "kernel": 1}, [1, 10**12, 1], "the input x is too large"),
        ("Pooling", {"kind": "max", "kernel": 5000, "stride": 1}, [1, 9999, 9999], "y: its windows are too large"),
        ("Upsample", {"factor": 10**9}, [1, 4, 4], "y: its output is too large"),
        ("Pad", {"sides": 10**30}, [1, 4, 4], "y: sides is too large"),
        ("Split", {"parts": 10**9}, [1], "parts is too large"),
        ("Slice", {"parts": 10**9}, [10**9], "parts is too large"),
        ("Reshape", {"sizes": [1] * 100}, [1], "over 32 axes"),
        ("Reshape", {"sizes": json.loads("[" * 40 + "]" * 40)}, [1], "nested more than 32 levels"),
        ("Power", {"power": 10**400}, [1], "power is too large"),
    ],
)
def test_declared_sizes_are_checked_before_they_are_used(kind, settings, shape, message, model):
    with pytest.raises(ModelFileError, match=rf"^edited\.safetensors: .*{message}"):
        fl.load(write_description(kind, settings, shape), **CPU)


def test_a_large_input_that_is_within_the_limits_opens_without_being_enumerated(model):
    path = write_description("Upsample", {"factor": [2, 1]}, [1, 10**9, 1])
    assert fl.load(path, **CPU).net.shapes()["y"] == (1, 1, 2 * 10**9, 1)


@pytest.mark.parametrize("field", [{"resize": 10**6, "crop": "center"}, {"mean": {"shape": [10**12]}}, "grey"])
def test_the_preprocessing_is_checked_too(field, model):
    with pytest.raises(ModelFileError, match="preprocessing is damaged"):
        fl.load(write_description("ReLU", {}, preprocessing={"version": 1, "fields": {"x": field}}))


def test_a_header_too_deep_to_parse_is_refused(model):
    safetensors.numpy.save_file({}, "deep.safetensors", {"flowlayers": "[" * 100_000})
    with pytest.raises(ModelFileError, match="nested more than 32 levels"):
        fl.load("deep.safetensors")


def test_an_hdf5_dataset_with_a_shape_and_no_values_is_refused(model):
    with h5py.File("hollow.h5", "w") as file:
        file.create_dataset("ip.weight", (10**6, 10**6), "f", chunks=(10, 10))
    with pytest.raises(ModelFileError, match=r"ip\.weight declares the shape \(1000000, 1000000\)"):
        fl.interop.read_weights(model.net, "hollow.h5")


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ([given(1, 1, 10**9, 10**9), layer("y", "ReLU", "data")], "the input data is too large"),
        ([given(1, 10**5), dense("y", "data", 10**5)], "y: its weight is too large"),
        ([given(1, 40_000), *(dense(f"y{k}", "data", 50_000) for k in range(1000))], "but this machine has"),
        ([data(source="absent", transform="crop_size: 99999"), dense("y", "data")], "data: images of 99999x99999"),
        ([given(1, 3), "#" * 2**23], "is longer than 8,388,608 characters"),
    ],
)
def test_a_prototxt_that_asks_for_too_much_is_refused(layers, message, model):
    with pytest.raises(Error, match=rf"^net\.prototxt: .*{message}"):
        fl.interop.load(write("net.prototxt", *layers), **CPU)


def test_weights_are_compared_with_a_prototxt_before_its_parameters_are_made(model, monkeypatch):
    monkeypatch.setattr("flowlayers.interop.formats.Model", lambda *_, **__: pytest.fail("the model was made"))
    with pytest.raises(Error, match=r"ip\.weight: is \(1000000, 3\) in the net, but \(2, 3\) in model\.safetensors"):
        fl.interop.load(write("net.prototxt", given(1, 3), dense("ip", "data", 10**6)), "model.safetensors")
