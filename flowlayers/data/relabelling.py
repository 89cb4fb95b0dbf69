"""Gives a source the labels that another has for the same class names."""

import dataclasses
import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

from flowlayers.data.names import some_of
from flowlayers.data.source import DerivedSource, Source
from flowlayers.stream.interfaces import Reader, reader_of
from flowlayers.stream.order import Groups
from flowlayers.stream.position import digest
from flowlayers.stream.rows import Rows, as_objects, class_number

_log = logging.getLogger("flowlayers")


def relabelled(source: Source, classes: Sequence[str] | None) -> Source:
    """Renumbers the labels of `source` to match the training set's `classes`. Other classes are numbered last."""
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


class _Relabelled(DerivedSource):
    def __init__(self, source: Source, classes: Sequence[str]) -> None:
        super().__init__(source)
        labels = {name: label for label, name in enumerate(classes)}
        self.classes = classes
        self._new = {old: labels[str(name)] for old, name in enumerate(source.classes or ())}

    def __len__(self) -> int:
        return len(self.parent)

    def __reader__(self) -> Reader:
        parent = reader_of(self.parent)
        if (sequential := parent.sequential) is not None:
            decode = sequential.decode
            sequential = dataclasses.replace(sequential, decode=lambda samples: self._renumbered(decode(samples)))
        return dataclasses.replace(super().__reader__(), preload=parent.preload, sequential=sequential)

    def key(self, index: int) -> str:
        return self.parent.key(index)

    def describe(self, index: int) -> str:
        return self.parent.describe(index)

    def fingerprint(self) -> str:
        return digest(self.parent.fingerprint(), list(self._new.values()))

    def labels(self) -> np.ndarray:
        return np.array([self._new.get(label, label) for label in self.parent.labels().tolist()], np.int64)

    def with_settings(self, **changes: Any) -> "_Relabelled":
        return _Relabelled(self.parent.with_settings(**changes), self.classes or ())

    def _groups(self) -> Groups | None:
        return reader_of(self.parent).groups()

    def _read(self, indices: np.ndarray) -> Rows:
        return self._renumbered(reader_of(self.parent).read(indices))

    def _renumbered(self, rows: Rows) -> Rows:
        if (column := rows.fields.get("label")) is not None:
            rows.fields["label"] = [self._label(value) for value in column]
        elif "boxes" in rows.fields and (column := rows.fields.get("labels")) is not None:
            renumbered = [self._box_labels(value) for value in column]
            is_objects = isinstance(column, np.ndarray) and column.dtype.hasobject
            rows.fields["labels"] = as_objects(renumbered) if is_objects else renumbered
        return rows

    def _box_labels(self, value: Any) -> Any:
        """Renumbers the (n,) labels of an image's boxes, as `Coco` gives them."""
        if not (isinstance(value, np.ndarray) and value.ndim == 1 and value.dtype.kind in "iu"):
            return value
        return np.array([self._new.get(label, label) for label in value.tolist()], np.int64)

    def _label(self, value: Any) -> Any:
        """Renumbers a label, or reorders a multi-hot row. Any other value is left for the parser to check."""
        if (number := class_number(value)) is not None:
            return np.full(np.shape(value), self._new.get(number, number))[()]
        if isinstance(value, np.ndarray) and value.shape == (len(self._new),):
            row = np.zeros(len(self.classes or ()), value.dtype)
            row[list(self._new.values())] = value
            return row
        return value
