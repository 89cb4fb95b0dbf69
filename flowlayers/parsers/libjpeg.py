"""Decodes only a region of a JPEG, through the libjpeg-turbo that Pillow is linked to, without the GIL.

The pixels are those of a full decode. A file that draws any error or warning is left to the other decoders, so the
library changes the speed and nothing else. Where `huffman.py` can decode the region's coefficients, libjpeg is given
those through its interface for transcoding, and does only the inverse DCT, the upsampling and the colours.

libjpeg requires that its error handler does not return. The handler therefore jumps back to a `setjmp` in the kernel,
which is why the kernels count no references.
"""

import ctypes
import functools
from typing import Any

import numpy as np
from llvmlite import ir
from numba import cfunc, njit, types
from numba.core import cgutils
from numba.extending import intrinsic, register_jitable

from flowlayers.parsers.huffman import Region

_FUNCTIONS = (
    *("std_error", "CreateDecompress", "mem_src", "read_header", "start_decompress", "destroy_decompress"),
    *("crop_scanline", "skip_scanlines", "read_scanlines", "consume_input", "read_coefficients", "start_output"),
)
_STD_ERROR, _CREATE, _SOURCE, _HEADER, _START, _DESTROY = range(6)
_CROP, _SKIP, _READ, _CONSUME, _COEFFICIENTS, _START_OUTPUT = range(6, 12)
_ON_ERROR, _ON_MESSAGE, _VERSION, _STRUCT_BYTES = range(12, 16)
"""A library's table holds the addresses of the functions, and then these."""
_INTERFACES = ((62, 632), (80, 656))
"""Each version of libjpeg's interface, with the size of its jpeg_decompress_struct. The library checks both."""

# What is used of jpeglib.h, on which all versions agree. Fields are counted in 32-bit words, and pointers in pointers.
_COLOR_SPACE, _SCALE_DENOMINATOR, _BUFFERED_IMAGE, _OUTPUT_WIDTH, _OUTPUT_HEIGHT = 16, 18, 22, 34, 35
_ERRORS, _MEMORY = 0, 1
_ERROR_EXIT, _EMIT_MESSAGE, _ACCESS_BLOCK_ARRAY = 0, 1, 8
_GREY, _RGB = 1, 2
_SUSPENDED, _REACHED_END = 0, 2
_BLOCK_BYTES = 128

# A decoder's state holds that struct and then these, at offsets in bytes.
_ERROR_MANAGER, _JUMP_BUFFER, _EXPECTS_WARNING, _CROP_ARGUMENTS, _ROW_POINTERS = 1024, 1536, 2560, 2568, 2576
_ROWS_AT_ONCE = 32
_STATE_BYTES = _ROW_POINTERS + 8 * _ROWS_AT_ONCE
_MARGIN = 4  # chroma is interpolated from neighbours, which a region's outermost columns lack
_WIDEST_MCU = 32

_longjmp = types.ExternalFunction("_longjmp", types.void(types.intp, types.intc))
_memcpy = types.ExternalFunction("memcpy", types.intp(types.intp, types.intp, types.intp))
_helper = register_jitable(_nrt=False)


class Decoder:
    """Decodes one file at a time, on one thread, into memory that the next file reuses."""

    def __init__(self, table: np.ndarray) -> None:
        self._table, self._state = table, np.zeros(_STATE_BYTES // 8, np.int64)
        self._region, self._pixels = Region(), np.empty(0, np.uint8)

    def decode(
        self, address: int, length: int, reduction: int, channels: int, box: tuple[int, int, int, int]
    ) -> np.ndarray | None:
        """Returns a box of the file at `address`, at 1/`reduction` size, or None if the file is unusual in any way."""
        top, left, height, width = box
        pitch = (width + 2 * (_MARGIN + _WIDEST_MCU)) * channels
        if height * pitch > len(self._pixels):
            self._pixels = np.empty(height * pitch, np.uint8)
        region, output = self._region, (self._table, self._state, reduction, channels, self._pixels, pitch, height)
        if region.read(address, length, reduction, box):
            column = _from_coefficients(*output, region.stream, region.coefficients, region.layout)
        else:
            column = _from_file(*output, address, length, top, left, width)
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
    for interface in _INTERFACES:
        table = np.array([*functions, *(handler.address for handler in _handlers()), *interface], np.intp)
        if _accepts(table, np.zeros(_STATE_BYTES // 8, np.int64)):
            return table
    return None


@functools.cache
def _handlers() -> tuple[Any, Any]:
    on_error = cfunc(types.void(types.intp), cache=True)(_give_up)
    return on_error, cfunc(types.void(types.intp, types.intc), cache=True)(_on_message)


@_helper
def _give_up(state: int) -> None:
    """Jumps back to the kernel's `setjmp`. It is also libjpeg's error handler."""
    _longjmp(state + _JUMP_BUFFER, np.intc(1))


def _on_message(state: int, level: int) -> None:
    if level < 0 and not _pointer(state + _EXPECTS_WARNING, np.intp)[0]:  # The other levels are traces.
        _give_up(state)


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
    """Calls the C function at `address` with a tuple of integers. Convert the result to np.int32 if it is an int."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        given = zip(cgutils.unpack_tuple(builder, values[1]), arguments, strict=True)
        words = [context.cast(builder, value, kind, types.intp) for value, kind in given]
        function = ir.FunctionType(ir.IntType(64), [ir.IntType(64)] * len(words))
        return builder.call(builder.inttoptr(values[0], function.as_pointer()), words)

    return types.intp(types.intp, arguments), generate


@intrinsic
def _pointer(typing_context: Any, address: Any, dtype: Any) -> Any:
    """Returns `address` as a pointer to numbers of `dtype`, which can be indexed."""
    kind = types.CPointer(dtype.instance_type)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.inttoptr(values[0], context.get_value_type(kind))

    return kind(types.intp, dtype), generate


@_helper
def _install_handlers(library: np.ndarray, memory: np.ndarray) -> Any:
    """Returns the address of the state in `memory`."""
    state = np.intp(memory.ctypes.data)
    errors = _pointer(_call(library[_STD_ERROR], (state + _ERROR_MANAGER,)), np.intp)
    errors[_ERROR_EXIT], errors[_EMIT_MESSAGE] = library[_ON_ERROR], library[_ON_MESSAGE]
    memory[_ERRORS], memory[_EXPECTS_WARNING // 8] = state + _ERROR_MANAGER, 0
    return state


@_helper
def _open(library: np.ndarray, state: int, data: int, length: int, reduction: int, channels: int) -> Any:
    """Reads a file's header with a new decompressor, since an old one would lend its tables to a file that has none."""
    _call(library[_CREATE], (state, library[_VERSION], library[_STRUCT_BYTES]))
    _call(library[_SOURCE], (state, data, length))
    _call(library[_HEADER], (state, 1))
    fields = _pointer(state, np.int32)
    fields[_COLOR_SPACE], fields[_SCALE_DENOMINATOR] = _GREY if channels == 1 else _RGB, reduction
    return fields


@_helper
def _read_rows(library: np.ndarray, state: int, out: np.ndarray, pitch: int, height: int) -> None:
    """Reads the next `height` rows into `out`, `pitch` bytes apart."""
    rows, done = _pointer(state + _ROW_POINTERS, np.intp), 0
    while done < height:
        wanted = min(height - done, _ROWS_AT_ONCE)
        for row in range(wanted):
            rows[row] = np.intp(out.ctypes.data) + (done + row) * pitch
        count = np.int32(_call(library[_READ], (state, state + _ROW_POINTERS, wanted)))
        if count == 0:
            _give_up(state)
        done += count


@njit(cache=True, _nrt=False)
def _accepts(library: np.ndarray, memory: np.ndarray) -> bool:
    """Returns whether the library has the version and the size of struct that its table states."""
    state = _install_handlers(library, memory)
    if _setjmp(state + _JUMP_BUFFER):
        return False
    _call(library[_CREATE], (state, library[_VERSION], library[_STRUCT_BYTES]))
    _call(library[_DESTROY], (state,))
    return True


@njit(cache=True, nogil=True, _nrt=False)
def _from_file(
    library: np.ndarray,
    memory: np.ndarray,
    reduction: int,
    channels: int,
    out: np.ndarray,
    pitch: int,
    height: int,
    data: int,
    length: int,
    top: int,
    left: int,
    width: int,
) -> int:
    """Decodes a box into rows of `pitch` bytes. Returns the column at which it starts in them, or -1."""
    state = _install_handlers(library, memory)
    if _setjmp(state + _JUMP_BUFFER):
        _call(library[_DESTROY], (state,))
        return -1
    fields, crop = _open(library, state, data, length, reduction, channels), _pointer(state + _CROP_ARGUMENTS, np.int32)
    _call(library[_START], (state,))
    if top + height > fields[_OUTPUT_HEIGHT] or left + width > fields[_OUTPUT_WIDTH]:
        _give_up(state)
    crop[0] = max(left - _MARGIN, 0)
    crop[1] = min(left + width + _MARGIN, fields[_OUTPUT_WIDTH]) - crop[0]
    _call(library[_CROP], (state, state + _CROP_ARGUMENTS, state + _CROP_ARGUMENTS + 4))  # It widens to whole MCUs.
    if fields[_OUTPUT_WIDTH] * channels > pitch or np.int32(_call(library[_SKIP], (state, top))) != top:
        _give_up(state)
    _read_rows(library, state, out, pitch, height)
    _call(library[_DESTROY], (state,))
    return left - crop[0]


@njit(cache=True, nogil=True, _nrt=False)
def _from_coefficients(
    library: np.ndarray,
    memory: np.ndarray,
    reduction: int,
    channels: int,
    out: np.ndarray,
    pitch: int,
    height: int,
    stream: np.ndarray,
    coefficients: np.ndarray,
    layout: np.ndarray,
) -> int:
    """Does what `_from_file` does, from the arrays of a `Region`."""
    state = _install_handlers(library, memory)
    if _setjmp(state + _JUMP_BUFFER):
        _call(library[_DESTROY], (state,))
        return -1
    length, top, left, components = layout[0], layout[1], layout[2], layout[3]
    fields = _open(library, state, np.intp(stream.ctypes.data), length, reduction, channels)
    fields[_BUFFERED_IMAGE] = 1
    _call(library[_START], (state,))
    memory[_EXPECTS_WARNING // 8], status = 1, 1  # The stream has no data, so libjpeg warns and leaves the blocks at 0.
    while status != _REACHED_END:
        status = np.int32(_call(library[_CONSUME], (state,)))
        if status == _SUSPENDED or fields[_OUTPUT_WIDTH] * channels > pitch:
            _give_up(state)
    arrays = _pointer(_call(library[_COEFFICIENTS], (state,)), np.intp)
    access, source = _pointer(memory[_MEMORY], np.intp)[_ACCESS_BLOCK_ARRAY], np.intp(coefficients.ctypes.data)
    for component in range(components):
        rows, row_bytes = layout[4 + 2 * component], layout[5 + 2 * component] * _BLOCK_BYTES
        for row in range(rows):
            _memcpy(_pointer(_call(access, (state, arrays[component], row, 1, 1)), np.intp)[0], source, row_bytes)
            source += row_bytes
    _call(library[_START_OUTPUT], (state, 1))
    _read_rows(library, state, out, 0, top)  # The rows above the box all go where its first row will.
    _read_rows(library, state, out, pitch, height)
    _call(library[_DESTROY], (state,))
    return left
