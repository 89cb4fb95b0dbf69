"""Decodes only a region of a JPEG, through libturbojpeg 3 where that is installed.

The pixels are those of a full decode, so the library changes the speed and nothing else.
"""

import ctypes
import ctypes.util
import functools
import os
import sys
import threading
import weakref
from pathlib import Path

import numpy as np

from flowlayers.errors import DataError, SettingError

_DECOMPRESS, _RGB, _GREY, _STOP_ON_WARNING, _SUBSAMPLING, _PROGRESSIVE = 1, 0, 6, 0, 4, 12
_BLOCK_WIDTHS = {0: 8, 1: 16, 2: 16, 3: 8, 4: 8, 5: 32, 6: 8}
"""By subsampling. A region must start on a block's edge."""
_MARGIN = 4  # chroma is interpolated from neighbours, which a region's outermost columns lack
_LOST_PIXELS = (b"remature end", b"bad Huffman", b"bad arithmetic", b"instead of RST")


class _Region(ctypes.Structure):
    _fields_ = (("x", ctypes.c_int), ("y", ctypes.c_int), ("w", ctypes.c_int), ("h", ctypes.c_int))


class _Fraction(ctypes.Structure):
    _fields_ = (("numerator", ctypes.c_int), ("denominator", ctypes.c_int))


class Library:
    """libturbojpeg, with one decompressor for each thread. Only the long call gives up the GIL."""

    def __init__(self, path: str) -> None:
        pointer, size, number = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
        self._with_gil, self._without_gil = ctypes.PyDLL(path), ctypes.CDLL(path)
        for function, result, arguments in (
            (self._with_gil.tj3Init, pointer, [number]),
            (self._with_gil.tj3Destroy, None, [pointer]),
            (self._with_gil.tj3Set, number, [pointer, number, number]),
            (self._with_gil.tj3Get, number, [pointer, number]),
            (self._with_gil.tj3GetErrorStr, ctypes.c_char_p, [pointer]),
            (self._with_gil.tj3DecompressHeader, number, [pointer, ctypes.c_char_p, size]),
            (self._with_gil.tj3SetScalingFactor, number, [pointer, _Fraction]),
            (self._with_gil.tj3SetCroppingRegion, number, [pointer, _Region]),
            (self._without_gil.tj3Decompress8, number, [pointer, ctypes.c_char_p, size, pointer, number, number]),
        ):
            function.restype, function.argtypes = result, arguments  # type: ignore[assignment]
        self._local = threading.local()

    def decode(
        self, data: bytes, reduction: int, grey: bool, box: tuple[int, int, int, int], full_width: int
    ) -> np.ndarray | None:
        """Decodes the (top, left, height, width) `box` of the image at 1/`reduction` size, `full_width` wide.

        Returns None for a file that is unusual in any way, and raises `DataError` if pixels are missing from it.
        """
        library, handle = self._with_gil, self._handle()
        top, left, height, width = box
        failed = library.tj3DecompressHeader(handle, data, len(data))
        if not failed and (block := _BLOCK_WIDTHS.get(library.tj3Get(handle, _SUBSAMPLING))):
            block //= reduction
            first, last = max(left - _MARGIN, 0) // block * block, min(left + width + _MARGIN, full_width)
            if library.tj3Get(handle, _PROGRESSIVE):  # Missing scans are estimated from the blocks to either side.
                first, last = 0, full_width
            out = np.empty((height, last - first, 1 if grey else 3), np.uint8)
            pixel_format = _GREY if grey else _RGB
            if not (
                library.tj3SetScalingFactor(handle, _Fraction(1, reduction))
                or library.tj3SetCroppingRegion(handle, _Region(first, top, last - first, height))
                or self._without_gil.tj3Decompress8(handle, data, len(data), out.ctypes.data, 0, pixel_format)
            ):
                return out[:, left - first : left - first + width]
        message = library.tj3GetErrorStr(handle)
        del self._local.decompressor  # after a failure it may be in the middle of an image
        if any(sign in message for sign in _LOST_PIXELS):
            raise DataError(f"is a corrupt JPEG file ({message.decode()})")
        return None

    def _handle(self) -> int:
        if not hasattr(self._local, "decompressor"):
            self._local.decompressor = decompressor = ctypes.c_void_p(self._with_gil.tj3Init(_DECOMPRESS))
            weakref.finalize(decompressor, self._with_gil.tj3Destroy, decompressor.value).atexit = False
            self._with_gil.tj3Set(decompressor, _STOP_ON_WARNING, 1)
        return int(self._local.decompressor.value)


def library() -> Library | None:
    """Returns the library that $FLOWLAYERS_TURBOJPEG names, or else an installed one. "off" gives None."""
    return _load(os.environ.get("FLOWLAYERS_TURBOJPEG", ""))


@functools.cache
def _load(choice: str) -> Library | None:
    if choice == "off":
        return None
    nearby = [*Path(sys.prefix, "lib").glob("libturbojpeg.*[0b]"), *Path("/opt/libjpeg-turbo").glob("lib*/libturbo*.0")]
    for path in [choice] if choice else filter(None, [*nearby, ctypes.util.find_library("turbojpeg")]):
        try:
            return Library(str(path))
        except (OSError, AttributeError) as error:  # version 2 lacks the tj3 functions
            if choice:
                raise SettingError(
                    f"FLOWLAYERS_TURBOJPEG must be 'off' or the path of libturbojpeg 3: {error}"
                ) from None
    return None
