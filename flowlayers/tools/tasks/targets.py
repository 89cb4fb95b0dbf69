"""Works out the task from a source's labels, and gives the parsers that turn those labels into a net's targets."""

from __future__ import annotations

import functools
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from flowlayers.arguments import spelled
from flowlayers.data.list_columns import is_number, plain_name
from flowlayers.data.names import some_of
from flowlayers.data.source import NO_LABEL, PLAIN_ORDER, Source
from flowlayers.errors import DataError
from flowlayers.model.task import Kind
from flowlayers.parsers import Label, Map
from flowlayers.parsers.mask_labels import MaskValues
from flowlayers.stream.interfaces import Parser, first_record, reader_of
from flowlayers.stream.rows import class_number

MOST_CLASSES = 100_000
_MOST_UNREMARKED = 20
_log = logging.getLogger("flowlayers")
UNKNOWN = -1
"""Among several labels of 0 and 1, this one does not count."""


@dataclass(frozen=True)
class Targets:
    """What a net is to give: a score for each of `names`. The records hold the truth in their `field`."""

    kind: Kind
    names: list[str]
    field: str = "label"
    has_unknowns: bool = False
    masks: MaskValues | None = None

    def __str__(self) -> str:
        listed = (
            f"{len(self.names):,} {'numbers' if self.kind == 'regression' else 'classes'}: {some_of(self.names, 6)}"
        )
        if self.kind == "regression":
            return f"regression of {listed if len(self.names) > 1 else f'one number, {self.names[0]!r}'}"
        if self.masks is None:
            which = "one" if self.kind == "classification" else "any"
            return f"{self.kind}, with {which} of {listed}" + ("; -1 does not count" if self.has_unknowns else "")
        edges = f"; values from {self.masks.threshold} up count as 255" if self.masks.threshold else ""
        ignored = "" if self.masks.ignore is None else f"; the value {self.masks.ignore} is ignored"
        return f"segmentation into {listed}{edges}{ignored}"


def read_targets(source: Source, field: str, kind: Kind | None) -> tuple[Targets, np.ndarray]:
    """Returns the task, of the `kind` if that is given, and the targets of all records.

    Those are (N,) labels for one class, with `NO_LABEL` for a bad record, and otherwise (N, K), with NaN.
    """
    values, names = _stored_labels(source, field), list(map(str, source.classes or ()))
    good = values[np.isfinite(values).all(1)]
    kind = kind or _kind_of(good, source)
    if kind == "regression":
        if names and values.shape[1] == 1:  # Such as class folders that are named by age.
            values = np.append(_numbers_named(source, names), np.nan)[np.nan_to_num(values, nan=-1).astype(int)]
        columns = list(reader_of(source).label_columns) or [field]
        if len(columns) != values.shape[1]:
            columns = [f"{columns[0]}[{number}]" for number in range(values.shape[1])]
        return Targets(kind, columns, field), values
    if values.shape[1] == 1:
        names = names or _names_of_numbers(source, good)
        _check_labels(source, good, names)
        labels = np.where(np.isfinite(values[:, 0]), np.nan_to_num(values[:, 0]).astype(np.int64), NO_LABEL)
        values = (
            values if kind == "classification" else np.where(np.isfinite(values), values == range(len(names)), np.nan)
        )
    else:
        _check_rows(source, good, kind)
        names = names if len(names) == values.shape[1] else list(map(str, range(values.shape[1])))
        labels = np.where(np.isfinite(values).all(1), np.nan_to_num(values).argmax(1), NO_LABEL)
    if kind == "multilabel":
        has_unknowns = bool((good == UNKNOWN).any() and (good == 0).any())
        return Targets(kind, names, field, has_unknowns), values if has_unknowns else np.maximum(values, 0)
    if len(names) < 2:
        raise DataError(_needs_labels(source))
    return Targets(kind, names, field), labels


def label_parsers(targets: Targets, source: Source, one_hot: bool = False) -> list[Parser]:
    """Returns the parsers that write the field "label". The source's classes must be numbered as the targets' are."""
    count, field = len(targets.names), targets.field
    if targets.kind == "multilabel":
        return [Map(functools.partial(_multi_hot, count, targets.has_unknowns), field=field, to="label")]
    if targets.kind == "regression":
        named = _numbers_named(source, source.classes) if source.classes and not _has_rows(source, field) else None
        order = _column_order(source, targets.names)
        return [Map(functools.partial(_numbers, count, named, order), field=field, to="label")]
    parser = Label(field, to=None if field == "label" else "label", one_hot=count if one_hot else None)
    return [Map(functools.partial(_hot_label, count), field=field), parser] if _has_rows(source, field) else [parser]


def _column_order(source: Source, names: Sequence[str]) -> list[int] | None:
    """Returns where the source has each of a regression's numbers, or None if they are to be taken as they come."""
    columns = list(reader_of(source).label_columns)
    own, wanted = (list(map(plain_name, each)) for each in (columns, names))
    if len(own) != len(wanted) or own == wanted or names[0].partition("[")[0] == "label":
        return None
    if sorted(own) == sorted(wanted):
        return [columns.index(name) if name in columns else own.index(plain_name(name)) for name in names]
    problem = f"{source!r} has the numbers {some_of(columns)}, but the model's are {some_of(names)}"
    if any(name in wanted and wanted.index(name) != place for place, name in enumerate(own)):
        raise DataError(f"{problem}; give the columns those names")
    _log.warning(f"{problem}; they are taken to be the same, in this order")
    return None


def _check_labels(source: Source, values: np.ndarray, names: Sequence[str]) -> None:
    if (odd := values[(values != np.rint(values)) | (values < 0) | (values >= len(names))]).size:
        raise DataError(
            f"{source!r}: its {len(names)} classes are numbered from 0, but a label is {odd[0]:g}; if the labels are "
            "the classes' names, put them in a table with a header such as `image,label`"
        )
    if len(np.unique(values)) > max(_MOST_UNREMARKED, 0.8 * len(values)):
        _log.warning(
            f"{source!r}: nearly every record has a class of its own, such as {names[int(values[0, 0])]!r}; if the "
            "labels are meant as numbers, write them with no units"
        )


def _needs_labels(source: Source) -> str:
    return (
        f"{source!r} needs one subfolder of photos for each of two or more classes, a folder of masks beside a folder "
        "of images, or to be a list, a table or packed data with labels"
    )


def _has_rows(source: Source, field: str) -> bool:
    return np.size(first_record(source).get(field, 0)) > 1


def _stored_labels(source: Source, field: str) -> np.ndarray:
    """Returns float64 (N, K). A source that knows its class numbers is not read."""
    if field not in (record := first_record(source)):
        if not record:
            source[0]  # Its first records are all bad, and this says why.
        others = [name for name in record if name != "image"]
        advice = f"; its fields are {some_of(others)}, so see {spelled('label=', '--set label')}" if others else ""
        raise DataError(_needs_labels(source) + advice)
    if field == "label" and class_number(record[field]) is not None:
        labels = source.labels()
        if source.classes or (labels != NO_LABEL).all():
            return np.where(labels == NO_LABEL, np.nan, labels)[:, None]
    values = np.full((len(source), np.size(record[field])), np.nan)
    stream = source.with_settings(**PLAIN_ORDER, batch_size=64) | Map(
        functools.partial(_row_in, field, values.shape[1])
    )
    with stream.epoch(0) as batches:
        for batch in batches:
            values[batch.records] = batch["row"]
    return values


def _row_in(field: str, count: int, record: Mapping[str, Any]) -> dict[str, Any]:
    if field not in record:
        raise DataError(f"has no field {field!r}")
    return {"row": _row(record[field], count)}


def _row(value: Any, count: int) -> np.ndarray:
    try:
        row = np.asarray(value, np.float64).reshape(count)
    except (TypeError, ValueError):
        raise DataError(f"has the label {value!r:.60}, where {count} number(s) are expected") from None
    if not (np.abs(row) < np.finfo(np.float32).max).all():
        raise DataError(f"has the label {value!r:.60}, which is not finite")
    return row


def _kind_of(values: np.ndarray, source: Source) -> Kind:
    if values.shape[1] > 1:
        if not np.isin(values, (UNKNOWN, 0, 1)).all():
            return "regression"
        return "classification" if _are_one_hot(values) else "multilabel"
    if source.classes:
        return "classification"
    if (values != np.rint(values)).any() or values.min() < 0 or values.max() >= MOST_CLASSES:
        return "regression"
    # Class numbers recur, and count from 0 or 1 with few gaps. Packed data has nothing else in its whole numbers.
    distinct = len(np.unique(values))
    recur = distinct <= max(len(values) / 5, min(10, len(values) / 2))
    are_dense = values.min() <= 1 and distinct >= 0.8 * values.max()
    is_packed = not reader_of(source).label_columns and not reader_of(source).is_list
    return "classification" if (recur and are_dense) or is_packed else "regression"


def _are_one_hot(values: np.ndarray) -> bool:
    return bool((values >= 0).all() and (values.sum(1) == 1).all())


def _check_rows(source: Source, values: np.ndarray, kind: Kind) -> None:
    if (odd := values[~np.isin(values, (UNKNOWN, 0, 1))]).size:
        raise DataError(f"{source!r}: the task {kind} needs rows of 0 and 1, but a label has {odd[0]:g}")
    if kind == "classification" and not _are_one_hot(values):
        raise DataError(
            f"{source!r}: the task classification needs one class for each record, but some have more or none"
        )


def _names_of_numbers(source: Source, values: np.ndarray) -> list[str]:
    """Each whole number is its own label, so that other data with such labels agrees with the model."""
    if (odd := values[(values != np.rint(values)) | (values < 0) | (values >= MOST_CLASSES)]).size:
        raise DataError(
            f"{source!r}: classes are numbered from 0 to {MOST_CLASSES - 1:,}, but a label is {odd[0]:g}; "
            f"if the labels are names, list them in {spelled('classes=', '--set classes=A,B,...')}"
        )
    return list(map(str, range(int(values.max()) + 1)))


def _numbers_named(source: Source, names: Sequence[str]) -> np.ndarray:
    if odd := [name for name in names if not is_number(name)]:
        raise DataError(f"{source!r}: the task regression needs numbers, but the labels are names, such as {odd[0]!r}")
    return np.array(names, np.float64)


def _hot_label(count: int, value: Any) -> int:
    if not _are_one_hot((row := _row(value, count))[None]):
        raise DataError("has several classes or none, but the model gives each record one")
    return int(row.argmax())


def _multi_hot(count: int, has_unknowns: bool, value: Any) -> np.ndarray:
    """A list in which no record has several classes gives plain labels."""
    if count > 1 and (label := class_number(value)) is not None and 0 <= label < count:
        return (np.arange(count) == label).astype(np.float32)
    row = _row(value, count)
    if not np.isin(row, (UNKNOWN, 0, 1)).all():
        raise DataError(f"has the label {value!r:.60}, but the classes take 0 and 1")
    return (row if has_unknowns else np.maximum(row, 0)).astype(np.float32)


def _numbers(count: int, named: np.ndarray | None, order: Sequence[int] | None, value: Any) -> np.ndarray:
    row = _row(value if named is None else named[int(value)], count)
    return (row if order is None else row[list(order)]).astype(np.float32)
