"""What the comparison with references cannot show: state, phases, reports and edge values."""

import numpy as np
import pytest

import flowlayers as fl
from flowlayers.layers.parameter import Slot
from tests.layers import references

L = fl.layers
RANDOM = np.random.default_rng(0)
X = RANDOM.normal(3, 2, size=(4, 3, 2, 5)).astype(np.float32)
BOTH = pytest.mark.parametrize("device", ["cpu", "cuda"])


def model_of(layer, *shapes, device="cpu"):
    return fl.Model(
        fl.Net(layer(*(fl.Input(name, shape) for name, shape in zip("xy", shapes, strict=False)), name="out")),
        device=device,
    )


@BOTH
def test_batch_norm_tracks_running_statistics_and_uses_them_outside_training(device):
    layer = L.BatchNorm(momentum=0.25)
    model = model_of(layer, X.shape[1:], device=device)
    model.forward({"x": X})
    mean, variance = 0.25 * X.mean((0, 2, 3)), 0.75 + 0.25 * X.var((0, 2, 3), ddof=1)
    model.dump({"x": X + 5})
    expected = references.batch_norm(layer, X, mean, variance, training=False)
    np.testing.assert_allclose(model.predict({"x": X})["out"], expected, atol=1e-5)
    np.testing.assert_allclose(model.parameters["out.running_var"], variance, rtol=1e-5)


def test_batch_norm_keeps_a_small_variance_under_a_large_mean():
    x = RANDOM.normal(1000, 0.5, size=(64, 2, 8, 8))
    assert model_of(L.BatchNorm(), x.shape[1:]).forward({"x": x})["out"].std() == pytest.approx(1, abs=1e-3)


def test_dropout_changes_with_the_step_and_is_off_outside_training():
    model, ones = model_of(L.Dropout(0.3), (1000,)), {"x": np.ones((20, 1000))}
    first = model.forward(ones)["out"]
    model.backward({"out": first})
    model.update(fl.optim.SGD(0.1))
    second = model.forward(ones)["out"]
    assert [(first == 0).mean(), first.mean(), ((first == 0) & (second == 0)).mean()] == pytest.approx(
        [0.3, 1, 0.09], abs=0.015
    )
    assert (model.predict(ones)["out"] == 1).all()


@BOTH
def test_ties_go_to_the_first_in_pooling_and_against_the_label_in_accuracy(device):
    model = model_of(L.Pooling("max", 2), (1, 2, 2), device=device)
    gradient = model.dump({"x": np.ones((1, 1, 2, 2))}, {"out": np.ones((1, 1, 1, 1))}).gradients["x"]
    assert gradient.ravel().tolist() == [1, 0, 0, 0]
    batch = {"x": np.array([[1, 1, 0], [0, 2, 1]]), "y": np.array([0, 1])}
    assert model_of(L.SoftmaxLoss(), (3,), (), device=device).forward(batch)["accuracy"] == 0.5
    assert model_of(L.SoftmaxLoss(top_k=2), (3,), (), device=device).forward(batch)["accuracy"] == 1


def test_losses_stay_finite_on_huge_scores():
    scores = np.array([[1e4, -1e4], [-1e4, 1e4]])
    assert model_of(L.SoftmaxLoss(), (2,), ()).forward({"x": scores, "y": [1, 1]})["loss"] == 1e4
    assert model_of(L.SigmoidCrossEntropyLoss(), (2,), (2,)).forward({"x": scores, "y": np.ones((2, 2))})["loss"] == 1e4


def test_accuracy_over_batches_counts_labels_not_batches():
    model = model_of(L.SoftmaxLoss(ignore_label=9), (2,), ())
    scores = np.tile([1.0, 0.0], (3, 1))
    batches = [{"x": scores, "y": labels} for labels in ([0, 0, 0], [1, 9, 9], [9, 9, 9])]
    assert model.evaluate(batches)["accuracy"] == 0.75


@BOTH
def test_probe_reports_values_and_gradients(device):
    model = model_of(L.Probe(), X.shape[1:], device=device)
    np.testing.assert_array_equal(model.forward({"x": X})["out"], X)
    model.backward({"out": -2 * X})
    expected = {}
    for prefix, values in (("out.", X), ("out.gradient_", -2 * X)):
        figures = {"min": values.min(), "max": values.max(), "l1": abs(values).sum(), "l2": np.linalg.norm(values)}
        expected |= {prefix + key: figure for key, figure in figures.items()}
    assert model.metrics == pytest.approx(expected, rel=1e-5)


@BOTH
@pytest.mark.parametrize("drift", [0, 1, -1])
def test_feature_memory_keeps_boxed_features_for_two_frames(device, drift):
    model = model_of(L.FeatureMemory(drift), (1, 2, 7), (2, 4), device=device)
    dark, no_boxes = np.full((1, 1, 2, 7), -1.0), np.zeros((1, 2, 4))
    bright, box = np.arange(14.0).reshape(dark.shape), np.array([[[1, 2, 1, 2], [0, 0, 0, 0]]])

    def see(frame, boxes):
        return model.predict({"x": frame, "y": boxes})["out"]

    np.testing.assert_array_equal(see(bright, box), bright)
    for age, boxes in ((1, box), (2, no_boxes)):
        expected = dark.copy()
        expected[0, 0, 1, 2 + age * drift : 4 + age * drift] = 9, 10
        np.testing.assert_array_equal(see(dark, boxes), expected)
    np.testing.assert_array_equal(see(dark, no_boxes), dark)
    see(bright, no_boxes)
    model.forget()
    np.testing.assert_array_equal(see(dark, box), dark)


def test_a_table_keeps_unconnected_weights_at_zero_and_warns_of_unused_inputs():
    with pytest.warns(UserWarning, match=r"out: the table uses no input channel of \[2\]") as warned:
        model = model_of(L.Convolution(2, 1, table=((0,), (0, 1))), X.shape[1:])
        model.backward({"out": model.forward({"x": X})["out"]})
    assert len(warned) == 1
    model.update(fl.optim.Adam())
    assert (model.parameters["out.weight"][..., 0, 0] != 0).tolist() == [[True, False, False], [True, True, False]]


@pytest.mark.parametrize(
    ("initializer", "mean", "std"),
    [
        (fl.init.Constant(2), 2, 0),
        (fl.init.Uniform(1, 3), 2, 3**-0.5),
        (fl.init.Gaussian(1, 2), 1, 2),
        (fl.init.Gaussian(sparse=50), 0, 0.5),
        (fl.init.Xavier(), 0, 450**-0.5),
        (fl.init.Xavier("average"), 0, 1125**-0.5),
        (fl.init.Msra("out"), 0, (2 / 1800) ** 0.5),
        (fl.init.Gaussian(fan="in"), 0, 450**-0.5),
        (fl.init.Uniform(fan="in+units"), 0, (3 * 650) ** -0.5),
        (fl.init.Uniform(fan="in", power=1), 0, 3**-0.5 / 450),
    ],
    ids=repr,
)
def test_initializers_have_their_mean_and_spread(initializer, mean, std):
    values = initializer(Slot((200, 50, 3, 3), initializer), np.random.default_rng(0))
    assert values.std() == pytest.approx(std, rel=0.02)
    assert values.mean() == pytest.approx(mean, abs=0.02 * std)
