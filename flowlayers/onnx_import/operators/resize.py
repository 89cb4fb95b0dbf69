"""Resize, in all its modes. Each axis has its own weights, and two axes at a time make one Resample."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from flowlayers.layers import validation
from flowlayers.onnx_import.operators.table import Flag, Ints, operator
from flowlayers.onnx_import.operators.values import Value, axes_of, sizes_of
from flowlayers.onnx_import.operators.windows import check_reads, pixel_matrix
from flowlayers.tensor.graph import active_tape
from flowlayers.tensor.image_ops import AxisWeights, Resample
from flowlayers.tensor.shapes import resized
from flowlayers.tensor.tensor import placeholder

Coordinates = Literal[
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
]
Rounding = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
Policy = Literal["stretch", "not_larger", "not_smaller"]


@dataclass(frozen=True)
class _Axis:
    """An axis of `size` that gets `count` positions. `region` is the part that is kept, as shares of it."""

    size: int
    count: int
    scale: float
    region: tuple[float, float]
    precision: type[np.floating] = np.float64

    def places(self, coordinates: Coordinates) -> np.ndarray:
        """Where each output position lies in the input."""
        x, last = np.arange(self.count, dtype=self.precision), self.size - 1
        if coordinates in ("align_corners", "tf_crop_and_resize"):
            start, end = self.region
            if self.count == 1:
                return np.array([0 if coordinates == "align_corners" else (start + end) / 2 * last])
            return start * last + x * (end - start) * last / (self.count - 1)
        if coordinates == "asymmetric":
            return x / self.scale
        if coordinates == "tf_half_pixel_for_nn":
            return (x + 0.5) / self.scale
        if coordinates == "pytorch_half_pixel" and self.count == 1:
            return np.zeros(1)
        shift = (self.size - self.count / self.scale) / 2 if coordinates == "half_pixel_symmetric" else 0
        return shift + (x + 0.5) / self.scale - 0.5


@dataclass(frozen=True)
class _Filter:
    mode: str
    rounding: Rounding
    cubic: float
    antialias: bool
    excludes_outside: bool

    def radius(self, axis: _Axis) -> float:
        """How far from its place an output reads. Antialiasing widens the filter by as much as the image shrinks."""
        widening = 1 / min(axis.scale, 1) if self.antialias else 1
        return {"nearest": 0.5, "linear": widening, "cubic": 2 * widening}[self.mode]

    def weights(self, axis: _Axis, places: np.ndarray) -> AxisWeights:
        if self.mode == "nearest":
            return [{source: 1.0} for source in self._nearest(places).clip(0, axis.size - 1).astype(int).tolist()]
        radius = self.radius(axis)
        taps = np.floor(places)[:, None] + np.arange(1 - math.ceil(radius), math.ceil(radius) + 1)
        distances = abs(taps - places[:, None]) / radius
        shares = np.maximum(1 - distances, 0) if self.mode == "linear" else self._cubic(2 * distances)
        if self.excludes_outside:
            shares = np.where((taps >= 0) & (taps < axis.size), shares, 0)
        shares = np.nan_to_num(shares / shares.sum(1, keepdims=True))
        weights: list[dict[int, float]] = [{} for _ in places]
        for row, column in zip(*shares.nonzero(), strict=True):
            source = int(min(max(taps[row, column], 0), axis.size - 1))  # The edge pixel extends outwards.
            weights[row][source] = weights[row].get(source, 0) + shares[row, column]
        return weights

    def _nearest(self, places: np.ndarray) -> np.ndarray:
        # A place that should be whole, or a half, must not fall just beside that.
        places = places.astype(float).round(9)
        half = 0.5 + 1e-6  # onnxruntime takes a place that is so near to a half for a tie.
        if self.rounding in ("floor", "round_prefer_ceil"):
            return np.floor(places if self.rounding == "floor" else places + half)
        return np.ceil(places if self.rounding == "ceil" else places - half)

    def _cubic(self, d: np.ndarray) -> np.ndarray:
        """Keys' cubic convolution kernel at the distances d."""
        near, far = ((self.cubic + 2) * d - (self.cubic + 3)) * d * d + 1, self.cubic * (((d - 5) * d + 8) * d - 4)
        return np.where(d <= 1, near, np.where(d < 2, far, 0))


@operator("Resize", since=11, known=[1, 2, 3], folds=False)
def _resize(
    x: Value,
    roi: np.ndarray | None = None,
    scales: np.ndarray | None = None,
    sizes: np.ndarray | None = None,
    *,
    antialias: Flag = 0,
    axes: Ints = (),
    coordinate_transformation_mode: Coordinates = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: Flag = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: Policy = "stretch",
    mode: Literal["nearest", "linear", "cubic"] = "nearest",
    nearest_mode: Rounding = "round_prefer_floor",
) -> Value:
    coordinates, chosen = coordinate_transformation_mode, axes_of(x, axes or range(x.ndim))
    crops = coordinates == "tf_crop_and_resize"
    validation.require(not crops or (roi is not None and roi.size == 2 * len(chosen)), "needs a roi for each axis")
    regions = roi.reshape(2, -1).T.tolist() if crops and roi is not None else [(0, 1)] * len(chosen)
    targets = _targets([x.shape[axis] for axis in chosen], scales, sizes, keep_aspect_ratio_policy)
    # A scale of 1.7 is stored as a little more, and only in float32 does pixel 17 still come from pixel 10.
    is_scaled = scales is not None and scales.size and coordinates != "half_pixel_symmetric"
    precision = np.float32 if mode == "nearest" and is_scaled else np.float64
    changed = {
        number: _Axis(x.shape[number], count, scale, (start, end), precision)
        for number, (count, scale), (start, end) in sorted(zip(chosen, targets, regions, strict=True))
        if (count, scale, start, end) != (x.shape[number], 1, 0, 1)
    }
    sampler = _Filter(mode, nearest_mode, cubic_coeff_a, bool(antialias), bool(exclude_outside))
    shape = tuple(changed[number].count if number in changed else size for number, size in enumerate(x.shape))
    pairs = [list(changed)[start : start + 2] for start in range(0, len(changed), 2)]
    for pair in pairs:
        check_reads([changed[number].count * math.ceil(2 * sampler.radius(changed[number])) for number in pair])
    if active_tape().shapes_only:  # The tables can be large, and are made only for a plan.
        return placeholder("", shape, x.dtype)
    places = {number: axis.places(coordinates) for number, axis in changed.items()}
    y = x.astype(float)
    for pair in pairs:
        y = _resampled(y, {number: sampler.weights(changed[number], places[number]) for number in pair})
    for number, at in places.items() if crops else ():
        is_outside = (at < 0) | (at > x.shape[number] - 1)
        y = np.where(is_outside.reshape(resized((1,) * y.ndim, number, -1)), extrapolation_value, y)
    return y.astype(x.dtype)


def _targets(
    given: list[int], scales: np.ndarray | None, sizes: np.ndarray | None, policy: Policy
) -> list[tuple[int, float]]:
    """Returns the new size and the scale of each axis. In opset 11, the input that is not used is empty."""
    stated = [each for each in (scales, sizes) if each is not None and each.size]
    validation.require([each.size for each in stated] == [len(given)], f"expects {len(given)} scales or sizes")
    if stated[0] is scales:
        factors = scales.ravel().tolist()
        counts = [math.floor(np.float32(size) * np.float32(scale)) for size, scale in zip(given, factors, strict=True)]
    else:
        counts = list(sizes_of(stated[0]))
        factors = [count / size for count, size in zip(counts, given, strict=True)]
        if policy != "stretch":
            factors = [min(factors) if policy == "not_larger" else max(factors)] * len(given)
            counts = [math.floor(size * factors[0] + 0.5) for size in given]
    validation.require(min(counts) > 0, f"leaves no output: the sizes would be {counts}")
    return list(zip(counts, factors, strict=True))


def _resampled(x: Value, weights: dict[int, AxisWeights]) -> Value:
    """Resamples one or two axes. They become the rows and columns of images, wherever they are."""
    last = range(x.ndim - len(weights), x.ndim)
    moved = np.moveaxis(x, list(weights), last)
    leading, sizes = moved.shape[: last.start], moved.shape[last.start :]
    matrix = pixel_matrix(sizes, list(weights.values()))
    images = moved.reshape(math.prod(leading[:1]), math.prod(leading[1:]), *matrix.source_size)
    y = images.apply(Resample(matrix)).reshape(*leading, *map(len, weights.values()))
    return np.moveaxis(y, last, list(weights))
