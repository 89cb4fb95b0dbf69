"""A model from an ONNX file predicts, trains and saves as any other."""

import copy
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import flowlayers as fl
from flowlayers.errors import DataError, NetError
from flowlayers.onnx_import.reader import MOST_BRANCHES
from tests.compiler.numpy_device import NumpyDevice
from tests.onnx_import.building import (
    assert_agrees,
    assert_close,
    constant,
    function,
    graph_of,
    keras_classifier,
    load,
    model_of,
    node,
    noise,
    runtime,
)

PIXELS = {"input_1:0": 128 + 60 * noise(5, 9, 9, 3)}


def learned(model):
    return {name for name, variable in model.net.variables.items() if variable.trainable}


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_keras_net_keeps_its_names_and_learns(device):
    model = load(proto := keras_classifier(), device)
    assert_agrees(model, proto, PIXELS)
    statistics = {"bn/mean:0", "bn/variance:0"}
    weights = {each.name for each in proto.graph.initializer if each.dims and each.data_type == TensorProto.FLOAT}
    assert (set(model.parameters), learned(model)) == (weights, weights - statistics)
    before, losses = dict(model.parameters), []
    for _ in range(10):
        probabilities = model.forward(PIXELS)["Identity:0"]
        losses.append(-np.log(probabilities[:, 0]).mean())
        model.backward({"Identity:0": -np.eye(3)[0] / probabilities / 5})
        model.update(fl.optim.AdamW(0.05, weight_decay=0.1))
    assert losses[-1] < losses[0] / 2
    assert {name for name in weights if np.array_equal(before[name], model.parameters[name])} == statistics


def test_a_saved_model_needs_neither_its_file_nor_the_onnx_package():
    model = load(keras_classifier(), "cpu")
    model.parameters["model/dense"] = [1, 2, 3]
    model.save("net.safetensors")
    Path("net.onnx").rename("other.onnx")
    np.savez("data.npz", x=PIXELS["input_1:0"], y=model.predict(PIXELS)["Identity:0"])
    script = (
        "import sys; sys.modules['onnx'] = None\n"
        "import numpy as np, flowlayers as fl\n"
        "data, model = np.load('data.npz'), fl.load('net.safetensors', device='cpu', threads=1)\n"
        "np.testing.assert_allclose(model.predict({'input_1:0': data['x']})['Identity:0'], data['y'], 1e-6)\n"
        "fl.load('other.onnx', device='cpu', threads=1)"
    )
    root = str(Path(fl.__file__).parents[1])
    subprocess.run([sys.executable, "-c", f"import sys; sys.path.insert(0, {root!r})\n{script}"], check=True)


@pytest.mark.parametrize("name", ["net.safetensors", "net.h5", "copy"])
def test_any_names_and_types_survive_saving(name):
    arrays = {"/fc/w": noise(3), "fc": noise(3, seed=1), "fc/forward": noise(3, seed=2)}
    nodes = [node("Sum", "a:0 /fc/w fc fc/forward", "onnx"), node("Greater", "onnx fc", "b/c:1")]
    model = load(proto := model_of(nodes, {"a:0": ["n", 3]}, "onnx b/c:1", arrays))
    if name == "copy":
        again = copy.deepcopy(model)
    else:
        fl.interop.save(model, name)
        again = fl.interop.load(name, device=NumpyDevice())
    assert set(again.parameters) == set(arrays)
    assert_agrees(again, proto, {"a:0": noise(4, 3)})


def paddle_segmenter():
    """A net as paddle2onnx writes one: weights in Constant nodes, free sizes as -1, and sizes from Shape."""
    nodes = [
        constant("conv2d_0.w_0", noise(2, 3, 3, 3)),
        constant("conv2d_0.b_0", noise(2)),
        constant("helper.constant.0", [1, 2, 1, 1]),
        constant("helper.constant.1", np.float32([0.5])),
        *(constant(name, [value]) for name, value in {"zero": 0, "two": 2, "end": 2**63 - 1}.items()),
        constant("empty", np.float32([])),
        node("Conv", "x conv2d_0.w_0", "a", pads=[1, 1, 1, 1], strides=[2, 2]),
        node("Reshape", "conv2d_0.b_0 helper.constant.0", "bias"),
        node("Add", "a bias", "b"),
        node("Mul", "b helper.constant.1", "c"),
        node("Shape", "x", "x_shape"),
        node("Cast", "x_shape", "short", to=TensorProto.INT32),
        node("Slice", "short two end", "short_sides"),
        node("Cast", "short_sides", "sides", to=TensorProto.INT64),
        node("Shape", "c", "c_shape"),
        node("Slice", "c_shape zero two", "leading"),
        node("Concat", "leading sides", "sizes", axis=0),
        node("Resize", "c empty empty sizes", "scores", mode="linear"),
        node("ArgMax", "scores", "argmax_0.tmp_0", axis=1, keepdims=0),
    ]
    return model_of(nodes, {"x": [-1, 3, -1, -1]}, "scores argmax_0.tmp_0", opset=11)


@pytest.mark.parametrize("initializers", [False, True])
def test_a_paddle_net_takes_any_size_and_its_shape_arithmetic_folds_away(initializers):
    proto = paddle_segmenter()
    for each in [each for each in proto.graph.node if initializers and each.op_type == "Constant"]:
        each.attribute[0].t.name = each.output[0]
        proto.graph.initializer.append(each.attribute[0].t)
        proto.graph.node.remove(each)
    model = load(proto)
    assert learned(model) == {"conv2d_0.w_0", "conv2d_0.b_0"}
    for shape in ((1, 3, 8, 8), (3, 3, 5, 11)):
        assert_agrees(model, proto, {"x": noise(*shape)})
    recorded = model.graph({"x": noise(1, 3, 8, 8)}, after="record")
    assert "Resample" in recorded and "Concatenate" not in recorded


def test_initializers_that_are_scales_bounds_or_exponents_are_not_parameters():
    arrays = {"half": np.float32([1, 1, 1, 1]), "top": np.float32(6), "power": np.float32(2), "gain": np.float32(3)}
    nodes = [
        node("Add", "half half", "twice"),
        node("Resize", "x - twice", "a"),
        node("Clip", "a - top", "b"),
        node("Pow", "b power", "c"),
        node("Mul", "c gain"),
    ]
    model = load(proto := model_of(nodes, {"x": [1, 1, 2, 2]}, arrays=arrays | {"unused": noise(3)}))
    assert list(model.parameters) == ["gain"]
    batch = {"x": noise(1, 1, 2, 2)}
    assert_agrees(model, proto, batch)
    y = model.forward(batch)["y"]
    model.backward({"y": np.ones_like(y)})
    assert_close(model.gradients["gain"], y.sum() / 3)


def test_what_torch_export_lists_as_buffers_and_its_literals_are_not_learned():
    arrays = {"scale": np.float32(2), "val_3": np.float32(0.5), "mean": noise(3)}
    proto = model_of([node("Sum", "x scale val_3 mean")], {"x": [1, 3]}, arrays=arrays, producer_name="pytorch")
    signature = "\n# inputs\np_scale: PARAMETER target='scale'\nb_mean: BUFFER target='mean' persistent=True\n"
    proto.graph.metadata_props.add(key="pkg.torch.export.ExportedProgram.graph_signature", value=signature)
    model = load(proto)
    assert (set(model.parameters), learned(model)) == ({"scale", "mean"}, {"scale"})


@pytest.mark.parametrize("raw", [False, True])
@pytest.mark.parametrize("kind", [TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.DOUBLE])
def test_weights_of_other_float_types_become_float32(kind, raw):
    values = np.array([1.5, -0.25, 96.0]).astype(helper.tensor_dtype_to_np_dtype(kind))
    proto = model_of([node("Cast", "w", "wide", to=1), node("Mul", "x wide")], {"x": [1, 3]})
    proto.graph.initializer.append(helper.make_tensor("w", kind, [3], values.tobytes() if raw else values, raw))
    model = load(proto)
    assert model.parameters["w"].tolist() == [1.5, -0.25, 96]
    assert model.predict({"x": [[2, 2, 2]]})["y"].tolist() == [[3, -0.5, 192]]


def test_whole_numbers_booleans_and_scalars_go_in_and_come_out():
    inputs = {"ids": (np.int64, ["n", 2]), "mask": (bool, ["n", 2]), "limit": [], "bytes": (np.uint8, [3])}
    nodes = [
        node("Gather", "table ids", "values"),
        node("Less", "values limit", "small"),
        node("And", "small mask", "chosen"),
        node("Where", "chosen ids none", "kept"),
        node("ReduceMax", "bytes", "top", keepdims=0),
    ]
    model = load(proto := model_of(nodes, inputs, "chosen kept top values", {"table": noise(6), "none": -1}, opset=18))
    ids = np.random.default_rng(0).integers(0, 6, (70, 2))
    batch = {"ids": ids, "mask": ids != 2, "limit": np.array(0.3, np.float32), "bytes": np.uint8([1, 200, 3])}
    assert_agrees(model, proto, batch)
    assert model.forward(batch)["chosen"].dtype == bool
    model.backward({"values": np.ones((70, 2))})
    assert model.gradients["table"].tolist() == np.bincount(ids.ravel()).tolist()
    with pytest.raises(DataError, match="bytes: expects uint8, but the batch has 300"):
        model.predict(batch | {"bytes": [1, 300, 3]})


def test_a_file_for_one_record_predicts_many_but_does_not_mix_them_in_a_step():
    model = load(model_of([node("Reshape", "x flat")], {"x": [1, 2, 2]}, arrays={"flat": [1, -1]}))
    x = noise(3, 2, 2)
    assert np.array_equal(model.predict({"x": x})["y"], x.reshape(3, 4))
    with pytest.raises(NetError, match="fixes 'x' at 1 records, but it has 3"):
        model.forward({"x": x})
    with pytest.raises(NetError, match=r"fixes 'x' as \(1, 2, 2\), but it is \(1, 4, 1\)"):
        model.forward({"x": noise(1, 4, 1)})


def test_a_fixed_batch_may_have_another_size_only_if_its_records_stay_apart():
    def normalising(first):
        nodes = [node("Reshape", "x rows", "a"), node("Softmax", "a", "b"), node("Reshape", "b back")]
        return load(model_of(nodes, {"x": [1, 2, 2]}, arrays={"rows": [first, -1], "back": [-1, 2, 2]}))

    batch = {"x": noise(3, 2, 2)}
    assert_close(normalising(0).forward(batch)["y"].sum((1, 2)), np.ones(3))
    with pytest.raises(NetError, match="the Reshape that gives 'a' would mix"):
        normalising(1).forward(batch)


@pytest.mark.parametrize(("first", "operation"), [(100, node("Softmax", "x", axis=0)), ("n", node("Transpose", "x"))])
def test_predict_does_not_cut_a_first_axis_that_is_no_batch(first, operation):
    proto = model_of([operation], {"x": [first, 1]})
    assert_agrees(load(proto), proto, {"x": noise(100, 1)})


@pytest.mark.parametrize(("images", "texts"), [(128, 128), (5, 3)])
def test_predict_gives_the_whole_table_of_scores_for_all_pairs(images, texts):
    proto = model_of([node("Gemm", "images texts", transB=1)], {"images": ["n", 4], "texts": ["m", 4]})
    assert_agrees(load(proto), proto, {"images": noise(images, 4), "texts": noise(texts, 4, seed=1)})


def test_a_graph_that_runs_whole_gets_its_preprocessing_and_leaves_a_step_alone():
    model = load(
        model_of(
            [node("Mul", "x w", "a"), node("ReduceSum", "a", keepdims=0)],
            {"x": ["n", 1, 2, 2]},
            arrays={"w": np.float32([2])},
        )
    )
    model.preprocessing = {"version": 1, "fields": {"x": {"mean": 10}}}
    model.forward({"x": np.ones((1, 1, 2, 2))})
    assert model.predict({"x": np.full((70, 1, 2, 2), 11, np.uint8)})["y"] == 70 * 4 * 2
    model.backward({"y": 1.0})
    assert model.gradients["w"].tolist() == [4]


def test_a_free_size_that_must_have_one_value_comes_from_an_example():
    proto = model_of([node("MatMul", "x w")], {"x": ["n", "features"]}, arrays={"w": noise(11, 2)})
    with pytest.raises(fl.errors.ModelFileError, match=r"cannot multiply.*example="):
        load(proto)
    assert_agrees(fl.interop.load("net.onnx", example=(5, 11), device=NumpyDevice()), proto, {"x": noise(2, 11)})


def test_functions_take_attributes_defaults_and_their_own_names():
    leaky = node("LeakyRelu", "x", "t")
    leaky.attribute.append(helper.make_attribute_ref("alpha", onnx.AttributeProto.FLOAT))
    leaky.attribute[0].ref_attr_name = "slope"
    body = [leaky, constant("one", np.float32(1)), node("Add", "t one", "u"), node("Clip", "u - top")]
    inner = function("Inner", "x top", "y", body, attribute_protos=[helper.make_attribute("slope", 0.5)])
    calls = [
        node("Inner", "x", "t", domain="local"),
        node("Mul", "t w", "u"),
        node("Inner", "u", domain="local", slope=3.0),
    ]
    nodes = [node("Outer", "x t", "u", domain="local"), node("Inner", "u top", domain="local")]
    arrays = {"t": noise(4), "top": np.float32(1.2)}
    model = load(
        model_of(nodes, {"x": ["n", 4]}, arrays=arrays, functions=[inner, function("Outer", "x w", "y", calls)])
    )

    def apply(x, slope):
        return np.where(x > 0, x, slope * x) + 1

    x = noise(6, 4)
    assert_close(model.predict({"x": x})["y"], np.minimum(apply(apply(apply(x, 0.5) * arrays["t"], 3), 0.5), 1.2))
    assert list(model.parameters) == ["t"]


def test_if_follows_the_shapes_of_each_plan_also_after_saving():
    squeezed = graph_of([node("Squeeze", "x one", "t"), node("Mul", "t w", "out")], outputs="out")
    summed = graph_of(
        [node("ReduceSum", "x one", "t", keepdims=0), node("Add", "t own", "out")], None, "out", {"own": noise(1)}
    )
    nodes = [
        node("Shape", "x", "width", start=1),
        node("Equal", "width one", "is_thin"),
        node("If", "is_thin", then_branch=squeezed, else_branch=summed),
    ]
    load(proto := model_of(nodes, {"x": ["n", "width"]}, arrays={"one": [1], "w": noise(1, seed=1)})).save(
        "net.safetensors"
    )
    model = fl.load("net.safetensors", device=NumpyDevice())
    assert learned(model) == {"w", "own"}
    for width in (1, 3):
        assert_agrees(model, proto, {"x": noise(2, width)})


def test_the_deepest_ifs_fit_in_a_model_file():
    nodes = [node("Transpose", "x", "y0", perm=[1, 0])]
    for depth in range(MOST_BRANCHES):
        other = graph_of([node("Neg", "x", "n")], outputs="n")
        nodes = [node("If", "on", f"y{depth + 1}", then_branch=graph_of(nodes, outputs=f"y{depth}"), else_branch=other)]
    load(model_of(nodes, {"x": [1, 2]}, f"y{MOST_BRANCHES}", {"on": True})).save("net.safetensors")
    (y,) = fl.load("net.safetensors", device=NumpyDevice()).predict({"x": [[1, 2]]}).values()
    assert y.tolist() == [[1], [2]]


def test_external_data_is_read_from_beside_the_model(folder):
    proto = keras_classifier()
    expected = runtime(proto, PIXELS)["Identity:0"]
    (folder / "model" / "data").mkdir(parents=True)
    onnx.save(proto, "model/net.onnx", save_as_external_data=True, location="data/weights", size_threshold=0)
    (folder / "link").symlink_to("model")
    for path in ("model/net.onnx", "link/net.onnx"):
        assert_close(fl.load(path, device=NumpyDevice()).predict(PIXELS)["Identity:0"], expected)


def test_our_own_export_comes_back_with_its_classes_and_preprocessing():
    x = fl.layers.Pooling("max", 2)(fl.layers.Convolution(2, 3)(fl.Input("image", (3, 6, 6))))
    ours = fl.Model(fl.Net(fl.layers.InnerProduct(2, name="scores")(x)), device="cpu")
    ours.classes = ["cat", "dog"]
    ours.preprocessing = {"version": 1, "fields": {"image": {"mean": [100, 110, 120], "std": 50, "size": [6, 6]}}}
    fl.interop.save(ours, "ours.onnx")
    model, raw = fl.load("ours.onnx", device="cpu"), np.random.default_rng(0).integers(0, 256, (2, 3, 9, 9), np.uint8)
    assert (model.classes, model.preprocessing) == (ours.classes, ours.preprocessing)
    assert_close(model.predict({"image": raw})["scores"], ours.predict({"image": raw})["scores"])


def test_another_programs_metadata_under_our_keys_is_passed_over_with_a_warning(caplog):
    helper.set_model_props(proto := keras_classifier(), {"classes": "80", "preprocessing": json.dumps({"mean": 3})})
    model = load(proto)
    assert (model.classes, model.preprocessing) == (None, None)
    assert caplog.text.count("is not in our form") == 2


def test_a_graph_that_is_called_twice_is_refused_since_its_outputs_would_share_a_name():
    layer = load(keras_classifier()).net.nodes[0].layer
    with pytest.raises(NetError, match="two values have this name"):
        fl.Net(*(layer(fl.Input(name, (9, 9, 3)))[0] for name in "ab"))
