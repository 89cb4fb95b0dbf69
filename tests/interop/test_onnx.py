import json

import numpy as np
import onnx
import pytest

import flowlayers as fl
from flowlayers import layers as L
from flowlayers.errors import ModelFileError
from flowlayers.layers.detection import DetectionOutput
from flowlayers.layers.layer import REGISTRY
from flowlayers.tools.finetune import resnet18
from tests.interop.exportable import FOR_CAFFE, ONLY_FOR_ONNX, net_of
from tests.interop.onnx_running import check_any_batch, exported, interpreted, layer_of, model_of, operators
from tests.interop.writing import CPU, close, noise, randomised

EXPORTABLE = sorted({*FOR_CAFFE, *ONLY_FOR_ONNX})


def check(model, path, *batches):
    """Compares onnxruntime with the compiled model."""
    runtime = exported(model, path)
    for images in batches:
        ours = model.predict({"image": images})
        assert [output.name for output in runtime.get_outputs()] == list(ours)
        for theirs, values in zip(runtime.run(None, {"image": images}), ours.values(), strict=True):
            close(theirs, values)
    return runtime


@pytest.mark.parametrize("name", EXPORTABLE)
def test_onnxruntime_matches_a_layer_at_any_batch_size(name, tmp_path):
    net = net_of(*({name: table.get(name, [])} for table in (FOR_CAFFE, ONLY_FOR_ONNX)))
    model = randomised(net)
    runtime = exported(model, tmp_path / "net.onnx")
    for size in (1, 3, 9):
        batch = {"image": noise(size, 4, 7, 6)}
        for theirs, ours in zip(runtime.run(None, batch), interpreted(model, batch).values(), strict=True):
            close(theirs, ours)


def test_every_built_in_layer_that_predicts_is_covered_but_those_with_a_memory_or_a_call_to_the_host():
    built_in = {name: kind for name, kind in REGISTRY.items() if kind.__module__.startswith("flowlayers.")}
    left = {name for name, kind in built_in.items() if not issubclass(kind, L.Loss | L.Accuracy)} - set(EXPORTABLE)
    assert left == {"DetectionOutput", "FeatureMemory"}


def test_onnxruntime_matches_resnet18(tmp_path):
    scores = L.InnerProduct(10, name="scores")(resnet18(fl.Input("image", (3, 64, 64))))
    model = fl.Model(fl.Net(L.SoftmaxLoss()(scores, fl.Input("label"))), **CPU)
    for seed, name in enumerate(name for name in model.parameters if "bn" in name or "downsample.1" in name):
        model.parameters[name] = model.parameters[name] + noise(*model.parameters[name].shape, seed=seed) / 10
    model.classes = list("abcdefghij")
    runtime = check(model, tmp_path / "resnet.onnx", noise(2, 3, 64, 64))
    assert [each.shape for each in (*runtime.get_inputs(), *runtime.get_outputs())] == [
        ["batch", 3, 64, 64],
        ["batch", 10],
    ]
    assert json.loads(runtime.get_modelmeta().custom_metadata_map["classes"]) == model.classes


def test_a_users_formula_is_exported(tmp_path):
    class Bent(L.Elementwise):
        gain: fl.Parameter = True

        def value(self, x, gain):
            return np.where((x > 0) & (x != 2), gain * np.log1p(abs(x)), np.expm1(np.clip(x, -1, 0))) + (x < 1)

    check(randomised(fl.Net(Bent()(fl.Input("image", (4, 3))))), tmp_path / "bent.onnx", noise(2, 4, 3))


@pytest.mark.parametrize(
    ("layer", "expected"),
    [
        (L.Convolution(4, 3, groups=2), "Conv"),
        (L.Deconvolution(4, 3, 2), "ConvTranspose"),
        (L.InnerProduct(3), "Reshape Gemm"),
        (L.InnerProduct(3, per_pixel=True), "Reshape Conv"),
        (L.Pooling("max", 3, 2, 1), "MaxPool"),
        (L.Pooling("max", 3, 2, rounding="ceil"), "MaxPool"),
        (L.Pooling("max", "global"), "GlobalMaxPool"),
        (L.Pooling("average", 3, 2, 1), "AveragePool"),
        (L.Pooling("average", 3, 2, rounding="ceil"), "AveragePool"),
        (L.Pooling("average", "global"), "GlobalAveragePool"),
        (L.AdaptivePooling("average", (4, 3)), "AveragePool"),
        (L.Upsample((2, 3)), "Resize"),
        (L.Upsample(2, "bilinear"), "Resize"),
        (L.Resize((11, 13), mode="nearest"), "Shape Gather Unsqueeze Concat Resize"),
        (L.Resize((5, 13), align_corners=True), "Shape Gather Unsqueeze Concat Resize"),
        (L.Resize((5, 13), mode="bicubic"), "Shape Gather Unsqueeze Concat Resize"),
        (L.Resize((3, 4), mode="bicubic", antialias=True), "Shape Gather Unsqueeze Concat Resize"),
        (L.BatchNorm(), "BatchNormalization"),
        (L.BatchNorm(weight=False, bias=False), "BatchNormalization"),
        (L.BatchNorm(running=False), "Transpose Reshape InstanceNormalization Reshape Transpose"),
        (L.LayerNorm(), "LayerNormalization"),
        (L.LayerNorm(axis=2, axes=2), "LayerNormalization"),
        (L.LayerNorm(axis=1), "Transpose LayerNormalization Transpose"),
        (L.GroupNorm(2), "Reshape InstanceNormalization Reshape Reshape Mul Reshape Add"),
        (L.LRN(3), "LRN"),
        (L.LRN(11, 0.3), "LRN"),
        (L.Softmax(), "Softmax"),
        (L.GELU(approximate=True), "Gelu"),
        (L.HardSwish(), "HardSwish"),
        (L.HardSigmoid(), "HardSigmoid"),
        (L.Clip(0, 6), "Clip"),
        (L.ReLU(0.1), "LeakyRelu"),
        (L.PReLU(), "Reshape PRelu"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_layer_is_the_operator_that_runtimes_have_for_it(layer, expected, tmp_path):
    check_any_batch(randomised(fl.Net(layer(fl.Input("image", (4, 7, 6))))), tmp_path / "net.onnx", [9])
    assert operators(tmp_path / "net.onnx") == expected.split()


@pytest.mark.parametrize(
    ("layer", "fused"),
    [(L.GELU(), {"Gelu"}), (L.RMSNorm(), {"SimplifiedLayerNormalization"}), (L.SiLU(), {"QuickGelu"})],
)
def test_onnxruntime_fuses_a_layer_that_has_no_operator_in_our_opset(layer, fused, tmp_path):
    exported(randomised(fl.Net(layer(fl.Input("x", (5, 6))))), tmp_path / "net.onnx", tmp_path / "fused.onnx")
    assert set(operators(tmp_path / "fused.onnx")) == fused


def test_attention_is_two_products_around_a_softmax_and_its_scale_is_fused(tmp_path):
    exported(randomised(fl.Net(L.Attention(2)(fl.Input("x", (5, 6))))), tmp_path / "net.onnx", tmp_path / "fused.onnx")
    work = [
        name for name in operators(tmp_path / "fused.onnx") if name not in ("Reshape", "Transpose", "Slice", "Split")
    ]
    assert work == ["Gemm", "FusedMatMul", "Softmax", "MatMul", "Gemm"]


def test_a_users_own_normalisation_becomes_the_operator_too(tmp_path):
    model = model_of(lambda x: (x - x.mean(2, keepdims=True)) / np.sqrt(x.var(2, keepdims=True) + 0.1))
    check_any_batch(model, tmp_path / "net.onnx")
    assert operators(tmp_path / "net.onnx") == ["LayerNormalization"]


def powers(x):
    return np.exp(x - x.max(2, keepdims=True))


def shifted_squares(x, *shifts):
    padded = np.pad(x * x, [(0, 0), (1, 1), (0, 0), (0, 0)])
    return sum(padded[:, shift : shift + x.shape[1]] for shift in shifts)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x - x.mean(2, keepdims=True)) / np.sqrt(x.var(2, ddof=1, keepdims=True) + 0.1),
        lambda x: (c := x - x.mean(2, keepdims=True)) / np.sqrt((c * c).mean(3, keepdims=True) + 0.1),
        lambda x: (c := x - x.mean(3, keepdims=True)) / np.sqrt((c * c).mean(3, keepdims=True) + 0.1) * x + x[:, :1],
        lambda x: (x - noise(3, 1)) / np.sqrt(abs(noise(3, 1)) + x[0, 0, :, :1] ** 2 + 0.1),
        lambda x: x / np.sqrt((x * x).sum(3, keepdims=True) / 2 + 0.1),
        lambda x: powers(x) / powers(x).sum(3, keepdims=True),
        lambda x: x * (1 + 0.5 * shifted_squares(x, 0, 2, 2)) ** -0.75,
        lambda x: x * (1 + 0.5 * shifted_squares(np.tanh(x), 0, 1, 2)) ** -0.75,
        lambda x: np.clip(x, x[:, :1], 1),
        lambda x: np.where(x[:, :1] > 0, x[:, :1], x * x[:, :1]),
        lambda x: x[:, 0, 0] @ x[0, 0] + x[:, 0, 0, :1],
    ],
)
def test_a_formula_that_only_looks_like_an_operator_keeps_its_meaning(function, tmp_path):
    check_any_batch(model_of(function, (3, 3, 3)), tmp_path / "net.onnx", (1, 3, 9))


def test_a_subclass_is_exported_by_its_own_forward(tmp_path):
    class Doubled(L.InnerProduct):
        def forward(self, call, x, **parameters):
            return 2 * super().forward(call, x, **parameters)

    class Shifted(L.BatchNorm):
        def forward(self, call, x, **parameters):
            return x + parameters["bias"][:, None, None]

    net = fl.Net(Shifted(running=False)(Doubled(3, per_pixel=True)(fl.Input("x", (4, 2, 2)))))
    check_any_batch(randomised(net), tmp_path / "net.onnx")


def test_weights_are_stored_once_under_their_names(tmp_path):
    shared, x = L.InnerProduct(6, axis=2, name="dense"), fl.Input("x", (4, 6))
    model = randomised(fl.Net(L.PReLU()(L.BatchNorm()(L.Attention(2)(L.LayerNorm()(shared(shared(x))))))))
    check_any_batch(model, tmp_path / "net.onnx")
    stored = {
        each.name: onnx.numpy_helper.to_array(each) for each in onnx.load(tmp_path / "net.onnx").graph.initializer
    }
    assert {name for name, values in stored.items() if values.dtype == np.float32 and values.ndim} == set(
        model.parameters
    )
    for name, values in model.parameters.items():
        np.testing.assert_array_equal(stored[name], values)


def test_an_input_that_is_not_read_and_an_output_that_is_an_input_are_kept(tmp_path):
    outputs = layer_of(lambda a, b: [a, np.ones_like(a)], 2, 2)(fl.Input("a", (2,)), fl.Input("b", (3,)))
    runtime = check_any_batch(fl.Model(fl.Net(*outputs), **CPU), tmp_path / "net.onnx")
    assert [each.name for each in (*runtime.get_inputs(), *runtime.get_outputs())] == ["a", "b", "own:0", "own:1"]


def test_state_and_draws_on_which_no_prediction_depends_do_not_matter(tmp_path):
    class Counting(L.Layer):
        def forward(self, call, x):
            call.memory("seen", (1,))[:] += call.uniform((1,))
            return 2 * x

    runtime = exported(fl.Model(fl.Net(Counting()(fl.Input("x", (2,)))), **CPU), tmp_path / "net.onnx")
    close(runtime.run(None, {"x": noise(3, 2)})[0], 2 * noise(3, 2))


def test_suppression_of_boxes_is_named_as_work_that_cannot_be_exported(tmp_path):
    inputs = fl.Input("offsets", (8,)), fl.Input("scores", (6,)), fl.Input("priors", (2, 8))
    model = fl.Model(fl.Net(DetectionOutput(3, name="boxes")(*inputs)), **CPU)
    with pytest.raises(ModelFileError, match=r"boxes \(DetectionOutput that runs Python for each batch\)$"):
        fl.interop.save(model, tmp_path / "net.onnx")


def test_layers_that_cannot_be_exported_are_all_named_and_nothing_is_written(tmp_path):
    class Mystery(L.Layer):
        pass

    class Noisy(L.Layer):
        def forward(self, call, x):
            return x + call.normal(x.shape)

    class Drifting(L.Bias):
        def forward(self, call, x, bias):
            bias += 1
            return x + bias[:, None, None]

    x = L.FeatureMemory(name="recent")(fl.Input("image", (2, 4, 4)), fl.Input("boxes", (1, 4)))
    model = fl.Model(fl.Net(Drifting(name="drift")(Noisy(name="noise")(L.ReLU()(Mystery(name="own")(x))))), **CPU)
    with pytest.raises(ModelFileError) as raised:
        fl.interop.save(model, tmp_path / "net.onnx")
    assert str(raised.value) == (
        "these layers cannot be exported to ONNX: recent (FeatureMemory that keeps values from one batch to the next), "
        "own (Mystery that has no forward), noise (Noisy that draws random numbers as it predicts), "
        "drift (Drifting that changes its parameters as it predicts)"
    )
    assert not list(tmp_path.iterdir())
