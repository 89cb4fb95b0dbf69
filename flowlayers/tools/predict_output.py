"""Writes what `predict` has found: as lines, as a .csv or .npz file, or as PNG masks."""

from __future__ import annotations

import csv
import os
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from flowlayers.errors import DataError, SettingError
from flowlayers.files import write_bytes
from flowlayers.model.model import Model
from flowlayers.model.predicting import masks_of, size_of
from flowlayers.model.task import kind_of
from flowlayers.parsers.mask_labels import MaskValues
from flowlayers.tools.predict import Predictions, files_in, predicted_batches

_FILES = (".npz", ".csv")


def wants_masks(path: Path) -> bool:
    """Returns whether an output is a folder for masks, or the file for one."""
    return path.suffix.lower() in ("", ".png") or (path.is_dir() and path.suffix not in _FILES)


def check_destination(path: Path) -> None:
    if path.suffix not in _FILES and not wants_masks(path):
        raise SettingError(f"{path}: the output must end in .npz or .csv, or for masks be a folder or end in .png")
    if path.suffix in _FILES and not path.parent.is_dir():
        raise SettingError(f"{path}: the folder {path.parent} does not exist")


def lines_of(found: Predictions) -> Iterator[list[str]]:
    """Yields the cells of each line to print."""
    found.check_rows()
    for row, name in enumerate(found.names):
        if found.best:
            yield [name, found.best[row][0], f"{found.best[row][1]:.3f}"]
        elif found.table:
            yield [name, *found.table.summary(row)]
        for key, values in found.outputs.items():
            if key == found.embedding or not (found.best or found.table):
                yield [
                    name,
                    key,
                    np.array2string(values[row].ravel(), precision=4, threshold=16, max_line_width=10_000),
                ]


def write_predictions(path: Path, found: Predictions) -> None:
    if path.suffix == ".npz":
        with zipfile.ZipFile(path, "w") as archive:  # np.savez cannot take an output that is named "file".
            for key, values in found.outputs.items():
                with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                    np.save(member, values)
        return
    found.check_rows()
    # A table of named classes or numbers takes the place of the raw scores.
    flat = {
        key: x.reshape(len(found.names), -1)
        for key, x in found.outputs.items()
        if not found.table or key == found.embedding
    }
    head = ["class", "probability"] if found.best else found.table.head() if found.table else []
    columns = [f"{key}[{index}]" for key, values in flat.items() for index in range(values.shape[1])]
    with path.open("w", newline="", encoding="utf-8", errors="replace") as file:
        writer = csv.writer(file)
        writer.writerow(map(_escaped, ["input", *head, *columns]))
        for row, name in enumerate(found.names):
            cells: list[Any] = found.table.cells(row) if found.table else []
            cells = [found.best[row][0], float(f"{found.best[row][1]:.6g}")] if found.best else cells
            cells = [_escaped(cell) if isinstance(cell, str) else cell for cell in (name, *cells)]
            writer.writerow([*cells, *(value for values in flat.values() for value in values[row])])


def _escaped(cell: str) -> str:
    """Quotes a cell that a spreadsheet would otherwise run as a formula."""
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) or cell.startswith(("\t", "\r")) else cell


def write_masks(path: Path, model: Model, inputs: Sequence[str], overwrite: bool) -> int:
    """Writes a PNG of each image's size, with the values that the training masks had. Returns how many there are."""
    kind, scores = kind_of(model.net) or (None, "")
    if kind != "segmentation":
        raise SettingError(f"{path}: the model gives no masks, so the output must end in .npz or .csv")
    images = files_in(inputs)
    targets = _mask_paths(path, images, inputs)
    if taken := next((each for each in targets if each.exists() and not overwrite), None):
        raise SettingError(f"{taken} exists already; choose another output, or replace it with --overwrite")
    values = MaskValues.of(model.preprocessing) or MaskValues(tuple(range(model.net.shapes()[scores][1])))
    numbers = iter(range(len(images)))
    for names, outputs in predicted_batches(model, list(map(str, images)), [scores]):
        own = [next(numbers) for _ in names]
        for number, mask in zip(
            own, masks_of(model.net, outputs, (size_of(images, k) for k in own)) or (), strict=True
        ):
            write_bytes(targets[number], values.png(mask))
    return len(images)


def _mask_paths(path: Path, images: Sequence[Path], inputs: Sequence[str]) -> list[Path]:
    """Each mask has its image's name, and its place under the folder that all the inputs share."""
    if arrays := [image for image in images if image.suffix.lower() in (".npy", ".npz")]:
        raise DataError(f"{arrays[0]}: masks are written for image files; write an array's scores to a .npz file")
    if path.suffix.lower() == ".png" and not path.is_dir():
        if len(images) > 1:
            raise SettingError(f"{path} can hold one mask, but there are {len(images)} images; give a folder")
        targets = [path]
    else:
        base = os.path.commonpath(
            [os.path.abspath(each if os.path.isdir(each) else Path(each).parent) for each in inputs]
        )
        targets = [path / Path(os.path.abspath(image)).relative_to(base).with_suffix(".png") for image in images]
    sources, owners = {image.resolve() for image in images}, dict[Path, Path]()
    for image, target in zip(images, targets, strict=True):
        if target.resolve() in sources:
            raise SettingError(f"{target} is one of the images, so no mask may replace it; choose another output")
        if owners.setdefault(target, image) != image:
            raise DataError(f"{owners[target]} and {image} would both have the mask {target}; predict them apart")
    return targets
