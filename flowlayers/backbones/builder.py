"""Wires layers that take their sizes and first values from a published model's tensors."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from flowlayers import layers
from flowlayers.backbones.config import Config, Size
from flowlayers.errors import ModelFileError
from flowlayers.layers.parameter import Msra, Parameter
from flowlayers.net.stored import Stored
from flowlayers.tensor.shapes import Shape

Tensors = dict[str, np.ndarray]

STAGES = 5
"""Every family has a stem, which is stage 0, and four stages of blocks."""


@dataclass(frozen=True)
class Family:
    """The models that one file of this folder can wire."""

    library: str
    architectures: str
    """A regular expression for the names whose layers are known for sure. Tensors show no stride or epsilon."""
    wire: Callable[[Builder, Any], Any]
    """Takes an image to its features, and ends each stage on the way."""
    first: tuple[str, ...]
    """The names that the first convolution may have."""
    head: str
    """The name of the classifier."""
    arguments: tuple[str, ...] = ()
    """timm's `model_args` that `wire` reads, or that the tensors show. A model with another is refused."""
    pools: tuple[str, ...] = ("avg",)
    """The values of timm's `global_pool` that `wire` knows."""
    convert: Callable[[Tensors, Config, Size], Tensors] | None = None
    """For a family with position embeddings: gives the published tensors as its layers hold them, for an image size."""


@dataclass
class Builder:
    """Each method wires the layer that owns the tensors under `name`. Wiring a name again shares its parameters.

    `shapes` has the tensors' shapes, and `arrays` their values; without it, parameters start as those of a new net.
    """

    config: Config
    shapes: Mapping[str, Shape]
    arrays: Mapping[str, np.ndarray] | None
    prefix: str = ""
    frozen_stages: int = 0
    running: bool | None = None
    rates: Sequence[float] | None = None
    """If given, each stage's factor on the learning rate. Biases and the weights of norms then get no weight decay."""
    stages: list[Any] = field(default_factory=list)
    """The outputs of the stages that have ended."""
    _layers: dict[str, layers.Layer] = field(default_factory=dict)

    def has(self, name: str) -> bool:
        """Returns whether there is a tensor of this name, or a weight under it."""
        return name in self.shapes or f"{name}.weight" in self.shapes

    def shape(self, name: str) -> Shape:
        if name not in self.shapes:
            raise ModelFileError(f"{self.config.architecture} needs the tensor {name}, which the weights lack")
        return self.shapes[name]

    def filters(self, name: str) -> int:
        return self.shape(f"{name}.weight")[0]

    def numbered(self, name: str) -> list[str]:
        """Returns `name`.0, `name`.1 and so on, for as long as they hold tensors. There is always a first."""
        members = (f"{name}.{number}" for number in itertools.count(1))
        return [f"{name}.0", *itertools.takewhile(lambda m: any(k.startswith(f"{m}.") for k in self.shapes), members)]

    def end_stage(self, x: Any) -> None:
        self.stages.append(x)

    def parameter(self, name: str, statistics: Mapping[str, str] | None = None) -> Parameter:
        shape = self.shape(name)
        if self.arrays is None:
            return Parameter(Msra("out") if len(shape) == 4 else None, name=self.prefix + name)
        tuning: dict[str, Any] = {}
        if self.rates:
            tuning = {"rate": self.rates[min(len(self.stages), STAGES - 1)], "decay": float(len(shape) > 1)}
        return Parameter(Stored(self.arrays, name, statistics or {}), name=self.prefix + name, **tuning)

    def layer(self, kind: type[layers.Layer], name: str, *settings: Any, **named: Any) -> Any:
        """Returns the layer of this name. What follows the last stage, but for the classifier, is frozen with it."""
        if name not in self._layers:
            named.setdefault("frozen", min(len(self.stages), STAGES - 1) < self.frozen_stages)
            self._layers[name] = kind(*settings, name=self.prefix + name, **named)
        return self._layers[name]

    def learned(self, name: str, bias: bool = True) -> dict[str, Any]:
        """Returns the settings `weight` and `bias` of a layer."""
        return {"weight": self.parameter(f"{name}.weight"), "bias": bias and self.parameter(f"{name}.bias")}

    def convolution(
        self, x: Any, name: str, stride: int = 1, *, pad: int | None = None, groups: int = 1, bias: bool = False
    ) -> Any:
        """The kernel is square, and by default the padding is half of it."""
        filters, _, kernel, _ = self.shape(f"{name}.weight")
        pad = kernel // 2 if pad is None else pad
        return self.layer(
            layers.Convolution, name, filters, kernel, stride, pad, 1, groups, **self.learned(name, bias)
        )(x)

    def patches(self, x: Any, name: str, bias: bool = True) -> Any:
        """A convolution whose windows lie side by side."""
        return self.convolution(x, name, self.shape(f"{name}.weight")[2], pad=0, bias=bias)

    def linear(self, x: Any, name: str, **settings: Any) -> Any:
        return self.layer(layers.InnerProduct, name, self.filters(name), **self.learned(name), **settings)(x)

    def batch_norm(self, x: Any, name: str, epsilon: float = 1e-5) -> Any:
        weight = self.parameter(f"{name}.weight", {slot: f"{name}.{slot}" for slot in ("running_mean", "running_var")})
        learned = {"weight": weight, "bias": self.parameter(f"{name}.bias")}
        return self.layer(layers.BatchNorm, name, epsilon=epsilon, running=self.running, **learned)(x)

    def layer_norm(self, x: Any, name: str, epsilon: float, axis: int = -1) -> Any:
        return self.layer(layers.LayerNorm, name, epsilon=epsilon, axis=axis, **self.learned(name))(x)

    def scale(self, x: Any, name: str, axis: int = 1) -> Any:
        """Multiplies each channel by its entry in the tensor `name`."""
        return self.layer(layers.Scale, f"{name}.scale", weight=self.parameter(name), axis=axis)(x)


def average(x: Any) -> Any:
    """Takes (N, C, H, W) to the mean of each channel, (N, C)."""
    return layers.Flatten()(layers.Pooling("average", "global")(x))
