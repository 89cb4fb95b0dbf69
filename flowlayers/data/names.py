"""File names: a compact list of them, and what a name says about its file or folder."""

import array
import itertools
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from flowlayers.errors import SettingError
from flowlayers.wire.images import SUFFIXES

_SYSTEM_FILES = frozenset({"thumbs.db", "desktop.ini", "__macosx", "@eadir", "$recycle.bin"})
_PART = re.compile(
    r"(?<![a-z])"
    r"(?:(?P<train>train(?:ing|val)?)|(?P<val>val(?:id(?:ation)?)?|dev|eval)|(?P<test>test(?:ing)?|hold_?out))"
    r"(?:set|data|images)?(?![a-z])"
)

COMPRESSED_SUFFIXES = (".tar.gz", ".tgz", ".tar.bz2", ".tbz2", ".tar.xz", ".txz", ".tar.zst", ".zip")


class PackedNames:
    """A list of paths in one buffer. A million Python strings would take three times the memory."""

    def __init__(self) -> None:
        self.joined, self._bounds = bytearray(), array.array("q", [0])

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def __getitem__(self, index: int) -> bytes:
        return bytes(self.joined[self._bounds[index] : self._bounds[index + 1]])

    def __iter__(self) -> Iterator[bytes]:
        return (bytes(self.joined[start:stop]) for start, stop in itertools.pairwise(self._bounds))

    def append(self, name: bytes) -> None:
        """Adds a path at the end."""
        self.joined += name
        self._bounds.append(len(self.joined))


@dataclass
class Listing:
    """The records of a folder or a list file.

    `files` has the paths of each field, "image" first. `labels` has a row for each record, or is empty.
    """

    files: dict[str, PackedNames]
    labels: np.ndarray
    classes: list[str] | None
    passed_over: list[str] = field(default_factory=list)
    """Pictures in a folder that are not read."""
    label_columns: Sequence[str] = ()
    """The names that a list's header gives to its columns of labels."""


def labels_by_name(classes: Sequence[str]) -> dict[str, int]:
    """Returns the label of each class."""
    labels = {name: label for label, name in enumerate(classes)}
    if len(labels) < len(classes):
        raise SettingError(f"classes must name each folder once, or each class of a list, but is {classes}")
    return labels


def is_hidden(name: str) -> bool:
    """Returns whether a file or folder is hidden, or is one that a file manager leaves behind."""
    return name.startswith(".") or name.lower() in _SYSTEM_FILES


def suffix_of(name: str) -> str:
    """Returns what follows the last dot in lower case, or "" if there is no dot."""
    return name.rpartition(".")[2].lower() if "." in name else ""


def is_image_name(name: str) -> bool:
    """Returns whether a file's name ends as an image's does, in either case."""
    return suffix_of(name) in SUFFIXES


def split_parts(names: Iterable[str]) -> dict[str, str]:
    """Maps "train", "val" and "test" to the `names` of those splits, if there are at least two.

    They must differ only in that word, as `seg_train` and `seg_test` do, and `train_station` and `test_tube` do not.
    """
    alike: dict[str, dict[str, str]] = {}
    for name in sorted(names, key=lambda name: (len(name), name)):  # `test` before `holdout`
        if (match := _PART.search(name.lower())) and match.lastgroup:
            alike.setdefault(_PART.sub("*", name.lower()), {}).setdefault(match.lastgroup, name)
    return next((parts for _, parts in sorted(alike.items(), key=lambda each: len(each[0])) if len(parts) > 1), {})


def are_mostly_classes(names: Collection[str]) -> bool:
    """Returns whether most folders are not named like splits, so `train` and `test` are just two classes."""
    others = sum(not _PART.search(name.lower()) for name in names)
    return others > len(split_parts(names))


def part_named(name: str) -> str | None:
    """Returns "train", "val" or "test" for a word such as `Training`, `validation` or `PublicTest`, or else None."""
    match = _PART.fullmatch(name.lower()) or _PART.fullmatch(re.sub("^(public|private)", "", name.lower()))
    return match.lastgroup if match else None


def is_part_name(name: str) -> bool:
    """Returns whether a name is just a word such as `train` or `validation`."""
    return bool(_PART.fullmatch(name.lower()))


def some_of(names: Sequence[str], most: int = 12) -> str:
    """Formats the first `most` names for a message, and says how many more there are."""
    shown = ", ".join(map(repr, names[:most]))
    return f"{shown} and {len(names) - most:,} more" if len(names) > most else shown


def compressed_among(names: Collection[str]) -> list[str]:
    """Returns the compressed archives among `names`, except those whose unpacked tar is also there."""
    tars = {name[: -len(".tar")] for name in names if name.lower().endswith(".tar")}
    pairs = ((name, suffix) for name in names for suffix in COMPRESSED_SUFFIXES if name.lower().endswith(suffix))
    return sorted({name for name, suffix in pairs if name[: -len(suffix)] not in tars})


def label_of_folder(name: str, labels: Mapping[str, int]) -> int | None:
    """Returns the label of a class folder, or None. A folder such as `007` also matches the class "7"."""
    if name not in labels and name.isdecimal():
        name = str(int(name))
    return labels.get(name)
