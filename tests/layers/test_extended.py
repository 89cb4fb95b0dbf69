"""Subclasses that were written before their base gained a setting."""

import numpy as np
import pytest

import flowlayers as fl
from tests.compiler.numpy_device import NumpyDevice

L = fl.layers
SCORES, LABELS, MASKS = np.array([[1.0, 2, 3], [0, 1, -1]]), np.array([0, 1]), np.eye(3)[:2]


def result(layer, *arrays):
    batch = dict(zip("xy", arrays, strict=False))
    net = fl.Net(layer(*(fl.Input(name, x.shape[1:]) for name, x in batch.items()), name="out"))
    return fl.Model(net, device=NumpyDevice()).forward(batch)["out"]


@pytest.mark.parametrize(
    ("base", "released"),
    [(L.SoftmaxLoss, (1, None, 0, "valid")), (L.SigmoidCrossEntropyLoss, (None, "batch")), (L.Crop, (2, 0))],
)
def test_a_subclasss_fields_keep_their_positions(base, released):
    class Own(base):
        temperature: float = 1.0

    assert Own(*released, 4.0).temperature == 4.0


@pytest.mark.parametrize("is_field", [True, False])
@pytest.mark.parametrize(
    ("base", "name", "targets"),
    [
        (L.SoftmaxLoss, "gamma", LABELS),
        (L.SoftmaxLoss, "class_weights", LABELS),
        (L.SigmoidCrossEntropyLoss, "positive_weight", MASKS),
    ],
)
def test_a_subclasss_own_setting_is_applied_once(base, name, targets, is_field):
    def value(self, call, x, y):
        return base.value(self, call, x, y) * getattr(self, name)

    own = type("Own", (base,), {name: 3.0, "value": value, "__annotations__": {name: float} if is_field else {}})
    assert result(own(), SCORES, targets) == pytest.approx(3 * result(base(), SCORES, targets))


def test_a_crops_own_axis_is_left_to_it():
    class Flipped(L.Crop):
        axis: int = 3

        def forward(self, call, x):
            return np.flip(super().forward(call, x), self.axis)

    x = np.arange(16.0).reshape(1, 1, 4, 4)
    np.testing.assert_array_equal(result(Flipped(2), x), x[:, :, 1:3, 2:0:-1])


def test_a_subclass_that_only_changes_a_default_gets_the_bases_meaning():
    class Focal(L.SoftmaxLoss):
        gamma: float = 2.0

    assert result(Focal(), SCORES, LABELS) == result(L.SoftmaxLoss(gamma=2), SCORES, LABELS)
