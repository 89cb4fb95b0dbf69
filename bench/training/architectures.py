"""Today's nets, each written once. `n` is one of the builders, and makes the layers in flowlayers or in PyTorch.

The layers are those of torchvision's models, and of timm's for ConvNeXt and ViT, without dropout or stochastic depth.
"""

from typing import Any

CLASSES = 1000


def unit(n: Any, x: Any, filters: int, kernel: int, stride: int = 1, groups: int = 1, then: str | None = "relu") -> Any:
    x = n.batch_norm(n.convolution(x, filters, kernel, stride, kernel // 2, groups, bias=False))
    return n.activation(x, then) if then else x


def head(n: Any, x: Any) -> Any:
    return n.linear(n.flatten(n.mean(x)), CLASSES)


def resnet(n: Any, x: Any, depths: tuple[int, ...], has_bottlenecks: bool) -> Any:
    x, channels = n.max_pool(unit(n, x, 64, 7, 2), 3, 2, 1), 64
    for stage, depth in enumerate(depths):
        for block in range(depth):
            width, stride = 64 << stage, 2 if stage and not block else 1
            if has_bottlenecks:
                filters = 4 * width
                y = unit(n, unit(n, unit(n, x, width, 1), width, 3, stride), filters, 1, then=None)
            else:
                filters = width
                y = unit(n, unit(n, x, width, 3, stride), filters, 3, then=None)
            side = x if (stride, channels) == (1, filters) else unit(n, x, filters, 1, stride, then=None)
            x, channels = n.activation(n.add(y, side), "relu"), filters
    return head(n, x)


def resnet18(n: Any, x: Any) -> Any:
    return resnet(n, x, (2, 2, 2, 2), has_bottlenecks=False)


def resnet50(n: Any, x: Any) -> Any:
    return resnet(n, x, (3, 4, 6, 3), has_bottlenecks=True)


def squeezenet(n: Any, x: Any) -> Any:
    def rectified(x: Any, filters: int, kernel: int, stride: int = 1, pad: int = 0) -> Any:
        return n.activation(n.convolution(x, filters, kernel, stride, pad), "relu")

    x = rectified(x, 64, 3, 2)
    for widths in ((16, 16), (32, 32), (48, 48, 64, 64)):
        x = n.max_pool(x, 3, 2, 0)
        for width in widths:
            x = rectified(x, width, 1)
            x = n.concat(rectified(x, 4 * width, 1), rectified(x, 4 * width, 3, pad=1))
    return n.flatten(n.mean(rectified(x, CLASSES, 1)))


def densenet121(n: Any, x: Any) -> Any:
    def activated(x: Any) -> Any:
        return n.activation(n.batch_norm(x), "relu")

    x, channels = n.max_pool(unit(n, x, 64, 7, 2), 3, 2, 1), 64
    for stage, depth in enumerate((6, 12, 24, 16)):
        if stage:
            channels //= 2
            x = n.average_pool(n.convolution(activated(x), channels, 1, bias=False), 2)
        parts = [x]
        for _ in range(depth):
            y = activated(n.convolution(activated(x), 128, 1, bias=False))
            parts.append(n.convolution(y, 32, 3, pad=1, bias=False))
            x, channels = n.concat(*parts), channels + 32
    return head(n, activated(x))


def inverted_residual(
    n: Any, x: Any, widths: tuple[int, int, int], kernel: int, stride: int, then: str, gate: Any = None
) -> Any:
    """`widths` are those of the input, the middle and the output. `gate` is (width, activation, activation) or None."""
    channels, middle, filters = widths
    y = x if middle == channels else unit(n, x, middle, 1, then=then)
    y = unit(n, y, middle, kernel, stride, middle, then)
    if gate:
        squeezed = n.activation(n.convolution(n.mean(y), gate[0], 1), gate[1])
        y = n.multiply(y, n.activation(n.convolution(squeezed, middle, 1), gate[2]))
    y = unit(n, y, filters, 1, then=None)
    return n.add(y, x) if (stride, channels) == (1, filters) else y


def mobilenet_v2(n: Any, x: Any) -> Any:
    x, channels = unit(n, x, 32, 3, 2, then="relu6"), 32
    for filters, depth, stride in (
        (16, 1, 1),
        (24, 2, 2),
        (32, 3, 2),
        (64, 4, 2),
        (96, 3, 1),
        (160, 3, 2),
        (320, 1, 1),
    ):
        for block in range(depth):
            widths = (channels, channels if filters == 16 else 6 * channels, filters)
            x, channels = inverted_residual(n, x, widths, 3, 1 if block else stride, "relu6"), filters
    return head(n, unit(n, x, 1280, 1, then="relu6"))


MOBILENET_V3_LARGE = (
    *((16, 16, 3, 1, 0), (64, 24, 3, 2, 0), (72, 24, 3, 1, 0), (72, 40, 5, 2, 24), (120, 40, 5, 1, 32)),
    *((120, 40, 5, 1, 32), (240, 80, 3, 2, 0), (200, 80, 3, 1, 0), (184, 80, 3, 1, 0), (184, 80, 3, 1, 0)),
    *(
        (480, 112, 3, 1, 120),
        (672, 112, 3, 1, 168),
        (672, 160, 5, 2, 168),
        (960, 160, 5, 1, 240),
        (960, 160, 5, 1, 240),
    ),
)
"""For each block: the middle width, the filters, the kernel, the stride, and the width of its gate if it has one."""


def mobilenet_v3(n: Any, x: Any) -> Any:
    x, channels = unit(n, x, 16, 3, 2, then="hardswish"), 16
    for number, (middle, filters, kernel, stride, squeezed) in enumerate(MOBILENET_V3_LARGE):
        then, gate = "relu" if number < 6 else "hardswish", (squeezed, "relu", "hardsigmoid") if squeezed else None
        x, channels = inverted_residual(n, x, (channels, middle, filters), kernel, stride, then, gate), filters
    x = n.flatten(n.mean(unit(n, x, 960, 1, then="hardswish")))
    return n.linear(n.activation(n.linear(x, 1280), "hardswish"), CLASSES)


def efficientnet_b0(n: Any, x: Any) -> Any:
    x, channels = unit(n, x, 32, 3, 2, then="silu"), 32
    stages = (16, 24, 40, 80, 112, 192, 320), (1, 2, 2, 3, 3, 4, 1), (3, 3, 5, 3, 5, 5, 3), (1, 2, 2, 2, 1, 2, 1)
    for filters, depth, kernel, stride in zip(*stages, strict=True):
        for block in range(depth):
            widths = (channels, channels if filters == 16 else 6 * channels, filters)
            gate = (channels // 4, "silu", "sigmoid")
            x, channels = inverted_residual(n, x, widths, kernel, 1 if block else stride, "silu", gate), filters
    return head(n, unit(n, x, 1280, 1, then="silu"))


def convnext_atto(n: Any, x: Any) -> Any:
    x = n.channel_norm(n.convolution(x, 40, 4, 4))
    for stage, depth in enumerate((2, 2, 6, 2)):
        width = 40 << stage
        x = n.convolution(n.channel_norm(x), width, 2, 2) if stage else x
        for _ in range(depth):
            y = n.channel_norm(n.convolution(x, width, 7, 1, 3, width))
            y = n.convolution(n.activation(n.convolution(y, 4 * width, 1), "gelu"), width, 1)
            x = n.add(n.scale(y), x)
    return n.linear(n.flatten(n.channel_norm(n.mean(x))), CLASSES)


def vit_tiny(n: Any, x: Any) -> Any:
    x = n.tokens(n.convolution(x, 192, 16, 16))
    for _ in range(12):
        x = n.add(n.attention(n.layer_norm(x), 3), x)
        x = n.add(n.linear(n.activation(n.linear(n.layer_norm(x), 768), "gelu"), 192), x)
    return n.linear(n.first_token(n.layer_norm(x)), CLASSES)


def unet(n: Any, x: Any) -> Any:
    """Four levels from 16 channels up, with transposed convolutions on the way back, and two classes for each pixel."""

    def twice(x: Any, filters: int) -> Any:
        return unit(n, unit(n, x, filters, 3), filters, 3)

    skips = {}
    for width in (16, 32, 64, 128):
        skips[width] = twice(x, width)
        x = n.max_pool(skips[width], 2, 2, 0)
    x = twice(x, 256)
    for width, skip in reversed(skips.items()):
        x = twice(n.concat(skip, n.deconvolution(x, width, 2)), width)
    return n.convolution(x, 2, 1)


NETS = {
    "resnet18": ("ResNet-18", resnet18),
    "resnet50": ("ResNet-50", resnet50),
    "squeezenet": ("SqueezeNet 1.1", squeezenet),
    "densenet": ("DenseNet-121", densenet121),
    "mobilenet2": ("MobileNetV2", mobilenet_v2),
    "mobilenet3": ("MobileNetV3-large", mobilenet_v3),
    "efficientnet": ("EfficientNet-B0", efficientnet_b0),
    "convnext": ("ConvNeXt-atto", convnext_atto),
    "vit": ("ViT-tiny", vit_tiny),
    "unet": ("U-Net", unet),
}
