"""ConvNeXt, under timm's names."""

from __future__ import annotations

from typing import Any

from flowlayers.backbones.builder import Builder, Family, average
from flowlayers.layers import GELU, Add


def convnext(net: Builder, x: Any) -> Any:
    epsilon = net.config.arguments.get("norm_eps") or (1e-5 if "xxlarge" in net.config.architecture else 1e-6)

    def norm(x: Any, name: str) -> Any:
        return net.layer_norm(x, name, epsilon, axis=1)

    def pointwise(x: Any, name: str) -> Any:
        """The small models store these weights as those of convolutions, and the others as matrices."""
        is_matrix = len(net.shape(f"{name}.weight")) == 2
        return net.linear(x, name, per_pixel=True) if is_matrix else net.convolution(x, name, bias=True)

    if net.has("stem.2"):  # The ols forms have two convolutions with overlapping windows.
        x = norm(net.convolution(net.convolution(x, "stem.0", 2, bias=True), "stem.1", 2, bias=True), "stem.2")
    else:
        x = norm(net.patches(x, "stem.0"), "stem.1")
    net.end_stage(x)
    for stage in range(4):
        if stage > 0:
            x = net.patches(norm(x, f"stages.{stage}.downsample.0"), f"stages.{stage}.downsample.1")
        for name in net.numbered(f"stages.{stage}.blocks"):
            y = net.convolution(x, f"{name}.conv_dw", groups=net.filters(f"{name}.conv_dw"), bias=True)
            y = pointwise(GELU()(pointwise(norm(y, f"{name}.norm"), f"{name}.mlp.fc1")), f"{name}.mlp.fc2")
            x = Add()(net.scale(y, f"{name}.gamma"), x)
        net.end_stage(x)
    if net.has("norm_pre"):
        return average(norm(x, "norm_pre"))
    x = norm(average(x), "head.norm")
    return GELU()(net.linear(x, "head.pre_logits.fc")) if net.has("head.pre_logits.fc") else x


CONVNEXT = Family(
    "timm",
    r"convnext_(atto|femto|pico|nano|tiny|small|base|x{0,2}large)(_ols|_hnf|_mlp)?",
    convnext,
    first=("stem.0",),
    head="head.fc",
    arguments=(
        "depths",
        "dims",
        "kernel_sizes",
        "conv_mlp",
        "ls_init_value",
        "norm_eps",
        "head_norm_first",
        "head_hidden_size",
    ),
)
