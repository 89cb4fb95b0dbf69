"""The kernels that write pixels into a batch: window, padding, mirror and normalisation in one pass.

`out` is channels-last. Each output row is first gathered into a small buffer in its final order; normalising that is
then one flat loop, which vectorises whatever the number of channels. `offset` and `gain` are tiled to a row's length.
"""

import numpy as np
from numba import njit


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
def write_images(
    images: np.ndarray, channels: int, places: np.ndarray, offset: np.ndarray, gain: np.ndarray, out: np.ndarray
) -> None:
    """Writes images that lie end to end. A row of `places` is (row of `out`, height, width, top, left, mirror)."""
    start = 0
    for row, height, width, top, left, mirror in places:
        image = images[start : start + height * width * channels].reshape(height, width * channels)
        write_image(image, channels, top, left, mirror != 0, offset, gain, out[row])
        start += image.size


@njit(cache=True, nogil=True)
def cut_out(images: np.ndarray, draws: np.ndarray, side: int) -> None:
    """Zeroes a square of each (H, W, C) image, centred on the pixel that two draws pick, and clipped at the edges."""
    for n in range(len(images)):
        top, left = int(draws[n, 0] * images.shape[1]) - side // 2, int(draws[n, 1] * images.shape[2]) - side // 2
        images[n, max(top, 0) : top + side, max(left, 0) : left + side] = 0
