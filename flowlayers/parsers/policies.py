"""RandAugment and TrivialAugment: fourteen operations on uint8 (H, W, C) pixels, and the rules that choose among them.

An operation has a strength from -1 to 1. The colour operations ignore its sign unless they scale something.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from flowlayers.errors import DataError
from flowlayers.parsers.augmentation import Size
from flowlayers.parsers.decoding import recolored
from flowlayers.parsers.image_codecs import with_channels

MOST_MAGNITUDE = 30
_LEVELS = np.arange(256, dtype=np.uint8)
_SMOOTHING = np.array([[1, 1, 1], [1, 5, 1], [1, 1, 1]], np.float32) / 13
_ROUND_DOWN = -0.499  # OpenCV rounds to the nearest level, but the recipes were tuned with Pillow, which rounds down.
_WARPS = ("shear_x", "shear_y", "translate_x", "translate_y", "rotate")
_BLENDS = ("brightness", "saturation", "contrast", "sharpness")
OPERATIONS = ("identity", *_WARPS, *_BLENDS, "posterize", "solarize", "autocontrast", "equalize")


@dataclass(frozen=True)
class Policy:
    """Applies `count` operations, each drawn from all fourteen. The other fields say what a strength of 1 does."""

    count: int
    magnitude: float | None
    """From 0 to 30. With None, each operation draws a whole one."""
    shear: float
    shift: Callable[[int], float]
    """Gives the longest translation in pixels, along a side of that many."""
    degrees: float
    blend: float
    lost_bits: int

    @property
    def draws(self) -> int:
        """The random numbers that `apply` takes: for each operation, its kind, its sign and its magnitude."""
        return 3 * self.count

    def apply(self, pixels: np.ndarray, draws: Sequence[float]) -> tuple[np.ndarray, list[np.ndarray]]:
        """Returns the new pixels, and the matrices of the warps that they went through, for `warp`."""
        if pixels.shape[2] not in (1, 3):
            raise DataError(f"has {pixels.shape[2]} channels, but RandAugment and TrivialAugment need 1 or 3")
        matrices = []
        for kind, sign, size in zip(draws[::3], draws[1::3], draws[2::3], strict=True):
            magnitude = int(size * (MOST_MAGNITUDE + 1)) if self.magnitude is None else self.magnitude
            name, strength = OPERATIONS[int(kind * len(OPERATIONS))], magnitude / MOST_MAGNITUDE
            strength = -strength if sign < 0.5 else strength
            if name in _WARPS:
                matrices.append(self.matrix(name, strength, (pixels.shape[0], pixels.shape[1])))
                pixels = warp(pixels, matrices[-1])
            else:
                pixels = self.recolor(name, strength, pixels)
        return pixels, matrices

    def matrix(self, name: str, strength: float, size: Size) -> np.ndarray:
        """Returns the (2, 3) matrix that takes (x, y, 1) to its new place. The top left corner is (0, 0)."""
        matrix, (height, width) = np.eye(2, 3), size
        if name == "rotate":
            return cv2.getRotationMatrix2D((width / 2, height / 2), self.degrees * strength, 1)
        axis = 0 if name.endswith("x") else 1
        if name.startswith("shear"):
            matrix[axis, 1 - axis] = -self.shear * strength
        else:
            matrix[axis, 2] = math.trunc(self.shift((width, height)[axis]) * strength)
        return matrix

    def recolor(self, name: str, strength: float, pixels: np.ndarray) -> np.ndarray:
        """Applies one of the operations that move no pixel."""
        if name == "identity":
            return pixels
        if name in _BLENDS:
            return with_channels(_enhanced(name, 1 + self.blend * strength, pixels))
        if name == "posterize":
            lost = round(self.lost_bits * abs(strength))
            table = _LEVELS >> lost << lost
        elif name == "solarize":
            threshold = round(255 * (1 - abs(strength)), 6)  # so that a whole level is not missed by a rounding error
            table = np.where(threshold > _LEVELS, _LEVELS, 255 - _LEVELS)
        else:
            counts = (cv2.calcHist([pixels], [c], None, [256], [0, 256]).ravel() for c in range(pixels.shape[2]))
            table = np.dstack([(_equalizing if name == "equalize" else _stretching)(each) for each in counts])
        return with_channels(cv2.LUT(pixels, table))


def _share_of_side(side: int) -> float:
    return side * 150 / 331  # RandAugment's authors gave 150 pixels, for images of 331.


def _fixed_pixels(side: int) -> float:
    return 32


def rand_augment(count: int, magnitude: float) -> Policy:
    """Returns RandAugment (Cubuk and others, 2020): `count` operations, all of one `magnitude`."""
    return Policy(count, magnitude, shear=0.3, shift=_share_of_side, degrees=30, blend=0.9, lost_bits=4)


TRIVIAL_AUGMENT = Policy(1, None, shear=0.99, shift=_fixed_pixels, degrees=135, blend=0.99, lost_bits=6)
"""TrivialAugment (Müller and Hutter, 2021) with its wide ranges: one operation of a random magnitude."""


def warp(pixels: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """Moves (H, W, C) `pixels` by a `Policy.matrix`, bilinearly. What comes in from outside is 0."""
    if pixels.shape[2] > 4:  # more than OpenCV takes at once
        return np.dstack([warp(pixels[..., c : c + 4], matrix) for c in range(0, pixels.shape[2], 4)])
    between_centres = matrix.copy()  # OpenCV's (0, 0) is the centre of the first pixel, and not its corner.
    between_centres[:, 2] += (matrix[:, :2].sum(1) - 1) / 2
    return with_channels(cv2.warpAffine(pixels, between_centres, pixels.shape[1::-1], flags=cv2.INTER_LINEAR))


def warp_nearest(pixels: np.ndarray, matrix: np.ndarray, fill: int) -> np.ndarray:
    """Moves `pixels` of any type as `warp` does, but by nearest neighbour, so that no value but `fill` is new."""
    (height, width), back = pixels.shape[:2], cv2.invertAffineTransform(matrix)
    across, down = np.arange(width) + 0.5, np.arange(height)[:, None] + 0.5
    x, y = (np.floor(a * across + b * down + c).astype(np.intp) for a, b, c in back)
    moved = pixels[y.clip(0, height - 1), x.clip(0, width - 1)]
    moved[(x < 0) | (x >= width) | (y < 0) | (y >= height)] = fill
    return moved


def _enhanced(name: str, factor: float, pixels: np.ndarray) -> np.ndarray:
    """Multiplies by `factor` the difference from a plain version: black, the mean grey, each pixel's grey or a blur."""
    if name == "sharpness":
        plain = with_channels(cv2.filter2D(pixels, -1, _SMOOTHING))
        plain[[0, -1]], plain[:, [0, -1]] = pixels[[0, -1]], pixels[:, [0, -1]]
    elif name == "saturation":
        plain = recolored(recolored(pixels, 1), pixels.shape[2])
    else:
        level = cv2.mean(recolored(pixels, 1))[0] if name == "contrast" else 0
        return cv2.LUT(pixels, (factor * np.arange(256) + (1 - factor) * level).clip(0, 255).astype(np.uint8))
    return cv2.addWeighted(pixels, factor, plain, 1 - factor, _ROUND_DOWN)


def _stretching(counts: np.ndarray) -> np.ndarray:
    """Returns the table that takes the darkest level of a histogram to 0, and the lightest to 255."""
    darkest, lightest = np.flatnonzero(counts)[[0, -1]]
    if darkest == lightest:
        return _LEVELS
    return ((np.arange(256) - darkest) * 255 // (lightest - darkest)).clip(0, 255).astype(np.uint8)


def _equalizing(counts: np.ndarray) -> np.ndarray:
    """Returns the table that spreads a histogram evenly. Each level goes by the number of darker pixels."""
    counts = counts.astype(np.int64)
    darker = np.cumsum(counts) - counts
    per_level = darker[np.flatnonzero(counts)[-1]] // 255
    if per_level == 0:
        return _LEVELS
    return np.minimum((darker + per_level // 2) // per_level, 255).astype(np.uint8)
