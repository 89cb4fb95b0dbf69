"""ResNet of any depth, with its ResNeXt, wide, squeeze-and-excitation and deep-stem forms, under timm's names."""

from __future__ import annotations

from typing import Any

from flowlayers.backbones.builder import Builder, Family, average
from flowlayers.layers import Add, Multiply, Pooling, ReLU, Sigmoid


def resnet(net: Builder, x: Any) -> Any:
    if net.has("conv1"):
        x = net.convolution(x, "conv1", 2)
    else:  # The c, d, s and t forms have three small convolutions in place of one large one.
        x = ReLU()(net.batch_norm(net.convolution(x, "conv1.0", 2), "conv1.1"))
        x = ReLU()(net.batch_norm(net.convolution(x, "conv1.3"), "conv1.4"))
        x = net.convolution(x, "conv1.6")
    x = ReLU()(net.batch_norm(x, "bn1"))
    net.end_stage(x)
    x = Pooling("max", 3, stride=2, pad=1)(x)
    for stage in (1, 2, 3, 4):
        for number, name in enumerate(net.numbered(f"layer{stage}")):
            x = block(net, x, name, stride=2 if stage > 1 and number == 0 else 1)
        net.end_stage(x)
    return average(x)


def block(net: Builder, x: Any, name: str, stride: int) -> Any:
    def unit(y: Any, number: int, stride: int = 1, groups: int = 1) -> Any:
        return net.batch_norm(net.convolution(y, f"{name}.conv{number}", stride, groups=groups), f"{name}.bn{number}")

    if net.has(f"{name}.conv3"):  # A bottleneck narrows the channels, convolves them in groups, and widens them.
        groups = net.filters(f"{name}.conv1") // net.shape(f"{name}.conv2.weight")[1]
        y = ReLU()(unit(x, 1))
        y = unit(ReLU()(unit(y, 2, stride, groups)), 3)
    else:
        y = unit(ReLU()(unit(x, 1, stride)), 2)
    if net.config.architecture.startswith("se"):
        gate = ReLU()(net.convolution(Pooling("average", "global")(y), f"{name}.se.fc1", bias=True))
        y = Multiply()(y, Sigmoid()(net.convolution(gate, f"{name}.se.fc2", bias=True)))
    return ReLU()(Add()(y, shortcut(net, x, f"{name}.downsample", stride)))


def shortcut(net: Builder, x: Any, name: str, stride: int) -> Any:
    if net.has(f"{name}.2"):  # The d and t forms average where the others skip pixels.
        x = Pooling("average", stride, rounding="ceil")(x) if stride > 1 else x
        return net.batch_norm(net.convolution(x, f"{name}.1"), f"{name}.2")
    if net.has(f"{name}.0") or stride > 1:
        return net.batch_norm(net.convolution(x, f"{name}.0", stride), f"{name}.1")
    return x


RESNET = Family(
    "timm",
    r"(se)?resnet\d+[cdst]?|wide_resnet\d+_2|(se)?resnext\d+[dt]?_\d+x\d+d",
    resnet,
    first=("conv1", "conv1.0"),
    head="fc",
    arguments=("layers", "channels", "cardinality", "base_width", "stem_width", "stem_type", "avg_down"),
)
