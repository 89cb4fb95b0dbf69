"""Matrix products whose sums have millions of equal terms, against float64."""

import numpy as np

import flowlayers as fl
from tests.layers.test_accuracy_of_sums import assert_within, model_of

X = np.full((1, 2, 1000, 1000), 0.1, np.float32)


def test_a_dense_layer_with_millions_of_inputs_adds_its_bias_once():
    model = model_of(fl.layers.InnerProduct(2), X)
    model.load_weights({"y.weight": np.full((2, X.size), 0.3), "y.bias": [1000, -1000]})
    assert_within(model.predict({"x": X})["y"], [[61_000, 59_000]])


def test_a_grouped_convolution_with_a_long_sum_gives_each_filter_its_own_bias():
    model = model_of(fl.layers.Convolution(4, (999, 1000), groups=2), X)
    model.load_weights({"y.weight": np.full((4, 1, 999, 1000), 0.3), "y.bias": [0, 10, 20, 30]})
    assert_within(model.predict({"x": X})["y"][0, :, :, 0], 29_970 + np.repeat([[0], [10], [20], [30]], 2, 1))


def test_a_weight_gradient_over_a_million_pixels():
    model = model_of(fl.layers.Convolution(2, 1), X)
    model.forward({"x": X})
    model.backward({"y": np.full(X.shape, 0.3)})
    assert_within(model.gradients["y.weight"], 30_000)
