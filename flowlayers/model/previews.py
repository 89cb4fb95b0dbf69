"""Turns a net's input back into an image that people can look at."""

from __future__ import annotations

import base64
import colorsys
from collections.abc import Mapping, Sequence
from typing import Any

import cv2
import numpy as np

from flowlayers.parsers.augmentation import resample_nearest
from flowlayers.parsers.image import decode_mean

THUMBNAIL_SIDE = 128
_GOLDEN_TURN = 0.381966


def is_image_shape(shape: Sequence[int]) -> bool:
    """Returns whether `shape` is (C, H, W) with more than one row and more than one column."""
    return len(shape) == 3 and min(shape[1:]) > 1


def as_pixels(image: np.ndarray, preprocessing: Mapping[str, Any] | None) -> np.ndarray:
    """Converts a (C, H, W) input of a net to uint8 (H, W, 3) RGB, undoing the normalisation in `preprocessing`.

    If the result does not look like pixels of 0 to 255, it is stretched to that range. Unless there are three channels,
    they are averaged to grey.
    """
    values, settings = np.nan_to_num(image).astype(np.float64), preprocessing or {}
    if np.ndim(mean := decode_mean(settings.get("mean", 0))) == 3:
        # A mean image was taken off before the crop, whose place is not known: the centre is exact in evaluation.
        top, left = np.subtract(mean.shape[1:], values.shape[1:]) // 2
        centre = mean[:, top : top + values.shape[1], left : left + values.shape[2]]
        mean = centre if centre.shape == values.shape else mean.mean((1, 2), keepdims=True)
    else:
        mean = np.reshape(mean, (-1, 1, 1))
    std = np.reshape(settings.get("std", 1), (-1, 1, 1))
    if {len(mean), len(std)} <= {1, len(values)}:  # A later parser may have changed the channels.
        values = values * std / (settings.get("scale") or 1) + mean
    if len(values) != 3:
        values = values.mean(0, keepdims=True).repeat(3, 0)
    low, high = values.min(), values.max()
    are_pixels = (preprocessing is not None or image.dtype == np.uint8) and low > -128 and 1.5 < high < 384
    if not are_pixels and high > low:
        values = (values - low) * (255 / (high - low))
    values = values[::-1] if settings.get("color") == "bgr" else values
    return np.ascontiguousarray(np.clip(np.rint(values), 0, 255).astype(np.uint8).transpose(1, 2, 0))


def shrink_to_fit(pixels: np.ndarray, side: int) -> np.ndarray:
    """Scales (H, W, 3) pixels down so that neither side is longer than `side`."""
    factor = min(side / max(pixels.shape[:2]), 1)
    height, width = (max(round(length * factor), 1) for length in pixels.shape[:2])
    return cv2.resize(pixels, (width, height), interpolation=cv2.INTER_AREA)


def as_png(pixels: np.ndarray) -> bytes:
    """Encodes uint8 (H, W, 3) RGB pixels as a PNG file."""
    return cv2.imencode(".png", cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR))[1].tobytes()


def thumbnail(pixels: np.ndarray) -> str:
    """Returns a small copy of (H, W, 3) pixels, as a PNG file in base64."""
    return base64.b64encode(as_png(shrink_to_fit(pixels, THUMBNAIL_SIDE))).decode()


def label_colors(count: int) -> np.ndarray:
    """Returns (count, 3) RGB: dark grey for label 0, which is most often the background, and then distant hues."""
    turns = np.arange(count) * _GOLDEN_TURN % 1
    colors = [colorsys.hsv_to_rgb(turn, 0.85, 1 if label % 2 else 0.8) for label, turn in enumerate(turns)]
    return np.rint(255 * np.array([(0.15, 0.15, 0.15), *colors[1:]])).astype(np.uint8)


def overlays(pixels: np.ndarray | None, *masks: np.ndarray) -> list[str]:
    """Returns thumbnails of an image, and of each mask over it. Where a label is negative, the image is white."""
    height, width = masks[0].shape
    factor = THUMBNAIL_SIDE / max(height, width)
    size = max(round(height * factor), 1), max(round(width * factor), 1)
    image = np.zeros((1, 1, 3), np.uint8) if pixels is None else pixels
    image = cv2.resize(image, size[::-1], interpolation=cv2.INTER_AREA)
    grey, pictures = image.mean(2, keepdims=True), [image]
    for labels in (resample_nearest(mask, size) for mask in masks):
        blend = 0.4 * grey + 0.6 * label_colors(int(labels.max(initial=0)) + 1)[labels]
        pictures.append(np.where(labels[..., None] < 0, 255, blend).astype(np.uint8))
    return list(map(thumbnail, pictures))
