"""A pretrained backbone without its head, in the one form in which fine-tuning uses any of them."""

from __future__ import annotations

import itertools
import logging
import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from flowlayers import layers
from flowlayers.arguments import spelled
from flowlayers.backbones.backbone import origin_of, wire
from flowlayers.backbones.builder import STAGES, Builder, Family
from flowlayers.backbones.config import Config, Size
from flowlayers.backbones.loading import pretrained
from flowlayers.backbones.repository import WEIGHTS, download
from flowlayers.backbones.resnet import RESNET, resnet
from flowlayers.data.source import Source, evenly_spaced
from flowlayers.errors import DataError, ModelFileError
from flowlayers.layers.wiring import Input, Output
from flowlayers.model import model_file
from flowlayers.model.model import Model
from flowlayers.model.net import Net
from flowlayers.model.preprocessing import field_settings
from flowlayers.parsers.headers import read_header

PRETRAINED = "timm/resnet18.a1_in1k"
IMAGENET: dict[str, Any] = {"mean": (123.675, 116.28, 103.53), "std": (58.395, 57.12, 57.375), "color": "rgb"}
TUNED_FROM = 2
"""The first stage of a convolutional backbone that is trained by default."""
_LEAST_SIDE, _MOST_SIDE, _STRIDE = 64, 256, 32
_RATE_PER_DEVIATION, _LEAST_RATE, _MOST_RATE = 0.006, 1e-5, 2e-3

Values = dict[str, Input | Output]
"""What a backbone makes of an image: "features" (N, C), and the maps "stage0" to "stage4" that it has."""
Weights = str | Mapping[str, Any] | None


@dataclass(frozen=True)
class Trunk:
    """`wiring(size, frozen_stages, rates)` gives a function that wires the backbone to an image.

    All calls of that function share their parameters. `pixels` has the Image parser's mean, std and color. By default
    `frozen_stages` stay fixed, the others learn at `rate`, and images get at most the publisher's `size`, in a multiple
    of `stride`.
    """

    name: str
    wiring: Callable[[Size, int, Sequence[float] | None], Callable[[Input | Output], Values]]
    pixels: dict[str, Any]
    frozen_stages: int
    rate: float
    size: Size = (224, 224)
    stride: int | None = _STRIDE
    """None if the backbone takes no size but its own."""

    @property
    def channels(self) -> int:
        return 1 if self.pixels["color"] == "grey" else 3

    def size_for(self, source: Source) -> Size:
        """Returns the default size. Small images are scaled up about twofold, as more only takes longer."""
        if self.stride is None:
            return self.size
        sides = [side for index in evenly_spaced(len(source), 15) if (side := _longer_side(source, index))]
        wanted = max(_LEAST_SIDE, 2 * statistics.median(sides or [_MOST_SIDE]))
        strides = min(math.ceil(wanted / self.stride), min(*self.size, _MOST_SIDE) // self.stride)
        return (max(strides, 1) * self.stride,) * 2


def _longer_side(source: Source, index: int) -> int | None:
    try:
        image = source[index].get("image", ())
        return max(read_header(image).size if isinstance(image, bytes) else np.shape(image)[-2:], default=None)
    except DataError:  # The stream names a bad record when it gets there.
        return None


def published_trunk(name: str, weights: Weights) -> Trunk:
    """Returns the trunk of anything that `fl.pretrained` loads."""
    backbone = pretrained(name, classes=0, device="cpu", threads=1)
    family, config = origin_of(backbone)
    stated = field_settings(backbone.preprocessing, "image")
    check_channels(name, channels := backbone.net.inputs["image"].shape[0])

    def wiring(size: Size, frozen_stages: int, rates: Sequence[float] | None) -> Callable[[Input | Output], Values]:
        # A transformer's position embeddings are resampled as it is loaded.
        sized = (
            pretrained(name, 0, size, device="cpu", threads=1) if family.convert and size != config.size else backbone
        )
        return _wiring(family, origin_of(sized)[1], with_weights(sized, weights), frozen_stages, rates)

    pixels, rate = pixels_of(name, stated, channels), rate_for(backbone.parameters)
    if not family.convert:
        return Trunk(name, wiring, pixels, TUNED_FROM, rate, config.size)
    patch = backbone.parameters[f"{family.first[0]}.weight"].shape[2]
    return Trunk(name, wiring, pixels, STAGES, rate, config.size, patch)


def default_trunk(weights: Weights, as_first_released: bool) -> Trunk:
    """Returns ResNet-18, which needs no file but its weights. The first release named its layers in another way."""
    backbone = Model(Net(resnet18(Input("image", (3, 224, 224)))), device="cpu", threads=1)
    arrays = with_weights(backbone, weights or _pretrained_weights())

    def wiring(size: Size, frozen_stages: int, rates: Sequence[float] | None) -> Callable[[Input | Output], Values]:
        if not as_first_released:
            return _wiring(RESNET, Config("timm", "resnet18"), arrays, frozen_stages, rates)
        builder = _builder(Config("timm", "resnet18"), arrays, frozen_stages, rates)
        return lambda image: {"features": _pooled(builder, image)}

    return Trunk(PRETRAINED, wiring, IMAGENET, TUNED_FROM, rate_for(arrays))


def resnet18(image: Any, frozen_stages: int = 0, running: bool | None = None) -> Any:
    """Returns the 512 pooled features of a ResNet-18 with no weights yet. Stage 0 is the stem, and 1 to 4 follow."""
    units = {("conv1", "bn1"): (64, 3, 7, 7)}
    for stage, (inputs, width) in enumerate(itertools.pairwise((64, 64, 128, 256, 512)), 1):
        for block, number in itertools.product((0, 1), (1, 2)):
            name, is_first = f"layer{stage}.{block}", (block, number) == (0, 1)
            units[f"{name}.conv{number}", f"{name}.bn{number}"] = (width, inputs if is_first else width, 3, 3)
        if stage > 1:
            units[f"layer{stage}.0.downsample.0", f"layer{stage}.0.downsample.1"] = (width, inputs, 1, 1)
    shapes: dict[str, Any] = {f"{convolution}.weight": shape for (convolution, _), shape in units.items()}
    shapes |= {f"{norm}.{field}": shape[:1] for (_, norm), shape in units.items() for field in ("weight", "bias")}
    return _pooled(Builder(Config("timm", "resnet18"), shapes, None, "", frozen_stages, running), image)


def with_weights(backbone: Model, weights: Weights) -> dict[str, np.ndarray]:
    """Returns the backbone's parameters, or those of the same names in `weights`, which must have them all."""
    if weights is not None:
        tensors = weights if isinstance(weights, Mapping) else model_file.read(Path(weights))[0]
        # Only an old head may go unused without a warning.
        heads = ("fc.", "scores.", "classifier.", "head.", "standardise.", "units.", "decoder.")
        own = backbone.parameters
        backbone.load_weights({name: x for name, x in tensors.items() if name in own or not name.startswith(heads)})
    return dict(backbone.parameters)


def rate_for(parameters: Mapping[str, np.ndarray]) -> float:
    """Returns a rate in proportion to the typical size of the weights, to two digits.

    Adam moves a weight by about its rate, whatever its size, and published weights differ sevenfold in size even
    within one architecture. A rate that suits one ResNet-18 wipes out what another has learnt.
    """
    deviations = [float(values.std()) for values in parameters.values() if values.ndim > 1]
    rate = _RATE_PER_DEVIATION * statistics.median(deviations or [math.inf])
    return float(f"{np.clip(rate, _LEAST_RATE, _MOST_RATE):.2g}")


def check_channels(name: object, channels: int) -> None:
    if channels not in (1, 3):
        raise ModelFileError(f"{name}: takes {channels} channels, but finetune reads images as grey or as RGB")


def pixels_of(name: object, stated: Mapping[str, Any] | None, channels: int) -> dict[str, Any]:
    """Returns the normalisation that a backbone's preprocessing states, or else ImageNet's."""
    if stated and not isinstance(stated.get("mean"), dict):
        color = "grey" if channels == 1 else stated.get("color") or "rgb"
        std = np.divide(stated.get("std", 1), stated.get("scale", 1))
        return {"mean": np.ravel(stated.get("mean", 0)).tolist(), "std": np.ravel(std).tolist(), "color": color}
    logging.getLogger("flowlayers").info(
        f"{name}: states no normalisation, so ImageNet's is the default; give another, on pixels of 0 "
        f"to 255, with {spelled('mean= and std=', '--set mean=R,G,B --set std=R,G,B')}"
    )
    return IMAGENET if channels == 3 else {"mean": 114.5, "std": 57.6, "color": "grey"}


def _builder(config: Config, arrays: Mapping[str, np.ndarray], frozen: int, rates: Sequence[float] | None) -> Builder:
    """Batches are small, so BatchNorm keeps the publisher's statistics."""
    return Builder(config, {name: values.shape for name, values in arrays.items()}, arrays, "", frozen, True, rates)


def _wiring(
    family: Family, config: Config, arrays: Mapping[str, np.ndarray], frozen: int, rates: Sequence[float] | None
) -> Callable[[Input | Output], Values]:
    builder = _builder(config, arrays, frozen, rates)

    def wired(image: Input | Output) -> Values:
        outputs = wire(family, builder, image)
        return {"features": outputs.features, **{f"stage{k}": stage for k, stage in enumerate(outputs.stages)}}

    return wired


def _pooled(builder: Builder, image: Any) -> Any:
    builder.stages.clear()
    resnet(builder, image)
    return builder.layer(layers.Pooling, "features", "average", "global", frozen=False)(builder.stages[-1])


def _pretrained_weights() -> str:
    """Returns the path of the ImageNet weights, which are downloaded once (47 MB)."""
    try:
        if path := download(PRETRAINED, WEIGHTS):
            return str(path)
        raise ModelFileError(f"{PRETRAINED}: has no {WEIGHTS}")
    except ModelFileError as error:
        raise ModelFileError(f"{error}; pass its {WEIGHTS} as {spelled('weights=', '--weights')}") from error
