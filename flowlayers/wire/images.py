"""Image files, told by their first bytes and never by their names; and raw images, which are (C, H, W)."""

import re
from typing import Any

import numpy as np

SUFFIXES = frozenset({"jpg", "jpeg", "jpe", "jfif", "png", "webp", "bmp", "gif", "tif", "tiff", "ppm", "pgm", "pbm"})
_SIGNATURES = re.compile(
    rb"(?P<jpg>\xff\xd8\xff)|(?P<png>\x89PNG\r\n\x1a\n)|(?P<webp>RIFF....WEBP)|(?P<bmp>BM)|(?P<gif>GIF8[79]a)"
    rb"|(?P<tiff>II\*\x00|MM\x00\*)|(?P<ppm>P[1-6]\s)",
    re.DOTALL,
)


def image_format(data: bytes) -> str | None:
    """The usual suffix of the image format that `data` starts as, if any."""
    match = _SIGNATURES.match(data)
    return match.lastgroup if match else None


def from_pillow(image: Any) -> Any:
    """A Pillow image as a raw (C, H, W) one. Anything else stays as it is."""
    return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1) if hasattr(image, "getbands") else image


def reversed_colors(image: Any) -> Any:
    """A raw (3, H, W) image with red and blue swapped. Anything else stays as it is."""
    return image[::-1] if isinstance(image, np.ndarray) and image.ndim == 3 and len(image) == 3 else image
