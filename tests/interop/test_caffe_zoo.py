"""The layers of segmenters, detectors and mobile nets, from Caffe and its forks."""

import cv2
import numpy as np
import pytest

import flowlayers as fl
from flowlayers.errors import NetError
from flowlayers.layers.detection import DetectionOutput
from tests.interop.writing import CPU, close, conv, given, layer, noise, randomised, write
from tests.layers.caffe_cases import detector_inputs
from tests.layers.caffe_references import detection_output

X = noise(1, 4, 7, 9)
SEGNET_POOL = layer("pool", "Pooling", "data", "pool mask", "pooling_param { kernel_size: 2 stride: 2 }")
SMALL = layer("small", "Pooling", "data", more="pooling_param { pool: AVE kernel_size: 3 stride: 2 }")


def one(kind, block="", bottoms="data"):
    return layer("y", kind, bottoms, more=block)


def opened(*layers):
    return fl.interop.load(write("net.prototxt", given(*X.shape), *layers), **CPU)


def output(*layers):
    return opened(*layers).predict({"data": X})["y"]


def ssd(settings="code_type: CENTER_SIZE"):
    """Two heads, as SSD's deploy files wire them."""
    layers = [layer("norm", "Normalize", "data", more="norm_param { across_spatial: false channel_shared: false }")]
    priors = {
        "norm": (
            4,
            "min_size: 2 max_size: 4 aspect_ratio: 2 step_h: 1 step_w: 1.1 clip: false",
        ),  # OpenCV clips by default.
        "small": (2, "min_size: 5 aspect_ratio: 3 flip: false clip: true"),
    }
    for source, (count, block) in priors.items():
        for head, size in (("loc", 4), ("conf", 3)):
            name, filters = f"{source}_{head}", f"convolution_param {{ num_output: {count * size} kernel_size: 1 }}"
            layers.append(layer(name, "Convolution", source, more=filters))
            layers.append(layer(f"{name}_perm", "Permute", name, more="permute_param { order: [0, 2, 3, 1] }"))
            layers.append(layer(f"{name}_flat", "Flatten", f"{name}_perm"))
        block = f"prior_box_param {{ {block} variance: [0.1, 0.1, 0.2, 0.2] }}"
        layers.append(layer(f"{source}_priors", "PriorBox", f"{source} data", more=block))
    block = f"num_classes: 3 nms_param {{ nms_threshold: 0.45 top_k: 20 }} keep_top_k: 25 {settings}"
    block += " share_location: true background_label_id: 0"
    return [
        SMALL,
        *layers,
        *(layer(head, "Concat", f"norm_{head}_flat small_{head}_flat") for head in ("loc", "conf")),
        layer("priors", "Concat", "norm_priors small_priors", more="concat_param { axis: 2 }"),
        layer("rows", "Reshape", "conf", more="reshape_param { shape { dim: [0, -1, 3] } }"),
        layer("soft", "Softmax", "rows", more="softmax_param { axis: 2 }"),
        layer("flat", "Flatten", "soft"),
        one("DetectionOutput", f"detection_output_param {{ {block} confidence_threshold: 0.1 }}", "loc flat priors"),
    ]


def test_layers_that_move_values(folder):
    close(output(one("Permute", "permute_param { order: [0, 3] }")), X.transpose(0, 3, 1, 2), 0)
    close(output(one("ShuffleChannel", "shuffle_channel_param { group: 2 }")), X[:, [0, 2, 1, 3]], 0)
    close(output(one("Upsample", "upsample_param { scale: 3 }")), X.repeat(3, 2).repeat(3, 3), 0)
    close(output(SMALL, one("Crop", "crop_param { offset: [1, 4] }", "data small")), X[..., 1:4, 4:8], 0)
    close(output(SMALL, one("Crop", "crop_param { axis: -1 }", "data small")), X[..., :4], 0)
    close(output(one("Interp", "interp_param { shrink_factor: 2 pad_beg: -2 }")), X[..., 2::2, 2::2])
    close(output(one("Interp", "interp_param { zoom_factor: 3 }"))[..., ::3, ::3], X)
    close(output(one("ArgMax", "argmax_param { axis: 1 }")), X.argmax(1, keepdims=True), 0)
    close(output(one("ArgMax", "argmax_param { out_max_val: true }")), np.reshape([X.argmax(), X.max()], (1, 2, 1, 1)))


def test_axpy_scales_each_channel_and_adds(folder):
    gate = layer("gate", "Pooling", "data", more="pooling_param { global_pooling: true }")
    y = output(gate, layer("tanh", "TanH", "data"), one("Axpy", bottoms="gate data tanh"))
    close(y, X.max((2, 3), keepdims=True) * X + np.tanh(X))


def test_segnet_puts_each_maximum_back_where_it_came_from(folder):
    y = output(SEGNET_POOL, one("Upsample", "upsample_param { upsample_h: 7 upsample_w: 9 }", "pool mask"))
    padded = np.pad(X, [(0, 0), (0, 0), (0, 1), (0, 1)], constant_values=-np.inf)
    largest = padded.reshape(1, 4, 4, 2, 5, 2).max((3, 5)).repeat(2, 2).repeat(2, 3)[..., :7, :9]
    close(y, np.where(largest == X, X, 0), 0)


def test_depthwise_and_normalize_weights_have_caffes_shapes_and_load(folder):
    layers = [
        layer("norm", "Normalize", "data"),
        one("ConvolutionDepthwise", "convolution_param { kernel_size: 1 bias_term: false }", "norm"),
    ]
    model = randomised(opened(*layers).net)
    fl.interop.save(model, "net.caffemodel")
    factor = model.parameters["norm.weight"] * model.parameters["y.weight"].reshape(4, 1, 1)
    y = fl.interop.load("net.prototxt", "net.caffemodel", **CPU).predict({"data": X})["y"]
    close(y, X / np.linalg.norm(X) * factor, 1e-6)


def test_priors_come_in_ssds_order(folder):
    block = "prior_box_param { min_size: 2.9 max_size: 8 aspect_ratio: [4, 0.25] img_size: 1 step: 1 offset: 0 }"
    boxes, variances = output(one("PriorBox", block, "data data"))[0].reshape(2, -1, 4)
    close(boxes[:5], [[-1, -1, 1, 1], [-2, -2, 2, 2], [-2, -0.5, 2, 0.5], [-0.5, -2, 0.5, 2], [0, -1, 2, 1]])
    close(variances, np.full((7 * 9 * 4, 4), 0.1))


@pytest.mark.parametrize(
    "layer",
    [
        DetectionOutput(3, None, "corner", shared_boxes=False, clip=True, top_k=5),
        DetectionOutput(3, 1, "corner_size", uses_variances=False, overlap=0.1, keep=4),
        DetectionOutput(3, 0, "center_size", threshold=0.3, overlap=0.7, eta=0.8),
        DetectionOutput(3, threshold=2, keep=3),
    ],
)
def test_each_setting_of_the_detector_matches_the_reference(layer):
    batch = dict(zip("abc", detector_inputs(layer, seed=0), strict=True))
    model = fl.Model(fl.Net(layer(*(fl.Input(name, x.shape[1:]) for name, x in batch.items()), name="y")), **CPU)
    close(model.predict(batch)["y"], detection_output(layer, *batch.values()))


def test_a_detector_gives_each_image_its_own_rows_also_from_our_file(folder, caplog):
    saving = 'save_output_param { output_directory: "found" resize_param { prob: 1 } } code_type: CENTER_SIZE'
    model, images = randomised(opened(*ssd(saving)).net), noise(3, 4, 7, 9)
    assert "detections are neither saved nor drawn" in caplog.text
    found = model.predict({"data": images})["y"]
    assert (found.shape, set(found[..., 1].flat)) == ((3, 1, 25, 7), {1, 2})
    model.save("ssd.safetensors")
    close(fl.load("ssd.safetensors", **CPU).predict({"data": images[2:]})["y"], found[2:])


@pytest.mark.skipif(not hasattr(cv2.dnn, "readNetFromCaffe"), reason="OpenCV reads Caffe's nets only up to version 4")
@pytest.mark.parametrize(
    "layers",
    [
        ssd(),
        ssd("code_type: CORNER"),
        [conv("a", "data"), one("Interp", "interp_param { height: 11 width: 4 }", "a")],
        [conv("a", "data"), one("ShuffleChannel", "shuffle_channel_param { group: 2 }", "a")],
        [one("Normalize", "norm_param { across_spatial: false channel_shared: false eps: 0.5 }")],
    ],
)
def test_opencv_gives_our_outputs(layers, folder):
    model = randomised(opened(*layers).net)
    fl.interop.save(model, "net.caffemodel")
    peer = cv2.dnn.readNetFromCaffe("net.prototxt", "net.caffemodel")
    peer.setInput(X)
    theirs = peer.forward()
    if "DetectionOutput" in layers[-1]:  # OpenCV orders the rows by score alone.
        theirs = theirs[:, :, np.argsort(theirs[0, 0, :, 1], kind="stable")]
    close(model.predict({"data": X})["y"], theirs)


def test_caffe_gives_our_crops_and_breaks_ties_as_we_do(caffe, folder):
    blocks = ["top_k: 3", "top_k: 2 out_max_val: true", "axis: 1 top_k: 3", "axis: -1 top_k: 2 out_max_val: true"]
    model = opened(
        layer("relu", "ReLU", "data"),
        conv("a", "data"),
        layer("crop", "Crop", "data a", more="crop_param { axis: 1 offset: [0, 2, 1] }"),
        *(layer(f"top{k}", "ArgMax", "relu", more=f"argmax_param {{ {block} }}") for k, block in enumerate(blocks)),
    )
    fl.interop.save(model, "ours.prototxt")
    np.savez("inputs.npz", data=X)
    for net in ("net.prototxt", "ours.prototxt"):
        theirs = caffe("predict", net, "ours.caffemodel", "inputs.npz")
        for name, values in model.predict({"data": X}).items():
            close(values, theirs[name])


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ([SMALL, one("Crop", "crop_param { offset: 5 }", "data small")], "cannot cut 3x4 at 5"),
        ([one("Interp")], "needs exactly one of a second bottom"),
        ([one("Interp", "interp_param { zoom_factor: 2 pad_end: 1 }")], "can only crop"),
        ([one("Upsample")], "with one bottom, needs a scale"),
        ([one("Upsample", bottoms="data data")], "must be the second top of a MAX Pooling"),
        ([SEGNET_POOL, one("Upsample", bottoms="pool mask")], "gives 8x10, but its mask is for 7x9"),
        ([one("Axpy", bottoms="data data data")], r"expects \(N, C, 1, 1\)"),
        ([one("PriorBox", "prior_box_param { min_size: 3 max_size: 2 }", "data data")], "max_size must exceed"),
        ([part.replace("num_classes: 3", "num_classes: 4") for part in ssd()], "expects 1104 offsets and 1104 scores"),
    ],
)
def test_what_cannot_work_is_refused_with_its_cause(layers, message, folder):
    with pytest.raises(NetError, match=f"y: .*{message}"):
        opened(*layers)
