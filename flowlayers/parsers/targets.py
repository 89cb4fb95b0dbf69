"""Masks and dense targets, which follow their image through its crop and mirror."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from flowlayers.errors import DataError
from flowlayers.parsers.decoding import checked_header, decode_values
from flowlayers.parsers.geometry import Box, View, resample, resample_nearest
from flowlayers.parsers.raw import as_numbers
from flowlayers.stream.rows import Rows
from flowlayers.stream.worker import check_stopped


def follow(
    rows: Rows, name: str, views: Mapping[int, View], mirrors: np.ndarray, fill: int | None, antialias: bool, limit: int
) -> None:
    """Gives field `name` the `views` of its images. With a `fill` for padding it is a mask, and otherwise a target.

    It may have another resolution than its image; it then covers the same scene. `limit` caps its pixels.
    """
    column, out = rows.column(name), None
    for row, view in views.items():
        check_stopped()
        try:
            values = _read(column[row], fill is not None, limit)
            size = values.shape[0], values.shape[1]
            if size != view.stored and size == view.stored[::-1]:
                raise DataError(
                    f"is {size[1]}x{size[0]}, but its image is {size[0]}x{size[1]} when upright; "
                    "if just one of them has an EXIF orientation, save both upright"
                )
            part = view.box.scaled(size[0] / view.stored[0], size[1] / view.stored[1], size).of(values)
            part = resample(part, view.scaled, antialias) if fill is None else resample_nearest(part, view.scaled)
            if out is None:
                shape = rows.count, view.window.height, view.window.width, part.shape[2]
                out = np.full(shape, fill or 0, np.float32 if fill is None else np.int64)
            if part.shape[2] != out.shape[3]:
                raise DataError(f"has {part.shape[2]} channels, where others in its batch have {out.shape[3]}")
            _paste(part, view.window, out[row, :, ::-1] if mirrors[row] else out[row])
        except DataError as error:
            rows.bad.setdefault(row, f"its {name!r} {error}")
    if out is not None:
        rows.fields[name] = out.transpose(0, 3, 1, 2) if fill is None else out[..., 0]


def _read(value: Any, is_mask: bool, limit: int) -> np.ndarray:
    if isinstance(value, bytes):
        values = decode_values(value, checked_header(value, limit), indices=is_mask)
    else:
        values = as_numbers(value, batched=False).transpose(1, 2, 0)
    if not is_mask:
        return np.ascontiguousarray(values, np.float32)
    if (values[..., 1:3] != values[..., :1]).any():
        raise DataError("has colours, but a mask holds one class id a pixel; save it as a palette or grey PNG")
    if values.dtype.kind == "f" and (values != np.rint(values)).any():
        raise DataError("has fractions, but a mask holds class ids; name it in targets= instead")
    return values[..., :1]


def _paste(pixels: np.ndarray, window: Box, out: np.ndarray) -> None:
    top, left = max(window.top, 0), max(window.left, 0)
    part = pixels[top : max(window.top + window.height, 0), left : max(window.left + window.width, 0)]
    Box(top - window.top, left - window.left, *part.shape[:2]).of(out)[...] = part
