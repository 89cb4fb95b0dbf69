"""Long float32 sums against float64. Equal terms are the hard case, since their rounding errors do not cancel."""

import numpy as np
import pytest

import flowlayers as fl
from flowlayers.compiler.differentiate import pull_back
from flowlayers.errors import NetError
from flowlayers.tensor.graph import Tape
from flowlayers.tensor.tensor import placeholder

L = fl.layers


def model_of(layer, x):
    return fl.Model(fl.Net(layer(fl.Input("x", x.shape[1:]), name="y")), device="cpu", threads=1)


def assert_within(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=0)


@pytest.mark.parametrize("spread", [0, 1])
@pytest.mark.parametrize("kernel", ["global", (700, 350)])
def test_the_average_of_a_large_window(kernel, spread):
    x = 100.1 + spread * np.random.default_rng(0).random((2, 3, 700, 700), np.float32)
    y = model_of(L.Pooling("average", kernel), x).predict({"x": x})["y"]
    assert_within(y, x.reshape(2, 3, 1, 700, y.shape[3], -1).mean((3, 5), np.float64))


def test_windows_of_uneven_length_are_summed_in_runs():
    x = 1 + np.random.default_rng(0).random((1, 2, 11, 12), np.float32)
    y = model_of(L.Pooling("average", 10, stride=4, pad=4), x).predict({"x": x})["y"]
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, [(0, 0), (0, 0), (4, 4), (4, 4)]), (10, 10), (2, 3))
    assert_within(y, windows[:, :, ::4, ::4].mean((4, 5), np.float64))


def test_the_gradient_of_a_large_enlargement():
    x, dy = np.ones((1, 2, 1, 1), np.float32), np.full((1, 2, 600, 600), 0.1, np.float32)
    assert_within(model_of(L.Upsample(600), x).dump({"x": x}, {"y": dy}).gradients["x"], 0.1 * 600**2)


@pytest.mark.parametrize("shape", [(64, 2, 40, 40), (1, 2, 300, 300), (50_000, 2)])
@pytest.mark.parametrize("position", [0, 0.25, 0.5])
def test_batch_norm_keeps_its_variance_wherever_outliers_lie(shape, position):
    x = np.random.default_rng(0).normal(1000, 1, shape).astype(np.float32)
    for image, channel in ((0, 0), (0, 1), (-1, 1)):
        x[(image, channel, *(int(position * side) for side in shape[2:]))] = 1e5
    model, axes = model_of(L.BatchNorm(momentum=1), x), (0, *range(2, x.ndim))
    model.forward({"x": x})
    np.testing.assert_allclose(model.parameters["y.running_var"], x.var(axes, np.float64, ddof=1), rtol=1e-5)
    assert_within(model.parameters["y.running_mean"], x.mean(axes, np.float64))


def test_a_maximum_whose_place_float32_cannot_hold_has_no_gradient():
    with Tape():
        x = placeholder("x", (1, 1, 4097, 4097))
        y = L.Pooling("max", 1, stride=4096).forward(None, x)
        with pytest.raises(NetError, match="at most 16,777,216 pixels"):
            pull_back([y], [y], [x], "backward")


def test_a_window_wider_than_the_channels_costs_no_more_than_they_do():
    x = np.random.default_rng(0).random((1, 3, 2, 2), np.float32)
    y = model_of(L.LRN(10**9 + 1, alpha=1e9 + 1), x).predict({"x": x})["y"]
    assert_within(y, x * (1 + (x * x).sum(1, keepdims=True)) ** -0.75)


def test_any_number_of_elementwise_layers_can_be_chained():
    y = fl.Input("x", (2,))
    for _ in range(1200):
        y = L.Power(shift=1)(y)
    model = fl.Model(fl.Net(L.Identity(name="y")(y)), device="cpu")
    assert model.predict({"x": [[0.0, 5.0]]})["y"].tolist() == [[1200, 1205]]
