"""SINGA's parser for digits, with the distortions of Simard and Ciresan."""

import functools
import math
from dataclasses import KW_ONLY, dataclass

import cv2
import numpy as np

from flowlayers.checks import finite, whole
from flowlayers.errors import SettingError
from flowlayers.parsers.image import Image
from flowlayers.stream.interfaces import Context, Parser, Transform, transform_of
from flowlayers.stream.rows import Rows, class_number
from flowlayers.stream.worker import check_stopped

_SLANTED_DIGITS = (1, 7)  # each looks like the other when sheared


@dataclass(frozen=True)
class Mnist(Parser):
    """Parses grey images to float32 (N, 1, size, size), with the values `pixel / norm_a - norm_b`.

    scaling: stretch each axis by up to this many percent (SINGA's gamma).
    rotation: with equal chances, rotate by up to this many degrees, or shear sideways by up to `rotation / 90`,
        which is halved for the labels 1 and 7 (beta).
    elastic: move each pixel by this many times a field of U(-1, 1) noise, smoothed by a Gaussian of `sigma` pixels
        that is `kernel` wide (alpha).

    The distortions are sampled together, once, and what comes in from outside is black.
    """

    _: KW_ONLY
    norm_a: float = 1
    norm_b: float = 0
    size: int | None = None
    scaling: float = 0
    rotation: float = 0
    elastic: float = 0
    sigma: float = 6
    kernel: int = 21
    field: str = "image"
    to: str | None = None

    def __post_init__(self) -> None:
        for name in ("norm_a", "norm_b", "scaling", "rotation", "elastic", "sigma"):
            finite(name, getattr(self, name))
        if self.norm_a == 0 or self.sigma <= 0 or whole("kernel", self.kernel, 1) % 2 == 0:
            raise SettingError("Mnist needs a norm_a that is not 0, a sigma above 0 and an odd kernel")
        if not 0 <= self.scaling < 100 or self.rotation < 0 or self.elastic < 0:
            raise SettingError("Mnist needs a scaling from 0 to below 100, and a rotation and elastic of 0 or more")
        _ = self._undistorted

    def __transform__(self) -> Transform:
        plain = transform_of(self._undistorted)
        return Transform(self._parse, self._signature, plain.fields, plain.preprocessing)

    def _parse(self, rows: Rows, context: Context) -> None:
        labels = rows.fields.get("label", [None] * rows.count)
        transform_of(self._undistorted).parse(rows, context)
        if not (self.scaling or self.rotation or self.elastic):
            return
        images = rows.fields[self.to or self.field]
        for row in set(range(rows.count)) - rows.bad.keys():
            check_stopped()
            image = images[row][0]
            x, y = self._sampling_grid(image.shape, class_number(labels[row]), context.generator(row))
            image[...] = cv2.remap(image, x, y, cv2.INTER_LINEAR, borderValue=(-self.norm_b,))

    def _sampling_grid(self, shape: tuple[int, int], label: int | None, random: np.random.Generator) -> np.ndarray:
        """Returns (2, H, W) coordinates: the x and the y that each output pixel reads."""
        across, down, amount, coin = random.uniform(-1, 1, 4)
        if coin < 0:
            angle = math.radians(self.rotation * amount)
            forward = np.array([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]])
        else:
            forward = np.array([[1, amount * self.rotation / (180 if label in _SLANTED_DIGITS else 90)], [0, 1]])
        forward = forward * (1 + np.array([across, down]) * self.scaling / 100)
        centre = (np.array(shape[::-1]).reshape(2, 1, 1) - 1) / 2
        points = np.einsum("ij,jhw->ihw", np.linalg.inv(forward), np.indices(shape)[::-1] - centre) + centre
        if self.elastic:
            # Noise beyond the edges too, so that the field is as strong there as in the middle.
            edge = self.kernel // 2
            noise = random.uniform(-1, 1, (shape[0] + 2 * edge, shape[1] + 2 * edge, 2)).astype(np.float32)
            smooth = cv2.GaussianBlur(noise, (self.kernel, self.kernel), self.sigma)
            points += self.elastic * smooth[edge : edge + shape[0], edge : edge + shape[1]].transpose(2, 0, 1)
        return points.astype(np.float32)

    def _signature(self) -> object:
        distortions = self.scaling, self.rotation, self.elastic, self.sigma, self.kernel
        return [transform_of(self._undistorted).signature(), *map(float, distortions)]

    @functools.cached_property
    def _undistorted(self) -> Image:
        mean, scale = self.norm_a * self.norm_b, 1 / self.norm_a
        return Image(self.size, mean=mean, scale=scale, color="grey", field=self.field, to=self.to)
