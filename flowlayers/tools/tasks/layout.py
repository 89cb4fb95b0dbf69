"""The settings that say where a data set keeps its images, labels and masks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from flowlayers.errors import SettingError


@dataclass(frozen=True)
class Layout:
    """None leaves a setting to be found in the data.

    image, label: a table's column of images, and its one or more columns of labels. In packed data, `label` is a field.
    root: the folder that the paths in a table start from.
    masks: a folder of masks, or the column or field that holds them.
    classes: the names of the classes, in the order of their labels or of their values in the masks.
    has_masks: whether the task is known to be segmentation, or known not to be.
    """

    image: str | None = None
    label: Sequence[str] | None = None
    root: str | None = None
    masks: str | None = None
    classes: Sequence[str] | None = None
    has_masks: bool | None = None

    def __post_init__(self) -> None:
        """`--set` gives a number for a name such as 2024, and text for `a,b`."""
        for name in ("image", "root", "masks"):
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, str(value))
        for name in ("label", "classes"):
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, _names(name, value))
        if self.masks is not None and self.has_masks is False:
            raise SettingError("masks= goes with the task segmentation")


def _names(setting: str, value: Any) -> list[str]:
    given = value if isinstance(value, list | tuple | range) else str(value).split(",")
    names = [str(name).strip() for name in given]
    if not names or not all(names) or len(set(names)) < len(names):
        raise SettingError(f"{setting} must be different names with commas between them, but is {value!r}")
    return names
