import numpy as np
import pytest
from hypothesis import given, settings

import flowlayers as fl
from flowlayers.errors import DeviceError
from flowlayers.testing import arrays, check, check_layer, shapes

X = np.random.default_rng(0).normal(size=(2, 3, 2, 5)).astype(np.float32)


@fl.layers.register
class Swish(fl.layers.Elementwise):
    beta: fl.Parameter = fl.Parameter(fl.init.Constant(1))

    def value(self, x, beta):
        return x / (1 + np.exp(-beta * x))

    def derivative(self, x, y, beta):
        gate = 1 / (1 + np.exp(-beta * x))
        return gate + beta * y * (1 - gate), x * y * (1 - gate)


def swish(x, beta):
    return x / (1 + np.exp(-beta[:, None, None] * x))


@settings(max_examples=4)
@given(x=arrays(shapes(max_side=3)))
def test_a_users_layer_passes_every_check(x):
    report = check_layer(Swish(), x, reference=swish)
    assert report.passed == ["shape rule", "values", "gradients", "curvature", "fusion", "ranks", "cuda", "round trip"]


def test_two_layers_of_one_class_do_not_share_its_default_parameter():
    net = fl.Net(Swish(name="b")(Swish(name="a")(fl.Input("x", (3,)))))
    assert list(net.variables) == ["a.beta", "b.beta"]


class Cube(fl.layers.Elementwise):
    factor: float = 3.0

    def value(self, x):
        return x**3

    def derivative(self, x, y):
        return self.factor * x * x


class NeighbourSum(fl.layers.Layer):
    fault: str = ""

    def shape(self, x):
        return (*x[:3], x[3] - (self.fault != "shape"))

    def forward(self, call, x):
        return x[:, :, :, 1:] + x[:, :, :, :-1]

    def backward(self, call, dy, x):
        dx = call.program.empty(x.shape)
        if self.fault != "unwritten":
            dx[:] = 0
        dx[:, :, :, 1:] = dy
        dx[:, :, :, :-1] = dy if self.fault == "overwritten" else dx[:, :, :, :-1] + dy
        return dx


class Root(Cube):
    def value(self, x):
        return np.sqrt(x)


class FlatCurvature(Cube):
    def curvature(self, call, h, x):
        return self.backward(call, h, x)


class ForgetfulSplit(fl.layers.Split):
    def backward(self, call, dy, x):
        return dy[-1]


def cube(x):
    return x**3


@pytest.mark.parametrize("with_reference", [True, False])
@pytest.mark.parametrize(
    ("layer", "reference", "complaint"),
    [
        (Cube(2.8), cube, "the gradient of input0"),
        (NeighbourSum("overwritten"), lambda x: x[..., 1:] + x[..., :-1], "the gradient of input0"),
        (ForgetfulSplit(), lambda x: [x, x], "the gradient of input0"),
        (NeighbourSum("unwritten"), cube, "NaN"),
        (Root(), np.sqrt, "NaN"),
        (FlatCurvature(), cube, "the curvature of input0"),
        (NeighbourSum("shape"), cube, "the shape rule says"),
    ],
)
def test_planted_faults_are_caught(layer, reference, complaint, with_reference):
    with pytest.raises(AssertionError, match=complaint):
        check_layer(layer, X, reference=reference if with_reference else None)


@pytest.mark.parametrize(
    ("layer", "reference", "complaint"),
    [
        (Cube(), lambda x: x**3 + 0.01, "the values of layer"),
        (Cube(), lambda x: x * np.nan, "the values of layer"),
        (Cube(3.002), cube, "the gradient"),
    ],
)
def test_small_faults_are_caught_with_a_reference(layer, reference, complaint):
    with pytest.raises(AssertionError, match=complaint):
        check_layer(layer, X, reference=reference)


@pytest.mark.parametrize("layer", [Cube(), Swish(), fl.layers.ReLU(), fl.layers.Dropout(), fl.layers.Pooling("max", 2)])
def test_right_layers_pass_without_a_reference(layer):
    assert "gradients" in check_layer(layer, X).passed


def test_the_report_says_what_was_skipped(monkeypatch):
    real = check.Model

    def without_gpu(net, device):
        if device == "cuda":
            raise DeviceError("no GPU")
        return real(net, device=device)

    monkeypatch.setattr(check, "Model", without_gpu)
    report = check_layer(NeighbourSum(), X)
    assert set(report.skipped) == {"values", "curvature", "cuda", "round trip"}
    assert "register" in str(report)


def test_a_reference_that_overflows_does_not_let_everything_pass():
    with pytest.raises(AssertionError, match="the values of layer"):
        check_layer(Cube(), X, reference=lambda x: np.where(x == x.max(), np.inf, 0))


def test_a_false_claim_to_be_separable_is_caught():
    class Centre(fl.layers.Layer):
        separable = (0,)

        def forward(self, call, x):
            return x - x.mean(0, keepdims=True)

        def backward(self, call, dy, x):
            return self.forward(call, dy)

    with pytest.raises(AssertionError, match="split along axis 0"):
        check_layer(Centre(), np.arange(12.0).reshape(4, 3) ** 2 / 20)


class MeanError(fl.layers.Loss):
    """The mean of |a - b| to a `power`, whose gradient is off by a `factor`. The target gets none."""

    factor: float = 1.0
    power: int = 2

    def shape(self, a, b):
        return ()

    def value(self, call, a, b):
        return (abs(a - b) ** self.power).mean()

    def gradient(self, call, a, b):
        return [self.factor * self.power * np.sign(a - b) * abs(a - b) ** (self.power - 1) / a.size, None]


class Faint(Cube):
    def value(self, x):
        return 1e-8 * x**3

    def derivative(self, x, y):
        return 1e-8 * self.factor * x * x


@pytest.fixture
def cpu_only(monkeypatch):
    monkeypatch.setattr(check._Trial, "check_cuda", lambda trial: None)


@pytest.mark.parametrize("with_reference", [True, False])
@pytest.mark.parametrize("power", [1, 2])
@pytest.mark.parametrize("shape", [(4, 200), (8, 50_000)])
def test_a_small_gradient_is_judged_against_its_own_size(shape, power, with_reference, cpu_only):
    a, b = np.random.default_rng(0).random((2, *shape))
    options = {"reference": (lambda a, b: np.mean(abs(a - b) ** power)) if with_reference else None, "constant": [1]}
    assert "gradients" in check_layer(MeanError(1, power), a, b, **options).passed
    for factor in (-1, 0.5):
        with pytest.raises(AssertionError, match="the gradient of input0"):
            check_layer(MeanError(factor, power), a, b, **options)


@pytest.mark.parametrize("reference", [None, lambda x: 1e-8 * x**3])
def test_the_scale_of_a_layer_does_not_hide_its_faults(reference, cpu_only):
    assert "curvature" in check_layer(Faint(), X, reference=reference).passed
    for factor in (-3, 0, 2.7):
        with pytest.raises(AssertionError, match="the gradient of input0"):
            check_layer(Faint(factor), X, reference=reference)
    with pytest.raises(AssertionError, match="the values of layer"):
        check_layer(Faint(), X, reference=lambda x: -1e-8 * x**3)


def test_a_loss_may_give_its_one_gradient_without_a_list():
    class Bare(MeanError):
        def gradient(self, call, a, b):
            return super().gradient(call, a, b)[0]

    assert "gradients" in check_layer(Bare(), X, X[::-1], constant=[1]).passed


def softmax(x):
    return np.exp(x - np.logaddexp.reduce(x, 1, keepdims=True))


def test_what_float32_cannot_hold_of_a_result_is_no_fault(cpu_only):
    check_layer(fl.layers.Sigmoid(), abs(X) + 12, reference=lambda x: 1 / (1 + np.exp(-x)))
    check_layer(fl.layers.Softmax(), 50 * X, reference=softmax)
    assert "curvature" in check_layer(fl.layers.BatchNorm(), X[:, :, 0, 0]).passed


def test_a_small_fault_is_caught_with_no_reference_too(cpu_only):
    with pytest.raises(AssertionError, match="the gradient"):
        check_layer(Cube(3.002), X)
