"""Decoding and turning images with OpenCV, as (H, W, C) arrays."""

import cv2
import numpy as np

from flowlayers.errors import DataError


def with_channels(pixels: np.ndarray) -> np.ndarray:
    """(H, W, C), since OpenCV drops the axis of a single channel."""
    return pixels if pixels.ndim == 3 else pixels[..., None]


def decode(data: bytes, format: str, flags: int) -> np.ndarray:
    """What OpenCV gives under the `IMREAD` `flags`. `format` is for the message."""
    try:
        pixels = cv2.imdecode(np.frombuffer(data, np.uint8), flags)
    except cv2.error:
        pixels = None
    if pixels is None:
        raise DataError(f"is a truncated or corrupt {format.upper()} file")
    return with_channels(pixels)


def decode_unchanged(data: bytes, format: str) -> np.ndarray:
    """The stored numbers in their own type, with colours as RGB or RGBA."""
    values = decode(data, format, cv2.IMREAD_UNCHANGED)
    if values.shape[2] < 3:
        return values
    if values.dtype in (np.uint8, np.uint16):  # several times as fast as indexing
        return cv2.cvtColor(values, cv2.COLOR_BGR2RGB if values.shape[2] == 3 else cv2.COLOR_BGRA2RGBA)
    return values[..., [2, 1, 0, *range(3, values.shape[2])]]


def upright(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """`pixels` as an EXIF `orientation` says that they should be shown."""
    if orientation == 1:
        return pixels
    if pixels.dtype != np.uint8 or pixels.shape[2] > 4:  # OpenCV is faster, but does not take every type and depth
        turned = pixels.swapaxes(0, 1) if orientation >= 5 else pixels
        return turned[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]
    if orientation >= 5:
        pixels = with_channels(cv2.transpose(pixels))
    flip = {2: 1, 3: -1, 4: 0, 6: 1, 7: -1, 8: 0}.get(orientation)
    return pixels if flip is None else with_channels(cv2.flip(pixels, flip))
