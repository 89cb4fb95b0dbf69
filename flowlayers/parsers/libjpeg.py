"""Decodes only a region of a JPEG, through the libjpeg-turbo that Pillow is linked to, without the GIL.

The pixels are those of a full decode. A file that draws any error or warning is left to the other decoders, so the
library changes the speed and nothing else. Where `huffman.py` can decode the region's coefficients, libjpeg is given
those through its interface for transcoding, and does only the inverse DCT, the upsampling and the colours.

libjpeg requires that its error handler does not return. The handler therefore jumps back to a `setjmp` in the kernel,
which is why the kernels count no references.
"""

import ctypes
import functools
import platform
import sys
import threading
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import cfunc, config, njit, types
from numba.core import cgutils
from numba.extending import intrinsic, register_jitable

from flowlayers.parsers import huffman

_FUNCTIONS = (
    *("std_error", "CreateDecompress", "mem_src", "read_header", "start_decompress", "destroy_decompress"),
    *("crop_scanline", "skip_scanlines", "read_scanlines", "consume_input", "read_coefficients", "start_output"),
)
_STD_ERROR, _CREATE, _SOURCE, _HEADER, _START, _DESTROY = range(6)
_CROP, _SKIP, _READ, _CONSUME, _COEFFICIENTS, _START_OUTPUT = range(6, 12)
_ON_ERROR, _ON_MESSAGE, _READ_REGION, _VERSION, _STRUCT_BYTES = range(12, 17)
"""A library's table holds the addresses of the functions, and then these."""
_INTERFACES = ((62, 632), (80, 656))
"""Each version of libjpeg's interface, with the size of its jpeg_decompress_struct. The library checks both."""
_PLATFORMS = (("linux", "x86_64"), ("linux", "aarch64"), ("darwin", "x86_64"), ("darwin", "arm64"))
"""Where `_setjmp` takes only a buffer that fits ours, `_longjmp` unwinds nothing, and a register holds any integer."""

# What is used of jpeglib.h, on which all versions agree. Fields are counted in 32-bit words, and pointers in pointers.
_COMPONENTS, _COLOR_SPACE, _SCALE_DENOMINATOR, _BUFFERED_IMAGE, _OUTPUT_WIDTH, _OUTPUT_HEIGHT = 14, 16, 18, 22, 34, 35
_ERRORS, _MEMORY, _MISSING_BITS = 0, 1, 24
_ERROR_EXIT, _EMIT_MESSAGE, _ACCESS_BLOCK_ARRAY = 0, 1, 8
_GREY, _RGB = 1, 2
_SUSPENDED, _REACHED_END = 0, 2
_BLOCK_BYTES = 128
_SMOOTHED_COEFFICIENTS = 10

# A decoder's state holds that struct and then these, at offsets in bytes.
_ERROR_MANAGER, _JUMP_BUFFER, _EXPECTS_WARNING, _CROP_ARGUMENTS, _ROW_POINTERS = 1024, 1536, 2560, 2568, 2576
_ROWS_AT_ONCE = 32
_STATE_BYTES = _ROW_POINTERS + 8 * _ROWS_AT_ONCE
_MARGIN = 4  # chroma is interpolated from neighbours, which a region's outermost columns lack
_SPARE_COLUMNS = 2 * (_MARGIN + 32)  # libjpeg writes whole MCUs, of up to 32 columns
_SHORTEST_FOR_HUFFMAN = 8000  # For a shorter file, building the tables of `huffman.py` costs more than they save.

_longjmp = types.ExternalFunction("_longjmp", types.void(types.intp, types.intc))
_memcpy = types.ExternalFunction("memcpy", types.intp(types.intp, types.intp, types.intp))
_local, _lock = threading.local(), threading.Lock()
_helper = register_jitable(_nrt=False)


class Regions(NamedTuple):
    """Decoded boxes. Each of their rows is followed by some spare pixels."""

    memory: np.ndarray
    boxes: np.ndarray
    """For each, its start in `memory` (-1 for an unusual file), the bytes from row to row, its height and its width."""
    channels: int

    def pixels(self, number: int) -> np.ndarray | None:
        """Returns one box as (H, W, C), or None if it was not decoded."""
        start, pitch, height, width = self.boxes[number].tolist()
        if start < 0:
            return None
        return np.ndarray((height, width, self.channels), np.uint8, self.memory, start, (pitch, self.channels, 1))


class Decoder:
    """Decodes files for one thread."""

    def __init__(self, table: np.ndarray) -> None:
        workspace = np.empty(1, huffman.WORKSPACE)
        region = (workspace[name][0] for name in ("stream", "coefficients", "layout"))
        self._arrays = table, np.zeros(_STATE_BYTES // 8, np.int64), *region

    def decode(self, jobs: np.ndarray, channels: int) -> Regions:
        """Decodes a box for each job, in one call without the GIL.

        A job is a row of a file's address and length, a reduction of 1, 2, 4 or 8, and the top, left, height and width
        of a box in the image so reduced.
        """
        memory = np.empty(int(jobs[:, 5] @ (jobs[:, 6] + _SPARE_COLUMNS)) * channels, np.uint8)
        boxes = np.empty((len(jobs), 4), np.int64)
        _decode_all(*self._arrays, _SHORTEST_FOR_HUFFMAN, jobs, channels, memory, boxes)
        return Regions(memory, boxes, channels)


def decoder() -> Decoder | None:
    """Returns this thread's decoder, or None off `_PLATFORMS` or if Pillow has no shared libjpeg-turbo 3."""
    if not hasattr(_local, "decoder"):
        with _lock:  # so that only one thread compiles
            table = _table()
        _local.decoder = None if table is None else Decoder(table)
    return _local.decoder


@functools.cache
def _table() -> np.ndarray | None:
    from PIL import _imaging

    version = getattr(_imaging, "libjpeg_turbo_version", None) or "0"
    is_known = (sys.platform, platform.machine()) in _PLATFORMS and ctypes.sizeof(ctypes.c_void_p) == 8
    if not is_known or not version.startswith("3.") or config.DISABLE_JIT:
        return None
    try:
        library = ctypes.CDLL(_imaging.__file__)  # A search for a symbol goes on into the libraries that it needs.
        functions = [ctypes.cast(library[f"jpeg_{name}"], ctypes.c_void_p).value for name in _FUNCTIONS]
        _ = library["jpeg12_read_scanlines"]  # `version` is that of Pillow's build. A library older than 3 lacks this.
    except (OSError, AttributeError):
        return None
    for interface in _INTERFACES:
        table = np.array([*functions, *(each.address for each in _callbacks()), *interface], np.intp)
        if _accepts(table, np.zeros(_STATE_BYTES // 8, np.int64)):
            return table
    return None


@functools.cache
def _callbacks() -> tuple[Any, ...]:
    on_error = cfunc(types.void(types.intp), cache=True)(_give_up)
    return on_error, cfunc(types.void(types.intp, types.intc), cache=True)(_on_message), huffman.region_reader()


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
    """Calls the C function at `address` with a tuple of integers, and returns the whole register of its result."""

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
def _call_for_int(address: int, arguments: tuple[int, ...]) -> Any:
    return np.int32(_call(address, arguments))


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
def _read_rows(library: np.ndarray, state: int, out: int, pitch: int, height: int) -> None:
    """Reads the next `height` rows into `out`, `pitch` bytes apart."""
    rows, done = _pointer(state + _ROW_POINTERS, np.intp), 0
    while done < height:
        wanted = min(height - done, _ROWS_AT_ONCE)
        for row in range(wanted):
            rows[row] = out + (done + row) * pitch
        count = _call_for_int(library[_READ], (state, state + _ROW_POINTERS, wanted))
        if count == 0:
            _give_up(state)
        done += count


@_helper
def _is_smoothed(memory: np.ndarray, components: int) -> bool:
    """Returns whether a progressive file's scans leave out bits that libjpeg estimates from the neighbouring blocks.

    The estimates at the edge of a region are not those of a full decode.
    """
    if memory[_MISSING_BITS]:
        missing = _pointer(memory[_MISSING_BITS], np.int32)
        for component in range(components):
            for coefficient in range(1, _SMOOTHED_COEFFICIENTS):
                if missing[64 * component + coefficient]:
                    return True
    return False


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
def _decode_all(
    library: np.ndarray,
    memory: np.ndarray,
    stream: np.ndarray,
    coefficients: np.ndarray,
    layout: np.ndarray,
    shortest: int,
    jobs: np.ndarray,
    channels: int,
    out: np.ndarray,
    boxes: np.ndarray,
) -> None:
    """Decodes each job's rows into the next part of `out`, and describes them in `boxes`, as `Regions` has it."""
    used, workspace = 0, np.intp(stream.ctypes.data)
    for number in range(len(jobs)):
        data, length, reduction, top, left, height, width = jobs[number]
        shape = height, width + _SPARE_COLUMNS, channels
        target = np.intp(out.ctypes.data) + used, shape
        arguments = data, length, reduction, top, left, height, width, workspace
        if length >= shortest and _call(library[_READ_REGION], arguments):
            column = _from_coefficients(library, memory, reduction, target, stream, coefficients, layout)
        else:
            column = _from_file(library, memory, reduction, target, data, length, top, left, width)
        box = boxes[number]
        box[0], box[1], box[2], box[3] = (
            -1 if column < 0 else used + column * channels,
            shape[1] * channels,
            height,
            width,
        )
        used += shape[0] * shape[1] * shape[2]


@_helper
def _from_file(
    library: np.ndarray,
    memory: np.ndarray,
    reduction: int,
    target: tuple[int, tuple[int, int, int]],
    data: int,
    length: int,
    top: int,
    left: int,
    width: int,
) -> int:
    """Decodes a box into wider rows, whose address and shape are `target`. Returns its first column there, or -1."""
    out, (height, room, channels) = target
    state = _install_handlers(library, memory)
    if _setjmp(state + _JUMP_BUFFER):
        _call(library[_DESTROY], (state,))
        return -1
    fields, crop = _open(library, state, data, length, reduction, channels), _pointer(state + _CROP_ARGUMENTS, np.int32)
    _call(library[_START], (state,))
    if top + height > fields[_OUTPUT_HEIGHT] or left + width > fields[_OUTPUT_WIDTH]:
        _give_up(state)
    if _is_smoothed(memory, fields[_COMPONENTS]):
        _give_up(state)
    crop[0] = max(left - _MARGIN, 0)
    crop[1] = min(left + width + _MARGIN, fields[_OUTPUT_WIDTH]) - crop[0]
    _call(library[_CROP], (state, state + _CROP_ARGUMENTS, state + _CROP_ARGUMENTS + 4))  # It widens to whole MCUs.
    if fields[_OUTPUT_WIDTH] > room or _call_for_int(library[_SKIP], (state, top)) != top:
        _give_up(state)
    _read_rows(library, state, out, room * channels, height)
    _call(library[_DESTROY], (state,))
    return left - crop[0]


@_helper
def _from_coefficients(
    library: np.ndarray,
    memory: np.ndarray,
    reduction: int,
    target: tuple[int, tuple[int, int, int]],
    stream: np.ndarray,
    coefficients: np.ndarray,
    layout: np.ndarray,
) -> int:
    """Does what `_from_file` does, from the result in a `huffman.WORKSPACE`."""
    out, (height, room, channels) = target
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
        status = _call_for_int(library[_CONSUME], (state,))
        if status == _SUSPENDED or fields[_OUTPUT_WIDTH] > room:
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
    _read_rows(library, state, out, room * channels, height)
    _call(library[_DESTROY], (state,))
    return left
