"""Reads what timm or transformers states about a model: its architecture, its classes and its preprocessing."""

from __future__ import annotations

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from flowlayers.backbones.repository import Repository
from flowlayers.checks import one_of, whole
from flowlayers.errors import ModelFileError
from flowlayers.parsers.prepare import INTERPOLATIONS

Size = tuple[int, int]

_TIMM_DEFAULTS: dict[str, Any] = {
    "input_size": (3, 224, 224),
    "interpolation": "bicubic",
    "crop_pct": 0.875,
    "crop_mode": "center",
    "mean": (0.485, 0.456, 0.406),
    "std": (0.229, 0.224, 0.225),
}


@dataclass(frozen=True)
class Pixels:
    """How the publisher makes an input from pixels of 0 to 255.

    The image is resized so that the centre crop takes the share `crop_share` of it. With `stretch`, it loses its aspect
    ratio. `rounding` says where the crop lies if that is between two pixels.
    """

    crop_share: tuple[float, float]
    stretch: bool
    interpolation: str
    rounding: str
    mean: list[float]
    std: list[float]


@dataclass(frozen=True)
class Config:
    """`library` is "timm" or "transformers". `arguments` are timm's `model_args`, or all of transformers' config."""

    library: str
    architecture: str
    arguments: Mapping[str, Any] = field(default_factory=dict)
    size: Size = (224, 224)
    classes: int | None = None
    class_names: list[str] | None = None
    pixels: Pixels | None = None


def identify(repository: Repository) -> Config:
    """Returns the library, the architecture and the raw settings, which is enough to refuse an unknown model."""
    if (settings := repository.settings("config.json")) is None:
        raise ModelFileError(f"{repository.name}: has no config.json, as timm and transformers save beside the weights")
    if "architecture" in settings:
        return Config("timm", str(settings["architecture"]), settings)
    if "model_type" in settings:
        return Config("transformers", str(settings["model_type"]), settings)
    return Config("an unknown library", "unnamed", settings)


def complete(config: Config, repository: Repository) -> Config:
    """Fills in what `identify` left open."""
    if config.library == "timm":
        return _from_timm(config)
    return _from_transformers(config, repository.settings("preprocessor_config.json"))


def _from_timm(config: Config) -> Config:
    settings = config.arguments
    stated = settings.get("pretrained_cfg", settings)  # The first configs that timm wrote were flat.
    data = _TIMM_DEFAULTS | {key: value for key, value in stated.items() if value is not None}
    arguments = dict(settings.get("model_args") or {})
    if "global_pool" in settings:
        arguments.setdefault("global_pool", settings["global_pool"])
    one_of("crop_mode", data["crop_mode"], ("center", "squash"))
    one_of("interpolation", data["interpolation"], list(INTERPOLATIONS))
    if not data["crop_pct"] > 0:
        raise ModelFileError(f"crop_pct must be above 0, but is {data['crop_pct']}")
    pixels = Pixels(
        crop_share=(data["crop_pct"], data["crop_pct"]),
        stretch=data["crop_mode"] == "squash",
        interpolation=data["interpolation"],
        rounding="nearest",
        mean=_numbers(data["mean"], 255),
        std=_numbers(data["std"], 255),
    )
    return replace(
        config,
        arguments=arguments,
        size=sides("input_size", arguments.get("img_size") or data["input_size"][1:]),
        classes=settings.get("num_classes", data.get("num_classes")),
        class_names=_names(settings.get("label_names") or data.get("label_names") or data.get("labels")),
        pixels=pixels,
    )


def _from_transformers(config: Config, processor: Mapping[str, Any] | None) -> Config:
    settings = config.arguments
    config = replace(
        config, size=sides("image_size", settings.get("image_size", 224)), class_names=_names(settings.get("id2label"))
    )
    if processor is None or not processor.get("do_resize", True):
        return config
    stated = processor["size"]
    stretch = "shortest_edge" not in stated
    resize = size = sides("size", (stated["height"], stated["width"]) if stretch else stated["shortest_edge"])
    if processor.get("do_center_crop", "crop_size" in processor):
        size = sides("crop_size", (processor["crop_size"]["height"], processor["crop_size"]["width"]))
    scale = 1 / processor.get("rescale_factor", 1 / 255) if processor.get("do_rescale", True) else 1
    normalises = processor.get("do_normalize", True)
    pixels = Pixels(
        crop_share=(size[0] / resize[0], size[1] / resize[1]),
        stretch=stretch,
        interpolation={code: name for name, code in INTERPOLATIONS.items()}[processor.get("resample", 3)],
        rounding="floor",
        mean=_numbers(processor["image_mean"] if normalises else 0, scale),
        std=_numbers(processor["image_std"] if normalises else 1, scale),
    )
    return replace(config, size=size, pixels=pixels)


def describe_pixels(origin: str, config: Config, channels: int, size: Size) -> dict[str, Any] | None:
    """Returns a model's record of the preprocessing for inputs of `size`, or None if the publisher states none."""
    pixels = config.pixels
    if pixels is None or not {len(pixels.mean), len(pixels.std)} <= {1, channels}:
        logging.getLogger("flowlayers").warning(
            f"{origin}: states no way to resize and normalise its {channels} channels, so give it inputs that are ready"
        )
        return None
    # timm rounds down. transformers states whole sizes, which must come back from their quotient.
    to_whole = math.floor if config.library == "timm" else round
    height, width = (to_whole(side / share) for side, share in zip(size, pixels.crop_share, strict=True))
    return {
        "size": list(size),
        "crop": "center",
        "resize": height if height == width and not pixels.stretch else [height, width],
        "keep_ratio": not pixels.stretch,
        "interpolation": pixels.interpolation,
        "crop_rounding": pixels.rounding,
        "channels": channels,
        "color": {1: "grey", 3: "rgb"}.get(channels),
        "mean": pixels.mean,
        "std": pixels.std,
        "scale": 1.0,
        "dtype": "float32",
    }


def sides(name: str, size: Any) -> Size:
    """Returns a side, or a pair of them, as (height, width)."""
    height, width = size if isinstance(size, list | tuple) and len(size) == 2 else (size, size)
    return whole(name, height), whole(name, width)


def _numbers(values: Any, factor: float) -> list[float]:
    return [round(float(value) * factor, 9) for value in np.ravel(values)]


def _names(labels: Any) -> list[str] | None:
    """Class names come as a list, or by their numbers. Names for only some of the classes are left out."""
    if isinstance(labels, Mapping):
        numbers = [str(number) for number in range(len(labels))]
        labels = [labels[number] for number in numbers] if labels.keys() == set(numbers) else None
    return list(map(str, labels)) if labels else None
