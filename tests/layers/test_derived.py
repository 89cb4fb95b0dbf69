"""A layer is its forward: its shapes, gradients and curvature follow from that, and written ones are still honoured."""

import numpy as np
import pytest

import flowlayers as fl
from flowlayers.errors import NetError
from flowlayers.testing import check, check_layer

L = fl.layers
RANDOM = np.random.default_rng(0)
X, Y = RANDOM.normal(size=(2, 3, 4, 2, 3)).astype(np.float32)


@pytest.fixture
def cpu_only(monkeypatch):
    monkeypatch.setattr(check._Trial, "check_cuda", lambda trial: None)


class Swish(L.Elementwise):
    def value(self, x):
        return x / (1 + np.exp(-x))


class Gram(L.Layer):
    def forward(self, call, x):
        rows = x.reshape((x.shape[0], x.shape[1], -1))
        return rows @ rows.transpose(0, 2, 1)


class LogCosh(L.Loss):
    def value(self, call, a, b):
        return np.log(np.exp(a - b) + np.exp(b - a)).mean()


class Halves(L.Layer):
    gives = 2

    def forward(self, call, x):
        first, second = np.split(x, 2, 1)
        return [np.tanh(first).sum(-1), 2 * second]


class Picked(L.Loss):
    def value(self, call, scores, labels):
        return (scores[np.arange(len(labels)), labels] ** 2).sum()


@pytest.mark.parametrize(
    ("layer", "inputs", "has_curvature"),
    [
        (Swish(), [X], True),
        (Gram(), [X], False),
        (LogCosh(), [X, Y], True),
        (Halves(), [X], True),
        (Picked(), [X[:, :, 0, 0], np.array([3, 0, 3])], False),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_formula_alone_passes_and_has_a_curvature_where_that_is_sound(layer, inputs, has_curvature):
    report = check_layer(layer, *inputs)
    assert {"shape rule", "gradients", "cuda"} <= set(report.passed)
    assert ("curvature" in report.passed) == has_curvature


@pytest.mark.parametrize(
    "formula",
    ["x - x.mean(1, keepdims=True)", "np.roll(x, 1, 1).sum(1) * x[:, 0]", "(x[..., None] * np.ones(2)).sum(-1)"],
)
def test_a_curvature_that_would_be_wrong_is_refused(formula):
    class Mixing(L.Layer):
        def forward(self, call, x):
            return eval(formula, {"np": np, "x": x})

    model = fl.Model(fl.Net(Mixing(name="y")(fl.Input("x", X.shape[1:]))), device="cpu")
    with pytest.raises(NetError, match=r"y: has no curvature.*several paths"):
        model.dump({"x": X}, {"y": np.ones(model.net.shapes({"x": X.shape})["y"])}, curvature=True)


def gradient(layer, x, dy=1.0):
    model = fl.Model(fl.Net(layer(fl.Input("x", x.shape[1:]), name="y")), device="cpu")
    return model.dump({"x": x}, {"y": np.broadcast_to(dy, model.net.shapes({"x": x.shape})["y"])}).gradients["x"]


def test_a_branch_that_is_not_taken_and_an_overflow_leave_no_nan():
    class Root(L.Elementwise):
        def value(self, x):
            return np.where(x > 0, x * np.log(x) + np.sqrt(x), 0)

    x = np.array([[-200, 0, 1, 200]], np.float32)
    np.testing.assert_allclose(gradient(Root(), x), [[0, 0, 1.5, np.log(200) + 1 + 0.5 / 200**0.5]], 1e-6)
    np.testing.assert_allclose(gradient(Swish(), x)[0, [0, 1, 3]], [0, 0.5, 1], atol=1e-6)


def test_ties_share_the_gradient_as_in_pytorch():
    class Ties(L.Layer):
        def forward(self, call, x):
            return x.max(1, keepdims=True) + 10 * np.maximum(x[:, :1], 2)

    np.testing.assert_array_equal(gradient(Ties(), np.array([[2.0, 1, 2]])), [[5.5, 0, 0.5]])


def test_written_derivatives_are_honoured_even_where_they_are_not_the_true_ones():
    class Reversal(L.Layer):
        def forward(self, call, x):
            return x

        def backward(self, call, dy, x):
            return -dy

    class StraightThrough(L.Elementwise):
        def value(self, x):
            return np.sign(x)

        def derivative(self, x, y):
            return 1

    class Steeper(L.SumLoss):
        def gradient(self, call, x):
            return [3 * each for each in super().gradient(call, x)]

    class Guided(L.ReLU):
        def derivative(self, x, y):
            return 2 * super().derivative(x, y)

    for layer, expected in ((Reversal(), -1), (StraightThrough(), 1), (Steeper(), 3), (Guided(), 2 * (X > 0))):
        np.testing.assert_array_equal(gradient(layer, X), np.broadcast_to(expected, X.shape))


class DoubledConvolution(L.Convolution):
    def forward(self, call, x, weight, bias=None):
        return super().forward(call, 2 * x, weight, bias)


class WithItsBasesBackward(L.Convolution):
    def forward(self, call, x, weight, bias=None):
        return super().forward(call, 2 * x, weight, bias)

    def backward(self, call, dy, x, weight, bias=None):
        dx, dweight, dbias = super().backward(call, dy, 2 * x, weight, bias)
        return 2 * dx, dweight, dbias


class Delegating(L.Layer):
    def forward(self, call, x):
        return L.Dropout().forward(call, L.Tanh().forward(call, x))

    def backward(self, call, dy, x):
        return L.Tanh().backward(call, L.Dropout().backward(call, dy, x), x)


class ShiftedNorm(L.BatchNorm):
    def forward(self, call, x, **parameters):
        return np.tanh(super().forward(call, x, **parameters))


class Cubed(L.Sigmoid):
    def value(self, x):
        return super().value(x) ** 3


@pytest.mark.parametrize(
    "layer",
    [DoubledConvolution(2, 2), WithItsBasesBackward(2, 2, bias=False), Delegating(), ShiftedNorm(), Cubed()],
    ids=lambda layer: type(layer).__name__,
)
def test_layers_that_build_on_built_in_ones_get_the_right_gradient(layer, cpu_only):
    assert "gradients" in check_layer(layer, X).passed


class Sharper(L.Softmax):
    def forward(self, call, x):
        return super().forward(call, x * 3)

    def backward(self, call, dy, x):
        return super().backward(call, dy, x) * 3


class Steep(L.Sigmoid):
    def value(self, x):
        return super().value(3 * x)

    def derivative(self, x, y):
        return 3 * super().derivative(x, y)


class Noisy(L.Dropout):
    def forward(self, call, x):
        return super().forward(call, x + call.normal(x.shape))

    def backward(self, call, dy, x):
        return super().backward(call, dy, x)


class MinPooling(L.Pooling):
    def forward(self, call, x):
        return -super().forward(call, -x)

    def backward(self, call, dy, x):
        return super().backward(call, dy, x)


class Remembering(L.Loss):
    def value(self, call, a, b):
        weight = call.memory("weight", (), 1.0)
        loss = ((a - b) ** 2).sum() * weight
        weight *= 2
        return loss


@pytest.mark.parametrize("layer", [Sharper(), Steep(), Noisy(), MinPooling("max", 2)], ids=lambda x: type(x).__name__)
def test_the_backward_of_a_base_goes_through_what_its_forward_really_did(layer, cpu_only):
    assert "gradients" in check_layer(layer, X).passed


def test_a_derived_hessian_sees_a_memory_as_the_loss_did(cpu_only):
    assert "curvature" in check_layer(Remembering(), X, Y).passed


def test_a_subclass_that_only_rounds_gets_the_gradient_of_its_base():
    class Binary(L.InnerProduct):
        def forward(self, call, x, weight, bias=None):
            return super().forward(call, x, np.sign(weight), bias)

    class Quantised(L.ReLU):
        def value(self, x):
            return np.floor(super().value(x))

    np.testing.assert_array_equal(gradient(Quantised(), X), X > 0)
    model = fl.Model(fl.Net(L.SumLoss()(Binary(1, name="b")(fl.Input("x", X.shape[1:])))), device="cpu")
    model.learn({"x": X})
    np.testing.assert_allclose(model.gradients["b.weight"][0], X.sum(0).ravel(), atol=1e-6)


def test_a_layer_may_assign_to_its_parameter_and_be_called_twice():
    class Clipped(L.Layer):
        weight: fl.Parameter = fl.Parameter()

        def slots(self, x):
            return {"weight": L.Slot((1,), fl.init.Constant(2))}

        def forward(self, call, x, weight):
            weight[:] = np.clip(weight, -1.5, 1.5)
            return x * weight

        def backward(self, call, dy, x, weight):
            return dy * weight, (dy * x).sum(0)

    layer = Clipped(name="c")
    model = fl.Model(fl.Net(L.SumLoss()(layer(layer(fl.Input("x", (1,)))))), device="cpu")
    model.learn({"x": np.full((1, 1), 4.0)})
    assert (model.parameters["c.weight"][0], model.gradients["c.weight"][0]) == (1.5, 12)


def test_a_prediction_between_forward_and_backward_leaves_the_gradient_alone():
    class Recurrent(L.Layer):
        def forward(self, call, x):
            state = call.memory("state", x.shape)
            state[:] = np.exp(np.tanh(state + x))
            return state

    model = fl.Model(fl.Net(L.SumLoss()(L.Scale(name="s")(Recurrent()(fl.Input("x", (2,)))))), device="cpu")
    model.forward({"x": np.ones((1, 2))})
    model.predict({"x": np.ones((1, 2))})
    model.backward()
    np.testing.assert_allclose(model.gradients["s.weight"], np.exp(np.tanh(1)), 1e-6)


@pytest.mark.parametrize(
    "formula",
    ["np.linalg.norm(x, axis=1)", "x.std(1)", "np.where(x > 0, np.tanh(np.log(x - 1)), 0)", "0.0 ** (x + 1)"],
)
def test_the_gradient_at_a_row_of_zeros_is_zero(formula):
    class Formula(L.Layer):
        def forward(self, call, x):
            return eval(formula, {"np": np, "x": x})

    np.testing.assert_array_equal(gradient(Formula(), np.zeros((1, 3))), 0)


def test_a_loss_does_not_inherit_the_derivatives_of_another_formula(cpu_only):
    class Focal(L.SoftmaxLoss):
        def value(self, call, scores, labels):
            return super().value(call, scores, labels) ** 2

    class Squared(L.ContrastiveLoss):
        def value(self, call, a, b, similar):
            return super().value(call, a, b, similar) ** 2

    assert "gradients" in check_layer(Focal(), X[:, :, 0, 0], np.array([3, 0, 1])).passed
    assert "gradients" in check_layer(Squared(margin=9), X, Y, np.array([1, 0, 1])).passed


def test_a_layer_with_a_written_backward_keeps_its_shape_at_a_batch_size_that_it_refuses():
    class Swap(L.Layer):
        def forward(self, call, x):
            return np.stack([x[1], x[0]])

        def backward(self, call, dy, x):
            return self.forward(call, dy)

    np.testing.assert_array_equal(gradient(Swap(), X[:2], Y[:2]), Y[1::-1])


@pytest.mark.parametrize("fuse", [True, False])
def test_memory_is_assigned_in_program_order_and_the_backward_pass_sees_the_old_values(fuse):
    class Echo(L.Layer):
        def forward(self, call, x):
            history = call.memory("history", (2, *x.shape), 1.0)
            y = x * history[0] + history[1]
            history[1] = history[0]
            history[0] = x
            return y

    scale = L.Scale(axes=0, name="scale")(fl.Input("x", (2,)))
    model = fl.Model(fl.Net(L.SumLoss()(Echo(name="y")(scale))), device="cpu", fuse=fuse)
    found = []
    for level in (2, 3, 5):
        y = model.forward({"x": np.full((1, 2), level)})["y"]
        model.backward()
        found.append((y[0, 0], float(model.gradients["scale.weight"])))
    assert found == [(3, 4), (7, 12), (17, 30)]


class SelfAttention(L.Layer):
    heads: int = 2
    qkv: fl.Parameter = fl.Parameter()
    out: fl.Parameter = fl.Parameter()

    def slots(self, x):
        return {"qkv": L.Slot((3 * x[2], x[2]), fl.init.Xavier()), "out": L.Slot((x[2], x[2]), fl.init.Xavier())}

    def forward(self, call, x, qkv, out):
        n, tokens, width = x.shape
        z = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
        q, k, v = (part.reshape((n, tokens, self.heads, -1)).swapaxes(1, 2) for part in np.split(z @ qkv.T, 3, -1))
        scores = q @ k.swapaxes(-1, -2) / (width / self.heads) ** 0.5
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        mixed = weights / weights.sum(-1, keepdims=True) @ v
        return x + mixed.swapaxes(1, 2).reshape(x.shape) @ out.T


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_self_attention_trains_with_pytorchs_gradients(device):
    torch = pytest.importorskip("torch")
    x = SelfAttention(name="attention")(L.Scale(axis=2, name="scale")(fl.Input("x", (5, 8))))
    model = fl.Model(fl.Net(L.SoftmaxLoss()(L.InnerProduct(3, name="head")(x), fl.Input("label"))), device=device)
    batch = {"x": np.random.default_rng(0).normal(size=(6, 5, 8)), "label": np.arange(6) % 3}
    theirs = {name: torch.tensor(x, dtype=torch.float64, requires_grad=True) for name, x in model.parameters.items()}
    block = torch.nn.MultiheadAttention(8, 2, bias=False, batch_first=True, dtype=torch.float64)
    x = torch.tensor(batch["x"]) * theirs["scale.weight"]
    weights = {"in_proj_weight": theirs["attention.qkv"], "out_proj.weight": theirs["attention.out"]}
    y = x + torch.func.functional_call(block, weights, (torch.layer_norm(x, (8,)),) * 3)[0]
    scores = y.flatten(1) @ theirs["head.weight"].T + theirs["head.bias"]
    torch.nn.functional.cross_entropy(scores, torch.tensor(batch["label"])).backward()

    first = model.forward(batch)["loss"]
    model.backward()
    for name, parameter in theirs.items():
        expected = parameter.grad.numpy()
        np.testing.assert_allclose(model.gradients[name], expected, 0, 1e-4 * abs(expected).max(), equal_nan=False)
    for _ in range(15):
        model.update(fl.optim.Adam(0.02))
        model.learn(batch)
    assert model.metrics["loss"] < first / 20
