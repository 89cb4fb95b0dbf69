"""Crop geometry, resizing, colour jitter and random erasing."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np
from numba import njit

from flowlayers.errors import DataError
from flowlayers.parsers.image_codecs import with_channels

Size = tuple[int, int]
_TRIES = 10
DRAWS = 2 + 2 * _TRIES
"""The random numbers that `Geometry.views` takes: two for the position, and two for each try at a box."""
_WHOLE, _CENTRAL_WINDOW, _RANDOM_WINDOW, _RANDOM_BOX = range(4)
_CROPS = {
    None: _WHOLE,
    "center": _CENTRAL_WINDOW,
    "random": _RANDOM_WINDOW,
    "padded": _RANDOM_WINDOW,
    "random_resized": _RANDOM_BOX,
}
_ERASING_ASPECT = 0.3, 3.3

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

    def union(self, other: "Box") -> "Box":
        """Returns the smallest rectangle that holds both."""
        top, left = min(self.top, other.top), min(self.left, other.left)
        bottom = max(self.top + self.height, other.top + other.height)
        return Box(top, left, bottom - top, max(self.left + self.width, other.left + other.width) - left)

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

    @classmethod
    def from_row(cls, row: Sequence[int]) -> "View":
        """Returns the view whose twelve numbers `row` lists, in the order of the fields."""
        return cls((row[0], row[1]), Box(*row[2:6]), (row[6], row[7]), Box(*row[8:]))


BOX, SCALED, CORNER, OUTPUT = slice(2, 6), slice(6, 8), slice(8, 10), slice(10, 12)
"""The columns of such a row that hold `box`, `scaled`, the top and left of `window`, and its height and width."""


@dataclass(frozen=True)
class Geometry:
    """The settings of `Image` that decide how it crops and resizes."""

    size: Size | None
    crop: str | None
    resize: int | Size | None
    padding: int
    area: tuple[float, float]
    aspect: tuple[float, float]

    def views(self, stored: np.ndarray, draws: np.ndarray) -> np.ndarray:
        """Returns the views of images of the (N, 2) sizes `stored`, as rows for `View.from_row`.

        Each row of `draws` has `DRAWS` numbers in [0, 1); a crop other than "random_resized" needs only two.
        """
        shorter, resize = (self.resize, None) if isinstance(self.resize, int) else (0, self.resize)
        sizes = np.array([self.size or (0, 0), resize or (0, 0)], np.int64)
        bounds = np.array([self.area, self.aspect], np.float64)
        kind = _CROPS[self.crop]
        return _views(stored, np.ascontiguousarray(draws), kind, sizes, shorter, self.padding, bounds)

    def check(self, view: Sequence[int], max_pixels: int) -> None:
        """Raises `DataError` if a row of `views` scales its image to less than the crop, or to over `max_pixels`."""
        _, _, _, _, _, _, rows, columns, _, _, height, width = view
        if rows + 2 * self.padding < height or columns + 2 * self.padding < width:
            raise DataError(f"is {columns}x{rows}, too small for a crop of {width}x{height}; give resize=")
        if rows * columns > max_pixels:
            raise DataError(f"would be resized to {(rows, columns)}, which is over max_pixels={max_pixels}")


@njit(cache=True)
def _views(
    stored: np.ndarray, draws: np.ndarray, crop: int, sizes: np.ndarray, shorter: int, padding: int, bounds: np.ndarray
) -> np.ndarray:
    """`sizes` holds the output size and the size to resize to, and `bounds` the area and aspect. 0 means not given."""
    views = np.zeros((len(stored), 12), np.int64)
    for row in range(len(stored)):
        view, height, width = views[row], stored[row, 0], stored[row, 1]
        view[0], view[1], view[4], view[5] = height, width, height, width
        if crop == _RANDOM_BOX:
            view[2], view[3], view[4], view[5] = _random_box(height, width, draws[row], bounds)
        for axis in range(2):
            scaled = sizes[1, axis] if sizes[1, axis] else stored[row, axis]
            if shorter:
                scaled = stored[row, axis] * shorter // min(height, width)
            size = sizes[0, axis] if sizes[0, axis] else scaled
            if crop in (_WHOLE, _RANDOM_BOX):
                scaled = size
            start = (scaled - size) // 2
            if crop == _RANDOM_WINDOW:
                start = math.floor(draws[row, axis] * (scaled - size + 2 * padding + 1) - padding)
            view[6 + axis], view[8 + axis], view[10 + axis] = scaled, start, size
    return views


@njit(cache=True, inline="always")
def _random_box(rows: int, columns: int, draws: np.ndarray, bounds: np.ndarray) -> tuple[int, int, int, int]:
    """Draws Inception's crop: a uniform area and a log-uniform aspect ratio, or the centre if none fits."""
    least, most, narrow, wide = bounds[0, 0], bounds[0, 1], bounds[1, 0], bounds[1, 1]
    for at in range(2, DRAWS, 2):
        area = rows * columns * (least + (most - least) * draws[at])
        aspect = narrow * (wide / narrow) ** draws[at + 1]
        height, width = round(math.sqrt(area / aspect)), round(math.sqrt(area * aspect))
        if 0 < height <= rows and 0 < width <= columns:
            return int(draws[0] * (rows - height + 1)), int(draws[1] * (columns - width + 1)), height, width
    height, width = max(round(min(rows, columns / narrow)), 1), max(round(min(columns, rows * wide)), 1)
    return (rows - height) // 2, (columns - width) // 2, height, width


def erasing_box(size: Size, area: tuple[float, float], draws: Sequence[float]) -> Box | None:
    """Draws the box of random erasing (Zhong and others, 2020) from `DRAWS` numbers. Returns None if none fits."""
    (least, most), (flat, tall) = area, _ERASING_ASPECT
    for at in range(2, DRAWS, 2):
        pixels = size[0] * size[1] * (least + (most - least) * draws[at])
        aspect = flat * (tall / flat) ** draws[at + 1]
        height, width = round(math.sqrt(pixels * aspect)), round(math.sqrt(pixels / aspect))
        if 0 < height < size[0] and 0 < width < size[1]:
            return Box(int(draws[0] * (size[0] - height + 1)), int(draws[1] * (size[1] - width + 1)), height, width)
    return None


def cut_window(pixels: np.ndarray, window: Box, fill: int = 0) -> np.ndarray:
    """Returns the `window` of (H, W, C) `pixels`, with `fill` where it extends past their edges."""
    top, left = max(window.top, 0), max(window.left, 0)
    part = pixels[top : max(window.top + window.height, 0), left : max(window.left + window.width, 0)]
    if part.shape[:2] == (window.height, window.width):
        return part
    out = np.full((window.height, window.width, pixels.shape[2]), fill, pixels.dtype)
    Box(top - window.top, left - window.left, *part.shape[:2]).of(out)[...] = part
    return out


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
