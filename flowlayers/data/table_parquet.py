"""Parquet tables, read through pyarrow one row group at a time, and the class names that Hugging Face stores."""

import functools
import io
import json
import re
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from flowlayers.cache import cache_path
from flowlayers.data.row_groups import RowGroupCache
from flowlayers.data.servers import PerProcess
from flowlayers.data.source import evenly_spaced
from flowlayers.data.storage import File, LocalFile
from flowlayers.data.table_rows import TableRows, as_field, check_distinct, check_same_columns
from flowlayers.errors import DataError
from flowlayers.extras import extra
from flowlayers.stream.background import for_each
from flowlayers.stream.rows import Rows
from flowlayers.stream.worker import check_stopped

MAGIC = b"PAR1\x15"
"""Parquet's mark and the first byte of a page's header. A list may start with a name such as `PAR1.jpg`."""
_SAMPLED_FILES, _SAMPLED_BYTES, _SAMPLED_ROWS = 8, 4096, 64
_READ_AHEAD = 1 << 16
_PANDAS_INDEX = re.compile(r"__index_level_\d+__")


class ParquetRows(TableRows):
    """Parquet files with the same columns. Opening them reads only their footers."""

    def __init__(self, files: Sequence[File]) -> None:
        self.files, self._is_remote = files, not all(isinstance(file, LocalFile) for file in files)
        self._footers, self._schemas = zip(*for_each(_read_footer, files, self._is_remote), strict=True)
        names = [[field.name for field in schema if not _is_row_number(field)] for schema in self._schemas]
        for file, own in zip(files, names, strict=True):
            check_distinct(file, own)
            check_same_columns(file, own, files[0], names[0])
        self.names = names[0]
        self.holds_files = [name for name in self.names if _holds_files(self._schemas[0].field(name).type)]
        self._features = list(map(_features, self._schemas))
        groups = [[footer.row_group(number) for number in range(footer.num_row_groups)] for footer in self._footers]
        self.starts = np.cumsum([0, *(sum(group.num_rows for group in own) for own in groups)])
        self._groups = [(file, number) for file, own in enumerate(groups) for number in range(len(own))]
        self._group_starts = np.cumsum([0, *(group.num_rows for own in groups for group in own)])
        self._dtypes = {name: self._dtype(name) for name in self.names}
        size = sum(group.total_byte_size for own in groups for group in own)
        self._cache = PerProcess(RowGroupCache, files[0].name, np.count_nonzero(np.diff(self._group_starts)), size)

    def place(self, index: int) -> str:
        file = self.file_of(index)
        return f"{self.files[file].name}, row {index - self.starts[file]}"

    def sample(self, file: int) -> list[int]:
        return list(range(*self.starts[file : file + 2].tolist())[:_SAMPLED_ROWS])

    def stored_classes(self, name: str) -> list[str] | None:
        first, *others = (_class_names(features.get(name)) for features in self._features)
        for file, own in zip(self.files[1:], others, strict=True):
            if own != first:
                raise DataError(
                    f"{file.name} and {self.files[0].name} give different class names to the numbers in {name!r}; open "
                    "each as a table of its own, with the same classes="
                )
        return first

    def holds_integers(self, name: str) -> bool:
        return all(_arrow().types.is_integer(schema.field(name).type) for schema in self._schemas)

    def values(self, name: str) -> Iterator[Any]:
        def read(file: int) -> Any:
            try:
                table = self._open(file, _Cursor(self.files[file])).read([name], use_threads=False)
                table.validate(full=True)
                _check_length(table, self._footers[file].num_rows)
                return _with_plain_types(table).column(name)
            except _damage() as error:
                raise DataError(f"{self.files[file].name}: its column {name!r} is damaged ({_brief(error)})") from error

        for column in for_each(read, range(len(self.files)), self._is_remote):
            yield from column.to_pylist()

    def read(self, indices: np.ndarray, names: Sequence[str]) -> Rows:
        columns: dict[str, list[Any]] = {name: [None] * len(indices) for name in names}
        bad: dict[int, str] = {}
        groups = self._group_starts.searchsorted(indices, side="right") - 1
        within, by_group = (indices - self._group_starts[groups]).tolist(), dict[int, list[int]]()
        for row, group in enumerate(groups.tolist()):
            by_group.setdefault(group, []).append(row)

        def read_group(group: int) -> None:
            check_stopped()
            rows = by_group[group]
            decode, path = functools.partial(self._decode, group), functools.partial(self._unpacked_path, group)
            try:
                table = self._cache.get().get(group, len(rows), decode, path)
            except _damage() as error:
                reason = f"is in row group {self._groups[group][1]}, which is damaged ({_brief(error)})"
                bad.update(dict.fromkeys(rows, reason))
                return
            for name, values in columns.items():
                column, dtype = table.column(name), self._dtypes[name]
                for row in rows:
                    try:
                        values[row] = as_field(column[within[row]].as_py(), dtype)
                    except _damage() as error:
                        bad[row] = f"has a value in the column {name!r} that cannot be read ({_brief(error)})"

        for_each(read_group, list(by_group), self._is_remote)
        return Rows(len(indices), {name: _typed(values, self._dtypes[name]) for name, values in columns.items()}, bad)

    def contents(self) -> object:
        """Gives every group's length and size, and a few bytes from the middle of some files."""
        groups = (self._footers[file].row_group(number) for file, number in self._groups)
        files = (self.files[number] for number in evenly_spaced(len(self.files), _SAMPLED_FILES))
        sums = [zlib.crc32(file.read(max(file.size // 2 - _SAMPLED_BYTES, 0), _SAMPLED_BYTES)) for file in files]
        return [(group.num_rows, group.total_byte_size) for group in groups], sums

    def _dtype(self, name: str) -> np.dtype | None:
        """Returns the type of the numbers in a column, also inside lists, or None if it holds anything else."""
        dtypes = [_number_type(schema.field(name).type) for schema in self._schemas]
        known = [dtype for dtype in dtypes if dtype is not None]
        return np.result_type(*set(known)) if len(known) == len(dtypes) else None

    def _open(self, file: int, cursor: "_Cursor") -> Any:
        options = {"metadata": self._footers[file], "pre_buffer": False, "page_checksum_verification": True}
        return _parquet().ParquetFile(cursor, **options)

    def _decode(self, group: int) -> Any:
        file, number = self._groups[group]
        # The columns' offsets would give the group's exact range, but pyarrow aborts if asked for a damaged one.
        table = self._open(file, _Cursor(self.files[file], _READ_AHEAD)).read_row_group(number, use_threads=False)
        _check_length(table, self._footers[file].row_group(number).num_rows)
        return _with_plain_types(table)

    def _unpacked_path(self, group: int) -> Path | None:
        file, number = self.files[self._groups[group][0]], self._groups[group][1]
        return cache_path("row-groups", [file.address, file.stamp, number]) if file.is_versioned else None


class _Cursor(io.RawIOBase):
    """A file as pyarrow reads it. Each request takes `ahead` bytes more, so that small columns cost none."""

    def __init__(self, file: File, ahead: int = 0) -> None:
        self._file, self._ahead, self._at = file, ahead, 0
        self._loaded, self._loaded_at = np.empty(0, np.uint8), 0

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self._file.size)[whence]
        return self._at

    def read(self, size: int = -1) -> Any:
        if not 0 <= (start := self._at) <= self._file.size:
            raise ValueError(f"it points to byte {start}, outside the file")
        self._at = self._file.size if size < 0 else min(start + size, self._file.size)
        if start < self._loaded_at or self._at > self._loaded_at + len(self._loaded):
            out = np.empty(min(self._at + self._ahead, self._file.size) - start, np.uint8)
            self._file.read_into(out, np.zeros(1, np.int64), np.array([start]), np.array([len(out)]))
            self._loaded, self._loaded_at = out, start
        return self._loaded[start - self._loaded_at : self._at - self._loaded_at].data


def _arrow() -> Any:
    return extra("pyarrow", "parquet", "a Parquet file")


def _parquet() -> Any:
    return extra("pyarrow.parquet", "parquet", "a Parquet file")


def _damage() -> tuple[type[Exception], ...]:
    """Returns what pyarrow raises for damaged data. A failing disk or server raises `DataError`, which is not one."""
    return OSError, ValueError, OverflowError, IndexError, _arrow().ArrowNotImplementedError


def _brief(error: Exception) -> str:
    return " ".join(str(error).split())[:200]


def _read_footer(file: File) -> tuple[Any, Any]:
    """Returns the file's metadata and its Arrow schema."""
    parquet = _parquet()
    try:
        opened = parquet.ParquetFile(_Cursor(file))
        counts = [opened.metadata.row_group(number).num_rows for number in range(opened.num_row_groups)]
        if min(counts, default=0) < 0 or sum(counts) != opened.metadata.num_rows:
            raise ValueError("the lengths of its row groups do not add up")
        return opened.metadata, opened.schema_arrow
    except _damage() as error:
        raise DataError(
            f"{file.name} is not a whole Parquet file, as it is truncated or damaged ({_brief(error)})"
        ) from error


def _check_length(table: Any, count: int) -> None:
    if len(table) != count:
        raise ValueError(f"it has {len(table)} of its {count} rows")


def _with_plain_types(table: Any) -> Any:
    """Converts dates and times to text, and decimals to floats, as a CSV of the same table would give them."""
    arrow = _arrow()
    for number, field in enumerate(table.schema):
        if arrow.types.is_temporal(field.type) or arrow.types.is_decimal(field.type):
            column = table.column(number).cast(arrow.string())
            column = column.cast(arrow.float64()) if arrow.types.is_decimal(field.type) else column
            table = table.set_column(number, field.name, column)
    return table


def _is_row_number(field: Any) -> bool:
    """Returns whether a column is the unnamed index that pandas writes for a frame whose rows were picked."""
    return bool(_PANDAS_INDEX.fullmatch(field.name)) and _arrow().types.is_integer(field.type)


def _holds_files(kind: Any) -> bool:
    types = _arrow().types
    if types.is_struct(kind):
        return kind.get_field_index("bytes") >= 0
    return types.is_binary(kind) or types.is_large_binary(kind) or types.is_binary_view(kind)


def _number_type(kind: Any) -> np.dtype | None:
    types = _arrow().types
    while inner := getattr(kind, "storage_type", None) or getattr(kind, "value_type", None):
        kind = inner
    if types.is_boolean(kind):
        return np.dtype(bool)
    letter = "f" if types.is_floating(kind) else "u" if types.is_unsigned_integer(kind) else "i"
    return np.dtype(f"{letter}{kind.bit_width // 8}") if letter == "f" or types.is_integer(kind) else None


def _typed(values: list[Any], dtype: np.dtype | None) -> np.ndarray | list[Any]:
    """Returns a column of single numbers as one array of their stored type."""
    if dtype is None:
        return values
    if all(isinstance(value, int | float) for value in values):
        return np.array(values, dtype)
    return [dtype.type(value) if isinstance(value, int | float) else value for value in values]


def _features(schema: Any) -> dict[str, Any]:
    """Returns what Hugging Face's `datasets` says about each column, if it wrote the file."""
    try:
        return dict(json.loads((schema.metadata or {})[b"huggingface"])["info"]["features"])
    except (KeyError, TypeError, ValueError):
        return {}


def _class_names(feature: Any) -> list[str] | None:
    """Returns the names of a ClassLabel, or of a list of them, which each version of `datasets` writes its own way."""
    if isinstance(feature, list) and feature:
        return _class_names(feature[0])
    if not isinstance(feature, dict):
        return None
    if feature.get("_type") == "ClassLabel" and isinstance(feature.get("names"), list):
        return list(map(str, feature["names"]))
    return _class_names(feature.get("feature"))
