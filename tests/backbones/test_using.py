"""New heads, larger nets, saving, and the command line."""

import copy
import json
import pickle

import numpy as np
import PIL.Image
import pytest
from click.testing import CliRunner

import flowlayers as fl
from flowlayers.cli import main
from flowlayers.errors import DataError, NetError, SettingError
from flowlayers.model.preprocessing import prepare_pixels
from tests.backbones.inputs import SIZE, images, photo
from tests.backbones.tiny import CPU, assert_close, edited, recorded, tiny
from tests.stream.sources import photo_folder

VIT = "vit_tiny_patch16_224"
L = fl.layers


def image(name="image"):
    return fl.Input(name, (3, *SIZE))


@pytest.mark.parametrize("name", ["resnet18", "dinov2", "dinov2_with_registers"])
def test_a_new_head_reads_the_same_features(name):
    model = tiny(name, ["cat", "dog"])
    found = model.predict({"image": images()})
    assert_close(found["features"], recorded(name, "output")["features"], 1e-4)
    assert (found["scores"].shape, model.classes, tiny(name, 5).classes) == ((2, 2), ["cat", "dog"], None)
    assert tiny(name, 0).net.outputs == ("features",)


def test_a_new_head_of_the_old_size_is_still_new():
    assert not np.allclose(tiny("resnet18", 5).parameters["fc.weight"], tiny("resnet18").parameters["fc.weight"])


@pytest.mark.parametrize(
    ("name", "stages", "first"),
    [
        ("resnet18", 3, ["layer3.0.conv1.weight", "fc.weight"]),
        ("efficientnet_b0", 3, ["blocks.3.0.conv_pw.weight", "classifier.weight"]),
        ("mobilenetv3_small_100", 4, ["blocks.4.0.conv_pw.weight", "classifier.weight"]),
        ("convnext_atto", 2, ["stages.1.downsample.0.weight", "head.fc.weight"]),
        (VIT, 1, ["blocks.0.norm1.weight", "head.weight"]),
    ],
)
def test_frozen_stages_are_the_first_ones_and_never_the_head(name, stages, first):
    backbone = tiny(name)
    names = [key for key, variable in backbone.net.variables.items() if variable.trainable]
    for frozen, start in zip((stages, 5), first, strict=True):
        net = fl.Net(backbone(image(), frozen_stages=frozen).scores)
        assert [key for key, variable in net.variables.items() if variable.trainable] == names[names.index(start) :]


def test_a_job_starts_from_the_pretrained_weights_and_resumes(tmp_path):
    backbone = tiny("resnet18")
    stages = backbone(image(), frozen_stages=4).stages
    joined = L.Concat()(*(L.Pooling("average", "global")(x) for x in stages[3:]))
    net = fl.Net(L.SoftmaxLoss()(L.InnerProduct(2, name="scores")(joined), fl.Input("label")))
    photos = fl.data.Folder(photo_folder(tmp_path / "photos"), batch_size=3)
    train = photos | fl.parsers.Image(SIZE, scale=1 / 255) | fl.parsers.Label()
    for steps in (1, 2):
        job = fl.Job(net, train=train, optimizer=fl.optim.SGD(1e-3), steps=steps)
        model = job.run(tmp_path / "run", resume=steps > 1, quiet=True, **CPU)
    shared = [key for key in model.parameters if key in backbone.parameters]
    changed = {key.split(".")[0] for key in shared if (model.parameters[key] != backbone.parameters[key]).any()}
    assert (changed, model.step) == ({"layer4"}, 2) and "bn1.running_var" in shared
    assert_close(model.parameters["layer4.0.conv1.weight"], backbone.parameters["layer4.0.conv1.weight"], 0.05)


def test_a_larger_net_starts_from_the_backbones_present_values_and_can_be_pickled():
    backbone = tiny("resnet18")
    backbone.parameters["bn1.running_mean"] = values = backbone.parameters["bn1.running_mean"] + 1
    net = pickle.loads(pickle.dumps(fl.Net(backbone(image()).features)))
    np.testing.assert_array_equal(fl.Model(net, **CPU).parameters["bn1.running_mean"], values)


@pytest.mark.parametrize("name", ["resnet18", VIT])
def test_two_calls_share_parameters_unless_their_prefixes_differ(name):
    backbone = tiny(name, 0)
    shared = fl.Net(*(backbone(image(side)).features for side in "ab"))
    apart = fl.Model(fl.Net(*(backbone(image(side), prefix=f"{side}.").features for side in "ab")), **CPU)
    assert (list(shared.variables), shared.outputs) == (list(backbone.parameters), ("features", "features_2"))
    assert list(apart.parameters) == [f"{side}.{key}" for side in "ab" for key in backbone.parameters]
    for key, values in backbone.parameters.items():
        np.testing.assert_array_equal(apart.parameters[f"b.{key}"], values)


def test_a_copy_can_be_wired_too():
    twin = copy.deepcopy(tiny(VIT))
    scores = fl.Model(fl.Net(twin(image()).scores), **CPU).predict({"image": images()})["scores"]
    assert_close(scores, recorded(VIT, "output")["scores"], 1e-4)
    assert twin.classes == list("abcde")


def test_images_that_a_backbone_cannot_take_are_refused():
    with pytest.raises(NetError, match=r"expects images \(N, 3, H, W\), but got \(1, 1, 38, 33\)"):
        tiny("resnet18")(fl.Input("grey", (1, *SIZE)))
    with pytest.raises(NetError, match=r"load it with size=\(64, 64\)"):
        tiny(VIT)(fl.Input("image", (3, 64, 64)))
    with pytest.raises(NetError, match="cannot lay"):  # It has 16 patches too, but in two rows.
        tiny(VIT).predict({"image": np.zeros((1, 3, 16, 64), np.float32)})
    with pytest.raises(DataError, match="would be resized to"):
        tiny("resnet18", size=224).predict({"image": np.zeros((1, 3, 1, 5000), np.uint8)})
    with pytest.raises(SettingError, match="frozen_stages must be from 0 to 5"):
        tiny(VIT)(image(), frozen_stages=6)


@pytest.mark.parametrize("name", ["tf_efficientnetv2_b0", "dinov2_with_registers"])
def test_a_saved_model_classifies_pixels_and_files(name, tmp_path):
    model, pixels = tiny(name), photo().transpose(2, 0, 1)[None]
    (scores,) = model.predict({"image": prepare_pixels(model.net, model.preprocessing, "image", pixels)})["scores"]
    model.save(saved := tmp_path / "model.safetensors")
    np.testing.assert_array_equal(fl.load(saved, **CPU).predict({"image": pixels})["scores"], [scores])

    best, chance = "abcde"[scores.argmax()], 1 / np.exp(scores - scores.max()).sum()
    for label in "abcde":
        (tmp_path / "photos" / label).mkdir(parents=True)
        PIL.Image.fromarray(photo()).save(tmp_path / "photos" / label / "photo.png")
    hardware = ["--device", "cpu", "--threads", "1"]
    printed = CliRunner().invoke(main, ["predict", str(saved), str(tmp_path / "photos/a/photo.png"), *hardware])
    assert printed.stdout.split()[1:] == [best, f"{chance:.3f}"]
    printed = CliRunner().invoke(main, ["eval", str(saved), "--data", str(tmp_path / "photos"), "--json", *hardware])
    found = json.loads(printed.stdout)
    assert found["accuracy"] == pytest.approx(0.2)
    assert found["loss"] == pytest.approx(np.log(np.exp(scores).sum()) - scores.mean(), rel=1e-4)


def test_a_model_that_states_no_preprocessing_says_so(tmp_path, caplog):
    (edited("dinov2", tmp_path) / "preprocessor_config.json").unlink()
    model = fl.pretrained(tmp_path, **CPU)
    assert (model.preprocessing, model.net.inputs["image"].shape) == (None, (3, 48, 48))
    assert "states no way to resize and normalise" in caplog.text
