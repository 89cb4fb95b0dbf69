"""The vision transformer under timm's names, with the DeiT, CLIP and DINOv2 models that timm builds from it."""

from __future__ import annotations

from typing import Any

from flowlayers.backbones import tokens
from flowlayers.backbones.builder import Builder, Family, Tensors, average
from flowlayers.backbones.config import Config, Size
from flowlayers.errors import ModelFileError
from flowlayers.layers import GELU, Add, Multiply, Power, Sigmoid

SIZES = {"tiny": (192, 3), "small": (384, 6), "medium": (512, 8), "base": (768, 12), "large": (1024, 16)}
SIZES |= {"huge": (1280, 16), "giant": (1408, 16), "gigantic": (1664, 16)}
"""The width and the heads that go with each word. No tensor shows the number of heads."""


def vit(net: Builder, x: Any) -> Any:
    arguments, words = net.config.arguments, net.config.architecture.split("_")
    is_gated = "giant" in words and "dinov2" in words
    width, heads = (1536, 24) if is_gated else SIZES[words[1]]
    if "num_heads" not in arguments and (found := net.filters("patch_embed.proj")) != arguments.get("embed_dim", width):
        raise ModelFileError(f"its width of {found} is not the usual {width}, so model_args must state its num_heads")
    heads = arguments.get("num_heads", heads)
    epsilon = 1e-5 if "clip" in words else 1e-6
    has_scales, has_qkv_bias = net.has("blocks.0.ls1.gamma"), arguments.get("qkv_bias", "miil" not in words)
    is_averaged = arguments.get("global_pool") == "avg"
    norms_last = net.has("fc_norm") and (is_averaged or arguments.get("fc_norm"))

    def activation(x: Any) -> Any:
        if "quickgelu" in words:
            return Multiply()(x, Sigmoid()(Power(scale=1.702)(x)))
        return tokens.swiglu(x) if is_gated else GELU()(x)

    def block(x: Any, name: str) -> Any:
        y = net.layer_norm(x, f"{name}.norm1", epsilon)
        y = tokens.attention(net, y, f"{name}.attn", heads, "qkv", "proj", has_qkv_bias)
        x = Add()(x, net.scale(y, f"{name}.ls1.gamma", axis=2) if has_scales else y)
        y = net.linear(net.layer_norm(x, f"{name}.norm2", epsilon), f"{name}.mlp.fc1", axis=2)
        y = net.linear(activation(y), f"{name}.mlp.fc2", axis=2)
        return Add()(x, net.scale(y, f"{name}.ls2.gamma", axis=2) if has_scales else y)

    def norm(x: Any) -> Any:
        return x if norms_last else net.layer_norm(x, "norm", epsilon)

    grid = tokens.grid_of(net.config.size, net.shape("patch_embed.proj.weight"))
    x = tokens.to_tokens(net.patches(x, "patch_embed.proj", bias="clip" not in words), grid)
    x = tokens.add_positions(net, x, "pos_embed") if _places_only_patches(net.config) else x
    leading = ["reg_token", "cls_token"] if net.has("reg_token") else ["cls_token"]
    for name in leading:
        x = tokens.prepend(net, x, name)
    x = x if _places_only_patches(net.config) else tokens.add_positions(net, x, "pos_embed")
    x = net.layer_norm(x, "norm_pre", epsilon) if "clip" in words else x
    skipped = sum(net.shape(name)[0] for name in leading)
    net.end_stage(tokens.to_image(x, grid, skipped))
    x = tokens.encode(net, x, net.numbered("blocks"), block, norm, grid, skipped)
    x = average(net.stages[-1]) if is_averaged else tokens.token(x, 0)
    return net.layer_norm(x, "fc_norm", epsilon) if norms_last else x


def convert(tensors: Tensors, config: Config, size: Size) -> Tensors:
    """Drops the batch axis of the learned tokens, and resamples the positions as timm does when it loads them."""
    found = {name: tensors[name][0] for name in ("cls_token", "reg_token", "pos_embed") if name in tensors}
    skipped = 0 if _places_only_patches(config) else 1 + len(found.get("reg_token", ()))
    old, new = (tokens.grid_of(each, tensors["patch_embed.proj.weight"].shape) for each in (config.size, size))
    found["pos_embed"] = tokens.resample_positions(found["pos_embed"], skipped, old, new, antialias=True)
    return tensors | found


def _places_only_patches(config: Config) -> bool:
    """Whether the class token and the registers have no position embedding."""
    usual = config.architecture.startswith("deit3") or "_reg4_" in config.architecture
    return bool(config.arguments.get("no_embed_class", usual))


VIT = Family(
    "timm",
    rf"(vit|deit3?)_({'|'.join(SIZES)})_patch\d+((_clip(_quickgelu)?)?_\d+(_miil)?|(_reg4)?_dinov2)",
    vit,
    first=("patch_embed.proj",),
    head="head",
    arguments=(
        *("embed_dim", "depth", "num_heads", "patch_size", "mlp_ratio", "qkv_bias", "init_values"),
        *("reg_tokens", "no_embed_class", "fc_norm", "dynamic_img_size"),
    ),
    pools=("token", "avg"),
    convert=convert,
)
