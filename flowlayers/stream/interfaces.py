"""The base classes of sources and parsers, and the internal interfaces through which a stream uses them.

Every plain member of a source or a parser is public API. So each implements one protocol method, as `os.fspath` has
paths do, which returns an internal object: a `Reader` or a `Transform`.
"""

import contextlib
import itertools
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Generator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import trio

from flowlayers.stream.buffers import BufferPool
from flowlayers.stream.counter_rng import make_key, uniform
from flowlayers.stream.order import Groups
from flowlayers.stream.read_ahead import Preload
from flowlayers.stream.rows import Record, Rows
from flowlayers.stream.settings import Settings

_EXTRA_TRIES = 8


class Mark(NamedTuple):
    """Where a sample of a sequential source is, in numbers from which the source can find it again."""

    file: int
    ordinal: int
    """How many samples come before it in its file."""
    offset: int
    key_sum: int


@dataclass(frozen=True, slots=True)
class Sample:
    """One record of a sequential source, not yet decoded. `name` gives its source and key, for messages."""

    mark: Mark
    name: str
    nbytes: int
    contents: Any

    @property
    def number(self) -> int:
        """What stands for its index in `batch.records`."""
        return self.mark.file << 32 | self.mark.ordinal


@dataclass(frozen=True)
class Sequential:
    """The interface of a source whose files can only be read from start to end, so that its length is not known."""

    files: int
    scan: Callable[[Sequence[int], Mark | None], Generator[Sample | str]]
    """Yields the samples of the files with those numbers, from a mark in the first, and a text for each damage."""
    decode: Callable[[Sequence[Sample]], Rows]


@dataclass(frozen=True)
class Reader:
    """The interface through which flowlayers itself reads a source. `reader_of` returns it."""

    read: Callable[[np.ndarray], Rows]
    """Reads the records at some indices. It marks bad records, and raises only if nothing more can be read."""
    color_order: Callable[[str], str | None]
    """Returns the `color_order` of the source that a field comes from."""
    groups: Callable[[], Groups | None]
    """Returns the weighted groups to sample from, or None if all records are equally likely."""
    is_local: bool
    """Whether reading neither runs the user's code nor reaches a server, so that reading ahead is harmless."""
    threads: int
    """The default for the `readers` setting."""
    is_directory: bool = False
    """Whether the records are a directory's files, so that their order is only that of their sorted names."""
    passed_over: Sequence[str] = ()
    """The image files that were found but are not records, because of their suffix."""
    packing_order: Callable[[], list[int]] | None = None
    """Returns the indices in the order in which to pack them, if that differs from the stored order."""
    preload: Preload | None = None
    """For records on a server: starts to fetch some, which a block shuffle is about to read."""
    preload_in_order: Preload | None = None
    """For records on a server: starts to fetch some that an unshuffled run is about to read."""
    sequential: Sequential | None = None
    """If set, records come through this, and the source has no length and no indices."""
    label_columns: Sequence[str] = ()
    """The names of the columns that the label comes from, if it comes from a table or a list with a header."""
    is_list: bool = False
    """Whether the records are the lines of a list file."""


class DataLayer(ABC):
    """The start of a stream: a set of records that can be read in any order."""

    settings: Settings = Settings()
    color_order: str | None = None
    """How raw colour images are stored, if that is known. They are then handed on as RGB, and otherwise as stored."""
    damage: tuple[str, ...] = ()
    """The damage found on opening, such as a truncated end. Each counts as one bad record."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def describe(self, index: int) -> str:
        """Returns the source and key of a record, for messages."""

    @abstractmethod
    def fingerprint(self) -> str:
        """Returns text that identifies the data, and is the same for a copy in another place."""

    @abstractmethod
    def with_settings(self, **changes: Any) -> Self:
        """Returns a source of the same data with other settings."""

    @abstractmethod
    def __reader__(self) -> Reader:
        """Implements `reader_of`."""


def reader_of(source: DataLayer) -> Reader:
    """Returns the internal interface of `source`."""
    return source.__reader__()


def first_record(source: DataLayer) -> Record:
    """Returns the first good record, as an example of what the fields hold, or {} if the first few are all bad."""
    tries = source.settings.max_bad_records + _EXTRA_TRIES
    if sequential := reader_of(source).sequential:
        with contextlib.closing(sequential.scan(range(sequential.files), None)) as found:
            decoded = (sequential.decode([each]) for each in itertools.islice(found, tries) if isinstance(each, Sample))
            return next((rows.record(0) for rows in decoded if not rows.bad), {})
    for index in range(min(len(source), tries)):
        if not (rows := reader_of(source).read(np.array([index]))).bad:
            return rows.record(0)
    return {}


@dataclass(frozen=True)
class Context:
    """What a parser is given besides its rows.

    `places` holds each row's index in the epoch's order, and `number` is the parser's index in the stream.
    """

    seed: int
    epoch: int
    places: np.ndarray
    number: int
    buffers: BufferPool
    color_order: str | None
    """The colour order of the source that the parser's main field comes from."""

    def uniform(self, count: int) -> np.ndarray:
        """Returns `count` numbers in [0, 1) for each row, set by the seed, the epoch, its place and the parser."""
        return uniform(make_key(self.seed, "parser", self.epoch, self.number), self.places, count)

    def generator(self, row: int) -> np.random.Generator:
        """Returns a generator for one row, seeded by the seed, the epoch, the row's place and the parser."""
        return np.random.default_rng(make_key(self.seed, "parser", self.epoch, self.number, int(self.places[row])))


@dataclass(frozen=True)
class Transform:
    """The interface through which a stream runs a parser. `transform_of` returns it."""

    parse: Callable[[Rows, Context], None]
    """Replaces columns of the rows, and marks the rows that it cannot use. It is never given a bad row."""
    signature: Callable[[], object]
    """Returns the settings that decide the output, as JSON values. A position saved under others is refused."""
    fields: Mapping[str, str]
    """Maps each field that it writes to the field that it reads, the main one first. Empty if it replaces them all."""
    preprocessing: Callable[[DataLayer], dict[str, Any]] = lambda source: {}
    """Describes in JSON values, for each image field that it writes, what it does when nothing is random."""
    runs_user_code: bool = False
    per_record: bool = False
    """Whether it reads one record at a time, so that the records of a batch may differ in shape."""
    concurrency: int | None = None
    """The most calls at once, if it has a stage of its own. With None it runs on the stream's shared workers."""
    parse_async: Callable[[Rows, Context, trio.CapacityLimiter], Awaitable[None]] | None = None
    """If set, this is awaited instead of `parse`. Each call of the user's function holds a token of the limiter."""
    mixes_neighbours: bool = False
    """Whether the rows at places 2k and 2k + 1 affect each other, so that a rank that has one must parse both."""
    close: Callable[[], None] = lambda: None
    """Ends whatever `parse` has started. It is called when the run ends."""


class Parser(ABC):
    """A layer that turns the fields of a batch's records into arrays. Several threads call one parser at once."""

    @abstractmethod
    def __transform__(self) -> Transform:
        """Implements `transform_of`."""


def transform_of(parser: Parser) -> Transform:
    """Returns the internal interface of `parser`."""
    return parser.__transform__()
