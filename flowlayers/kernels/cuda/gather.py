"""Gather: a thread for each output value, with channels across a warp. No two threads write one place."""

from __future__ import annotations

import functools
import math
from typing import Any

from numpy import float32

from flowlayers.kernels.cuda.indexing import divide
from flowlayers.kernels.cuda.toolkit import cuda


@functools.cache
def gather_kernel(rule: str) -> Any:
    sums, takes_largest = rule == "sum", rule == "maximum"
    start = float32(-math.inf if takes_largest else 0)

    @cuda.jit
    def gather(x: Any, out: Any, choices: Any, starts: Any, sources: Any, weights: Any, sizes: Any) -> None:
        images, source_count, targets, channels = sizes
        for index in range(cuda.grid(1), images * targets * channels, cuda.gridsize(1)):
            rest, channel = divide(index, channels)
            image, pixel = divide(rest, targets)
            total, choice = start, float32(-1)
            for link in range(starts[pixel], starts[pixel + 1]):
                place = (image * source_count + sources[link]) * channels + channel
                value = x[place]
                if sums:
                    total += value * weights[link]
                elif not takes_largest:
                    if choices[place] == float32(pixel):
                        total += value
                elif value > total:
                    total, choice = value, float32(sources[link])
                elif math.isnan(value):
                    total = value
            out[index] = total
            if takes_largest:
                choices[index] = choice

    return gather
