"""A file that is unsupported, damaged or hostile gets one clear error, and takes little memory."""

import contextlib
import json
import os
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from onnx import TensorProto, helper

import flowlayers as fl
from flowlayers.errors import Error, ModelFileError
from flowlayers.model import model_file
from tests.compiler.numpy_device import NumpyDevice
from tests.onnx_import.building import constant, function, graph_of, keras_classifier, load, model_of, node, noise

IMAGES = {"x": [1, 1, 4, 4]}


def load_bytes(data, path="net.onnx"):
    Path(path).write_bytes(data)
    return fl.load(path, device=NumpyDevice())


@contextlib.contextmanager
def little_memory(megabytes=64):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < megabytes * 2**20
    finally:
        tracemalloc.stop()


def test_all_that_is_unsupported_is_listed_in_one_error():
    branch = graph_of([node("Det", "x", "d")], outputs="d")
    nodes = [
        node("LSTM", "x", "a"),
        node("LSTM", "a", "b"),
        node("FusedConv", "b", "c", domain="com.microsoft"),
        node("Relu", "c", "d1", leak=0.1),
        node("Resize", "d1", "e", mode="area"),
        node("Cast", "e", "f", to=TensorProto.STRING),
        node("Reshape", "x f", "g"),
        node("If", "x", "h", then_branch=branch, else_branch=branch),
        node("Wrapper", "h", "i", domain="local"),
        node("Concat", "i i", "j"),
        node("Add", "j", "k"),
        node("BatchNormalization", "k k k k k", "y m v sm sv"),
    ]
    wrapper = function("Wrapper", "x", "y", [node("TopK", "x x")])
    with pytest.raises(ModelFileError) as caught:
        load(model_of(nodes, IMAGES, arrays={"z": np.complex64(1)}, functions=[wrapper]))
    listed = str(caught.value).removeprefix("net.onnx: needs what is not supported: ").partition(". docs")[0]
    assert listed.split("; ") == [
        "Add with 1 inputs",
        "BatchNormalization with 5 outputs",
        "Cast with to=8",
        "Concat without the attribute axis",
        "Det (2 times)",
        "If whose input `condition` depends on the data",
        "LSTM (2 times)",
        "Relu with the attribute leak",
        "Reshape whose input `shape` depends on the data",
        "Resize with mode='area'",
        "TopK",
        "com.microsoft.FusedConv",
        "values of the type complex64",
    ]


@pytest.mark.parametrize(
    ("nodes", "opset", "message"),
    [
        ([node("Resize", "x x")], 10, "Resize of opset 10"),
        ([node("Relu", "x")], 99, "opset 99, since the newest"),
        ([node("ReduceSum", "x", axes=[1])], 13, "ReduceSum with the attribute axes"),
        ([node("Relu", "y", "a"), node("Relu", "a")], 17, "reads 'y', which nothing before gives"),
        ([node("Relu", "x"), node("Neg", "x")], 17, "two values are named 'y'"),
        ([constant("w", noise(2, 3, 3, 3)), node("Conv", "x w")], 17, r"Conv that gives 'y', from \(1, 1, 4, 4\)"),
        ([node("MaxPool", "x", kernel_shape=[2, 2], strides=[0, 1])], 17, "strides"),
        ([constant("at", [1, 4]), node("Gather", "x at", axis=2)], 17, "an index is outside an axis of 4"),
    ],
)
def test_a_graph_that_cannot_work_says_why(nodes, opset, message):
    with pytest.raises(ModelFileError, match=f"^net.onnx: .*{message}"):
        load(model_of(nodes, IMAGES, opset=opset))


def test_a_weight_cannot_have_a_name_that_would_break_the_saved_file():
    with pytest.raises(ModelFileError, match="'__metadata__' has a meaning of its own"):
        load(model_of([node("Add", "x __metadata__")], IMAGES, arrays={"__metadata__": noise(4)}))


def filled(name, *shape):
    return [constant(f"{name}_shape", shape), node("ConstantOfShape", f"{name}_shape", name)]


@pytest.mark.parametrize(
    "nodes",
    [
        filled("y", 2**20, 2**20),
        [constant("a", 0), constant("b", 2**40), constant("c", 1), node("Range", "a b c")],
        [*filled("a", 2**20, 1), *filled("b", 2**20), node("Add", "a b")],
        [*filled("a", 2**30), node("NonZero", "a")],
        [constant("n", [2**20] * 4), node("Tile", "x n")],
        [constant("n", [0, 0, 0, 2**28] * 2), node("Pad", "x n", mode="edge")],
        [constant("n", [1, 1, 40_000, 40_000]), node("Resize", "x - - n", mode="cubic")],
        [node("MaxPool", "x", kernel_shape=[2**30, 2**30], pads=[2**30 - 1] * 4)],
        [constant("n", 2**40), constant("v", np.float32([0, 1])), node("OneHot", "x n v")],
        [
            constant("c0", noise(2)),
            *(node("Concat", f"c{k} c{k}", f"c{k + 1}", axis=0) for k in range(40)),
            node("Neg", "c40"),
        ],
    ],
    ids=lambda nodes: nodes[-1].op_type,
)
def test_a_small_file_cannot_ask_for_a_large_array(nodes):
    with little_memory(), pytest.raises(ModelFileError, match=r"too large|too big|read over"):
        load(model_of(nodes, IMAGES))


def test_large_images_and_constants_cost_nothing_until_they_are_run():
    nodes = [*filled("a", 8000, 8000), node("Add", "x a", "b"), node("MaxPool", "b", kernel_shape=[2, 2])]
    with little_memory():
        model = load(model_of(nodes, {"x": [1, 1, 8000, 8000]}))
    assert model.net.shapes()["y"] == (1, 1, 7999, 7999)


def test_many_large_constants_are_refused_together():
    ranges = [node("Range", "a b c", f"r{number}") for number in range(1000)]
    nodes = [constant("a", np.int32(0)), constant("b", np.int32(2**22)), constant("c", np.int32(1)), *ranges]
    with little_memory(512), pytest.raises(ModelFileError, match="brings the constants to over"):
        load(model_of([*nodes, node("Max", " ".join(each.output[0] for each in ranges))], IMAGES))


def doubling(depth, body):
    """Functions f0 to f<depth>, each of which calls the one before it twice."""
    calls = ([node(f"f{k}", "x", "t", domain="local"), node(f"f{k}", "t", domain="local")] for k in range(depth))
    return [function(f"f{k}", "x", "y", nodes) for k, nodes in enumerate([body, *calls])]


@pytest.mark.parametrize(
    ("functions", "message"),
    [
        ([function("f", "x", "y", [node("f", "x", domain="local")])], "calls itself"),
        (doubling(50, [node("Relu", "x")]), "with its functions written out"),
        (doubling(12, [constant("c", noise(2**15, 1, 1, 1)), node("Add", "x c")]), "its copies of them"),
    ],
)
def test_functions_cannot_blow_a_file_up(functions, message):
    with pytest.raises(ModelFileError, match=message):
        load(model_of([node(functions[-1].name, "x", domain="local")], IMAGES, functions=functions))


def with_weight(dims=(4,), **entries):
    proto = model_of([node("Add", "x w")], IMAGES)
    weight = proto.graph.initializer.add(name="w", data_type=TensorProto.FLOAT, dims=dims)
    weight.data_location = TensorProto.EXTERNAL if entries else TensorProto.DEFAULT
    for key, value in entries.items():
        weight.external_data.add(key=key, value=str(value))
    return proto.SerializeToString()


@pytest.mark.parametrize(
    ("dims", "message"),
    [((2**15, 2**15), "needs 4294967296 bytes, but has 0"), ((2**40,), "too large"), ((-1,), "shape")],
)
def test_an_array_cannot_declare_more_than_it_holds(dims, message):
    with little_memory(), pytest.raises(ModelFileError, match=f"'w'.*{message}"):
        load_bytes(with_weight(dims))


@pytest.fixture
def inner(folder):
    """The model's folder. Files of the right size lie in it, and outside it."""
    for name in ("model", "model2"):
        (folder / name).mkdir()
    for name in ("outside", "model/data", "model2/data"):
        (folder / name).write_bytes(np.float32([1, 2, 3, 4]).tobytes())
    (folder / "model" / "link").symlink_to("../outside")
    (folder / "model" / "up").symlink_to("..")
    (folder / "model" / "alias").symlink_to("data")
    os.mkfifo(folder / "model" / "pipe")
    return folder / "model"


@pytest.mark.parametrize("location", ["../outside", "../model2/data", "link", "up/outside", "{}/outside"])
def test_external_data_may_not_lie_outside_the_models_folder(location, inner):
    assert load_bytes(with_weight(location="alias"), inner / "net.onnx").parameters["w"].tolist() == [1, 2, 3, 4]
    with pytest.raises(ModelFileError, match="leads outside the model's folder"):
        load_bytes(with_weight(location=location.format(inner.parent)), inner / "net.onnx")


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"location": "gone"}, "no such file"),
        ({"location": "pipe"}, "no such file"),
        ({"location": "a\0b"}, "cannot read"),
        ({"location": "data", "offset": 4}, "truncated"),
        ({"location": "data", "offset": -4}, "truncated"),
        ({"location": "data", "length": 2**50}, "truncated"),
        ({"location": "data", "offset": "x"}, "cannot read"),
    ],
)
def test_damaged_external_data(entries, message, inner):
    with pytest.raises(ModelFileError, match=message):
        load_bytes(with_weight(**entries), inner / "net.onnx")


def test_external_data_cannot_be_named_again_and_again(inner):
    proto = model_of([node("Relu", "x")], IMAGES)
    for number in range(5):
        weight = proto.graph.initializer.add(name=f"w{number}", data_type=1, dims=[4], data_location=1)
        weight.external_data.add(key="location", value=("data", "alias")[number % 2])
    with pytest.raises(ModelFileError, match="times what 'data' holds"):
        load_bytes(proto.SerializeToString(), inner / "net.onnx")


@pytest.mark.parametrize(
    ("data", "message"),
    [(b"", "not an ONNX file"), (b"<html>", "not an ONNX file"), (b"version https://git-lfs", "Git LFS pointer")],
)
def test_other_files_under_the_name(data, message):
    with pytest.raises(ModelFileError, match=message):
        load_bytes(data)


def test_a_file_with_changed_bytes_loads_or_raises_our_error():
    proto = keras_classifier()
    helper.set_model_props(proto, {"classes": '["a", "b", "c"]'})
    data, random, refused = proto.SerializeToString(), np.random.default_rng(0), 0
    for _ in range(600):
        changed = bytearray(data[: random.integers(len(data))] if random.random() < 0.1 else data)
        for place in random.integers(len(changed), size=random.integers(1, 3)) if changed else ():
            changed[place] = random.choice([0, 1, 2, 127, 255, random.integers(256)])
        try:
            load_bytes(changed)
        except Error:
            refused += 1
    assert 200 < refused < 600


@pytest.mark.parametrize(
    ("old", "new"),
    [('"Clip"', '"Exec"'), ('"group"', '"flock"'), ('["e"]', '["q"]'), ('"int64"', '"object"'), ("[4, 3]", "[4, 30]")],
)
def test_an_edited_graph_in_a_model_file_is_refused(old, new):
    load(keras_classifier()).save("net.safetensors")
    tensors, header = model_file.read(Path("net.safetensors"))
    text = json.dumps(header)
    assert old in text
    model_file.write(Path("net.safetensors"), tensors, json.loads(text.replace(old, new, 1)))
    with pytest.raises(ModelFileError):
        fl.load("net.safetensors", device=NumpyDevice())
