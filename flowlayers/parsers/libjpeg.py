"""Decodes only a region of a JPEG, through the libjpeg-turbo that Pillow is linked to, in one call without the GIL.

The pixels are those of a full decode. A file that draws any error or warning is left to the other decoders, so the
library changes the speed and nothing else.

libjpeg requires that its error handler does not return. The handler therefore jumps back to a `setjmp` in the kernel,
which is why the kernel holds no array that Numba would have to free.
"""

import ctypes
import functools
from typing import Any

import numpy as np
from llvmlite import ir
from numba import cfunc, njit, types
from numba.core import cgutils
from numba.extending import intrinsic

_FUNCTIONS = (
    *("std_error", "CreateDecompress", "mem_src", "read_header", "start_decompress"),
    *("crop_scanline", "skip_scanlines", "read_scanlines", "destroy_decompress"),
)
_STD_ERROR, _CREATE, _SOURCE, _HEADER, _START, _CROP, _SKIP, _READ, _DESTROY = range(len(_FUNCTIONS))
_ON_ERROR, _ON_MESSAGE, _VERSION, _STRUCT_BYTES = range(len(_FUNCTIONS), len(_FUNCTIONS) + 4)
"""A library's table holds the addresses of the functions, and then these."""
_INTERFACES = ((62, 632), (80, 656))
"""Each version of libjpeg's interface, with the size of its jpeg_decompress_struct. The library checks both."""

# The fields of jpeg_decompress_struct that are used, as indices of 32-bit words. All versions agree on them.
_COLOR_SPACE, _SCALE_DENOMINATOR, _OUTPUT_WIDTH, _OUTPUT_HEIGHT = 16, 18, 34, 35
_GREY, _RGB = 1, 2

# A decoder's state holds that struct and then these, at offsets in bytes.
_ERROR_MANAGER, _JUMP_BUFFER, _CROP_ARGUMENTS, _ROW_POINTERS, _STATE_BYTES = 1024, 1536, 2560, 2568, 3072
_ROWS_AT_ONCE = 32
_MARGIN = 4  # chroma is interpolated from neighbours, which a region's outermost columns lack
_WIDEST_BLOCK = 32

_longjmp = types.ExternalFunction("_longjmp", types.void(types.intp, types.intc))


@intrinsic
def _setjmp(typing_context: Any, buffer: Any) -> Any:
    """Calls C's `_setjmp`, and tells the compiler that it may return twice."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kind = ir.FunctionType(ir.IntType(32), [ir.IntType(64)])
        function = cgutils.get_or_insert_function(builder.module, kind, "_setjmp")
        function.attributes.add("returns_twice")
        return builder.call(function, arguments)

    return types.intc(types.intp), generate


@intrinsic
def _call(typing_context: Any, address: Any, arguments: Any) -> Any:
    """Calls the C function at `address` with a tuple of integers and addresses, and returns its result as an int."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        given = zip(cgutils.unpack_tuple(builder, values[1]), arguments, strict=True)
        words = [context.cast(builder, value, kind, types.intp) for value, kind in given]
        function = ir.FunctionType(ir.IntType(32), [ir.IntType(64)] * len(words))
        return builder.call(builder.inttoptr(values[0], function.as_pointer()), words)

    return types.intc(types.intp, arguments), generate


@intrinsic
def _pointer(typing_context: Any, address: Any, dtype: Any) -> Any:
    """Returns `address` as a pointer to numbers of `dtype`, which can be indexed."""
    kind = types.CPointer(dtype.instance_type)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.inttoptr(values[0], context.get_value_type(kind))

    return kind(types.intp, dtype), generate


def _on_error(state: int) -> None:
    _longjmp(state + _JUMP_BUFFER, np.intc(1))


def _on_message(state: int, level: int) -> None:
    if level < 0:  # a warning; the other levels are traces
        _longjmp(state + _JUMP_BUFFER, np.intc(1))


@njit(cache=True, inline="always")
def _install_handlers(library: Any, state: int) -> None:
    struct, errors = _pointer(state, np.intp), _pointer(state + _ERROR_MANAGER, np.intp)
    _call(library[_STD_ERROR], (state + _ERROR_MANAGER,))
    struct[0], errors[0], errors[1] = state + _ERROR_MANAGER, library[_ON_ERROR], library[_ON_MESSAGE]


@njit(cache=True, inline="always")
def _read_region(
    library: Any, state: int, reduction: int, channels: int, box: tuple[int, int, int, int], out: int, pitch: int
) -> int:
    top, left, height, width = box
    fields = _pointer(state, np.int32)
    _call(library[_HEADER], (state, 1))
    fields[_COLOR_SPACE], fields[_SCALE_DENOMINATOR] = _GREY if channels == 1 else _RGB, reduction
    _call(library[_START], (state,))
    if top + height > fields[_OUTPUT_HEIGHT] or left + width > fields[_OUTPUT_WIDTH]:
        return -1
    crop = _pointer(state + _CROP_ARGUMENTS, np.int32)
    crop[0] = max(left - _MARGIN, 0)
    crop[1] = min(left + width + _MARGIN, fields[_OUTPUT_WIDTH]) - crop[0]
    _call(library[_CROP], (state, state + _CROP_ARGUMENTS, state + _CROP_ARGUMENTS + 4))  # It widens to whole blocks.
    if fields[_OUTPUT_WIDTH] * channels > pitch or (top > 0 and _call(library[_SKIP], (state, top)) != top):
        return -1
    rows, done = _pointer(state + _ROW_POINTERS, np.intp), 0
    while done < height:
        wanted = min(height - done, _ROWS_AT_ONCE)
        for row in range(wanted):
            rows[row] = out + (done + row) * pitch
        count = _call(library[_READ], (state, state + _ROW_POINTERS, wanted))
        if count == 0:
            return -1
        done += count
    return left - crop[0]


@njit(cache=True, nogil=True)
def _decode(
    table: int,
    state: int,
    data: int,
    length: int,
    reduction: int,
    channels: int,
    top: int,
    left: int,
    height: int,
    width: int,
    out: int,
    pitch: int,
) -> int:
    """Decodes a box into rows of `pitch` bytes at `out`. Returns the column at which it starts in them, or -1."""
    library = _pointer(table, np.intp)
    _install_handlers(library, state)
    if _setjmp(state + _JUMP_BUFFER):
        _call(library[_DESTROY], (state,))
        return -1
    # Each file gets a new decompressor, since an old one would lend its tables to a file that lacks them.
    _call(library[_CREATE], (state, library[_VERSION], library[_STRUCT_BYTES]))
    _call(library[_SOURCE], (state, data, length))
    column = _read_region(library, state, reduction, channels, (top, left, height, width), out, pitch)
    _call(library[_DESTROY], (state,))
    return column


@njit(cache=True)
def _accepts(table: int, state: int) -> bool:
    """Returns whether the library has the version and the size of struct that `table` states."""
    library = _pointer(table, np.intp)
    _install_handlers(library, state)
    if _setjmp(state + _JUMP_BUFFER):
        return False
    _call(library[_CREATE], (state, library[_VERSION], library[_STRUCT_BYTES]))
    _call(library[_DESTROY], (state,))
    return True


class Decoder:
    """Decodes one file at a time, on one thread, into memory that the next file reuses."""

    def __init__(self, table: np.ndarray) -> None:
        self._table, self._state = table, np.zeros(_STATE_BYTES // 8, np.int64)
        self._addresses = table.ctypes.data, self._state.ctypes.data
        self._pixels, self._pixels_at = np.empty(0, np.uint8), 0

    def decode(
        self, address: int, length: int, reduction: int, channels: int, top: int, left: int, height: int, width: int
    ) -> np.ndarray | None:
        """Returns a box of the file at `address`, at 1/`reduction` size, or None if the file is unusual in any way."""
        pitch = (width + 2 * _MARGIN + _WIDEST_BLOCK) * channels
        if height * pitch > len(self._pixels):
            self._pixels = np.empty(height * pitch, np.uint8)
            self._pixels_at = self._pixels.ctypes.data
        table, state = self._addresses
        column = _decode(
            table, state, address, length, reduction, channels, top, left, height, width, self._pixels_at, pitch
        )
        if column < 0:
            return None
        return np.ndarray((height, width, channels), np.uint8, self._pixels, column * channels, (pitch, channels, 1))


def decoder() -> Decoder | None:
    """Returns a new decoder, or None if Pillow was not built with a shared libjpeg-turbo 3, as its wheels are."""
    table = _table()
    return None if table is None else Decoder(table)


@functools.cache
def _table() -> np.ndarray | None:
    from PIL import _imaging

    version = getattr(_imaging, "libjpeg_turbo_version", None) or "0"
    if int(version.partition(".")[0]) < 3 or ctypes.sizeof(ctypes.c_void_p) != 8:
        return None
    try:
        library = ctypes.CDLL(_imaging.__file__)  # A search for a symbol goes on into the libraries that it needs.
        functions = [ctypes.cast(library[f"jpeg_{name}"], ctypes.c_void_p).value for name in _FUNCTIONS]
    except (OSError, AttributeError):
        return None
    state = np.zeros(_STATE_BYTES // 8, np.int64)
    for interface in _INTERFACES:
        table = np.array([*functions, *(handler.address for handler in _handlers()), *interface], np.intp)
        if _accepts(table.ctypes.data, state.ctypes.data):
            return table
    return None


@functools.cache
def _handlers() -> tuple[Any, Any]:
    on_error = cfunc(types.void(types.intp), cache=True)(_on_error)
    return on_error, cfunc(types.void(types.intp, types.intc), cache=True)(_on_message)
