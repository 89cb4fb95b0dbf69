"""Attention, embeddings, resizing and the weighted losses: bad input, extreme values, idle ranks and model files."""

import numpy as np
import pytest

import flowlayers as fl
from flowlayers.distributed.in_process import in_one_process
from flowlayers.errors import DataError, ModelFileError, NetError
from flowlayers.layers.layer import REGISTRY
from flowlayers.model.rank_model import ModelPart

L = fl.layers
IMAGE, TOKENS = (4, 5, 6), (3, 8)


def net_of(layer, *shapes):
    return fl.Net(layer(*(fl.Input(name, shape) for name, shape in zip("xy", shapes, strict=False)), name="out"))


@pytest.mark.parametrize(
    ("layer", "shapes", "message"),
    [
        (L.AdaptivePooling("max", 0), [IMAGE], "size must be a whole number from 1 up"),
        (L.ArgMax(top_k=5), [IMAGE], "top_k is 5, of 4 values"),
        (L.Attention(3), [TOKENS], "cannot cut a width of 8 into 3 equal heads"),
        (L.Attention(2), [IMAGE], "expects tokens"),
        (L.Attention(2), [TOKENS, (3, 4)], r"expects a second input of \(1, tokens, 8\)"),
        (L.Attention(2, causal="no"), [TOKENS], "causal must be one of False, True"),
        (L.DiceLoss(sigmoid="no"), [IMAGE, IMAGE], "sigmoid must be one of False, True"),
        (L.Resize(3, align_corners="no"), [IMAGE], "align_corners must be one of False, True"),
        (L.Resize(3, antialias="no"), [IMAGE], "antialias must be one of False, True"),
        (L.LayerNorm(np.inf), [IMAGE], "epsilon must be finite and above 0"),
        (L.Permute(((0, 1), 2)), [TOKENS], r"has no axis \(0, 1\)"),
        (L.Clip(1, 0), [IMAGE], "low must not be above high"),
        (L.Crop((1, 2), axis=1), [IMAGE], "size must be one number, or 3"),
        (L.DiceLoss(), [(1, 5, 6), (5, 6)], "set sigmoid=True"),
        (L.DropPath(1), [IMAGE], "ratio must be at least 0 and under 1"),
        (L.FocalLoss(alpha=2), [IMAGE, IMAGE], "alpha must be from 0 to 1"),
        (L.GELU("none"), [IMAGE], "approximate must be one of False, True"),
        (L.GroupNorm(3), [IMAGE], "cannot cut 4 channels into 3 equal groups"),
        (L.HuberLoss(0), [IMAGE, IMAGE], "delta must be finite and above 0"),
        (L.LayerNorm(axis=0), [IMAGE], "axis cannot be that of the batch"),
        (L.LayerNorm(axes=2), [IMAGE], "has no 2 axes from 3 on"),
        (L.MatMul(), [TOKENS, TOKENS], "cannot multiply rows of 8 values by columns of 3"),
        (L.Permute((2, 3, 1)), [IMAGE], "axes must name each of the input's 4 axes once"),
        (L.Resize(), [IMAGE], "takes one of a size, a scale and a second input"),
        (L.Resize(scale=0.1), [IMAGE], "leaves no output"),
        (L.Resize(3, mode="nearest", antialias=True), [IMAGE], "do not apply to 'nearest'"),
        (L.SigmoidCrossEntropyLoss(positive_weight=-1), [IMAGE, IMAGE], "positive_weight must be finite and from 0 up"),
        (L.SoftmaxLoss(class_weights=(1, 2)), [(4,), ()], "a number for each of 4 classes"),
    ],
)
def test_a_bad_setting_is_refused_with_its_cause(layer, shapes, message):
    with pytest.raises(NetError, match=f"out: .*{message}"):
        net_of(layer, *shapes)


def test_a_bad_index_or_label_in_a_batch_is_refused():
    with pytest.raises(DataError, match="expects indices from 0 to 4, but row 1 of the batch has -1"):
        fl.Model(net_of(L.Embedding(5, 2), ())).predict({"x": [4, -1]})
    with pytest.raises(DataError, match="expects labels from 0 to 2, but row 0 of the batch has 3"):
        fl.Model(net_of(L.DiceLoss(), (3,), ())).forward({"x": np.ones((1, 3)), "y": [3]})


def test_soft_targets_stay_floats_and_their_likeliest_class_is_the_label():
    model, targets = fl.Model(net_of(L.SoftmaxLoss(), (2,), (2,))), np.array([[0.3, 0.7], [0.6, 0.4]])
    metrics = model.evaluate([{"x": np.log([[0.2, 0.8]] * 2), "y": targets}])
    assert metrics == pytest.approx({"loss": -(targets @ np.log([0.2, 0.8])).mean(), "accuracy": 0.5})
    for bad in (255, -1):
        with pytest.raises(DataError, match=f"out: expects soft targets from 0 to 1, but y has {bad}"):
            model.evaluate([{"x": targets, "y": np.array([[0, bad], [1, 0]])}])


@pytest.mark.parametrize(
    ("layer", "targets"),
    [(L.SoftmaxLoss(gamma=0.5), [0, 1]), (L.FocalLoss(0.5, None, normalization="batch"), [[1, 0], [1, 1]])],
)
def test_a_focal_loss_stays_finite_where_it_is_saturated(layer, targets):
    model = fl.Model(net_of(layer, (2,), np.shape(targets)[1:]))
    dump = model.dump({"x": np.array([[200.0, -200], [200, -200]]), "y": np.array(targets)})
    np.testing.assert_allclose(dump.gradients["x"][:, 1], [0, -0.5], atol=1e-6)


def test_argmax_gives_whole_numbers_and_takes_equal_values_in_order():
    found = fl.Model(net_of(L.ArgMax(top_k=4), (4,))).predict({"x": [[1, -np.inf, 1, -np.inf]]})["out"]
    assert (found.dtype, found.tolist()) == (np.int32, [[0, 2, 1, 3]])


@pytest.mark.parametrize("loss", [L.DiceLoss(), L.SoftmaxLoss(class_weights=(0.1, 0.3, 0.02))])
def test_a_loss_over_the_whole_batch_is_right_where_a_rank_has_no_records(loss):
    net = fl.Net(loss(L.InnerProduct(3, name="dense")(fl.Input("x", (2,))), fl.Input("y")))
    batch = {"x": np.array([[1.0, 2], [-1, 0.5]]), "y": np.array([0, 2])}

    def step(ranks):
        model = ModelPart(net, ranks, device="cpu", threads=1) if ranks else fl.Model(net)
        model.learn({name: np.array_split(x, 3)[ranks.rank] for name, x in batch.items()} if ranks else batch)
        return [model.take_metrics()["loss"], *model.gradients["dense.weight"].ravel()]

    np.testing.assert_allclose(in_one_process(3, step)[0], step(None), atol=1e-6)


def test_a_users_layer_may_keep_a_name_that_a_built_in_layer_has_since_taken(tmp_path, monkeypatch):
    monkeypatch.setitem(REGISTRY, "SiLU", L.SiLU)

    @L.register
    class SiLU(L.Elementwise):
        def value(self, x):
            return x + 1

    fl.Model(fl.Net(SiLU()(L.SiLU()(fl.Input("x", (2,)))))).save(tmp_path / "model")
    assert [type(node.layer) for node in fl.load(tmp_path / "model").net.nodes] == [L.SiLU, SiLU]
    REGISTRY["SiLU"] = L.SiLU
    with pytest.raises(ModelFileError, match="needs the layer types SiLU; first import"):
        fl.load(tmp_path / "model")
