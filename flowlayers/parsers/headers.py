"""Reads the headers of image files, so that a file can be checked before memory is allocated for its pixels."""

import ctypes
import functools
import struct
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numba import carray, njit, types
from numba.extending import intrinsic

from flowlayers.errors import DataError
from flowlayers.parsers import tiff
from flowlayers.parsers.image_codecs import ORIENTATION_TAG, describe_pnm, describe_with_pillow
from flowlayers.parsers.srgb import to_srgb
from flowlayers.wire.images import image_format

_ICC_SEGMENT, _LARGEST_PROFILE = b"ICC_PROFILE\0", 16 << 20
_VALID, _TRUNCATED, _CORRUPT = range(3)


class Header(NamedTuple):
    """The stored size, and the EXIF orientation (1 to 8) that makes the image upright."""

    format: str
    height: int
    width: int
    orientation: int = 1
    profile: bytes = b""
    """The ICC profile, if there is one."""
    channels: int = 3
    """The default number of output channels: 3, unless it is a TIFF with bands that are neither colours nor alpha."""
    unread_pages: bool = False
    """For a TIFF, whether it holds further images."""
    components: int = 0
    """For a JPEG, 1 for grey, 3 for colour, 4 for CMYK."""
    height_at: int = 0
    """For a baseline JPEG with one scan and no restart markers, the offset of its height field."""
    end: int = 0
    """For a JPEG, the offset of its end marker."""

    @property
    def size(self) -> tuple[int, int]:
        """The height and the width of the upright image."""
        return (self.width, self.height) if self.orientation >= 5 else (self.height, self.width)


def read_header(data: bytes) -> Header:
    """Raises `DataError` if `data` is no image file, or is a JPEG or PNG that is not whole."""
    kind = image_format(data)
    if kind is None:
        formats = "JPEG, PNG, WebP, AVIF, HEIC, BMP, GIF, TIFF or PNM"
        raise DataError(f"is not a {formats} image: it starts with {data[:12]!r}")
    try:
        header = Header(kind, *_READERS[kind](data))
    except (struct.error, KeyError, IndexError):
        raise DataError(f"is a truncated or corrupt {kind.upper()} file") from None
    if header.height <= 0 or header.width <= 0:
        raise DataError(f"is a corrupt {kind.upper()} file: it says that it is {header.width}x{header.height}")
    return header


def addresses_of(files: Sequence[bytes]) -> np.ndarray:
    """Returns where the bytes of each file lie in memory, which holds as long as the caller keeps the files."""
    return np.frombuffer(bytes((ctypes.c_char_p * len(files))(*files)), np.intp)


def simple_jpeg_sizes(files: Sequence[bytes], addresses: np.ndarray, lengths: np.ndarray, limit: int) -> np.ndarray:
    """Returns the (N, 2) heights and widths of the files that are simple JPEGs, and zeros for all others.

    A simple JPEG is whole, grey or colour, upright, in sRGB, and of at most `limit` pixels. The files are checked in
    one call without the GIL.
    """
    found = _walk_jpegs(addresses, lengths, min(limit, 1 << 32))
    for row in (found[:, 3] | found[:, 5]).nonzero()[0].tolist():
        data, (components, exif, exif_end, icc) = files[row], found[row, 2:].tolist()
        try:
            is_turned = exif and _orientation(data[exif:exif_end]) != 1
            if is_turned or (icc and to_srgb(_jpeg_profile(data, icc), components)):
                found[row] = 0
        except IndexError:  # `read_header` will name the damage.
            found[row] = 0
    return found[:, :2]


def png_chunks(data: bytes) -> Iterator[tuple[bytes, int, int]]:
    """Yields each chunk's name, and where its content starts and ends. Raises `struct.error` if the file ends early."""
    at, name = 8, b""
    while name != b"IEND":
        length, name = struct.unpack_from(">I4s", data, at)
        yield name, at + 8, at + 8 + length
        at += length + 12


def _exif_tags(data: bytes) -> dict[int, int]:
    order = "<" if data.startswith(b"II") else ">"
    (start,) = struct.unpack_from(order + "I", data, 4)
    (count,) = struct.unpack_from(order + "H", data, start)
    entries = struct.iter_unpack(order + "HH4x4s", data[start + 2 : start + 2 + 12 * count])
    return {tag: struct.unpack_from(order + ("H" if kind == 3 else "I"), value)[0] for tag, kind, value in entries}


def _orientation(exif: bytes) -> int:
    try:
        orientation = _exif_tags(exif.removeprefix(b"Exif\0\0")).get(ORIENTATION_TAG, 1)
    except struct.error:  # damaged metadata is common, and says nothing about the pixels
        return 1
    return orientation if 1 <= orientation <= 8 else 1


def _jpeg(data: bytes) -> tuple[Any, ...]:
    state, height, width, components, height_at, end, exif, exif_end, icc = _walk_jpeg(np.frombuffer(data, np.uint8))
    if state != _VALID:
        raise DataError("is a truncated JPEG file" if state == _TRUNCATED else "is a corrupt JPEG file")
    orientation, profile = _orientation(data[exif:exif_end]) if exif else 1, _jpeg_profile(data, icc) if icc else b""
    return height, width, orientation, profile, 3, False, components, height_at, end


def _jpeg_profile(data: bytes, at: int) -> bytes:
    """Joins the numbered parts of a profile, from the segments between `at` and the first scan."""
    parts = {}
    while data[at] == 0xFF and data[at + 1] not in (0xD9, 0xDA):
        end = at + 1 if data[at + 1] == 0xFF else at + 2 + int.from_bytes(data[at + 2 : at + 4])
        if data[at + 1] == 0xE2 and data.startswith(_ICC_SEGMENT, at + 4):
            parts[data[at + 16]] = data[at + 18 : end]
        at = end
    return b"".join(parts[number] for number in sorted(parts))


@njit(cache=True)
def _word(data: np.ndarray, at: int) -> int:
    return np.int64(data[at]) * 256 + np.int64(data[at + 1])  # type: ignore[return-value]


@njit(cache=True)
def _next_marker(data: np.ndarray, at: int) -> int:
    """Returns the offset of the next marker, or the length. It skips stuffed zeros, restarts and fill bytes."""
    while at + 1 < len(data):
        # A block with no 0xFF pair is passed in one vectorised sweep; compressed data is nearly all such blocks.
        block = data[at : at + 257]
        found = False
        for i in range(len(block) - 1):
            found |= (block[i] == 0xFF) & (block[i + 1] != 0)
        if found:
            for i in range(len(block) - 1):
                if block[i] == 0xFF and block[i + 1] != 0 and block[i + 1] != 0xFF and not 0xD0 <= block[i + 1] <= 0xD7:
                    return at + i
        at += 256
    return len(data)


@njit(cache=True)
def _walk_jpeg(data: np.ndarray) -> tuple[int, ...]:
    """Checks every marker to the end of the image, because decoders silently fill a damaged part with grey.

    Returns its state, the numbers of a `Header`, the bounds of its EXIF data, and where its profile starts.
    """
    height = width = components = height_at = exif = exif_end = icc = scans = 0
    progressive = restarts = False
    at = _next_marker(data, 2)
    while at + 1 < len(data):
        marker = data[at + 1]
        if marker == 0xD9:
            height_at = height_at if scans == 1 and not restarts and not progressive else 0
            return (_VALID if scans else _CORRUPT), height, width, components, height_at, at, exif, exif_end, icc
        if at + 3 >= len(data):
            break
        end = at + 2 + _word(data, at + 2)
        if end > len(data):
            break
        is_frame = 0xC0 <= marker <= 0xCF and marker != 0xC4 and marker != 0xC8 and marker != 0xCC
        if marker < 0xC0 or marker == 0xD8 or (is_frame and (components > 0 or end < at + 10)):
            return _CORRUPT, 0, 0, 0, 0, 0, 0, 0, 0
        if is_frame:
            height, width, height_at = _word(data, at + 5), _word(data, at + 7), at + 5 if marker == 0xC0 else 0
            components, progressive = _word(data, at + 8) & 0xFF, marker & 3 == 2
        elif marker == 0xDD:
            restarts = True
        elif marker == 0xDA:
            scans += 1
        elif marker == 0xE1 and exif == 0 and end > at + 10 and data[at + 4] == 0x45 and data[at + 5] == 0x78:  # "Ex"
            exif, exif_end = at + 4, end
        elif marker == 0xE2 and icc == 0 and end > at + 18 and data[at + 4] == 0x49 and data[at + 5] == 0x43:  # "IC"
            icc = at
        at = _next_marker(data, end)
        if scans and not progressive and marker != 0xDA and at > end + 8:  # a segment in the middle of compressed data
            return _CORRUPT, 0, 0, 0, 0, 0, 0, 0, 0
    return _TRUNCATED, 0, 0, 0, 0, 0, 0, 0, 0


@intrinsic
def _byte_pointer(typing_context: Any, address: Any) -> Any:
    kind = types.CPointer(types.uint8)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.inttoptr(values[0], context.get_value_type(kind))

    return kind(types.intp), generate


@njit(cache=True, nogil=True)
def _walk_jpegs(addresses: np.ndarray, lengths: np.ndarray, limit: int) -> np.ndarray:
    """Returns for each whole grey or colour JPEG its size, its components, and where its metadata is; or else zeros."""
    found = np.zeros((len(lengths), 6), np.int64)
    for row in range(len(lengths)):
        data = carray(_byte_pointer(addresses[row]), lengths[row])
        if len(data) > 3 and data[0] == 0xFF and data[1] == 0xD8 and data[2] == 0xFF:
            state, height, width, components, _, _, exif, exif_end, icc = _walk_jpeg(data)
            if state == _VALID and 0 < height * width <= limit and components in (1, 3):
                for column, number in enumerate((height, width, components, exif, exif_end, icc)):
                    found[row, column] = number
    return found


def _png(data: bytes) -> tuple[Any, ...]:
    width, height = struct.unpack_from(">II", data, 16)
    chunks = {name: data[start:end] for name, start, end in png_chunks(data) if name in (b"eXIf", b"iCCP")}
    orientation = _orientation(chunks[b"eXIf"]) if b"eXIf" in chunks else 1
    return height, width, orientation, _png_profile(chunks[b"iCCP"]) if b"iCCP" in chunks else b""


@functools.lru_cache(maxsize=8)
def _png_profile(chunk: bytes) -> bytes:
    """Unpacks an iCCP chunk, which holds a name, a zero, the compression method and the compressed profile."""
    try:
        return zlib.decompressobj().decompress(chunk.partition(b"\0")[2][1:], _LARGEST_PROFILE)
    except zlib.error:
        return b""


def _webp(data: bytes) -> tuple[Any, ...]:
    chunks, at = {}, 12
    while at < min(len(data), 8 + int.from_bytes(data[4:8], "little")):
        name, length = struct.unpack_from("<4sI", data, at)
        chunks[name] = at + 8, at + 8 + length
        at += 8 + length + length % 2
    if data[12:16] == b"VP8X":
        width, height = (1 + int.from_bytes(data[start : start + 3], "little") for start in (24, 27))
    elif data[12:16] == b"VP8L":
        (bits,) = struct.unpack_from("<I", data, 21)
        width, height = 1 + (bits & 0x3FFF), 1 + (bits >> 14 & 0x3FFF)
    else:
        width, height = (side & 0x3FFF for side in struct.unpack_from("<HH", data, 26))
    exif, profile = (data[slice(*chunks.get(name, (0, 0)))] for name in (b"EXIF", b"ICCP"))
    return height, width, _orientation(exif), profile


def _bmp(data: bytes) -> tuple[int, ...]:
    width, height = struct.unpack_from("<HH" if data[14] == 12 else "<ii", data, 18)
    return abs(height), width


_READERS: dict[str, Callable[[bytes], tuple[Any, ...]]] = {
    "jpg": _jpeg,
    "png": _png,
    "webp": _webp,
    "bmp": _bmp,
    "tiff": tiff.describe,
    "ppm": describe_pnm,
    **{kind: functools.partial(describe_with_pillow, format=kind) for kind in ("gif", "avif", "heic")},
}
"""Each gives the fields of a `Header` after the first, as far as its format has them."""
