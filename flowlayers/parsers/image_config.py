"""The settings of the Image parser, in the form in which its work uses them."""

import dataclasses
import logging
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from flowlayers.errors import DataError, SettingError
from flowlayers.parsers.augmentation import Geometry
from flowlayers.parsers.decoding import DecodedCache
from flowlayers.parsers.policies import Policy
from flowlayers.parsers.srgb import ValueRange


@dataclass(frozen=True)
class ImageConfig:
    """The settings of `Image`, validated and converted to the form in which they are used."""

    field: str
    to: str
    geometry: Geometry
    antialias: bool
    reduced_decoding: bool
    mirror: bool
    jitter: tuple[float, ...] | None
    policy: Policy | None
    cutout: int
    erase: float
    erase_area: tuple[float, float]
    erase_noise: bool
    mean: np.ndarray
    mean_is_stored: bool
    """Whether the mean image has the colour order of the stored records, rather than of the output."""
    gain: np.ndarray
    color: str | None
    value_range: ValueRange | None
    dtype: np.dtype
    contiguous: bool
    masks: Sequence[str]
    mask_fill: int
    targets: Sequence[str]
    boxes: Sequence[str]
    keypoints: Sequence[str]
    mirror_pairs: Sequence[tuple[int, int]]
    cache: DecodedCache
    max_pixels: int
    _normalisations: dict[tuple[int, int], tuple[np.ndarray, np.ndarray]] = dataclasses.field(default_factory=dict)
    _warned: set[str] = dataclasses.field(default_factory=set)

    @property
    def annotations(self) -> tuple[str, ...]:
        """The fields that follow the image's geometry."""
        return *self.masks, *self.targets, *self.boxes, *self.keypoints

    def warn_once(self, message: str) -> None:
        """Logs `message`, unless this parser has done so before."""
        if message not in self._warned:
            self._warned.add(message)
            logging.getLogger("flowlayers").warning(message)

    def output_channels(self, stored: int) -> int:
        """Returns how many channels the output has for an image with `stored` channels."""
        if self.color is None:
            return stored
        return 1 if self.color == "grey" else 3

    def stored_mean(self, color_order: str | None) -> np.ndarray:
        """Returns the mean in the output's colour order, for a source that stores `color_order`."""
        differs = color_order is not None and color_order != ("bgr" if self.color == "bgr" else "rgb")
        return self.mean[::-1] if self.mean_is_stored and differs else self.mean

    def mean_image(self, shape: tuple[int, ...], color_order: str | None) -> np.ndarray:
        """Returns the mean for images of the (C, H, W) `shape`."""
        if self.mean.shape != shape:
            raise DataError(f"is {shape} before the crop, but the mean image is {self.mean.shape}; give resize=(H, W)")
        return self.stored_mean(color_order)

    def row_normalisation(self, channels: int, width: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns the mean and the gain for each value in an output row."""
        if (channels, width) not in self._normalisations:
            offset = self.mean if self.mean.ndim == 1 else np.zeros(1, np.float32)
            for name, values in (("mean", offset), ("std", self.gain)):
                if len(values) not in (1, channels):
                    raise SettingError(f"Image's {name} has {len(values)} values, but the images {channels} channel(s)")
            length = channels * width
            self._normalisations[channels, width] = np.resize(offset, length), np.resize(self.gain, length)
        return self._normalisations[channels, width]
