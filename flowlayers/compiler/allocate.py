"""Makes a program runnable: drops work that nobody reads, and lets temporaries share memory."""

from __future__ import annotations

import collections
import itertools
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from flowlayers.compiler.device import Device
from flowlayers.compiler.kernels import HostCall, Map, Operation, Step
from flowlayers.compiler.program import Program
from flowlayers.compiler.views import Buffer, View

ALIGNMENT = 32
"""In floats: whole cache lines on a CPU, and whole memory transactions on a GPU."""


class SharedMemory:
    """The memory that a model's programs share, so that each new batch or image size does not bring its own."""

    def __init__(self, device: Device) -> None:
        self._device, self._arena, self.floats = device, None, 0
        self._prepared: weakref.WeakValueDictionary[Hashable, Buffer] = weakref.WeakValueDictionary()

    def arena(self, floats: int) -> Any:
        """One arena for programs whose results are read before another of them runs. It grows by being replaced."""
        if floats > self.floats:
            self._arena, self.floats = None, 0  # The old one can go before the new one comes.
            self._arena, self.floats = self._device.allocate(floats, float("nan")), floats
        return self._arena

    def prepared(self, recipe: Hashable, size: int) -> Buffer:
        """The array for what `recipe` makes from the parameters. It lasts while a program holds it."""
        if (buffer := self._prepared.get(recipe)) is None:
            buffer = self._prepared[recipe] = Buffer(size, self._device.allocate(size, float("nan")))
        return buffer


class Layout:
    """The operations of a program that matter, and a place in one arena for each temporary.

    The host may write or read the `visible` views at any time. Any other temporary lives only from its first use to
    its last, so an operation may be run again only after those before it.
    """

    def __init__(self, program: Program, visible: Iterable[View] = (), steady: Iterable[View] = ()) -> None:
        """Operations that depend on `steady` views alone are set apart as the `preparation`, whose results last."""
        pinned = {view.buffer for view in visible}
        self._program = program
        self.operations = _needed(program.operations, pinned)
        early = _steady(self.operations, {view.buffer for view in steady})
        self.preparation = [self.operations.pop(number) for number in early]
        prepared = {buffer for operation in self.preparation for buffer in operation.writes}
        read = pinned.union(buffer for operation in self.operations.values() for buffer in operation.reads)
        self._lasting = prepared & read
        spans = _lifetimes([*self.preparation, *self.operations.values()], pinned)
        self._places, self.arena_floats = _place({key: span for key, span in spans.items() if key not in self._lasting})
        self.floats = self.arena_floats + sum(map(_aligned_size, self._lasting))

    def link(self, *cuts: int, shared: SharedMemory | None = None, own_arena: bool = True) -> list[Callable[[], None]]:
        """The program as functions to call in turn, cut before the operations numbered in `cuts`.

        The results of its preparation lie in `shared`, and without `own_arena` so do its temporaries.
        """
        device = self._program.device
        shared, recipes = shared or SharedMemory(device), _recipes(self.preparation)
        # NaN makes a kernel that reads what nobody wrote fail loudly.
        arena = device.allocate(self.arena_floats, float("nan")) if own_arena else shared.arena(self.arena_floats)
        for buffer, start in self._places.items():
            buffer.storage = device.part(arena, start, buffer.size)
        self._prepared = {buffer: shared.prepared(recipes[buffer], buffer.size) for buffer in self._lasting}
        for buffer, common in self._prepared.items():
            buffer.storage = common.storage
        return [
            bind(device, [operation for number, operation in self.operations.items() if start <= number < stop])
            for start, stop in itertools.pairwise([0, *cuts, len(self._program.operations)])
        ]

    def release(self) -> None:
        """Frees the memory of a program that will not run again.

        Tensors and programs refer to each other, so left alone they would hold it until the next full garbage
        collection, and that is triggered by a count of objects and not by their size.
        """
        for buffer in (*self._places, *self._lasting):
            buffer.storage = None
        self._program.operations.clear()


def bind(device: Device, steps: Sequence[Step]) -> Callable[[], None]:
    """One function that runs `steps`: on the device, but for the host's calls between them."""
    calls: list[Callable[[], None]] = []
    operations: list[Operation] = []
    for step in steps:
        if isinstance(step, HostCall):
            calls += [device.bind(operations), device.flush, step.call] if operations else [device.flush, step.call]
            operations = []
        else:
            operations.append(step)
    if not calls:
        return device.bind(operations)
    calls += [device.bind(operations)] if operations else []

    def run() -> None:
        for call in calls:
            call()

    return run


def _steady(operations: dict[int, Step], steady: set[Buffer]) -> list[int]:
    writers = collections.Counter(buffer for operation in operations.values() for buffer in set(operation.writes))
    steady, numbers = steady - writers.keys(), []
    for number, operation in operations.items():
        alone = all(writers[buffer] == 1 and buffer.storage is None for buffer in operation.writes)
        if alone and not isinstance(operation, HostCall) and operation.reads and steady.issuperset(operation.reads):
            steady.update(operation.writes)
            numbers.append(number)
    return numbers


def _recipes(preparation: Sequence[Step]) -> dict[Buffer, Hashable]:
    """For each result of the preparation, a key that is equal in all programs that compute it in the same way."""
    recipes: dict[Buffer, Hashable] = {}
    for operation in preparation:
        recipe: Hashable = object()
        if isinstance(operation, Map):
            inputs = tuple((recipes.get(v.buffer, v.buffer), v.offset, v.shape, v.strides) for v in operation.inputs)
            outputs = tuple((v.buffer.size, v.offset, v.shape, v.strides) for v in operation.outputs)
            recipe = replace(operation, inputs=(), outputs=()), inputs, outputs
        recipes |= {buffer: (recipe, number) for number, buffer in enumerate(operation.writes)}
    return recipes


def _needed(operations: Sequence[Step], pinned: set[Buffer]) -> dict[int, Step]:
    wanted, needed = set(pinned), []
    for number, operation in reversed(list(enumerate(operations))):
        seen = any(buffer in wanted or buffer.storage is not None for buffer in operation.writes)
        if seen or isinstance(operation, HostCall):
            wanted.update(operation.reads)
            needed.append((number, operation))
    return dict(reversed(needed))


def _lifetimes(operations: Sequence[Step], pinned: set[Buffer]) -> dict[Buffer, tuple[int, int]]:
    spans: dict[Buffer, tuple[int, int]] = {}
    for number, operation in enumerate(operations):
        for buffer in (*operation.reads, *operation.writes):
            spans[buffer] = (spans.get(buffer, (number,))[0], number)
    spans.update(dict.fromkeys(pinned, (0, len(operations))))
    return {buffer: span for buffer, span in spans.items() if buffer.storage is None}


def _aligned_size(buffer: Buffer) -> int:
    return -(-buffer.size // ALIGNMENT) * ALIGNMENT


def _place(spans: dict[Buffer, tuple[int, int]]) -> tuple[dict[Buffer, int], int]:
    """Largest first, each buffer takes the lowest place that is free for all its life."""
    taken: list[tuple[int, int, int, int]] = []
    places = {}
    for buffer in sorted(spans, key=lambda buffer: -buffer.size):
        born, dies = spans[buffer]
        size, start = _aligned_size(buffer), 0
        for low, high, _, _ in sorted(other for other in taken if other[2] <= dies and born <= other[3]):
            if start + size <= low:
                break
            start = max(start, high)
        places[buffer] = start
        taken.append((start, start + size, born, dies))
    return places, max((high for _, high, _, _ in taken), default=ALIGNMENT)
