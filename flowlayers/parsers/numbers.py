"""Parsers for labels and other numeric fields."""

from collections import Counter
from dataclasses import KW_ONLY, dataclass

import numpy as np
from numpy.typing import DTypeLike

from flowlayers.checks import finite, whole
from flowlayers.errors import SettingError
from flowlayers.stream.interfaces import Context, Parser, Transform
from flowlayers.stream.rows import Rows, as_objects, class_number


@dataclass(frozen=True)
class Label(Parser):
    """Reads a whole number from `field`, and writes int64 (N,) to the field `to`, by default the same one.

    With `one_hot`, the number of classes, it writes float32 (N, one_hot) instead: 1 for the label and 0 for the others.
    """

    field: str = "label"
    _: KW_ONLY
    to: str | None = None
    one_hot: int | None = None

    def __post_init__(self) -> None:
        if self.one_hot is not None:
            object.__setattr__(self, "one_hot", whole("one_hot, the number of classes,", self.one_hot, 2))

    def _parse(self, rows: Rows, context: Context) -> None:
        column = rows.column(self.field)
        if isinstance(column, np.ndarray) and column.dtype.kind in "iub" and column.size == rows.count:
            labels = column.astype(np.int64, copy=False).reshape(-1)
        else:
            labels = np.zeros(rows.count, np.int64)
            for row, value in enumerate(column):
                if (number := class_number(value)) is None:
                    reason = f"has the label {value!r:.60}, not a whole number; Array reads any numbers"
                    rows.bad.setdefault(row, reason)
                else:
                    labels[row] = number
        if self.one_hot is not None:
            for row in np.flatnonzero((labels < 0) | (labels >= self.one_hot)).tolist():
                reason = f"has the label {labels[row]}, but one_hot={self.one_hot} takes 0 to {self.one_hot - 1}"
                rows.bad.setdefault(row, reason)
            labels = (labels[:, None] == np.arange(self.one_hot)).astype(np.float32)
        rows.fields[self.to or self.field] = labels

    def __transform__(self) -> Transform:
        fields = {self.to or self.field: self.field}
        return Transform(self._parse, lambda: fields if self.one_hot is None else [fields, self.one_hot], fields)


@dataclass(frozen=True)
class Array(Parser):
    """Reads numbers from `field`, and writes (N, *shape) of `dtype`, times `scale`, to `to` or the same field.

    Without `shape`, records keep their own, and one that differs from most of its batch is bad. With `dtype=object`
    they may differ: the field is then (N,) objects in every batch, each a record's own array.
    """

    field: str
    _: KW_ONLY
    to: str | None = None
    dtype: DTypeLike = "float32"
    shape: tuple[int, ...] | None = None
    scale: float = 1

    def __post_init__(self) -> None:
        try:
            kind: str = np.dtype(self.dtype).kind
        except TypeError:
            kind = "unknown"
        if kind not in ("b", "u", "i", "f", "O"):
            raise SettingError(
                f"Array's dtype must be a type of number, such as 'float32', or object, not {self.dtype!r}"
            )
        finite("Array's scale", self.scale)
        if self.shape is not None:
            if np.ndim(self.shape) != 1:
                raise SettingError(f"Array's shape must be a tuple of sizes, such as (4,), not {self.shape!r}")
            object.__setattr__(self, "shape", tuple(whole("each size in shape", size, -1) for size in self.shape))

    def _parse(self, rows: Rows, context: Context) -> None:
        column = rows.column(self.field)
        ragged = np.dtype(self.dtype) == object
        if isinstance(column, np.ndarray) and not ragged:
            try:
                rows.fields[self.to or self.field] = self._convert(column, (rows.count,))
                return
            except ValueError:
                pass  # the loop below finds the records to blame
        arrays = {}
        for row, value in enumerate(column):
            try:
                arrays[row] = self._convert(np.asarray(value), ())
            except ValueError as error:
                rows.bad.setdefault(row, f"has a field {self.field!r} that Array cannot read: {error}")
        if ragged:
            rows.fields[self.to or self.field] = as_objects([arrays.get(row) for row in range(rows.count)])
            return
        shape = Counter(array.shape for array in arrays.values()).most_common(1)[0][0] if arrays else ()
        out = rows.fields[self.to or self.field] = np.zeros((rows.count, *shape), self.dtype)
        for row, array in arrays.items():
            if array.shape == shape:
                out[row] = array
            else:
                rows.bad[row] = f"has {self.field!r} of shape {array.shape}, where others in its batch have {shape}"

    def _convert(self, values: np.ndarray, leading: tuple[int, ...]) -> np.ndarray:
        if values.dtype.kind not in "buif":
            raise ValueError(f"it holds {values.dtype}, not numbers")
        if self.shape is not None:
            values = values.reshape(*leading, *self.shape)
        if self.scale != 1:
            values = values * float(self.scale)
        if np.dtype(self.dtype) == object:
            return values
        with np.errstate(invalid="ignore"):
            converted = values.astype(self.dtype, copy=False)
        if converted.dtype.kind != "f" and not np.array_equal(converted, values):
            raise ValueError(f"its values do not fit {converted.dtype}")
        return converted

    def __transform__(self) -> Transform:
        fields = {self.to or self.field: self.field}
        signature = [fields, np.dtype(self.dtype).name, self.shape, float(self.scale)]
        return Transform(self._parse, lambda: signature, fields)
