"""Image files to upright (H, W, C) arrays."""

import contextlib
import struct
import zlib

import cv2
import numpy as np

from flowlayers.errors import DataError
from flowlayers.parsers.headers import Header, png_chunks, read_header

_PNG_GREY, _PNG_PALETTE = 0, 3
_TALLEST_BLOCK = 16
_REDUCED = {
    1: 0,
    2: cv2.IMREAD_REDUCED_GRAYSCALE_2,
    4: cv2.IMREAD_REDUCED_GRAYSCALE_4,
    8: cv2.IMREAD_REDUCED_GRAYSCALE_8,
}


def checked_header(data: bytes, max_pixels: int) -> Header:
    """The header of an image that is small enough to decode."""
    header = read_header(data)
    if header.height * header.width > max_pixels:
        raise DataError(f"is an image of {header.width}x{header.height}, which is over max_pixels={max_pixels}")
    return header


def decode_picture(data: bytes, header: Header, grey: bool, reduction: int = 1) -> np.ndarray:
    """uint8 RGB or grey. Sixteen bits are scaled down, transparency is laid over white, and a JPEG may be reduced."""
    if header.format == "jpg":
        flags = (0 if grey else cv2.IMREAD_COLOR_RGB) | _REDUCED[reduction] | cv2.IMREAD_IGNORE_ORIENTATION
        return _upright(_decode(data, header, flags), header)
    pixels = _decode(data, header, cv2.IMREAD_UNCHANGED)
    if header.format == "png" and data[25] == _PNG_GREY:
        pixels = _whiten_transparent_grey(data, pixels)
    if pixels.dtype.kind == "i":
        raise DataError(f"holds {pixels.dtype} values, not colours; read it as one of Image's targets=")
    if pixels.dtype != np.uint8 or pixels.shape[2] in (2, 4):
        values = pixels.astype(np.float32) / (1 if pixels.dtype.kind == "f" else np.iinfo(pixels.dtype).max)
        if pixels.shape[2] in (2, 4):
            values = 1 - (1 - values[..., :-1]) * values[..., -1:]
        pixels = np.rint(np.nan_to_num(values).clip(0, 1) * 255).astype(np.uint8)
    if pixels.shape[2] == 3:
        pixels = with_channels(cv2.cvtColor(pixels, cv2.COLOR_BGR2GRAY if grey else cv2.COLOR_BGR2RGB))
    elif not grey:
        pixels = cv2.cvtColor(pixels, cv2.COLOR_GRAY2RGB)
    return _upright(pixels, header)


def decode_top(data: bytes, header: Header, grey: bool, reduction: int, rows: int) -> np.ndarray:
    """As `decode_picture`, but the result may end anywhere after its first `rows` rows.

    OpenCV cannot decode a region, but it stops early if a JPEG claims to be shorter. The end marker is left off, or
    libjpeg would warn of the bytes before it.
    """
    height = -(-(rows + 2) * reduction // _TALLEST_BLOCK) * _TALLEST_BLOCK  # chroma looks at the rows below
    if header.height_at and header.orientation == 1 and height < header.height:
        shorter = data[: header.height_at] + height.to_bytes(2) + data[header.height_at + 2 : header.end]
        with contextlib.suppress(DataError):  # the whole file has the last word
            return decode_picture(shorter, header, grey, reduction)
    return decode_picture(data, header, grey, reduction)


def decode_values(data: bytes, header: Header, indices: bool) -> np.ndarray:
    """The stored numbers, unscaled, with colours as RGB. With `indices`, a palette PNG gives those, not its colours."""
    if header.format == "png" and indices and data[25] == _PNG_PALETTE:
        return _upright(_decode(_with_grey_palette(data), header, cv2.IMREAD_UNCHANGED)[..., :1], header)
    pixels = _decode(data, header, cv2.IMREAD_UNCHANGED)
    if header.format == "png" and data[25] == _PNG_GREY and data[24] < 8:
        pixels //= 255 // (2 ** data[24] - 1)
    if pixels.shape[2] >= 3:
        pixels = pixels[..., [2, 1, 0, *range(3, pixels.shape[2])]]
    return _upright(pixels, header)


def with_channels(pixels: np.ndarray) -> np.ndarray:
    """(H, W, C), since OpenCV drops the axis of a single channel."""
    return pixels if pixels.ndim == 3 else pixels[..., None]


def _decode(data: bytes, header: Header, flags: int) -> np.ndarray:
    try:
        pixels = cv2.imdecode(np.frombuffer(data, np.uint8), flags)
    except cv2.error:
        pixels = None
    if pixels is None:
        raise DataError(f"is a truncated or corrupt {header.format.upper()} file")
    return with_channels(pixels)


def _upright(pixels: np.ndarray, header: Header) -> np.ndarray:
    if header.orientation >= 5:
        pixels = with_channels(cv2.transpose(pixels))
    flip = {2: 1, 3: -1, 4: 0, 6: 1, 7: -1, 8: 0}.get(header.orientation)
    return pixels if flip is None else with_channels(cv2.flip(pixels, flip))


def _whiten_transparent_grey(data: bytes, pixels: np.ndarray) -> np.ndarray:
    """A grey PNG may name one level as transparent, which OpenCV overlooks."""
    white = np.iinfo(pixels.dtype).max
    for name, start, end in png_chunks(data):
        if name == b"tRNS" and pixels.shape[2] == 1:
            pixels[pixels == int.from_bytes(data[start:end][:2]) * (white // (2 ** data[24] - 1))] = white
    return pixels


def _with_grey_palette(data: bytes) -> bytes:
    """The PNG with colour i of its palette set to (i, i, i)."""
    for name, start, end in png_chunks(data):
        if name == b"PLTE":
            chunk = name + np.arange(2 ** data[24]).astype(np.uint8).repeat(3).tobytes()
            packed = struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
            return data[: start - 8] + packed + data[end + 4 :]
    return data
