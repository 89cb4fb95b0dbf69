"""The three kinds of layer in a stream, as the runtime sees them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import trio

from flowlayers.checks import whole
from flowlayers.errors import SettingError
from flowlayers.stream.batch import Batch
from flowlayers.stream.buffers import Buffers
from flowlayers.stream.order import Groups
from flowlayers.stream.randomness import make_key, uniform
from flowlayers.stream.rows import Record, Rows
from flowlayers.stream.settings import Settings

_SAMPLED = 8


class DataLayer(ABC):
    """Records that can be read in any order."""

    settings: Settings = Settings()
    color_order: str | None = None
    """How raw colour images are stored, if that is known. They are then handed on as RGB, and otherwise as stored."""
    damage: tuple[str, ...] = ()
    """Losses found on opening, such as a torn tail. Each counts as one bad record."""
    _local = False
    """Whether reading ahead a few small batches more is known to be harmless."""
    _readers = 1

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def describe(self, index: int) -> str:
        """The source and key of a record, for messages."""

    @abstractmethod
    def fingerprint(self) -> str:
        """Text that tells this data from other data, wherever it is stored."""

    @abstractmethod
    def with_settings(self, **changes: Any) -> Self:
        """The same data under other settings."""

    @abstractmethod
    def _read(self, indices: np.ndarray) -> Rows:
        """The records at `indices`. A bad record is marked; an error is raised only if nothing more can be read."""

    def _first_record(self) -> Record:
        """The first record that can be read, as a sample of what the fields hold; or no fields."""
        for index in range(min(len(self), self.settings.max_bad_records + _SAMPLED)):
            if not (rows := self._read(np.array([index]))).bad:
                return rows.record(0)
        return {}

    def _color_order_of(self, field: str) -> str | None:
        """The `color_order` of the source that `field` comes from."""
        return self.color_order

    def _groups(self) -> Groups | None:
        """The weighted sets to draw from, if the records are not all equally likely."""
        return None


@dataclass(frozen=True)
class Context:
    """What a parser is given beside its rows. `number` is its position in the stream."""

    seed: int
    epoch: int
    places: np.ndarray
    number: int
    buffers: Buffers
    color_order: str | None
    """That of the source of the field that the parser reads."""

    def uniform(self, count: int) -> np.ndarray:
        """`count` numbers in [0, 1) for each row, a function of the seed, the epoch, its place and the parser."""
        return uniform(make_key(self.seed, "parser", self.epoch, self.number), self.places, count)

    def generator(self, row: int) -> np.random.Generator:
        """A generator of the row's own, seeded by the same four things."""
        return np.random.default_rng(make_key(self.seed, "parser", self.epoch, self.number, int(self.places[row])))


class Parser(ABC):
    """Turns fields of a batch's records into arrays. Several threads call one parser at once."""

    _built_in = True
    """Whether it runs none of the user's code, so that parsing a few small batches more is harmless."""
    _is_async = False

    @abstractmethod
    def _parse(self, rows: Rows, context: Context) -> None:
        """Replaces columns of `rows`, and marks the rows that it cannot use. It is given no bad row."""

    async def _parse_async(self, rows: Rows, context: Context, limiter: trio.CapacityLimiter) -> None:
        """Takes the place of `_parse` if `_is_async`. Each call of a user's function holds a token of `limiter`."""
        self._parse(rows, context)

    @abstractmethod
    def _signature(self) -> object:
        """The settings that decide its output, JSON-ready. A position saved under other settings is refused."""

    def _renames(self) -> Mapping[str, str]:
        """The field that it reads for each that it writes, the main one first. Empty if it replaces all fields."""
        return {}

    def _own_stage(self, batch_size: int) -> tuple[int, int] | None:
        """How many batches and how many calls it takes at once, if it does not run on the shared workers."""
        return None

    def _preprocessing(self, source: DataLayer) -> dict[str, Any]:
        """By output field, a JSON-ready description of what it does to an image when nothing is random."""
        return {}


@dataclass(frozen=True)
class Prefetch:
    """The end of a stream: keeps up to `depth` finished batches waiting, in order.

    `upload`, if given, is called with each batch in turn, on a thread of its own, and returns the fields to hand out
    instead: copies on a device, say.
    """

    depth: int = 2
    upload: Callable[[Batch], Mapping[str, Any]] | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "depth", whole("Prefetch's depth", self.depth, 1))
        if self.upload is not None and not callable(self.upload):
            raise SettingError(f"Prefetch's upload must be a function, but is {self.upload!r}")
