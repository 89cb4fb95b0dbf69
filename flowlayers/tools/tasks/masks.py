"""Finds the folders of images and of their masks, and works out from the masks which values are classes."""

from __future__ import annotations

import io
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image

from flowlayers.arguments import spelled
from flowlayers.data.image_folder import Images, holds_images
from flowlayers.data.list_columns import plain_name
from flowlayers.data.names import is_hidden, split_parts
from flowlayers.data.source import PLAIN_ORDER, Source
from flowlayers.errors import DataError
from flowlayers.parsers import Image, Map
from flowlayers.parsers.mask_labels import MOST_VALUE, MaskValues, read_mask
from flowlayers.stream.interfaces import first_record
from flowlayers.wire.images import image_format

AUTO = "auto"
_IMAGES = re.compile(r"(jpeg|rgb|train(ing)?)?(image|img|photo|picture|frame|input)s?(train(ing)?)?")
_MASKS = re.compile(
    r"(train(ing)?)?(mask|seg|segmentation(class|mask|map)?|annotation|ann|label|gt|groundtruth|trimap|target)s?"
    r"(train(ing)?|path|file|png)?"
)
_USUAL_IGNORE, _MIDDLE = 255, 128
_MOST_CLASSES = 1000


def is_mask_name(name: str) -> bool:
    """Returns whether a column's name says that it holds masks. `label` alone does not."""
    return bool(re.match(r"mask|seg(mentation)?($|mask|map|path)|trimap", plain_name(name)))


def mask_folders(folder: Path, masks: Path | None) -> dict[str, tuple[Path, Path]]:
    """Returns the folders of the images and the masks of each part, or of "all". It is empty if there are none.

    The parts may lie outside those folders, as in `train/images`, or inside them, as in `images/train`.
    """
    if pair := (_named(folder, _IMAGES) or folder, masks) if masks else _pair_in(folder):
        inner = [split_parts(_subfolders(each)) for each in pair]
        shared = [part for part in inner[0] if part in inner[1] or "train" in inner[1]]
        found = {part: (pair[0] / inner[0][part], pair[1] / inner[1][part]) for part in shared if part in inner[1]}
        if not found and masks and "train" in inner[0]:
            raise DataError(f"{pair[0]} has parts such as {inner[0]['train']!r}, but {masks} does not")
        return found or {"all": pair}
    outer = {part: _pair_in(folder / name) for part, name in split_parts(_subfolders(folder)).items()}
    return {part: pair for part, pair in outer.items() if pair}


def _pair_in(folder: Path) -> tuple[Path, Path] | None:
    images, masks = _named(folder, _IMAGES), _named(folder, _MASKS)
    return (images, masks) if images and masks and not _holds_photos(masks) else None


def _holds_photos(folder: Path) -> bool:
    """A class may be named `mask` or `label` too. Its photos are in colour, and have more colours than a mask has."""
    try:
        pixels = Image(64, color="rgb", dtype="uint8").apply(Images(folder)[0]["image"]).reshape(3, -1)
    except DataError:  # It may be a mask of 32 bits.
        return False
    colored = np.ptp(pixels, axis=0) > 8
    return bool(colored.any()) and np.unique(pixels, axis=1).shape[1] > pixels.shape[1] / 3


def _named(folder: Path, pattern: re.Pattern[str]) -> Path | None:
    found = (folder / name for name in _subfolders(folder) if pattern.fullmatch(plain_name(name)))
    return next(filter(holds_images, found), None)


def _subfolders(folder: Path) -> list[str]:
    return sorted(path.name for path in folder.glob("*") if path.is_dir() and not is_hidden(path.name))


def mask_field(source: Source, named: str | None) -> str | None:
    """Returns the field that holds masks: the `named` one, or one with such a name, or a label that is a picture."""
    record = first_record(source)
    pictures = [name for name, value in record.items() if name != "image" and _is_picture(value)]
    usual = (name for name in pictures if is_mask_name(name) or name == "label" or "label" not in record)
    return named if named in pictures else next(usual, None)


def _is_picture(value: Any) -> bool:
    return image_format(value) is not None if isinstance(value, bytes) else np.ndim(value) >= 2


def scan_masks(
    sources: Sequence[Source], field: str, ignore: int | str | None, progress: Any
) -> tuple[MaskValues, np.ndarray]:
    """Reads every mask. Returns what their values mean, and how many pixels each class has in the first source."""
    counts = [_pixel_counts(source, field, progress) for source in sources]
    total = sum(counts, Counter[int]())
    first = first_record(sources[0])[field]
    if _are_blurred(total) and not _palette_of(first):
        values = MaskValues((0, 255), None if ignore == AUTO else int(ignore) if ignore else None, _MIDDLE)
    else:
        if ignore == AUTO:
            ignore = _USUAL_IGNORE if len(total.keys() - {_USUAL_IGNORE}) > 1 else None
        found = tuple(sorted(total.keys() - {ignore}))
        _check_classes(sources[0], found, total)
        values = MaskValues(found, None if ignore is None else int(ignore), None, _palette_of(first))
    labels = values.labels(np.array(list(counts[0])))
    return values, np.bincount(labels[labels >= 0], np.array(list(counts[0].values()))[labels >= 0], len(values.values))


def _pixel_counts(source: Source, field: str, progress: Any) -> Counter[int]:
    def count(record: dict[str, Any]) -> dict[str, Any]:
        try:
            if field not in record:
                raise DataError("is missing")
            values, pixels = np.unique(read_mask(record[field]), return_counts=True)
        except DataError as error:
            raise DataError(f"its {field!r} {error}") from error
        return {"counts": dict(zip(map(int, values), pixels.tolist(), strict=True))}

    total: Counter[int] = Counter()
    with (source.with_settings(**PLAIN_ORDER, batch_size=16) | Map(count)).epoch(0) as batches:
        for batch in batches:
            for counts in batch["counts"]:
                total.update(counts)
            progress(len(batch.records))
    return total


def _are_blurred(pixels: Counter[int]) -> bool:
    """Returns whether the masks are black and white, but for edges that JPEG or anti-aliasing has made grey.

    Such edges give values just under white, where class numbers, which count from 0, do not reach.
    """
    if min(pixels) < 0 or max(pixels) > 255 or sum(224 <= value < 255 for value in pixels) < 3:
        return False
    return sum(count for value, count in pixels.items() if 32 <= value < 224) < pixels.total() / 5


def _check_classes(source: Source, values: Sequence[int], pixels: Counter[int]) -> None:
    if len(values) < 2:
        raise DataError(f"{source!r}: a segmenter needs two or more classes, but the masks hold only {sorted(pixels)}")
    if odd := [value for value in values if not 0 <= value <= MOST_VALUE]:
        advice = spelled(f"ignore={odd[0]}", f"--set ignore={odd[0]}")
        raise DataError(
            f"{source!r}: a mask has the value {odd[0]}, but classes go from 0 to {MOST_VALUE}; see {advice}"
        )
    if len(values) > _MOST_CLASSES:
        raise DataError(
            f"{source!r}: the masks hold {len(values):,} different values, but "
            f"a segmenter has at most {_MOST_CLASSES:,} classes"
        )


def _palette_of(mask: Any) -> tuple[int, ...] | None:
    if not isinstance(mask, bytes) or image_format(mask) not in ("png", "gif", "tiff"):
        return None
    try:
        with PIL.Image.open(io.BytesIO(mask)) as picture:
            return tuple(picture.getpalette() or ()) if picture.mode == "P" else None
    except OSError:  # It is a TIFF of a kind that only tifffile reads.
        return None
