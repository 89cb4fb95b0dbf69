"""The model that `fl.pretrained` gives, which can also be wired into a larger net."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from flowlayers.backbones.builder import STAGES, Builder, Family
from flowlayers.backbones.config import Config
from flowlayers.checks import is_whole, one_of
from flowlayers.errors import NetError, SettingError
from flowlayers.layers import Identity, InnerProduct
from flowlayers.layers.wiring import Input, Output
from flowlayers.model.model import Model
from flowlayers.model.net import Net


@dataclass(frozen=True)
class BackboneOutputs:
    """Values to wire further layers to.

    `stages` has the images (N, C, H, W) after the stem and after each of the four stages of blocks. `features` (N, C)
    is what a head reads. `scores` is None if the model has no head.
    """

    stages: tuple[Output, ...]
    features: Output
    scores: Output | None


class Backbone(Model):
    """A pretrained model. Like a layer, it can be called on a value of a net that is being wired."""

    def __init__(self, net: Net, family: Family, config: Config, **settings: Any) -> None:
        super().__init__(net, **settings)
        self._family, self._config = family, config
        self._builders: dict[tuple[str, int, bool | None], Builder] = {}

    def __call__(
        self, image: Input | Output, *, frozen_stages: int = 0, running: bool | None = None, prefix: str = ""
    ) -> BackboneOutputs:
        """Wires the model's layers to normalised images. A Model or Job of that net starts from this one's parameters.

        The first `frozen_stages` of the five stages stay fixed; the head never does. `running` is BatchNorm's. `prefix`
        goes before the names of layers and parameters. Calls with the same settings share their parameters.
        """
        if not is_whole(frozen_stages) or not 0 <= frozen_stages <= STAGES:
            raise SettingError(f"frozen_stages must be from 0 to {STAGES}, but is {frozen_stages!r}")
        one_of("running", running, (None, False, True))
        if not isinstance(prefix, str):
            raise SettingError(f"prefix must be text, but is {prefix!r}")
        self._check_input(image)
        shapes = {name: variable.slot.shape for name, variable in self.net.variables.items()}
        new = Builder(self._config, shapes, self.parameters, prefix, frozen_stages, running)
        return wire(self._family, self._builders.setdefault((prefix, frozen_stages, running), new), image)

    def __reduce__(self) -> tuple[Any, ...]:
        _, (net, parameters, settings), notes = super().__reduce__()
        return _rebuilt, (net, self._family, self._config, parameters, settings), notes

    def _check_input(self, image: Input | Output) -> None:
        name, own = self._config.architecture, self.net.inputs["image"].shape
        if not isinstance(image, Input | Output):
            raise NetError(
                f"{name}: expects fl.Input or a layer's output, but got a {type(image).__name__}; "
                'to run the model, call predict({"image": images})'
            )
        probe = Net(Identity()(image))
        given = probe.shapes()[probe.outputs[0]]
        if len(given) != 4 or given[1] != own[0]:
            raise NetError(f"{name}: expects images (N, {own[0]}, H, W), but got {given}")
        if self._family.convert and given[2:] != own[1:]:
            raise NetError(f"{name}: has positions for a size of {own[1:]}; load it with size={given[2:]}")


def origin_of(backbone: Backbone) -> tuple[Family, Config]:
    """Returns what is needed to wire the backbone's layers anew, with other settings."""
    return backbone._family, backbone._config  # noqa: SLF001


def wire(family: Family, net: Builder, image: Input | Output) -> BackboneOutputs:
    """Wires a family's layers and its head to `image`, and names the results."""
    net.stages.clear()
    pooled = family.wire(net, image)
    features, scores = net.layer(Identity, "features", frozen=False)(pooled), None
    if net.has(family.head):
        head = net.layer(InnerProduct, "scores", net.filters(family.head), frozen=False, **net.learned(family.head))
        scores = head(features)
    stages = tuple(net.layer(Identity, f"stage{number}", frozen=False)(x) for number, x in enumerate(net.stages))
    return BackboneOutputs(stages, features, scores)


def _rebuilt(
    net: Net, family: Family, config: Config, parameters: Mapping[str, np.ndarray], settings: dict[str, Any]
) -> Backbone:
    model = Backbone(net, family, config, **settings)
    model.load_weights(parameters)
    return model
