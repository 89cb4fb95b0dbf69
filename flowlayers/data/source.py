"""The base of every Data layer, and the subsets that any of them can give."""

import copy
import dataclasses
import operator
import zlib
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from flowlayers.checks import finite, whole
from flowlayers.errors import DataError, SettingError
from flowlayers.stream.counter_rng import make_key, uniform
from flowlayers.stream.interfaces import DataLayer, Parser, Reader, reader_of
from flowlayers.stream.order import Groups, apportion
from flowlayers.stream.pipeline import Prefetch
from flowlayers.stream.position import digest
from flowlayers.stream.rows import Record, Rows, class_number
from flowlayers.stream.stream import Stream
from flowlayers.stream.worker import check_stopped

MAX_RECORD_BYTES = 256 << 20
NO_LABEL = np.iinfo(np.int64).min
_SCAN = 64
PLAIN_ORDER: dict[str, Any] = {
    "refill": False,
    "shuffle": False,
    "balanced": False,
    "random_skip": 0,
    "epoch_size": None,
    "last_batch": "keep",
}


class Source(DataLayer):
    """The base class of data sets. Each record is a dict of fields.

    The keyword arguments are those of `flowlayers.stream.settings.Settings`.

    To write a source, define `__len__` and `__getitem__`, and raise `DataError` for a bad record. You may also set
    `classes`, and define `key`, `labels` and `fingerprint`. One thread reads it, unless `readers=` asks for more.
    """

    classes: Sequence[str] | None = None
    """The name of each label, if known."""
    _name: str | None = None
    _labels: np.ndarray | None = None
    _local = False
    _readers = 1
    _label_columns: Sequence[str] = ()
    _is_list = False

    def __init__(self, **settings: Any) -> None:
        self.settings = self.settings.changed(**settings)

    @abstractmethod
    def __getitem__(self, index: int) -> Record: ...

    def __iter__(self) -> Iterator[Record]:
        return (self[index] for index in range(len(self)))

    def __or__(self, layer: Parser | Prefetch) -> Stream:
        return Stream(self) | layer

    def __repr__(self) -> str:
        return self._name or type(self).__name__

    def __reader__(self) -> Reader:
        """Subclasses override the members that are named here. `Reader` documents each."""
        origin: dict[str, Any] = {"label_columns": self._label_columns, "is_list": self._is_list}
        return Reader(self._read, self._color_order_of, self._groups, self._local, self._readers, **origin)

    def key(self, index: int) -> str:
        """Returns the record's name within the source."""
        return str(index)

    def describe(self, index: int) -> str:
        return f"{self!r}, record {self.key(index)}"

    def fingerprint(self) -> str:
        """Hashes, by default, the length, the classes and a few keys. No record is read."""
        return digest(len(self), list(self.classes or ()), [self.key(index) for index in evenly_spaced(len(self))])

    def with_settings(self, **changes: Any) -> Self:
        changed = copy.copy(self)
        changed.settings = self.settings.changed(**changes)
        return changed

    def labels(self) -> np.ndarray:
        """Returns every record's label, or the least int64 for none. By default this reads all the data, once."""
        if self._labels is None:
            labels = np.full(len(self), NO_LABEL)
            for first in range(0, len(self), _SCAN):
                rows = self._read(np.arange(first, min(first + _SCAN, len(self))))
                for row, value in enumerate(rows.column("label")):
                    if row not in rows.bad and (number := class_number(value)) is not None:
                        labels[first + row] = number
            self._labels = labels
        return self._labels

    def subset(self, indices: ArrayLike, **settings: Any) -> "Source":
        """Returns the records at `indices`, in that order, under this source's settings and any others given."""
        return Subset(self, indices, **settings)

    def split(self, fraction: float, *, seed: int = 0, stratified: bool = True) -> tuple["Source", "Source"]:
        """Returns (training, validation), with `fraction` of the records (of each class if `stratified`) held out.

        The split depends only on the labels and `seed`. Training keeps this source's settings; validation is read in
        plain order, each record once.
        """
        if not 0 < finite("the validation fraction", fraction) < 1:
            raise SettingError(f"the validation fraction must lie between 0 and 1, not {fraction!r}")
        total = round(len(self) * fraction)
        if not 0 < total < len(self):
            raise SettingError(f"{self!r}: a fraction of {fraction} of {len(self)} records leaves one side empty")
        labels = self.labels() if stratified else np.zeros(len(self), np.int64)
        draws = uniform(make_key(whole("seed", seed, 0), "split"), np.arange(len(self)), 1)[:, 0]
        ranked = np.lexsort((draws, labels))
        sizes = np.unique(labels, return_counts=True)[1]
        rank = np.arange(len(self)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
        held_out = rank < np.repeat(apportion(total, sizes), sizes)
        training, validation = np.sort(ranked[~held_out]), np.sort(ranked[held_out])
        return self.subset(training), self.subset(validation, **PLAIN_ORDER)

    def _read(self, indices: np.ndarray) -> Rows:
        records: list[Mapping[str, Any] | str] = []
        for index in indices.tolist():
            check_stopped()
            try:
                record = self[index]
            except DataError as error:
                records.append(str(error))
                continue
            if not isinstance(record, Mapping):
                raise DataError(f"{self.describe(index)}: a record is a dict of fields, not {type(record).__name__}")
            records.append(record)
        return Rows.from_records(records)

    def _color_order_of(self, field: str) -> str | None:
        return self.color_order

    def _groups(self) -> Groups | None:
        if not self.settings.balanced:
            return None
        labels = self.labels()
        members = np.argsort(labels, kind="stable")[np.count_nonzero(labels == NO_LABEL) :]
        if len(members) == 0:
            raise DataError(f"{self!r}: balanced=True needs a whole number in the field 'label', but no record has one")
        starts = np.append(np.unique(labels[members], return_index=True)[1], len(members))
        return Groups(starts, np.ones(len(starts) - 1), members.astype(np.min_scalar_type(len(self))))


class BulkSource(Source):
    """A source that reads many records in one go."""

    def __getitem__(self, index: int) -> Record:
        if not -len(self) <= operator.index(index) < len(self):
            raise IndexError(f"{self!r} has {len(self)} records, so there is no record {index}")
        index %= len(self)
        rows = self._read(np.array([index]))
        if rows.bad:
            raise DataError(f"{self.describe(index)}: {rows.bad[0]}")
        return rows.record(0)

    @abstractmethod
    def _read(self, indices: np.ndarray) -> Rows: ...


class DerivedSource(BulkSource):
    """A source whose records come from `parent`, and which starts with the parent's name, classes and settings."""

    def __init__(self, parent: Source, **settings: Any) -> None:
        self.parent, self._name, self.settings = parent, repr(parent), parent.settings.changed(**settings)
        self.classes, self.color_order, self.damage = parent.classes, parent.color_order, parent.damage
        self._local, self._readers = reader_of(parent).is_local, reader_of(parent).threads
        self._label_columns, self._is_list = reader_of(parent).label_columns, reader_of(parent).is_list

    def _color_order_of(self, field: str) -> str | None:
        return reader_of(self.parent).color_order(field)


class Subset(DerivedSource):
    """Some records of another source."""

    def __init__(self, source: Source, indices: ArrayLike, **settings: Any) -> None:
        chosen = np.asarray(indices)
        if chosen.dtype == bool and chosen.shape == (len(source),):
            chosen = np.flatnonzero(chosen)
        if chosen.ndim != 1 or chosen.size == 0 or chosen.dtype.kind not in "iu":
            raise SettingError(f"{source!r}: a subset needs a list of one or more record numbers, not {chosen!r}")
        if chosen.min() < 0 or chosen.max() >= len(source):
            raise SettingError(f"{source!r} has records 0 to {len(source) - 1}, not {chosen.min()} to {chosen.max()}")
        super().__init__(source, **settings)
        self._indices = chosen.astype(np.min_scalar_type(len(source)))

    def __len__(self) -> int:
        return len(self._indices)

    def __reader__(self) -> Reader:
        if (preload := reader_of(self.parent).preload) is None:
            return super().__reader__()
        return dataclasses.replace(super().__reader__(), preload=lambda indices: preload(self._in_parent(indices)))

    def key(self, index: int) -> str:
        return self.parent.key(int(self._indices[index]))

    def describe(self, index: int) -> str:
        return self.parent.describe(int(self._indices[index]))

    def fingerprint(self) -> str:
        return digest(self.parent.fingerprint(), zlib.crc32(self._indices.data))

    def labels(self) -> np.ndarray:
        return self.parent.labels()[self._indices]

    def _read(self, indices: np.ndarray) -> Rows:
        return reader_of(self.parent).read(self._in_parent(indices))

    def _in_parent(self, indices: np.ndarray) -> np.ndarray:
        return self._indices[indices].astype(np.int64)


def class_names(classes: Any) -> list[str] | None:
    """Converts `classes`, which may be any sequence or array, to a list of strings."""
    if isinstance(classes, str) or not isinstance(classes, Iterable | None):
        raise SettingError(f"classes must be a list of names, one for each label, but is {classes!r}")
    return None if classes is None else [str(name) for name in classes]


def evenly_spaced(count: int, most: int = 64) -> list[int]:
    """Returns up to `most` evenly spaced indices below `count`."""
    return [step * (count - 1) // max(min(count, most) - 1, 1) for step in range(min(count, most))]
