"""Exports a model, and compares onnxruntime with the float64 interpreter, which compiles nothing."""

import numpy as np
import onnx
import onnxruntime

import flowlayers as fl
from flowlayers import layers as L
from flowlayers.net.recording import Recording, nodes_for
from flowlayers.tensor.graph import Tape
from flowlayers.tensor.interpreter import interpret
from flowlayers.tensor.tensor import output, placeholder, tensor_type
from tests.interop.writing import CPU, noise

BATCHES = (1, 2, 9, 14, 37)
"""The exporter records at none of the last three."""


def layer_of(function, inputs=1, outputs=1):
    """A user's layer that is nothing but a forward."""

    class Own(L.Layer):
        takes, gives = (inputs, inputs), outputs

        def forward(self, call, *tensors):
            return function(*tensors)

    return Own(name="own")


def model_of(function, shape=(4, 3), **options):
    return fl.Model(fl.Net(layer_of(function)(fl.Input("x", shape, **options))), **CPU)


def interpreted(model, batch):
    net, arrays = model.net, {**model.parameters, **batch}
    with Tape() as tape:
        sources = {name: placeholder(name, x.shape, tensor_type(x.dtype)) for name, x in arrays.items()}
        recording = Recording(net, nodes_for(net, "test", net.predictions), sources, None, training=False, fuse=True)
        for name in net.predictions:
            output(name, recording.values[name])
    return interpret(tape.graph(), arrays)


def exported(model, path, optimized=None):
    """Writes and checks the file, and opens it. onnxruntime saves the graph that it will run as `optimized`."""
    fl.interop.save(model, path)
    onnx.checker.check_model(path, full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    if optimized:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        options.optimized_model_filepath = str(optimized)
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def compare(runtime, model, batch, equal_nan=False):
    """Whole numbers must be equal, and floats within 1e-4 of the largest one, or of 1."""
    expected = interpreted(model, batch)
    assert [each.name for each in runtime.get_outputs()] == list(expected)
    found = runtime.run(None, {each.name: batch[each.name] for each in runtime.get_inputs()})
    for actual, (name, values) in zip(found, expected.items(), strict=True):
        is_float = values.dtype.kind == "f"
        assert (actual.shape, actual.dtype) == (values.shape, np.float32 if is_float else np.int32), name
        bound = 1e-4 * np.abs(values[np.isfinite(values)]).max(initial=1) if is_float else 0
        np.testing.assert_allclose(actual, values, 0, bound, equal_nan=equal_nan, err_msg=name)


def check_any_batch(model, path, batches=BATCHES):
    runtime = exported(model, path)
    assert {each.shape[0] for each in runtime.get_inputs()} == {"batch"}
    for size in batches:
        inputs = model.net.inputs.items()
        compare(runtime, model, {name: noise(size, *x.shape, seed=k) for k, (name, x) in enumerate(inputs)})
    return runtime


def operators(path):
    """The types of the file's nodes, but for those that name the outputs."""
    return [node.op_type for node in onnx.load(path).graph.node if node.op_type != "Identity"]
