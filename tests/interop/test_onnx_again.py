"""A model that was read from ONNX, or from a publisher, exports with the operators that it was made of."""

import collections
import json

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper

import flowlayers as fl
from tests.backbones.inputs import images
from tests.backbones.tiny import assert_close, recorded, tiny
from tests.interop.onnx_running import exported, operators
from tests.interop.writing import CPU, close, noise

SOLE_OPERATORS = [
    ("Conv", {"weight": (6, 2, 3, 2), "bias": (6,)}, {"group": 2, "strides": [2, 1], "pads": [1, 0, 1, 0]}),
    ("ConvTranspose", {"weight": (4, 2, 3, 3), "bias": (2,)}, {"strides": [2, 2], "output_padding": [1, 0]}),
    ("MaxPool", {}, {"kernel_shape": [3, 2], "strides": [2, 2], "ceil_mode": 1}),
    ("MaxPool", {}, {"kernel_shape": [2, 3], "dilations": [2, 1], "pads": [1, 0, 0, 1]}),
    ("AveragePool", {}, {"kernel_shape": [3, 3], "pads": [1, 1, 1, 1]}),
    ("AveragePool", {}, {"kernel_shape": [3, 3], "pads": [1, 1, 1, 1], "count_include_pad": 1}),
    ("AveragePool", {}, {"kernel_shape": [2, 2], "dilations": [2, 2]}),
    ("GlobalAveragePool", {}, {}),
    ("BatchNormalization", dict.fromkeys(["weight", "bias", "mean", "variance"], (4,)), {"epsilon": 0.1}),
    ("InstanceNormalization", {"weight": (4,), "bias": (4,)}, {"epsilon": 0.1}),
    ("LayerNormalization", {"weight": (7, 6), "bias": (7, 6)}, {"axis": 2, "epsilon": 0.1}),
    ("LRN", {}, {"size": 3, "alpha": 0.5, "beta": 0.6, "bias": 2.0}),
    ("Softmax", {}, {"axis": 1}),
    ("LogSoftmax", {}, {}),
    ("HardSigmoid", {}, {"alpha": 0.7, "beta": 0.4}),
    ("HardSwish", {}, {}),
    ("LeakyRelu", {}, {"alpha": 0.3}),
    ("PRelu", {"slope": (4, 1, 1)}, {}),
]


def written(path, nodes, inputs, outputs, weights=None):
    """`inputs` and `outputs` have a (name, type, shape) for each."""
    ports = ([helper.make_tensor_value_info(*port) for port in ports] for ports in (inputs, outputs))
    arrays = [numpy_helper.from_array(values, name) for name, values in (weights or {}).items()]
    graph = helper.make_graph(nodes, "given", *ports, arrays)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 19)], ir_version=9), path)
    return path


def run(path, batch):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"]).run(None, batch)


@pytest.mark.parametrize(("operator", "shapes", "attributes"), SOLE_OPERATORS, ids=[row[0] for row in SOLE_OPERATORS])
def test_an_operator_that_was_read_is_written_again(operator, shapes, attributes, tmp_path):
    weights = {name: abs(noise(*shape, seed=seed)) for seed, (name, shape) in enumerate(shapes.items())}
    node = helper.make_node(operator, ["x", *weights], ["y"], **attributes)
    ports = [("x", TensorProto.FLOAT, ["n", 4, 7, 6])], [("y", TensorProto.FLOAT, [None] * 4)]
    given, again = written(tmp_path / "given.onnx", [node], *ports, weights), tmp_path / "again.onnx"
    batch = {"x": noise(9, 4, 7, 6)}
    close(exported(fl.load(given, **CPU), again).run(None, batch)[0], run(given, batch)[0])
    assert operators(again) == [operator]
    assert weights.keys() <= {each.name for each in onnx.load(again).graph.initializer}


def test_inputs_and_outputs_keep_their_types_and_a_scalar_stays_one(tmp_path):
    nodes = [
        helper.make_node("Gather", ["table", "words"], ["rows"]),
        helper.make_node("Where", ["mask", "rows", "fill"], ["y"]),
        helper.make_node("ArgMax", ["y"], ["best"], axis=1, keepdims=0),
        helper.make_node("Less", ["y", "fill"], ["under"]),
    ]
    inputs = [
        ("words", TensorProto.INT64, ["n"]),
        ("mask", TensorProto.BOOL, ["n", 3]),
        ("fill", TensorProto.FLOAT, []),
    ]
    outputs = [("best", TensorProto.INT64, ["n"]), ("under", TensorProto.BOOL, ["n", 3])]
    given = written(tmp_path / "given.onnx", nodes, inputs, outputs, {"table": noise(5, 3)})
    batch = {"words": np.arange(-4, 5), "mask": noise(9, 3) > -0.5, "fill": np.array(0.1, np.float32)}
    found = exported(fl.load(given, **CPU), tmp_path / "again.onnx").run(None, batch)
    for actual, expected in zip(found, run(given, batch), strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)


def test_our_own_file_can_be_read_and_written_over_and_over(tmp_path):
    """Each file's constants are the next model's parameters, under names like those of new constants."""
    x = fl.Input("x", (2, 4, 4))
    model, path = (
        fl.Model(fl.Net(fl.layers.LayerNorm(weight=False)(fl.layers.Resize(scale=1.3)(x))), **CPU),
        tmp_path / "net.onnx",
    )
    (expected,) = exported(model, path).run(None, {"x": noise(9, 2, 4, 4)})
    for _ in range(3):
        close(exported(fl.load(path, **CPU), path).run(None, {"x": noise(9, 2, 4, 4)})[0], expected)


@pytest.mark.parametrize(
    "name", ["resnet18", "mobilenetv3_small_100", "convnext_atto", "vit_tiny_patch16_224", "dinov2"]
)
def test_a_pretrained_family_gives_its_publishers_outputs_in_onnxruntime(name, tmp_path):
    model, expected = tiny(name), recorded(name, "output")
    runtime = exported(model, tmp_path / "net.onnx")
    nine = np.concatenate([images()] * 5)[:9]
    for found, values in zip(runtime.run(list(expected), {"image": nine}), expected.values(), strict=True):
        assert_close(found, np.concatenate([values] * 5)[:9], 1e-4)
    assert json.loads(runtime.get_modelmeta().custom_metadata_map["preprocessing"]) == json.loads(
        json.dumps(model.preprocessing)
    )
    written_out = collections.Counter(operators(tmp_path / "net.onnx"))
    layers = collections.Counter(type(node.layer).__name__ for node in model.net.nodes)
    pairs = {"BatchNormalization": "BatchNorm", "LayerNormalization": "LayerNorm", "Softmax": "Attention"}
    assert {operator: written_out[operator] for operator in pairs} == {key: layers[kind] for key, kind in pairs.items()}
    assert not written_out.keys() & {"ReduceSum", "Where", "Sqrt", "Exp"}
