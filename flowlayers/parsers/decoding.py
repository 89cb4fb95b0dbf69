"""Decodes image files to upright (H, W, C) arrays, choosing for each format a library that reads it exactly."""

import contextlib
import dataclasses
import math
import struct
import threading
import zlib
from collections.abc import Callable

import cv2
import numpy as np

from flowlayers.errors import DataError
from flowlayers.parsers import tiff, turbojpeg
from flowlayers.parsers.headers import Header, png_chunks, read_header
from flowlayers.parsers.image_codecs import (
    decode_unchanged,
    decode_with_opencv,
    read_pnm,
    read_with_pillow,
    upright,
    with_channels,
)
from flowlayers.parsers.srgb import Samples, ValueRange, to_srgb

_PNG_GREY, _PNG_PALETTE = 0, 3
_PNG_DEPTH_AT, _PNG_COLOR_TYPE_AT = 24, 25
_TALLEST_BLOCK = 16
_REDUCED = {
    1: 0,
    2: cv2.IMREAD_REDUCED_GRAYSCALE_2,
    4: cv2.IMREAD_REDUCED_GRAYSCALE_4,
    8: cv2.IMREAD_REDUCED_GRAYSCALE_8,
}


def checked_header(data: bytes, max_pixels: int) -> Header:
    """Reads the header, and refuses an image over `max_pixels`. Every four bands count as one pixel."""
    header = read_header(data)
    if header.height * header.width * math.ceil(header.channels / 4) > max_pixels:
        size = f"{header.width}x{header.height}" + (f" with {header.channels} bands" if header.channels > 4 else "")
        raise DataError(f"is an image of {size}, which is over max_pixels={max_pixels}")
    return header


def check_file(data: bytes, max_pixels: int) -> Header:
    """Decodes all of a file to find damage, whatever the range of its values."""
    header = checked_header(data, max_pixels)
    if header.components in (1, 3) and (strict := turbojpeg.library()):  # it notices damage that OpenCV paints over
        strict.decode(data, 1, True, (0, 0, header.height, header.width), header.width)
    if is_plain_jpeg(header):
        decode_jpeg(data, header, grey=True)
    else:
        _samples(data, header)
    return header


def is_plain_jpeg(header: Header) -> bool:
    """Returns whether `decode_jpeg` can read it. OpenCV turns CMYK into RGB by a formula, before a profile could."""
    return header.format == "jpg" and not (header.components == 4 and to_srgb(header.profile, 4))


def decode_jpeg(data: bytes, header: Header, grey: bool, reduction: int = 1) -> np.ndarray:
    """Decodes to uint8 RGB or grey at 1/`reduction` of the size. The caller applies any ICC profile."""
    flags = (0 if grey else cv2.IMREAD_COLOR_RGB) | _REDUCED[reduction] | cv2.IMREAD_IGNORE_ORIENTATION
    return upright(decode_with_opencv(data, "jpg", flags), header.orientation)


def decode_top(data: bytes, header: Header, grey: bool, reduction: int, rows: int) -> np.ndarray:
    """Works as `decode_jpeg` does, but may stop anywhere after the first `rows` rows.

    OpenCV cannot decode a region, but it stops early if a JPEG claims to be shorter. The end marker is left off, or
    libjpeg would warn of the bytes before it.
    """
    height = math.ceil((rows + 2) * reduction / _TALLEST_BLOCK) * _TALLEST_BLOCK  # chroma looks at the rows below
    if header.height_at and header.orientation == 1 and height < header.height:
        shorter = data[: header.height_at] + height.to_bytes(2) + data[header.height_at + 2 : header.end]
        with contextlib.suppress(DataError):  # If this fails, the whole file is tried.
            return decode_jpeg(shorter, header, grey, reduction)
    return decode_jpeg(data, header, grey, reduction)


def decode_srgb(data: bytes, header: Header, channels: int, value_range: ValueRange | None) -> np.ndarray:
    """Decodes to sRGB values of 0 to 255, with transparency over white. `channels` is 1, 3, or the header's."""
    samples = _samples(data, header)
    if header.format == "png" and data[_PNG_COLOR_TYPE_AT] == _PNG_GREY and b"tRNS" in data:
        samples = _with_transparent_grey(data, samples)
    pixels = samples.pixels(header.profile, value_range)
    if header.channels not in (channels, 3):
        if samples.model not in ("rgb", "cmyk"):
            raise DataError(f"has {header.channels} bands that are not marked as colours; leave out color= to get all")
        pixels = pixels[..., :3]
    return recolored(pixels, channels)


def decode_values(data: bytes, header: Header, indices: bool) -> np.ndarray:
    """Returns the stored numbers, unscaled, with colours as RGB. With `indices`, a palette file gives those instead."""
    if header.format == "png" and indices and data[_PNG_COLOR_TYPE_AT] == _PNG_PALETTE:
        return _samples(_with_grey_palette(data), header).values[..., :1]
    samples = _samples(data, header)
    if header.format == "png" and data[_PNG_COLOR_TYPE_AT] == _PNG_GREY and data[_PNG_DEPTH_AT] < 8:
        return samples.values // (255 // (2 ** data[_PNG_DEPTH_AT] - 1))
    if indices and samples.alpha == 1:
        return samples.values[..., :1]
    return samples.values if indices or samples.palette is None else samples.colored().values[..., :3]


def recolored(pixels: np.ndarray, channels: int) -> np.ndarray:
    """Converts between grey and RGB, unless `pixels` already has that many `channels`."""
    if pixels.shape[2] == channels:
        return pixels
    return with_channels(cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY if channels == 1 else cv2.COLOR_GRAY2RGB))


def _samples(data: bytes, header: Header) -> Samples:
    if header.format == "tiff":
        samples = tiff.read(data)
    elif header.format == "ppm":
        samples = read_pnm(data)
    elif header.format in ("gif", "avif", "heic") or (header.format == "jpg" and not is_plain_jpeg(header)):
        samples = read_with_pillow(data, header.format)
        samples = dataclasses.replace(samples, values=upright(samples.values, header.orientation))
    else:
        values = upright(decode_unchanged(data, header.format), header.orientation)
        bands = values.shape[2]
        samples = Samples(values, "grey" if bands < 3 else "rgb", alpha=bands - 1 if bands in (2, 4) else None)
    if samples.values.shape[:2] != header.size:
        raise DataError(f"is a corrupt {header.format.upper()} file: it is not the size that its header says")
    return samples


def _with_transparent_grey(data: bytes, samples: Samples) -> Samples:
    """Adds an alpha band for a grey PNG that names one level as transparent, which OpenCV ignores."""
    values, white = samples.values, np.iinfo(samples.values.dtype).max
    for name, start, end in png_chunks(data):
        if name == b"tRNS" and values.shape[2] == 1:
            level = int.from_bytes(data[start:end][:2]) * (white // (2 ** data[_PNG_DEPTH_AT] - 1))
            return Samples(np.dstack([values, (values != level) * values.dtype.type(white)]), "grey", alpha=1)
    return samples


def _with_grey_palette(data: bytes) -> bytes:
    """Returns the PNG with colour i of its palette set to (i, i, i)."""
    for name, start, end in png_chunks(data):
        if name == b"PLTE":
            chunk = name + np.arange(2 ** min(data[_PNG_DEPTH_AT], 8)).astype(np.uint8).repeat(3).tobytes()
            packed = struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
            return data[: start - 8] + packed + data[end + 4 :]
    return data


class DecodedCache:
    """Caches up to `capacity` bytes of decoded images, keyed by their files' contents.

    Once full it keeps what it has: when every epoch visits every record, evicting would only lose hits.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity, self.size = capacity, 0
        self._full = capacity == 0
        self._images: dict[tuple[int, int, int], np.ndarray] = {}
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[type["DecodedCache"], tuple[int]]:
        """Pickles the cache without its images."""
        return DecodedCache, (self.capacity,)

    def get(self, data: bytes, reduction: int, decode: Callable[[], np.ndarray]) -> np.ndarray | None:
        """Returns the image, decoding and caching it if needed. Returns None for a miss when the cache is full."""
        if self.capacity == 0:
            return None
        key = len(data), hash(data), reduction
        pixels = self._images.get(key)
        if pixels is None and not self._full:
            pixels = decode()
            with self._lock:
                if self.size + pixels.nbytes > self.capacity:
                    self._full = pixels.nbytes < self.capacity // 16  # One huge image must not stop the caching.
                elif self._images.setdefault(key, pixels) is pixels:
                    self.size += pixels.nbytes
        return pixels
