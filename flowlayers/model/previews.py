"""Turns a net's input back into an image that people can look at."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import cv2
import numpy as np

from flowlayers.parsers.image import decode_mean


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
