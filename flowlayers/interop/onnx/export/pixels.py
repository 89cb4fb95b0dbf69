"""Writes a pixel matrix as the pooling or the Resize that it is, or else as a sum over gathered pixels.

The operator is found from the matrix's own entries, so it does not matter which layer made them.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from flowlayers.interop.onnx.export.builder import INT64, Builder
from flowlayers.interop.onnx.export.formulas import Size
from flowlayers.tensor.image_ops import PixelMatrix

_MOST_ENTRIES = 2**25
"""The largest dense matrix along one axis that is looked at."""


class _Windows(NamedTuple):
    """A pooling's settings along one axis."""

    kernel: int
    stride: int
    dilation: int
    before: int
    after: int


def write_maxima(add: Builder, x: str, shape: Sequence[Size], matrix: PixelMatrix) -> str:
    """`shape` is that of the result, here and below."""
    axes = _along_axes(matrix, np.ones(len(matrix.weights)))
    if axes and all(weights.all() and len(weights) == 1 for weights in axes):
        return add("GlobalMaxPool", x)
    if axes and (pooling := _pooling(axes)):
        return add("MaxPool", x, **pooling)
    taps, _ = _taps(add, x, shape, matrix, -np.inf)
    return add.reshape(add("ReduceMax", taps, axes=[3]), shape)


def write_resample(add: Builder, x: str, shape: Sequence[Size], matrix: PixelMatrix) -> str:
    if axes := _along_axes(matrix, matrix.weights):
        if y := _average(add, x, axes) or _resize(add, x, shape, axes):
            return y
        if all(((weights != 0).sum(1) == 1).all() and np.allclose(weights.sum(1), 1, 0, 1e-9) for weights in axes):
            for axis, weights in enumerate(axes, 2):
                x = add("Gather", x, weights.argmax(1).astype(INT64), axis=axis)
            return x
    taps, weights = _taps(add, x, shape, matrix, 0)
    return add.reshape(add("ReduceSum", add("Mul", taps, weights), [3]), shape)


def _taps(add: Builder, x: str, shape: Sequence[Size], matrix: PixelMatrix, filler: float) -> tuple[str, np.ndarray]:
    """What each output pixel reads, as (N, C, pixels, taps), and the weights. Short rows end in `filler`."""
    pixels = math.prod(matrix.source_size)
    counts, order = np.bincount(matrix.targets, minlength=math.prod(matrix.target_size)), np.argsort(matrix.targets)
    is_used = np.arange(max(counts.max(), 1)) < counts[:, None]
    sources, weights = np.full(is_used.shape, pixels, np.int32), np.zeros(is_used.shape)
    sources[is_used], weights[is_used] = matrix.sources[order], matrix.weights[order]
    row = add("Pad", add.reshape(x, [*shape[:2], pixels]), [0, 0, 0, 0, 0, 1], np.float32(filler))
    return add("Gather", row, sources, axis=2), weights


def _along_axes(matrix: PixelMatrix, weights: np.ndarray) -> list[np.ndarray] | None:
    """The dense (new, old) matrices for the rows and for the columns, if the matrix is their product.

    The first is scaled so that its largest row sums to 1.
    """
    sizes = list(zip(matrix.target_size, matrix.source_size, strict=True))
    if max(map(math.prod, sizes)) > _MOST_ENTRIES or not (total := weights.sum()):
        return None
    used = weights != 0
    targets, sources, weights = matrix.targets[used].astype(INT64), matrix.sources[used], weights[used]
    places = zip(divmod(targets, matrix.target_size[1]), divmod(sources, matrix.source_size[1]), sizes, strict=True)
    rows, columns = (target * old + source for target, source, (_, old) in places)
    down, across = (np.bincount(at, weights, math.prod(size)) for at, size in zip((rows, columns), sizes, strict=True))
    is_full = np.count_nonzero(down) * np.count_nonzero(across) == len(weights)
    if not is_full or not np.allclose(down[rows] * across[columns] / total, weights, rtol=1e-9, atol=0):
        return None
    scale = abs(down.reshape(sizes[0]).sum(1)).max()
    return [down.reshape(sizes[0]) / scale, across.reshape(sizes[1]) * (scale / total)]


def _pooling(axes: Sequence[np.ndarray]) -> dict[str, Any] | None:
    """The attributes of a pooling that reads what the matrices read.

    Runtimes disagree on ceil_mode, so an overhang is written as more padding.
    """
    down, across = (_windows(weights != 0) for weights in axes)
    if down is None or across is None:
        return None
    kernel, stride, dilation, before, after = map(list, zip(down, across, strict=True))
    dilations = {} if dilation == [1, 1] else {"dilations": dilation}
    return {"kernel_shape": kernel, "strides": stride, "pads": before + after, **dilations}


def _windows(reads: np.ndarray) -> _Windows | None:
    count, size = reads.shape
    if not reads.any(1).all():
        return None
    first, last = reads.argmax(1), size - 1 - reads[:, ::-1].argmax(1)
    dilation = int(np.diff(np.flatnonzero(reads[reads.sum(1).argmax()])).min(initial=size) % size) or 1
    strides = {1, *np.diff(first).tolist(), *np.diff(last).tolist()} if count > 1 else {size}
    for stride in sorted((each for each in strides if each > 0), reverse=True):
        starts = np.arange(count) * stride
        before = int((starts - first).max())
        extent = int((last - starts).max()) + before + 1
        kernel, after = (extent - 1) // dilation + 1, max(int(starts[-1]) - before + extent - size, 0)
        offsets = np.arange(size) + before - starts[:, None]
        covered = (offsets >= 0) & (offsets < extent) & (offsets % dilation == 0)
        is_valid = (
            before >= 0 and max(before, after) < kernel and (size + before + after - extent) // stride + 1 == count
        )
        if is_valid and np.array_equal(covered, reads):
            return _Windows(kernel, stride, dilation, before, after)
    return None


def _average(add: Builder, x: str, axes: Sequence[np.ndarray]) -> str | None:
    """An average pooling, and then a factor for each pixel if its divisor is not one that ONNX knows."""
    counts = [(weights != 0).sum(1) for weights in axes]
    shares = [weights.sum(1) / np.maximum(count, 1) for weights, count in zip(axes, counts, strict=True)]
    if not all(np.allclose(w, (w != 0) * share[:, None], 1e-9, 0) for w, share in zip(axes, shares, strict=True)):
        return None
    share, count = np.outer(*shares), np.outer(*counts)
    if count.shape == (1, 1) and all(weights.all() for weights in axes):
        y = add("GlobalAveragePool", x)
    elif pooling := _pooling(axes):
        counts_padding = not np.allclose(share * count, 1, 1e-9, 0)
        y = add(
            "AveragePool",
            x,
            count_include_pad=int(counts_padding),
            opset=19 if "dilations" in pooling else 17,
            **pooling,
        )
        count = math.prod(pooling["kernel_shape"]) if counts_padding else count
    else:
        return None
    return y if np.allclose(share * count, 1, 1e-9, 0) else add("Mul", y, share * count)


def _resize(add: Builder, x: str, shape: Sequence[Size], axes: Sequence[np.ndarray]) -> str | None:
    for settings in _resize_settings():
        if all(np.allclose(weights, _resize_weights(*weights.shape, **settings), 0, 1e-6) for weights in axes):
            opset = 18 if settings.get("antialias") else 17
            scales = [len(weights) / weights.shape[1] for weights in axes]
            if all(float(np.float32(scale)) == scale for scale in scales):
                return add("Resize", x, None, np.array([1, 1, *scales], np.float32), opset=opset, **settings)
            return add("Resize", x, None, None, list(shape), opset=opset, **settings)
    return None


def _resize_settings() -> Iterator[dict[str, Any]]:
    """The attributes to try. Those that leave a runtime's rounding the least say come first."""
    grids = [{"coordinate_transformation_mode": name} for name in ("half_pixel", "asymmetric", "align_corners")]
    for rounding, grid in itertools.product(("round_prefer_floor", "floor", "round_prefer_ceil", "ceil"), grids):
        yield {"mode": "nearest", "nearest_mode": rounding, **grid}
    cubics: list[dict[str, Any]]
    cubics = [{"mode": "cubic", "cubic_coeff_a": a, "exclude_outside": edge} for a in (-0.75, -0.5) for edge in (0, 1)]
    linear: dict[str, Any] = {"mode": "linear"}
    for kernel, grid in itertools.product([linear, *cubics], grids):
        yield {**kernel, **grid}
    for kernel in [{**linear, "exclude_outside": 1}, *cubics[1::2]]:
        yield {**kernel, **grids[0], "antialias": 1}


def _resize_weights(new: int, old: int, mode: str, coordinate_transformation_mode: str, **settings: Any) -> np.ndarray:
    """The (new, old) matrix of ONNX's Resize along one axis."""
    number: Any = np.float32 if mode == "nearest" else np.float64  # Runtimes choose the nearest pixel in float32.
    index, scale = np.arange(new, dtype=number), number(new) / number(old)
    centres = {
        "half_pixel": (index + 0.5) / scale - 0.5,
        "asymmetric": index / scale,
        "align_corners": index * (old - 1) / max(new - 1, 1),
    }[coordinate_transformation_mode]
    result = np.zeros((new, old))
    if mode == "nearest":
        nearest = {
            "round_prefer_floor": np.ceil(centres - 0.5),
            "round_prefer_ceil": np.floor(centres + 0.5),
            "floor": np.floor(centres),
            "ceil": np.ceil(centres),
        }[settings["nearest_mode"]]
        result[np.arange(new), nearest.clip(0, old - 1).astype(int)] = 1
        return result
    width = max(1 / scale, 1) if settings.get("antialias") else 1
    reach = math.ceil(2 * width)
    pixels = np.floor(centres).astype(int)[:, None] + np.arange(-reach, reach + 1)
    d = abs(pixels - centres[:, None]) / width
    if mode == "linear":
        weights = np.maximum(1 - d, 0)
    else:
        a = settings["cubic_coeff_a"]
        weights = np.where(d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, a * (d - 1) * (d - 2) ** 2 * (d < 2))
    if settings.get("exclude_outside"):
        weights = weights * ((pixels >= 0) & (pixels < old))
    np.add.at(result, (np.arange(new)[:, None], pixels.clip(0, old - 1)), weights / weights.sum(1, keepdims=True))
    return result
