"""Raw images: arrays of pixel values, as sources hold them."""

from typing import Any

import numpy as np

from flowlayers.errors import DataError
from flowlayers.wire.images import from_pillow, in_plain_colors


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
