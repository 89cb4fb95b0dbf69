"""Finds the classes of a tar whose images have no label members, and lie in one folder for each class."""

import posixpath
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from flowlayers.data.names import are_mostly_classes, label_of_folder, split_parts
from flowlayers.data.tar_samples import is_label_name
from flowlayers.errors import DataError, SettingError
from flowlayers.wire.images import SUFFIXES

_FEW_FILES = 10  # a README, a licence and the like
Levels = list[list[str]]
"""For each depth from the top of the archive down to the classes, the sorted names of the folders there."""


class FolderCounts:
    """Counts, folder by folder, the samples that are one image and those that are anything else."""

    def __init__(self) -> None:
        self._images: Counter[str] = Counter()
        self._others: Counter[str] = Counter()
        self._has_labels = False

    def add(self, samples: Mapping[str, Collection[str]]) -> None:
        """Counts `samples`, which maps each key to the endings of its members' names."""
        for key, endings in samples.items():
            if self._has_labels or any(map(is_label_name, endings)):
                self._has_labels = True
                return
            is_image = len(endings) == 1 and next(iter(endings)).lower() in SUFFIXES
            (self._images if is_image else self._others)[posixpath.dirname(key)] += 1

    def to_json(self) -> list[Any]:
        """Returns the counts as JSON values. Where no sample is one image, the others are only counted in all."""
        if self._has_labels:
            return [True, {}, {}]
        return [False, dict(self._images), dict(self._others) if self._images else {"/": self._others.total()}]

    def merge(self, counts: Sequence[Any]) -> None:
        """Adds the counts that `to_json` gave."""
        self._has_labels |= counts[0]
        self._images.update(counts[1])
        self._others.update(counts[2])

    def levels(self) -> Levels | None:
        """Returns the folder names at each depth, or None unless most samples are single images.

        The list ends at the first depth with several folders, unless those are parts such as `train` and `val`.
        """
        others = sum(self._others[folder] for folder in self._images)
        if self._has_labels or self._images.total() <= others:
            return None
        paths = [(folder.split("/") if folder else [], count) for folder, count in self._images.items()]
        levels: Levels = []
        while not levels or len(levels[-1]) == 1 or are_parts(levels[-1]):
            deeper = [(path, count) for path, count in paths if len(path) > len(levels)]
            is_below_parts = bool(levels) and are_parts(levels[-1])  # a test part often has no classes
            if not deeper or (2 * sum(count for _, count in deeper) <= self._images.total() and not is_below_parts):
                break
            levels.append(sorted({path[len(levels)] for path, _ in deeper}))
        # Other members may lie beside the images' tree, but if they are the bulk of the data, it is no tree of images.
        return levels if self._others.total() <= max(self._images.total(), _FEW_FILES) else None


def are_parts(names: Sequence[str]) -> bool:
    """Returns whether folders are the parts of a data set, such as `train` and `val`."""
    return bool(split_parts(names))


def has_classes(levels: Levels) -> bool:
    """Returns whether the deepest folders are classes."""
    return bool(levels) and len(levels[-1]) > 1 and (are_mostly_classes(levels[-1]) or not are_parts(levels[-1]))


@dataclass(frozen=True)
class FolderLabels:
    """Labels a key by its folder at `depth`. `parts` names any splits, such as `train`, above the classes."""

    classes: list[str]
    depth: int
    labels: Mapping[str, int]
    parts: Sequence[str]

    @classmethod
    def of(cls, levels: Levels, stated: Sequence[str] | None, place: str) -> "FolderLabels | None":
        """Returns the labels for these folders, or None. If classes are `stated`, they choose the depth."""
        if stated is None and not has_classes(levels):
            return None
        classes = list(levels[-1] if stated is None else stated)
        known = {name: label for label, name in enumerate(classes)}
        for depth in reversed(range(len(levels))):
            labels = {name: label for name in levels[depth] if (label := label_of_folder(name, known)) is not None}
            if not labels:
                continue
            if len(known) < len(classes):
                raise SettingError(f"classes must name each folder once, but is {classes}")
            if unknown := [name for name in levels[depth] if name not in labels]:
                raise DataError(f"{place}: its class folder {unknown[0]!r} is not one of the classes {classes}")
            parts = next(filter(are_parts, levels[:depth]), [])
            return cls(classes, depth, labels, parts)
        return None

    def __call__(self, key: str) -> int | None:
        folders = key.split("/")[:-1]
        return self.labels.get(folders[self.depth]) if len(folders) > self.depth else None


def folder_warnings(levels: Levels, labels: FolderLabels | None, stated: bool, is_filtered: bool) -> Iterator[str]:
    """Yields a warning for each way in which the labels from these folders may surprise the user."""
    if labels is None:
        if has_classes(levels):
            yield f"has no labels: its class folders, such as {levels[-1][0]!r}, are not among the classes given"
        return
    if labels.parts and not is_filtered:
        yield f"holds the parts {', '.join(labels.parts)}, which are read as one; choose with key_filter=, or unpack it"
    names = labels.classes
    if not stated and all(map(str.isdecimal, names)) and list(map(int, names)) != list(range(len(names))):
        last = max(map(int, names))
        yield (
            "has numbered class folders, which are labelled in the order of their names, sorted as text; for each"
            f" folder's own number, give Tar classes=range({last + 1}), or pack --classes 0..{last}"
        )
