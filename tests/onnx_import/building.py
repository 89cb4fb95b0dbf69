"""Writes small ONNX files, and runs them in onnxruntime."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

import flowlayers as fl
from tests.compiler.numpy_device import NumpyDevice


def noise(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def node(operator, inputs, outputs="y", **attributes):
    """Names are separated by spaces, and "-" stands for an optional one that is left out."""
    inputs, outputs = ([name if name != "-" else "" for name in names.split()] for names in (inputs, outputs))
    return helper.make_node(operator, inputs, outputs, **attributes)


def constant(name, values):
    return node("Constant", "", name, value=numpy_helper.from_array(np.asarray(values)))


def graph_of(nodes, inputs=None, outputs="y", arrays=None):
    """`inputs` has a shape for each input of floats, and (dtype, shape) for any other."""
    declared = []
    for name, given in (inputs or {}).items():
        dtype, shape = given if isinstance(given, tuple) else (np.float32, given)
        declared.append(helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape))
    results = [helper.make_empty_tensor_value_info(name) for name in outputs.split()]
    initializers = [numpy_helper.from_array(np.asarray(values), name) for name, values in (arrays or {}).items()]
    return helper.make_graph(nodes, "graph", declared, results, initializers)


def model_of(nodes, inputs, outputs="y", arrays=None, opset=17, **options):
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("local", 1)]
    return helper.make_model(graph_of(nodes, inputs, outputs, arrays), opset_imports=opsets, ir_version=10, **options)


def function(name, inputs, outputs, nodes, opset=17, **options):
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("local", 1)]
    return helper.make_function("local", name, inputs.split(), outputs.split(), nodes, opsets, **options)


def load(model, device=None):
    """Loads a ModelProto by way of "net.onnx" in the working folder. By default nothing is compiled."""
    onnx.save(model, "net.onnx")
    return fl.load("net.onnx", device=device or NumpyDevice())


def runtime(model, batch):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return dict(zip((each.name for each in session.get_outputs()), session.run(None, batch), strict=True))


def assert_close(found, expected, share=1e-4):
    """The error is measured as a share of the largest expected value."""
    assert found.shape == expected.shape
    assert np.abs(found.astype(float) - expected).max() <= share * np.abs(expected.astype(float)).max()


def assert_agrees(model, proto, batch):
    found, expected = model.predict(batch), runtime(proto, batch)
    assert list(found) == list(expected)
    for name, values in expected.items():
        assert found[name].dtype == values.dtype
        assert_close(found[name], values)


def keras_classifier(batch="unk__1", side=9, dtype=np.float32):
    """A net as tf2onnx writes one: channels last, names with slashes and colons, and single numbers as initializers."""
    arrays = {
        "model/rescaling/Cast/x:0": np.float32(1 / 255),
        "model/conv/Conv2D/ReadVariableOp:0": noise(4, 3, 2, 2),
        "model/depthwise/ReadVariableOp:0": noise(4, 1, 3, 3),
        **{f"bn/{name}:0": noise(4, seed=seed) for seed, name in enumerate(("gamma", "beta", "mean"))},
        "bn/variance:0": 1 + noise(4) ** 2,
        "const_fold_opt__7": np.array([-1, 4]),
        "relu6_min": np.float32(0),
        "relu6_max": np.float32(6),
        "model/dense/MatMul/ReadVariableOp:0": noise(4, 3),
        "model/dense": noise(3),
    }
    nodes = [
        node("Cast", "input_1:0", "floats", to=1),
        node("Mul", "floats model/rescaling/Cast/x:0", "scaled"),
        node("Transpose", "scaled", "first", perm=[0, 3, 1, 2]),
        node("Conv", "first model/conv/Conv2D/ReadVariableOp:0", "a", strides=[2, 2], auto_pad="SAME_UPPER"),
        node("Conv", "a model/depthwise/ReadVariableOp:0", "b", group=4, pads=[0, 0, 1, 1]),
        node("BatchNormalization", "b bn/gamma:0 bn/beta:0 bn/mean:0 bn/variance:0", "c", epsilon=1e-3),
        node("Clip", "c relu6_min relu6_max", "d"),
        node("MaxPool", "d", "e", kernel_shape=[3, 3], strides=[2, 2], auto_pad="SAME_UPPER"),
        node("GlobalAveragePool", "e", "f"),
        node("Reshape", "f const_fold_opt__7", "g"),
        node("MatMul", "g model/dense/MatMul/ReadVariableOp:0", "h"),
        node("Add", "h model/dense", "model/dense/BiasAdd:0"),
        node("Softmax", "model/dense/BiasAdd:0", "model/softmax:0"),
        node("Identity", "model/softmax:0", "Identity:0"),
    ]
    inputs = {"input_1:0": (dtype, [batch, side, side, 3])}
    return model_of(nodes, inputs, "Identity:0", arrays, opset=13, producer_name="tf2onnx")
