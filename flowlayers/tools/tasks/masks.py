"""Finds the field that holds a source's masks, and works out from them which values are classes."""

from __future__ import annotations

import io
import logging
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import PIL.Image

from flowlayers.arguments import spelled
from flowlayers.data.list_columns import plain_name
from flowlayers.data.source import PLAIN_ORDER, Source
from flowlayers.errors import DataError
from flowlayers.parsers import Map
from flowlayers.parsers.mask_labels import MOST_VALUE, MaskValues, read_mask
from flowlayers.stream.interfaces import first_record
from flowlayers.wire.images import image_format

AUTO = "auto"
_USUAL_IGNORE, _MIDDLE = 255, 128
_MOST_CLASSES = 1000


def is_mask_name(name: str) -> bool:
    """Returns whether a column's name says that it holds masks. `label` alone does not."""
    return bool(re.match(r"mask|seg(mentation)?($|mask|map|path)|trimap", plain_name(name)))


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
    first = first_record(sources[0])[field]
    palette = _palette_of(first)
    counts = [_pixel_counts(source, field, palette, progress) for source in sources]
    total = sum(counts, Counter[int]())
    if _are_blurred(total) and not palette:
        values = MaskValues((0, 255), None if ignore == AUTO else int(ignore) if ignore else None, _MIDDLE)
    else:
        if ignore == AUTO:
            ignore = _USUAL_IGNORE if len(total.keys() - {_USUAL_IGNORE}) > 1 else None
        found = tuple(sorted(total.keys() - {ignore}))
        _check_classes(sources[0], found, total)
        if isinstance(first, bytes) and image_format(first) == "jpg":
            logging.getLogger("flowlayers").warning(
                f"{sources[0]!r}: its masks are JPEG files, in which values change at every edge; each of the "
                f"{len(found)} that they hold is taken for a class. Save them again from their source, as PNG"
            )
        values = MaskValues(found, None if ignore is None else int(ignore), None, palette)
    labels = values.labels(np.array(list(counts[0])))
    return values, np.bincount(labels[labels >= 0], np.array(list(counts[0].values()))[labels >= 0], len(values.values))


def _pixel_counts(source: Source, field: str, palette: Sequence[int] | None, progress: Any) -> Counter[int]:
    def count(record: dict[str, Any]) -> dict[str, Any]:
        try:
            if field not in record:
                raise DataError("is missing")
            values, pixels = np.unique(read_mask(record[field]), return_counts=True)
            if palette and (own := _palette_of(record[field])) and own != palette:
                _check_colors(values.tolist(), own, palette)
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


def _check_colors(values: Sequence[int], palette: Sequence[int], first: Sequence[int]) -> None:
    """A program that shrinks PNG files gives each its own palette, and then only the colours still mean classes."""
    own, usual = ([tuple(each[at : at + 3]) for at in range(0, len(each), 3)] for each in (palette, first))
    for value in (value for value in values if value < len(own)):
        conflicts = own[value] != usual[value] if value < len(usual) else own[value] in usual
        if conflicts:
            raise DataError(
                f"has the colour {own[value]} for the value {value}, but the first mask does not; the values are the "
                "classes, so give all masks one palette"
            )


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
