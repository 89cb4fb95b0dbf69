"""Makes the layers of architectures.py in PyTorch, as torchvision and timm write them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx, nn
from torch.nn import functional

ACTIVATIONS = {
    "relu": lambda: nn.ReLU(inplace=True),
    "relu6": lambda: nn.ReLU6(inplace=True),
    "hardswish": lambda: nn.Hardswish(inplace=True),
    "hardsigmoid": nn.Hardsigmoid,
    "silu": lambda: nn.SiLU(inplace=True),
    "sigmoid": nn.Sigmoid,
    "gelu": nn.GELU,
}


class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.qkv, self.out = heads, nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x: Any) -> Any:
        queries, keys, values = self.qkv(x).reshape(*x.shape[:2], 3, self.heads, -1).permute(2, 0, 3, 1, 4).unbind(0)
        return self.out(functional.scaled_dot_product_attention(queries, keys, values).transpose(1, 2).reshape(x.shape))


class ChannelNorm(nn.LayerNorm):
    def forward(self, x: Any) -> Any:
        return super().forward(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class Scale(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.rand(channels, 1, 1))

    def forward(self, x: Any) -> Any:
        return x * self.weight


class Tokens(nn.Module):
    def __init__(self, width: int, patches: int) -> None:
        super().__init__()
        self.first, self.positions = (nn.Parameter(0.02 * torch.randn(1, count, width)) for count in (1, patches + 1))

    def forward(self, x: Any) -> Any:
        return torch.cat([self.first.expand(x.shape[0], -1, -1), x.flatten(2).transpose(1, 2)], 1) + self.positions


@dataclass(frozen=True)
class Value:
    """A node of the graph, and what it gives for an example, from which later layers take their sizes."""

    node: fx.Node
    example: torch.Tensor

    @property
    def channels(self) -> int:
        return self.example.shape[1]

    @property
    def width(self) -> int:
        return self.example.shape[-1]


class Builder:
    def __init__(self) -> None:
        self.graph, self.modules = fx.Graph(), dict[str, nn.Module]()

    def _module(self, module: nn.Module, x: Value) -> Value:
        self.modules[name := f"layer{len(self.modules)}"] = module
        return Value(self.graph.call_module(name, (x.node,)), module(x.example))

    def _function(self, function: Callable[..., Any], *arguments: Any) -> Value:
        nodes = fx.node.map_aggregate(arguments, lambda x: x.node if isinstance(x, Value) else x)
        examples = fx.node.map_aggregate(arguments, lambda x: x.example if isinstance(x, Value) else x)
        return Value(self.graph.call_function(function, nodes), function(*examples))

    def convolution(
        self, x: Value, filters: int, kernel: int, stride: int = 1, pad: int = 0, groups: int = 1, bias: bool = True
    ) -> Value:
        return self._module(nn.Conv2d(x.channels, filters, kernel, stride, pad, groups=groups, bias=bias), x)

    def deconvolution(self, x: Value, filters: int, kernel: int) -> Value:
        return self._module(nn.ConvTranspose2d(x.channels, filters, kernel, kernel), x)

    def linear(self, x: Value, units: int) -> Value:
        return self._module(nn.Linear(x.width, units), x)

    def attention(self, x: Value, heads: int) -> Value:
        return self._module(Attention(x.width, heads), x)

    def batch_norm(self, x: Value) -> Value:
        return self._module(nn.BatchNorm2d(x.channels), x)

    def layer_norm(self, x: Value) -> Value:
        return self._module(nn.LayerNorm(x.width, 1e-6), x)

    def channel_norm(self, x: Value) -> Value:
        return self._module(ChannelNorm(x.channels, 1e-6), x)

    def scale(self, x: Value) -> Value:
        return self._module(Scale(x.channels), x)

    def activation(self, x: Value, name: str) -> Value:
        return self._module(ACTIVATIONS[name](), x)

    def max_pool(self, x: Value, kernel: int, stride: int, pad: int) -> Value:
        return self._module(nn.MaxPool2d(kernel, stride, pad), x)

    def average_pool(self, x: Value, kernel: int) -> Value:
        return self._module(nn.AvgPool2d(kernel), x)

    def mean(self, x: Value) -> Value:
        return self._module(nn.AdaptiveAvgPool2d(1), x)

    def flatten(self, x: Value) -> Value:
        return self._module(nn.Flatten(), x)

    def add(self, a: Value, b: Value) -> Value:
        return self._function(torch.add, a, b)

    def multiply(self, a: Value, b: Value) -> Value:
        return self._function(torch.mul, a, b)

    def concat(self, *parts: Value) -> Value:
        return self._function(torch.cat, list(parts), 1)

    def tokens(self, x: Value) -> Value:
        return self._module(Tokens(x.channels, x.example[0, 0].numel()), x)

    def first_token(self, x: Value) -> Value:
        return self._function(torch.select, x, 1, 0)


def build(architecture: Callable[[Any, Any], Any], image: tuple[int, ...]) -> nn.Module:
    builder = Builder()
    with torch.no_grad():
        scores = architecture(builder, Value(builder.graph.placeholder("image"), torch.rand(2, *image)))
    builder.graph.output(scores.node)
    return fx.GraphModule(builder.modules, builder.graph)
