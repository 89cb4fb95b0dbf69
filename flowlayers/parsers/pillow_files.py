"""The files that Pillow reads for us: GIF, AVIF, HEIC, CMYK JPEGs with a profile, and some TIFFs."""

import contextlib
import io
from collections.abc import Iterator
from typing import Any

import numpy as np

from flowlayers.errors import DataError, Error
from flowlayers.extras import extra
from flowlayers.parsers.samples import Model, Samples

ORIENTATION_TAG = 274
_MODELS: dict[str, Model] = {"L": "grey", "LA": "grey", "P": "palette", "PA": "palette", "CMYK": "cmyk"}


@contextlib.contextmanager
def blaming_the_file(format: str) -> Iterator[None]:
    """Makes a bad record of whatever a decoding library raises, which on a damaged file can be any exception."""
    try:
        yield
    except Error:
        raise
    except Exception as error:
        reason = "" if "BytesIO" in str(error) else f" ({str(error).strip() or type(error).__name__})"
        raise DataError(f"is a truncated or corrupt {format.upper()} file{reason}") from error


def describe(data: bytes, format: str) -> tuple[int, int, int, bytes]:
    """The stored height and width, the orientation, and the ICC profile. No pixel is decoded."""
    with blaming_the_file(format), _open(data, format) as image:
        # libheif turns a HEIC upright itself, and Pillow states an AVIF's rotation as an EXIF orientation.
        orientation = image.getexif().get(ORIENTATION_TAG) if format == "avif" else 1
        profile = image.info.get("icc_profile") or b""
        return image.height, image.width, orientation if orientation in range(1, 9) else 1, profile


def read(data: bytes, format: str) -> Samples:
    """The first frame. Pillow turns a TIFF or a HEIC upright, and leaves the others as they are stored."""
    with blaming_the_file(format), _open(data, format) as image:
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


def _open(data: bytes, format: str) -> Any:
    import PIL.Image

    if format == "heic":  # by its class, since registering it would change Pillow for the user's program too
        return extra("pillow_heif", "images", "reading HEIC").HeifImageFile(io.BytesIO(data))
    return PIL.Image.open(io.BytesIO(data), formats=["JPEG" if format == "jpg" else format.upper()])
