"""The settings that every Data layer takes."""

import dataclasses
import difflib
from dataclasses import dataclass
from typing import Any, Literal

from flowlayers.checks import one_of, whole
from flowlayers.errors import SettingError

_MINIMUM = {
    "batch_size": 1,
    "seed": 0,
    "block_size": 1,
    "block_window": 1,
    "random_skip": 0,
    "epoch_size": 1,
    "rank": 0,
    "world_size": 1,
    "max_bad_records": 0,
    "readers": 1,
}


@dataclass(frozen=True)
class Settings:
    """How a source's records become batches.

    batch_size: records in a batch, over all ranks together.
    shuffle: True is a new permutation of all records each epoch. "block" permutes runs of `block_size` neighbours and
        mixes `block_window` of them at a time, so that cold storage sees long reads.
    seed: the root of the order and of every parser's randomness.
    random_skip: start at a seeded record below this number. The skipped records come at the end.
    last_batch: "keep" it short, "drop" it, or "wrap" round to fill it. Unshuffled, the next epoch then carries on from
        there, as in Caffe and SINGA.
    epoch_size: records in an epoch, if not the source's length. Each epoch carries on where the last one ended.
    balanced: draw every class equally often.
    rank, world_size: which slice of each batch this process takes.
    max_bad_records: how many different records a run may skip.
    refill: whether a skipped record's place is filled with another record, or the batch is shorter. By default it is
        filled unless the order is plain, as for evaluation.
    readers: threads that read. The default is 1, or 16 for URLs.
    """

    batch_size: int = 1
    shuffle: bool | Literal["block"] = False
    seed: int = 0
    block_size: int = 256
    block_window: int = 32
    random_skip: int = 0
    last_batch: Literal["keep", "drop", "wrap"] = "keep"
    epoch_size: int | None = None
    balanced: bool = False
    rank: int = 0
    world_size: int = 1
    max_bad_records: int = 0
    refill: bool | None = None
    readers: int | None = None

    def __post_init__(self) -> None:
        for name, least in _MINIMUM.items():
            value = getattr(self, name)
            if value is not None or name not in ("epoch_size", "readers"):
                object.__setattr__(self, name, whole(name, value, least))
        one_of("shuffle", self.shuffle, (False, True, "block"))
        one_of("last_batch", self.last_batch, ("keep", "drop", "wrap"))
        one_of("balanced", self.balanced, (False, True))
        one_of("refill", self.refill, (None, False, True))
        for name in ("shuffle", "balanced"):  # a position holds these, and NumPy's truth values are not JSON
            if (value := getattr(self, name)) != "block":
                object.__setattr__(self, name, bool(value))
        if self.rank >= self.world_size:
            raise SettingError(f"rank must be below world_size, but rank is {self.rank} of {self.world_size}")

    def changed(self, **changes: Any) -> "Settings":
        """These settings with `changes`. An unknown name is refused with the nearest known one."""
        known = [field.name for field in dataclasses.fields(self)]
        for name in changes.keys() - known:
            near = difflib.get_close_matches(name, known, n=1)
            hint = f"did you mean {near[0]!r}?" if near else f"it has {', '.join(known)}"
            raise SettingError(f"a source has no setting {name!r}; {hint}")
        return dataclasses.replace(self, **changes)
