"""The kernels that write pixels into a batch: resizing, and then window, padding, mirror and normalisation in one pass.

`out` is channels-last. Each output row is first gathered into a small buffer in its final order; normalising that is
then one flat loop, which vectorises whatever the number of channels. `offset` and `gain` are tiled to a row's length.
"""

import functools
from typing import Any

import cv2
import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.extending import intrinsic, register_jitable


@njit(cache=True, inline="always")
def _normalise(row: np.ndarray, offset: np.ndarray, gain: np.ndarray, out: np.ndarray) -> None:
    for i in range(len(out)):
        out[i] = (np.float32(row[i]) - offset[i]) * gain[i]


@njit(cache=True, inline="always")
def _overlap(left: int, width: int, available: int, mirror: bool) -> tuple[int, int, int]:
    """Clips a window to the image. Returns its first column in the image, its first in the output, and the count."""
    first = min(max(left, 0), available)
    count = max(min(left + width, available) - first, 0)
    return first, (left + width - first - count if mirror else first - left) if count else 0, count


@njit(cache=True, inline="always")
def _interleave_three(red: np.ndarray, green: np.ndarray, blue: np.ndarray, mirror: bool, out: np.ndarray) -> None:
    count = len(red)
    if mirror:
        for x in range(count):
            at = np.uintp(count - 1 - x)
            out[3 * x], out[3 * x + 1], out[3 * x + 2] = red[at], green[at], blue[at]
    else:
        for x in range(count):
            out[3 * x], out[3 * x + 1], out[3 * x + 2] = red[x], green[x], blue[x]


@njit(cache=True, nogil=True)
def write_batch(images: np.ndarray, windows: np.ndarray, offset: np.ndarray, gain: np.ndarray, out: np.ndarray) -> None:
    """Writes (N, C, H, W) `images` to (N, H', W' * C) `out`. A row of `windows` is (top, left, mirror)."""
    count, channels, height, width = images.shape
    row, blank = np.zeros(out.shape[2], images.dtype), np.zeros(out.shape[2], images.dtype)
    for n in range(count):
        top, mirror = windows[n, 0], windows[n, 2] != 0
        first, start, length = _overlap(windows[n, 1], out.shape[2] // channels, width, mirror)
        row[:] = 0
        target = row[start * channels : (start + length) * channels]
        for y in range(out.shape[1]):
            if not 0 <= top + y < height:
                _normalise(blank, offset, gain, out[n, y])
                continue
            if channels == 1 and not mirror and length == len(row):
                _normalise(images[n, 0, top + y, first : first + length], offset, gain, out[n, y])
                continue
            if channels == 3:
                red, green, blue = images[n, 0, top + y], images[n, 1, top + y], images[n, 2, top + y]
                stop = first + length
                _interleave_three(red[first:stop], green[first:stop], blue[first:stop], mirror, target)
            else:
                for c in range(channels):
                    source = images[n, c, top + y, first : first + length]
                    for x in range(length):
                        target[np.uintp(x * channels + c)] = source[np.uintp(length - 1 - x if mirror else x)]
            _normalise(row, offset, gain, out[n, y])


@njit(cache=True, nogil=True)
def write_image(
    image: np.ndarray,
    channels: int,
    top: int,
    left: int,
    mirror: bool,
    offset: np.ndarray,
    gain: np.ndarray,
    out: np.ndarray,
) -> None:
    """Writes one (H, W * C) `image` to (H', W' * C) `out`."""
    first, start, length = _overlap(left, out.shape[1] // channels, image.shape[1] // channels, mirror)
    row, blank = np.zeros(out.shape[1], image.dtype), np.zeros(out.shape[1], image.dtype)
    target = row[start * channels : (start + length) * channels]
    for y in range(out.shape[0]):
        if not 0 <= top + y < image.shape[0]:
            _normalise(blank, offset, gain, out[y])
            continue
        source = image[top + y, first * channels : (first + length) * channels]
        if not mirror and len(source) == len(row):
            _normalise(source, offset, gain, out[y])
            continue
        if mirror and channels == 3:
            for x in range(length):
                at = 3 * (length - 1 - x)
                red, green, blue = source[np.uintp(at)], source[np.uintp(at + 1)], source[np.uintp(at + 2)]
                target[3 * x], target[3 * x + 1], target[3 * x + 2] = red, green, blue
        else:
            for x in range(length):
                for c in range(channels):
                    target[x * channels + c] = source[(length - 1 - x if mirror else x) * channels + c]
        _normalise(row, offset, gain, out[y])


@njit(cache=True, nogil=True)
def resize_and_write(
    memory: np.ndarray, boxes: np.ndarray, places: np.ndarray, offset: np.ndarray, gain: np.ndarray, out: np.ndarray
) -> None:
    """Resizes boxes of RGB bytes bilinearly, and writes each as `write_image` does.

    A row of `boxes` is (start in `memory`, bytes from row to row, height, width); one that starts at -1 is left out.
    A row of `places` is (row of `out`, height and width to resize to, top, left, mirror).
    """
    for number in range(len(boxes)):
        box, place = boxes[number], places[number]
        if box[0] >= 0:
            image = _resized(memory[box[0] :], box[1], box[2], box[3], place[1], place[2])
            write_image(image, 3, place[3], place[4], place[5] != 0, offset, gain, out[place[0]])


@functools.cache
def resizes_as_opencv() -> bool:
    """Returns whether `resize_and_write` gives OpenCV's pixels. On some processors OpenCV rounds in another way."""
    pixels = np.random.default_rng(0).integers(0, 256, (64, 99, 3), np.uint8)
    box = np.array([[0, 99 * 3, 64, 96]])
    for height, width in ((37, 41), (32, 48), (16, 24), (128, 192), (150, 70)):
        out, zeros = np.empty((1, height, 3 * width), np.float32), np.zeros(3 * width, np.float32)
        resize_and_write(pixels.ravel(), box, np.array([[0, height, width, 0, 0, 0]]), zeros, zeros + 1, out)
        if not np.array_equal(out.ravel(), cv2.resize(pixels[:, :96], (width, height)).ravel()):
            return False
    return True


@register_jitable
def _resized(source: np.ndarray, pitch: int, height: int, width: int, new_height: int, new_width: int) -> np.ndarray:
    """Resizes along rows to 15 bits, and then between rows, with OpenCV's weights of 11 bits and its rounding.

    It reads up to five bytes past the end of a row.
    """
    columns, weights = np.empty(new_width, np.int64), np.empty(new_width, np.int32)
    for x in range(new_width):
        column, first, second = _neighbours(x, width, new_width)
        if not 0 <= column < width - 1:
            column, first, second = max(column, 0), 2048, 0
        columns[x], weights[x] = 3 * column, first | second << 16
    # The latest even and the latest odd row of the source, resized, with room for the fourth value of the last pixel.
    rows, held = np.empty((2, 3 * new_width + 1), np.int16), np.full(2, -1)
    out = np.empty((new_height, 3 * new_width), np.uint8)
    for y in range(new_height):
        row, first, second = _neighbours(y, height, new_height)
        above, below = max(row, 0), min(row + 1, height - 1)
        for needed in (above, below):
            if held[needed % 2] != needed:
                held[needed % 2] = needed
                start, target = np.int64(source.ctypes.data) + needed * pitch, np.int64(rows[needed % 2].ctypes.data)
                for x in range(new_width):
                    _blend_pixels(start + columns[x], weights[x], target + 6 * x)
        upper, lower, line = rows[above % 2], rows[below % 2], out[y]
        for i in range(len(line)):
            line[i] = np.int16(_high_half(upper[i], first) + _high_half(lower[i], second) + 2) >> 2
    return out


@register_jitable
def _neighbours(place: int, old: int, new: int) -> tuple[Any, Any, Any]:
    """Returns the first of the two pixels that a new one lies between, and their weights, which sum to about 2048."""
    centre = np.float32((place + 0.5) * (1 / (new / old)) - 0.5)
    share = centre - np.floor(centre)
    return np.int64(np.floor(centre)), round((np.float32(1) - share) * 2048.0), round(share * 2048.0)


@register_jitable
def _high_half(value: Any, weight: int) -> Any:
    return np.int16(np.int32(np.int32(value) * np.int32(np.int16(weight))) >> 16)


@intrinsic
def _blend_pixels(typing_context: Any, source: Any, weights: Any, target: Any) -> Any:
    """Stores at `target` a 16th of the weighted sum of the two RGB pixels at `source`, as three int16 and a fourth.

    `weights` holds two int16. LLVM does not find these vector instructions in a plain loop.
    """

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        def vector(bits: int, length: int) -> Any:
            return ir.VectorType(ir.IntType(bits), length)

        def pick(value: Any, lanes: list[int]) -> Any:
            return builder.shuffle_vector(value, value, ir.Constant(vector(32, len(lanes)), lanes))

        pixels = builder.load(builder.inttoptr(values[0], vector(8, 8).as_pointer()), align=1)
        pairs = builder.zext(pick(pixels, [0, 3, 1, 4, 2, 5, 2, 5]), vector(32, 8))
        factors = builder.bitcast(pick(builder.bitcast(values[1], vector(32, 1)), [0] * 4), vector(16, 8))
        products = builder.mul(pairs, builder.sext(factors, vector(32, 8)))
        sums = builder.add(pick(products, [0, 2, 4, 6]), pick(products, [1, 3, 5, 7]))
        result = builder.trunc(builder.lshr(sums, ir.Constant(vector(32, 4), [4] * 4)), vector(16, 4))
        builder.store(result, builder.inttoptr(values[2], vector(16, 4).as_pointer()), align=2)

    return types.void(types.int64, types.int32, types.int64), generate


@njit(cache=True, nogil=True)
def cut_out(images: np.ndarray, draws: np.ndarray, side: int) -> None:
    """Zeroes a square of each (H, W, C) image, centred on the pixel that two draws pick, and clipped at the edges."""
    for n in range(len(images)):
        top, left = int(draws[n, 0] * images.shape[1]) - side // 2, int(draws[n, 1] * images.shape[2]) - side // 2
        images[n, max(top, 0) : top + side, max(left, 0) : left + side] = 0
