"""Gather: for each output pixel, a vector of channels stays in a register while its sources are walked."""

from __future__ import annotations

import math
from collections.abc import Sequence

from llvmlite import ir

from flowlayers.backends.cpu.compiling import emitted
from flowlayers.backends.cpu.launch import PARAMETERS, At, Launch
from flowlayers.backends.cpu.team import task_count
from flowlayers.backends.cpu.vectors import FLOATS, INDEX, LANES, TABLE, Vectors
from flowlayers.backends.llvm import INT
from flowlayers.compiler.kernels import Gather


def launch_gather(operation: Gather, threads: int) -> Launch:
    images, targets, channels = operation.out.shape
    arrays = tuple(At(view.buffer, view.offset) for view in (operation.x, operation.out, operation.choices))
    cost = images * (len(operation.sources) + targets) * (channels / 4 + 2)
    tasks = task_count(cost, threads)
    sizes = (tasks, images, operation.x.shape[1], targets, channels)
    links = (operation.weights, operation.starts, operation.sources)
    function = emitted(
        _gather, PARAMETERS, operation.rule, operation.rule == "maximum" and operation.notes_choices, LANES
    )
    return Launch(function, tasks, cost, (sizes, arrays, links))


def _gather(builder: ir.IRBuilder, arguments: Sequence[ir.Value], rule: str, notes_choices: bool, lanes: int) -> None:
    outer, (task, _, _, given) = Vectors(builder, lanes), arguments
    words = outer.words(given)
    tasks, images, source_count, target_count, channels = (next(words) for _ in range(5))
    x, out, choices, weights, starts, sources = (
        builder.inttoptr(next(words), kind) for kind in (*[FLOATS] * 4, TABLE, TABLE)
    )

    def gather_vector(vectors: Vectors, channel: ir.Value, count: ir.Value | None) -> None:
        total = vectors.variable(vectors.literal(-math.inf if rule == "maximum" else 0.0))
        choice = vectors.variable(vectors.literal(-1))
        own = vectors.to_float(vectors.splat(builder.trunc(pixel, INT)))
        with vectors.loop(*links) as link:
            source = vectors.entry(sources, link)
            place = (image, builder.mul(source, channels), channel)
            value, so_far = vectors.load(vectors.at(x, *place), count), builder.load(total)
            if rule == "sum":
                so_far = vectors.fma(value, vectors.splat(builder.load(vectors.at(weights, link))), so_far)
            elif rule == "chosen":
                mine = vectors.primitive("equal", vectors.load(vectors.at(choices, *place), count), own)
                so_far = builder.fadd(so_far, vectors.where(mine, value, 0.0))
            else:
                better = vectors.primitive("less", so_far, value)
                builder.store(
                    vectors.where(better, vectors.splat(builder.trunc(source, INT)), builder.load(choice)), choice
                )
                so_far = vectors.maximum(so_far, value)
            builder.store(so_far, total)
        target = (builder.mul(number, channels), channel)
        vectors.store(vectors.at(out, *target), builder.load(total), count)
        if notes_choices:
            vectors.store(vectors.at(choices, *target), vectors.to_float(builder.load(choice)), count)

    pixels = builder.mul(images, target_count)
    first, last = (builder.udiv(builder.mul(pixels, end), tasks) for end in (task, builder.add(task, INDEX(1))))
    with outer.loop(first, last) as number:
        pixel = builder.urem(number, target_count)
        image = builder.mul(builder.udiv(number, target_count), builder.mul(source_count, channels))
        links = outer.entry(starts, pixel), outer.entry(starts, builder.add(pixel, INDEX(1)))
        outer.sweep(INDEX(0), channels, gather_vector, wide=4)
