"""Gives a source the labels that another has for the same class names."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

from flowlayers.data.names import some_of
from flowlayers.data.source import BulkSource, Source
from flowlayers.stream.order import Groups
from flowlayers.stream.position import digest
from flowlayers.stream.rows import Rows
from flowlayers.wire.labels import class_number

_log = logging.getLogger("flowlayers")


def relabelled(source: Source, classes: Sequence[str] | None) -> Source:
    """`source` with the labels of the training set's `classes`. Classes that those lack get the labels after them."""
    own, wanted = list(map(str, source.classes or ())), list(map(str, classes or ()))
    if not own or own[: len(wanted)] == wanted:
        return source
    unknown = sorted(set(own).difference(wanted), key=own.index)
    if len(unknown) == len(set(own)):
        _log.warning(f"{source!r} shares no class name with the training set, so its labels are taken as they are")
        return source
    if unknown:
        _log.warning(f"{source!r} has classes that the training set lacks, which get new labels: {some_of(unknown)}")
    return _Relabelled(source, wanted + unknown)


class _Relabelled(BulkSource):
    def __init__(self, source: Source, classes: Sequence[str]) -> None:
        labels = {name: label for label, name in enumerate(classes)}
        self._source, self._new = source, {old: labels[str(name)] for old, name in enumerate(source.classes or ())}
        self.settings, self.classes, self._name = source.settings, classes, repr(source)
        self.color_order, self.damage = source.color_order, source.damage
        self._local, self._readers = source._local, source._readers

    def __len__(self) -> int:
        return len(self._source)

    def key(self, index: int) -> str:
        return self._source.key(index)

    def describe(self, index: int) -> str:
        return self._source.describe(index)

    def fingerprint(self) -> str:
        return digest(self._source.fingerprint(), list(self._new.values()))

    def labels(self) -> np.ndarray:
        return np.array([self._new.get(label, label) for label in self._source.labels().tolist()], np.int64)

    def with_settings(self, **changes: Any) -> "_Relabelled":
        return _Relabelled(self._source.with_settings(**changes), self.classes or ())

    def _groups(self) -> Groups | None:
        return self._source._groups()

    def _color_order_of(self, field: str) -> str | None:
        return self._source._color_order_of(field)

    def _read(self, indices: np.ndarray) -> Rows:
        rows = self._source._read(indices)
        if (column := rows.fields.get("label")) is not None:
            rows.fields["label"] = [self._label(value) for value in column]
        return rows

    def _label(self, value: Any) -> Any:
        """A class's number, or a row with a value for each class. Anything else is left for the parser to judge."""
        if (number := class_number(value)) is not None:
            return np.full(np.shape(value), self._new.get(number, number))[()]
        if isinstance(value, np.ndarray) and value.shape == (len(self._new),):
            row = np.zeros(len(self.classes or ()), value.dtype)
            row[list(self._new.values())] = value
            return row
        return value
