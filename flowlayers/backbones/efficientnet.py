"""EfficientNet, with its Lite, EdgeTPU and V2 forms, under timm's names. MobileNetV3 is made of the same blocks."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from flowlayers.backbones.builder import Builder, Family, average
from flowlayers.layers import Add, Clip, Crop, Layer, Multiply, Pad, Pooling, ReLU, Sigmoid, SiLU, Upsample

STRIDES = (1, 2, 2, 2, 1, 2, 1)
"""The forms with six groups have the first six."""


@dataclass(frozen=True)
class Group:
    """What the tensors do not show about a group of blocks."""

    stride: int
    """That of its first block."""
    activation: Layer
    squeeze: Layer
    gate: Layer
    """The inner and the outer activation of its squeeze-and-excitation."""
    has_shortcuts: bool
    """Whether a block that keeps the shape of its input adds that input."""


def efficientnet(net: Builder, x: Any) -> Any:
    form = net.config.architecture.rpartition("_")[2]
    is_edge = form in ("es", "em", "el")
    main = Clip(0, 6) if form.startswith("lite") else ReLU() if is_edge else SiLU()
    x = main(unit(net, x, "conv_stem", "bn1", stride=2))
    strides = STRIDES if net.numbered("blocks")[6:] else STRIDES[:6]
    groups = [Group(stride, main, main, Sigmoid(), number > 0 or not is_edge) for number, stride in enumerate(strides)]
    x = blocks(net, x, groups)
    return average(main(unit(net, x, "conv_head", "bn2")))


def blocks(net: Builder, x: Any, groups: list[Group]) -> Any:
    """Wires the groups of blocks. A stage ends at each resolution."""
    channels = net.filters("conv_stem")
    for index, group in enumerate(groups):
        if group.stride == 2:
            net.end_stage(x)
        for number, name in enumerate(net.numbered(f"blocks.{index}")):
            stride = group.stride if number == 0 else 1
            y, filters = block(net, x, name, stride, group)
            x = Add()(y, x) if group.has_shortcuts and stride == 1 and filters == channels else y
            channels = filters
    net.end_stage(x)
    return x


def block(net: Builder, x: Any, name: str, stride: int, group: Group) -> tuple[Any, int]:
    """Returns a block's output without its shortcut, and the number of its channels."""
    main, depthwise = group.activation, f"{name}.conv_dw"
    if net.has(f"{name}.conv"):  # One plain convolution.
        return main(unit(net, x, f"{name}.conv", f"{name}.bn1", stride)), net.filters(f"{name}.conv")
    if net.has(f"{name}.conv_exp"):  # One full convolution widens the channels.
        x = main(unit(net, x, f"{name}.conv_exp", f"{name}.bn1", stride))
        last = f"{name}.conv_pwl", f"{name}.bn2"
    elif net.has(f"{name}.conv_pwl"):  # An inverted residual widens them, and then convolves each alone.
        x = main(unit(net, x, f"{name}.conv_pw", f"{name}.bn1"))
        x = main(unit(net, x, depthwise, f"{name}.bn2", stride, net.filters(depthwise)))
        last = f"{name}.conv_pwl", f"{name}.bn3"
    else:  # A separable convolution does not widen them.
        x = main(unit(net, x, depthwise, f"{name}.bn1", stride, net.filters(depthwise)))
        last = f"{name}.conv_pw", f"{name}.bn2"
    if net.has(f"{name}.se.conv_reduce"):
        gate = net.convolution(Pooling("average", "global")(x), f"{name}.se.conv_reduce", bias=True)
        gate = net.convolution(group.squeeze(gate), f"{name}.se.conv_expand", bias=True)
        x = Multiply()(x, group.gate(gate))
    return unit(net, x, *last), net.filters(last[0])


def unit(net: Builder, x: Any, convolution: str, norm: str, stride: int = 1, groups: int = 1) -> Any:
    """A convolution and its BatchNorm. The tf_ models keep TensorFlow's epsilon and padding."""
    is_tf = net.config.architecture.startswith("tf_")
    if is_tf and stride == 2:
        x = net.convolution(_same(x, net.shape(f"{convolution}.weight")[2]), convolution, 2, pad=0, groups=groups)
    else:
        x = net.convolution(x, convolution, stride, groups=groups)
    return net.batch_norm(x, norm, 1e-3 if is_tf else 1e-5)


def _same(x: Any, kernel: int) -> Any:
    """Pads for a stride of 2 as TensorFlow does: an odd side evenly, and an even side with one less before it.

    A net takes images of any size, so the border cannot be fixed here. It is cut to the size of a second value, whose
    sides are those of x rounded up to even. Only its shape is read, so that value is never computed.
    """
    half = kernel // 2
    even = Upsample(2)(Pooling("max", 1, stride=2)(x))
    return Crop()(Pad((half, half + 1, half, half + 1))(x), Pad((half - 1, half, half - 1, half))(even))


EFFICIENTNET = Family(
    "timm",
    r"(tf_)?efficientnet(_(b\d|l2|lite\d|e[sml])|v2_(b\d|s|m|l|xl|rw_[tsm]))",
    efficientnet,
    first=("conv_stem",),
    head="classifier",
)
