"""A program: a list of the four operations, and the ways to add them for views of memory."""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from flowlayers.compiler.cuts import even_counts
from flowlayers.compiler.device import Device
from flowlayers.compiler.formula import ADD, COPY, FILL, RELU, Formula
from flowlayers.compiler.kernels import Gather, Map, Matrices, Product, Reduce, Step
from flowlayers.compiler.listing import Listing
from flowlayers.compiler.matrices import as_matrices, in_panels, letter_groups
from flowlayers.compiler.views import Buffer, View, merge_axes
from flowlayers.tensor.graph import Origin
from flowlayers.tensor.image_ops import PixelMatrix
from flowlayers.tensor.shapes import Shape

LONGEST_PRODUCT = 2**15
"""The sum of a product is cut into parts of at most this many terms, since its rounding error grows with its length."""

Loop = tuple[int, Shape]
"""A loop's length, and its stride in each view."""


class Program:
    """Operations for one device, in the order in which they will run."""

    def __init__(self, device: Device, records: int = 1, weights_are_fixed: bool = False) -> None:
        """Long sums are cut where one of the batch's `records` ends, so that they can join chains."""
        self.device, self._records, self._weights_are_fixed = device, max(1, records), weights_are_fixed
        self._from_weights: set[Buffer] = set()
        """The temporaries that are made from parameters alone."""
        self.operations: list[Step] = []
        self.origins: list[Origin] = []
        """The layer that each operation serves."""
        self.pauses: list[int] = []
        """The numbers of the operations before which the host takes over."""
        self.inputs: list[View] = []
        self.outputs: dict[str, View] = {}
        self.cached: dict[Hashable, View] = {}
        """Intermediate results that a later operation may ask for again."""

    def map(
        self, formula: Formula, constants: Sequence[float], inputs: Sequence[View], outputs: Sequence[View]
    ) -> None:
        """The outputs have one shape, to which the inputs are broadcast."""
        shape, order = outputs[0].shape, outputs[0].order
        if inputs and all(self._is_weight(view) for view in inputs):
            self._from_weights.update(view.buffer for view in outputs)
        if 0 not in shape:
            views = [view.broadcast(shape).transpose(order) for view in (*inputs, *outputs)]
            for loops in _four_loops(views, merge_axes(views[0].shape, [view.strides for view in views])):
                self.operations.append(Map(formula, tuple(constants), loops[: len(inputs)], loops[len(inputs) :]))

    def copy(self, source: View, target: View) -> None:
        """Does nothing if the values are there already."""
        if not source.coincides_with(target):
            self.map(COPY, (), [source], [target])

    def zero(self, target: View) -> None:
        self.map(FILL, (0.0,), [], [target])

    def add(self, source: View, target: View) -> None:
        self.map(ADD, (), [target, source], [target])

    def reduce(
        self,
        combine: str,
        formula: Formula,
        constants: Sequence[float],
        inputs: Sequence[View],
        outputs: Sequence[View],
        extent: Shape,
    ) -> None:
        """Combines a formula's values over the axes of `extent` on which the outputs, dense and alike, have size 1.

        Each launch combines short runs, and the next one combines their results. That tree does not depend on the
        number of threads, and keeps float32 sums accurate.
        """
        whole = next((view for view in inputs if view.shape == extent and 0 not in view.strides), outputs[0])
        views = [view.broadcast(extent).transpose(whole.order) for view in (*inputs, outputs[0])]
        loops = merge_axes(views[-1].shape, [view.strides for view in views])
        kept = [loop for loop in loops if loop[1][-1]]
        # Of the loops to reduce, the innermost that is long enough to be worth a launch.
        *others, (length, strides) = sorted((x for x in loops if not x[1][-1]), key=lambda loop: min(loop[0], 7))

        # `others` are left to the next launch. With nothing else to vectorise over, the run itself is folded.
        if not kept and not others and length > 256:
            width = max(divisor for divisor in range(1, 65) if length % divisor == 0)
            others = [(width, strides)]
            length, strides = length // width, tuple(stride * width for stride in strides)
        # The partial results of each record stay together, so that the next launch can join the same chain.
        size = math.prod(outputs[0].shape)
        leads = self.device.caches and len(kept) > 1 and kept[0][0] * kept[0][1][-1] == size
        lead = [kept.pop(0)] if leads else []
        left = rest = lead[0][1][-1] if lead else size
        for count, steps in reversed(others) if self.device.caches else others:
            kept.insert(0, (count, (*steps[:-1], left)))
            left *= count
        *outer, inner = kept or [(1, (0,) * len(views))]
        is_contiguous = any(a == 1 and (b or inner[0] == 1) for a, b in zip(strides[:-1], inner[1], strict=False))
        chunk = self.device.run_length(length, inner[0])
        if is_contiguous:
            chunk = max(chunk, self.device.least_contiguous_run)
        elif self.device.caches and length > chunk:
            axes = [n for n, stride in zip(views[-1].shape, views[-1].strides, strict=True) if stride == 0]
            runs = [length // count for count in self._even_counts(axes if math.prod(axes) == length else [length])]
            chunk = min((run for run in runs if max(32, chunk // 2) <= run <= 256), default=chunk)
        rows = -(-length // chunk) * left // rest
        shape = (size // rest, rows, rest)
        partials = outputs if rows == 1 else [View.dense(shape) for _ in outputs]
        lead = [(count, (*steps[:-1], rows * rest)) for count, steps in lead]
        nest = [*lead, *outer, (length, (*strides[:-1], left)), inner]
        nest = [(count, steps[:-1] + steps[-1:] * len(outputs)) for count, steps in nest]
        for launch in _four_loops([*inputs, *partials], nest):
            operands = launch[: len(inputs)], launch[len(inputs) :]
            self.operations.append(Reduce(formula, tuple(constants), *operands, combine, chunk, is_contiguous))
        if rows > 1:
            flat = [replace(view, shape=(shape[0], 1, rest), strides=(rest, rest, 1)) for view in outputs]
            self.reduce(combine, Formula(len(flat), 0, (), tuple(range(len(flat)))), (), partials, flat, shape)

    def product(self, spec: str, a: View, b: View, out: View, bias: View | None = None, relu: bool = False) -> None:
        """out = np.einsum(spec, a, b) + bias, with a long sum taken in parts. The result should end with axes of b.

        `bias` is flat, with a value for each combination of the result's axes that b has too.
        """
        left, right, target = self._operands(spec, a, b, out)
        counts = len(left.stack), len(left.rows), len(right.columns), len(left.columns)
        splits = -(-counts[3] // LONGEST_PRODUCT)
        is_bias_in_parts = bias is None or self.device.splits_biased_sums
        # Weights that lie in panels cost nothing to share out by their columns, which leaves the product its tail.
        is_in_panels = self._weights_are_fixed and self._is_weight(b) and self.device.panel_width(counts[2])
        if is_bias_in_parts and not is_in_panels:
            splits = max(splits, self.device.depth_splits(*counts))
        if self.device.caches and bias is None and not self._is_weight(b):
            splits = max(splits, self._splits_for_chains(spec, a, b, out))
        if splits == 1:
            self.operations.append(Product(left, right, target, bias, rectify=relu))
            return
        parts = View.dense((splits, *out.shape))
        target = as_matrices(spec, a, b, parts.select([0]))[2]
        self.operations.append(Product(left, right, target, bias if is_bias_in_parts else None, splits))
        total = out if out.is_dense() else View.dense(out.shape)
        self.reduce("add", COPY, (), [parts], [total.broadcast((1, *out.shape))], parts.shape)
        if bias and not is_bias_in_parts:
            operands, result = spec.split("->")
            sizes = [
                size if letter in operands.split(",")[1] else 1 for letter, size in zip(result, out.shape, strict=True)
            ]
            self.add(bias.reshaped(tuple(sizes)), total)
        if relu:
            self.map(RELU, (), [total], [out])
        else:
            self.copy(total, out)

    def whole_product(self, spec: str, a: View, b: View, out: View, add: bool = False) -> None:
        """A product in one launch. With `add` it is added to `out`, whose entries may then overlap as windows do.

        For that, the first of the result's axes from a must be the image, and those from b the taps and the channel.
        """
        left, right, target = self._operands(spec, a, b, out)
        right_letters, result = spec.split(",")[1].split("->")
        images = next(size for letter, size in zip(result, out.shape, strict=True) if letter not in right_letters)
        scatter = (images, len(right.columns) // out.shape[-1]) if add else None
        self.operations.append(Product(left, right, target, scatter=scatter))

    def gather(
        self,
        rule: Any,
        matrix: PixelMatrix,
        x: View,
        out: View,
        choices: View | None = None,
        notes_choices: bool = True,
    ) -> None:
        """All views are dense images that lie channels-last."""
        order = np.argsort(matrix.targets, kind="stable")
        starts = np.searchsorted(matrix.targets[order], np.arange(math.prod(matrix.target_size) + 1)).astype(np.int32)
        x, out, choices = (_by_pixel(view) for view in (x, out, choices or x))
        self.operations.append(
            Gather(
                rule,
                x,
                out,
                choices,
                starts,
                matrix.sources[order],
                matrix.weights[order].astype(np.float32),
                notes_choices,
            )
        )

    def __str__(self) -> str:
        return Listing(self.operations, self.origins, {}).of(self.operations)

    def _is_weight(self, view: View) -> bool:
        return view.buffer.storage is not None or view.buffer in self._from_weights

    def _even_counts(self, sizes: Sequence[int]) -> Iterator[int]:
        first, *rest = [size for size in sizes if size > 1] or [1]
        return even_counts([first, *rest] if first % self._records else [self._records, first // self._records, *rest])

    def _splits_for_chains(self, spec: str, a: View, b: View, out: View) -> int:
        """A weight gradient is summed record by record, or row by row, if those sums are small beside its operands."""
        sizes = [a.shape[spec.index(letter)] for letter in letter_groups(spec)[3]]
        most = min((a.buffer.size + b.buffer.size) // (2 * math.prod(out.shape)), math.prod(sizes) // 128)
        counts = (
            count for count in self._even_counts(sizes) if count <= (most if count == self._records else most // 16)
        )
        return max(counts, default=1)

    def _operands(self, spec: str, a: View, b: View, out: View) -> tuple[Matrices, Matrices, Matrices]:
        """A weight is first laid out in the device's panels, if that is done only once or serves many rows."""
        left, right, target = as_matrices(spec, a, b, out)
        if self._is_weight(b) and len(right.columns) > 1 and (self._weights_are_fixed or len(left.rows) >= 128):
            right, copies = in_panels(spec, b, self.device) or (right, [])
            for source, panels in copies:
                self.copy(source, panels)
        return left, right, target


def _by_pixel(view: View) -> View:
    images, channels, height, width = view.shape
    return View(view.buffer, view.offset, (images, height * width, channels), (height * width * channels, channels, 1))


def _four_loops(views: Sequence[View], loops: Sequence[Loop]) -> Iterator[tuple[View, ...]]:
    """The views with `loops` as their four axes. Further loops, which are rare, are unrolled into several launches."""
    padded = [(1, (0,) * len(views))] * (4 - len(loops)) + list(loops)
    outer, inner = padded[:-4], padded[-4:]
    for index in itertools.product(*(range(size) for size, _ in outer)):
        yield tuple(
            View(
                view.buffer,
                view.offset + sum(i * strides[which] for i, (_, strides) in zip(index, outer, strict=True)),
                tuple(size for size, _ in inner),
                tuple(strides[which] for _, strides in inner),
            )
            for which, view in enumerate(views)
        )
