"""Settings of the ordinary layers and algorithms that imported jobs rely on."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import flowlayers as fl
from flowlayers import layers as L
from flowlayers.testing import check_layer
from tests.interop.writing import CPU, noise


def windows(x):
    return sliding_window_view(x, (3, 3), (2, 3))[:, :, ::2, ::2]


@pytest.mark.parametrize(("axis", "axes", "shape"), [(2, -1, (1, 1, 4, 2)), (-3, 2, (1, 3, 4, 1)), (1, 0, ())])
def test_scale_spans_any_axes(axis, axes, shape):
    def reference(x, weight, bias):
        return x * weight.reshape(shape) + bias.reshape(shape)

    assert not check_layer(L.Scale(bias=True, axis=axis, axes=axes), noise(2, 3, 4, 2), reference=reference).skipped


def test_pooling_with_shared_ties_is_a_maximum():
    x = np.random.default_rng(0).permutation(50).reshape(1, 2, 5, 5).astype(np.float32)
    assert not check_layer(L.Pooling("max", 3, 2, ties="all"), x, reference=lambda x: windows(x).max((4, 5))).skipped


@pytest.mark.parametrize(("sampled", "expected"), [(False, {0.5}), (True, {0, 1})])
def test_visible_units_are_sampled_only_if_asked(sampled, expected):
    rbm = L.RBM(2, weight=fl.Parameter(fl.init.Constant(0)), name="rbm")
    algorithm = fl.optim.ContrastiveDivergence(sample_visible=sampled)
    model = fl.Model(fl.Net(rbm(fl.Input("x", (30,)))), algorithm=algorithm, **CPU)
    model.forward({"x": np.zeros((1, 30))})
    model.backward()
    assert set(model.gradients["rbm.visible_bias"].tolist()) == expected
