"""Crop geometry, resizing and colour jitter for one image."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np

from flowlayers.errors import DataError
from flowlayers.parsers.image_codecs import with_channels

Size = tuple[int, int]
_TRIES = 10
DRAWS = 2 + 2 * _TRIES
"""The random numbers that `Geometry.view` takes: two for the position, and two for each try at a box."""

LUMA = np.array([0.299, 0.587, 0.114])
_TO_YIQ = np.array([LUMA, [0.596, -0.274, -0.322], [0.211, -0.523, 0.312]])
_FROM_YIQ = np.linalg.inv(_TO_YIQ)


class Box(NamedTuple):
    """A rectangle of pixels."""

    top: int
    left: int
    height: int
    width: int

    def of(self, pixels: np.ndarray) -> np.ndarray:
        """Returns this rectangle of (H, W, C) `pixels`."""
        return pixels[self.top : self.top + self.height, self.left : self.left + self.width]

    def scaled(self, down: float, across: float, within: Size) -> "Box":
        """Returns the same region in a copy of the image that was scaled by `down` and `across` to size `within`."""
        top, left = min(round(self.top * down), within[0] - 1), min(round(self.left * across), within[1] - 1)
        bottom, right = round((self.top + self.height) * down), round((self.left + self.width) * across)
        return Box(top, left, max(min(bottom, within[0]) - top, 1), max(min(right, within[1]) - left, 1))


class View(NamedTuple):
    """How one image is cropped.

    The `box` of an image of size `stored` is resized to `scaled`. The output is the `window` of that, which may extend
    past the edges.
    """

    stored: Size
    box: Box
    scaled: Size
    window: Box


@dataclass(frozen=True)
class Geometry:
    """The settings of `Image` that decide how it crops and resizes."""

    size: Size | None
    crop: str | None
    resize: int | Size | None
    padding: int
    area: tuple[float, float]
    aspect: tuple[float, float]

    def sizes(self, stored: Size) -> tuple[Size, Size]:
        """Returns the scaled size and the output size, for an image of size `stored`."""
        scaled = stored
        if isinstance(self.resize, int):
            scaled = stored[0] * self.resize // min(stored), stored[1] * self.resize // min(stored)
        elif self.resize is not None:
            scaled = self.resize
        size = self.size or scaled
        if self.crop in (None, "random_resized"):
            return size, size
        if scaled[0] + 2 * self.padding < size[0] or scaled[1] + 2 * self.padding < size[1]:
            raise DataError(f"is {scaled[1]}x{scaled[0]}, too small for a crop of {size[1]}x{size[0]}; give resize=")
        return scaled, size

    def corner(self, spare: int, draw: float | np.ndarray) -> float | np.ndarray:
        """Returns where the window starts, before rounding down, on an axis that is `spare` pixels longer than it."""
        if self.crop in ("random", "padded"):
            return draw * (spare + 2 * self.padding + 1) - self.padding
        return spare // 2

    def view(self, stored: Size, draws: Sequence[float]) -> View:
        """Returns the view of one image, given `DRAWS` numbers in [0, 1)."""
        scaled, size = self.sizes(stored)
        box = self._random_box(stored, draws) if self.crop == "random_resized" else Box(0, 0, *stored)
        top, left = self.corner(scaled[0] - size[0], draws[0]), self.corner(scaled[1] - size[1], draws[1])
        return View(stored, box, scaled, Box(math.floor(top), math.floor(left), *size))

    def _random_box(self, stored: Size, draws: Sequence[float]) -> Box:
        """Draws Inception's crop: a uniform area and a log-uniform aspect ratio, or the centre if none fits."""
        (least, most), (narrow, wide) = self.area, self.aspect
        for at in range(2, DRAWS, 2):
            area = stored[0] * stored[1] * (least + (most - least) * draws[at])
            aspect = narrow * (wide / narrow) ** draws[at + 1]
            height, width = round(math.sqrt(area / aspect)), round(math.sqrt(area * aspect))
            if 0 < height <= stored[0] and 0 < width <= stored[1]:
                top, left = int(draws[0] * (stored[0] - height + 1)), int(draws[1] * (stored[1] - width + 1))
                return Box(top, left, height, width)
        height = max(min(stored[0], round(stored[1] / narrow)), 1)
        width = max(min(stored[1], round(stored[0] * wide)), 1)
        return Box((stored[0] - height) // 2, (stored[1] - width) // 2, height, width)


def resample(pixels: np.ndarray, size: Size, antialias: bool) -> np.ndarray:
    """Resizes (H, W, C) `pixels` bilinearly. With `antialias`, a side that shrinks is averaged over areas."""
    if pixels.shape[:2] == size:
        return pixels
    if pixels.shape[2] > 4:  # more than OpenCV takes at once
        return np.dstack([resample(pixels[..., c : c + 4], size, antialias) for c in range(0, pixels.shape[2], 4)])
    if antialias:
        smaller = min(size[1], pixels.shape[1]), min(size[0], pixels.shape[0])
        return resample(with_channels(cv2.resize(pixels, smaller, interpolation=cv2.INTER_AREA)), size, False)
    return with_channels(cv2.resize(pixels, size[::-1], interpolation=cv2.INTER_LINEAR))


def resample_nearest(pixels: np.ndarray, size: Size) -> np.ndarray:
    """Resizes `pixels` by nearest neighbour, so that no new value appears."""
    rows, columns = ((2 * np.arange(new) + 1) * old // (2 * new) for new, old in zip(size, pixels.shape, strict=False))
    return pixels[rows[:, None], columns]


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
