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
    """The usual suffix of the image format that `data` starts as, if any."""
    match = _SIGNATURES.match(data)
    return match.lastgroup if match else None


def from_pillow(image: Any) -> Any:
    """A Pillow image as a raw (C, H, W) one. Anything else stays as it is."""
    return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1) if hasattr(image, "getbands") else image


def in_plain_colors(image: Any) -> Any:
    """A Pillow image of palette indices, bits or another colour space, as RGB or grey. Anything else stays as it is."""
    mode = image.mode if hasattr(image, "getbands") else None
    if mode == "1":
        return image.convert("L")
    return image.convert("RGB") if mode in ("P", "PA", "CMYK", "YCbCr", "LAB", "HSV") else image


def reversed_colors(image: Any) -> Any:
    """A raw (3, H, W) image with red and blue swapped. Anything else stays as it is."""
    return image[::-1] if isinstance(image, np.ndarray) and image.ndim == 3 and len(image) == 3 else image


def as_numbers(value: Any, batched: bool) -> np.ndarray:
    """(C, H, W) numbers from (C, H, W), (H, W) or a Pillow image; each with one more axis in front if `batched`."""
    array = np.asarray(from_pillow(value))
    shape = array.shape[batched:]
    if array.dtype.kind not in "buif" or len(shape) not in (2, 3) or 0 in shape:
        found = f"{array.dtype} {shape}" if shape else repr(value)[:60]
        raise DataError(f"needs an image file's bytes, or numbers of shape (C, H, W) or (H, W), but has {found}")
    if len(shape) == 3 and shape[2] <= 4 and min(shape[:2]) > 4:
        raise DataError(f"has shape {shape}, which looks like (H, W, C); move the channels first, to (C, H, W)")
    return array if len(shape) == 3 else array[..., None, :, :]


def as_planes(value: Any, batched: bool) -> np.ndarray:
    """As `as_numbers`, in uint8 or else float32, and with a palette's colours for its indices."""
    array = as_numbers(in_plain_colors(value), batched)
    return array if array.dtype == np.uint8 else array.astype(np.float32, copy=False)


def as_bytes(pixels: np.ndarray) -> np.ndarray:
    """`pixels` rounded and clipped to uint8."""
    return pixels if pixels.dtype == np.uint8 else np.rint(np.nan_to_num(pixels).clip(0, 255)).astype(np.uint8)
