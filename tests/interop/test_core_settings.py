"""Settings of the ordinary layers and algorithms that imported jobs rely on."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import flowlayers as fl
from flowlayers import layers as L
from flowlayers.testing import check_layer
from tests.interop.writing import CPU, close, noise


def windows(x):
    return sliding_window_view(x, (3, 3), (2, 3))[:, :, ::2, ::2]


@pytest.mark.parametrize(("axis", "axes", "shape"), [(2, -1, (1, 1, 4, 2)), (-3, 2, (1, 3, 4, 1)), (1, 0, ())])
def test_scale_spans_any_axes(axis, axes, shape, simulator):
    def reference(x, weight, bias):
        return x * weight.reshape(shape) + bias.reshape(shape)

    assert not check_layer(L.Scale(bias=True, axis=axis, axes=axes), noise(2, 3, 4, 2), reference=reference).skipped


def test_pooling_with_shared_ties_is_a_maximum(simulator):
    x = np.random.default_rng(0).permutation(50).reshape(1, 2, 5, 5).astype(np.float32)
    assert not check_layer(L.Pooling("max", 3, 2, ties="all"), x, reference=lambda x: windows(x).max((4, 5))).skipped


def test_stochastic_pooling_draws_in_proportion_and_sends_the_gradient_to_what_it_drew():
    model = fl.Model(fl.Net(L.Pooling("stochastic", 2, name="pool")(fl.Input("x", (1, 2, 2)))), **CPU)
    x = np.tile([[[[0.0, 1], [2, 5]]]], (4000, 1, 1, 1))
    dump = model.dump({"x": x}, {"pool": np.ones((4000, 1, 1, 1))})
    close(dump.gradients["x"], x == dump.values["pool"], 0)
    close(dump.gradients["x"].mean(0), x[0] / 8, 0.03)


def test_stochastic_pooling_is_a_weighted_mean_in_tests():
    model = fl.Model(fl.Net(L.Pooling("stochastic", 2, name="pool")(fl.Input("x", (1, 2, 2)))), **CPU)
    x = np.array([[[[0.0, 1], [2, 5]]], [[[0, 0], [0, 0]]]])
    dump = model.dump({"x": x}, {"pool": np.ones((2, 1, 1, 1))}, phase="test")
    close(dump.values["pool"].ravel(), [30 / 8, 0])
    close(dump.gradients["x"], [(2 * x[0] - 30 / 8) / 8, x[1]])


@pytest.mark.parametrize(("sampled", "expected"), [(False, {0.5}), (True, {0, 1})])
def test_visible_units_are_sampled_only_if_asked(sampled, expected):
    rbm = L.RBM(2, weight=fl.Parameter(fl.init.Constant(0)), name="rbm")
    algorithm = fl.optim.ContrastiveDivergence(sample_visible=sampled)
    model = fl.Model(fl.Net(rbm(fl.Input("x", (30,)))), algorithm=algorithm, **CPU)
    model.forward({"x": np.zeros((1, 30))})
    model.backward()
    assert set(model.gradients["rbm.visible_bias"].tolist()) == expected
