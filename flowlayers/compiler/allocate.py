"""The pass that gives each temporary of a program its place, so that those with separate lifetimes share memory."""

from __future__ import annotations

import collections
import itertools
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from flowlayers.compiler.chains import chained
from flowlayers.compiler.device import Device
from flowlayers.compiler.kernels import HostCall, Map, Step
from flowlayers.compiler.listing import Listing
from flowlayers.compiler.placement import aligned_size, lifetimes, place
from flowlayers.compiler.program import Program
from flowlayers.compiler.tails import with_tails
from flowlayers.compiler.views import Buffer, View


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

    def prepared(self, key: Hashable, size: int) -> Buffer:
        """The array for what `key` makes from the parameters. It lasts while a program holds it."""
        if (buffer := self._prepared.get(key)) is None:
            buffer = self._prepared[key] = Buffer(size, self._device.allocate(size, float("nan")))
        return buffer


def allocate(program: Program, fixed: Iterable[View] = (), chains: bool = True) -> Allocation:
    """Operations that depend on the `fixed` views alone are set apart as the preparation, whose results last.

    The others form `chains` if the device runs those.
    """
    pinned = {view.buffer for view in (*program.inputs, *program.outputs.values()) if view.buffer.size}
    operations = dict(enumerate(program.operations))
    early = _fixed_operations(operations, {view.buffer for view in fixed})
    preparation = {number: operations.pop(number) for number in early}
    prepared = {buffer for operation in preparation.values() for buffer in operation.writes}
    lasting = prepared & pinned.union(buffer for operation in operations.values() for buffer in operation.reads)
    stages = [
        [operations[number] for number in range(start, stop) if number in operations]
        for start, stop in itertools.pairwise([0, *program.pauses, len(program.operations)])
    ]
    if chains and (caches := program.device.caches):
        users = collections.Counter(buffer for stage in stages for buffer in lifetimes(stage))
        own = {buffer for buffer, count in users.items() if count == 1 and buffer.storage is None} - pinned - lasting
        stages = [chained(with_tails(stage, own), caches, own) for stage in stages]
    steps = [*preparation.values(), *itertools.chain.from_iterable(stages)]
    spans = lifetimes(steps) | dict.fromkeys(pinned, (0, len(steps)))
    places, floats = place({each: span for each, span in spans.items() if each.storage is None and each not in lasting})
    return Allocation(program, preparation, operations, stages, places, floats, lasting)


@dataclass(eq=False)
class Allocation:
    """A program's operations by their numbers, and the place in one arena of each temporary.

    The host may write or read the program's inputs and outputs at any time. Any other temporary lives only from its
    first use to its last, so an operation may be run again only after those before it.
    """

    program: Program
    preparation: dict[int, Step]
    operations: dict[int, Step]
    stages: list[list[Step]]
    """The operations as they run between the pauses, some of them in chains."""
    places: dict[Buffer, int]
    arena_floats: int
    lasting: set[Buffer]
    """The results of the preparation."""

    @property
    def floats(self) -> int:
        return self.arena_floats + sum(map(aligned_size, self.lasting))

    def link(self, shared: SharedMemory | None = None, own_arena: bool = True) -> list[Callable[[], None]]:
        """Takes the memory, and gives a function for each stage of the program.

        The results of the preparation lie in `shared`, and without `own_arena` so do the temporaries.
        """
        device = self.program.device
        shared, keys = shared or SharedMemory(device), _keys(list(self.preparation.values()))
        # NaN makes a kernel that reads what nobody wrote fail loudly.
        arena = device.allocate(self.arena_floats, float("nan")) if own_arena else shared.arena(self.arena_floats)
        for buffer, start in self.places.items():
            buffer.storage = device.part(arena, start, buffer.size)
        self._prepared = {buffer: shared.prepared(keys[buffer], buffer.size) for buffer in self.lasting}
        for buffer, common in self._prepared.items():
            buffer.storage = common.storage
        return [bind(device, stage) for stage in self.stages]

    def release(self) -> None:
        """Frees the memory of a program that will not run again.

        A graph's gradient rules refer to the graph, so left alone its buffers would hold their memory until the next
        full garbage collection, and that is triggered by a count of objects and not by their size.
        """
        for buffer in (*self.places, *self.lasting):
            buffer.storage = None

    def __str__(self) -> str:
        each_batch = list(itertools.chain.from_iterable(self.stages))
        parts = {"once for each set of weights": list(self.preparation.values()), "for each batch": each_batch}
        listing = Listing(self.program.operations, self.program.origins, self.places)
        lines = [f"# {title}\n{listing.of(steps)}" for title, steps in parts.items() if steps]
        return "\n".join([f"# an arena of {self.arena_floats:,} words", *lines])


def bind(device: Device, steps: Sequence[Step]) -> Callable[[], None]:
    """One function that runs `steps`: on the device, but for the host's calls between them."""
    calls: list[Callable[[], None]] = []
    operations: list[Any] = []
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


def _fixed_operations(operations: dict[int, Step], fixed: set[Buffer]) -> list[int]:
    """Those that read only what is fixed. Several of them may each write a part of one buffer."""
    writers = collections.defaultdict(list)
    for number, operation in operations.items():
        for buffer in set(operation.writes):
            writers[buffer].append(number)
    fixed, numbers = fixed - writers.keys(), list[int]()
    for number, operation in operations.items():
        written = set(operation.writes)
        if isinstance(operation, HostCall) or not operation.reads or not fixed.issuperset(operation.reads):
            continue
        group = {other for buffer in written for other in writers[buffer]}
        if number == max(group) and all(buffer.storage is None for buffer in written):
            parts = [operations[other] for other in group]
            if all(set(part.writes) == written and part.reads == operation.reads for part in parts):
                fixed |= written
                numbers += sorted(group)
    return numbers


def _keys(preparation: Sequence[Step]) -> dict[Buffer, Hashable]:
    """For each result of the preparation, a key that is equal in all programs that compute it in the same way."""
    keys: dict[Buffer, Hashable] = {}
    for operation in preparation:
        key: Hashable = object()
        if isinstance(operation, Map):
            inputs = tuple((keys.get(v.buffer, v.buffer), v.offset, v.shape, v.strides) for v in operation.inputs)
            outputs = tuple((v.buffer.size, v.offset, v.shape, v.strides) for v in operation.outputs)
            key = replace(operation, inputs=(), outputs=()), inputs, outputs
        keys |= {buffer: (key, number, keys.get(buffer)) for number, buffer in enumerate(operation.writes)}
    return keys
