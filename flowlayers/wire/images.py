"""The two ways in which a record holds an image: as a file's bytes, or as a raw (C, H, W) array."""

import re
from typing import Any

import numpy as np

from flowlayers.errors import DataError

HEIC_SUFFIXES = frozenset({"heic", "heif", "hif"})
SUFFIXES = HEIC_SUFFIXES.union(
    ("jpg", "jpeg", "jpe", "jfif", "png", "webp", "avif", "bmp", "gif", "tif", "tiff", "ppm", "pgm", "pbm", "pnm")
)
_SIGNATURES = re.compile(
    rb"(?P<jpg>\xff\xd8\xff)|(?P<png>\x89PNG\r\n\x1a\n)|(?P<webp>RIFF....WEBP)|(?P<bmp>BM)|(?P<gif>GIF8[79]a)"
    rb"|(?P<tiff>II[*+]\x00|MM\x00[*+])|(?P<ppm>P[1-6][\s#])"
    # The first box of an AVIF or a HEIC lists brands of four letters. Both may start with the general one, "mif1".
    rb"|(?P<avif>\x00\x00\x00.ftyp(?:....){0,8}?avi[fs])|(?P<heic>\x00\x00\x00.ftyp(?:he[iv][cxms]|m[is]f1))",
    re.DOTALL,
)


def image_format(data: bytes) -> str | None:
    """Returns the usual suffix of the image format that the first bytes of `data` show, or None."""
    match = _SIGNATURES.match(data)
    return match.lastgroup if match else None


def from_pillow(image: Any) -> Any:
    """Converts a Pillow image to a (C, H, W) array. Any other value is returned as it is."""
    return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1) if hasattr(image, "getbands") else image


def in_plain_colors(image: Any) -> Any:
    """Converts a Pillow image in any other mode to RGB or grey. Any other value is returned as it is."""
    mode = image.mode if hasattr(image, "getbands") else None
    if mode == "1":
        return image.convert("L")
    return image.convert("RGB") if mode in ("P", "PA", "CMYK", "YCbCr", "LAB", "HSV") else image


def reversed_colors(image: Any) -> Any:
    """Swaps red and blue in a (3, H, W) array. Any other value is returned as it is."""
    return image[::-1] if isinstance(image, np.ndarray) and image.ndim == 3 and len(image) == 3 else image


def as_numbers(value: Any, batched: bool) -> np.ndarray:
    """Converts (C, H, W), (H, W) or a Pillow image to (C, H, W). If `batched`, each has a batch axis in front."""
    array = np.asarray(from_pillow(value))
    shape = array.shape[1:] if batched else array.shape
    if array.dtype.kind not in "buif" or len(shape) not in (2, 3) or 0 in shape:
        found = f"{array.dtype} {shape}" if shape else repr(value)[:60]
        raise DataError(f"needs an image file's bytes, or numbers of shape (C, H, W) or (H, W), but has {found}")
    if len(shape) == 3 and shape[2] <= 4 and min(shape[:2]) > 4:
        raise DataError(f"has shape {shape}, which looks like (H, W, C); move the channels first, to (C, H, W)")
    return array if len(shape) == 3 else array[..., None, :, :]


def as_pixels(value: Any, batched: bool) -> np.ndarray:
    """Works as `as_numbers` does, but returns uint8 or float32, and replaces palette indices with colours."""
    array = as_numbers(in_plain_colors(value), batched)
    return array if array.dtype == np.uint8 else array.astype(np.float32, copy=False)


def as_uint8(pixels: np.ndarray) -> np.ndarray:
    """Rounds and clips `pixels` to uint8."""
    return pixels if pixels.dtype == np.uint8 else np.rint(np.nan_to_num(pixels).clip(0, 255)).astype(np.uint8)
