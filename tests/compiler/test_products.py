"""Products at sizes that reach the CPU's blocking, threading and split sums, which the layer tests do not."""

import functools
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import flowlayers as fl
from flowlayers import layers
from flowlayers.backends.opening import open_device
from flowlayers.compiler import decompose, winograd
from flowlayers.layers.convolution import windows_of
from flowlayers.tensor.image_ops import Convolution, TransposedConvolution, WeightGradient, Windows
from flowlayers.testing import arrays
from tests.compiler.numpy_device import NumpyDevice
from tests.compiler.running import run
from tests.layers import references

THREADS = st.integers(1, 5)


def assert_close(actual, expected, share=1e-5):
    np.testing.assert_allclose(actual, expected, atol=share * max(1, np.abs(expected).max()), rtol=0, equal_nan=False)


@settings(max_examples=120)
@given(st.data(), THREADS, st.booleans(), st.booleans())
def test_matrix_products(data, threads, transposed, with_bias):
    rows, depth = (data.draw(st.integers(1, 30) | st.sampled_from([321, 700, 2500])) for _ in range(2))
    columns = data.draw(st.integers(1, 70) | st.sampled_from([128, 137, 300]))
    a, b, bias = (data.draw(arrays(shape)) for shape in ((rows, depth), (depth, columns), (columns,)))

    def multiply(a, b, bias):
        product = a @ (b.T if transposed else b)
        return product + bias if with_bias else product

    actual = run(multiply, a, b.T if transposed else b, bias, threads=threads)
    assert_close(actual, a.astype(np.float64) @ b + bias * with_bias)


@settings(max_examples=60)
@given(st.data(), THREADS)
def test_convolution_and_both_gradients(data, threads):
    """By the direct algorithms. Winograd's rounds more, and has its own test."""
    device = open_device("cpu", threads)
    device.suits_winograd = False
    check_convolution(data, device=device)


@pytest.mark.parametrize(("device", "examples"), [("numpy", 150), ("cpu", 60), ("cuda", 2)])
def test_depthwise_convolution_and_both_gradients(device, examples):
    @settings(max_examples=examples)
    @given(st.data())
    def check(data):
        channels, kernel = data.draw(st.sampled_from([19, 2, 8, 45])), data.draw(st.sampled_from([3, 7, (2, 5), 1]))
        stride, dilation, pad = (data.draw(st.tuples(*[st.integers(least, 3)] * 2)) for least in (1, 1, 0))
        layer = layers.Convolution(channels, kernel, stride, pad, dilation, channels)
        least = (max(1, extent - 2 * width) for extent, width in zip(windows_of(layer).extent, pad, strict=True))
        size = (side + data.draw(st.integers(0, 7)) for side in least)
        x = data.draw(arrays((data.draw(st.sampled_from([3, 1])), channels, *size)))
        weight, bias = (data.draw(arrays(slot.shape)) for slot in layer.slots(x.shape).values())
        dy = data.draw(arrays(layer.shape(x.shape)))
        on = NumpyDevice(vectorises_stacks=data.draw(st.booleans())) if device == "numpy" else device
        y, dx, dweight = run(functools.partial(all_three, layer), x, weight, dy, bias, device=on)
        x, weight, dy = (each.astype(np.float64) for each in (x, weight, dy))
        assert_close(y, references.convolution(layer, x, weight, bias))
        assert_close(dweight, np.einsum("ngchwij,nghw->gcij", references.windows(layer, x), dy))
        assert_close(dx, TransposedConvolution(windows_of(layer), x.shape[2:]).evaluate(dy, weight))

    check()


def all_three(layer, x, weight, dy, *bias):
    """The result, and the gradients of the input and of the weight."""
    windows, seen = windows_of(layer), x + x - x
    dx = dy.apply(TransposedConvolution(windows, x.shape[2:]), weight)
    return seen.apply(Convolution(windows), weight, *bias), dx, seen.apply(WeightGradient(windows), dy)


def check_convolution(data, **device):
    def draw(*choices):
        return data.draw(st.sampled_from(choices))

    kernel, stride, dilation, groups = draw(3, 1, 2, 5), draw(1, 1, 2, 3), draw(1, 1, 2), draw(1, 1, 2)
    channels, filters = groups * draw(1, 3, 20, 45), groups * draw(4, 20, 50, 70)
    layer = layers.Convolution(filters, kernel, stride, draw(0, kernel // 2, kernel), dilation, groups)
    x = data.draw(arrays((draw(1, 3, 7), channels, draw(9, 14), draw(9, 20))))
    weight = data.draw(arrays((filters, channels // groups, kernel, kernel)))
    dy = data.draw(arrays(layer.shape(x.shape)))
    y, dx, dweight = run(functools.partial(all_three, layer), x, weight, dy, **device)
    x, weight, dy = (each.astype(np.float64) for each in (x, weight, dy))
    assert_close(y, references.convolution(layer, x, weight))
    by_group = dy.reshape(len(x), groups, -1, *dy.shape[2:])
    expected = np.einsum("ngchwij,ngfhw->gfcij", references.windows(layer, x), by_group, optimize=True)
    assert_close(dweight, expected.reshape(weight.shape))
    spread = references.deconvolution(layers.Deconvolution(channels, kernel, stride, 0, dilation, groups), dy, weight)
    spread = np.pad(spread, [(0, 0), (0, 0), (0, stride), (0, stride)])[:, :, layer.pad :, layer.pad :]
    assert_close(dx, spread[:, :, : x.shape[2], : x.shape[3]])


@settings(max_examples=40)
@given(st.data(), THREADS, st.sampled_from([3, 3, 5, 4]))
def test_winograd_agrees_with_the_direct_sum(data, threads, kernel):
    """Forced, so that it also meets sizes at which it would not be chosen."""
    images, channels, filters = (data.draw(st.sampled_from(each)) for each in ((1, 2, 3, 29), (2, 8, 27), (3, 16, 33)))
    pad = data.draw(st.tuples(*[st.integers(0, kernel)] * 2))
    layer = layers.Convolution(filters, kernel, pad=pad)
    x = data.draw(arrays((images, channels, *data.draw(st.tuples(*[st.integers(kernel, 19)] * 2)))))
    weight, bias, dy = (
        data.draw(arrays(s)) for s in ((filters, channels, kernel, kernel), (filters,), layer.shape(x.shape))
    )

    device = open_device("cpu", threads)
    device.max_padding_overhead = data.draw(st.sampled_from([0, 0, 100]))  # These choose between the input's two ways.
    chunks = mock.patch.multiple(winograd, KEPT_FLOATS=data.draw(st.sampled_from([2**10, 2**20])), CHUNK_TILES=8)
    with mock.patch.object(decompose._Convolutions, "_winograd_pays", return_value=True), chunks:
        y, dx, dweight = run(functools.partial(all_three, layer), x, weight, dy, bias, device=device)
    x = x.astype(np.float64)
    assert_close(dx, references.deconvolution(layers.Deconvolution(channels, kernel, pad=pad), dy, weight), 2e-5)
    assert_close(y, references.convolution(layer, x, weight, bias), 2e-5)
    assert_close(dweight, np.einsum("ngchwij,nfhw->fcij", references.windows(layer, x), dy, optimize=True), 2e-5)


def test_a_wide_residual_block_takes_winograd_and_matches_the_direct_path():
    x = layers.Convolution(40, 1)(fl.Input("x", (3, 13, 10)))
    y = layers.Convolution(40, 3, pad=1)(layers.Tanh()(layers.BatchNorm()(layers.Convolution(48, 3, pad=1)(x))))
    net = fl.Net(layers.EuclideanLoss(scale=0.01)(layers.Add(name="sum")(x, y), fl.Input("target", (40, 13, 10))))
    random = np.random.default_rng(0)
    batch = {"x": random.normal(size=(9, 3, 13, 10)), "target": random.normal(size=(9, 40, 13, 10))}
    fast, direct = fl.Model(net, device="cpu"), fl.Model(net, device="cpu", fuse=False)
    direct.device.suits_winograd = False
    for model in (fast, direct):
        model.forward(batch)
        model.backward()
    for name, gradient in direct.gradients.items():
        assert_close(fast.gradients[name], gradient)
    assert_close(fast.predict(batch)["sum"], direct.predict(batch)["sum"])
    work = [model.profile(batch, repeats=1).layers["convolution2"].flops for model in (fast, direct)]
    assert work[0] < 0.6 * work[1]


def test_threads_give_the_same_bits_each_time():
    random = np.random.default_rng(0)
    dy, weight = random.normal(size=(9, 30, 8, 8)), random.normal(size=(30, 20, 5, 5))

    def gradient(dy, weight):
        return dy.apply(TransposedConvolution(Windows((5, 5)), (12, 12)), weight)

    assert len({run(gradient, dy, weight, threads=4).tobytes() for _ in range(10)}) == 1
