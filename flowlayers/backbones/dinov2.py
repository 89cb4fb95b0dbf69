"""DINOv2, with or without registers, under the names that transformers saves."""

from __future__ import annotations

from typing import Any

import numpy as np

from flowlayers.backbones import tokens
from flowlayers.backbones.builder import Builder, Family, Tensors, average
from flowlayers.backbones.config import Config, Size
from flowlayers.checks import one_of
from flowlayers.layers import GELU, Add, Concat

PATCHES = "embeddings.patch_embeddings.projection"
CLASS, REGISTERS = "embeddings.cls_token", "embeddings.register_tokens"
POSITIONS = "embeddings.position_embeddings"


def dinov2(net: Builder, x: Any) -> Any:
    settings = net.config.arguments
    heads, epsilon = settings.get("num_attention_heads", 12), settings.get("layer_norm_eps", 1e-6)
    one_of("hidden_act", settings.get("hidden_act", "gelu"), ("gelu",))
    is_gated, has_qkv_bias = settings.get("use_swiglu_ffn", False), settings.get("qkv_bias", True)
    first, activation, second = ("weights_in", tokens.swiglu, "weights_out") if is_gated else ("fc1", GELU(), "fc2")

    def block(x: Any, name: str) -> Any:
        y = net.layer_norm(x, f"{name}.norm1", epsilon)
        y = tokens.attention(net, y, f"{name}.attention", heads, "attention.qkv", "output.dense", has_qkv_bias)
        x = Add()(x, net.scale(y, f"{name}.layer_scale1.lambda1", axis=2))
        y = net.linear(net.layer_norm(x, f"{name}.norm2", epsilon), f"{name}.mlp.{first}", axis=2)
        y = net.linear(activation(y), f"{name}.mlp.{second}", axis=2)
        return Add()(x, net.scale(y, f"{name}.layer_scale2.lambda1", axis=2))

    def norm(x: Any) -> Any:
        return net.layer_norm(x, "layernorm", epsilon)

    grid = tokens.grid_of(net.config.size, net.shape(f"{PATCHES}.weight"))
    x = tokens.to_tokens(net.patches(x, PATCHES), grid)
    x = tokens.add_positions(net, tokens.prepend(net, x, CLASS), POSITIONS)
    # transformers puts the registers after the class token. Attention takes no notice of their order.
    registers = net.shape(REGISTERS)[0] if net.config.architecture.endswith("registers") else 0
    x = tokens.prepend(net, x, REGISTERS) if registers else x
    net.end_stage(tokens.to_image(x, grid, registers + 1))
    x = tokens.token(tokens.encode(net, x, net.numbered("encoder.layer"), block, norm, grid, registers + 1), registers)
    # A published classifier reads the mean of the patches as well.
    return Concat()(x, average(net.stages[-1])) if net.config.classes else x


def convert(tensors: Tensors, config: Config, size: Size) -> Tensors:
    """Stacks each block's queries, keys and values, and resamples the positions as transformers does in each pass."""
    found = {name.removeprefix(f"{config.architecture}."): values for name, values in tensors.items()}
    found.pop("embeddings.mask_token", None)  # It stands in for hidden patches, in pre-training alone.
    for name in [name for name in found if ".attention.query." in name]:
        parts = [found.pop(name.replace("query", part)) for part in ("query", "key", "value")]
        found[name.replace("query", "qkv")] = np.concatenate(parts)
    found |= {name: found[name][0] for name in (CLASS, REGISTERS, POSITIONS) if name in found}
    grid, antialias = tokens.grid_of(size, found[f"{PATCHES}.weight"].shape), config.architecture.endswith("registers")
    return found | {POSITIONS: tokens.resample_positions(found[POSITIONS], 1, None, grid, antialias)}


DINOV2 = Family(
    "transformers", "dinov2(_with_registers)?", dinov2, first=(PATCHES,), head="classifier", convert=convert
)
