"""Each operation of the tensor graph means the same in an exported file."""

import itertools

import numpy as np
import onnx
import pytest
from hypothesis import given

import flowlayers as fl
from flowlayers import layers as L
from flowlayers.compiler.differentiate import pull_back
from flowlayers.tensor.elementwise import FUNCTIONS
from flowlayers.tensor.image_ops import Fold, MaxPool, PixelMatrix, Resample, Windows
from tests.compiler.random_programs import programs
from tests.interop.onnx_running import check_any_batch, compare, exported, layer_of, model_of, operators
from tests.interop.writing import CPU, noise

FLOATS = [-np.inf, -30, -2, -1, -0.6, -1e-6, 0, 1e-6, 0.5, 1, 3, 30, np.inf, np.nan]
WHOLE = [-(2**31), -(2**24) - 1, -33, -7, -2, -1, 0, 1, 2, 3, 31, 32, 2**24 + 1, 2**31 - 1]
ON_BITS = {"bitwise_and": 2, "bitwise_or": 2, "bitwise_xor": 2, "invert": 1}
ON_BOTH = {
    **dict.fromkeys(["add", "subtract", "multiply", "maximum", "minimum", "less", "less_equal", "equal"], 2),
    **{"not_equal": 2, "negative": 1, "absolute": 1},
}
ON_WHOLE = {**ON_BOTH, **ON_BITS, "floor_divide": 2, "right_shift": 2, "to_float": 1}
ON_FLOATS = {name: len(function.slopes) for name, function in FUNCTIONS.items() if function.slopes} | ON_BOTH
ON_FLOATS["floor"] = 1
del ON_FLOATS["where"]


def on_all_pairs(function, values, dtype, path):
    """Returns what the file gives, and the two arrays."""
    a, b = np.array(list(itertools.product(values, repeat=2)), dtype).T.copy()
    inputs = [fl.Input(name, dtype=dtype) for name in "ab"]
    runtime = exported(fl.Model(fl.Net(layer_of(function, 2)(*inputs)), **CPU), path)
    return runtime.run(None, {"a": a, "b": b})[0], a, b


def test_every_function_is_tried():
    assert {*ON_FLOATS, *ON_WHOLE, "where", "to_int"} == set(FUNCTIONS)


@pytest.mark.parametrize("name", ON_FLOATS)
def test_a_function_of_floats_is_numpys_at_zero_infinity_and_nan(name, tmp_path):
    count = ON_FLOATS[name]
    found, *arrays = on_all_pairs(
        lambda a, b: a.elementwise(name, *[b][: count - 1]), FLOATS, np.float32, tmp_path / "f.onnx"
    )
    with np.errstate(all="ignore"):
        expected = FUNCTIONS[name].meaning(*(x.astype(float) for x in arrays[:count])).astype(np.float32)
    # Only for its own sigmoid does onnxruntime keep to an absolute error.
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-7 if name == "sigmoid" else 1e-37)


@pytest.mark.parametrize("name", ON_WHOLE)
def test_a_function_of_whole_numbers_is_numpys_to_the_last_bit(name, tmp_path):
    count = ON_WHOLE[name]

    def function(a, b):
        return a.astype(int).elementwise(name, *[b.astype(int)][: count - 1])

    found, *arrays = on_all_pairs(function, WHOLE, np.int32, tmp_path / "f.onnx")
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(found, FUNCTIONS[name].meaning(*arrays[:count]).astype(found.dtype))


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: a**3,
        lambda a, b: a % np.where(b == 0, 5, b),
        lambda a, b: np.stack([a, b, a]).sum(0, np.int32),
        lambda a, b: np.stack([a, b]).max(0) - np.stack([a, b]).min(0),
        lambda a, b: np.stack([a, b]).argmin(0),
        lambda a, b: np.pad(a, 1)[::-2],
        lambda a, b: np.where(a > 0, a > b, ~(b < 2)) ^ ((a < 3) & (b != 0) | (a == b)),
        lambda a, b: np.pad(np.stack([a > b, a > 0]).T, 1).any(1),
    ],
)
def test_formulas_on_whole_numbers_and_booleans_are_numpys(function, tmp_path):
    found, a, b = on_all_pairs(function, WHOLE, np.int32, tmp_path / "f.onnx")
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(found, function(a, b))


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: np.stack([a, b, a], 1).max(1),
        lambda a, b: np.stack([a, b]).min(0),
        lambda a, b: np.stack([a, b]).argmax(0),
        lambda a, b: np.clip(a, -1, 2),
        lambda a, b: np.clip(a, -1, None) - np.clip(b, None, 1),
        lambda a, b: np.where(abs(a) < 99, a, 0).astype(int),
        lambda a, b: np.where(a > 0, a, 0.5 * a),
    ],
)
def test_formulas_on_floats_are_numpys_at_infinity_and_nan(function, tmp_path):
    found, a, b = on_all_pairs(function, FLOATS, np.float32, tmp_path / "f.onnx")
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(found, function(a, b))


def test_the_opset_rises_only_for_an_operator_that_needs_it(tmp_path):
    path = tmp_path / "net.onnx"
    for function, opset in [
        (lambda x: x.argmax(1) // 2 + x.mean(1), 17),
        (lambda x: (x.argmax(1) & 2) + x.mean(1), 18),
        (lambda x: L.GELU(approximate=True).value(x).max(1), 20),
    ]:
        check_any_batch(model_of(function), path)
        assert [each.version for each in onnx.load(path).opset_import] == [opset]


def test_rows_are_looked_up_without_a_sum_over_the_table(tmp_path):
    model = fl.Model(fl.Net(L.Embedding(5, 3)(fl.Input("words", (2,), dtype=int))), **CPU)
    runtime = exported(model, tmp_path / "net.onnx")
    compare(runtime, model, {"words": np.int32([[0, 4], [2, 2], [5, -1]])}, equal_nan=True)
    assert "ReduceSum" not in operators(tmp_path / "net.onnx")


@pytest.mark.parametrize(
    "layer",
    [
        L.Convolution(4, (3, 2), (2, 3), (1, 0), (1, 2), groups=2),
        L.Deconvolution(4, 3, 2, 1),
        L.LocallyConnected(2, (2, 3), 2, 1, groups=2),
        L.Pooling("max", 3, 2, 1),
        L.Pooling("max", 2, ties="all"),
        L.Pooling("average", 3, 2, 1),
        L.Resize((4, 9), mode="bicubic"),
    ],
    ids=lambda layer: type(layer).__name__,
)
def test_the_operations_of_backward_passes_export_too(layer, tmp_path):
    def gradients(x):
        slots = layer.slots(x.shape).items()
        parameters = {key: x[0, 0, 0, 0] * noise(*slot.shape) for key, slot in slots}
        x = x.copy() + 0.5
        y = layer.forward(None, x, **parameters)
        found = pull_back([y], [np.tanh(y)], [x, *parameters.values()], "backward")
        return np.concatenate([each.ravel() for each in found])

    check_any_batch(model_of(gradients, (2, 7, 7)), tmp_path / "net.onnx", (1, 9))


def test_any_pixel_matrix_exports_and_keeps_a_nan_to_its_own_pixels(tmp_path):
    random = np.random.default_rng(0)
    matrix = PixelMatrix((3, 4), (2, 3), np.r_[0:6, 0, 0, 4], random.integers(0, 12, 9), random.normal(size=9))

    def function(x):
        pooled = x.apply(MaxPool(matrix))
        folded = Windows((2, 2)).unfold(x).apply(Fold(Windows((2, 2)), (3, 4)))
        return np.stack([x.apply(Resample(matrix)), pooled.item_of(0, pooled.shape), folded[:, :, 1:, 1:]])

    check_any_batch(model_of(function, (2, 3, 4)), tmp_path / "net.onnx")
    model, x = model_of(lambda x: x.apply(Resample(matrix)), (1, 3, 4)), noise(12, 12)
    np.fill_diagonal(x, np.nan)
    compare(exported(model, tmp_path / "net.onnx"), model, {"x": x.reshape(12, 1, 3, 4)}, equal_nan=True)


def program_model(program, run, shapes, batch_size):
    inputs = [fl.Input(name, shape, batch_size=batch_size) for name, shape in shapes.items()]
    outputs = layer_of(run, len(inputs), len(program.kept))(*inputs)
    return fl.Model(fl.Net(*outputs) if len(program.kept) > 1 else fl.Net(outputs), **CPU)


@given(programs())
def test_a_random_program_exports(tmp_path_factory, program):
    """It works on the mean of the records, since its steps were drawn for arrays of one shape."""

    def run(*tensors):
        return program.run({name: x.mean(0) for name, x in zip(program.inputs, tensors, strict=True)})

    model = program_model(program, run, {name: x.shape for name, x in program.inputs.items()}, 1)
    runtime = exported(model, tmp_path_factory.mktemp("program") / "net.onnx")
    for size in (1, 9):
        compare(runtime, model, {name: np.float32([x] * size) for name, x in program.inputs.items()})


@given(programs(most_steps=4))
def test_a_random_program_along_the_batch_is_right_at_each_size_that_its_file_takes(tmp_path_factory, program):
    a, b, c = (x.astype(np.float32) for x in program.inputs.values())

    def run(a, b):
        return program.run({"a": a, "b": b, "c": a.ravel()[0] * 0 + c})

    model = program_model(program, run, {"a": a.shape[1:], "b": b.shape[1:]}, len(a))
    runtime = exported(model, tmp_path_factory.mktemp("program") / "net.onnx")
    compare(runtime, model, {"a": a, "b": b})
    for size in (9, 10, 18) if runtime.get_inputs()[0].shape[0] == "batch" else ():
        try:
            model.net.shapes(dict.fromkeys("ab", (size, *a.shape[1:])))
        except fl.errors.NetError:
            continue
        compare(runtime, model, {name: noise(size, *a.shape[1:], seed=k) for k, name in enumerate("ab")})
