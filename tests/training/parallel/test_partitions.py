"""Partitioned nets, with all ranks in this process, against the same nets uncut."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import flowlayers as fl
from flowlayers.distributed.in_process import in_one_process
from flowlayers.errors import DataError, DivergedError
from flowlayers.layers.layer import as_list
from flowlayers.model.rank_model import ModelPart
from tests.layers.cases import CASES

L, either = fl.layers, st.sampled_from
PLACES = st.fixed_dictionaries({"partition_dim": either([0, 1, 1, None, "net"]), "on_rank": st.integers(0, 3)})
SGD = fl.optim.SGD(0.1, momentum=0.9, weight_decay=0.1)


def scattered(**settings):
    return fl.Parameter(fl.init.Uniform(-1, 1), **settings)


def share(batch, cuts, rank):
    """`cuts` are fractions of each field's rows, so a share may be empty."""
    return {name: np.split(rows, [round(cut * len(rows)) for cut in cuts])[rank] for name, rows in batch.items()}


def observe(model, batch, optimizer, steps):
    seen = {}
    for step in range(steps):
        model.learn(batch)
        seen |= {f"{step}: gradient of {name}": values for name, values in model.gradients.items()}
        seen |= {f"{step}: {key}": value for key, value in model.take_metrics().items()}
        model.update(optimizer)
    return seen | dict(model.parameters) | {f"test {key}": value for key, value in model.evaluate([batch]).items()}


def check_same(net, batch, cuts, optimizer=SGD, steps=1, **settings):
    settings = {"device": "cpu", "threads": 1, "seed": 3, **settings}
    expected = observe(fl.Model(net, **settings), batch, optimizer, steps)
    found = in_one_process(
        len(cuts) + 1,
        lambda ranks: observe(ModelPart(net, ranks, **settings), share(batch, cuts, ranks.rank), optimizer, steps),
    )
    assert found[0].keys() == expected.keys()
    for key, value in expected.items():
        scale = max(1, np.abs(value).max())
        np.testing.assert_allclose(found[0][key], value, rtol=0, atol=1e-4 * scale, equal_nan=False, err_msg=key)
        for other in found[1:]:
            np.testing.assert_array_equal(other[key], found[0][key], err_msg=key)


CUTS = st.lists(either([0.5, 0.3, 0.7, 0, 1]), min_size=1, max_size=3).map(sorted)


@pytest.mark.parametrize("name", sorted(CASES))
@settings(max_examples=6)
@given(data=st.data())
def test_every_layer_gives_the_same_however_it_and_its_neighbours_lie(name, data):
    layer, arrays, options = data.draw(CASES[name])
    batch = {f"x{k}": array for k, array in enumerate(arrays)}
    inputs = [fl.Input(key, array.shape[1:], batch_size=len(array)) for key, array in batch.items()]
    for k, array in enumerate(arrays):
        if array.dtype.kind == "f" and array.ndim > 1 and k not in options.get("constant", ()):
            inputs[k] = L.Bias(**data.draw(PLACES))(inputs[k])
    outputs = as_list(replace(layer, **data.draw(PLACES))(*inputs))
    heads = [
        L.SumLoss(**data.draw(PLACES))(L.Scale(scattered(), axes=0)(L.Tanh(inner=0.3, **data.draw(PLACES))(output)))
        for output in outputs
    ]
    ends = outputs if isinstance(layer, L.Loss) else heads
    check_same(fl.Net(*ends, partition_dim=data.draw(either([0, 1, None]))), batch, data.draw(CUTS), fuse=False)


@st.composite
def nets(draw):
    """Branches, joins, tied and frozen weights, blocked gradients, and losses with ignored labels."""

    def placed(kind, *arguments, **more):
        return kind(*arguments, **more, **draw(PLACES))

    image, channels = fl.Input("image", (2, 4, 4)), draw(st.integers(2, 5))
    tied = placed(L.Convolution, channels, 1)
    values = [placed(L.Convolution, channels, 3, pad=1, frozen=draw(either([False, False, True])))(image)]
    makers = [
        lambda x, y: placed(L.Convolution, channels, 3, pad=1, weight=fl.Parameter(norm_limit=0.5))(x),
        lambda x, y: placed(L.Convolution, channels, 1, weight=fl.Parameter(norm=1, norm_per="input"))(x),
        lambda x, y: placed(L.BatchNorm, epsilon=0.01)(x),
        lambda x, y: placed(L.Dropout, 0.3)(x),
        lambda x, y: placed(L.Add)(x, y),
        lambda x, y: placed(L.Tanh)(x),
        lambda x, y: tied(x),
        lambda x, y: placed(L.Convolution, channels, 1, weight=tied.weight)(x),
        lambda x, y: placed(L.Add)(x, placed(L.StopGradient)(y)),
        lambda x, y: placed(L.Convolution, channels, 1)(placed(L.Concat)(x, y)),
        lambda x, y: placed(L.Probe)(x),
        lambda x, y: placed(L.Tanh, phases=("train",))(x),
    ]
    for _ in range(draw(st.integers(2, 6))):
        values.append(draw(either(makers))(values[-1], draw(either(values))))
    scores = placed(L.InnerProduct, 3, transposed=draw(st.booleans()))(placed(L.Pooling, "average", 2)(values[-1]))
    losses = [placed(L.SoftmaxLoss, ignore_label=draw(either([None, 1])))(scores, fl.Input("label"))]
    if draw(st.booleans()):
        guess = placed(L.InnerProduct, 2)(draw(either(values)))
        losses.append(placed(L.EuclideanLoss, scale=draw(either([0.5, 0])))(guess, fl.Input("target", (2,))))
    return fl.Net(*losses, partition_dim=draw(either([0, 1, None])))


def batch_of(count, seed=0):
    random = np.random.default_rng(seed)
    fields = {"image": (count, 2, 4, 4), "target": (count, 2)}
    return {name: random.normal(size=shape) for name, shape in fields.items()} | {"label": np.arange(count) % 3}


@settings(max_examples=60)
@given(nets(), st.integers(1, 7), CUTS, either([SGD, replace(SGD, clip_norm=0.1)]))
def test_random_nets_under_random_partitionings_give_the_uncut_loss_and_gradients(net, count, cuts, optimizer):
    check_same(net, batch_of(count), cuts, optimizer, steps=2, fuse=False)


@settings(max_examples=8)
@given(nets(), CUTS)
def test_they_do_so_when_fused(net, cuts):
    check_same(net, batch_of(5), cuts, steps=2)


def hybrid(norm=None, **dense):
    x = L.Convolution(4, 3, pad=1, bias=False, name="conv")(fl.Input("image", (2, 4, 4)))
    x = L.Tanh()((norm or L.BatchNorm(name="norm"))(x))
    x = L.InnerProduct(3, name="scores", partition_dim=1, **dense)(x)
    return fl.Net(L.SoftmaxLoss()(x, fl.Input("label")))


@pytest.mark.parametrize("cuts", [[0.4], [0, 0.6]])
def test_the_second_order_pass_crosses_ranks_too(cuts):
    check_same(hybrid(), batch_of(5), cuts, fl.optim.LevenbergMarquardt(0.01), steps=2)


def test_a_gpu_exchanges_through_the_host():
    x = L.InnerProduct(2, partition_dim=None, on_rank=1)(L.Bias()(fl.Input("target", (2,))))
    net = fl.Net(L.EuclideanLoss()(x, fl.Input("target", (2,))))
    check_same(net, {"target": batch_of(3)["target"]}, [0, 0.4], device="cuda")


@pytest.mark.parametrize(("place", "persistent"), list(itertools.product([0, None], [False, True])))
def test_contrastive_divergence_draws_the_same_samples(place, persistent):
    net = fl.Net(L.RBM(5, partition_dim=place, on_rank=1)(L.Sigmoid()(fl.Input("image", (2, 4, 4)))))
    algorithm = fl.optim.ContrastiveDivergence(2, persistent, sample_visible=True)
    check_same(net, batch_of(5), [0, 0.4], steps=3, algorithm=algorithm)


def test_batch_norm_per_rank_normalises_each_share_alone_and_keeps_one_running_mean():
    net, batch = hybrid(L.BatchNorm(per_rank=True, name="norm")), batch_of(6)

    def step(model, rows):
        model.learn(rows)
        return model.take_metrics()["loss"], model.gradients["conv.weight"], model.parameters["norm.running_mean"]

    alone = [step(fl.Model(net, device="cpu"), share(batch, [1 / 3], rank)) for rank in (0, 1)]
    found = in_one_process(
        3, lambda ranks: step(ModelPart(net, ranks, device="cpu"), share(batch, [1 / 3, 1], ranks.rank))
    )
    for together in found:
        for ours, first, second in zip(together, *alone, strict=True):
            np.testing.assert_allclose(ours, first / 3 + second * 2 / 3, atol=1e-5)


class Centre(L.Tanh):
    """It mixes records, though its base does not."""

    def forward(self, call, x):
        return x - x.mean(0, keepdims=True)

    def backward(self, call, dy, x):
        return dy - dy.mean(0, keepdims=True)


class SharedCentre(L.Layer):
    separable = (0, 1)

    def forward(self, call, x):
        return x - call.total(x.sum(0, keepdims=True))[0] / call.records(x)

    def backward(self, call, dy, x):
        return self.forward(call, dy)


@pytest.mark.parametrize(("kind", "whole"), [(Centre, True), (SharedCentre, False)])
def test_a_users_layer_stays_whole_unless_it_says_how_to_split_it(kind, whole):
    net = hybrid(kind(name="centre"))
    check_same(net, batch_of(5), [0, 0.4])
    assert ("centre cannot be split, so it runs whole on rank 0" in net.summary(5, ranks=3)) == whole


def test_a_rank_holds_only_its_own_features():
    held = in_one_process(2, lambda ranks: ModelPart(hybrid(), ranks, device="cpu")._store.parameters)
    assert [(each["scores.weight"].shape, each["conv.weight"].shape[0]) for each in held] == [
        ((1, 64), 4),
        ((2, 64), 4),
    ]


def test_a_nan_on_one_rank_is_named_on_all():
    batch = batch_of(4)
    batch["image"][3] = np.nan

    def work(ranks):
        with pytest.raises(DivergedError, match="the input 'image' holds NaN"):
            ModelPart(hybrid(), ranks, device="cpu").learn(share(batch, [0, 0.5], ranks.rank))

    in_one_process(3, work)


def test_ranks_whose_records_differ_in_shape_are_told_so():
    def work(ranks):
        ModelPart(hybrid(), ranks, device="cpu").learn({"image": np.zeros((1, 2, 4, 4 + ranks.rank)), "label": [0]})

    with pytest.raises(DataError, match=r"image: .* \(2, 4, 4\) and \(2, 4, 5\)"):
        in_one_process(2, work)


def test_ranks_that_wait_for_each_other_fail_and_do_not_hang():
    with pytest.raises(RuntimeError, match="wait for each other"):
        in_one_process(2, lambda ranks: ranks.wait(ranks.start_receive(np.zeros(1), 1 - ranks.rank)))
