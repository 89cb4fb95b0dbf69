"""Converts the numbers that an image file stores to sRGB values of 0 to 255, using its ICC profile if it has one."""

import functools
import io
import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from flowlayers.errors import DataError
from flowlayers.wire.images import as_uint8

ValueRange = tuple[float, float]
Model = Literal["grey", "white_is_zero", "palette", "rgb", "cmyk"]
COLOR_BANDS: dict[Model, int] = {"grey": 1, "white_is_zero": 1, "palette": 1, "rgb": 3, "cmyk": 4}
_OVERSHOOT = 0.25  # resampling and sharpening leave floats somewhat outside 0 to 1

Conversion = Callable[[np.ndarray], np.ndarray]
_SPACES = {1: (b"GRAY", "L"), 3: (b"RGB ", "RGB"), 4: (b"CMYK", "CMYK")}
"""By the number of channels: the colour space as a profile names it, and as Pillow does."""
_SRGB_LEVELS = 2  # the sRGB profiles of different makers are this far apart


@dataclass(frozen=True)
class Samples:
    """An upright image's (H, W, C) stored `values`. Bands after the colours of `model` are alpha or measurements.

    largest: the full intensity of unsigned values, where that is not the largest of their type.
    alpha: the index of the alpha band. With `premultiplied`, the colours have been multiplied by it.
    palette: the RGB or RGBA colour of each index, as uint8.
    """

    values: np.ndarray
    model: Model
    largest: int | None = None
    alpha: int | None = None
    premultiplied: bool = False
    palette: np.ndarray | None = None

    def colored(self) -> "Samples":
        """Returns the same picture with the palette's colours in the place of their indices."""
        if self.palette is None:
            return self
        colors = self.palette.take(self.values[..., 0], axis=0, mode="clip")
        if self.alpha is not None:
            colors = np.dstack([colors[..., :3], as_uint8(self._scaled(self.values[..., self.alpha], None))])
        return Samples(colors, "rgb", alpha=3 if colors.shape[2] == 4 else None)

    def pixels(self, profile: bytes, value_range: ValueRange | None) -> np.ndarray:
        """Returns grey or sRGB values composited over white, followed by any bands of measurements.

        An ordinary picture is uint8. With further bands or a `value_range`, float32 keeps the fractions.
        """
        if self.palette is not None:
            return self.colored().pixels(profile, None)
        if self.values.dtype == np.uint8:
            value_range = None
        count = COLOR_BANDS[self.model]
        measured = [band for band in range(count, self.values.shape[2]) if band != self.alpha]
        colors, opacity = self._scaled(self.values[..., :count], value_range), None
        if self.alpha is not None:
            alpha = self.values[..., self.alpha, None]
            opacity = self._scaled(alpha, None if alpha.dtype.kind == "u" else value_range) / np.float32(255)
            if self.premultiplied:
                colors = (colors / np.maximum(opacity, np.float32(1e-6))).clip(max=255)
        if self.model == "white_is_zero":
            colors = 255 - colors
        if value_range is None and (convert := to_srgb(profile, count)):
            colors = convert(as_uint8(colors))
        elif self.model == "cmyk":
            colors = (255 - colors[..., :3]) * ((255 - colors[..., 3:]) / np.float32(255))
        if opacity is not None:
            colors = 255 - (255 - colors) * opacity
        if measured:
            colors = np.dstack([colors, self._scaled(self.values[..., measured], value_range)])
        return colors if measured or value_range else as_uint8(colors)

    def _scaled(self, values: np.ndarray, value_range: ValueRange | None) -> np.ndarray:
        """Scales `values` to float32 of 0 to 255. Bytes that already span that range are returned as they are."""
        if value_range is None and values.dtype == np.uint8 and self.largest in (None, 255):
            return values
        low, high = value_range or (0, self._white(values))
        with np.errstate(over="ignore", invalid="ignore"):
            scaled = (values.astype(np.float32) - np.float32(low)) * np.float32(255 / (high - low))
        return np.nan_to_num(scaled, copy=False).clip(0, 255)

    def _white(self, values: np.ndarray) -> int:
        """Returns the value of white. It is never guessed from the data, which would brighten dark files."""
        if values.dtype.kind == "u":
            return self.largest or np.iinfo(values.dtype).max
        least, most = np.fmin.reduce(values, axis=None), np.fmax.reduce(values, axis=None)  # these pass over NaN
        if values.dtype.kind == "i" or least < -_OVERSHOOT or most > 1 + _OVERSHOOT:
            raise DataError(
                f"holds {values.dtype} values from {least:g} to {most:g}, not colours in the range 0 to 1; say which "
                "values are black and white, as in Image(value_range=(0, 255)), or read it as one of Image's targets="
            )
        return 1


def to_srgb(profile: bytes, channels: int) -> Conversion | None:
    """Returns a function that converts uint8 (H, W, channels) from `profile` to sRGB, or None if none is needed.

    As in a browser, a profile for other channels than the picture's is ignored.
    """
    if not profile or channels not in _SPACES or profile[16:20] != _SPACES[channels][0]:
        return None
    return _conversion(profile, channels)


@functools.lru_cache(maxsize=64)
def _conversion(profile: bytes, channels: int) -> Conversion | None:
    import PIL.Image
    from PIL import ImageCms

    mode = _SPACES[channels][1]
    try:
        transform = ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")
    except ImageCms.PyCMSError as error:
        logging.getLogger("flowlayers").warning(f"an image's ICC profile is damaged, and is ignored ({error})")
        return None

    def convert(pixels: np.ndarray) -> np.ndarray:
        image = PIL.Image.frombytes(mode, (pixels.shape[1], pixels.shape[0]), pixels.tobytes())
        return np.asarray(transform.apply(image))[..., : 1 if channels == 1 else 3]

    if channels == 4:
        return convert
    # Most profiles are sRGB under some name. Trying one on a grid of colours spares all its files the conversion.
    grid = (np.indices((18,) * channels, np.uint8) * 15).reshape(channels, 1, -1).transpose(1, 2, 0)
    return None if np.abs(convert(grid) - grid.astype(int)).max() <= _SRGB_LEVELS else convert
