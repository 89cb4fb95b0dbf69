"""Calls the libraries that decode image files. Every result is an (H, W, C) array.

OpenCV decodes most formats. Pillow decodes GIF, AVIF, HEIC, CMYK JPEGs with a profile, and some TIFFs.
"""

import contextlib
import io
import math
import re
from collections.abc import Iterator
from typing import Any

import cv2
import numpy as np

from flowlayers.errors import DataError, Error
from flowlayers.extras import extra
from flowlayers.parsers.srgb import Model, Samples

ORIENTATION_TAG = 274
_MODELS: dict[str, Model] = {"L": "grey", "LA": "grey", "P": "palette", "PA": "palette", "CMYK": "cmyk"}

_PNM_NUMBER = rb"(?:\s|#[^\r\n]*+)++(\d{1,9})"
_PNM_BITMAP = re.compile(rb"P[14]" + _PNM_NUMBER * 2 + rb"(?:#[^\r\n]*+)?\s")
_PNM_LEVELS = re.compile(rb"P[2356]" + _PNM_NUMBER * 3 + rb"(?:#[^\r\n]*+)?\s")


def with_channels(pixels: np.ndarray) -> np.ndarray:
    """Restores the channel axis, which OpenCV drops for a single channel."""
    return pixels if pixels.ndim == 3 else pixels[..., None]


def decode_with_opencv(data: bytes, format: str, flags: int) -> np.ndarray:
    """Decodes `data` with the given `IMREAD` flags. `format` is only for the error message."""
    try:
        pixels = cv2.imdecode(np.frombuffer(data, np.uint8), flags)
    except cv2.error:
        pixels = None
    if pixels is None:
        raise DataError(f"is a truncated or corrupt {format.upper()} file")
    return with_channels(pixels)


def decode_unchanged(data: bytes, format: str) -> np.ndarray:
    """Returns the stored numbers in their own type, with colours as RGB or RGBA."""
    values = decode_with_opencv(data, format, cv2.IMREAD_UNCHANGED)
    if values.shape[2] < 3:
        return values
    if values.dtype in (np.uint8, np.uint16):  # several times as fast as indexing
        return cv2.cvtColor(values, cv2.COLOR_BGR2RGB if values.shape[2] == 3 else cv2.COLOR_BGRA2RGBA)
    return values[..., [2, 1, 0, *range(3, values.shape[2])]]


def upright(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """Rotates and flips `pixels` as an EXIF `orientation` says."""
    if orientation == 1:
        return pixels
    if pixels.dtype != np.uint8 or pixels.shape[2] > 4:  # OpenCV is faster, but does not take every type and depth
        turned = pixels.swapaxes(0, 1) if orientation >= 5 else pixels
        return turned[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]
    if orientation >= 5:
        pixels = with_channels(cv2.transpose(pixels))
    flip = {2: 1, 3: -1, 4: 0, 6: 1, 7: -1, 8: 0}.get(orientation)
    return pixels if flip is None else with_channels(cv2.flip(pixels, flip))


@contextlib.contextmanager
def decoder_errors_as_bad_record(format: str) -> Iterator[None]:
    """Turns any exception from a decoding library into a `DataError`, as damage can cause any."""
    try:
        yield
    except Error:
        raise
    except Exception as error:
        reason = "" if "BytesIO" in str(error) else f" ({str(error).strip() or type(error).__name__})"
        raise DataError(f"is a truncated or corrupt {format.upper()} file{reason}") from error


def describe_with_pillow(data: bytes, format: str) -> tuple[int, int, int, bytes]:
    """Returns the stored height and width, the orientation, and the ICC profile. No pixel is decoded."""
    with decoder_errors_as_bad_record(format), _open_with_pillow(data, format) as image:
        # libheif turns a HEIC upright itself, and Pillow states an AVIF's rotation as an EXIF orientation.
        orientation = image.getexif().get(ORIENTATION_TAG) if format == "avif" else 1
        profile = image.info.get("icc_profile") or b""
        return image.height, image.width, orientation if orientation in range(1, 9) else 1, profile


def read_with_pillow(data: bytes, format: str) -> Samples:
    """Returns the first frame. Pillow turns a TIFF or a HEIC upright, and leaves the others as they are stored."""
    with decoder_errors_as_bad_record(format), _open_with_pillow(data, format) as image:
        image.load()
        if image.mode == "I;16":
            return Samples(np.atleast_3d(image), "grey")
        if image.mode == "1":
            image = image.convert("L")
        elif image.mode == "L" and "transparency" in image.info:
            image = image.convert("LA")
        elif image.mode not in _MODELS and image.mode not in ("RGB", "RGBA"):
            image = image.convert("RGBA" if image.has_transparency_data else "RGB")
        palette = None
        if _MODELS.get(image.mode) == "palette":
            image.apply_transparency()
            palette = np.array(image.getpalette("RGBA"), np.uint8).reshape(-1, 4)
        alpha = image.mode.index("A") if "A" in image.mode else None
        return Samples(np.atleast_3d(image), _MODELS.get(image.mode, "rgb"), alpha=alpha, palette=palette)


def _open_with_pillow(data: bytes, format: str) -> Any:
    import PIL.Image

    if format == "heic":  # by its class, since registering it would change Pillow for the user's program too
        return extra("pillow_heif", "images", "reading HEIC").HeifImageFile(io.BytesIO(data))
    return PIL.Image.open(io.BytesIO(data), formats=["JPEG" if format == "jpg" else format.upper()])


def describe_pnm(data: bytes) -> tuple[int, int]:
    """Returns the height and the width."""
    match = _pnm_header(data)
    return int(match[2]), int(match[1])


def read_pnm(data: bytes) -> Samples:
    """Returns the stored numbers. A bitmap gives 0 for black and 255 for white."""
    match = _pnm_header(data)
    kind, width, height, body = data[:2], int(match[1]), int(match[2]), data[match.end() :]
    largest = 255 if match.re is _PNM_BITMAP else int(match[3])
    if not 0 < largest < 1 << 16:
        raise DataError(f"is a corrupt PNM file: its largest value must be from 1 to 65535, but is {largest}")
    channels, sample_bytes = 3 if kind == b"P6" else 1, 2 if largest > 255 else 1
    row = math.ceil(width / 8) if kind == b"P4" else width * channels * sample_bytes
    if match[0].endswith(b"\r") and body.startswith(b"\n") and len(body) > row * height:
        body = body[1:]  # the header was written with Windows line ends
    # OpenCV scales some kinds by their largest value and not others; it leaves all alone if that is the type's own.
    full = b"" if match.re is _PNM_BITMAP else b"%d\n" % (256**sample_bytes - 1)
    end = b"\n" if kind in (b"P1", b"P2", b"P3") else b""  # OpenCV needs something after the last number
    values = decode_unchanged(b"%b\n%d %d\n%b%b%b" % (kind, width, height, full, body, end), "pnm")
    return Samples(values, "rgb" if values.shape[2] == 3 else "grey", largest)


def _pnm_header(data: bytes) -> re.Match[bytes]:
    if not (match := _PNM_BITMAP.match(data) or _PNM_LEVELS.match(data)):
        raise DataError("is a truncated or corrupt PNM file")
    return match
