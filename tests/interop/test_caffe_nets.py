"""The rules of Caffe's nets, on files written here."""

from pathlib import Path

import cv2
import numpy as np
import pytest

import flowlayers as fl
from flowlayers.errors import Error, SettingError
from tests.interop.writing import CPU, classify, close, command, conv, data, dense, given, layer, noise, solver, write

X = noise(2, 4, 5, 6)
SOFT = np.exp(X) / np.exp(X).sum(2, keepdims=True)


def load(*layers):
    return fl.interop.load(write("net.prototxt", *layers), **CPU)


def filled(value):
    return f"filler {{ value: {value} }}"


@pytest.mark.parametrize(
    ("kind", "bottoms", "settings", "expected"),
    [
        ("ReLU", "data", "relu_param { negative_slope: 0.1 }", np.where(X > 0, X, X / 10)),
        ("PReLU", "data", "", np.where(X > 0, X, X / 4)),
        ("TanH", "data", "", np.tanh(X)),
        ("Dropout", "data", "", X),
        ("Threshold", "data", "threshold_param { threshold: 0.5 }", X > 0.5),
        ("Power", "data", "power_param { power: 2 scale: 3 shift: 1 }", (1 + 3 * X) ** 2),
        ("Softmax", "data", "softmax_param { axis: -2 }", SOFT),
        ("Eltwise", "data data", "eltwise_param { coeff: 2 coeff: -0.5 }", 1.5 * X),
        ("Eltwise", "data data", "eltwise_param { operation: PROD }", X * X),
        ("Concat", "data data", "concat_param { concat_dim: 2 }", np.concatenate([X, X], 2)),
        ("Flatten", "data", "flatten_param { axis: 1 end_axis: 2 }", X.reshape(2, 20, 6)),
        ("Reshape", "data", "reshape_param { shape { dim: [0, -1, 3] } }", X.reshape(2, 40, 3)),
        ("Reshape", "data", "reshape_param { shape { dim: [2, 2] } axis: 1 num_axes: 1 }", X.reshape(2, 2, 2, 5, 6)),
        ("Reshape", "data", "reshape_param { shape { dim: 1 } axis: -1 num_axes: 0 }", X[..., None]),
        ("Scale", "data", "", X),
        ("Scale", "data", f"scale_param {{ axis: 2 {filled(2)} bias_term: true bias_{filled(3)} }}", 2 * X + 3),
        ("Scale", "data data", "scale_param { axis: 0 }", X * X),
        ("Bias", "data", f"bias_param {{ num_axes: -1 {filled(3)} }}", X + 3),
        ("Pooling", "data", "pooling_param { pool: AVE global_pooling: true }", X.mean((2, 3), keepdims=True)),
        ("Pooling", "data", "pooling_param { kernel_h: 5 kernel_w: 1 }", X.max(2, keepdims=True)),
    ],
)
def test_a_layer_gives_its_formula_under_the_name_of_its_top(kind, bottoms, settings, expected, folder):
    outputs = load(given(1, 4, 5, 6), layer("named", kind, bottoms, "top", settings)).predict({"data": X})
    assert list(outputs) == ["top"]
    close(outputs["top"], expected)


@pytest.mark.parametrize(
    ("settings", "size"),
    [("", (3, 3)), ("round_mode: FLOOR", (2, 3)), ("pad: 1", (3, 4))],
)
def test_pooling_rounds_up_unless_a_window_would_start_in_the_padding(settings, size, folder):
    net = load(
        given(1, 4, 5, 6),
        layer("p", "Pooling", "data", more=f"pooling_param {{ kernel_size: 2 stride: 2 {settings} }}"),
    ).net
    assert net.shapes()["p"][2:] == size


def test_later_readers_see_what_a_layer_did_in_place_and_earlier_ones_do_not(folder):
    model = load(
        given(1, 4, 5, 6),
        layer("a", "Power", "data", more="power_param { scale: 2 }"),
        layer("before", "TanH", "a"),
        layer("relu", "ReLU", "a", "a"),
        layer("cut", "Slice", "data", "left right"),
        layer("hush", "Silence", "right", ""),
    )
    outputs = model.predict({"data": X})
    assert set(outputs) == {"before", "a", "left"}
    close(outputs["before"], np.tanh(2 * X))
    close(outputs["a"], np.maximum(2 * X, 0))
    close(outputs["left"], X[:, :2])


def test_a_v1_net_is_the_same_as_its_modern_form(folder):
    old = load(
        'input: "data" input_dim: 1 input_dim: 4 input_dim: 5 input_dim: 6',
        'layers { name: "ip" type: INNER_PRODUCT bottom: "data" top: "ip" blobs_lr: 1 blobs_lr: 2 weight_decay: 1',
        'weight_decay: 0 inner_product_param { num_output: 4 weight_filler { type: "xavier" } } }',
        'layers { name: "act" type: TANH bottom: "ip" top: "ip" }',
    )
    bias = old.net.variables["ip.bias"].settings
    assert (bias.rate, bias.decay) == (2, 0)
    close(old.predict({"data": X})["ip"], np.tanh(X.reshape(2, -1) @ old.parameters["ip.weight"].T))


@pytest.mark.parametrize(
    ("filler", "mean", "deviation"),
    [
        ("value: 2", 2, 0),
        ('type: "uniform" min: 1 max: 3', 2, 3**-0.5),
        ('type: "gaussian" mean: 1 std: 2', 1, 2),
        ('type: "gaussian" sparse: 10', 0, (10 / 40) ** 0.5),
        ('type: "xavier"', 0, (1 / 2000) ** 0.5),
        ('type: "xavier" variance_norm: FAN_OUT', 0, (1 / 1000) ** 0.5),
        ('type: "msra" variance_norm: AVERAGE', 0, (2 / 1500) ** 0.5),
        ('type: "positive_unitball"', 1 / 2000, 3**-0.5 / 2000),
    ],
)
def test_fillers_take_their_fans_from_the_blob_even_in_a_deconvolution(filler, mean, deviation, folder):
    block = f"convolution_param {{ num_output: 80 kernel_size: 5 weight_filler {{ {filler} }} }}"
    weight = load(given(1, 40, 1, 1), layer("up", "Deconvolution", "data", more=block)).parameters["up.weight"]
    assert weight.shape == (40, 80, 5, 5)
    assert weight.mean() == pytest.approx(mean, abs=0.02 * deviation)
    assert weight.std() == pytest.approx(deviation, rel=0.02)


def test_the_bilinear_filler_interpolates(folder):
    block = 'convolution_param { num_output: 1 kernel_size: 4 stride: 2 weight_filler { type: "bilinear" } }'
    weight = load(given(1, 1, 2, 2), layer("up", "Deconvolution", "data", more=block)).parameters["up.weight"]
    close(weight[0, 0], np.outer(*[[0.25, 0.75, 0.75, 0.25]] * 2))


def test_crlf_a_bom_comments_and_every_separator_read_as_clean_text(folder):
    clean = load(given(1, 4, 5, 6), conv("c", "data")).predict({"data": X})
    text = "# café\n" + (given(1, 4, 5, 6) + ";\n" + conv("c", "data")).replace('"', "'").replace(" {", ": {")
    Path("windows.prototxt").write_text(text.replace(" top", ",\n top"), "utf-8-sig", newline="\r\n")
    close(fl.interop.load("windows.prototxt", **CPU).predict({"data": X})["c"], clean["c"], 0)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('layer {\n  name: "a"\n  type "ReLU"\n}', r'net\.prototxt:3:3: Expected ":"'),
        ('layer {\n  name: "a\n}', r"net\.prototxt:2:9: .*quote"),
        ('layer {\n  name: "a"\n', r'net\.prototxt:2:9: .*"}" is still missing'),
        ("layer { }\n}", r"net\.prototxt:2:1: Expected the name of a field"),
        ("layer {\n pooling_param { stride: -1 } }", r"net\.prototxt:2:26: .*-1"),
        ("layer {\n pooling_param { pool: MIN } }", r"net\.prototxt:2:24: .*no value named MIN"),
        ('layer {\n name: "a" name: "b" }', r"net\.prototxt:2:\d+: .*multiple"),
        ('layer { type: "Pooling"\n pooling_param { strid: 2 } }', r"net\.prototxt:2:18: .*strid; did you mean stride"),
        ("a {" * 500, "nested too deeply"),
        ("", "holds no layers"),
        ("l\0a\0y\0", "is not UTF-8 text"),
        ('net: "x" base_lr: 1', "is a solver"),
        ("layers { layer { } }", "V0 format"),
    ],
)
def test_bad_text_is_reported_with_its_place(text, message, folder):
    with pytest.raises(SettingError, match=message):
        load(text)


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ([layer("r", "ReLU", "nothing")], "r: reads 'nothing'"),
        ([layer("a", "ReLU", "data", "x"), layer("b", "ReLU", "data", "x")], "b: writes 'x'"),
        ([dense("ip", "data", top="a"), dense("ip", "data", top="b")], "two layers with parameters are named 'ip'"),
        ([layer("r", "ReLU", "data data")], "r: a ReLU layer cannot take 2 bottoms"),
        ([layer("r", "ReLU", "data", "a b")], "r: names 2 tops"),
        ([layer("r", "ReLU", "data", more="param { }")], "r: has 1 param blocks, but 0"),
        ([conv("c", "data", "")], "c: needs a kernel_size"),
        ([conv("c", "data", "kernel_size: 9")], r"c: .*leaves no output.*\(1, 4, 5, 6\)"),
        ([conv("c", "data", "kernel_size: 1 axis: 2")], "c: axis 2 is not supported"),
        ([layer("s", "Scale", "data", more='scale_param { filler { type: "glorot" } }')], "s: .*'glorot'"),
        ([layer("s", "Scale", "data", more='scale_param { filler { type: "uniform" max: inf } }')], "s: .*finite"),
        (
            [dense("a", "data", more='param { name: "w" }'), dense("b", "a", more='param { name: "w" }')],
            r"b: .*\(4, 120\)",
        ),
        (
            [dense(name, "data", more=f'param {{ name: "w" lr_mult: {k} }}') for k, name in enumerate("ab")],
            "another lr_mult",
        ),
        ([layer("r", "ReLU", "data", more="include { } exclude { }")], "both include and exclude"),
    ],
)
def test_a_net_that_cannot_work_names_the_layer(layers, message, folder):
    with pytest.raises(Error, match=message):
        load(given(1, 4, 5, 6), *layers)


def test_unsupported_types_and_leveldbs_are_all_named_in_one_message(folder):
    old = layer("old", "Data", "", "more", 'data_param { source: "pairs" batch_size: 2 }')
    fork = layer("roi", "ROIPooling", "data", more="roi_pooling_param { pooled_h: 6 }")
    done = command("train", solver(data(), old, fork, layer("m", "LSTM", "roi"), layer("n", "LSTM", "m")))
    assert done.exit_code == 1
    for part in ("ROIPooling is not supported (roi)", "LSTM is not supported (m, n)", "pairs is a LevelDB (old)"):
        assert part in done.stderr
    with pytest.raises(SettingError, match=r"(?s)HINGE_LOSS.*MY_FORK"):
        load('layers { name: "a" type: HINGE_LOSS } layers { name: "b" type: MY_FORK }')


def test_stochastic_pooling_is_refused_by_name(folder):
    pool = layer("drawn", "Pooling", "data", more="pooling_param { pool: STOCHASTIC kernel_size: 2 }")
    done = command("train", solver(data(), pool, classify("drawn")))
    assert done.exit_code == 1
    assert "drawn" in done.stderr and "STOCHASTIC pooling is not supported" in done.stderr


def test_fields_that_are_not_acted_on_are_named(folder, caplog):
    relu = layer("r", "ReLU", "data", more="relu_param { engine: CUDNN }\n  sparkle { amount: 2 } dropout_param { }")
    rates = 'base_lr: 0.1 lr_policy: "fixed" gamma: 0.5 debug_info: true average_loss: 7 bananas: 3'
    fl.interop.load_job(solver(data(), relu, classify("r"), more=rates))
    expected = ["net.prototxt:3:3: ignoring sparkle (with amount)", "ignoring bananas", "engine", "r: dropout_param"]
    for part in [*expected, "gamma has no effect", "debug_info has no effect", "average_loss has no effect"]:
        assert part in caplog.text


def test_a_net_whose_data_layers_all_need_a_stage_can_still_predict(folder, caplog):
    model = load(data('include { stage: "held-out" }'), classify("data"))
    assert model.net.inputs["data"].shape == (3, 8, 7)
    assert "the last one describes the input" in caplog.text


def test_a_comment_may_be_in_any_encoding(folder):
    Path("old.prototxt").write_text("# café\n" + given(1, 3) + layer("r", "ReLU", "data"), "latin-1")
    assert fl.interop.load("old.prototxt", **CPU).net.outputs == ("r",)


def test_images_go_in_as_bgr_less_the_mean_and_at_their_own_size_if_the_net_slides(folder, records):
    bgr = records[0][0]
    cv2.imwrite("image.png", bgr.transpose(1, 2, 0))
    write("slides.prototxt", given(1, 3, 4, 4), layer("same", "Power", "data"))
    done = command("predict", "slides.prototxt", "image.png", "--mean", "1,2,3", "--scale", 0.5, "--output", "out.npz")
    assert done.exit_code == 0
    close(np.load("out.npz")["same"][0], (bgr - np.reshape([1, 2, 3], (3, 1, 1))) / 2)

    command("predict", "slides.prototxt", "image.png", "--mean", "mean.binaryproto", "--output", "out.npz")
    close(np.load("out.npz")["same"][0], (bgr - records[0].mean(0))[:, 2:6, 1:5])

    write("fixed.prototxt", given(1, 3, 4, 4), dense("ip", "data"))
    done = command("predict", "fixed.prototxt", "image.png", "--output", "out.npz")
    assert np.load("out.npz")["ip"].shape == (1, 4)
    assert "no weights were given" in done.stderr


def test_an_array_goes_through_whole_where_its_records_depend_on_each_other(folder):
    values = noise(70, 3)
    np.save("many.npy", values)
    write("net.prototxt", 'input: "data"', layer("share", "Softmax", "data", more="softmax_param { axis: 0 }"))
    assert command("predict", "net.prototxt", "many.npy", "--output", "out.npz").exit_code == 0
    close(np.load("out.npz")["share"], np.exp(values) / np.exp(values).sum(0), 1e-6)
