"""Model descriptions with random edits. Each gives a model that works, or one of our errors, in little memory.

FLOWLAYERS_FUZZ_EXAMPLES=2500 runs them at length.
"""

import contextlib
import json
import math
import os
import re
import resource
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import event, given, settings
from hypothesis import strategies as st

import flowlayers as fl
from flowlayers.compiler.device import MetaDevice
from flowlayers.errors import Error
from flowlayers.model.description import describe
from flowlayers.model.preprocessing import needs_preparing, prepare_pixels
from flowlayers.net.algorithms import Algorithm
from flowlayers.net.plan import Plan, Request
from flowlayers.net.store import Store
from tests.interop import test_singa as singa
from tests.interop.writing import CPU, conv, dense, layer, noise, randomised
from tests.interop.writing import given as input_layer

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="the cap on memory needs Linux"),
    pytest.mark.filterwarnings("ignore:(overflow|invalid value) encountered"),
]

L = fl.layers
at_length = settings(max_examples=int(os.environ.get("FLOWLAYERS_FUZZ_EXAMPLES", 60)))
MOST_BYTES, MOST_CPU_SECONDS = 256 * 2**20, 30  # An edit may need a parser's kernel that is not yet compiled.
NUMBERS = [0, 1, 2, 3, -1, -2, 7, 1000, 65_536, 10**9, 2**31 - 1, 2**31, 2**32 - 1, 2**63, 10**40, 0.5, 1e300, -1e-300]
WORDS = ["", "x", "image", "conv", "global", "max", "mirror", "within", "center", "Split", "Slice", "Pad", "RBM"]
EDITS = st.sampled_from([1, 1, 1, 2, 3])
VALUES = st.recursive(
    st.sampled_from([*NUMBERS, math.inf, math.nan, None, True, False, *WORDS]),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.sampled_from(WORDS), inner, max_size=2),
    max_leaves=5,
)


@contextlib.contextmanager
def within_caps():
    """The block may end in one of our errors, but in no other. Going over the memory cap raises MemoryError."""
    used = 1024 * int(re.search(r"VmData:\s*(\d+)", Path("/proc/self/status").read_text())[1])
    limits = resource.getrlimit(resource.RLIMIT_DATA)
    handler = signal.signal(signal.SIGPROF, lambda *_: pytest.fail("it does not end"))
    resource.setrlimit(resource.RLIMIT_DATA, (used + MOST_BYTES, limits[1]))
    signal.setitimer(signal.ITIMER_PROF, MOST_CPU_SECONDS)
    try:
        yield
        event("accepted")
    except Error:
        event("refused")
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        resource.setrlimit(resource.RLIMIT_DATA, limits)
        signal.signal(signal.SIGPROF, handler)


def check_works(model):
    """Records the net's passes, which runs all the code of its layers but compiles nothing."""
    net, shapes = model.net, model.net.shapes()
    if max(map(math.prod, shapes.values())) > 10_000:  # The cost of a large net is no fault.
        return
    inputs = tuple((name, shapes[name]) for name in net.inputs)
    for request in (Request("test", inputs, net.predictions), Request("train", inputs, reverse="backward")):
        plan = Plan(Store(net, MetaDevice()), request, Algorithm(), fuse=True)
        assert all(view.shape == shapes[name] for name, view in plan.outputs.items())
    for name, source in net.inputs.items():
        pixels = np.zeros((1, *source.shape), np.uint8)
        if needs_preparing(net, model.preprocessing, name, {}, pixels):
            assert prepare_pixels(net, model.preprocessing, name, pixels).shape == pixels.shape


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """The path, the tensors and the header of a model with nearly every kind of setting."""
    x = L.Convolution(4, 3, pad=1, table=((0,), (1, 2), (0, 2), (1,)), name="conv")(fl.Input("image", (3, 6, 6)))
    x = L.Pad((1, 0, 1, 0), "mirror")(L.Upsample(2, "bilinear")(L.LRN(3, region="within")(L.BatchNorm()(x))))
    x = L.Crop(4, (1, 0))(L.Pooling("max", 3, 2, rounding="ceil")(L.FeatureSum(0.5)(L.LRN(3)(x))))
    a, b = L.Slice(points=(2,))(L.Deconvolution(4, 2, groups=2)(L.PReLU()(x)))
    x = L.Concat()(*L.Split()(L.Add((1, 2))(L.Power(2)(a), L.RangeLookup(((0, 1),))(b))))
    x = L.Reshape((0, 4, -1))(L.Scale(bias=True)(L.Dropout(phases=("train",))(L.Tanh()(x))))
    scores = L.InnerProduct(3, name="scores")(L.Flatten()(L.Softmax()(x)))
    model = randomised(fl.Net(L.SoftmaxLoss(ignore_label=9)(scores, fl.Input("label"))))
    source = fl.data.Arrays({"image": np.zeros((1, 3, 8, 8), np.uint8)})
    model.preprocessing = (source | fl.parsers.Image(6, crop="center", mean=noise(3, 8, 8), std=2)).preprocessing()
    model.classes = ["a", "b", "c"]
    check_works(model)  # What is done only on first use is then outside the caps.
    model.save(path := tmp_path_factory.mktemp("fuzz") / "model.safetensors")
    with safetensors.safe_open(path, "numpy") as file:
        return path, dict(model.parameters), file.metadata()["flowlayers"]


def places_in(value):
    """Each (container, key) of nested lists and dicts."""
    for key in list(value) if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places_in(value[key])


@pytest.mark.filterwarnings("ignore:.*the table uses no input channel")
@at_length
@given(st.data())
def test_an_edited_header_with_no_checksum(saved, data):
    path, tensors, header = saved[0].with_name("edited.safetensors"), saved[1], json.loads(saved[2])
    del header["checksum"]
    for _ in range(data.draw(EDITS)):
        places = list(places_in(header))
        container, key = places[data.draw(st.integers(0, len(places) - 1))]
        if data.draw(st.integers(0, 9)) == 0:
            del container[key]
        else:
            container[key] = data.draw(st.sampled_from(NUMBERS) | VALUES)
    safetensors.numpy.save_file(tensors, path, {"flowlayers": json.dumps(header)})
    with within_caps():
        model = fl.load(path, **CPU)
        assert all(np.array_equal(values, tensors[name]) for name, values in model.parameters.items())
        check_works(model)


def damaged(contents, data):
    contents = bytearray(contents)
    for _ in range(data.draw(EDITS)):
        at = data.draw(st.integers(0, len(contents) - 1))
        contents[at] ^= data.draw(st.sampled_from([1, 2, 4, 8, 16, 32, 64, 128, 255]))
    return contents[: data.draw(st.none() | st.none() | st.integers(0, len(contents)))]


@at_length
@given(st.data())
def test_a_model_file_with_damaged_bytes_is_refused_or_is_the_same_model(saved, data):
    (path := saved[0].with_name("damaged.safetensors")).write_bytes(damaged(saved[0].read_bytes(), data))
    with within_caps():
        model, header = fl.load(path, **CPU), json.loads(saved[2])
        if b"checksum" in path.read_bytes():
            np.testing.assert_equal(dict(model.parameters), saved[1])
            assert (describe(model.net), model.preprocessing) == (header["net"], header["preprocessing"])


CAFFE = "\n".join(
    [
        input_layer(1, 2, 6, 6),
        conv("c", "data", "kernel_size: 3 pad: 1 stride: 1 group: 2 hole: 1", "param { lr_mult: 2 name: 'w' }"),
        layer("n", "BatchNorm", "c", "c", "batch_norm_param { eps: 0.1 } include { phase: TEST min_level: 0 }"),
        layer("s", "Scale", "c", "c", "scale_param { axis: 1 num_axes: 1 bias_term: true }"),
        layer("p", "Pooling", "c", more="pooling_param { pool: MAX kernel_size: 2 stride: 2 pad: 0 ceil_mode: true }"),
        layer("l", "LRN", "p", more="lrn_param { local_size: 3 beta: 0.75 norm_region: 1 }"),
        layer("cut", "Slice", "l", "a b", "slice_param { axis: 1 slice_point: 2 }"),
        layer("e", "Eltwise", "a b", more="eltwise_param { operation: 1 coeff: [1, 2] }"),
        layer("w", "Power", "e", more="power_param { power: 2 scale: 1 } loss_weight: 0"),
        layer("r", "Reshape", "w", more="reshape_param { shape { dim: 0 dim: -1 } axis: 0 num_axes: -1 }"),
        layer("d", "Dropout", "r", "r", "dropout_param { dropout_ratio: 0.5 scale_train: false }"),
        dense("ip", "r", settings="axis: 1"),
        layer("prob", "Softmax", "ip"),
        layer("hush", "Silence", "prob", ""),
    ]
)
SINGA = "\n".join(
    [
        "neuralnet {",
        *singa.inputs("scale: 0.01 cropsize: 8"),
        singa.layer("pool", "kPooling", "rgb", "pooling_conf { kernel: 2 stride: 2 pad: 0 pool: MAX } include: kTest"),
        singa.layer("cut", "kSlice", "pool", "slice_conf { slice_dim: 1 } partition_dim: 0"),
        singa.layer("join", "kConcate", "cut cut", "concate_conf { concate_dim: 1 }"),
        singa.layer("norm", "kLRN", "join", "lrn_conf { local_size: 3 }"),
        singa.classify("norm"),
        "}",
    ]
)


@pytest.fixture(scope="module")
def foreign(tmp_path_factory):
    """A folder with each text, and the weights for it."""
    folder = tmp_path_factory.mktemp("foreign")
    for name, text in (("net.prototxt", CAFFE), ("job.conf", SINGA)):
        (folder / name).write_text(text)
        fl.interop.save(fl.interop.load(folder / name, **CPU), (folder / name).with_suffix(".safetensors"))
    fl.interop.save(fl.interop.load(folder / "net.prototxt", **CPU), folder / "net.caffemodel")
    return folder


@pytest.mark.parametrize("name", ["net.prototxt", "job.conf"])
@at_length
@given(data=st.data())
def test_an_edited_text(foreign, name, data):
    tokens = re.findall(r"[\w.+-]+|\"[^\"]*\"|\S", (foreign / name).read_text())
    for _ in range(data.draw(EDITS)):
        pattern = data.draw(st.sampled_from([r"[\d.-]+", r"[\d.-]+", r'".*"', r"[a-zA-Z]\w*", r".*"]))
        alike = [at for at, token in enumerate(tokens) if re.fullmatch(pattern, token)]
        others = ["", *(tokens[at] for at in alike), *(map(str, [*NUMBERS, "inf", "nan"]) if "d" in pattern else ())]
        tokens[data.draw(st.sampled_from(alike))] = data.draw(st.sampled_from(others))
    (path := foreign / f"edited{Path(name).suffix}").write_text(" ".join(tokens))
    with within_caps():
        check_works(fl.interop.load(path, (foreign / name).with_suffix(".safetensors"), **CPU))


@at_length
@given(st.data())
def test_a_caffemodel_with_damaged_bytes(foreign, data):
    (path := foreign / "damaged.caffemodel").write_bytes(damaged((foreign / "net.caffemodel").read_bytes(), data))
    with within_caps():
        model = fl.interop.load(foreign / "net.prototxt", path, **CPU)
        assert model.parameters["ip.weight"].shape == (4, 18)
