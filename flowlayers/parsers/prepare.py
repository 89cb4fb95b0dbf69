"""Makes a model's inputs from files or raw pixels, as its stream made them from records."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image

from flowlayers.errors import DataError, ModelFileError
from flowlayers.parsers.image import Image, decode_mean
from flowlayers.stream.stream import PREPROCESSING_VERSION
from flowlayers.wire.images import as_pixels, reversed_colors

Inputs = np.ndarray | Sequence[str | os.PathLike[str] | bytes | np.ndarray]
_KEPT_SETTINGS = ("antialias", "reduced_decoding", "std", "scale", "value_range")
_ROUNDINGS: dict[str, Callable[[float], int]] = {"floor": math.floor, "nearest": round}
INTERPOLATIONS = {"nearest": 0, "lanczos": 1, "bilinear": 2, "bicubic": 3, "box": 4, "hamming": 5}
"""Pillow's filters, with its numbers for them."""


def prepare(
    description: Mapping[str, Any], inputs: Inputs, shape: Mapping[str, Sequence[int]] | Sequence[int]
) -> dict[str, np.ndarray]:
    """Returns a float32 (N, C, H, W) batch of `inputs` for each image field, resized and recoloured to fit.

    description: what `Stream.preprocessing()` gave.
    inputs: paths or bytes of image files; or raw pixel values, (N, C, H, W) or (N, H, W), as the source stored them.
    shape: the net's (C, H, W), or one for each field to prepare. A field with no description is only resized.
    """
    if isinstance(inputs, str | bytes | os.PathLike):
        raise DataError("prepare takes a list of images; put a single one in brackets")
    if len(inputs) == 0:
        raise DataError("there are no images to prepare")
    shapes = shape if isinstance(shape, Mapping) else dict.fromkeys(description.get("fields") or ["image"], shape)
    return {name: stacked(preparer(description, name, sides), inputs, sides) for name, sides in shapes.items()}


def preparer(description: Mapping[str, Any], field: str, shape: Sequence[int]) -> Callable[[Any], np.ndarray]:
    """Returns the function that takes one image, as a file's bytes or raw pixels, to the (C, H, W) of `field`."""
    if description.get("version") != PREPROCESSING_VERSION:
        found = description.get("version")
        raise ModelFileError(f"the preprocessing has version {found}; this flowlayers reads {PREPROCESSING_VERSION}")
    settings, (channels, height, width) = description["fields"].get(field, {}), shape
    mean = decode_mean(settings.get("mean", 0))
    crop, resize = settings.get("crop"), settings.get("resize")
    scaled = np.shape(mean)[1:] or resize or settings.get("stored_size")
    if crop and scaled and min(np.subtract(scaled, (height, width))) < 0:  # it was padded to size
        crop = None
    color: Any = {1: "grey", 3: "bgr" if settings.get("color") == "bgr" else "rgb"}.get(channels)
    common = {name: settings[name] for name in _KEPT_SETTINGS if name in settings}
    parser = Image((height, width), crop=crop, resize=scaled if crop else None, color=color, mean=mean, **common)
    parse = _as_published(settings, color, height, width) if "interpolation" in settings else parser.apply
    order = settings.get("raw_order")

    def apply(value: Any) -> np.ndarray:
        if not isinstance(value, bytes):
            value = as_pixels(value, batched=False)
            value = reversed_colors(value) if order == "bgr" else value
        image = parse(value, order)
        if len(image) != channels:
            raise DataError(f"has {len(image)} channels, but the net takes {channels}")
        return image

    return apply


def _as_published(settings: Mapping[str, Any], color: Any, height: int, width: int) -> Callable[..., np.ndarray]:
    """Returns a parser that resizes with Pillow, and so gives a pretrained model the very pixels of its publisher."""
    method = INTERPOLATIONS[settings["interpolation"]]
    decoder = Image(color=color, dtype="uint8")
    normaliser = Image(mean=settings["mean"], std=settings["std"], scale=settings["scale"])
    target, keeps_ratio = np.broadcast_to(settings["resize"], 2).tolist(), settings["keep_ratio"]
    to_whole = _ROUNDINGS[settings["crop_rounding"]]

    def parse(value: Any, order: str | None) -> np.ndarray:
        planes = decoder.apply(value, order)
        stored, scaled = planes.shape[1:], target
        if keeps_ratio and target[0] == target[1]:
            scaled = [side * target[0] // min(stored) for side in stored]
        elif keeps_ratio:
            scaled = [round(side / min(stored[0] / target[0], stored[1] / target[1])) for side in stored]
        if math.prod(scaled) > decoder.max_pixels:
            raise DataError(f"would be resized to {tuple(scaled)}, which is over {decoder.max_pixels} pixels")
        top, left = to_whole((scaled[0] - height) / 2), to_whole((scaled[1] - width) / 2)
        box = (left, top, left + width, top + height)
        resized = (PIL.Image.fromarray(plane).resize((scaled[1], scaled[0]), method) for plane in planes)
        return normaliser.apply(np.stack([np.asarray(plane.crop(box)) for plane in resized]))

    return parse


def stacked(apply: Callable[[Any], np.ndarray], inputs: Inputs, shape: Sequence[int], first: int = 0) -> np.ndarray:
    """Returns the batch of what `apply` makes of each input. In messages, the inputs are numbered from `first`."""
    channels, height, width = shape
    out = np.empty((len(inputs), height, width, channels), np.float32).transpose(0, 3, 1, 2)
    for number, given in enumerate(inputs):
        is_path = isinstance(given, str | os.PathLike)
        try:
            out[number] = apply(Path(given).read_bytes() if is_path else given)  # type: ignore[arg-type]
        except (OSError, DataError) as error:
            reason = f"cannot be read: {error.strerror}" if isinstance(error, OSError) else error
            raise DataError(f"{given if is_path else f'image {first + number}'!s}: {reason}") from error
    return out
