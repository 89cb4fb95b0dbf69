"""The float64 references follow PyTorch's conventions. test_every_layer.py holds the layers to the references."""

import itertools

import numpy as np
import pytest

import flowlayers as fl
from flowlayers import layers as L
from tests.layers.references import REFERENCES

torch = pytest.importorskip("torch")
F = torch.nn.functional
RANDOM = np.random.default_rng(0)
X, Y = RANDOM.normal(0, 2, (2, 3, 4, 7, 9))
LABELS, SOFT = RANDOM.integers(0, 4, (3, 7, 9)), RANDOM.dirichlet(np.ones(4), (3, 7, 9)).transpose(0, 3, 1, 2)
WEIGHTS = (0.5, 2.0, 0.0, 1.25)
T = torch.from_numpy


def agrees(layer, expected, *inputs, **parameters):
    ours = REFERENCES[type(layer).__name__](layer, *inputs, **parameters)
    np.testing.assert_allclose(ours, expected.detach().numpy(), atol=1e-9, rtol=0, strict=True, err_msg=repr(layer))


def test_activations_and_pooling():
    for layer, function in [
        (L.GELU(), F.gelu),
        (L.GELU(approximate=True), lambda x: F.gelu(x, approximate="tanh")),
        (L.SiLU(), F.silu),
        (L.HardSwish(), F.hardswish),
        (L.HardSigmoid(), F.hardsigmoid),
        (L.AdaptivePooling("max", (3, 11)), lambda x: F.adaptive_max_pool2d(x, (3, 11))),
        (L.AdaptivePooling("average", (5, 4)), lambda x: F.adaptive_avg_pool2d(x, (5, 4))),
    ]:
        agrees(layer, function(T(X)), X)


def test_normalisation():
    weight, bias = Y[0, :2]
    agrees(L.LayerNorm(axis=2, axes=2), F.layer_norm(T(X), (7, 9), T(weight), T(bias)), X, weight=weight, bias=bias)
    agrees(L.RMSNorm(), F.rms_norm(T(X), (9,), T(weight[0]), 1e-6), X, weight=weight[0])
    weight, bias = Y[0, 0, :2, :4]
    agrees(L.GroupNorm(2), F.group_norm(T(X), 2, T(weight), T(bias)), X, weight=weight, bias=bias)


@pytest.mark.parametrize("mode", ["bilinear", "bicubic", "nearest"])
def test_resizing(mode):
    flags = [(False, False)] if mode == "nearest" else itertools.product([False, True], repeat=2)
    ways = [((3, 20), None), ((1, 9), None), ((13, 2), None), (None, 2), (None, (0.5, 1.7)), (None, 0.3)]
    ways += [(None, 1.1), (None, 2.1)]
    for (corners, antialias), (size, scale) in itertools.product(flags, ways):
        expected = F.interpolate(T(X), size, scale, mode, None if mode == "nearest" else corners, antialias=antialias)
        agrees(L.Resize(size, scale, mode, corners, antialias), expected, X)


@pytest.mark.parametrize(("causal", "context"), [(False, X[:, 0]), (True, X[:, 0]), (False, Y[:, 0, :5])])
def test_attention(causal, context):
    peer = torch.nn.MultiheadAttention(9, 3, batch_first=True, dtype=torch.float64).requires_grad_(False)
    names, random = ["qkv_weight", "qkv_bias", "out_weight", "out_bias"], np.random.default_rng(1)
    parameters = {
        name: values.copy_(T(random.normal(0, 0.3, values.shape))).numpy()
        for name, values in zip(names, peer.parameters(), strict=True)
    }
    expected = peer(T(X[:, 0]), T(context), T(context), attn_mask=T(~np.tri(7, dtype=bool)) if causal else None)[0]
    agrees(L.Attention(3, causal=causal), expected, X[:, 0], context, **parameters)


@pytest.mark.parametrize("smoothing", [0.0, 0.2])
@pytest.mark.parametrize("weights", [None, WEIGHTS])
def test_cross_entropy_with_class_weights_and_soft_targets(weights, smoothing):
    options = {"weight": weights and T(np.array(weights)), "label_smoothing": smoothing}
    layer = L.SoftmaxLoss(ignore_label=1, smoothing=smoothing, class_weights=weights)
    agrees(layer, F.cross_entropy(T(X), T(LABELS), ignore_index=1, **options), X, LABELS)
    agrees(layer, F.cross_entropy(T(X), T(SOFT), **options), X, SOFT)


def test_the_other_losses():
    agrees(L.HuberLoss(0.7), F.huber_loss(T(X), T(Y), delta=0.7), X, Y)
    expected = F.binary_cross_entropy_with_logits(T(X), T(SOFT), pos_weight=T(np.reshape(WEIGHTS, (4, 1, 1))))
    agrees(L.SigmoidCrossEntropyLoss(normalization="all", positive_weight=WEIGHTS), expected, X, SOFT)
    masks = (Y > 0).astype(float)
    entropy = F.binary_cross_entropy_with_logits(T(X), T(masks), reduction="none")
    agrees(L.FocalLoss(), (T(0.75 - masks / 2) * (1 - torch.exp(-entropy)) ** 2 * entropy).mean(), X, masks)
    entropy = F.cross_entropy(T(X), T(LABELS), reduction="none")
    agrees(L.SoftmaxLoss(gamma=1.5), ((1 - torch.exp(-entropy)) ** 1.5 * entropy).mean(), X, LABELS)


@pytest.mark.parametrize("mode", ["bilinear", "nearest"])
@pytest.mark.parametrize(("size", "scale"), [((46, 82), None), (None, (1.03, 2.1))])
def test_the_layer_itself_resizes_as_pytorch_does_where_rounding_decides(mode, size, scale):
    x = np.random.default_rng(2).normal(size=(1, 1, 14, 2)).astype(np.float32)
    model = fl.Model(fl.Net(L.Resize(size, scale, mode, name="y")(fl.Input("x", x.shape[1:]))))
    np.testing.assert_allclose(model.predict({"x": x})["y"], F.interpolate(T(x), size, scale, mode), atol=1e-5)
