import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import flowlayers as fl
from flowlayers.backends.opening import open_device
from flowlayers.compiler.kernels import Product
from flowlayers.errors import NetError
from flowlayers.layers.layer import as_list
from flowlayers.net.algorithms import Algorithm
from flowlayers.net.plan import Plan, Request
from flowlayers.net.store import Store
from flowlayers.testing.differences import columns
from tests.layers.references import REFERENCES

L = fl.layers
SHAPE = (3, 4, 4, 3)


@st.composite
def graphs(draw):
    """Nets with fan-out, shared layers, views and several losses, in which every value keeps one shape."""
    shared = L.Convolution(4, 3, pad=1)
    moves = [
        lambda x, y: shared(x),
        lambda x, y: L.BatchNorm()(x),
        lambda x, y: L.ReLU()(x),
        lambda x, y: L.Add()(x, y),
        lambda x, y: L.Tanh()(x),
        lambda x, y: L.Multiply()(x, L.Sigmoid()(y)),
        lambda x, y: L.Pooling("average", 3, 1, 1)(x),
        lambda x, y: L.Concat()(L.Slice(points=(1,))(x)[1], L.Slice(4)(y)[2]),
        lambda x, y: L.Reshape(SHAPE)(L.InnerProduct(48)(x)),
        lambda x, y: L.Crop(SHAPE[2:])(L.Deconvolution(4, 2, stride=2)(x)),
        lambda x, y: L.Subtract()(*(L.Scale()(part) for part in L.Split()(x))),
    ]
    values = [L.Bias()(fl.Input("x", SHAPE[1:], batch_size=SHAPE[0]))]
    for _ in range(draw(st.integers(3, 8))):
        values.append(draw(st.sampled_from(moves))(values[-1], draw(st.sampled_from(values))))
    scores = L.InnerProduct(5)(values[-1])
    return fl.Net(
        L.SoftmaxLoss()(scores, fl.Input("label")),
        L.EuclideanLoss(scale=0.1)(values[-1], draw(st.sampled_from(values))),
    )


def reference_loss(net, point):
    values = dict(point)
    for node in net.nodes:
        parameters = {field: values[name] for field, name in node.parameters.items()}
        outputs = REFERENCES[type(node.layer).__name__](
            node.layer, *(values[name] for name in node.inputs), **parameters
        )
        values.update(zip(node.outputs, as_list(outputs), strict=True))
    return np.array([sum(values[name] for name in net.outputs)])


@settings(max_examples=25)
@given(graphs(), st.integers(0, 99))
def test_random_graphs_match_the_reference_fused_and_plain(net, seed):
    random = np.random.default_rng(seed)
    batch = {"x": random.normal(size=SHAPE).astype(np.float32), "label": random.integers(5, size=3)}
    fused, plain = (fl.Model(net, device="cpu", seed=seed, fuse=fuse) for fuse in (True, False))
    point = {name: values.astype(np.float64) for name, values in {**batch, **fused.parameters}.items()}
    for model in (fused, plain):
        assert model.forward(batch)["loss"] == pytest.approx(reference_loss(net, point)[0], rel=1e-4)
        model.backward()
    assert set(fused.gradients) == {name for name, variable in net.variables.items() if variable.trainable}
    for name, gradient in fused.gradients.items():
        found = columns(lambda at: reference_loss(net, at), point, name, random.permutation(gradient.size)[:3], 1e-4)
        bound = 1e-4 * max(1, abs(gradient).max())
        np.testing.assert_allclose(gradient.flat[found.places], found.first.ravel(), atol=bound, equal_nan=False)
        np.testing.assert_allclose(gradient, plain.gradients[name], atol=bound, equal_nan=False)


def plan_of(output, reverse="backward", fuse=True):
    net = fl.Net(L.SoftmaxLoss()(L.InnerProduct(3, name="top")(output), fl.Input("label")))
    request = Request("train" if reverse else "test", (("x", (8, 4, 16, 16)), ("label", (8,))), reverse=reverse)
    return Plan(Store(net, open_device("cpu", 1)), request, Algorithm(), fuse)


def products(plan):
    return sum(isinstance(operation, Product) for operation in plan.allocation.operations.values())


def test_no_work_is_done_for_gradients_that_nobody_needs():
    def tower(middle=None, frozen=(False, False)):
        x = L.Convolution(4, 3, name="low", frozen=frozen[0])(fl.Input("x", (4, 16, 16)))
        return plan_of(L.Convolution(4, 3, name="high", frozen=frozen[1])((middle or L.Identity())(x)))

    assert products(tower()) == 3 + 5  # The input needs no gradient.
    assert products(tower(L.StopGradient())) == products(tower(frozen=(True, False))) == 3 + 3
    assert products(tower(frozen=(False, True))) == 3 + 4
    assert set(tower(frozen=(False, True)).gradients) == {"low.weight", "low.bias", "top.weight", "top.bias"}


def test_a_forward_only_plan_reuses_memory_and_holds_no_gradients():
    def deep(depth):
        x = fl.Input("x", (4, 16, 16))
        for _ in range(depth):
            x = L.ReLU()(L.Convolution(4, 3, pad=1)(x))
        return x

    assert plan_of(deep(12), None).allocation.floats == plan_of(deep(3), None).allocation.floats
    assert plan_of(deep(12), None).allocation.floats < plan_of(deep(12)).allocation.floats / 3
    assert plan_of(deep(3), None).gradients == {}


def test_elementwise_layers_fuse_into_one_kernel():
    x = fl.Input("x", (4, 16, 16))
    one, three = L.ReLU()(x), L.Sigmoid()(L.Tanh()(L.ReLU()(x)))
    counts = [
        len(plan_of(y, None, fuse).allocation.operations) for y, fuse in ((one, True), (three, True), (three, False))
    ]
    assert counts[0] == counts[1] < counts[2]


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_relu_joins_the_product_before_it_unless_its_input_is_wanted(device):
    x = fl.Input("x", (4, 16, 16))
    assert len(plan_of(L.ReLU()(L.Convolution(4, 3)(x)), None).allocation.operations) == len(
        plan_of(L.Convolution(4, 3)(x), None).allocation.operations
    )
    depth = 700 if device == "cpu" else 20  # The CPU takes a long sum in slices, and may rectify only the last.
    model = fl.Model(
        fl.Net(L.ReLU(name="after")(L.InnerProduct(9, name="before")(fl.Input("x", (depth,))))), device=device
    )
    batch = {"x": np.random.default_rng(0).normal(size=(5, depth))}
    before = model.predict(batch, outputs=["before", "after"])["before"]
    assert before.min() < 0
    np.testing.assert_array_equal(model.predict(batch)["after"], np.maximum(before, 0))


def test_layers_outside_their_phase_pass_through_or_drop_out():
    x, label = fl.Input("x", (2,)), fl.Input("label")
    scores = L.Power(scale=-1, phases=("validation",), name="scores")(x)
    extra = L.EuclideanLoss(phases=("train",), name="extra")(scores, fl.Input("target", (2,)))
    model = fl.Model(fl.Net(L.SoftmaxLoss(name="main")(scores, label), extra), device="cpu")
    batch = {"x": np.array([[1.0, 0.0]]), "label": np.array([0])}
    assert [model.forward(batch, phase=phase)["accuracy"] for phase in ("test", "validation")] == [1, 0]
    outputs = model.forward(batch | {"target": np.array([[3.0, 0.0]])})
    assert (outputs["extra.loss"], outputs["loss"]) == (2, pytest.approx(2 + outputs["main.loss"]))
    with pytest.raises(NetError, match=r"extra.* test phase"):
        model.predict(batch, outputs=["extra"])
