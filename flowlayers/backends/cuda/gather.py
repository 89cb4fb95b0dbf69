"""Gather: a thread for each quad of channels of an output pixel, or for each channel. No two write one place."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from numba import cuda
from numpy import float32, int32

from flowlayers.backends.cuda.compiling import Kernel, Launch
from flowlayers.backends.cuda.intrinsics import divide, load_values, store_values, value_at
from flowlayers.compiler.kernels import Gather

THREADS = 256


def gather_launch(operation: Gather) -> Launch:
    images, targets, channels = operation.out.shape
    arrays = [view.buffer.storage[view.offset :] for view in (operation.x, operation.out, operation.choices)]
    width = 4 if channels % 4 == 0 and all(array.address % 16 == 0 for array in arrays) else 1
    links = operation.starts, operation.sources, operation.weights
    items = images * targets * channels // width
    sizes = items, operation.x.shape[1], targets, channels, width
    return Launch(Kernel(gather_kernel, (operation.rule,), THREADS), -(-items // THREADS), (*arrays, *links, sizes))


def gather_kernel(rule: str) -> Callable[..., None]:
    sums, takes_largest = rule == "sum", rule == "maximum"
    start = float32(-math.inf if takes_largest else 0)

    def gather(x: Any, out: Any, choices: Any, starts: Any, sources: Any, weights: Any, sizes: Any) -> None:
        items, source_count, targets, channels, width = sizes
        item = cuda.grid(1)
        if item >= items:
            return
        rest, channel = divide(item * width, channels)
        image, pixel = divide(rest, targets)
        totals = cuda.local.array(4, float32, alignment=16)
        chosen = cuda.local.array(4, float32, alignment=16)
        values = cuda.local.array(4, float32, alignment=16)
        for k in range(4):
            totals[k], chosen[k] = start, float32(-1)
        for link in range(value_at(starts, pixel), value_at(starts, pixel + 1)):
            source = value_at(sources, link)
            place = int32((image * source_count + source) * channels + channel)
            load_values(values, 0, x, place, width)
            if not sums and not takes_largest:
                load_values(chosen, 0, choices, place, width)
            for k in range(4):
                if sums:
                    totals[k] += values[k] * value_at(weights, link)
                elif not takes_largest:
                    totals[k] += values[k] if chosen[k] == float32(pixel) else float32(0)
                elif values[k] > totals[k]:
                    totals[k], chosen[k] = values[k], float32(source)
                elif values[k] != values[k]:
                    totals[k] = values[k]
        store_values(out, int32(item * width), totals, 0, width)
        if takes_largest:
            store_values(choices, int32(item * width), chosen, 0, width)

    return gather
