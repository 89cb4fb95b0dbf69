"""Drops the boxes that a crop has left too small, and batches the rest."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from flowlayers.checks import finite, whole
from flowlayers.errors import DataError, SettingError
from flowlayers.parsers.annotations import read_boxes
from flowlayers.stream.interfaces import Context, Parser, Transform
from flowlayers.stream.rows import Rows, as_objects

_NO_LABEL = -1


@dataclass(frozen=True)
class Boxes(Parser):
    """Drops each box that is narrower or lower than `min_size` pixels, and its row in each of `along`.

    along: the other fields that have a row for each box, such as ["labels", "keypoints"].
    pad_to: by default a field becomes (N,) objects, each a record's own array. With `pad_to` it becomes one array of
        (N, pad_to, ...), in float32 or int64. Fields with one number for each box are padded with -1, and others with
        0. A record with more boxes is a bad record.
    field: the field of (n, 4) boxes, as x1, y1, x2, y2. They become float32.
    """

    along: Sequence[str]
    _: KW_ONLY
    min_size: float = 1
    pad_to: int | None = None
    field: str = "boxes"

    def __post_init__(self) -> None:
        along = (self.along,) if isinstance(self.along, str) else self.along
        if not isinstance(along, Sequence) or not all(isinstance(name, str) for name in along):
            raise SettingError(f"Boxes takes the names of fields, such as ['labels'], not {self.along!r}")
        if self.field in along:
            raise SettingError(f"Boxes takes the fields that go along with {self.field!r}, such as ['labels'], or []")
        object.__setattr__(self, "along", tuple(along))
        if finite("min_size", self.min_size) < 0:
            raise SettingError(f"min_size must be 0 or more, but is {self.min_size!r}")
        if self.pad_to is not None:
            object.__setattr__(self, "pad_to", whole("pad_to", self.pad_to, 1))

    def __transform__(self) -> Transform:
        signature = [self.field, sorted(self.along), float(self.min_size), self.pad_to]
        return Transform(self._parse, lambda: signature, {name: name for name in (self.field, *self.along)})

    def _parse(self, rows: Rows, context: Context) -> None:
        columns = {name: rows.column(name) for name in (self.field, *self.along)}
        kept = {}
        for row in range(rows.count):
            try:
                if row not in rows.bad:
                    kept[row] = self._kept({name: column[row] for name, column in columns.items()})
            except DataError as error:
                rows.bad[row] = str(error)
        for name in columns:
            arrays = {row: record[name] for row, record in kept.items()}
            if self.pad_to is None:
                rows.fields[name] = as_objects([arrays.get(row) for row in range(rows.count)])
            else:
                rows.fields[name] = _padded(name, arrays, rows, self.pad_to)

    def _kept(self, record: dict[str, Any]) -> dict[str, np.ndarray]:
        try:
            boxes = read_boxes(record[self.field])
        except DataError as error:
            raise DataError(f"its {self.field!r} {error}") from None
        keep = (boxes[:, 2:] - boxes[:, :2] >= self.min_size).all(1)
        if self.pad_to is not None and keep.sum() > self.pad_to:
            raise DataError(f"has {keep.sum()} boxes, which is more than pad_to={self.pad_to}")
        kept = {self.field: boxes[keep].astype(np.float32)}
        for name in self.along:
            values = _as_rows(record[name])
            if len(values) != len(boxes):
                raise DataError(f"has {len(boxes)} boxes, but {len(values)} rows of {name!r}")
            kept[name] = values[keep]
        return kept


def _as_rows(value: Any) -> np.ndarray:
    if isinstance(value, list | tuple) and not value:
        return np.zeros(0, np.int64)  # NumPy would make floats of an empty list of labels.
    try:
        return np.atleast_1d(value)
    except ValueError:  # rows of several lengths, such as polygons
        return as_objects(value)


def _padded(name: str, arrays: dict[int, np.ndarray], rows: Rows, length: int) -> np.ndarray:
    """Stacks the records' arrays, each padded to `length` rows. Records that do not fit are marked bad."""
    # An empty list has neither the shape nor the type of its field, so it is the example only if nothing else is.
    example = max(arrays.values(), key=lambda array: (len(array) > 0, array.ndim), default=np.zeros(0))
    is_whole = example.dtype.kind in "bui" and all(each.dtype.kind != "f" for each in arrays.values() if len(each))
    shape = rows.count, length, *example.shape[1:]
    out = np.full(shape, _NO_LABEL if len(shape) == 2 else 0, np.int64 if is_whole else np.float32)
    for row, array in arrays.items():
        if len(array) == 0:
            continue
        if array.dtype.kind not in "buif":
            rows.bad.setdefault(row, f"has {name!r} of {array.dtype}, but pad_to= needs numbers")
        elif array.shape[1:] != shape[2:]:
            reason = f"has {name!r} of shape {array.shape[1:]} for each box, where others in its batch have {shape[2:]}"
            rows.bad.setdefault(row, reason)
        else:
            out[row, : len(array)] = array
    return out
