"""Joins operations into chains, which run tile by tile while their values are in the cache.

A tile is some images, rows of pixels or attention heads. Operations can share a chain if no tile touches what another
one writes. That gives a product its elementwise tail and the statistics of its result, runs the steps of a softmax, a
LayerNorm or Winograd's method on one tile at a time, and takes a batch through many layers image by image. Threads do
not wait for each other inside a chain, and a value that only the chain uses needs memory for just one tile a thread.

Chains are formed twice: for the outer cache, and then within each such tile for the inner cache.
"""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Container, Sequence
from typing import Any

from flowlayers.compiler.cuts import Cut, Reach, cut
from flowlayers.compiler.device import Caches
from flowlayers.compiler.kernels import Chain, HostCall, Step, Tile
from flowlayers.compiler.placement import lifetimes, place
from flowlayers.compiler.views import Buffer

MOST_SKIPPED = 24
"""A chain ends once so many operations in a row could not join it."""

ENOUGH_ROWS = 192
"""With so many rows in a tile, fetching a product's weights again costs little beside multiplying by them."""


def chained(steps: Sequence[Step], caches: Caches, own: Container[Buffer]) -> list[Step]:
    """The same work, with chains. The buffers that are its `own` are used by no other steps, nor by the host."""
    return _Planner(steps, caches, own, is_outer=True).planned(steps)


class _Candidate:
    """The operations of a chain that is still growing. Its work falls into `units` equal parts."""

    def __init__(self) -> None:
        self.members: list[tuple[Any, Cut]] = []
        self.units, self.least_share, self.footprint = 0, 0.0, 0
        """A tile needs that share of the units. The footprint is the most words that one member moves."""
        self.reaches: dict[Buffer, list[Reach]] = collections.defaultdict(list)
        self.written: set[Buffer] = set()

    def add(self, operation: Any, how: Cut) -> None:
        self.units, self.least_share, self.footprint = self.sizes_with(how)
        self.members.append((operation, how))
        self.written.update(operation.writes)
        for buffer, reach in how.reaches:
            self.reaches[buffer].append(reach)

    def sizes_with(self, how: Cut) -> tuple[int, float, int]:
        moved, share = sum({buffer: reach.moved for buffer, reach in how.reaches}.values()), self.least_share
        if how.weights * self.units * 8 > self.footprint or (how.weights and not self.members):
            share = max(share, min(how.weights / moved, ENOUGH_ROWS / how.rows))
        return math.gcd(self.units, how.count), share, max(self.footprint, moved)

    def keeps_tiles_apart_with(self, operation: Any, how: Cut) -> bool:
        new = collections.defaultdict(list)
        for buffer, reach in how.reaches:
            new[buffer].append(reach)
        written = set(operation.writes)
        shared = (
            [*self.reaches.get(buffer, ()), *reaches]
            for buffer, reaches in new.items()
            if buffer in written or buffer in self.written
        )
        return all(len(reaches) == 1 or _stays_in_its_tile(reaches) for reaches in shared)


def _stays_in_its_tile(reaches: Sequence[Reach]) -> bool:
    moves, lows, highs = zip(*reaches, strict=True)
    return len(set(moves)) == 1 and moves[0] > 0 and max(highs) <= min(lows)


def _least_units(units: int, share: float) -> int:
    """A tile may fall a little short of its share."""
    return max(1, math.ceil(0.8 * share * units))


class _Used:
    """The buffers that some operations read and write."""

    def __init__(self) -> None:
        self.reads, self.writes = set[Buffer](), set[Buffer]()

    def add(self, step: Step) -> None:
        self.reads.update(step.reads)
        self.writes.update(step.writes)

    def must_precede(self, step: Step) -> bool:
        return not (self.writes.isdisjoint([*step.reads, *step.writes]) and self.reads.isdisjoint(step.writes))


class _Planner:
    def __init__(self, steps: Sequence[Step], caches: Caches, own: Container[Buffer], is_outer: bool) -> None:
        self._caches, self._own, self._is_outer = caches, own, is_outer
        self._workers, self._room = (caches.workers, caches.outer) if is_outer else (1, caches.inner)
        self._users = collections.Counter(buffer for step in steps for buffer in {*step.reads, *step.writes})
        self._cuts = {id(step): cut(step) for step in steps}

    def planned(self, steps: Sequence[Step]) -> list[Step]:
        result, pending = list[Step](), collections.deque(steps)
        while pending:
            first, candidate = pending.popleft(), _Candidate()
            if how := self._admitted(candidate, first):
                candidate.add(first, how)
                result += self.planned(self._grow(candidate, pending))
                result += self._finished(candidate)
            else:
                result.append(first)
        return result

    def _grow(self, candidate: _Candidate, pending: collections.deque[Step]) -> list[Step]:
        """Moves operations from the front of `pending` into the chain, and returns those that must now run before it.

        One that cannot join goes before the chain if it needs nothing from it, and otherwise stays for later.
        """
        before, later, skipped = list[Step](), list[Step](), list[tuple[Step, list[Step]]]()
        inside, postponed = _Used(), _Used()
        inside.add(candidate.members[0][0])
        while pending and len(skipped) < MOST_SKIPPED and not isinstance(pending[0], HostCall):
            step = pending.popleft()
            must_wait = postponed.must_precede(step)
            if not must_wait and (how := self._admitted(candidate, step)):
                candidate.add(step, how)
                inside.add(step)
                for passed, destination in skipped:
                    destination.append(passed)
                skipped.clear()
            elif must_wait or inside.must_precede(step):
                postponed.add(step)
                skipped.append((step, later))
            else:
                skipped.append((step, before))
        pending.extendleft(reversed([*later, *(step for step, _ in skipped)]))
        return before

    def _admitted(self, candidate: _Candidate, step: Step) -> Cut | None:
        """The cut by which an operation joins the chain, if it can do so and that pays."""
        if (how := self._cuts[id(step)]) is None:
            return None
        units, share, footprint = candidate.sizes_with(how)
        least, workers = _least_units(units, share), self._workers
        if units // least < max(2, workers) or units < 0.85 * workers * -(-units // workers):
            return None
        old = (
            candidate.units
            and candidate.footprint * _least_units(candidate.units, candidate.least_share) / candidate.units
        )
        # A tile of one image may be of any size, since the inner chains will cut it further.
        is_one_of_many = least == 1 and units >= max(4, 2 * workers)
        if self._is_outer and not is_one_of_many and footprint * least / units > self._room:
            return None
        if not self._is_outer and old and footprint * least / units > max(self._room, 1.5 * old):
            return None
        is_related = any(reach.moved and buffer in candidate.reaches for buffer, reach in how.reaches)
        if candidate.members and not is_related:
            reads_only_weights = step.reads and all(buffer.storage is not None for buffer in step.reads)
            if reads_only_weights or (units, share) != (candidate.units, candidate.least_share):
                return None
        return how if candidate.keeps_tiles_apart_with(step, how) else None

    def _finished(self, candidate: _Candidate) -> list[Step]:
        members, units, workers = [operation for operation, _ in candidate.members], candidate.units, self._workers
        users = collections.Counter(buffer for step in members for buffer in {*step.reads, *step.writes})
        shares_values = any(users[buffer] > 1 and reaches[0].moved for buffer, reaches in candidate.reaches.items())
        fitting = 2 * candidate.footprint // self._caches.inner
        tiles = max(workers, min(units // _least_units(units, candidate.least_share), fitting) // workers * workers)
        if not shares_values or tiles == 1 or candidate.footprint < self._caches.inner // 16:
            return members
        # Tiles of one size need only one list of operations.
        tiles = next((count for count in range(tiles, tiles // 2, -workers) if units % count == 0), tiles)
        private = {
            buffer
            for buffer, reaches in candidate.reaches.items()
            if buffer in self._own and users[buffer] == self._users[buffer] and _stays_in_its_tile(reaches)
        }
        sizes = sorted({units // tiles, -(-units // tiles)})
        bodies, floats = zip(*(self._tile(candidate, size, private) for size in sizes), strict=True)
        return [Chain(tuple(members), units, tiles, bodies, Buffer(workers * max(floats)), workers)]

    def _tile(self, candidate: _Candidate, size: int, private: set[Buffer]) -> tuple[Tile, int]:
        """The tile of `size` units, and the words that its `private` buffers take."""
        units, moving, own = candidate.units, {}, set()

        @functools.cache
        def rename(buffer: Buffer, moved: int) -> Buffer:
            stand_in = Buffer(buffer.size - moved // units * (units - size))
            if buffer in private:
                own.add(stand_in)
            else:
                moving[stand_in] = buffer, moved // units
            return stand_in

        steps: list[Any] = [how.first(how.count // units * size, rename) for _, how in candidate.members]
        if self._is_outer and candidate.footprint * size > 2 * self._caches.inner * units:
            steps = _Planner(steps, self._caches, own, is_outer=False).planned(steps)
        places, floats = place({buffer: span for buffer, span in lifetimes(steps).items() if buffer not in moving})
        return Tile(tuple(steps), moving, places), floats
