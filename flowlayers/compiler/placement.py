"""Places temporaries in one stretch of memory, which those with separate lifetimes share."""

from __future__ import annotations

import collections
from collections.abc import Sequence

import numpy as np

from flowlayers.compiler.kernels import Step
from flowlayers.compiler.views import Buffer

ALIGNMENT = 32
"""In floats: whole cache lines on a CPU, and whole memory transactions on a GPU."""


def lifetimes(steps: Sequence[Step]) -> dict[Buffer, tuple[int, int]]:
    """The numbers of the first and the last step that use each buffer."""
    spans: dict[Buffer, tuple[int, int]] = {}
    for number, step in enumerate(steps):
        for buffer in (*step.reads, *step.writes):
            spans[buffer] = (spans.get(buffer, (number,))[0], number)
    return spans


def count_users(steps: Sequence[Step]) -> collections.Counter[Buffer]:
    """How many of the steps read or write each buffer."""
    return collections.Counter(buffer for step in steps for buffer in {*step.reads, *step.writes})


def aligned_size(buffer: Buffer) -> int:
    return -(-buffer.size // ALIGNMENT) * ALIGNMENT


def place(spans: dict[Buffer, tuple[int, int]]) -> tuple[dict[Buffer, int], int]:
    """Largest first, each buffer takes the lowest place that is free for all its life. Gives the arena's size too."""
    taken = np.zeros((4, len(spans)), np.int64)
    """The start, end, first use and last use of the buffers so far, in the order of their starts."""
    places = {}
    for count, buffer in enumerate(sorted(spans, key=lambda buffer: -buffer.size)):
        (born, dies), size = spans[buffer], aligned_size(buffer)
        starts, ends, births, deaths = taken[:, :count]
        alive = (births <= dies) & (born <= deaths)
        free_from = np.maximum.accumulate(np.append(0, ends[alive]))
        fits = np.append(free_from[:-1] + size <= starts[alive], True)
        start = places[buffer] = int(free_from[fits.argmax()])
        at = np.searchsorted(starts, start)
        taken[:, at + 1 : count + 1] = taken[:, at:count]
        taken[:, at] = start, start + size, born, dies
    return places, int(taken[1].max(initial=ALIGNMENT))
