"""Computes the order of the records. It is a pure function, so resuming needs only an epoch and a step.

A "place" is an index into an epoch's order: place 0 holds the first record of the epoch's first batch.
"""

import math
from dataclasses import dataclass

import numpy as np

from flowlayers.errors import SettingError
from flowlayers.stream.counter_rng import make_key, permute, uniform
from flowlayers.stream.settings import Settings


@dataclass(frozen=True)
class Groups:
    """Sets of records to draw from by weight: the classes of a balanced source, or the parts of a mix.

    Group g is `members[starts[g]:starts[g + 1]]`, or that range itself where `members` is None.
    """

    starts: np.ndarray
    weights: np.ndarray
    members: np.ndarray | None = None


def apportion(total: int, weights: np.ndarray) -> np.ndarray:
    """Returns whole numbers that sum to `total`, each within 1 of its share by `weights`."""
    shares = weights * (total / weights.sum())
    counts = np.floor(shares).astype(np.int64)
    counts[np.argsort(counts - shares, kind="stable")[: total - counts.sum()]] += 1
    return counts


def share_of(count: int, rank: int, ranks: int) -> range:
    """Returns the rows of a batch of `count` that go to `rank`. The ranks' shares differ by at most one row."""
    return range(math.ceil(count * rank / ranks), math.ceil(count * (rank + 1) / ranks))


class Order:
    """The order of `count` records under `settings`. It holds no array as long as the data."""

    def __init__(self, count: int, settings: Settings, groups: Groups | None = None) -> None:
        self.settings = settings
        self._count, self._groups = count, groups
        self._size = settings.epoch_size or count
        batch = settings.batch_size
        self.steps = self._size // batch if settings.last_batch == "drop" else (self._size + batch - 1) // batch
        if self.steps == 0:
            raise SettingError(f"last_batch='drop' leaves nothing: {self._size} records fill no batch of {batch}")
        if groups is not None and settings.shuffle == "block":
            raise SettingError("shuffle='block' cannot go with balanced classes or a mix, which draw from everywhere")
        self._random = bool(settings.shuffle) or groups is not None
        plain = not self._random and settings.last_batch == "keep"
        self.refills = not plain if settings.refill is None else settings.refill
        self._key = make_key(settings.seed, "order")
        self._skip = make_key(settings.seed, "skip") % settings.random_skip if settings.random_skip else 0

    def places(self, step: int) -> np.ndarray:
        """Returns this rank's slice of the places that make up batch `step`. A short last batch may leave it empty."""
        batch = self.whole_batch(step)
        own = share_of(len(batch), self.settings.rank, self.settings.world_size)
        return np.arange(batch.start + own.start, batch.start + own.stop)

    def whole_batch(self, step: int) -> range:
        """Returns the places of batch `step`, over all ranks."""
        first, count = step * self.settings.batch_size, self.settings.batch_size
        return range(first, min(first + count, self._size) if self.settings.last_batch == "keep" else first + count)

    def records(self, epoch: int, places: np.ndarray) -> np.ndarray:
        """Returns the indices of the records at `places` of `epoch`."""
        if not self._random:
            stride = self.steps * self.settings.batch_size if self.settings.last_batch == "wrap" else self._size
            return (places + (epoch * stride + self._skip)) % self._count
        places = (places + self._skip) % self._size
        if self._groups is not None:
            return self._draw_from_groups(self._groups, epoch, places)
        passes, places = np.divmod(places + epoch * self._size, self._count)
        if self.settings.shuffle == "block":
            return self._shuffle_blocks(passes, places)
        return permute(self._key, passes, places, np.full(len(places), self._count))

    def replacements(self, epoch: int, places: np.ndarray, attempt: int) -> np.ndarray:
        """Returns the records that replace bad ones at `places`, the same for any worker, rank or timing."""
        draws = uniform(make_key(self.settings.seed, "refill", epoch, attempt), places, 1)[:, 0]
        return self.records(epoch, (draws * self._size).astype(np.int64))

    def window_end(self, epoch: int, place: int) -> int:
        """Returns the place at which the block shuffle's window that holds `place` ends, or else the epoch does."""
        span, skipped = self.settings.block_size * self.settings.block_window, (place + self._skip) % self._size
        within = (skipped + epoch * self._size) % self._count
        rest = min(span - within % span, self._count - within, self._size - skipped)
        end = self.steps * self.settings.batch_size
        return end if place + rest >= self._size else min(place + rest, end)

    def _shuffle_blocks(self, passes: np.ndarray, places: np.ndarray) -> np.ndarray:
        count, size = self._count, self.settings.block_size
        span = size * self.settings.block_window
        windows, within = np.divmod(places, span)
        starts = windows * span
        places = starts + permute(self._key, passes * count + windows, within, np.minimum(span, count - starts))
        blocks, within = np.divmod(places, size)
        full = blocks < count // size
        blocks[full] = permute(self._key ^ 1, passes[full], blocks[full], np.full(full.sum(), count // size))
        # Rotating the whole data set moves the blocks' edges, and the short last block, from pass to pass.
        rotation = (uniform(self._key ^ 2, passes, 1)[:, 0] * count).astype(np.int64)
        return (blocks * size + within + rotation) % count

    def _draw_from_groups(self, groups: Groups, epoch: int, places: np.ndarray) -> np.ndarray:
        """Gives each group its share of the epoch. A group repeats no record until it has given them all."""
        # Quotas are differences of running totals, so that a share below one record an epoch is still drawn.
        shares = np.cumsum(groups.weights)
        before, after = (np.rint(shares / shares[-1] * (self._size * e)).astype(np.int64) for e in (epoch, epoch + 1))
        ends = np.maximum.accumulate(np.minimum(after - before, self._size))
        slots = permute(self._key, np.full(len(places), epoch), places, np.full(len(places), self._size))
        group = np.searchsorted(ends, slots, side="right")
        drawn = np.diff(before, prepend=0)[group] + slots - np.append(0, ends)[group]
        sizes = np.diff(groups.starts)[group]
        passes, within = np.divmod(drawn, sizes)
        chosen = groups.starts[group] + permute(self._key ^ 1, passes * len(ends) + group, within, sizes)
        return chosen if groups.members is None else groups.members[chosen].astype(np.int64)
