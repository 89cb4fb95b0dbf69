"""Draws a contact sheet of the samples that a stream gives a net."""

from __future__ import annotations

import itertools
import math
import os
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from flowlayers.errors import DataError, SettingError
from flowlayers.files import write_bytes
from flowlayers.model.previews import as_pixels, as_png, is_image_shape, shrink_to_fit
from flowlayers.stream import Stream
from flowlayers.stream.interfaces import transform_of
from flowlayers.stream.rows import class_number

SAMPLES = 48
SIDE, GAP, _LINE, _ACROSS = 140, 8, 18, 8
_MOST_LINES, _MOST_NUMBERS = 3, 4
_FONT, _FONT_SCALE, _INK = cv2.FONT_HERSHEY_SIMPLEX, 0.42, (27, 36, 48)


def sheet(stream: Stream, path: str | os.PathLike[str]) -> None:
    """Draws the stream's first 48 samples, as augmented, with their labels, and writes them as a PNG.

    The normalisation is undone, and BGR is shown in its true colours. Masks and further images stand beside the first.
    """
    check_sheet_path(path := Path(path))
    if not isinstance(stream, Stream):
        raise SettingError(f"expects a stream, such as source | fl.parsers.Image(), but got a {type(stream).__name__}")
    with replace(stream, prefetch=None).run() as batches:
        rows = ({name: batch[name][row] for name in batch} for batch in batches for row in range(len(batch.records)))
        described = stream.preprocessing()["fields"]
        # Each is drawn at once, so that only one full-sized batch is held.
        cells = [_cell(stream, described, sample) for sample in itertools.islice(rows, SAMPLES)]
    if not cells:
        raise DataError(f"{stream.source!r} gives no sample to draw")
    height, width = np.max([cell.shape[:2] for cell in cells], axis=0)
    across = min(max(_ACROSS * (SIDE + GAP) // width, 1), len(cells))
    canvas = np.full((GAP + height * math.ceil(len(cells) / across), GAP + width * across, 3), 255, np.uint8)
    for number, cell in enumerate(cells):
        _paste(canvas, cell, GAP + number // across * height, GAP + number % across * width)
    write_bytes(path, as_png(canvas))


def check_sheet_path(path: Path) -> None:
    if path.suffix.lower() != ".png":
        raise SettingError(f"{path}: the sheet's name must end in .png")


def _cell(stream: Stream, described: Mapping[str, Any], sample: Mapping[str, Any]) -> np.ndarray:
    """Draws one sample: its images in a row, and under them a line of text for each of its small fields."""
    labels = {to for parser in stream.parsers for to, field in transform_of(parser).fields.items() if field == "label"}
    pictures, masks, lines = [], [], list[str]()
    for name, value in sample.items():
        array = np.asarray(value)
        if name in ("label", *labels) and (number := class_number(value)) is not None:
            lines.insert(0, f"{number} {_class_name(stream.classes or (), number)}")
        elif array.dtype.kind not in "buif":
            continue
        elif name in described or is_image_shape(array.shape):
            pictures.append(as_pixels(array.reshape(-1, *array.shape[-2:]), described.get(name)))
        elif array.ndim == 2 and array.size > _MOST_NUMBERS:
            is_mask = array.dtype.kind != "f" and name != "image"
            masks.append(_coloured(array) if is_mask else as_pixels(array[None], None))
        elif array.size <= _MOST_NUMBERS:
            lines.append(" ".join([name, *(f"{number:.4g}" for number in array.ravel().tolist())]))
    if not (pictures := pictures + masks):
        raise DataError(f"none of the stream's fields ({', '.join(sample)}) holds pixels; is parsers.Image missing?")
    lines = lines[:_MOST_LINES]
    cell = np.full((SIDE + _LINE * len(lines) + GAP, (SIDE + 2) * len(pictures) - 2 + GAP, 3), 255, np.uint8)
    for number, pixels in enumerate(pictures):
        factor = math.ceil(SIDE / max(pixels.shape[:2]))  # Repeating whole pixels keeps a small image sharp.
        tile = shrink_to_fit(pixels.repeat(factor, 0).repeat(factor, 1), SIDE)
        _paste(cell, tile, SIDE - len(tile), number * (SIDE + 2))
    for number, line in enumerate(lines, 1):
        place = (0, SIDE + number * _LINE - 4)
        cv2.putText(cell, _fitted(line, cell.shape[1] - GAP), place, _FONT, _FONT_SCALE, _INK, 1, cv2.LINE_AA)
    return cell


def _class_name(classes: Sequence[str], number: int) -> str:
    return str(classes[number]) if 0 <= number < len(classes) else ""


def _coloured(mask: np.ndarray) -> np.ndarray:
    """Colours a mask. Hues are a golden angle apart, so that neighbouring labels differ, and 0 is black."""
    hues = (mask.astype(np.int64) * 69 % 180).astype(np.uint8)
    return cv2.cvtColor(np.dstack([hues, np.full_like(hues, 170), (mask != 0) * np.uint8(235)]), cv2.COLOR_HSV2RGB)


def _fitted(text: str, width: int) -> str:
    """Converts text to ASCII, which is all that OpenCV's font has, and cuts it to `width` pixels."""
    letters = (letter for letter in unicodedata.normalize("NFKD", text[:80]) if not unicodedata.combining(letter))
    text = "".join(letter if " " <= letter <= "~" else "?" for letter in letters)
    while cv2.getTextSize(text, _FONT, _FONT_SCALE, 1)[0][0] > width:
        text = f"{text[:-4]}..."
    return text


def _paste(canvas: np.ndarray, pixels: np.ndarray, top: int, left: int) -> None:
    canvas[top : top + pixels.shape[0], left : left + pixels.shape[1]] = pixels
