"""What cannot be loaded for sure is refused, with the reason and a way on."""

import http.server
import os
import subprocess
import sys
import threading

import numpy as np
import pytest

import flowlayers as fl
from flowlayers.errors import ModelFileError, NetError, SettingError
from tests.backbones.tiny import CPU, edited, tiny

VIT = "vit_tiny_patch16_224"
ONES = np.ones(8, np.float32)


@pytest.mark.parametrize(
    "architecture",
    [
        *("resnetaa50d", "resnetblur50", "resnet50_gn", "resnetv2_50", "resnetrs50", "resnet26ts", "mobilenetv3_rw"),
        *("efficientnet_blur_b0", "efficientnet_b1_pruned", "convnext_atto_rms", "convnextv2_atto", "swin_s3_tiny_224"),
        *("vit_base_patch16_gap_224", "vit_base_patch16_rpn_224", "deit_tiny_distilled_patch16_224", "dinov2"),
    ],
)
def test_an_unknown_architecture_is_sent_through_onnx_before_its_weights_are_read(architecture, tmp_path):
    (edited("resnet18", tmp_path, {"architecture": architecture}) / "model.safetensors").unlink()
    with pytest.raises(ModelFileError, match=rf"'{architecture}' of timm is not one .* torch.onnx.export.* fl.load"):
        fl.pretrained(tmp_path, **CPU)


@pytest.mark.parametrize(
    ("name", "config", "tensors", "message"),
    [
        ("dinov2", {"model_type": "vit"}, {}, "'vit' of transformers is not one"),
        ("dinov2", {"hidden_act": "relu"}, {}, "hidden_act must be one of 'gelu'"),
        ("dinov2", {"num_attention_heads": 3}, {}, "cannot cut a width of 16 into 3"),
        ("dinov2", {}, {"encoder.layer.0.attention.attention.key.bias": None}, "lack .*attention.key.bias"),
        ("resnet18", {"model_args": {"output_stride": 8}}, {}, "does not build resnet18 with output_stride=8"),
        ("resnet18", {"model_args": {"act_layer": "silu"}}, {}, "with act_layer='silu'"),
        ("resnet18", {"model_args": {}, "global_pool": "max"}, {}, "with global_pool='max'"),
        ("resnet18", {"pretrained_cfg": {"crop_mode": "border"}}, {}, "crop_mode must be one of"),
        ("resnet18", {"pretrained_cfg": {"std": [0, 0, 0]}}, {}, "std without zeros"),
        ("resnet18", {"pretrained_cfg": {"crop_pct": "most"}}, {}, "malformed"),
        ("resnet18", {"pretrained_cfg": {"crop_pct": -1}}, {}, "crop_pct must be above 0"),
        ("resnet18", {"pretrained_cfg": []}, {}, "malformed"),
        ("resnet18", {}, {"conv1.0.bias": ONES}, "has no place for conv1.0.bias"),
        ("resnet18", {}, {"layer1.3.bn1.bias": ONES}, "has no place for layer1.3.bn1.bias"),
        ("resnet18", {}, {"bn1.running_var": None}, "needs the tensor bn1.running_var"),
        ("resnet18", {}, {"fc.bias": None}, "needs the tensor fc.bias"),
        ("resnet18", {}, {"fc.weight": None, "fc.bias": None}, "states 5 classes, but fc.weight has 0"),
        ("resnet18", {}, {"fc.bias": ONES}, r"fc.bias is \(8,\), but the net needs \(5,\)"),
        (VIT, {"model_args": {"img_size": 48}}, {}, "width of 24 is not the usual 192"),
        (VIT, {}, {"blocks.0.attn.q_norm.weight": ONES}, "has no place for blocks.0.attn.q_norm.weight"),
        (VIT, {}, {"pos_embed": np.ones((1, 39, 24), np.float32)}, "38 position embeddings fit neither"),
    ],
)
@pytest.mark.parametrize("classes", [None, 2])
def test_a_model_that_differs_from_its_family_is_refused(name, config, tensors, message, classes, tmp_path):
    with pytest.raises(ModelFileError, match=message) as caught:
        fl.pretrained(edited(name, tmp_path, config, tensors), classes, **CPU)
    assert str(caught.value).startswith(str(tmp_path))


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("config.json", None, "has no config.json"),
        ("config.json", b"{", "cannot be read as JSON"),
        ("config.json", b"[]", "must hold a JSON object"),
        ("config.json", b"{}", "of an unknown library"),
        ("model.safetensors", None, "has no model.safetensors.* nor is a pickle"),
        ("model.safetensors", b"\x10" * 40, "cannot be read as a safetensors file"),
        ("model.safetensors", b"version https://git-lfs", "is a Git LFS pointer"),
    ],
)
def test_a_missing_or_damaged_file_is_named(file, content, message, tmp_path):
    (edited("resnet18", tmp_path) / file).unlink()
    if content:
        (tmp_path / file).write_bytes(content)
    with pytest.raises(ModelFileError, match=message):
        fl.pretrained(tmp_path, **CPU)


def test_bad_arguments_are_refused(tmp_path):
    for name in ("resnet50", "./absent", tmp_path / "absent"):
        with pytest.raises(ModelFileError, match="neither a folder nor a Hugging Face name"):
            fl.pretrained(name)
    with pytest.raises(ModelFileError, match="is a file; give the folder"):
        fl.pretrained(__file__)
    for settings in ({"classes": -1}, {"classes": "cat"}, {"classes": 2.0}, {"size": 0}, {"size": (3, 8, 8)}):
        with pytest.raises(SettingError, match="must be a whole number"):
            tiny("resnet18", **settings)
    with pytest.raises(ModelFileError, match=r"at size \(4, 4\): needs a size of at least one patch"):
        tiny(VIT, size=4)
    with pytest.raises(ModelFileError, match="the input image is too large"):
        tiny(VIT, size=10**6)
    for classes in ({"cat", "dog"}, {0: "cat", 1: "dog"}, {"dog": 1, "cat": 0}):
        with pytest.raises(SettingError, match="names in the order of their labels"):
            tiny("resnet18", classes)
    with pytest.raises(NetError, match=r"resnet18: .* got a ndarray; to run the model, call predict"):
        tiny("resnet18")(ONES)


class Hub(http.server.BaseHTTPRequestHandler):
    """Answers with the status and the error code that the model's name spells."""

    def do_HEAD(self):
        _, code, status = self.path.split("/")[:3]
        self.send_response(int(status) if status.isdigit() else 404)
        self.send_header("X-Error-Code", code)
        self.end_headers()

    do_GET = do_HEAD


def test_the_hubs_refusals_are_explained(tmp_path):
    expected = {
        "RepoNotFound/404": "no such model on Hugging Face",
        "GatedRepo/403": "accept its terms",
        "EntryNotFound/404": "has no config.json",
        "Forbidden/403": "cannot be reached or refuses it",
    }
    program = (
        f"import flowlayers as fl\nfor name in {list(expected)}:\n"
        "  try: fl.pretrained(name)\n  except fl.errors.ModelFileError as error: print(error)"
    )
    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        settings = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path)}
        environment = {key: x for key, x in os.environ.items() if not key.startswith("HF_")} | settings
        try:
            done = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
        finally:
            server.shutdown()
    assert done.returncode == 0, done.stderr
    for line, (name, advice) in zip(done.stdout.splitlines(), expected.items(), strict=True):
        assert line.startswith(name) and advice in line
