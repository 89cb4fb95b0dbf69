"""What a folder or a list file names: files, their labels, and the classes."""

import array
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from flowlayers.errors import SettingError


class Names:
    """Paths, kept end to end: a million of them as Python strings would take three times the memory."""

    def __init__(self) -> None:
        self.joined, self._bounds = bytearray(), array.array("q", [0])

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def __getitem__(self, index: int) -> bytes:
        return bytes(self.joined[self._bounds[index] : self._bounds[index + 1]])

    def append(self, name: bytes) -> None:
        """Adds a path at the end."""
        self.joined += name
        self._bounds.append(len(self.joined))


@dataclass
class Listing:
    """`files` has the paths of each field, "image" first. `labels` has a row for each record, or is empty."""

    files: dict[str, Names]
    labels: np.ndarray
    classes: list[str] | None
    passed_over: list[str] = field(default_factory=list)
    """Pictures in a folder that are not read."""


def labels_by_name(classes: Sequence[str]) -> dict[str, int]:
    """The label of each class."""
    labels = {name: label for label, name in enumerate(classes)}
    if len(labels) < len(classes):
        raise SettingError(f"classes must name each folder once, or each class of a list, but is {classes}")
    return labels
