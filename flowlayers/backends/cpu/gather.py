"""Gather: for each output pixel, a vector of channels stays in a register while its sources are walked."""

from __future__ import annotations

import math
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from flowlayers.backends.cpu.compiling import Launch, Static, kernel
from flowlayers.backends.cpu.team import task_count
from flowlayers.backends.cpu.vectors import INDEX, Vectors
from flowlayers.backends.llvm import FLOAT
from flowlayers.compiler.kernels import Gather


def launch_gather(operation: Gather, threads: int) -> Launch:
    images, targets, channels = operation.out.shape
    arrays = tuple(view.buffer.storage[view.offset :] for view in (operation.x, operation.out, operation.choices))
    cost = images * (len(operation.sources) + targets) * (channels / 4 + 2)
    tasks = task_count(cost, threads)
    sizes = (images, operation.x.shape[1], targets, channels)
    links = (operation.starts, operation.sources, operation.weights)
    return Launch(gather, tasks, cost, tasks, sizes, Static(operation.rule), arrays, links)


@kernel
def gather(task: int, _: Any, tasks: int, sizes: Any, rule: Any, arrays: Any, links: Any) -> None:
    images, sources, targets, channels = sizes
    starts = links[0]
    first, last = images * targets * task // tasks, images * targets * (task + 1) // tasks
    for image in range(first // targets, (last + targets - 1) // targets):
        for pixel in range(max(first - image * targets, 0), min(last - image * targets, targets)):
            places = (image * sources * channels, (image * targets + pixel) * channels)
            _gather_pixel(rule, arrays, links, (pixel, channels, starts[pixel] + 0, starts[pixel + 1] + 0), places)


@intrinsic
def _gather_pixel(_: Any, rule: Any, arrays: Any, links: Any, indices: Any, places: Any) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> None:
        vectors = Vectors(builder)
        (x, out, choices), (_, sources, weights), (pixel, channels, first, last), (image, target) = (
            cgutils.unpack_tuple(builder, argument, len(kind))
            for argument, kind in zip(arguments[1:], signature.args[1:], strict=True)
        )

        def spread(index: ir.Value) -> ir.Value:
            return vectors.splat(builder.sitofp(index, FLOAT))

        def gather_vector(channel: ir.Value, count: ir.Value | None) -> None:
            total = vectors.variable(vectors.literal(-math.inf if rule.value == "maximum" else 0.0))
            choice = vectors.variable(vectors.literal(-1.0))
            with cgutils.for_range_slice(builder, first, last, INDEX(1)) as (link, _):
                source = vectors.entry(sources, link)
                place = (image, builder.mul(source, channels), channel)
                value, so_far = vectors.load(vectors.at(x, *place), count), builder.load(total)
                if rule.value == "sum":
                    so_far = vectors.fma(value, vectors.splat(builder.load(vectors.at(weights, link))), so_far)
                elif rule.value == "chosen":
                    mine = vectors.primitive("equal", vectors.load(vectors.at(choices, *place), count), spread(pixel))
                    so_far = builder.fadd(so_far, vectors.where(mine, value, 0.0))
                else:
                    better = vectors.primitive("less", so_far, value)
                    builder.store(vectors.where(better, spread(source), builder.load(choice)), choice)
                    so_far = vectors.maximum(value, so_far)
                builder.store(so_far, total)
            vectors.store(vectors.at(out, target, channel), builder.load(total), count)
            if rule.value == "maximum":
                vectors.store(vectors.at(choices, target, channel), builder.load(choice), count)

        vectors.sweep(INDEX(0), channels, gather_vector)

    return types.void(rule, arrays, links, indices, places), emit
