"""Joins operations into chains, which run tile by tile while their values are in the cache.

A tile is some images, rows of pixels or attention heads. Operations can share a chain if no tile touches what another
one writes. That keeps a product with its activation and the statistics of its result, runs the steps of a softmax, a
LayerNorm or Winograd's method on one tile at a time, and takes a batch through many layers image by image. Threads do
not wait for each other inside a chain, and a value that only the chain uses needs memory for just one tile a thread.

Chains are formed twice: for the outer cache, and then within each such tile for the inner cache.
"""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Container, Sequence
from typing import Any, NamedTuple

from flowlayers.compiler.cuts import Cut, Reach, cut
from flowlayers.compiler.device import Caches
from flowlayers.compiler.kernels import Chain, HostCall, Step, Tile
from flowlayers.compiler.placement import count_users, lifetimes, place
from flowlayers.compiler.views import Buffer

MOST_SKIPPED = 24
"""A chain ends once so many operations in a row could not join it."""

MOST_HELD = 2
"""It also ends once it keeps more large results in memory for operations that wait until after it."""

ENOUGH_ROWS = 192
"""With so many rows in a tile, fetching a product's weights again costs little beside multiplying by them."""


def chained(steps: Sequence[Step], caches: Caches, own: Container[Buffer]) -> list[Step]:
    """The same work, with chains. The buffers that are its `own` are used by no other steps, nor by the host."""
    return _Planner(steps, caches, own, is_outer=True).planned(steps)


class _Sizes(NamedTuple):
    """A chain's work falls into `units` equal parts, of which a tile should have at least `least_share`."""

    units: int = 0
    least_share: float = 0.0
    footprint: int = 0
    """The most words that one member moves over all the units."""

    @property
    def least_units(self) -> int:
        """A tile may fall a fifth short of its share, which is only an estimate."""
        return max(1, math.ceil(0.8 * self.least_share * self.units))

    @property
    def most_tiles(self) -> int:
        return self.units // self.least_units

    @property
    def least_tile_words(self) -> float:
        return self.footprint / self.most_tiles if self.units else 0

    def joined_by(self, slices: Cut) -> _Sizes:
        """A tile should move as many words as a product's weights have, unless those are small beside one unit."""
        moved, share = sum({buffer: reach.moved for buffer, reach in slices.reaches}.values()), self.least_share
        if slices.weights and 8 * slices.weights * self.units >= self.footprint:
            share = max(share, min(1, slices.weights / moved, ENOUGH_ROWS / slices.rows))
        return _Sizes(math.gcd(self.units, slices.count), share, max(self.footprint, moved))


class _Used:
    """The buffers that some operations read and write."""

    def __init__(self) -> None:
        self.reads, self.writes = set[Buffer](), set[Buffer]()

    def add(self, step: Step) -> None:
        self.reads.update(step.reads)
        self.writes.update(step.writes)

    def conflicts_with(self, step: Step) -> bool:
        return not (self.writes.isdisjoint([*step.reads, *step.writes]) and self.reads.isdisjoint(step.writes))


class _Candidate:
    """The operations of a chain that is still growing."""

    def __init__(self) -> None:
        self.members: list[tuple[Any, Cut]] = []
        self.sizes = _Sizes()
        self.reaches: dict[Buffer, list[Reach]] = collections.defaultdict(list)
        self.used = _Used()

    def add(self, operation: Any, slices: Cut, position: int) -> None:
        self.sizes = self.sizes.joined_by(slices)
        self.members.insert(position, (operation, slices))
        self.used.add(operation)
        for buffer, reach in slices.reaches:
            self.reaches[buffer].append(reach)

    def shares_values_with(self, slices: Cut) -> bool:
        return any(reach.moved and buffer in self.reaches for buffer, reach in slices.reaches)

    def keeps_tiles_apart_with(self, operation: Any, slices: Cut) -> bool:
        new = collections.defaultdict(list)
        for buffer, reach in slices.reaches:
            new[buffer].append(reach)
        written = set(operation.writes)
        shared = (
            [*self.reaches.get(buffer, ()), *reaches]
            for buffer, reaches in new.items()
            if buffer in written or buffer in self.used.writes
        )
        return all(len(reaches) == 1 or _stays_in_its_tile(reaches) for reaches in shared)


def _stays_in_its_tile(reaches: Sequence[Reach]) -> bool:
    moves, lows, highs = zip(*reaches, strict=True)
    return len(set(moves)) == 1 and moves[0] > 0 and max(highs) <= min(lows)


def _needed_by(step: Step, earlier: Sequence[Step]) -> list[Step]:
    """Those of the `earlier` operations that must stay before `step`."""
    used, needed = _Used(), list[Step]()
    used.add(step)
    for other in reversed(earlier):
        if used.conflicts_with(other):
            used.add(other)
            needed.insert(0, other)
    return needed


def _still_movable(steps: Sequence[Step], inside: _Used, postponed: _Used) -> list[Step]:
    """An operation that depends on one that has joined the chain can no longer run before it, and is postponed."""
    movable = []
    for step in steps:
        if inside.conflicts_with(step) or postponed.conflicts_with(step):
            postponed.add(step)
        else:
            movable.append(step)
    return movable


class _Planner:
    def __init__(self, steps: Sequence[Step], caches: Caches, own: Container[Buffer], is_outer: bool) -> None:
        self._caches, self._own, self._is_outer = caches, own, is_outer
        self._users = count_users(steps)
        self._cuts = {id(step): cut(step) for step in steps}

    def planned(self, steps: Sequence[Step]) -> list[Step]:
        result, pending = list[Step](), collections.deque(steps)
        while pending:
            first, candidate = pending.popleft(), _Candidate()
            if (slices := self._cuts[id(first)]) and self._admits(candidate, first, slices):
                candidate.add(first, slices, 0)
                result += self.planned(self._grow(candidate, pending))
                result += self._finished(candidate)
            else:
                result.append(first)
        return result

    def _grow(self, candidate: _Candidate, pending: collections.deque[Step]) -> list[Step]:
        """Moves operations from the front of `pending` into the chain, and returns those that must now run before it.

        One that shares no values with the chain, or cannot join it, waits. If it needs nothing from the chain, it is
        brought forward once a new member needs it. Otherwise it is postponed, with all that depends on it.
        """
        before, waiting, movable = list[Step](), list[Step](), list[Step]()
        postponed, held, skipped = _Used(), set[Buffer](), 0
        while pending and skipped < MOST_SKIPPED and len(held) <= MOST_HELD and not isinstance(pending[0], HostCall):
            step = pending.popleft()
            must_wait, slices = postponed.conflicts_with(step), self._cuts[id(step)]
            if (
                not must_wait
                and slices
                and candidate.shares_values_with(slices)
                and self._admits(candidate, step, slices)
            ):
                needed = _needed_by(step, movable)
                taken = set(map(id, needed))
                waiting, movable = ([each for each in steps if id(each) not in taken] for steps in (waiting, movable))
                position, skipped = len(candidate.members), 0
                candidate.add(step, slices, position)
                before += self._brought_forward(candidate, needed, position)
                movable = _still_movable(movable, candidate.used, postponed)
                continue
            if must_wait or candidate.used.conflicts_with(step):
                postponed.add(step)
                held.update(x for x in step.reads if x in candidate.used.writes and x.size > self._caches.inner)
            else:
                movable.append(step)
            waiting.append(step)
            skipped += 1
        pending.extendleft(reversed(waiting))
        return before

    def _brought_forward(self, candidate: _Candidate, needed: list[Step], position: int) -> list[Step]:
        """Puts into the chain, at `position`, those that leave its tiles as they are, and returns the others."""
        others, used = list[Step](), _Used()
        for step in reversed(needed):
            slices = self._cuts[id(step)]
            reads_only_weights = step.reads and all(x.storage is not None for x in step.reads)
            is_free = slices and candidate.sizes.joined_by(slices)[:2] == candidate.sizes[:2] and not reads_only_weights
            if slices and is_free and not used.conflicts_with(step) and self._admits(candidate, step, slices):
                candidate.add(step, slices, position)
            else:
                others.insert(0, step)
                used.add(step)
        return others

    def _admits(self, candidate: _Candidate, step: Step, slices: Cut) -> bool:
        old, new = candidate.sizes, candidate.sizes.joined_by(slices)
        has_work_for_all = new.most_tiles >= max(2, self._caches.workers) and self._caches.keeps_busy(new.units)
        return has_work_for_all and self._has_room(old, new, slices) and candidate.keeps_tiles_apart_with(step, slices)

    def _has_room(self, old: _Sizes, new: _Sizes, slices: Cut) -> bool:
        """A tile may outgrow the cache if it is about as large as one of its members needs anyway."""
        if not self._is_outer:
            return not old.units or new.least_tile_words <= max(self._caches.inner, 1.5 * old.least_tile_words)
        needed = max(old.least_tile_words, _Sizes().joined_by(slices).least_tile_words)
        # A tile of one image may be of any size, since the inner chains will cut it further.
        is_least = new.least_units == 1 or new.least_tile_words <= 1.5 * needed
        return new.least_tile_words <= self._caches.outer or (is_least and self._caches.has_many(new.most_tiles))

    def _finished(self, candidate: _Candidate) -> list[Step]:
        members, workers = [operation for operation, _ in candidate.members], self._caches.workers
        units, _, footprint = candidate.sizes
        users = count_users(members)
        shares_values = any(users[buffer] > 1 and reaches[0].moved for buffer, reaches in candidate.reaches.items())
        # A tile takes half the inner cache, and leaves the rest to the weights and the other members.
        tiles = max(workers, min(candidate.sizes.most_tiles, 2 * footprint // self._caches.inner) // workers * workers)
        is_tiny = footprint < self._caches.inner // 16
        if not shares_values or tiles == 1 or is_tiny:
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
        units, moving, own = candidate.sizes.units, {}, set()

        @functools.cache
        def rename(buffer: Buffer, moved: int) -> Buffer:
            stand_in = Buffer(buffer.size - moved // units * (units - size))
            if buffer in private:
                own.add(stand_in)
            else:
                moving[stand_in] = buffer, moved // units
            return stand_in

        steps: list[Any] = [slices.first(slices.count // units * size, rename) for _, slices in candidate.members]
        if self._is_outer and candidate.sizes.footprint * size > 2 * self._caches.inner * units:
            steps = _Planner(steps, self._caches._replace(workers=1), own, is_outer=False).planned(steps)
        places, floats = place({buffer: span for buffer, span in lifetimes(steps).items() if buffer not in moving})
        return Tile(tuple(steps), moving, places), floats
