"""Lists a folder of class folders, and says what it passes over."""

import array
import contextlib
import contextvars
import importlib.util
import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from flowlayers.data.files import PathLike
from flowlayers.data.listing import Listing, Names, labels_by_name
from flowlayers.data.names import are_mostly_classes, is_litter, is_part_name, some_of, split_parts, suffix_of
from flowlayers.errors import DataError
from flowlayers.extras import install_command
from flowlayers.wire.images import HEIC_SUFFIXES, SUFFIXES, image_format

_order_matters = contextvars.ContextVar("order_matters", default=True)
_MOST_PARTS = 3
_OTHER_PICTURES = frozenset(
    {"jxl", "jp2", "j2k", "jpf", "jpx", "jxr", "apng", "mpo", "pam", "pfm", "exr", "hdr", "tga", "pcx", "dds", "ico"}
    | {"psd", "xcf", "svg", "eps", "dcm", "fits", "svs", "ndpi", "czi", "nd2"}
    | {"raw", "dng", "cr2", "cr3", "crw", "nef", "nrw", "arw", "orf", "rw2", "raf", "pef", "srw"}
)
_NEVER_PICTURES = frozenset({"txt", "json", "xml", "csv", "tsv", "md", "yaml", "cls", "npy", "npz", "mat", "pt", "xmp"})
"""These come by the million beside images, so they are not opened to look."""


def scan(root: Path, classes: list[str] | None) -> Listing:
    """The images under `root`, sorted, labelled by the subfolder that they lie in."""
    walker, entries = _Walker(), _visible(root)
    folders, found = [entry.name for entry in entries if entry.is_dir()], _image_folders(root)
    if classes is None or not set(classes).issuperset(found):
        _refuse_parts(root, found)
    loose = [entry.name for entry in entries if not entry.is_dir() and walker.takes(entry, entry.name)]
    if loose and found:
        raise DataError(f"{root / loose[0]} has no class, as it lies beside class folders such as {found[0]!r}")
    if found and classes is None:
        classes = found
        _tell_of_order(root, found)
        _tell_of_deeper_classes(root, found)
    label_of = _labels_of(root, found, classes) if found and classes is not None else {}
    names, labels = Names(), array.array("q")
    for name in loose:
        names.append(os.fsencode(name))
    for folder in folders:
        for name in walker.images(root / folder, folder):
            names.append(os.fsencode(name))
            labels.append(label_of[folder])
    if walker.passed_over:
        _tell_of_passed_over(root, walker.passed_over)
    return Listing({"image": names}, np.array(labels, np.int64), classes, walker.passed_over)


def part_folders(root: Path, folders: Sequence[str]) -> dict[str, str]:
    """Those of `folders` that are the parts of a data set. Among many classes, `train` and `test` are just two more."""
    parts = split_parts(folders)
    is_flat = not any(_image_folders(root / name) for name in parts.values())
    return {} if parts and is_flat and are_mostly_classes(_image_folders(root)) else parts


@contextlib.contextmanager
def names_decide() -> Iterator[None]:
    """For a caller that matches classes by name, whose user need not hear how numbered folders are ordered."""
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
        """The images under `folder`, sorted, following links but not round in circles."""
        if (real := os.path.realpath(folder)) in above:
            return
        for entry in _visible(folder):
            name = f"{prefix}/{entry.name}"
            if entry.is_dir():
                yield from self.images(entry.path, name, (*above, real))
            elif self.takes(entry, name):
                yield name

    def finds_any(self, folder: PathLike) -> bool:
        """Whether there is an image under `folder`. Most have one among their first entries, which spares sorting."""
        with os.scandir(folder) as entries:
            if any(suffix_of(e.name) in self._suffixes and not (is_litter(e.name) or e.is_dir()) for e in entries):
                return True
        return any(self.images(folder, ""))

    def takes(self, entry: os.DirEntry[str], name: str) -> bool:
        """Whether the file is an image to read."""
        suffix = suffix_of(entry.name)
        if suffix in self._suffixes:
            return True
        if suffix in _OTHER_PICTURES or suffix in SUFFIXES or (suffix not in _NEVER_PICTURES and _is_image(entry)):
            self.passed_over.append(name)
        return False


def _image_folders(root: Path) -> list[str]:
    """The subfolders that hold an image, at any depth."""
    walker = _Walker()
    return [entry.name for entry in _visible(root) if entry.is_dir() and walker.finds_any(entry.path)]


def _visible(folder: PathLike) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        return sorted((entry for entry in entries if not is_litter(entry.name)), key=lambda entry: entry.name)


def _is_image(entry: os.DirEntry[str]) -> bool:
    if not (entry.is_file() and os.access(entry, os.R_OK)):
        return False
    with open(entry, "rb", buffering=0) as file:
        return image_format(file.read(64)) is not None


def _refuse_parts(root: Path, folders: Sequence[str]) -> None:
    """Taking all the parts together would train on the test set, so the user must choose."""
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
    """A folder such as `007` is also the class "7"."""
    known, labels = labels_by_name(classes), {}
    for name in folders:
        label = known.get(name, known.get(str(int(name))) if name.isdecimal() else None)
        if label is None:
            raise DataError(f"{root / name} is not one of the classes {list(known)}")
        labels[name] = label
    return labels


def _tell_of_order(root: Path, folders: Sequence[str]) -> None:
    if not _order_matters.get() or not all(name.isdecimal() for name in folders):
        return
    if moved := [(name, label) for label, name in enumerate(folders) if int(name) != label]:
        last = max(map(int, folders))
        logging.getLogger("flowlayers").warning(
            f"{root}: class folders are labelled from 0 in the order of their names, sorted as text, so the folder "
            f"{moved[0][0]} has the label {moved[0][1]}. For each folder's own number, give Folder "
            f"classes=range({last + 1}), or pack --classes 0..{last}"
        )


def _tell_of_deeper_classes(root: Path, folders: Sequence[str]) -> None:
    """A download often has one folder round its classes, or a part beside folders of any name."""
    if len(folders) > _MOST_PARTS:
        return
    for name in folders if len(folders) == 1 else filter(is_part_name, folders):
        if len(inner := _image_folders(root / name)) > 1:
            logging.getLogger("flowlayers").warning(
                f"{root / name} is taken for one class, though it holds the folders {some_of(inner, 3)}; "
                "if the classes lie in there, give that folder instead"
            )
            return


def _tell_of_passed_over(root: Path, names: Sequence[str]) -> None:
    fix = "convert them to JPEG or PNG, or give them their format's suffix"
    if any(suffix_of(name) in HEIC_SUFFIXES for name in names):
        fix = f"HEIC needs the `images` extra; {install_command('images')}"
    logging.getLogger("flowlayers").warning(
        f"{root}: {len(names):,} picture(s) are passed over, as their suffix is not one that is read: "
        f"{some_of(names, 5)}; {fix}"
    )
