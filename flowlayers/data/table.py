"""The Table source, which reads CSV, TSV, JSON Lines and Parquet."""

import base64
import codecs
import os
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from flowlayers.checks import whole
from flowlayers.data.indexed import REMOTE_READERS
from flowlayers.data.linked_files import LinkedFiles, folder_of
from flowlayers.data.locations import open_files
from flowlayers.data.names import is_hidden, some_of, split_parts, suffix_of
from flowlayers.data.source import MAX_RECORD_BYTES, BulkSource, class_names, evenly_spaced
from flowlayers.data.storage import File, LocalFile, PathLike, Paths, expand, too_long
from flowlayers.data.table_labels import TableLabels
from flowlayers.data.table_parquet import MAGIC, ParquetRows
from flowlayers.data.table_rows import TableRows, WantedColumns
from flowlayers.data.table_text import CsvRows, JsonRows
from flowlayers.errors import DataError
from flowlayers.stream.position import digest
from flowlayers.stream.rows import Rows

PARQUET_SUFFIXES, JSON_LINES_SUFFIXES = ("parquet", "pq"), ("jsonl", "ndjson")


class Table(BulkSource):
    """Reads a table with a record in each row. It has the fields "image" and "label", and one for each other column.

    path: a CSV, TSV, JSON Lines or Parquet file; a glob, a list or URLs of several with the same columns; or a folder
        of Parquet files. Parquet needs the `parquet` extra.
    image: the column of images, which holds paths, the bytes of files, or Hugging Face's `{bytes, path}`; or None.
    label: the column of labels, which holds names, numbers or lists of either; a list of columns, which give a row of
        numbers; or None. A table that has no column "label" has no labels, unless this names another.
    root: the folder or URL that paths start from. By default it is the table's own.
    classes: the class names in the order of their labels. By default they are those in Hugging Face's metadata, or
        else the names in the column, sorted.
    max_record_bytes: a larger image is a bad record.
    retries, storage_options: for URLs, how often to try a request again, and arguments for fsspec.
    """

    def __init__(
        self,
        path: Paths,
        image: str | None = "image",
        label: str | Sequence[str] | None = "label",
        root: PathLike | None = None,
        *,
        classes: Sequence[str] | None = None,
        max_record_bytes: int = MAX_RECORD_BYTES,
        retries: int = 5,
        storage_options: Mapping[str, Any] | None = None,
        **settings: Any,
    ) -> None:
        super().__init__(**settings)
        wanted, classes = WantedColumns(image, label), class_names(classes)
        self._limit, retries = whole("max_record_bytes", max_record_bytes, 1), whole("retries", retries, 0)
        files = open_files([file for each in expand(path) for file in _files_in(each)], True, retries, storage_options)
        self._name = files[0].name + (f" and {len(files) - 1} more" if len(files) > 1 else "")
        self._table = table = _open_rows(files, wanted)
        if len(table) == 0:
            raise DataError(f"{self!r} holds no records")
        self._image, label_columns = wanted.image_in(table), wanted.labels_in(table)
        self._labelling = TableLabels(table, label_columns, classes)
        self.classes, self._label_columns = self._labelling.classes, label_columns
        self._fields = _field_names(table.names, self._image, label_columns)
        for name in self._fields:
            table.warn_of_text(name)
        self._has_paths = self._image is not None and self._image not in table.holds_files

        roots = [folder_of(file) if root is None else os.fspath(root) for file in files]
        linked = {each: LinkedFiles(self._name, each, self._limit, retries, storage_options) for each in roots}
        self._linked = [linked[each] for each in roots]
        for each in linked if self._has_paths else ():
            self._check_paths([number for number, own in enumerate(roots) if own == each])
        is_remote = not all(isinstance(file, LocalFile) for file in files)
        is_remote |= any(each.is_remote for each in linked.values())
        self._local, self._readers = not is_remote, REMOTE_READERS if is_remote else 1

    def __len__(self) -> int:
        return len(self._table)

    def key(self, index: int) -> str:
        path = self._path(index)
        return str(index) if path is None else self._linked[self._table.file_of(index)].key(path)

    def describe(self, index: int) -> str:
        place, path = self._table.place(index), self._path(index)
        return place if path is None else f"{self._linked[self._table.file_of(index)].describe(path)} ({place})"

    def fingerprint(self) -> str:
        """Hashes what the table holds, the choice of its columns, its labels, and some of the files that it names."""
        first = self._table.file_of(0)
        sums = self._linked[first].checksums(self._paths(self._table.sample(first))) if self._has_paths else []
        columns = [self._image, self._labelling.column, sorted(self._fields.values())]
        return digest(len(self), self._table.contents(), columns, zlib.crc32(self._labelling.contents()), sums)

    def labels(self) -> np.ndarray:
        if self._labels is None:
            self._labels = self._labelling.class_numbers()
        return self._labels

    def _path(self, index: int) -> str | None:
        paths = self._paths([index]) if self._has_paths else []
        return paths[0] if paths else None

    def _paths(self, indices: Sequence[int]) -> list[str]:
        """Returns the paths of those of some rows that have one."""
        assert self._image is not None
        column = self._table.read(np.array(indices, np.int64), [self._image]).fields[self._image]
        return [path for value in column if (path := _path_in(value))]

    def _check_paths(self, files: Sequence[int]) -> None:
        """Checks that some of the paths in `files`, which have one root, lead to an image."""
        filled = [file for file in files if self._table.starts[file] < self._table.starts[file + 1]]
        paths = self._paths([row for at in evenly_spaced(len(filled), 2) for row in self._table.sample(filled[at])])
        if not (linked := self._linked[files[0]]).finds_any(paths):
            raise DataError(
                f"{self._table.files[files[0]].name}: its column {self._image!r} names files that do not exist, such "
                f"as {linked.describe(paths[0])[:300]}; say where with root="
            )

    def _read(self, indices: np.ndarray) -> Rows:
        special = [name for name in (self._image, self._labelling.column) if name is not None]
        stored = self._table.read(indices, [*special, *self._fields])
        rows = Rows(stored.count, bad=stored.bad)
        if self._image is not None:
            rows.fields["image"] = self._images(indices, stored.fields[self._image], rows.bad)
        self._labelling.fill(rows, indices, [] if (name := self._labelling.column) is None else stored.fields[name])
        rows.fields |= {field: stored.fields[name] for name, field in self._fields.items()}
        return rows

    def _images(self, indices: np.ndarray, values: Any, bad: dict[int, str]) -> list[bytes | None]:
        found: dict[int, bytes | str] = {}
        by_root: dict[LinkedFiles, dict[int, str]] = {}
        for row, value in enumerate(values):
            if path := _path_in(value):
                by_root.setdefault(self._linked[self._table.file_of(indices[row])], {})[row] = path
            else:
                found[row] = _bytes_in(value, self._limit)
        for linked, paths in by_root.items():
            for (row, path), data in zip(paths.items(), linked.read(list(paths.values())), strict=True):
                is_named = self._has_paths or isinstance(data, bytes)
                found[row] = data if is_named else f"its image, {linked.describe(path)}, {data!s}"
        images: list[bytes | None] = [None] * len(indices)
        for row, data in found.items():
            if isinstance(data, bytes):
                images[row] = data
            else:
                bad.setdefault(row, data)
        return images


def rows_of(table: Table) -> TableRows:
    """Returns the table's rows as they are stored, with all their columns."""
    return table._table  # noqa: SLF001


def parquet_among(names: Sequence[str]) -> list[str]:
    """Returns the names of Parquet files, sorted."""
    return sorted(name for name in names if suffix_of(name) in PARQUET_SUFFIXES and not is_hidden(name))


def parquet_parts(names: Sequence[str]) -> dict[str, str]:
    """Maps "train", "val" and "test" to their Parquet file, or to a glob for `train-00000-of-00008.parquet`."""
    patterns = {f"{name.partition('-0')[0]}-0*.{name.rpartition('.')[2]}" if "-0" in name else name for name in names}
    return split_parts(parquet_among(list(patterns)))


def _files_in(path: str) -> list[str]:
    if not os.path.isdir(path):
        return [path]
    try:
        names = parquet_among(os.listdir(path))
    except OSError as error:
        raise DataError(f"cannot list {path}: {error.strerror}") from error
    if not names:
        raise DataError(f"{path} is a folder with no Parquet files; give the table's own path, or a glob")
    if parts := parquet_parts(names):
        raise DataError(
            f"{path} holds {some_of(list(parts.values()))}, which are parts of a data set; give one, such as "
            f"{os.path.join(path, parts.get('train') or min(parts.values()))}, or open two with fl.data.train_test"
        )
    return [os.path.join(path, name) for name in names]


def _open_rows(files: Sequence[File], wanted: WantedColumns) -> TableRows:
    formats = list(map(_format_of, files))
    for file, own in zip(files, formats, strict=True):
        if own != formats[0]:
            raise DataError(f"{file.name} is {own} and {files[0].name} is {formats[0]}, so they are not one table")
    if formats[0] == "Parquet":
        return ParquetRows(files)
    return JsonRows(files) if formats[0] == "JSON Lines" else CsvRows(files, wanted)


def _format_of(file: File) -> str:
    if (suffix := suffix_of(file.name)) in PARQUET_SUFFIXES:
        return "Parquet"
    head = file.read(0, 64)
    if head.startswith(MAGIC):
        return "Parquet"
    is_json = suffix in (*JSON_LINES_SUFFIXES, "json") or head.removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"{")
    return "JSON Lines" if is_json else "CSV"


def _field_names(names: Sequence[str], image: str | None, labels: Sequence[str]) -> dict[str, str]:
    """Maps each other column to its field, which has an underscore added if "image" or "label" is taken."""
    taken = {field for field, column in (("image", image), ("label", labels)) if column}
    fields = {}
    for name in (name for name in names if name != image and name not in labels):
        fields[name] = name
        while fields[name] in taken or (fields[name] != name and fields[name] in names):
            fields[name] += "_"
    return fields


def _path_in(value: Any) -> str | None:
    """Returns the path in a cell, unless it holds the image itself. A whole number is a name without its suffix."""
    if isinstance(value, dict):
        value = None if value.get("bytes") else value.get("path")
    return str(value) if isinstance(value, str | int | np.integer) else None


def _bytes_in(value: Any, limit: int) -> bytes | str:
    """Returns the file that a cell holds, or a string that says why the record is bad."""
    if isinstance(value, dict) and "bytes" in value and isinstance(value := value["bytes"], str):
        try:
            value = base64.b64decode(value, validate=True)
        except ValueError:
            return "has an image whose bytes are text, but not Base64"
    if value is None or (isinstance(value, str | bytes) and not value):
        return "has no image"
    if not isinstance(value, bytes):
        return f"has the image {value!r:.60}, which is not a path, the bytes of a file, or {{bytes, path}}"
    return too_long(len(value), limit) if len(value) > limit else value
