"""Moves an image's masks, targets, boxes and keypoints as the image was moved."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from flowlayers.errors import DataError
from flowlayers.parsers import decoding
from flowlayers.parsers.augmentation import View, cut_window, resample, resample_nearest
from flowlayers.parsers.image_config import ImageConfig
from flowlayers.parsers.policies import warp, warp_nearest
from flowlayers.stream.rows import Rows, as_objects
from flowlayers.stream.worker import check_stopped
from flowlayers.wire.images import as_numbers

_CORNERS = [[0, 1], [2, 1], [0, 3], [2, 3]]


class Movement(NamedTuple):
    """What was done to one image, in order: its crop, the warps of its policy, and its mirror."""

    view: View
    warps: Sequence[np.ndarray]
    mirror: bool

    @property
    def limits(self) -> tuple[int, int]:
        """The largest x and y in the output."""
        return self.view.window.width, self.view.window.height

    def matrices(self) -> list[np.ndarray]:
        """Returns a (2, 3) matrix for each step. What a step moves out of the picture stays lost in the next."""
        _, box, (height, width), window = self.view
        across, down = width / box.width, height / box.height
        crop = np.array([[across, 0, -box.left * across - window.left], [0, down, -box.top * down - window.top]])
        mirror = [np.array([[-1, 0, window.width], [0, 1, 0]])] if self.mirror else []
        return [crop, *self.warps, *mirror]


def move_annotations(config: ImageConfig, rows: Rows, movements: Mapping[int, Movement]) -> None:
    """Replaces each field of annotations. `movements` has an entry for each row whose image is good."""
    for name in (*config.masks, *config.targets):
        _move_pixels(config, rows, name, movements)
    for name in config.boxes:
        _move_each(rows, name, movements, _moved_boxes)
    for name in config.keypoints:
        _move_each(rows, name, movements, lambda value, movement: _moved_points(value, movement, config.mirror_pairs))


def read_boxes(value: Any) -> np.ndarray:
    """Returns a record's boxes as float64 (n, 4), or raises `DataError`."""
    boxes = _coordinates(value)
    if boxes.size and (boxes.ndim > 2 or boxes.shape[-1:] != (4,)):
        raise DataError(f"has shape {boxes.shape}, but boxes are (n, 4): x1, y1, x2, y2")
    boxes = boxes.reshape(-1, 4)
    if not np.isfinite(boxes).all():
        raise DataError("has a coordinate that is not a finite number")
    if len(backwards := boxes[(boxes[:, 2:] < boxes[:, :2]).any(1)]):
        raise DataError(
            f"has the box {backwards[0].tolist()}, which ends before it starts; boxes are x1, y1, x2, y2, "
            "and not x, y, width, height"
        )
    return boxes


def _coordinates(value: Any) -> np.ndarray:
    try:
        if (array := np.asarray(value)).dtype.kind in "uif":
            return array.astype(np.float64)
    except ValueError:  # lists of unequal lengths
        pass
    raise DataError(f"is {value!r:.60}, and not an array of coordinates")


def _move_each(
    rows: Rows, name: str, movements: Mapping[int, Movement], move: Callable[[Any, Movement], np.ndarray]
) -> None:
    column = rows.column(name)
    moved: list[np.ndarray | None] = [None] * rows.count
    for row, movement in movements.items():
        try:
            moved[row] = move(column[row], movement).astype(np.float32)
        except DataError as error:
            rows.bad.setdefault(row, f"its {name!r} {error}")
    rows.fields[name] = as_objects(moved)


def _moved_boxes(value: Any, movement: Movement) -> np.ndarray:
    """Returns the box around each moved box, clipped to the picture. One that has left the picture becomes zeros."""
    boxes = read_boxes(value).clip(0, movement.view.stored[::-1] * 2)
    is_lost = np.zeros(len(boxes), bool)
    for matrix in movement.matrices():
        corners = boxes[:, _CORNERS] @ matrix[:, :2].T + matrix[:, 2]
        boxes = np.hstack([corners.min(1), corners.max(1)]).clip(0, movement.limits * 2)
        is_lost |= (boxes[:, 2:] <= boxes[:, :2]).any(1)
    boxes[is_lost] = 0
    return boxes


def _moved_points(value: Any, movement: Movement, pairs: Sequence[tuple[int, int]]) -> np.ndarray:
    """Moves (..., k, 3) keypoints, making zeros of those that leave the picture; or (..., k, 2), keeping them all."""
    points = _coordinates(value)
    if points.shape == (0,):
        return points
    if points.ndim < 2 or points.shape[-1] not in (2, 3):
        raise DataError(f"has shape {points.shape}, but keypoints are (..., k, 3): x, y, visibility; or (..., k, 2)")
    if pairs and points.size and (last := max(map(max, pairs))) >= points.shape[-2]:
        raise DataError(f"has {points.shape[-2]} keypoints for each object, but mirror_pairs names number {last}")
    places, is_kept = points[..., :2], points[..., -1] > 0
    for matrix in movement.matrices():
        places[...] = places @ matrix[:, :2].T + matrix[:, 2]
        is_kept &= ((places >= 0) & (places <= movement.limits)).all(-1)
    if points.shape[-1] == 3:
        points[~is_kept] = 0
    if movement.mirror and pairs and points.size:
        left, right = map(list, zip(*pairs, strict=True))
        points[..., left + right, :] = points[..., right + left, :]
    return points


def _move_pixels(config: ImageConfig, rows: Rows, name: str, movements: Mapping[int, Movement]) -> None:
    """Moves a mask or a target. It may have another resolution than its image; it then covers the same scene."""
    column, out, is_mask = rows.column(name), None, name in config.masks
    for row, (view, warps, mirror) in movements.items():
        check_stopped()
        try:
            values = read_pixels(column[row], is_mask, config.max_pixels)
            size = values.shape[0], values.shape[1]
            if size != view.stored and size == view.stored[::-1]:
                raise DataError(
                    f"is {size[1]}x{size[0]}, but its image is {size[0]}x{size[1]} when upright; "
                    "if just one of them has an EXIF orientation, save both upright"
                )
            part = view.box.scaled(size[0] / view.stored[0], size[1] / view.stored[1], size).of(values)
            if is_mask:
                part = cut_window(resample_nearest(part, view.scaled).astype(np.int64), view.window, config.mask_fill)
            else:
                part = cut_window(resample(part, view.scaled, config.antialias), view.window)
            for matrix in warps:
                part = warp_nearest(part, matrix, config.mask_fill) if is_mask else warp(part, matrix)
            if out is None:
                out = np.zeros((rows.count, *part.shape), part.dtype)
            if part.shape[2] != out.shape[3]:
                raise DataError(f"has {part.shape[2]} channels, where others in its batch have {out.shape[3]}")
            out[row] = part[:, ::-1] if mirror else part
        except DataError as error:
            rows.bad.setdefault(row, f"its {name!r} {error}")
    if out is not None:
        rows.fields[name] = out[..., 0] if is_mask else out.transpose(0, 3, 1, 2)


def read_pixels(value: Any, is_mask: bool, limit: int) -> np.ndarray:
    if isinstance(value, bytes):
        values = decoding.decode_values(value, decoding.checked_header(value, limit), indices=is_mask)
    else:
        values = as_numbers(value, batched=False).transpose(1, 2, 0)
    if not is_mask:
        return np.ascontiguousarray(values, np.float32)
    if (values[..., 1:3] != values[..., :1]).any():
        raise DataError("has colours, but a mask holds one class id a pixel; save it as a palette or grey PNG")
    if values.dtype.kind == "f" and (values != np.rint(values)).any():
        raise DataError("has fractions, but a mask holds class ids; name it in targets= instead")
    return values[..., :1]
