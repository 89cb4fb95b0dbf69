"""Writes recorded/: tiny members of each family with random weights, and what timm or transformers computes with them.

Run `python -m tests.backbones.record` in an environment that has both. The tests need neither.
"""

import json
import tempfile
from pathlib import Path

import PIL.Image
import timm
import torch
import transformers
from safetensors.numpy import save_file
from safetensors.torch import load_file
from safetensors.torch import save_file as save_tensors
from timm.models import efficientnet, mobilenetv3

from bench.pretrained_peer import measure, randomize
from tests.backbones.inputs import RECORDED, SIZE, images, photo, sample

TRANSFORMER = {"embed_dim": 24, "depth": 4, "mlp_ratio": 0.5, "patch_size": 8, "img_size": 48}
TIMM = {
    "resnet18": {"layers": (2, 1, 1, 1), "channels": (8, 8, 8, 8), "stem_width": 4, "stem_type": "deep"},
    "resnet50": {"layers": (2, 1, 1, 1), "channels": (2, 2, 4, 4)},
    "seresnext26d_32x4d": {
        "layers": (1,) * 4,
        "channels": (4,) * 4,
        "cardinality": 2,
        "base_width": 32,
        "stem_width": 4,
    },
    "convnext_atto": {"depths": (1, 1, 2, 1), "dims": (4, 8, 8, 8)},
    "convnext_large_mlp": {"depths": (1, 1, 1, 1), "dims": (4, 4, 8, 8), "head_hidden_size": 6},
    "vit_tiny_patch16_224": TRANSFORMER,
    "vit_small_patch14_reg4_dinov2": TRANSFORMER | {"depth": 1, "global_pool": "avg"},
    "vit_base_patch16_clip_quickgelu_224": TRANSFORMER | {"depth": 1},
}
NARROW = {"channel_multiplier": 0.05, "depth_multiplier": 0.4, "num_classes": 5}
TF = {"bn_eps": 1e-3, "pad_type": "same"}
NARROWED = {
    "mobilenetv3_small_100": (mobilenetv3._gen_mobilenet_v3, {}),
    "tf_mobilenetv3_large_100": (mobilenetv3._gen_mobilenet_v3, TF),
    "mobilenetv3_large_150d": (mobilenetv3._gen_mobilenet_v3, {"depth_multiplier": (0.4,) * 6 + (2,)}),
    "efficientnet_em": (efficientnet._gen_efficientnet_edge, {"depth_multiplier": (2,) + (0.2,) * 5}),
    "efficientnet_b0": (efficientnet._gen_efficientnet, {}),
    "tf_efficientnetv2_b0": (efficientnet._gen_efficientnetv2_base, TF),
}
DINO = {"hidden_size": 16, "num_attention_heads": 2, "mlp_ratio": 1, "patch_size": 8, "image_size": 48}


def halved(model):
    """Gives the model random weights that float16 holds exactly."""
    randomize(model, torch.randn(8, 3, *SIZE))
    return model.half().float()


def write(name, saved, model, stages, pixels):
    folder, image = RECORDED / name, torch.tensor(images())
    folder.mkdir(parents=True, exist_ok=True)
    for path in Path(saved).glob("*.json"):
        (folder / path.name).write_text(json.dumps(json.loads(path.read_text())) + "\n")
    tensors = load_file(Path(saved, "model.safetensors"))
    save_tensors(
        {key: x.half() if x.is_floating_point() else x for key, x in tensors.items()}, folder / "model.safetensors"
    )
    with torch.no_grad():
        found = {f"stage:{number}": sample(x.numpy()) for number, x in stages(model.eval(), image).items()}
    found |= {key: sample(x) if key.startswith("gradient:") else x for key, x in measure(model, image).items()}
    del found["input:image"]
    save_file(found | {"pixels:image": sample(pixels.numpy())}, folder / "peer.safetensors")


def timm_stages(model, image):
    if hasattr(model, "pos_embed"):
        last = model.forward_intermediates(image, norm=True, intermediates_only=True)[-1]
        blocks = model.forward_intermediates(image, intermediates_only=True)
        return dict(enumerate(blocks[:-1], 1)) | {4: last}
    found = model.forward_intermediates(image, intermediates_only=True)
    return dict(enumerate(found, 5 - len(found)))


def dinov2_stages(model, image):
    patches = model.base_model(image).last_hidden_state[:, 1 + getattr(model.config, "num_register_tokens", 0) :]
    return {4: patches.mT}


def record_timm(name, model, saved):
    timm.models.save_for_hf(model, saved, {"label_names": list("abcde")}, safe_serialization=True)
    stated = json.loads(Path(saved, "config.json").read_text())["pretrained_cfg"]
    transform = timm.data.create_transform(**timm.data.resolve_data_config(pretrained_cfg=stated))
    if name in NARROWED:  # They were narrowed by arguments that timm cannot save.
        config = json.loads(Path(saved, "config.json").read_text())
        Path(saved, "config.json").write_text(json.dumps(config | {"model_args": {}}))
    elif hasattr(model, "pos_embed"):
        model = timm.create_model(f"local-dir:{saved}", pretrained=True, img_size=SIZE)
    write(name, saved, model, timm_stages, transform(PIL.Image.fromarray(photo())))


def record_dinov2(name, model, saved):
    processor = transformers.BitImageProcessorPil(size={"shortest_edge": 37}, crop_size={"height": 32, "width": 32})
    model.save_pretrained(saved)
    processor.save_pretrained(saved)
    write(name, saved, model, dinov2_stages, processor(PIL.Image.fromarray(photo()), return_tensors="pt").pixel_values)


def models():
    for name, arguments in TIMM.items():
        yield name, timm.create_model(name, num_classes=5, **arguments), record_timm
    for name, (generate, arguments) in NARROWED.items():
        model = generate(name, **NARROW | arguments)
        if "mobilenet" in name:
            model.conv_head, model.classifier = torch.nn.Conv2d(model.num_features, 8, 1), torch.nn.Linear(8, 5)
        yield name, model, record_timm
    yield "dinov2", transformers.Dinov2Model(transformers.Dinov2Config(num_hidden_layers=2, **DINO)), record_dinov2
    config = transformers.Dinov2WithRegistersConfig(
        num_hidden_layers=1, num_register_tokens=2, use_swiglu_ffn=True, id2label=dict(enumerate("abcde")), **DINO
    )
    yield "dinov2_with_registers", transformers.Dinov2WithRegistersForImageClassification(config), record_dinov2


if __name__ == "__main__":
    torch.manual_seed(0)
    for name, model, record in models():
        with tempfile.TemporaryDirectory() as saved:
            record(name, halved(model), saved)
