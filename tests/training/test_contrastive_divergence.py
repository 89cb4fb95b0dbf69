import numpy as np
import pytest

import flowlayers as fl
from flowlayers.errors import NetError
from tests.layers.references import sigmoid

L = fl.layers


def machine(device="cpu", gaussian=False, **settings):
    gaussians = {field: fl.Parameter(fl.init.Gaussian()) for field in ("weight", "bias", "visible_bias")}
    net = fl.Net(L.RBM(2, gaussian, name="rbm", **gaussians)(fl.Input("v", (3,))))
    return fl.Model(net, device=device, algorithm=fl.optim.ContrastiveDivergence(**settings))


def chain(model, hidden, steps, gaussian):
    """Gibbs sampling in NumPy. Returns the last visible and hidden means."""
    weight, bias, visible_bias = model.parameters.values()
    random = np.random.default_rng(1)
    for _ in range(steps):
        states = hidden + random.normal(size=hidden.shape) if gaussian else random.random(hidden.shape) < hidden
        visible = sigmoid(states @ weight + visible_bias)
        hidden = visible @ weight.T + bias if gaussian else sigmoid(visible @ weight.T + bias)
    return visible, hidden


@pytest.mark.parametrize("gaussian", [False, True])
@pytest.mark.parametrize(("k", "persistent"), [(1, False), (3, False), (1, True)])
def test_gradients_average_to_those_of_a_numpy_chain(k, persistent, gaussian):
    model, data = machine(gaussian=gaussian, k=k, persistent=persistent), np.tile([0.9, 0.0, 1.0], (200_000, 1))
    for _ in range(3):
        outputs = model.forward({"v": data})
        model.backward()
    hidden, (weight, _, visible_bias) = outputs["rbm"].astype(np.float64), model.parameters.values()
    visible, dream = chain(model, np.full_like(hidden, 0.5) if persistent else hidden, 3 if persistent else k, gaussian)
    expected = [(dream.T @ visible - hidden.T @ data) / len(data), (dream - hidden).mean(0), (visible - data).mean(0)]
    for actual, wanted in zip(model.gradients.values(), expected, strict=True):
        np.testing.assert_allclose(actual, wanted, atol=0.01)
    assert outputs["loss"] == pytest.approx(
        np.square(sigmoid(hidden[0] @ weight + visible_bias) - data[0]).sum(), rel=1e-4
    )


@pytest.mark.parametrize("gaussian", [False, True])
def test_cuda_draws_the_same_samples(gaussian):
    models = [machine(device, gaussian, k=2) for device in ("cpu", "cuda")]
    for model in models:
        model.forward({"v": np.random.default_rng(0).random((4, 3))})
        model.backward()
    np.testing.assert_allclose(*(model.gradients["rbm.weight"] for model in models), atol=1e-5)


def test_only_the_top_rbm_learns():
    x, algorithm = L.RBM(4, name="low")(fl.Input("v", (3,))), fl.optim.ContrastiveDivergence()
    model = fl.Model(fl.Net(L.RBM(2, name="top")(x)), device="cpu", algorithm=algorithm)
    model.forward({"v": np.ones((2, 3))})
    model.backward()
    assert set(model.gradients) == {"top.weight", "top.bias", "top.visible_bias"}
    with pytest.raises(NetError, match=r"relu1: .* ends in an RBM"):
        fl.Model(fl.Net(L.ReLU()(x)), device="cpu", algorithm=algorithm).forward({"v": np.ones((2, 3))})
