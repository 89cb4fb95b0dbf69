"""Colour jitter."""

import math
from collections.abc import Sequence

import cv2
import numpy as np

from flowlayers.errors import DataError
from flowlayers.parsers.opencv import with_channels

LUMA = np.array([0.299, 0.587, 0.114])
_TO_YIQ = np.array([LUMA, [0.596, -0.274, -0.322], [0.211, -0.523, 0.312]])
_FROM_YIQ = np.linalg.inv(_TO_YIQ)


def jitter(pixels: np.ndarray, strengths: Sequence[float], draws: Sequence[float]) -> np.ndarray:
    """Changes brightness, contrast, saturation and hue of (H, W, C) RGB or grey `pixels`, as one affine map.

    The first three factors are uniform in 1 ± strength, and the hue turns by up to its strength, in full circles.
    """
    channels = pixels.shape[2]
    if channels not in (1, 3):
        raise DataError(f"has {channels} channels, but colour jitter needs 1 or 3")
    *changes, turn = (strength * (2 * draw - 1) for strength, draw in zip(strengths, draws, strict=True))
    brightness, contrast, saturation = (max(1 + change, 0) for change in changes)
    matrix, level = np.eye(1), np.array(cv2.mean(pixels)[:channels])
    if channels == 3:
        cosine, sine = saturation * math.cos(math.tau * turn), saturation * math.sin(math.tau * turn)
        matrix, level = _FROM_YIQ @ [[1, 0, 0], [0, cosine, sine], [0, -sine, cosine]] @ _TO_YIQ, level @ LUMA
    shift = np.full((channels, 1), level * (1 - contrast))
    return with_channels(cv2.transform(pixels, brightness * np.hstack([contrast * matrix, shift])))
