"""MobileNetV3, small and large, under timm's names."""

from __future__ import annotations

from typing import Any

from flowlayers.backbones.builder import Builder, Family
from flowlayers.backbones.efficientnet import Group, blocks, unit
from flowlayers.layers import Flatten, HardSigmoid, HardSwish, Pooling, ReLU


def mobilenetv3(net: Builder, x: Any) -> Any:
    architecture = net.config.architecture
    strides, with_relu = ((2, 2, 2, 1, 2, 1), 2) if "small" in architecture else ((1, 2, 2, 2, 1, 2, 1), 3)
    main = ReLU() if "minimal" in architecture else HardSwish()
    # The first groups have the most pixels, so they take the cheaper activation. The last has no shortcuts.
    groups = [
        Group(stride, ReLU() if number < with_relu else main, ReLU(), HardSigmoid(), number < len(strides) - 1)
        for number, stride in enumerate(strides)
    ]
    x = blocks(net, main(unit(net, x, "conv_stem", "bn1", stride=2)), groups)
    x = net.convolution(Pooling("average", "global")(x), "conv_head", bias=True)
    return Flatten()(main(x))


MOBILENETV3 = Family(
    "timm", r"(tf_)?mobilenetv3_(small|large)(_minimal)?_\d+d?", mobilenetv3, first=("conv_stem",), head="classifier"
)
