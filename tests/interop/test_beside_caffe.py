"""The same files through Caffe itself and through us. These run where FLOWLAYERS_CAFFE_PYTHON is set."""

from pathlib import Path

import cv2
import numpy as np
import pytest

import flowlayers as fl
from flowlayers.interop.caffe.caffemodel import read_caffemodel
from tests.interop.exportable import FOR_CAFFE, net_of
from tests.interop.writing import (
    CPU,
    classify,
    close,
    command,
    conv,
    data,
    dense,
    layer,
    losses,
    noise,
    randomised,
    run,
    solver,
    write,
)

RANDOM = 'filler { type: "uniform" min: 0.5 max: 1.5 }'
PLAIN = 'base_lr: 0.01 momentum: 0.9 weight_decay: 0.01 lr_policy: "fixed"'


def pool(name, bottom, settings):
    return layer(name, "Pooling", bottom, more=f"pooling_param {{ {settings} }}")


NETS = {
    "windows": [
        data(transform="mean_value: [100, 120, 140] scale: 0.01"),
        conv("a", "data", "kernel_h: 3 kernel_w: 2 pad_h: 2 pad_w: 1 stride_h: 1 stride_w: 2"),
        layer("relu", "ReLU", "a", "a", "relu_param { negative_slope: 0.1 }"),
        conv("b", "a", "kernel_size: 3 stride: 2 pad: 1 group: 2", kind="Deconvolution"),
        conv("c", "b", "kernel_size: [2, 3] dilation: 2 pad: 1", "param { lr_mult: 0 } param { decay_mult: 0 }"),
        pool("p", "c", "pool: AVE kernel_h: 3 kernel_w: 2 stride: 2 pad_h: 1 pad_w: 0"),
        layer("n", "LRN", "p", more="lrn_param { norm_region: WITHIN_CHANNEL local_size: 3 k: 2 }"),
        pool("q", "n", "kernel_size: 3 stride: 2 pad: 1"),
        layer("prelu", "PReLU", "q", "q", "prelu_param { channel_shared: true }"),
        pool("g", "q", "pool: AVE global_pooling: true"),
        classify("g"),
    ],
    "scales": [
        data(),
        conv("a", "data"),
        layer("bn", "BatchNorm", "a", "a", "batch_norm_param { moving_average_fraction: 0.7 eps: 0.01 }"),
        layer("s", "Scale", "a", more=f"scale_param {{ axis: 2 num_axes: -1 bias_term: true {RANDOM} }}"),
        layer("one", "Scale", "s", more="scale_param { num_axes: 0 }"),
        layer("b", "Bias", "one", more=f"bias_param {{ num_axes: 2 {RANDOM} }}"),
        dense("gate", "a"),
        layer("sigmoid", "Sigmoid", "gate", "gate"),
        layer("gated", "Scale", "b gate", more="scale_param { axis: 0 }"),
        layer("shifted", "Bias", "gated gate", more="bias_param { axis: 0 }"),
        classify("shifted"),
    ],
    "wiring": [
        data(),
        conv("a", "data"),
        layer("split", "Split", "a", "x y"),
        layer("cut", "Slice", "x", "x0 x1 x2", "slice_param { axis: 2 slice_point: [2, 4] }"),
        layer("hush", "Silence", "x2", ""),
        layer("tanh", "TanH", "x0"),
        layer("max", "Eltwise", "tanh x1", more="eltwise_param { operation: MAX }"),
        layer("prod", "Eltwise", "max x1 x0", more="eltwise_param { operation: PROD }"),
        layer("sum", "Eltwise", "prod x0", more="eltwise_param { coeff: [0.5, -2] }"),
        layer("power", "Power", "y", more="power_param { power: 2 scale: 0.5 shift: 0.1 }"),
        layer("cat", "Concat", "sum power", more="concat_param { axis: -2 }"),
        layer("shape", "Reshape", "cat", more="reshape_param { axis: 1 num_axes: 1 shape { dim: [2, -1] } }"),
        layer("apart", "TanH", "shape"),  # Caffe loses the gradient where a Flatten follows a Reshape directly.
        layer("flat", "Flatten", "apart", more="flatten_param { axis: 2 end_axis: 3 }"),
        dense("rows", "flat", 3, settings="axis: 2 transpose: true"),
        layer("soft", "Softmax", "rows", more="softmax_param { axis: 2 }"),
        classify("soft"),
    ],
    "losses": [
        data(),
        dense("a", "data", more='param { name: "w" } param { name: "b" }'),
        layer("half", "Power", "data", more="power_param { power: 2 scale: 0.3 }"),
        dense("b", "half", more='param { name: "w" lr_mult: 0.5 } param { lr_mult: 2 }'),
        layer("same", "Threshold", "label", more="threshold_param { threshold: 1.5 }"),
        layer("pairs", "ContrastiveLoss", "a b same", more="contrastive_loss_param { margin: 4 } loss_weight: 0.3"),
        layer("old", "ContrastiveLoss", "a b same", more="contrastive_loss_param { margin: 9 legacy_version: true }"),
        layer("l2", "EuclideanLoss", "a b", more="loss_weight: 0.2 propagate_down: [true, false]"),
        layer("bits", "Threshold", "half", more="threshold_param { threshold: 0.2 }"),
        dense("decoded", "a", 168),
        layer("cross", "SigmoidCrossEntropyLoss", "decoded bits", more="loss_weight: 0.01"),
        layer("any", "TanH", "b", more="loss_weight: 0.05"),
        layer("full", "SoftmaxWithLoss", "b label", more="loss_param { ignore_label: 1 normalization: FULL }"),
        classify("a", "loss_param { ignore_label: 2 }"),
    ],
    "phases": [
        data("include { phase: TRAIN }", transform='mean_file: "mean.binaryproto" scale: 0.01'),
        data("include { phase: TEST }", transform="crop_size: 5"),
        data(batch=4, source="labels", tops="target"),
        conv("a", "data"),
        layer("tanh", "TanH", "a", "a", "include { phase: TRAIN }"),
        layer("off", "ReLU", "a", "a", 'include { stage: "never" }'),
        layer("bn", "BatchNorm", "a", more="include { phase: TRAIN } batch_norm_param { use_global_stats: false }"),
        layer("bn", "BatchNorm", "a", more="include { phase: TEST } batch_norm_param { use_global_stats: true }"),
        pool("g", "bn", "global_pooling: true"),
        layer("fit", "EuclideanLoss", "g target"),
        classify("g"),
    ],
}
SOLVERS = {
    "clipped": 'base_lr: 0.1 momentum: 0.5 iter_size: 3 clip_gradients: 2 lr_policy: "multistep" gamma: 0.5 '
    'stepvalue: [1, 3] weight_decay: 0.01 regularization_type: "L1"',
    "sigmoid": 'solver_type: NESTEROV base_lr: 0.01 momentum: 0.9 lr_policy: "sigmoid" gamma: -0.7 stepsize: 2',
    "adam": 'type: "Adam" base_lr: 0.002 momentum: 0.8 momentum2: 0.9 delta: 1e-4 weight_decay: 0.1 lr_policy: "fixed"',
}


def follow(caffe, path, compare_losses=True):
    expected = caffe("train", path, "5")
    _, lines = run(path, weights="initial.caffemodel")
    if compare_losses:
        close(losses(lines), expected)
    ours, theirs = (read_caffemodel(Path(name)) for name in ("run/solver_iter_5.caffemodel", "final.caffemodel"))
    assert ours.keys() == theirs.keys()
    for name, blobs in theirs.items():
        for number, blob in blobs.items():
            close(ours[name][number], blob)


@pytest.mark.parametrize("name", NETS)
def test_a_net_trains_as_in_caffe(name, caffe, folder):
    fl.data.write_lmdb("labels", [{"image": 100 * row, "label": 0} for row in noise(7, 4, 1, 1)])
    follow(caffe, solver(*NETS[name], more=PLAIN, steps=5))


@pytest.mark.parametrize("name", SOLVERS)
def test_a_solver_trains_as_in_caffe(name, caffe, folder):
    follow(caffe, solver(data(), conv("a", "data"), classify("a"), more=SOLVERS[name], steps=5), name != "clipped")


@pytest.mark.parametrize("source", ["list", "grey list", "encoded"])
def test_image_files_are_read_as_in_caffe(source, caffe, folder, records):
    for number, image in enumerate(records[0]):
        cv2.imwrite(f"{number}.png", image.transpose(1, 2, 0) if source != "grey list" else image[0])
    write("list.txt", *(f"{number}.png {label}" for number, label in enumerate(records[1])))
    fl.data.write_lmdb("encoded", fl.data.Folder("list.txt"))
    block = f'source: "list.txt" batch_size: 4 new_height: 6 new_width: 9 is_color: {source == "list"}'
    files = layer(
        "data", "ImageData", "", "data label", f"image_data_param {{ {block} }} transform_param {{ scale: 0.01 }}"
    )
    follow(caffe, solver(data(source="encoded") if source == "encoded" else files, classify("data"), steps=5))


@pytest.mark.parametrize("suffix", [".caffemodel", ".caffemodel.h5"])
def test_caffe_loads_a_model_that_we_trained_and_gives_our_outputs(suffix, caffe, folder):
    path = solver(*NETS["scales"], more=PLAIN, steps=6)
    assert command("train", path, "--out", "run").exit_code == 0
    assert command("convert", "run", f"ours{suffix}").exit_code == 0
    np.savez("inputs.npz", data=noise(3, 3, 8, 7))
    ours = fl.load("run", **CPU).predict(np.load("inputs.npz"))
    close(caffe("predict", "ours.prototxt", f"ours{suffix}", "inputs.npz")["scores"], ours["scores"])


def test_caffe_gives_our_outputs_for_every_layer_that_it_can_hold(caffe, folder):
    model = randomised(net_of(FOR_CAFFE))
    fl.interop.save(model, "all.prototxt")
    np.savez("inputs.npz", image=noise(3, 4, 7, 6))
    theirs = caffe("predict", "all.prototxt", "all.caffemodel", "inputs.npz")
    for name, values in model.predict(np.load("inputs.npz")).items():
        close(theirs[name], values)
