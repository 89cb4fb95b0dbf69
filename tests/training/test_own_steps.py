"""Optimizers and algorithms that users write, and the printed graph."""

from dataclasses import dataclass

import numpy as np
import pytest

import flowlayers as fl
from flowlayers.errors import NetError, SettingError

L = fl.layers
RANDOM = np.random.default_rng(0)
BATCH = {"x": RANDOM.normal(size=(8, 5)).astype(np.float32), "label": np.arange(8) % 3}


def net(**first):
    hidden = L.ReLU(name="hidden")(L.InnerProduct(4, name="first", **first)(fl.Input("x", (5,))))
    return fl.Net(L.SoftmaxLoss(name="judge")(L.InnerProduct(3, name="scores")(hidden), fl.Input("label")))


@dataclass(frozen=True)
class Lion(fl.optim.Optimizer):
    betas: tuple[float, float] = (0.9, 0.99)

    def state(self):
        return {"momentum": 0.0}

    def rule(self, g, rate, old):
        mixed, kept = (beta * old["momentum"] + (1 - beta) * g for beta in self.betas)
        return rate * (np.sign(mixed) + 0.1 * old["weight"]), {"momentum": kept}


def test_a_users_optimizer_follows_its_rule():
    model, momentum = fl.Model(net(), device="cpu"), 0
    for _ in range(3):
        model.learn(BATCH)
        g, w = model.gradients["first.weight"], model.parameters["first.weight"]
        model.update(Lion(0.01))
        expected, momentum = w - 0.01 * (np.sign(0.9 * momentum + 0.1 * g) + 0.1 * w), 0.99 * momentum + 0.01 * g
        np.testing.assert_allclose(model.parameters["first.weight"], expected, atol=1e-6)


@dataclass(frozen=True)
class SparseActivity(fl.optim.Algorithm):
    strength: float = 0.1

    def gradients(self, forward):
        found = forward.backpropagate({"hidden": np.full_like(forward.values["hidden"], self.strength)})
        return {name: np.clip(gradient, -0.2, 0.2) for name, gradient in found.items()}


def test_a_users_algorithm_gives_the_gradients():
    own, plain = fl.Model(net(), device="cpu", algorithm=SparseActivity()), fl.Model(net(), device="cpu")
    own.learn(BATCH)
    plain.forward(BATCH)
    plain.backward({"hidden": np.full((8, 4), 0.1)})
    assert own.gradients.keys() == plain.gradients.keys() and abs(plain.gradients["first.weight"]).max() > 0.2
    for name, gradient in plain.gradients.items():
        np.testing.assert_allclose(own.gradients[name], np.clip(gradient, -0.2, 0.2), atol=1e-6)


def test_both_serve_a_job_on_ranks_and_when_it_is_resumed(tmp_path):
    def job(steps):
        train = fl.data.Arrays(BATCH, batch_size=4) | fl.parsers.Array("x") | fl.parsers.Label()
        return fl.Job(net(), train=train, optimizer=Lion(0.01), algorithm=SparseActivity(), steps=steps)

    options = {"device": "cpu", "threads": 1, "quiet": True}
    whole = job(6).run(**options)
    job(3).run(tmp_path, **options)
    for other in (job(6).run(tmp_path, resume=True, **options), job(6).run(ranks=2, **options)):
        for name, values in whole.parameters.items():
            np.testing.assert_allclose(other.parameters[name], values, atol=1e-6)


@pytest.mark.parametrize(
    ("key", "message"), [("first.weight", r"first.weight must be a tensor of \(4, 5\)"), ("frist.weight", "no value")]
)
def test_a_gradient_of_the_wrong_shape_or_name_is_refused(key, message):
    class Careless(fl.optim.Algorithm):
        def gradients(self, forward):
            return {key: forward.values["first.bias"]}

    with pytest.raises(NetError, match=message):
        fl.Model(net(), device="cpu", algorithm=Careless()).learn(BATCH)


def run_on_ranks(net, ranks, **settings):
    """Batches of 5 and 3 records, so that on 4 ranks some have one record and some none."""
    train = fl.data.Arrays(BATCH, batch_size=5) | fl.parsers.Array("x") | fl.parsers.Label()
    job = fl.Job(net, train=train, steps=4, **{"optimizer": fl.optim.SGD(0.1), **settings})
    return job.run(device="cpu", threads=1, quiet=True, ranks=ranks).parameters


def test_ranks_with_one_record_or_none_change_nothing():
    class Drift(L.Layer):
        separable = (0,)

        def forward(self, call, x):
            mean = call.memory("mean", (1, x.shape[1]))
            mean += call.total(x.sum(0, keepdims=True))[0] / call.records(x)
            return x * call.uniform((1, x.shape[1])) - mean

    hidden = Drift(name="hidden")(L.InnerProduct(4)(fl.Input("x", (5,))))
    drifting = fl.Net(L.SoftmaxLoss()(L.InnerProduct(3)(hidden), fl.Input("label")))
    whole, split = (run_on_ranks(drifting, ranks, algorithm=SparseActivity()) for ranks in (None, 4))
    for name, values in whole.items():
        np.testing.assert_allclose(split[name], values, atol=1e-5)


def test_a_rule_that_needs_a_whole_parameter_is_refused_where_ranks_have_slices_of_it():
    class Lars(fl.optim.Optimizer):
        def rule(self, g, rate, old):
            return rate * g / (np.linalg.norm(g) + 1e-9), {}

    class Normalised(fl.optim.Algorithm):
        def gradients(self, forward):
            return {name: g / (np.linalg.norm(g) + 1e-9) for name, g in forward.backpropagate().items()}

    for settings in ({"optimizer": Lars(0.1)}, {"algorithm": Normalised()}):
        whole, split = (run_on_ranks(net(), ranks, **settings) for ranks in (None, 2))
        np.testing.assert_allclose(split["first.weight"], whole["first.weight"], atol=1e-5)
        with pytest.raises(SettingError, match="is not elementwise"):
            run_on_ranks(net(partition_dim=1), 2, **settings)


def test_the_graph_can_be_printed_after_each_pass():
    model = fl.Model(net(), device="cpu")
    marks = {
        "record": "Group[name=hidden]",
        "differentiate": "# first, backward",
        "fold": "= relu(",
        "decompose": "Contract[",
        "fuse": "relu=True",
        "layouts": "in strides [4, 1]",
        "lower": "= Product(",
        "allocate": "an arena of",
    }
    printed = {after: model.graph(BATCH, after=after) for after in marks}
    assert [after for after, mark in marks.items() if mark not in printed[after]] == []
    assert "backward" not in printed["record"] + model.graph(BATCH, phase="test") and "Group" not in printed["fold"]
    with pytest.raises(SettingError, match=r"after.*fuse"):
        model.graph(BATCH, after="fusion")
