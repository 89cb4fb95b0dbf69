"""Image files, in class folders or named by a list."""

import array
import os
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from flowlayers.checks import whole
from flowlayers.data.files import PathLike, too_long
from flowlayers.data.list_file import read_list
from flowlayers.data.names import is_image_name, is_litter
from flowlayers.data.source import MAX_RECORD_BYTES, NO_LABEL, BulkSource, class_names, spread
from flowlayers.data.system_calls import read_files
from flowlayers.errors import DataError, SettingError
from flowlayers.stream.position import digest
from flowlayers.stream.rows import Rows
from flowlayers.stream.worker import check_stopped


class Folder(BulkSource):
    """Fields "image", a file's bytes, and "label".

    path: a folder with a subfolder of images for each class, at any depth; a folder of images alone, which have no
        labels; or a text file with a path and a label on each line. Hidden files and folders are ignored.
    root: the folder that a list's paths start from. By default it is the list's own.
    classes: the class folders in the order of their labels. By default they are sorted by name. Give a test set the
        training set's classes, so that labels agree even if it lacks some.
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
        self._name, self.classes = os.fspath(path), class_names(classes)
        self._limit = whole("max_record_bytes", max_record_bytes, 1)
        path = Path(path).expanduser()
        if not path.exists():
            raise DataError(f"{path} does not exist")
        if path.is_dir() and root is not None:
            raise SettingError(f"root= goes with a list file, but {path} is a folder")
        self._shown_root = path if path.is_dir() else Path(path.parent if root is None else root).expanduser()
        self._root = os.fsencode(self._shown_root.absolute())
        try:
            if path.is_dir():
                self._store((os.fsencode(name), label) for name, label in self._scan(path))
            else:
                self._store((name.encode(), label) for name, label in read_list(path))
        except OSError as error:
            raise DataError(f"cannot list {error.filename}: {error.strerror}") from error
        if len(self) == 0:
            raise DataError(f"{path} holds no images")
        if not any(os.path.exists(self._path(index)) for index in spread(len(self))):
            raise DataError(f"{path} names files that do not exist, such as {self.describe(0)}; say where with root=")

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def key(self, index: int) -> str:
        return os.fsdecode(self._names[self._bounds[index] : self._bounds[index + 1]])

    def describe(self, index: int) -> str:
        return str(self._shown_root / self.key(index))

    def fingerprint(self) -> str:
        """Covers every name and label, and the contents of evenly spaced files."""
        samples = (self._read_file(index) for index in spread(len(self)))
        sums = [zlib.crc32(sample) if isinstance(sample, bytes) else None for sample in samples]
        return digest(zlib.crc32(self._names), zlib.crc32(self._numbers.data), sums)

    def labels(self) -> np.ndarray:
        return self._numbers if len(self._numbers) else np.full(len(self), NO_LABEL)

    def _store(self, entries: Iterable[tuple[bytes, int | None]]) -> None:
        """Keeps the names end to end: a million of them as Python strings would take three times the memory."""
        names, self._bounds, labels = bytearray(), array.array("q", [0]), array.array("q")
        for name, label in entries:
            names += name
            self._bounds.append(len(names))
            if label is not None:
                labels.append(label)
        self._names, self._numbers = bytes(names), np.array(labels, np.int64)

    def _scan(self, root: Path) -> Iterator[tuple[str, int | None]]:
        entries = _visible(root)
        loose = [entry.name for entry in entries if not entry.is_dir() and is_image_name(entry.name)]
        found = [entry.name for entry in entries if entry.is_dir() and any(_images(entry.path, entry.name))]
        if loose and found:
            raise DataError(f"{root / loose[0]} has no class, as it lies beside class folders such as {found[0]!r}")
        yield from ((name, None) for name in loose)
        if found and self.classes is None:
            self.classes = found
        labels = {name: label for label, name in enumerate(self.classes or ())}
        if found and len(labels) < len(self.classes or ()):
            raise SettingError(f"classes must name each folder once, but is {self.classes}")
        for name in found:
            if name not in labels:
                raise DataError(f"{root / name} is not one of the classes {list(labels)}")
            yield from ((image, labels[name]) for image in _images(root / name, name))

    def _path(self, index: int) -> bytes:
        return os.path.join(self._root, self._names[self._bounds[index] : self._bounds[index + 1]])

    def _read_file(self, index: int) -> bytes | str:
        """The file's bytes, or why not."""
        try:
            with open(self._path(index), "rb", buffering=0) as file:
                if (size := os.fstat(file.fileno()).st_size) > self._limit:
                    return too_long(size, self._limit)
                return file.read(size) or "is an empty file"
        except OSError as error:
            return f"cannot be read: {error.strerror}"

    def _read(self, indices: np.ndarray) -> Rows:
        records: list[Mapping[str, Any] | str] = []
        paths = [self._path(index) for index in indices.tolist()]
        for index, whole_file in zip(indices.tolist(), read_files(paths, self._limit), strict=True):
            check_stopped()
            data = whole_file or self._read_file(index)
            records.append({"image": data} if isinstance(data, bytes) else data)
        rows = Rows.from_records(records)
        if len(self._numbers):
            rows.fields["label"] = self._numbers[indices]
        return rows


def _visible(folder: PathLike) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        return sorted((entry for entry in entries if not is_litter(entry.name)), key=lambda entry: entry.name)


def _images(folder: PathLike, prefix: str, above: tuple[str, ...] = ()) -> Iterator[str]:
    """The images under `folder`, sorted, following links but not round in circles."""
    if (real := os.path.realpath(folder)) in above:
        return
    for entry in _visible(folder):
        if entry.is_dir():
            yield from _images(entry.path, f"{prefix}/{entry.name}", (*above, real))
        elif is_image_name(entry.name):
            yield f"{prefix}/{entry.name}"
