import math

import numpy as np
import pytest

import flowlayers as fl
from flowlayers.errors import SettingError
from flowlayers.optim.policies import rate_multiplier

L, O = fl.layers, fl.optim  # noqa: E741
COMMON = {"weight_decay": 0.1, "l1_decay": 0.02, "clip_norm": 4.0, "schedule": O.Step(0.5, 2)}


def expected_step(optimizer, g, rate, s, t):
    match optimizer:
        case O.SGD():
            before, s["v"] = s.get("v", 0), 0.9 * s.get("v", 0) + rate * g
            return 1.9 * s["v"] - 0.9 * before if isinstance(optimizer, O.Nesterov) else s["v"]
        case O.AdaGrad():
            s["h"] = s.get("h", 0) + g * g
        case O.RMSProp():
            s["h"] = 0.99 * s.get("h", 0) + 0.01 * g * g
        case O.AdaDelta():
            s["h"] = 0.95 * s.get("h", 0) + 0.05 * g * g
            step = g * np.sqrt((s.get("s", 0) + 1e-6) / (s["h"] + 1e-6))
            s["s"] = 0.95 * s.get("s", 0) + 0.05 * step * step
            return rate * step
        case O.Adam():
            s["m"], s["v"] = 0.9 * s.get("m", 0) + 0.1 * g, 0.999 * s.get("v", 0) + 0.001 * g * g
            if isinstance(optimizer, O.AdamW):
                return rate * s["m"] / (1 - 0.9**t) / (np.sqrt(s["v"] / (1 - 0.999**t)) + 0.01)
            return rate * math.sqrt(1 - 0.999**t) / (1 - 0.9**t) * s["m"] / (np.sqrt(s["v"]) + 0.01)
    return rate * g / (np.sqrt(s["h"]) + 1e-8)


def linear_model(device="cpu", **settings):
    return fl.Model(fl.Net(L.InnerProduct(3, name="fc", **settings)(fl.Input("x", (4,)))), device=device)


def step(model, optimizer, random):
    model.forward({"x": random.normal(size=(2, 4))})
    model.backward({"fc": random.normal(size=(2, 3))})
    model.update(optimizer)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize(
    "optimizer",
    [
        O.SGD(0.1, 0.9, **COMMON),
        O.Nesterov(0.1, **COMMON),
        O.AdaGrad(0.1, **COMMON),
        O.RMSProp(0.1, **COMMON),
        O.AdaDelta(1.0, **COMMON),
        O.Adam(0.1, epsilon=0.01, **COMMON),
        O.AdamW(0.1, epsilon=0.01, **COMMON),
    ],
    ids=lambda optimizer: type(optimizer).__name__,
)
def test_updates_follow_their_formulas(optimizer, device):
    model, random = (
        linear_model(device, bias=fl.Parameter(fl.init.Gaussian(), rate=2, decay=0.5)),
        np.random.default_rng(0),
    )
    weights, states, norms = dict(model.parameters), {"fc.weight": {}, "fc.bias": {}}, []
    for t in range(5):
        step(model, optimizer, random)
        norms.append(math.hypot(*(np.linalg.norm(g) for g in model.gradients.values())))
        for name, rate, decay in (("fc.weight", 1, 1), ("fc.bias", 2, 0.5)):
            w, rate = weights[name].astype(np.float64), rate * optimizer.rate * 0.5 ** (t // 2)
            g = model.gradients[name] * min(1, 4 / norms[-1]) + decay * 0.02 * np.sign(w)
            g, w = (g, w - rate * decay * 0.1 * w) if isinstance(optimizer, O.AdamW) else (g + decay * 0.1 * w, w)
            weights[name] = w - expected_step(optimizer, g, rate, states[name], t + 1)
            np.testing.assert_allclose(model.parameters[name], weights[name], rtol=1e-5, atol=1e-6)
    assert min(norms) < 4 < max(norms)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_levenberg_marquardt_divides_by_the_mean_curvature_and_measures_it_anew(device):
    y = L.InnerProduct(1, bias=False, name="fc")(fl.Input("x", (3,)))
    model = fl.Model(fl.Net(L.EuclideanLoss()(y, fl.Input("target"))), device=device)
    optimizer = O.LevenbergMarquardt(0.1, mu=0.5, inertia=0.25, every=3, samples=8)
    random, direction = np.random.default_rng(0), 0
    inputs = random.normal(size=(5, 4, 3)) * [1, 3, 0.1]
    for t, measured in enumerate([inputs[:1], inputs[:2], inputs[:2], inputs[3:4], inputs[3:5]]):
        model.forward({"x": inputs[t], "target": random.normal(size=4)})
        model.backward()
        direction = 0.25 * direction + 0.75 * model.gradients["fc.weight"]
        expected = model.parameters["fc.weight"] - 0.1 * direction / (np.square(measured).mean((0, 1)) + 0.5)
        model.update(optimizer)
        np.testing.assert_allclose(model.parameters["fc.weight"], expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("per", ["output", "input"])
def test_norms_are_fixed_or_capped_for_each_unit(transposed, per):
    axis, norms = int(transposed == (per == "input")), {}
    for key, settings in {"free": {}, "fixed": {"norm": 1}, "capped": {"norm_limit": 1}}.items():
        model = linear_model(transposed=transposed, weight=fl.Parameter(norm_per=per, **settings))
        model.parameters["fc.weight"] = np.outer([0.1, 0.5, 1], [0.1, 0.5, 1, 1]).transpose(
            *((1, 0) if transposed else (0, 1))
        )
        step(model, O.SGD(0.01), np.random.default_rng(0))
        norms[key] = np.linalg.norm(model.parameters["fc.weight"], axis=axis)
    assert norms["free"].min() < 1 < norms["free"].max()
    np.testing.assert_allclose(norms["fixed"], 1, rtol=1e-6)
    np.testing.assert_allclose(norms["capped"], np.minimum(norms["free"], 1), rtol=1e-6)


def test_frozen_parameters_do_not_even_decay():
    model = linear_model(weight=fl.Parameter(frozen=True))
    before = model.parameters["fc.weight"]
    step(model, O.SGD(0.1, weight_decay=0.5), np.random.default_rng(0))
    np.testing.assert_array_equal(model.parameters["fc.weight"], before)
    assert model.parameters["fc.bias"].all()


@pytest.mark.parametrize(
    ("schedule", "values"),
    [
        (O.Step(0.1, 10), {9: 1, 10: 0.1, 25: 0.01}),
        (O.MultiStep(0.5, (3, 7)), {2: 1, 3: 0.5, 7: 0.25}),
        (O.Piecewise((3, 7), (0.2, 3)), {2: 1, 3: 0.2, 99: 3}),
        (O.Exponential(0.5, 10), {0: 1, 5: 0.5**0.5}),
        (O.Inverse(1e-4, 0.75), {10_000: 2**-0.75}),
        (O.Sigmoid(-0.1, 50), {50: 0.5, 60: 1 / (1 + math.e), 10**6: 0}),
        (O.Polynomial(2, 10), {5: 0.25, 12: 0}),
        (O.Polynomial(1, 10, final=0.2), {5: 0.6, 10: 0.2}),
        (O.Cosine(12), {0: 1, 4: 0.75, 12: 0}),
        (O.WarmUp(4, O.Cosine(12)), {0: 0.25, 3: 1, 8: 0.75}),
    ],
    ids=lambda value: type(value).__name__,
)
def test_schedules(schedule, values):
    assert {at: schedule(at) for at in values} == pytest.approx(values)


def test_plateau_cuts_after_a_stall_and_then_waits():
    losses = [5, 4, 3, 3, 3, 3, 3, 3, 3, 3, 3, 3, 3, 3]
    plateau = O.Plateau(0.5, window=4, threshold=0.1, most=2)
    assert [rate_multiplier(plateau, losses[:count]) for count in (5, 6, 9, 10, 14)] == [1, 0.5, 0.5, 0.25, 0.25]
    assert rate_multiplier(O.Plateau(0.5, window=2, metric="accuracy"), [0.1, 0.2, 0.15]) == 0.5


@pytest.mark.parametrize(
    "make",
    [
        lambda: O.SGD(-1),
        lambda: O.SGD("0.1"),
        lambda: O.SGD(0.1, momentum=1),
        lambda: O.Adam(schedule="cosine"),
        lambda: O.Step(0.1, 0),
        lambda: O.MultiStep(0.1, (5, 2)),
        lambda: O.Piecewise((1, 2), (0.5,)),
        lambda: O.Cosine()(0),
        lambda: O.Polyak(0),
        lambda: O.ContrastiveDivergence(0),
        lambda: fl.Parameter(norm=0),
    ],
)
def test_impossible_settings_are_refused(make):
    with pytest.raises(SettingError):
        make()
