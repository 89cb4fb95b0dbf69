import copy
import gc
import json
import pickle

import numpy as np
import pytest
import safetensors.numpy

import flowlayers as fl
from flowlayers.errors import DataError, DivergedError, ModelFileError, NetError
from flowlayers.net.plan import Plan

L = fl.layers
RANDOM = np.random.default_rng(0)
BATCH = {"image": RANDOM.normal(size=(7, 2, 6, 6)).astype(np.float32), "label": RANDOM.integers(3, size=7)}


def small(filters=4, classes=3, extra=None, **settings):
    x = L.Convolution(filters, 3, name="conv")(fl.Input("image", (2, 6, 6)))
    x = L.ReLU(name="relu")(L.Pooling("max", 2)((extra or L.Identity())(x)))
    net = fl.Net(L.SoftmaxLoss(name="softmax")(L.InnerProduct(classes, name="scores")(x), fl.Input("label")))
    return fl.Model(net, **{"device": "cpu", **settings})


def rows(start, stop):
    return {name: values[start:stop] for name, values in BATCH.items()}


def train(model, steps):
    losses = []
    for _ in range(steps):
        losses.append(model.forward(BATCH)["loss"])
        model.backward()
        model.update(fl.optim.SGD(0.05, momentum=0.9))
    return losses


def test_a_hand_written_loop_learns_and_repeats_bit_for_bit():
    first, second, other = (train(small(extra=L.Dropout(0.1), seed=seed), 40) for seed in (0, 0, 1))
    assert first == second != other
    assert first[-1] < first[0] / 5


def test_cuda_follows_the_cpu():
    assert train(small(device="cuda"), 2) == pytest.approx(train(small(), 2), rel=1e-5)


def test_accumulated_short_batches_give_the_gradient_of_the_whole():
    whole, parts = small(), small()
    whole.forward(BATCH)
    whole.backward()
    for start, stop in ((0, 4), (4, 5), (5, 7)):
        parts.forward(rows(start, stop))
        parts.backward(accumulate=True)
    for name, gradient in whole.gradients.items():
        np.testing.assert_allclose(parts.gradients[name], gradient, atol=1e-6)


def test_given_gradients_add_to_the_loss_and_do_not_repeat_its_side_effects():
    plain, seeded = small(extra=L.BatchNorm(name="norm")), small(extra=L.BatchNorm(name="norm"))
    for model, gradients in ((plain, None), (seeded, {"scores": np.ones((7, 3))})):
        model.forward(BATCH)
        model.backward(gradients)
    np.testing.assert_allclose(seeded.gradients["scores.bias"], plain.gradients["scores.bias"] + 7, rtol=1e-6)
    np.testing.assert_array_equal(seeded.parameters["norm.running_mean"], plain.parameters["norm.running_mean"])


def test_transposed_tied_weights_get_both_gradients():
    x, encoder = fl.Input("x", (4,)), L.InnerProduct(2, bias=False, name="code")
    y = L.InnerProduct(4, transposed=True, weight=encoder.weight, bias=False)(encoder(x))
    model, data = fl.Model(fl.Net(L.EuclideanLoss()(y, x)), device="cpu"), RANDOM.normal(size=(5, 4))
    model.forward({"x": data})
    model.backward()
    weight = model.parameters["code.weight"]
    error = (data @ weight.T @ weight - data) / 5
    np.testing.assert_allclose(model.gradients["code.weight"], weight @ (data.T @ error + error.T @ data), atol=1e-5)


def test_results_are_copies_and_predicting_between_passes_disturbs_nothing():
    model = small()
    expected = model.dump(BATCH).gradients["conv.weight"]
    scores = model.forward(BATCH)["scores"]
    np.testing.assert_allclose(model.predict({"image": BATCH["image"]}, batch_size=3)["scores"], scores, atol=1e-6)
    kept = scores.copy()
    model.dump(rows(0, 3))
    model.backward()
    np.testing.assert_allclose(model.gradients["conv.weight"], expected, atol=1e-6)
    train(model, 2)
    np.testing.assert_array_equal(scores, kept)
    with pytest.raises(ValueError, match="read-only"):
        model.parameters["conv.bias"][0] = 1


@pytest.mark.parametrize(
    ("change", "error", "complaint"),
    [
        ({"label": [0, 1, 2, 3, 0, 0, 0]}, DataError, "softmax: expects labels from 0 to 2, but row 3 .* has 3"),
        ({"label": [0, -1, 0, 0, 0, 0, 0]}, DataError, "row 1 .* has -1"),
        ({"label": [0.5] * 7}, DataError, "has 0.5"),
        ({"label": [0] * 6}, NetError, r"softmax: .*label gives \(6,\)"),
        ({"label": ["a"] * 7}, NetError, "label: expects numbers"),
        ({"image": np.ones((7, 3, 6, 6))}, NetError, r"conv: its weight is \(4, 2, 3, 3\), but this input needs"),
        ({"image": np.ones((7, 2, 9, 9))}, NetError, r"scores: .*relu gives \(7, 4, 3, 3\)"),
        ({"image": np.ones((7, 6, 6))}, NetError, r"image: expects \(N, 2, 6, 6\), but the batch has \(7, 6, 6\)"),
        ({"image": np.full((7, 2, 6, 6), np.nan)}, DivergedError, "the input 'image' holds NaN"),
    ],
)
def test_a_batch_that_does_not_fit_is_explained(change, error, complaint):
    with pytest.raises(error, match=complaint):
        small().forward(BATCH | change)


def test_a_nan_names_the_first_layer_that_made_it():
    with pytest.raises(DivergedError, match="it arose in root,"):
        small(extra=L.Power(0.5, name="root")).forward(BATCH)
    model = small()
    model.parameters["scores.bias"] = [0, np.inf, 0]
    with pytest.raises(DivergedError, match=r"scores, whose scores.bias is not finite"):
        model.forward(BATCH)


@pytest.mark.parametrize("change", ["update", "assign", "statistics"])
def test_predictions_follow_every_change_of_the_parameters(change):
    model, plain = small(extra=L.BatchNorm()), small(extra=L.BatchNorm(), fuse=False)
    before = model.predict(BATCH)["scores"]
    if change == "assign":
        model.parameters["conv.weight"] = -model.parameters["conv.weight"]
    else:
        model.forward(BATCH)
    if change == "update":
        model.backward()
        before = model.predict(BATCH)["scores"]
        model.update(fl.optim.SGD(0.5))
    plain.load_weights(model.parameters)
    np.testing.assert_allclose(model.predict(BATCH)["scores"], plain.predict(BATCH)["scores"], atol=1e-5)
    assert abs(model.predict(BATCH)["scores"] - before).max() > 0.01


def test_a_profile_accounts_for_each_layer_and_changes_no_parameter():
    model = small(extra=L.BatchNorm())
    before, profile = dict(model.parameters), model.profile(BATCH, repeats=2)
    np.testing.assert_equal(dict(model.parameters), before)
    assert {node.name for node in model.net.nodes} <= set(profile.layers)
    forward = 2 * 7 * 4 * 4 * 4 * 2 * 3 * 3
    assert 2 * forward <= profile.layers["conv"].flops < 2.2 * forward  # The images need no gradient.
    assert str(profile).splitlines()[-1].split()[::3] == ["total", "100.0%"]


def test_learned_metrics_are_exact_over_a_long_run():
    model = fl.Model(fl.Net(L.SumLoss()(fl.Input("x"))), device="cpu")
    for value in (1e4, *[1e-4] * 3000):
        model.learn({"x": [value]})
    assert model.take_metrics()["loss"] == pytest.approx(10_000.3 / 3001, rel=1e-7)
    model.learn({"x": [2.0]})
    assert model.take_metrics() == {"loss": 2}


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_a_model_of_its_own(duplicate):
    model = small()
    train(model, 2)
    twin, before = duplicate(model), dict(model.parameters)
    np.testing.assert_equal(dict(twin.parameters), before)
    train(twin, 1)
    np.testing.assert_equal(dict(model.parameters), before)
    assert (model.step, twin.step) == (2, 3)


def test_accumulated_passes_may_reach_different_parameters():
    x = fl.Input("x", (2,))
    model = fl.Model(fl.Net(L.Bias(name="a")(x), L.Bias(name="b")(x)), device="cpu")
    for head, size in (("b", 100), ("a", 2), ("b", 6)):
        model.forward({"x": np.ones((1, 2))})
        model.backward({head: np.full((1, 2), size)}, accumulate=True)
        if size == 100:
            model.update(fl.optim.SGD(0.1))
    assert {name: values.tolist() for name, values in model.gradients.items()} == {"a.bias": [1, 1], "b.bias": [3, 3]}


def test_a_model_can_go_on_after_a_bad_batch():
    model = small(extra=L.BatchNorm())
    before = model.predict(BATCH, outputs="scores")["scores"]
    with pytest.raises(DivergedError):
        model.learn(BATCH | {"image": np.full_like(BATCH["image"], np.inf)})
    np.testing.assert_array_equal(model.predict(BATCH)["scores"], before)
    assert np.diff(train(model, 2)) < 0


def test_batches_of_many_shapes_are_all_counted_but_few_plans_are_kept():
    model = fl.Model(fl.Net(L.SumLoss()(fl.Input("x"))), device="cpu")
    for size in range(1, 31):
        model.learn({"x": np.ones(size)})
    gc.collect()
    assert sum(isinstance(each, Plan) and each.store is model._store for each in gc.get_objects()) <= 16
    assert model.take_metrics() == {"loss": 15.5}


def test_each_forward_pass_draws_a_new_dropout_mask():
    model = small(extra=L.Dropout())
    assert model.forward(BATCH)["loss"] != model.forward(BATCH)["loss"]


def test_a_target_that_comes_first_is_not_needed_to_predict():
    guess = L.Bias(name="guess")(fl.Input("x", (2,)))
    model = fl.Model(fl.Net(L.EuclideanLoss()(fl.Input("target", (2,)), guess)), device="cpu")
    assert list(model.predict({"x": np.ones((1, 2))})) == ["guess"]


def test_calls_out_of_order_are_refused():
    model = small()
    with pytest.raises(NetError, match="label: the net needs this field, but the batch has image"):
        model.forward({"image": BATCH["image"]})
    train(model, 1)
    with pytest.raises(NetError, match="backward needs a forward"):
        model.backward()
    with pytest.raises(NetError, match="update needs a backward"):
        model.update(fl.optim.SGD(0.1))
    model.learn(BATCH)
    model.forward(BATCH)
    with pytest.raises(NetError, match="update before the next forward"):
        model.update(fl.optim.LevenbergMarquardt(0.1))


def test_a_saved_model_predicts_the_same_and_is_plain_safetensors(tmp_path):
    model = small(extra=L.BatchNorm())
    train(model, 3)
    model.save(tmp_path / "model.safetensors")
    loaded = fl.load(tmp_path, device="cpu")
    np.testing.assert_array_equal(loaded.predict(BATCH)["scores"], model.predict(BATCH)["scores"])
    assert loaded.step == 3
    assert safetensors.numpy.load_file(tmp_path / "model.safetensors")["conv.weight"].shape == (4, 2, 3, 3)


def test_sharing_and_settings_survive_saving(tmp_path):
    tied = fl.Parameter(rate=2, norm=1, name="tied")
    norm, x = L.BatchNorm(frozen=True, phases=("test",)), fl.Input("x", (3,))
    y = L.InnerProduct(3, weight=tied, transposed=True)(norm(L.InnerProduct(3, weight=tied, bias=False)(norm(x))))
    model = fl.Model(fl.Net(*L.Slice(points=(1,))(y)), device="cpu")
    model.save(tmp_path / "first")
    fl.load(tmp_path / "first", device="cpu").save(tmp_path / "second")
    assert (tmp_path / "first").read_bytes() == (tmp_path / "second").read_bytes()


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        (lambda header: header.update(version=99), "format version 99"),
        (lambda header: header["net"]["nodes"][0].update(type="os.system"), "needs the layer types os.system"),
        (lambda header: header["net"]["nodes"][0].update(inputs=["relu"]), "conv: .*cycle"),
        (lambda header: header["net"]["nodes"][0]["settings"].update(filters=5), "conv.weight: the net has"),
        (lambda header: header.pop("net"), "damaged"),
    ],
)
def test_a_bad_header_is_explained(tmp_path, damage, complaint):
    path, model = tmp_path / "model", small()
    model.save(path)
    with safetensors.safe_open(path, "numpy") as file:
        header = json.loads(file.metadata()["flowlayers"])
    damage(header)
    safetensors.numpy.save_file(dict(model.parameters), path, {"flowlayers": json.dumps(header)})
    with pytest.raises(ModelFileError, match=complaint):
        fl.load(path, device="cpu")


def test_missing_and_truncated_files_are_named(tmp_path):
    with pytest.raises(ModelFileError, match="absent: no such file"):
        fl.load(tmp_path / "absent")
    small().save(tmp_path / "cut")
    (tmp_path / "cut").write_bytes((tmp_path / "cut").read_bytes()[:-9])
    with pytest.raises(ModelFileError, match="cut: cannot be read"):
        fl.load(tmp_path / "cut")


def test_weights_load_by_name_whole_in_part_or_trimmed():
    source = dict(small(seed=1).parameters) | {"other": np.zeros(1)}
    new_head = small(classes=5)
    before = new_head.parameters["conv.weight"]
    with pytest.raises(NetError, match=r"scores.weight: the net has \(5, 16\), the weights \(3, 16\)"):
        new_head.load_weights(source)
    np.testing.assert_array_equal(new_head.parameters["conv.weight"], before)
    report = new_head.load_weights(source, partial=True)
    assert (report.loaded, list(report.skipped), report.unused) == (
        ["conv.weight", "conv.bias"],
        ["scores.weight", "scores.bias"],
        ["other"],
    )
    np.testing.assert_array_equal(new_head.parameters["conv.weight"], source["conv.weight"])

    thinner = small(filters=2)
    assert thinner.load_weights(source, trim=True).trimmed == ["conv.weight", "conv.bias", "scores.weight"]
    np.testing.assert_array_equal(thinner.parameters["scores.weight"], source["scores.weight"][:, :8])
