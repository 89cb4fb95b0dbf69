"""Converts colours from a file's ICC profile to sRGB, with Pillow's LittleCMS."""

import functools
import io
import logging
from collections.abc import Callable

import numpy as np

Conversion = Callable[[np.ndarray], np.ndarray]
_SPACES = {1: (b"GRAY", "L"), 3: (b"RGB ", "RGB"), 4: (b"CMYK", "CMYK")}
"""By the number of channels: the colour space as a profile names it, and as Pillow does."""
_SRGB_LEVELS = 2  # the sRGB profiles of different makers are this far apart


def to_srgb(profile: bytes, channels: int) -> Conversion | None:
    """The function from uint8 (H, W, channels) under `profile` to grey or sRGB, or None if it would change nothing.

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
