"""Each family computes what its publisher's code does."""

import numpy as np
import PIL.Image
import pytest
from safetensors.numpy import load_file

import flowlayers as fl
from flowlayers.model.preprocessing import prepare_pixels
from tests.backbones.inputs import RECORDED, SIZE, images, photo, sample
from tests.backbones.tiny import CPU, NAMES, assert_close, edited, recorded, tiny


@pytest.mark.parametrize("name", NAMES)
def test_outputs_stages_and_gradients_are_the_publishers(name):
    outputs, gradients = recorded(name, "output"), recorded(name, "gradient")
    pixels = fl.layers.Bias(axis=0, axes=-1, name="image_shift")(fl.Input("image", (3, *SIZE), batch_size=2))
    backbone = tiny(name)
    wired = backbone(pixels, running=True)
    model = fl.Model(fl.Net(*(getattr(wired, key) for key in outputs), *wired.stages), **CPU)
    found = model.forward({"image": images()})
    model.backward(recorded(name, "seed"))

    assert set(backbone.net.outputs) == outputs.keys()
    for key, values in outputs.items():
        assert_close(found[key], values, 1e-4, key)
    assert [found[f"stage{number}"].ndim for number in range(5)] == [4] * 5
    for number, values in recorded(name, "stage").items():
        assert_close(sample(found[f"stage{number}"]), values, 1e-4, number)
    gradients["image_shift.bias"] = gradients.pop("image")
    assert set(model.gradients) == gradients.keys()
    for key, values in gradients.items():
        assert_close(sample(model.gradients[key]), values, 1e-3, key)


@pytest.mark.parametrize("name", NAMES)
def test_pixels_are_prepared_as_the_publisher_does(name):
    model = tiny(name, size=None)
    prepared = prepare_pixels(model.net, model.preprocessing, "image", photo().transpose(2, 0, 1)[None])
    assert_close(sample(prepared), recorded(name, "pixels")["image"], 1e-5)
    assert model.classes == (None if name == "dinov2" else list("abcde"))


@pytest.mark.parametrize(
    ("name", "changes", "epsilon"),
    [
        ("vit_tiny_patch16_224", {}, 1e-6),
        ("vit_base_patch16_clip_quickgelu_224", {}, 1e-5),
        ("convnext_atto", {}, 1e-6),
        ("convnext_atto", {"architecture": "convnext_xxlarge"}, 1e-5),
        ("dinov2", {"layer_norm_eps": 1e-7}, 1e-7),
    ],
)
def test_layer_norm_has_the_publishers_epsilon(name, changes, epsilon, tmp_path):
    """Random weights give variances near 1, at which these values cannot be told apart by the outputs."""
    nodes = fl.pretrained(edited(name, tmp_path, changes), size=SIZE, **CPU).net.nodes
    assert {node.layer.epsilon for node in nodes if isinstance(node.layer, fl.layers.LayerNorm)} == {epsilon}


def test_an_oblong_size_is_cut_from_an_image_that_keeps_its_shape():
    model = tiny("convnext_atto", size=(35, 70))  # The crop is 0.875 of (40, 80).
    pixels = np.random.default_rng(0).integers(256, size=(120, 160, 3), dtype=np.uint8)
    cut = np.asarray(PIL.Image.fromarray(pixels).resize((80, 60), PIL.Image.BICUBIC))[12:47, 5:75]
    expected = (cut / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
    prepared = prepare_pixels(model.net, model.preprocessing, "image", pixels.transpose(2, 0, 1)[None])
    assert_close(prepared[0], expected.transpose(2, 0, 1), 1e-5)


def test_tensorflows_padding_follows_the_batch_and_not_the_declared_size():
    name = "tf_efficientnetv2_b0"
    scores = tiny(name, size=64).predict({"image": images()})["scores"]
    assert_close(scores, recorded(name, "output")["scores"], 1e-4)


@pytest.mark.parametrize("name", [name for name in NAMES if not name.startswith("dinov2")])
def test_parameters_have_timms_names_and_values(name):
    published = load_file(RECORDED / name / "model.safetensors")
    parameters = tiny(name, size=None).parameters
    assert set(parameters) == {key for key in published if not key.endswith("num_batches_tracked")}
    for key, values in parameters.items():
        np.testing.assert_array_equal(values.ravel(), published[key].ravel())


def test_a_real_download_gives_timms_scores():
    model = fl.pretrained("timm/resnet18.a1_in1k", size=64, **CPU)
    image = np.random.RandomState(0).normal(size=(1, 3, 64, 64)).astype(np.float32)
    timms = np.array([-3.79343, -6.41078, -6.85451, -5.5965, -7.53723, -4.62044, -6.24331, -6.22093])
    assert_close(model.predict({"image": image})["scores"][0, :500:63], timms, 1e-4)
