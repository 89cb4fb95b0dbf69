"""Opens the data that `eval` is given, in the way in which a fine-tuning read its own."""

from __future__ import annotations

import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from flowlayers.data.image_folder import without_order_warning
from flowlayers.data.names import part_named
from flowlayers.data.source import Source
from flowlayers.stream.interfaces import first_record
from flowlayers.tools.tasks.layout import Layout
from flowlayers.tools.tasks.parts import find_parts, holds_table, is_labelled

SETTINGS = ("image", "label", "masks", "classes")


@dataclass(frozen=True)
class TrainedOn:
    """The `data` and the `settings` of a fine-tuning that was started in the folder `directory`."""

    data: str
    settings: Mapping[str, Any]
    directory: str

    def layout(self) -> Layout:
        has_masks = task == "segmentation" if (task := self.settings.get("task")) else None
        layout = Layout(**{name: self.settings.get(name) for name in (*SETTINGS, "root")}, has_masks=has_masks)
        masks = self._found(layout.masks) if layout.masks else None
        root = str(self._found(layout.root)) if layout.root else None
        return replace(layout, root=root, masks=str(masks) if masks and masks.is_dir() else layout.masks)

    def is_same(self, path: str) -> bool:
        return _real(path) == self._found(self.data)

    def is_part(self, path: str) -> bool:
        return _real(path).parent == self._found(self.data)

    def is_training_part(self, path: str) -> bool:
        return self.is_part(path) and part_named(_real(path).stem) == "train"

    def _found(self, path: str) -> Path:
        return _real(os.path.join(self.directory, os.path.expanduser(path)))


def open_for_run(path: str, given: Mapping[str, Any], trained: TrainedOn | None) -> tuple[Source, Layout]:
    """Opens the test data with the `given` settings, and otherwise with those of the run that apply to it."""
    if trained is None:
        return open_test_data(path, layout := Layout(**given)), layout
    own = trained.layout()
    layout = replace(own if trained.is_same(path) else _for_other_data(path, own, trained.is_part(path)), **given)
    part, source = _held_out(path, layout)
    if (trained.is_same(path) and part in ("all", "train")) or trained.is_training_part(path):
        logging.getLogger("flowlayers").warning(
            f"the model was trained on records of {path}, so these figures flatter it; give other data, or see the "
            "run's own test in its report"
        )
    # In packed data, the labels and the masks are fields.
    fields = first_record(source)
    label = own.label if own.label and own.label[0] in fields else None
    masks = own.masks if own.masks in fields else None
    return source, replace(layout, label=layout.label or label, masks=layout.masks or masks)


def open_test_data(path: str, layout: Layout | None = None) -> Source:
    """Opens the data at `path`, or if it has parts the first of "test" and "val" that has labels."""
    return _held_out(path, layout or Layout())[1]


def _for_other_data(path: str, own: Layout, is_part: bool) -> Layout:
    masks = Path(own.masks or "")
    if own.masks and (beside := Path(path).expanduser() / masks.name).is_dir():
        return Layout(masks=str(beside))
    if not holds_table(path):
        return Layout(has_masks=own.has_masks)
    return replace(own, root=own.root if is_part else None, masks=None if masks.is_dir() else own.masks)


def _held_out(path: str, layout: Layout) -> tuple[str, Source]:
    with without_order_warning():
        parts = find_parts(path, layout)
        names: list[str] = [name for name in ("test", "val", "all") if name in parts] or ["train"]
        *first, last = [(name, parts[name]()) for name in names]
    return next((each for each in first if is_labelled(each[1], layout)), last)


def _real(path: str) -> Path:
    return Path(path).expanduser().resolve()
