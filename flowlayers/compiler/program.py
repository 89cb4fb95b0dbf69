"""A program: the list of operations that tensors record."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from flowlayers.compiler.device import Device
from flowlayers.compiler.kernels import Map, Matrices, Product, Reduce, Step
from flowlayers.compiler.tracing import four_loops, trace
from flowlayers.compiler.views import Buffer, Shape, View, channels_last, dense_strides, merge_axes
from flowlayers.tensor.tensor import Tensor, memory_order

LONGEST_PRODUCT = 2**15
"""The sum of a product is cut into parts of at most this many terms, since its rounding error grows with its length."""


class Program:
    """Operations for one device, in the order in which they will run."""

    def __init__(self, device: Device, weights_are_steady: bool = False) -> None:
        """With `weights_are_steady`, work on weights alone will be done once and not for each batch."""
        self.device, self.weights_are_steady = device, weights_are_steady
        self.operations: list[Step] = []
        self.cuts_expressions = True
        self.remembered: dict[Any, Tensor] = {}
        """Results that a later pass may ask for again."""

    @contextlib.contextmanager
    def uncut(self) -> Iterator[None]:
        """Expressions that are built in here stay whole, however many arrays they read."""
        self.cuts_expressions = False
        try:
            yield
        finally:
            self.cuts_expressions = True

    def tensor(self, view: View) -> Tensor:
        return Tensor(self, view.shape, view)

    def empty(self, shape: Shape, order: Sequence[int] | None = None) -> Tensor:
        """A temporary array, channels-last unless `order` says otherwise."""
        return self.tensor(View.dense(shape, channels_last(len(shape)) if order is None else order))

    def full(self, shape: Shape, value: float) -> Tensor:
        return Tensor(self, shape, step="constant", arguments=(float(value),))

    def constant(self, values: Any) -> Tensor:
        if np.ndim(values) == 0:
            return self.full((), values)
        view = self.device.array(np.shape(values))
        self.device.write(view, values)
        return self.tensor(view)

    def assign(self, *pairs: tuple[Tensor, Any]) -> None:
        """Sets each target to its value in one pass; every value sees the targets as they were. One shape for all."""
        outputs = [target.stored() for target, _ in pairs]
        shape, order = outputs[0].shape, outputs[0].order
        if 0 in shape:
            return
        formula, constants, inputs = trace([self._real(value) for _, value in pairs])
        views = [view.broadcast(shape).transpose(order) for view in (*inputs, *outputs)]
        for loops in four_loops(views, merge_axes(views[0].shape, [view.strides for view in views])):
            self.operations.append(Map(formula, constants, loops[: len(inputs)], loops[len(inputs) :]))

    def deliver(self, target: View, value: Tensor) -> None:
        """Leaves `value` in `target`. A temporary of the same layout is not copied, but computed there."""
        source = value.view
        if source and source.buffer.storage is None and source.buffer.size == target.buffer.size:
            same_walk = merge_axes(target.shape, [source.strides]) == merge_axes(target.shape, [target.strides])
            if same_walk and source.shape == target.shape:
                source.buffer.storage = target.buffer.storage
                return
        self.assign((self.tensor(target), value))

    def reduce(self, combine: Literal["add", "maximum"], values: Sequence[Tensor], axes: Sequence[int]) -> list[Tensor]:
        """Reduces several expressions of one shape in one pass, keeping `axes` with size 1.

        Each launch combines short runs, and the next one combines their results. That tree does not depend on the
        number of threads, and keeps float32 sums accurate.
        """
        shape = np.broadcast_shapes(*(value.shape for value in values))
        order = memory_order(values, shape)
        result_shape = tuple(1 if axis in axes else size for axis, size in enumerate(shape))
        if result_shape == shape:
            return [self._real(value) for value in values]
        formula, constants, inputs = trace([self._real(value) for value in values])
        result = View.dense(result_shape, order)
        views = [view.broadcast(shape).transpose(order) for view in (*inputs, result)]
        loops = merge_axes(views[-1].shape, [view.strides for view in views])
        kept = [loop for loop in loops if loop[1][-1]]
        # Of the loops to reduce, the innermost that is long enough to be worth a launch.
        *others, (length, strides) = sorted(
            (loop for loop in loops if not loop[1][-1]), key=lambda loop: min(loop[0], 7)
        )

        # `others` are left to the next launch. With nothing else to vectorise over, the run itself is folded.
        if not kept and not others and length > 256:
            width = max(divisor for divisor in range(1, 65) if length % divisor == 0)
            others = [(width, strides)]
            length, strides = length // width, tuple(stride * width for stride in strides)
        left = result.buffer.size
        for size, steps in others:
            kept.insert(0, (size, (*steps[:-1], left)))
            left *= size
        *outer, inner = kept or [(1, (0,) * len(views))]
        chunk = self.device.run_length(length, inner[0])
        runs = -(-length // chunk)
        partials = [Buffer(runs * left) for _ in values]

        def widened(steps: Shape) -> Shape:
            return steps[:-1] + steps[-1:] * len(values)

        nest = [(size, widened(steps)) for size, steps in (*outer, (length, (*strides[:-1], left)), inner)]
        for launch in four_loops([*inputs, *(replace(result, buffer=buffer) for buffer in partials)], nest):
            operands = launch[: len(inputs)], launch[len(inputs) :]
            self.operations.append(Reduce(formula, constants, *operands, combine, chunk))
        stacked = (runs * left // result.buffer.size, result.buffer.size)
        totals = self.reduce(combine, [self.tensor(View.dense(stacked, buffer=buffer)) for buffer in partials], [0])
        return [total.strided(result.shape, result.strides) for total in totals]

    def einsum(
        self,
        spec: str,
        a: Tensor,
        b: Tensor,
        *,
        bias: Tensor | None = None,
        into: Tensor | None = None,
        add: bool = False,
    ) -> Tensor:
        """A matrix product in NumPy's einsum notation. The result is row-major, so end it with letters of `b`.

        `bias` has the result's axes that `b` has too. `into` takes the product in place of a new result, or with `add`
        has it added. It may then be overlapping windows, if its first axis from `a` is the image, and the axes from `b`
        are the taps and then the channel.
        """
        operands, result = spec.split("->")
        left, right = operands.split(",")
        sizes = dict(zip(left + right, a.shape + b.shape, strict=True))
        stack = [letter for letter in result if letter in left and letter in right]
        rows = [letter for letter in result if letter not in right]
        columns = [letter for letter in result if letter not in left]
        depth = [letter for letter in left if letter not in result]
        counts = [math.prod(sizes[letter] for letter in group) for group in (stack, rows, columns, depth)]

        def matrices(view: View, letters: str, down: list[str], across: list[str]) -> Matrices:
            tables = [view.offsets([letters.index(letter) for letter in group]) for group in (stack, down, across)]
            return Matrices(view.buffer, tables[0] + view.offset, *tables[1:])

        factors = matrices(a.stored(), left, rows, depth), matrices(b.stored(), right, depth, columns)
        if into is not None:
            scatter = (sizes[rows[0]], counts[2] // sizes[columns[-1]]) if add else None
            self.operations.append(Product(*factors, matrices(into.stored(), result, rows, columns), scatter=scatter))
            return into
        shape = tuple(sizes[letter] for letter in result)
        splits = -(-counts[3] // LONGEST_PRODUCT)
        if bias is None or self.device.splits_biased_sums:
            splits = max(splits, self.device.depth_splits(*counts))
        elif splits > 1:  # Each part would add the bias.
            return self.einsum(spec, a, b) + bias.reshape(*(sizes[each] if each in right else 1 for each in result))
        partials = View.dense((splits, *shape))
        out = matrices(View(partials.buffer, 0, shape, dense_strides(shape)), result, rows, columns)
        self.operations.append(Product(*factors, out, None if bias is None else bias.dense(), splits))
        return self.tensor(partials).sum(0)

    def rectify_in_place(self, x: Tensor) -> bool:
        """If the last operation is the product that gave `x`, has it apply a ReLU as it stores."""
        last = self.operations[-1] if self.operations else None
        if not (isinstance(last, Product) and x.view and x.view.buffer is last.out.buffer and not last.scatter):
            return False
        self.operations[-1] = replace(last, rectify=True)
        return True

    def _real(self, value: Any) -> Tensor:
        return value.real() if isinstance(value, Tensor) else self.constant(value)
