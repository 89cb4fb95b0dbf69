"""Makes the layers of architectures.py in flowlayers."""

from typing import Any

from flowlayers import layers

ACTIVATIONS = {
    "relu": layers.ReLU,
    "relu6": lambda: layers.Clip(0, 6),
    "hardswish": layers.HardSwish,
    "hardsigmoid": layers.HardSigmoid,
    "silu": layers.SiLU,
    "sigmoid": layers.Sigmoid,
    "gelu": layers.GELU,
}


class Builder:
    def convolution(
        self, x: Any, filters: int, kernel: int, stride: int = 1, pad: int = 0, groups: int = 1, bias: bool = True
    ) -> Any:
        return layers.Convolution(filters, kernel, stride, pad, groups=groups, bias=bias)(x)

    def deconvolution(self, x: Any, filters: int, kernel: int) -> Any:
        return layers.Deconvolution(filters, kernel, kernel)(x)

    def linear(self, x: Any, units: int) -> Any:
        return layers.InnerProduct(units, axis=-1)(x)

    def attention(self, x: Any, heads: int) -> Any:
        return layers.Attention(heads)(x)

    def batch_norm(self, x: Any) -> Any:
        return layers.BatchNorm()(x)

    def layer_norm(self, x: Any) -> Any:
        return layers.LayerNorm(1e-6)(x)

    def channel_norm(self, x: Any) -> Any:
        return layers.LayerNorm(1e-6, axis=1)(x)

    def scale(self, x: Any) -> Any:
        return layers.Scale()(x)

    def activation(self, x: Any, name: str) -> Any:
        return ACTIVATIONS[name]()(x)

    def max_pool(self, x: Any, kernel: int, stride: int, pad: int) -> Any:
        return layers.Pooling("max", kernel, stride, pad)(x)

    def average_pool(self, x: Any, kernel: int) -> Any:
        return layers.Pooling("average", kernel)(x)

    def mean(self, x: Any) -> Any:
        return layers.Pooling("average", "global")(x)

    def flatten(self, x: Any) -> Any:
        return layers.Flatten()(x)

    def add(self, a: Any, b: Any) -> Any:
        return layers.Add()(a, b)

    def multiply(self, a: Any, b: Any) -> Any:
        return layers.Multiply()(a, b)

    def concat(self, *parts: Any) -> Any:
        return layers.Concat()(*parts)

    def tokens(self, x: Any) -> Any:
        return layers.Bias(axis=1, axes=-1)(layers.Prepend()(layers.Permute((0, 2, 1))(layers.Flatten(2)(x))))

    def first_token(self, x: Any) -> Any:
        return layers.Flatten()(layers.Slice(points=(1,))(x)[0])
