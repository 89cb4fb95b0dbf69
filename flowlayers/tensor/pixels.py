"""Operations that make each output pixel from a few input pixels, the same way in every channel."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from flowlayers.compiler.kernels import Gather
from flowlayers.compiler.views import View, channels_last
from flowlayers.errors import NetError
from flowlayers.tensor.tensor import Tensor

Line = Sequence[Mapping[int, float]]
"""For each output position along one axis: the weight of each input position that it reads."""
LONGEST_RUN = 64
"""The most terms that one kernel adds in a row. The rounding error of a float32 sum grows with their number."""
MOST_CHOICES = 2**24
"""A maximum notes the pixel that it chose as a float32, which holds whole numbers exactly up to here."""


@dataclass(frozen=True, eq=False)
class Links:
    """A sparse matrix from the pixels of one (height, width) to those of another."""

    source_size: tuple[int, ...]
    target_size: tuple[int, ...]
    targets: np.ndarray
    sources: np.ndarray
    weights: np.ndarray

    @staticmethod
    def separable(source_size: tuple[int, ...], rows: Line, columns: Line) -> Links:
        down, across = (
            np.array([(i, j, weight) for i, read in enumerate(line) for j, weight in read.items()]).reshape(-1, 3).T
            for line in (rows, columns)
        )
        targets = np.add.outer(down[0] * len(columns), across[0]).astype(np.int32).ravel()
        sources = np.add.outer(down[1] * source_size[1], across[1]).astype(np.int32).ravel()
        weights = np.outer(down[2], across[2]).astype(np.float32).ravel()
        return Links(source_size, (len(rows), len(columns)), targets, sources, weights)

    def transposed(self) -> Links:
        return Links(self.target_size, self.source_size, self.sources, self.targets, self.weights)

    def squared(self) -> Links:
        return replace(self, weights=self.weights**2)

    def sum(self, x: Tensor) -> Tensor:
        """The weighted sum of each output pixel's sources. Long sums are taken as a tree of short runs."""
        counts = np.bincount(self.targets, minlength=math.prod(self.target_size))
        if counts.max() <= LONGEST_RUN:
            return self._gather("sum", x, x)
        runs, order = -(-counts // LONGEST_RUN), np.argsort(self.targets, kind="stable")
        place_in_sum = np.arange(len(order)) - np.repeat(np.cumsum(counts) - counts, counts)
        run_numbers = np.repeat(np.cumsum(runs) - runs, counts) + place_in_sum // LONGEST_RUN
        # The sums of the runs are the pixels of an image with one row.
        row, owners = (1, int(runs.sum())), np.repeat(np.arange(len(runs)), runs)
        partial = Links(self.source_size, row, run_numbers, self.sources[order], self.weights[order]).sum(x)
        every = np.arange(row[1], dtype=np.int32)
        return Links(row, self.target_size, owners, every, np.ones(row[1], np.float32)).sum(partial)

    def maximum(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The first largest of each output pixel's sources, and which one that was."""
        choices = x.program.empty((*x.shape[:2], *self.target_size))
        return self._gather("maximum", x, choices), choices

    def return_to_chosen(self, gradient: Tensor, choices: Tensor) -> Tensor:
        """The gradient of `maximum`."""
        if math.prod(self.source_size) > MOST_CHOICES:
            raise NetError(f"the gradient of a maximum needs images of at most {MOST_CHOICES:,} pixels; train on crops")
        return self.transposed()._gather("chosen", gradient, choices)

    def _gather(self, rule: Any, x: Tensor, choices: Tensor) -> Tensor:
        out = x.program.empty((*x.shape[:2], *self.target_size))
        order = np.argsort(self.targets, kind="stable")
        starts = np.searchsorted(self.targets[order], np.arange(np.prod(self.target_size) + 1)).astype(np.int32)
        source = _by_pixel(x)
        noted = source if rule == "sum" else _by_pixel(choices)
        gather = Gather(rule, source, _by_pixel(out), noted, starts, self.sources[order], self.weights[order])
        x.program.operations.append(gather)
        return out


def _by_pixel(x: Tensor) -> View:
    images, channels, height, width = x.shape
    view = x.dense(channels_last(4))
    return View(view.buffer, view.offset, (images, height * width, channels), (height * width * channels, channels, 1))


def zero_padded(x: Tensor, top: int, bottom: int, left: int, right: int) -> Tensor:
    """(N, C, H, W) with a border of zeros.

    An expression is computed straight into its place there. Either way x is read from there from now on, so that it
    is held once, and a later call finds the border ready.
    """
    images, channels, height, width = x.shape
    shape = (images, channels, top + height + bottom, left + width + right)
    if any(wanted > held for wanted, held in zip((top, bottom, left, right), x.zeros_around, strict=True)):
        padded = x.program.empty(shape)
        middle = padded[:, :, top : top + height]
        padded[:, :, :top] = padded[:, :, top + height :] = 0
        middle[:, :, :, :left] = middle[:, :, :, left + width :] = 0
        middle[:, :, :, left : left + width] = x
        x.view, x.zeros_around = middle[:, :, :, left : left + width].view, (top, bottom, left, right)
    view = x.stored()
    return x.program.tensor(
        replace(view, offset=view.offset - top * view.strides[2] - left * view.strides[3], shape=shape)
    )
