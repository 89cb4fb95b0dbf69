"""Image files, in class folders or named by a list."""

import dataclasses
import os
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from flowlayers.checks import whole
from flowlayers.data.class_folders import scan
from flowlayers.data.files import PathLike, too_long
from flowlayers.data.list_file import read_list
from flowlayers.data.names import some_of
from flowlayers.data.source import MAX_RECORD_BYTES, NO_LABEL, BulkSource, class_names, spread
from flowlayers.data.system_calls import read_files
from flowlayers.errors import DataError, SettingError
from flowlayers.stream.layers import Reader
from flowlayers.stream.position import digest
from flowlayers.stream.rows import Rows
from flowlayers.stream.worker import check_stopped


class Folder(BulkSource):
    """Fields "image", a file's bytes, and "label".

    path: a folder with a subfolder of images for each class, at any depth; a folder of images alone, which have no
        labels; or a list file, such as a CSV, with a path on each line. After the path may come a number, a class name,
        several of either, or a mask's path, which gives a further field. Hidden files and folders are ignored.
    root: the folder that a list's paths start from. By default it is the list's own.
    classes: the class names in the order of their labels. By default they are sorted as text; `range(12)` gives folders
        0 to 11 their own numbers. Give a test set the training set's, so that labels agree even if it lacks some.
    max_record_bytes: a larger file is a bad record, and is not read.
    """

    def __init__(
        self,
        path: PathLike,
        *,
        root: PathLike | None = None,
        classes: Sequence[str] | None = None,
        max_record_bytes: int = MAX_RECORD_BYTES,
        **settings: Any,
    ) -> None:
        super().__init__(**settings)
        self._name, classes = os.fspath(path), class_names(classes)
        self._limit = whole("max_record_bytes", max_record_bytes, 1)
        path = Path(path).expanduser()
        if not path.exists():
            raise DataError(f"{path} does not exist")
        if path.is_dir() and root is not None:
            raise SettingError(f"root= goes with a list file, but {path} is a folder")
        self._shown_root = path if path.is_dir() else Path(path.parent if root is None else root).expanduser()
        self._root = os.fsencode(self._shown_root.absolute())
        self._is_directory = path.is_dir()
        try:
            listing = scan(path, classes) if self._is_directory else read_list(path, self._shown_root, classes)
        except OSError as error:
            action = "list" if self._is_directory else "read"
            raise DataError(f"cannot {action} {error.filename}: {error.strerror}") from error
        self._files, self._numbers, self.classes = listing.files, listing.labels, listing.classes
        self._unread = listing.passed_over
        if len(self) == 0:
            others = f" that can be read, but {some_of(self._unread, 3)}" if self._unread else ""
            raise DataError(f"{path} holds no images{others}")
        if not any(os.path.exists(self._path(index)) for index in spread(len(self))):
            raise DataError(f"{path} names files that do not exist, such as {self.describe(0)}; say where with root=")

    def __len__(self) -> int:
        return len(self._files["image"])

    def __reader__(self) -> Reader:
        return dataclasses.replace(super().__reader__(), is_directory=self._is_directory, passed_over=self._unread)

    def key(self, index: int) -> str:
        return os.fsdecode(self._files["image"][index])

    def describe(self, index: int) -> str:
        return str(self._shown_root / self.key(index))

    def fingerprint(self) -> str:
        """Covers every name and label, and the contents of evenly spaced files."""
        samples = (self._read_file(self._path(index)) for index in spread(len(self)))
        sums = [zlib.crc32(sample) if isinstance(sample, bytes) else None for sample in samples]
        first, *others = (zlib.crc32(names.joined) for names in self._files.values())
        return digest(first, zlib.crc32(self._numbers.tobytes()), sums, *others)

    def labels(self) -> np.ndarray:
        is_class = self._numbers.shape == (len(self),) and self._numbers.dtype == np.int64
        return self._numbers if is_class else np.full(len(self), NO_LABEL)

    def _path(self, index: int, field: str = "image") -> bytes:
        return os.path.join(self._root, self._files[field][index])

    def _read_file(self, path: bytes) -> bytes | str:
        """The file's bytes, or why not."""
        try:
            with open(path, "rb", buffering=0) as file:
                if (size := os.fstat(file.fileno()).st_size) > self._limit:
                    return too_long(size, self._limit)
                return file.read(size) or "is an empty file"
        except OSError as error:
            return f"cannot be read: {error.strerror}"

    def _read(self, indices: np.ndarray) -> Rows:
        rows = Rows(len(indices))
        for field in self._files:
            column: list[bytes | None] = [None] * rows.count
            rows.fields[field] = column
            paths = [self._path(index, field) for index in indices.tolist()]
            for row, (path, whole_file) in enumerate(zip(paths, read_files(paths, self._limit), strict=True)):
                check_stopped()
                if isinstance(data := whole_file or self._read_file(path), bytes):
                    column[row] = data
                elif row not in rows.bad:
                    rows.bad[row] = data if field == "image" else f"its {field!r}, {os.fsdecode(path)}, {data}"
        if len(self._numbers):
            rows.fields["label"] = self._numbers[indices]
        return rows
