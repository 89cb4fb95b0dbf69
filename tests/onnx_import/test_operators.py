"""What the node tests leave out: older opsets, rarer settings, and gradients. onnxruntime is the judge."""

import itertools

import numpy as np
import pytest

from flowlayers.errors import ModelFileError
from tests.onnx_import.building import assert_agrees, assert_close, constant, load, model_of, node, noise, runtime

LARGEST, SMALLEST = 2**63 - 1, -(2**63)
IMAGES, VOLUMES, ROWS = (2, 4, 7, 6), (2, 2, 4, 5, 3), (2, 4, 9)


def case(operator, shape, *arrays, opset=17, **attributes):
    """One node on an input "x" and on initializers. None stands for an input that is left out."""
    given = {f"a{place}": np.asarray(x) for place, x in enumerate(arrays) if x is not None}
    names = " ".join(["x", *("-" if x is None else f"a{place}" for place, x in enumerate(arrays))])
    proto = model_of([node(operator, names, **attributes)], {"x": list(shape)}, arrays=given, opset=opset)
    return pytest.param(proto, shape, id=f"{operator}{opset}-{len(shape)}-{'-'.join(map(str, attributes.values()))}")


def floats(*values):
    return np.float32(values)


CASES = [
    case("Conv", IMAGES, noise(6, 2, 3, 2), noise(6), group=2, pads=[0, 2, 1, 0], strides=[2, 1], dilations=[1, 2]),
    case("Conv", IMAGES, noise(3, 4, 2, 4), auto_pad="SAME_LOWER", strides=[2, 3]),
    case("Conv", IMAGES, noise(3, 4, 1, 1), pads=[2, 2, 2, 2]),
    case("Conv", ROWS, noise(3, 4, 3), noise(3), pads=[2, 1], strides=[2]),
    case("Conv", VOLUMES, noise(4, 1, 2, 3, 2), noise(4), group=2, pads=[1, 0, 1, 0, 1, 1], strides=[2, 1, 1]),
    case("ConvTranspose", IMAGES, noise(4, 3, 3, 3), noise(3), strides=[2, 2], pads=[1] * 4, output_padding=[1, 1]),
    case("ConvTranspose", IMAGES, noise(4, 2, 2, 3), group=2, strides=[3, 2], pads=[0, 2, 1, 0], dilations=[2, 1]),
    case("ConvTranspose", IMAGES, noise(4, 2, 2, 2), strides=[3, 3], output_padding=[2, 1]),
    case("ConvTranspose", IMAGES, noise(4, 2, 3, 4), strides=[2, 2], auto_pad="SAME_UPPER"),
    case("ConvTranspose", IMAGES, noise(4, 2, 3, 4), strides=[2, 2], auto_pad="SAME_LOWER"),
    case("ConvTranspose", IMAGES, noise(4, 2, 3, 3), strides=[2, 2], output_shape=[14, 12]),
    case("ConvTranspose", ROWS, noise(4, 2, 3), strides=[2], pads=[1, 1]),
    case("ConvTranspose", VOLUMES, noise(2, 3, 3, 2, 2), noise(3), strides=[2, 1, 2], pads=[1, 0, 0, 0, 1, 0]),
    case("MaxPool", IMAGES, kernel_shape=[3, 2], strides=[2, 2], pads=[0, 1, 1, 1], ceil_mode=1),
    case("MaxPool", VOLUMES, kernel_shape=[2, 2, 2], dilations=[2, 1, 1], pads=[1, 0, 1, 1, 1, 0]),
    case("AveragePool", IMAGES, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4, ceil_mode=1, count_include_pad=1),
    case("AveragePool", IMAGES, kernel_shape=[2, 3], strides=[2, 2], auto_pad="SAME_UPPER"),
    case("LpPool", ROWS, kernel_shape=[3], p=3),
    *(
        case("Resize", IMAGES, floats(), floats(1, 1, 1.7, 0.6), opset=11, **settings)
        for mode, coordinates in itertools.product(
            ("nearest", "linear", "cubic"), ("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric")
        )
        for settings in [{"mode": mode, "coordinate_transformation_mode": coordinates}]
    ),
    case(
        "Resize",
        IMAGES,
        floats(),
        floats(),
        [2, 4, 10, 15],
        opset=11,
        coordinate_transformation_mode="tf_half_pixel_for_nn",
        nearest_mode="floor",
    ),
    case("Resize", IMAGES, None, None, [2, 8, 5, 6], mode="linear"),
    case("Resize", IMAGES, None, None, [2, 4, 3, 9], mode="cubic", antialias=1, exclude_outside=1, opset=18),
    case("Resize", VOLUMES, None, floats(1, 1, 2, 2, 2), mode="linear"),
    *(case(name, ROWS, opset=opset, axis=1) for name in ("Softmax", "LogSoftmax") for opset in (11, 13)),
    case("Softmax", ROWS, opset=11),
    case("ReduceSum", IMAGES, opset=11, axes=[-1, 1], keepdims=0),
    case("ReduceMean", IMAGES, opset=13, axes=[2, 3]),
    case("ReduceProd", ROWS, opset=13, axes=[2]),
    case("ReduceLogSumExp", ROWS, opset=13, axes=[1]),
    case("Squeeze", (2, 1, 3, 1), opset=11, axes=[-1]),
    case("Unsqueeze", ROWS, opset=11, axes=[-1, 1]),
    case("Slice", ROWS, [1, LARGEST], [LARGEST, SMALLEST], [1, 2], [1, -2]),
    case("Slice", ROWS, [SMALLEST], [-1], [-1], [LARGEST]),
    case("Pad", IMAGES, [0, 0, 2, -1, 0, 0, 1, 3], np.float32(1.5), opset=11),
    case("Pad", IMAGES, [0, 0, 2, 1, 0, 0, 1, 3], mode="reflect"),
    case("Clip", ROWS, None, np.float32(0.5), opset=11),
    case("Pow", ROWS, np.float32(3)),
    case("Gather", ROWS, [[0, -1], [3, 0]], axis=2),
    case("Gather", ROWS, -2, axis=1),
    case("ScatterND", ROWS, [[1, 2], [0, -1]], noise(2, 9)),
    case("ScatterND", ROWS, [[1], [1], [0]], noise(3, 4, 9), reduction="mul"),
    case("Tile", ROWS, [2, 1, 3]),
    case("CumSum", ROWS, 2, exclusive=1, reverse=1),
    case("PRelu", IMAGES, noise(4, 1, 1)),
    case("LRN", IMAGES, size=3, alpha=0.5),
    case("InstanceNormalization", IMAGES, noise(4), noise(4, seed=1)),
    case("GroupNormalization", IMAGES, noise(4), noise(4, seed=1), num_groups=2, opset=21),
    case("LayerNormalization", ROWS, noise(4, 9), noise(9), axis=1),
    case("Attention", IMAGES, noise(2, 2, 7, 6), noise(2, 2, 7, 6, seed=1), is_causal=1, opset=23),
    case("DepthToSpace", IMAGES, blocksize=2, mode="CRD", opset=11),
    *(case(name, ROWS, opset=20) for name in ("Elu", "Gelu", "HardSwish", "Mish", "Selu", "Softplus")),
]


@pytest.mark.parametrize(("proto", "shape"), CASES)
def test_values_agree_with_onnxruntime_and_gradients_with_its_differences(proto, shape):
    # No two values are close, and none is near 0, so the differences cross no kink.
    size = int(np.prod(shape))
    x = (4 * (np.random.default_rng(0).permutation(size) - size // 2 + 0.3) / size).reshape(shape).astype(np.float32)
    model = load(proto)
    assert_agrees(model, proto, {"x": x})
    upstream = noise(*model.predict({"x": x})["y"].shape, seed=1)
    gradient = model.dump({"x": x}, {"y": upstream}).gradients["x"]
    step = np.where(gradient < 0, -1, 1).astype(np.float32) * np.random.default_rng(1).random(shape, np.float32) / size
    above, below = (runtime(proto, {"x": x + sign * step})["y"].astype(float) for sign in (1, -1))
    assert_close((gradient * step).sum(), ((above - below) * upstream).sum() / 2, 1e-3)


def test_group_normalization_of_opset_18_has_a_scale_for_each_group():
    scale, bias, x = noise(2), noise(2, seed=1), noise(*IMAGES)
    old, new = (
        model_of([node("GroupNormalization", "x s b", num_groups=2)], {"x": list(IMAGES)}, arrays=arrays, opset=opset)
        for opset, arrays in ((18, {"s": scale, "b": bias}), (21, {"s": scale.repeat(2), "b": bias.repeat(2)}))
    )
    assert_close(load(old).predict({"x": x})["y"], runtime(new, {"x": x})["y"])


@pytest.mark.parametrize(
    "nodes",
    [
        [node("Split", "x", "a y", axis=-1, split=[2, 7])],
        [constant("at", -2), node("SplitToSequence", "x", "s", axis=1, keepdims=0), node("SequenceAt", "s at")],
        [constant("at", 2), constant("n", 4), node("SplitToSequence", "x n", "s", axis=2), node("SequenceAt", "s at")],
        [
            constant("at", 1),
            constant("n", [1, 3]),
            node("SplitToSequence", "x n", "s", axis=1),
            node("SequenceAt", "s at"),
        ],
    ],
)
def test_splitting(nodes):
    proto = model_of(nodes, {"x": list(ROWS)}, opset=11)
    assert_agrees(load(proto), proto, {"x": noise(*ROWS)})


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.int16])
def test_small_whole_numbers_wrap_around(dtype):
    nodes = [node("Mul", "x x", "square"), node("Add", "square x", "sum"), node("Cast", "sum", to=1)]
    proto = model_of(nodes, {"x": (dtype, ["n"])}, "y sum")
    assert_agrees(load(proto), proto, {"x": np.array([3, 100, np.iinfo(dtype).max - 9, np.iinfo(dtype).max], dtype)})


def test_whole_numbers_are_multiplied_exactly():
    matrix = np.array([[2**24 + 1, 1], [0, 3]])
    model = load(model_of([node("MatMul", "x m")], {"x": (np.int64, [1, 2])}, arrays={"m": matrix}))
    assert model.predict({"x": [[3, 5]]})["y"].tolist() == [[3 * 2**24 + 3, 18]]


def test_a_bound_that_means_no_limit_works_but_other_large_numbers_are_refused():
    inputs = {"x": (np.int64, [3])}
    model = load(model_of([node("Clip", "x low high")], inputs, arrays={"low": 0, "high": LARGEST}))
    assert model.predict({"x": [-4, 5, 2**31 - 1]})["y"].tolist() == [0, 5, 2**31 - 1]
    for large in (2**40, LARGEST):
        with pytest.raises(ModelFileError, match=f"the Add that gives 'y'.*{large}.*32 bits"):
            load(model_of([node("Add", "x large")], inputs, arrays={"large": large}))


def test_dropout_that_the_file_switches_on_drops_and_scales():
    arrays = {"ratio": np.float32(0.25), "on": True}
    model = load(model_of([node("Dropout", "x ratio on", "y kept")], {"x": ["n", 1000]}, "y kept", arrays))
    first, second = (model.forward({"x": np.ones((2, 1000))}) for _ in range(2))
    assert 0.7 < first["kept"].mean() < 0.8
    assert_close(first["y"], first["kept"] / 0.75)
    assert (first["kept"] != second["kept"]).any()


@pytest.mark.parametrize("scale", [0.3, 0.6, 1.2, 1.7])
@pytest.mark.parametrize(("coordinates", "rounding"), [("asymmetric", "floor"), ("half_pixel", "round_prefer_ceil")])
def test_nearest_pixels_for_a_scale_that_float32_cannot_hold(scale, coordinates, rounding):
    resize = node("Resize", "x - scales", coordinate_transformation_mode=coordinates, nearest_mode=rounding)
    proto = model_of([resize], {"x": [1, 1, 20, 23]}, arrays={"scales": floats(1, 1, scale, scale)})
    assert_agrees(load(proto), proto, {"x": noise(1, 1, 20, 23)})


@pytest.mark.parametrize(
    ("operator", "attributes"),
    [("ReduceL2", {"axes": [2]}), ("LpPool", {"kernel_shape": [3]}), ("GlobalLpPool", {"p": 3})],
)
def test_a_norm_of_zero_adds_nothing_to_the_gradient(operator, attributes):
    nodes = [node("Mul", "x gain", "a"), node(operator, "a", **attributes)]
    model = load(model_of(nodes, {"x": [1, 2, 3]}, arrays={"gain": floats(2)}))
    y = model.forward({"x": [[[0, 0, 0], [1, -2, 3]]]})["y"]
    model.backward({"y": np.ones_like(y)})
    assert_close(model.gradients["gain"], y.sum().reshape(1) / 2)
