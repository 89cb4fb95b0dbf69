"""Finds the training, validation and test parts of a data set in any layout, and opens them."""

from __future__ import annotations

import functools
import glob
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from flowlayers.arguments import spelled
from flowlayers.data import Folder, Source, Zip, train_test
from flowlayers.data.detect import kind_of, open_source
from flowlayers.data.image_folder import Images, holds_images
from flowlayers.data.names import COMPRESSED_SUFFIXES, is_hidden, split_parts, suffix_of
from flowlayers.data.source import evenly_spaced
from flowlayers.data.storage import expand
from flowlayers.data.table import JSON_LINES_SUFFIXES, Table
from flowlayers.data.tar import Tar
from flowlayers.data.train_test import image_parts, is_packed
from flowlayers.data.unpacking import Archive
from flowlayers.errors import DataError
from flowlayers.stream.interfaces import reader_of
from flowlayers.tools.tasks.layout import Layout
from flowlayers.tools.tasks.mask_folders import mask_folders
from flowlayers.tools.tasks.masks import mask_field
from flowlayers.tools.tasks.tables import LabelledTable, has_named_columns

Opener = Callable[..., Source]
"""Opens one part. It takes the settings of a source, such as `batch_size`."""

_SHEETS = ("csv", "tsv")
_SAMPLED = 8


def find_parts(path: str, layout: Layout) -> dict[str, Opener]:
    """Returns the parts by their names, "train", "val" and "test". Data that is not split has one part, "all"."""
    folder = Path(path).expanduser()
    masks = Path(layout.masks).expanduser() if layout.masks and folder.is_dir() else None
    masks = next((each for each in (masks, folder / masks) if each.is_dir()), None) if masks else None
    if (
        folder.is_dir()
        and layout.has_masks is not False
        and (pairs := mask_folders(folder, masks, bool(layout.has_masks)))
    ):
        return {part: functools.partial(_with_masks, *pair) for part, pair in pairs.items()}
    if folder.is_dir() and (paths := _paths_of_parts(folder)):
        return {part: functools.partial(_open, str(each), layout, part != "train") for part, each in paths.items()}
    if is_packed(folder):
        names = {} if layout.classes is None else {"classes": layout.classes}
        return {
            part: lambda number=number, **settings: train_test(folder, **names, **settings)[number]
            for number, part in enumerate(("train", "test"))
        }
    path = _table_in(folder) or path
    if not _is_table(found := expand([path]), layout):
        return {"all": functools.partial(_open, path, layout, False)}
    table = LabelledTable(found, layout)
    if not (rows := table.parts()):
        return {"all": table.open}
    whole = functools.cache(table.open)
    return {part: functools.partial(_subset, whole, own) for part, own in rows.items()}


def holds_table(path: str) -> bool:
    """Returns whether the data is in one or more tables, whose columns can be named."""
    folder = Path(path).expanduser()
    path = next(map(str, _paths_of_parts(folder).values()), path) if folder.is_dir() else path
    first = expand([_table_in(Path(path).expanduser()) or path])[0]
    return suffix_of(first) in _SHEETS or kind_of(first) is Table


def is_labelled(source: Source, layout: Layout) -> bool:
    """Returns whether any of a few records has a label or a mask. Those of a contest's test set have none."""
    rows = reader_of(source).read(np.array(evenly_spaced(len(source), _SAMPLED)))
    field = label_field(source, layout)
    if any(field in rows.record(row) for row in range(rows.count) if row not in rows.bad):
        return True
    return len(rows.bad) == rows.count or mask_field(source, layout.masks) is not None


def label_field(source: Source, layout: Layout) -> str:
    """Returns the field of the labels. A table has put the chosen columns into "label" already."""
    return layout.label[0] if layout.label and not reader_of(source).label_columns else "label"


def _subset(whole: Opener, rows: Any, **settings: Any) -> Source:
    return whole(**settings).subset(rows)


def _with_masks(images: Path, masks: Path, **settings: Any) -> Source:
    return Zip(Images(images, masks, **settings), {"mask": Images(masks)})


def _paths_of_parts(folder: Path) -> dict[str, Path]:
    """Finds parts that are folders, list files, tables, or tars such as `train-000.tar` and `val-000.tar`."""
    if not any(folder.glob("*ubyte*")) and (parts := image_parts(folder)):
        return parts
    tars = (path.name for path in folder.glob("*") if path.name.lower().endswith((".tar", *COMPRESSED_SUFFIXES)))
    patterns = {re.sub(r"[0-9]+(?=\D*$)", "*", glob.escape(name)) for name in tars if not is_hidden(name)}
    if len(_class_folders(folder)) > 1:
        return {}
    return {part: Path(glob.escape(str(folder)), name) for part, name in split_parts(patterns).items()}


def _class_folders(folder: Path) -> list[Path]:
    return [path for path in folder.glob("*") if path.is_dir() and not is_hidden(path.name) and holds_images(path)]


def _table_in(folder: Path) -> str | None:
    """Returns the only table in a folder that has no class folders, such as `labels.csv` beside `images/`."""
    suffixes = (*_SHEETS, *JSON_LINES_SUFFIXES)
    tables = [path for path in folder.glob("*") if suffix_of(path.name) in suffixes and not is_hidden(path.name)]
    is_alone = len(tables) == 1 and len(_class_folders(folder)) < 2 and kind_of(str(folder)) is Folder
    return str(tables[0]) if is_alone else None


def _is_table(found: list[str], layout: Layout) -> bool:
    """One local CSV is read as a list file, unless it has a header that names its columns."""
    if (kind := kind_of(found[0])) is not Folder or os.path.isdir(found[0]):
        return kind is Table
    if layout.image or layout.label or layout.masks:
        return True
    return suffix_of(found[0]) in _SHEETS and (len(found) > 1 or has_named_columns(found[0]))


def _open(path: str, layout: Layout, held_out: bool, **settings: Any) -> Source:
    folder = Path(path).expanduser()
    path = _table_in(folder) or path
    if _is_table(found := expand([path]), layout):
        return LabelledTable(found, layout, held_out).open(**settings)
    if layout.image:
        raise DataError(f"{spelled('image=', '--set image')} names a table's column, but {path} is not a table")
    if layout.classes is not None and not (layout.has_masks or layout.masks):
        settings["classes"] = layout.classes
    # An archive beside class folders is most often the download that they came from.
    if kind_of(found[0]) in (Tar, Archive) and folder.is_dir() and len(_class_folders(folder)) > 1:
        return Folder(path, **settings)
    return open_source([path], layout.root, **settings)
