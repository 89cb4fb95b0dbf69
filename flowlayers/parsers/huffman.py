"""Decodes the DCT coefficients of a region of a baseline JPEG. `libjpeg.py` turns them into pixels.

Huffman decoding takes most of the time of a detailed photo, and cannot start in the middle. But the blocks outside the
region need only be passed over, which goes several codes at a time. Section numbers are those of ITU-T T.81.

Anything unusual is declined, and left to libjpeg: other kinds of JPEG, restart markers, and any sign of damage.
"""

import functools
from typing import Any

import numpy as np
from llvmlite import ir
from numba import carray, cfunc, types, uint64
from numba.extending import intrinsic, register_jitable

_FRAME, _EXTENDED_FRAME, _TABLES, _END, _SCAN, _RESTART_INTERVAL = 0xC0, 0xC1, 0xC4, 0xD9, 0xDA, 0xDD
_MOST_BLOCKS_IN_MCU, _MOST_VALUE_BITS = 10, 11
_LONGEST_FILE, _MOST_COEFFICIENTS = 4 << 20, 4 << 20  # These bound a thread's memory. libjpeg works row by row.
_LONGEST_SIDE = 65500  # libjpeg refuses a longer one, but is shown only the size of the region.
_OVERRUN_BYTES = 4096  # The end of the data is checked only after each MCU, of at most 10 * 64 codes of 27 bits.
_MARGIN = 4  # chroma is interpolated from neighbours, which a region's outermost pixels lack

# A table has three parts. The first is indexed by the next _SHORT bits of the data. Its entries hold the bits to
# consume in byte 0, the coefficients to move on by in byte 1, and above those a mask of the value's bits. For a longer
# code the entry is 0, and the second part has it, by the next 16 bits less those of the first long code. The third part
# is for skipping. Its bytes 0 and 1 are summed over several codes, and above those is the sum of byte 1 without the
# last code, as only that one may end the block.
_SHORT, _LONG_ENTRIES = 11, 256 * 16 + 1
_FIRST_LONG_CODE = 1 << _SHORT
_LONG_PART = _FIRST_LONG_CODE + 1
_SKIPPING_PART = _LONG_PART + _LONG_ENTRIES
_END_OF_BLOCK = 64
_WHOLE_BLOCK = np.uint64(64)  # Numba compares signed with unsigned numbers as floats.

_BY_DIAGONALS = sorted(range(64), key=lambda at: (at // 8 + at % 8, at // 8 if (at // 8 + at % 8) % 2 else at % 8))
_ZIGZAG = np.array([0, *_BY_DIAGONALS, *[63] * 64], np.uint8)
"""Where in its block the k-th coefficient goes, from 1. An end of block writes 0 to the last, which is still 0 then."""

_COMPONENT, _DC_TABLE, _AC_TABLE, _OFFSET, _ROW_STEP, _COLUMN_STEP = range(6)
"""The columns that describe a block of an MCU. The last three say where it goes among the coefficients."""

_memchr = types.ExternalFunction("memchr", types.intp(types.intp, types.intc, types.intp))
_memmove = types.ExternalFunction("memmove", types.intp(types.intp, types.intp, types.intp))
_helper = register_jitable(error_model="numpy", _nrt=False)  # Counting references would cost more than decoding.


WORKSPACE = np.dtype(
    [
        ("stream", np.uint8, _LONGEST_FILE + _OVERRUN_BYTES),
        ("coefficients", np.int16, _MOST_COEFFICIENTS),
        ("layout", np.int64, 4 + 2 * 3),
        ("definitions", np.int64, 8),
        ("blocks", np.uint64, (_MOST_BLOCKS_IN_MCU, 6)),
        ("tables", np.uint32, (8, _SKIPPING_PART + (1 << _SHORT))),
    ]
)
"""The memory in which a region is read. The first three fields hold the result.

stream: starts with a JPEG of the size of the MCUs that the box needs, which has the file's header and no data.
coefficients: the blocks that belong in it, by component and then by row.
layout: the length of that JPEG, the top and the left of the box in it, its number of components, and then the rows and
    the columns of blocks of each.
"""


@functools.cache
def region_reader() -> Any:
    """Returns `_read_region` as a C function, which takes integers and then a pointer to a `WORKSPACE`.

    Another file's kernel calls it by its address, since a cached kernel would not notice a change to this file.
    """
    signature = types.intp(*[types.intp] * 7, types.voidptr)
    return cfunc(signature, cache=True, error_model="numpy")(_read_region)


@intrinsic
def _big_endian_at(typing_context: Any, address: Any) -> Any:
    """Returns the eight bytes at `address`, which need not be aligned, as one number."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.bswap(builder.load(builder.inttoptr(values[0], ir.IntType(64).as_pointer()), align=1))

    return types.uint64(types.uint64), generate


@_helper
def _byte(data: np.ndarray, at: int) -> Any:
    return np.int64(data[at])


@_helper
def _word(data: np.ndarray, at: int) -> Any:
    return _byte(data, at) * 256 + _byte(data, at + 1)


@_helper
def _read_header(data: np.ndarray, length: int, definitions: np.ndarray) -> tuple[int, int, int]:
    """Returns the offsets of the frame header, the scan header and the scan's data; or zeros.

    `definitions` gets the offset of each Huffman table: the four for DC, and then the four for AC.
    """
    at, frame = 2, 0
    for number in range(8):
        definitions[number] = 0
    while at + 4 <= length and data[at] == 0xFF:
        marker, start, end = data[at + 1], at + 4, at + 2 + _word(data, at + 2)
        if not start <= end <= length:
            break
        if _FRAME <= marker <= _EXTENDED_FRAME:
            if frame or end - start < 6 or end - start != 6 + 3 * data[start + 5] or data[start] != 8:
                break
            frame = start
        elif marker == _TABLES:
            while start + 17 <= end and data[start] & 0xEC == 0:
                definitions[(data[start] >> 4) * 4 + (data[start] & 3)], symbols = start + 1, 0
                for count in range(start + 1, start + 17):
                    symbols += data[count]
                start = start + 17 + symbols if symbols <= 256 else end + 1
            if start != end:
                break
        elif marker == _SCAN:
            if frame and end - start == 4 + 2 * data[frame + 5] and data[start] == data[frame + 5]:
                return frame, start, end
            break
        elif marker == _RESTART_INTERVAL:
            if end - start != 2 or _word(data, start):
                break
        elif not (marker == 0xDB or marker == 0xFE or 0xE0 <= marker <= 0xEF):  # quantisation, comments and metadata
            break
        at = end
    return 0, 0, 0


@_helper
def _build_table(data: np.ndarray, at: int, is_dc: bool, table: np.ndarray) -> bool:
    """Fills `table` from the 16 counts at `at` and the symbols after them (annex C). Returns whether they are valid."""
    code, symbol = 0, at + 16  # A code is written as the first 16 bits that start with it.
    table[:_SKIPPING_PART] = 0
    for length in range(1, 17):
        if length == _SHORT + 1:
            table[_FIRST_LONG_CODE] = code
        for _ in range(data[at + length - 1]):
            zeros, size, span = _byte(data, symbol) >> 4, _byte(data, symbol) & 15, 1 << (16 - length)
            if code + span > 1 << 16 or (is_dc and zeros):
                return False
            step = zeros + 1 if size or zeros == 15 else _END_OF_BLOCK
            entry = (length + size) | step << 8 | ((1 << size) - 1) << 16 if size <= _MOST_VALUE_BITS else 0
            if length <= _SHORT:
                table[code >> (16 - _SHORT) : (code + span) >> (16 - _SHORT)] = entry
            else:
                first = _LONG_PART + code - np.int64(table[_FIRST_LONG_CODE])
                table[first : first + span] = entry
            code, symbol = code + span, symbol + 1
    return True


@_helper
def _build_skipping_part(table: np.ndarray) -> None:
    """Sums the codes that each index starts with."""
    short, skipping = table[: 1 << _SHORT], table[_SKIPPING_PART:]
    for index in range(1 << _SHORT):
        bits = steps = before_last = 0
        while bits < _SHORT and steps < _END_OF_BLOCK:
            entry: Any = np.int64(short[uint64((index << bits) & ((1 << _SHORT) - 1))])
            # The code must end within the index, though its value need not.
            if entry == 0 or (1 << (bits + (entry & 0xFF))) > ((entry >> 16) + 1) << _SHORT:
                break
            bits, steps, before_last = bits + (entry & 0xFF), steps + (entry >> 8 & 0xFF), steps
        skipping[uint64(index)] = bits | steps << 8 | (before_last if bits else _END_OF_BLOCK) << 16


@_helper
def _unstuff(data: np.ndarray, at: int, length: int) -> int:
    """Drops the 0 after each 0xFF from `at` on, in place. Returns where the data then ends, or 0 at a stray marker."""
    base, end = np.int64(data.ctypes.data), at
    while at < length:
        count = _memchr(base + at, np.intc(0xFF), length - 1 - at) - (base + at)
        if count < 0:
            break
        _memmove(base + end, base + at, count + 1)
        if data[at + count + 1]:
            return end + count if data[at + count + 1] == _END else 0
        at, end = at + count + 2, end + count + 1
    return 0


@_helper
def _span(start: int, length: int, whole: int, sampling: int, reduction: int) -> tuple[int, int]:
    """Returns the MCUs along one axis that some pixels of the reduced image depend on."""
    margin, side = _MARGIN if sampling > 1 else 0, 8 * sampling
    first, last = max(start - margin, 0) * reduction, min((start + length + margin) * reduction, whole) - 1
    return first // side, last // side + 1


def _read_region(
    address: int, length: int, reduction: int, top: int, left: int, height: int, width: int, workspace: Any
) -> bool:
    """Decodes what a box needs of the file at `address`, at 1/`reduction` size. Returns whether it could."""
    memory = carray(workspace, 1, WORKSPACE)[0]
    stream, coefficients, layout = memory.stream[:], memory.coefficients[:], memory.layout
    definitions, blocks, tables = memory.definitions[:], memory.blocks[:], memory.tables[:]
    if length > _LONGEST_FILE:
        return False
    _memmove(np.int64(stream.ctypes.data), address, length)
    frame, scan, start = _read_header(stream, length, definitions)
    components = _byte(stream, frame + 5)
    if start == 0 or not 1 <= components <= 3:
        return False
    tallest = widest = count = 0
    for component in range(components):
        across, down = divmod(_byte(stream, frame + 7 + 3 * component), 16)
        if across * down == 0 or stream[scan + 1 + 2 * component] != stream[frame + 6 + 3 * component]:
            return False
        tallest, widest, count = max(tallest, down), max(widest, across), count + across * down
    full_height, full_width = _word(stream, frame + 1), _word(stream, frame + 3)
    if count > (_MOST_BLOCKS_IN_MCU if components > 1 else 1) or max(full_height, full_width) > _LONGEST_SIDE:
        return False
    if (top + height - 1) * reduction >= full_height or (left + width - 1) * reduction >= full_width:
        return False
    first_row, end_row = _span(top, height, full_height, tallest, reduction)
    first_column, end_column = _span(left, width, full_width, widest, reduction)
    if 64 * count * (end_row - first_row) * (end_column - first_column) > len(coefficients):
        return False

    count = offset = built = 0
    for component in range(components):
        across, down = divmod(_byte(stream, frame + 7 + 3 * component), 16)
        dc, ac = divmod(_byte(stream, scan + 2 + 2 * component), 16)
        if dc > 3 or ac > 3:
            return False
        for number in (dc, 4 + ac):
            if not built >> number & 1:
                if not (definitions[number] and _build_table(stream, definitions[number], number < 4, tables[number])):
                    return False
                if number >= 4:
                    _build_skipping_part(tables[number])
                built |= 1 << number
        rows, columns = (end_row - first_row) * down, (end_column - first_column) * across
        for place in range(down * across):
            block = blocks[count + place]
            block[_COMPONENT], block[_DC_TABLE], block[_AC_TABLE] = component, dc, 4 + ac
            block[_OFFSET] = offset + 64 * (place // across * columns + place % across)
            block[_ROW_STEP], block[_COLUMN_STEP] = 64 * columns * down, 64 * across
        layout[4 + 2 * component], layout[5 + 2 * component] = rows, columns
        count, offset = count + down * across, offset + 64 * rows * columns

    end, per_row = _unstuff(stream, start, length), -(-full_width // (8 * widest))
    region = first_row, end_row, first_column, end_column
    if end == 0 or not _read_scan(stream[start:end], tables, blocks[:count], region, per_row, coefficients):
        return False

    first_y, first_x = 8 * tallest * first_row, 8 * widest * first_column
    stream[frame + 1], stream[frame + 2] = divmod(min(8 * tallest * end_row, full_height) - first_y, 256)
    stream[frame + 3], stream[frame + 4] = divmod(min(8 * widest * end_column, full_width) - first_x, 256)
    stream[start], stream[start + 1] = 0xFF, _END
    for place, number in enumerate((start + 2, top - first_y // reduction, left - first_x // reduction, components)):
        layout[place] = number
    return True


@_helper
def _read_scan(
    data: np.ndarray,
    tables: np.ndarray,
    blocks: np.ndarray,
    region: tuple[int, int, int, int],
    per_row: int,
    out: np.ndarray,
) -> bool:
    """Decodes the blocks of a `region` of MCUs (F.2.2), and passes over those before it and beside it."""
    first_row, end_row, first_column, end_column = region
    reader = _refilled((uint64(0), uint64(0), uint64(data.ctypes.data)))
    first_dc = second_dc = third_dc = 0
    for row in range(end_row):
        for column in range(per_row):  # to the end of the last row too, where libjpeg would notice damage
            is_wanted = row >= first_row and first_column <= column < end_column
            for number in range(len(blocks)):
                block = blocks[number]
                entry, reader = _entry(tables[block[_DC_TABLE]], reader[0]), _refilled(reader)
                if entry == 0:
                    return False
                if block[_COMPONENT] == 0:
                    dc = first_dc = first_dc + _value(reader[0], entry)
                elif block[_COMPONENT] == 1:
                    dc = second_dc = second_dc + _value(reader[0], entry)
                else:
                    dc = third_dc = third_dc + _value(reader[0], entry)
                reader = _consumed(reader, entry)
                if is_wanted:
                    at = block[_OFFSET] + uint64(row - first_row) * block[_ROW_STEP]
                    at += uint64(column - first_column) * block[_COLUMN_STEP]
                    is_valid, reader = _decode_block(tables[block[_AC_TABLE]], reader, dc, out, at)
                else:
                    is_valid, reader = _skip_block(tables[block[_AC_TABLE]], reader)
                if not is_valid:
                    return False
            if np.int64(reader[2] - uint64(data.ctypes.data)) * 8 - np.int64(reader[1]) > len(data) * 8:
                return False
    return True


# A reader is (bits, count, address): the next `count` bits of the data lead `bits`, and the rest are at `address`.
# A code with its value leaves enough of them for the next look-up, which therefore need not wait for a refill.
_Reader = tuple[Any, Any, Any]


@_helper
def _refilled(reader: _Reader) -> _Reader:
    """Returns the reader with at least 56 bits."""
    bits, count, address = reader
    return bits | _big_endian_at(address) >> count, count | uint64(56), address + ((count ^ uint64(63)) >> uint64(3))


@_helper
def _consumed(reader: _Reader, entry: Any) -> _Reader:
    bits, count, address = reader
    return bits << (entry & uint64(63)), count - (entry & uint64(0xFF)), address


@_helper
def _entry(table: np.ndarray, bits: Any) -> Any:
    """Returns the entry of the code that `bits` start with, or 0 if none does."""
    entry = uint64(table[bits >> uint64(64 - _SHORT)])
    if entry:
        return entry
    index = (bits >> uint64(48)) - uint64(table[_FIRST_LONG_CODE])
    return uint64(table[uint64(_LONG_PART) + min(index, uint64(_LONG_ENTRIES - 1))])


@_helper
def _step(entry: Any) -> Any:
    return (entry >> uint64(8)) & uint64(0xFF)


@_helper
def _value(bits: Any, entry: Any) -> Any:
    """Returns the number after the code that `bits` start with. One whose first bit is 0 is negative (F.2.2.1)."""
    mask = np.int64(entry >> uint64(16))
    value = np.int64(bits >> ((uint64(0) - entry) & uint64(63))) & mask
    return value - (mask & ((2 * value - mask) >> 63))


@_helper
def _decode_block(table: np.ndarray, reader: _Reader, dc: int, out: np.ndarray, at: Any) -> tuple[bool, _Reader]:
    for place in range(64):
        out[at + uint64(place)] = 0
    out[at], done = dc, uint64(1)
    while done < _WHOLE_BLOCK:
        entry, reader = _entry(table, reader[0]), _refilled(reader)
        if entry == 0:
            return False, reader
        done += _step(entry)
        out[at + uint64(_ZIGZAG[done])] = _value(reader[0], entry)
        reader = _consumed(reader, entry)
    return True, reader


@_helper
def _skip_block(table: np.ndarray, reader: _Reader) -> tuple[bool, _Reader]:
    done = uint64(1)
    while done < _WHOLE_BLOCK:
        entry = uint64(table[uint64(_SKIPPING_PART) + (reader[0] >> uint64(64 - _SHORT))])
        if done + (entry >> uint64(16)) >= _WHOLE_BLOCK:
            entry = _entry(table, reader[0])
            if entry == 0:
                return False, reader
        done, reader = done + _step(entry), _consumed(_refilled(reader), entry)
    return True, reader
