import json

import numpy as np
import onnx
import onnxruntime
import pytest

import flowlayers as fl
from flowlayers import layers as L
from flowlayers.errors import ModelFileError
from flowlayers.layers.layer import REGISTRY
from flowlayers.tools.finetune import resnet18
from tests.interop.exportable import FOR_CAFFE, ONLY_FOR_ONNX, net_of
from tests.interop.writing import CPU, close, noise, randomised

EXPORTABLE = sorted({*FOR_CAFFE, *ONLY_FOR_ONNX})


def check(model, path, *batches):
    fl.interop.save(model, path)
    onnx.checker.check_model(path, full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    runtime = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    for images in batches:
        ours = model.predict({"image": images})
        assert [output.name for output in runtime.get_outputs()] == list(ours)
        for theirs, values in zip(runtime.run(None, {"image": images}), ours.values(), strict=True):
            close(theirs, values)
    return runtime


@pytest.mark.parametrize("name", EXPORTABLE)
def test_onnxruntime_matches_a_layer_at_any_batch_size(name, tmp_path):
    net = net_of(*({name: table.get(name, [])} for table in (FOR_CAFFE, ONLY_FOR_ONNX)))
    check(randomised(net), tmp_path / "net.onnx", noise(1, 4, 7, 6), noise(3, 4, 7, 6))


def test_every_built_in_layer_that_predicts_is_covered_but_the_one_with_a_memory():
    built_in = {name: kind for name, kind in REGISTRY.items() if kind.__module__.startswith("flowlayers.")}
    left = {name for name, kind in built_in.items() if not issubclass(kind, L.Loss | L.Accuracy)} - set(EXPORTABLE)
    assert left == {"FeatureMemory"}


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


def test_layers_that_cannot_be_exported_are_all_named_and_nothing_is_written(tmp_path):
    class Mystery(L.Layer):
        pass

    remembered = L.FeatureMemory(name="recent")(fl.Input("image", (2, 4, 4)), fl.Input("boxes", (1, 4)))
    model = fl.Model(fl.Net(L.ReLU()(Mystery(name="own")(remembered))), **CPU)
    with pytest.raises(ModelFileError, match=r"exported to ONNX: recent \(FeatureMemory\), own \(Mystery\)$"):
        fl.interop.save(model, tmp_path / "net.onnx")
    assert not list(tmp_path.iterdir())
