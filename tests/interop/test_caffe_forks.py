"""Caffe's files as its forks, its converters and model collections have them."""

import cv2
import numpy as np
import pytest

import flowlayers as fl
from flowlayers.errors import Error, SettingError
from flowlayers.wire import caffe_text, singa_text
from flowlayers.wire.text import word
from tests.interop.writing import CPU, classify, close, conv, data, dense, given, layer, noise, solver, write

X = noise(2, 4, 5, 7)
FIXED = 'base_lr: 0.01 lr_policy: "fixed"'


def load(*layers):
    return fl.interop.load(write("net.prototxt", given(1, 4, 5, 7), *layers), **CPU)


def output(*layers):
    return load(*layers).predict({"data": X})["y"]


@pytest.mark.parametrize(
    ("number", "expected"), [(0, X * np.tanh(X)), (1, X + np.tanh(X)), (2, np.fmax(X, np.tanh(X)))]
)
def test_eltwise_takes_its_operation_by_caffes_number(number, expected, folder):
    eltwise = layer("y", "Eltwise", "data t", more=f"eltwise_param {{ operation: {number} }}")
    close(output(layer("t", "TanH", "data"), eltwise), expected)


def test_v1_layer_types_go_by_number_beside_those_that_go_by_name(folder):
    model = fl.interop.load(
        write(
            "net.prototxt",
            'input: "data" input_dim: [1, 4, 5, 7]',
            'layers { name: "a" type: SIGMOID bottom: "data" top: "a" }',
            'layers { name: "b" type: 23 bottom: "a" top: "b" }',
            'layers { name: "y" type: 25 bottom: "b" bottom: "a" top: "y" }',
        ),
        **CPU,
    )
    sigmoid = 1 / (1 + np.exp(-X))
    close(model.predict({"data": X})["y"], np.tanh(sigmoid) + sigmoid)
    with pytest.raises(SettingError, match="BNLL is not supported"):
        fl.interop.load(write("old.prototxt", "layers { type: RELU } layers { type: 2 }"))


@pytest.mark.parametrize(
    ("schema", "root", "field", "names"),
    [
        (caffe_text.SCHEMA, "solver", "snapshot_format", {0: "HDF5", 1: "BINARYPROTO", None: "BINARYPROTO"}),
        (caffe_text.SCHEMA, "eltwise_param", "operation", {None: "SUM"}),
        (singa_text.SCHEMA, "train_one_batch", "alg", {1: "kBP", 2: "kCD", None: "kBP"}),
        (singa_text.SCHEMA, "updater", "type", {1: "kSGD", 2: "kAdaGrad", 4: "kNesterov"}),
        (singa_text.SCHEMA, "learning_rate", "type", {1: "kInverseT", 5: "kStep"}),
        (singa_text.SCHEMA, "init", "type", {4: "kGaussianSqrtFanIn", 6: "kUniformSqrtFanInOut"}),
        (singa_text.SCHEMA, "layer", "type", {1: "kConvolution", 9: "kReLU"}),
    ],
)
def test_enums_have_the_numbers_and_the_defaults_of_their_format(schema, root, field, names):
    for number, name in names.items():
        assert word(schema.parse("" if number is None else f"{field}: {number}", root)[0], field) == name


def test_a_number_with_no_one_meaning_is_refused(folder):
    with pytest.raises(SettingError, match=r"job\.conf:1:\d+: .*no value with number 1.*Write the value's name"):
        fl.interop.load(write("job.conf", "neuralnet { layer { exclude: 1 } }"))


@pytest.mark.parametrize(
    ("field", "size"),
    [
        ("ceil_mode: false", (2, 3)),
        ("ceil_mode: true", (3, 4)),
        ("torch_pooling: true", (2, 3)),
        ("torch_pooling: false", (3, 4)),
        ("round_mode: 1 ceil_mode: false", (2, 3)),
    ],
)
def test_pooling_rounds_as_a_fork_says(field, size, folder):
    pooled = output(layer("y", "Pooling", "data", more=f"pooling_param {{ kernel_size: 2 stride: 2 {field} }}"))
    assert pooled.shape[2:] == size
    close(pooled[:, :, :2, :3], X[:, :, :4, :6].reshape(2, 4, 2, 2, 3, 2).max((3, 5)))


@pytest.mark.parametrize(("fork", "stock"), [("hole: 2", "dilation: 2"), ("hole_h: 1 hole_w: 3", "dilation: [1, 3]")])
def test_a_hole_is_a_dilation(fork, stock, folder):
    close(*(output(conv("y", "data", f"kernel_size: 3 {field}")) for field in (fork, stock)), 0)


def test_dropout_that_does_not_scale_in_training_scales_in_tests(folder):
    model = load(layer("y", "Dropout", "data", more="dropout_param { dropout_ratio: 0.25 scale_train: false }"))
    close(model.predict({"data": X})["y"], 0.75 * X)
    dropped = model.forward({"data": X})["y"]
    close(dropped, np.where(dropped == 0, 0, X))
    assert 0.15 < np.mean(dropped == 0) < 0.35


def test_a_layers_own_phase_overrides_the_nets(folder):
    centred = (X - X.mean((0, 2, 3), keepdims=True)) / X.std((0, 2, 3), keepdims=True)
    close(output(layer("y", "BatchNorm", "data", more="phase: TRAIN")), centred)
    close(load(layer("y", "Dropout", "data", more="phase: TEST")).forward({"data": X})["y"], X, 0)


def test_predicting_takes_the_test_phase_whatever_the_nets_state_says(folder):
    phases = [layer("y", kind, "data", more=f"include {{ phase: {k} }}") for k, kind in enumerate(("ReLU", "TanH"))]
    close(output("state { phase: TRAIN }", *phases), np.tanh(X))


def test_the_data_fields_of_forks_are_honoured(folder, records):
    job = fl.interop.load_job(solver(data("phase: TEST", transform="crop_h: 4 crop_w: 3"), classify("data")))
    close(next(iter(job.train.epoch(0)))["data"], records[0][:4, :, 2:6, 2:5], 0)
    shuffled = data().replace("backend:", "shuffle: true backend:")
    assert fl.interop.load_job(solver(shuffled, classify("data"))).train.source.settings.shuffle
    cv2.imwrite("a.png", records[0][0].transpose(1, 2, 0))
    block = f'image_data_param {{ source: "{write("list.txt", "a.png 0")}" images_in_color: false }}'
    job = fl.interop.load_job(solver(layer("data", "ImageData", "", "data label", block), classify("data")))
    assert job.net.inputs["data"].shape == (1, 8, 7)


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        (
            "Pooling",
            "pooling_param { kernel_size: 2 avg_include_pad: false }",
            "line 2: avg_include_pad is not a known",
        ),
        ("Pooling", "pooling_param { kernel_size: 2 ceil_mode: true round_mode: FLOOR }", "y: .* disagree"),
        ("ReLU", "relu_param { relu6: true }", "relu6 .* may change the result"),
        ("ReLU", "quantization_param { bw_layer_out: 8 }", r"quantization_param \(with bw_layer_out\)"),
        ("ReLU", "include { on_tuesdays: true }", "on_tuesdays"),
        ("PReLU", "blobs { data: 0.5 }", "blobs"),
        ("BatchNorm", "batch_norm_param { scale_bias: true }", "y: scale_bias"),
        ("Dropout", "dropout_param { sample_weights_test: true }", "y: sample_weights_test"),
        ("Dropout", "phase: TRAIN", "y: has phase: TRAIN"),
        ("Convolution", "convolution_param { num_output: 1 kernel_size: 1 relu: true }", "y: relu"),
        ("Convolution", "convolution_param { num_output: 1 kernel_size: 1 hole: 2 dilation: 2 }", "only one of"),
    ],
)
def test_any_other_field_that_may_change_the_result_is_refused(kind, settings, message, folder):
    with pytest.raises(Error, match=rf"(?s)net\.prototxt: .*{message}"):
        load(layer("y", kind, "data", more=settings))


def test_a_forks_training_rule_is_refused_but_does_not_stop_predicting(folder):
    with pytest.raises(SettingError, match=r"(?s)solver\.prototxt: .*rampup_interval.*min_lr"):
        fl.interop.load_job(solver(data(), classify("data"), more=FIXED + " rampup_interval: 5 min_lr: 0.001"))
    jittered = data("include { phase: TRAIN }", transform="distort_param { hue_prob: 0.5 }")
    scores = dense("y", "data", more="param { sparsity: 0.5 }")
    with pytest.raises(SettingError, match=r"(?s)net\.prototxt: .*distort_param.*sparsity"):
        fl.interop.load_job(solver(jittered, data("include { phase: TEST }"), scores, classify("y")))
    assert "y.weight" in fl.interop.load("net.prototxt", **CPU).parameters


def test_a_forks_transform_is_refused_in_the_training_layer_that_describes_the_input(folder, records):
    resized = data("include { phase: TRAIN }", transform="resize_param { height: 4 width: 4 }")
    with pytest.raises(SettingError, match=r"resize_param .* may change the result"):
        fl.interop.load(write("net.prototxt", resized, dense("y", "data")), **CPU)


def test_fields_that_change_nothing_are_let_through(folder, caplog):
    settings = "kernel_size: 3 relu: false engine: MKLDNN cudnn_convolution_algo_seeker: FINDEX"
    close(output(conv("y", "data", settings, "forward_type: FLOAT")), output(conv("y", "data")), 0)
    assert "ignoring cudnn_convolution_algo_seeker" in caplog.text and "ignoring forward_type" in caplog.text


def test_a_net_that_ends_in_silence_gives_what_was_silenced(folder):
    doubled = layer("y", "Power", "data", more="power_param { scale: 2 }")
    others = layer("relu", "ReLU", "y", "y"), layer("other", "TanH", "data", "t"), layer("hush", "Silence", "y t", "")
    outputs = load(doubled, *others).predict({"data": X})
    assert list(outputs) == ["y", "t"]
    close(outputs["y"], np.maximum(2 * X, 0))
    close(outputs["t"], np.tanh(X))
    with pytest.raises(Error, match=r"net\.prototxt: .*Silence"):
        load(layer("hush", "Silence", "data", ""))


def test_wiring_errors_name_the_file_that_holds_the_layer(folder):
    with pytest.raises(Error, match=r"^net\.prototxt: r: reads 'nothing'"):
        load(layer("r", "ReLU", "nothing"))
    with pytest.raises(Error, match=r"^net\.prototxt: c: .*leaves no output"):
        fl.interop.load_job(solver(data(), conv("c", "data", "kernel_size: 9"), classify("c")))
    with pytest.raises(Error, match=r"^job\.conf: r: reads 'nothing'"):
        fl.interop.load(write("job.conf", 'neuralnet { layer { name: "r" type: kReLU srclayers: "nothing" } }'))
