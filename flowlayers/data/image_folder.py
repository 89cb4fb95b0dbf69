"""The Folder source, which reads image files from class folders or from a list file, and its directory scan."""

import array
import contextlib
import contextvars
import dataclasses
import importlib.util
import logging
import os
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from flowlayers.checks import whole
from flowlayers.data.linked_files import read_file
from flowlayers.data.list_file import read_list
from flowlayers.data.names import (
    Listing,
    PackedNames,
    are_mostly_classes,
    is_hidden,
    is_part_name,
    label_of_folder,
    labels_by_name,
    some_of,
    split_parts,
    suffix_of,
)
from flowlayers.data.source import MAX_RECORD_BYTES, NO_LABEL, BulkSource, class_names, evenly_spaced
from flowlayers.data.storage import PathLike, read_files
from flowlayers.errors import DataError, SettingError
from flowlayers.extras import install_command
from flowlayers.stream.interfaces import Reader
from flowlayers.stream.position import digest
from flowlayers.stream.rows import Rows
from flowlayers.stream.worker import check_stopped
from flowlayers.wire.images import HEIC_SUFFIXES, SUFFIXES, image_format

_order_matters = contextvars.ContextVar("order_matters", default=True)
_MOST_PARTS = 3
_OTHER_PICTURES = frozenset(
    {"jxl", "jp2", "j2k", "jpf", "jpx", "jxr", "apng", "mpo", "pam", "pfm", "exr", "hdr", "tga", "pcx", "dds", "ico"}
    | {"psd", "xcf", "svg", "eps", "dcm", "fits", "svs", "ndpi", "czi", "nd2"}
    | {"raw", "dng", "cr2", "cr3", "crw", "nef", "nrw", "arw", "orf", "rw2", "raf", "pef", "srw"}
)
_NEVER_PICTURES = frozenset({"txt", "json", "xml", "csv", "tsv", "md", "yaml", "cls", "npy", "npz", "mat", "pt", "xmp"})
"""Data sets have millions of these beside their images, so they are never opened to check for an image."""
_log = logging.getLogger("flowlayers")


class Folder(BulkSource):
    """Reads image files. A record has the fields "image", which holds the file's bytes, and "label".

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
            listing = self._scan(path, classes) if self._is_directory else read_list(path, self._shown_root, classes)
        except OSError as error:
            action = "list" if self._is_directory else "read"
            raise DataError(f"cannot {action} {error.filename}: {error.strerror}") from error
        self._files, self._numbers, self.classes = listing.files, listing.labels, listing.classes
        self._unread, self._label_columns = listing.passed_over, listing.label_columns
        self._is_list = not self._is_directory
        if len(self) == 0:
            others = f" that can be read, but {some_of(self._unread, 3)}" if self._unread else ""
            raise DataError(f"{path} holds no images{others}")
        if not any(os.path.exists(self._path(index)) for index in evenly_spaced(len(self))):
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
        """Hashes every name and label, and the contents of evenly spaced files."""
        samples = (read_file(self._path(index), self._limit) for index in evenly_spaced(len(self)))
        sums = [zlib.crc32(sample) if isinstance(sample, bytes) else None for sample in samples]
        first, *others = (zlib.crc32(names.joined) for names in self._files.values())
        return digest(first, zlib.crc32(self._numbers.tobytes()), sums, *others)

    def labels(self) -> np.ndarray:
        is_class = self._numbers.shape == (len(self),) and self._numbers.dtype == np.int64
        return self._numbers if is_class else np.full(len(self), NO_LABEL)

    def _scan(self, path: Path, classes: list[str] | None) -> Listing:
        return scan(path, classes)

    def _path(self, index: int, field: str = "image") -> bytes:
        return os.path.join(self._root, self._files[field][index])

    def _read(self, indices: np.ndarray) -> Rows:
        rows = Rows(len(indices))
        for field in self._files:
            column: list[bytes | None] = [None] * rows.count
            rows.fields[field] = column
            paths = [self._path(index, field) for index in indices.tolist()]
            for row, (path, whole_file) in enumerate(zip(paths, read_files(paths, self._limit), strict=True)):
                check_stopped()
                if isinstance(data := whole_file or read_file(path, self._limit), bytes):
                    column[row] = data
                elif row not in rows.bad:
                    rows.bad[row] = data if field == "image" else f"its {field!r}, {os.fsdecode(path)}, {data}"
        if len(self._numbers):
            rows.fields["label"] = self._numbers[indices]
        return rows


class Images(Folder):
    """All the images under a folder, at any depth and with no labels, as the images or the masks of a segmenter are.

    Those in the folder `without` are left out.
    """

    def __init__(self, path: PathLike, without: Path | None = None, **settings: Any) -> None:
        self._without = f"/{os.path.relpath(without, path)}/" if without else ()
        super().__init__(path, **settings)

    def _scan(self, path: Path, classes: list[str] | None) -> Listing:
        walker, names = _Walker(), PackedNames()
        for name in walker.images(path, ""):
            if not name.startswith(self._without):
                names.append(os.fsencode(name.removeprefix("/")))
        if walker.passed_over:
            _warn_of_passed_over(path, walker.passed_over)
        return Listing({"image": names}, np.zeros(0, np.int64), None, walker.passed_over)


def holds_images(folder: Path) -> bool:
    """Returns whether there is an image under the folder, at any depth."""
    return _Walker().finds_any(folder)


def scan(root: Path, classes: list[str] | None) -> Listing:
    """Returns the images under `root`, sorted, labelled by the subfolder that they lie in."""
    walker, entries = _Walker(), _visible(root)
    folders, found = [entry.name for entry in entries if entry.is_dir()], _image_folders(root)
    if classes is None or not set(classes).issuperset(found):
        _refuse_parts(root, found)
    loose = [entry.name for entry in entries if not entry.is_dir() and walker.takes(entry, entry.name)]
    if loose and found:
        raise DataError(f"{root / loose[0]} has no class, as it lies beside class folders such as {found[0]!r}")
    if found and classes is None:
        classes = found
        _warn_of_numbered_folders(root, found)
        _warn_of_nested_classes(root, found)
    label_of = _labels_of(root, found, classes) if found and classes is not None else {}
    names, labels = PackedNames(), array.array("q")
    for name in loose:
        names.append(os.fsencode(name))
    for folder in folders:
        for name in walker.images(root / folder, folder):
            names.append(os.fsencode(name))
            labels.append(label_of[folder])
    if walker.passed_over:
        _warn_of_passed_over(root, walker.passed_over)
    return Listing({"image": names}, np.array(labels, np.int64), classes, walker.passed_over)


def part_folders(root: Path, folders: Sequence[str]) -> dict[str, str]:
    """Returns those of `folders` that are splits. Among many classes, `train` and `test` count as two more."""
    parts = split_parts(folders)
    is_flat = not any(_image_folders(root / name) for name in parts.values())
    return {} if parts and is_flat and are_mostly_classes(_image_folders(root)) else parts


@contextlib.contextmanager
def without_order_warning() -> Iterator[None]:
    """Silences the warning about numbered class folders, for a caller that matches classes by name."""
    token = _order_matters.set(False)
    try:
        yield
    finally:
        _order_matters.reset(token)


class _Walker:
    """Finds images by their names, and notes the other pictures that it meets."""

    def __init__(self) -> None:
        self.passed_over: list[str] = []
        self._suffixes = SUFFIXES if importlib.util.find_spec("pillow_heif") else SUFFIXES - HEIC_SUFFIXES

    def images(self, folder: PathLike, prefix: str, above: tuple[str, ...] = ()) -> Iterator[str]:
        """Yields the images under `folder`, sorted, following links except in a cycle."""
        if (real := os.path.realpath(folder)) in above:
            return
        for entry in _visible(folder):
            name = f"{prefix}/{entry.name}"
            if entry.is_dir():
                yield from self.images(entry.path, name, (*above, real))
            elif self.takes(entry, name):
                yield name

    def finds_any(self, folder: PathLike) -> bool:
        """Returns whether `folder` holds an image at any depth. It tries the top level first, unsorted."""
        with os.scandir(folder) as entries:
            if any(suffix_of(e.name) in self._suffixes and not (is_hidden(e.name) or e.is_dir()) for e in entries):
                return True
        return any(self.images(folder, ""))

    def takes(self, entry: os.DirEntry[str], name: str) -> bool:
        """Returns whether the file is an image to read. An image in another format is added to `passed_over`."""
        suffix = suffix_of(entry.name)
        if suffix in self._suffixes:
            return True
        if suffix in _OTHER_PICTURES or suffix in SUFFIXES or (suffix not in _NEVER_PICTURES and _is_image(entry)):
            self.passed_over.append(name)
        return False


def _image_folders(root: Path) -> list[str]:
    """Returns the subfolders that hold an image, at any depth."""
    walker = _Walker()
    return [entry.name for entry in _visible(root) if entry.is_dir() and walker.finds_any(entry.path)]


def _visible(folder: PathLike) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        return sorted((entry for entry in entries if not is_hidden(entry.name)), key=lambda entry: entry.name)


def _is_image(entry: os.DirEntry[str]) -> bool:
    if not (entry.is_file() and os.access(entry, os.R_OK)):
        return False
    with open(entry, "rb", buffering=0) as file:
        return image_format(file.read(64)) is not None


def _refuse_parts(root: Path, folders: Sequence[str]) -> None:
    """Raises if the folders are splits such as `train` and `test`, since reading both would train on the test set."""
    parts = sorted(part_folders(root, folders).values(), key=lambda name: "train" not in name.lower())
    if len(folders) == 1 and is_part_name(folders[0]) and any(each.is_dir() for each in _visible(root / folders[0])):
        parts = list(folders)
    if parts:
        raise DataError(
            f"{root} holds {' and '.join(f'{name}/' for name in parts)}, which name parts of a data set and not "
            f"classes; give one, such as {root / parts[0]}, or open two with fl.data.train_test. If they are classes, "
            "name them in classes="
        )


def _labels_of(root: Path, folders: Sequence[str], classes: Sequence[str]) -> dict[str, int]:
    """Maps each folder to its label."""
    known, labels = labels_by_name(classes), {}
    for name in folders:
        label = label_of_folder(name, known)
        if label is None:
            raise DataError(f"{root / name} is not one of the classes {list(known)}")
        labels[name] = label
    return labels


def _warn_of_numbered_folders(root: Path, folders: Sequence[str]) -> None:
    if not _order_matters.get() or not all(name.isdecimal() for name in folders):
        return
    if moved := [(name, label) for label, name in enumerate(folders) if int(name) != label]:
        last = max(map(int, folders))
        _log.warning(
            f"{root}: class folders are labelled from 0 in the order of their names, sorted as text, so the folder "
            f"{moved[0][0]} has the label {moved[0][1]}. For each folder's own number, give Folder "
            f"classes=range({last + 1}), or pack --classes 0..{last}"
        )


def _warn_of_nested_classes(root: Path, folders: Sequence[str]) -> None:
    """Warns if a class folder seems to hold the real classes, as a download's outer folder does."""
    if len(folders) > _MOST_PARTS:
        return
    for name in folders if len(folders) == 1 else filter(is_part_name, folders):
        if len(inner := _image_folders(root / name)) > 1:
            _log.warning(
                f"{root / name} is taken for one class, though it holds the folders {some_of(inner, 3)}; "
                "if the classes lie in there, give that folder instead"
            )
            return


def _warn_of_passed_over(root: Path, names: Sequence[str]) -> None:
    fix = "convert them to JPEG or PNG, or give them their format's suffix"
    if any(suffix_of(name) in HEIC_SUFFIXES for name in names):
        fix = f"HEIC needs the `images` extra; {install_command('images')}"
    _log.warning(
        f"{root}: {len(names):,} picture(s) are passed over, as their suffix is not one that is read: "
        f"{some_of(names, 5)}; {fix}"
    )
