"""Turns a batch's images into one array. This is the work that `Image` and `Views` configure."""

import dataclasses
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import cv2
import numpy as np

from flowlayers.errors import DataError
from flowlayers.parsers import decoding
from flowlayers.parsers.annotations import Movement, move_annotations
from flowlayers.parsers.augmentation import (
    CORNER,
    DRAWS,
    OUTPUT,
    SCALED,
    View,
    cut_window,
    erasing_box,
    jitter,
    resample,
)
from flowlayers.parsers.image_config import ImageConfig
from flowlayers.parsers.image_kernels import cut_out, resize_and_write, resizes_as_opencv, write_batch, write_image
from flowlayers.parsers.stored_images import ImageFile, SimpleJpegs, StoredImage, open_image
from flowlayers.stream.counter_rng import make_key
from flowlayers.stream.interfaces import Context
from flowlayers.stream.rows import Record, Rows, as_objects
from flowlayers.stream.worker import check_stopped
from flowlayers.wire.images import as_pixels, as_uint8

# Each use has its own columns of a record's random numbers, or its own seed, so turning one on does not change another.
_MIRROR, _CUTOUT, _JITTER, _VIEW = 0, slice(1, 3), slice(3, 7), slice(7, None)


def reseeded(context: Context, *use: str) -> Context:
    """Returns a context whose draws for the same records are independent of those of `context`."""
    return dataclasses.replace(context, seed=make_key(context.seed, *use))


def parse_images(config: ImageConfig, rows: Rows, context: Context) -> None:
    """Writes the batch of images, and moves their annotations with them."""
    column, batch = rows.column(config.field), _ImageBatch(config, rows, context)
    if not batch.write_all_at_once(column):
        jpegs = SimpleJpegs.find(config, column)
        others = range(rows.count) if jpegs is None else np.flatnonzero(jpegs.sizes[:, 0] == 0).tolist()
        shapes = batch.plan(_open_each(config, column, others, rows.bad), jpegs)
        if rows.may_be_ragged and len(set(shapes.values())) > 1:
            _parse_ragged(config, rows, context)
            return
        batch.allocate(shapes)
        if jpegs is not None:
            batch.write_jpegs(jpegs)
        for row in batch.unwritten():
            batch.write(row)
    batch.finish()


def parse_views(views: Sequence[tuple[ImageConfig, Rows, Context]]) -> None:
    """Does what `parse_images` does for several views of the same images, whose `Rows` share one `bad`.

    It makes all the views of a record before the next, so that only one decoded file is held at a time.
    """
    config, rows, _ = views[0]
    column, batches = rows.column(config.field), [_ImageBatch(*view) for view in views]
    if unwritten := [batch for batch in batches if not batch.write_all_at_once(column)]:
        images = _open_each(config, column, range(rows.count), rows.bad)
        for batch in unwritten:
            batch.allocate(batch.plan(images, None))
        images.clear()
        for row in range(rows.count):
            for batch in unwritten:
                batch.write(row)
    for batch in batches:
        batch.finish()


def _open_each(config: ImageConfig, column: Any, rows: Iterable[int], bad: dict[int, str]) -> dict[int, StoredImage]:
    images = {}
    for row in rows:
        check_stopped()
        try:
            if row not in bad:
                images[row] = open_image(config, column[row])
        except DataError as error:
            bad[row] = str(error)
    return images


def _parse_ragged(config: ImageConfig, rows: Rows, context: Context) -> None:
    """Parses images of several shapes as batches of one. Random draws depend on the place, so do not change."""
    records: list[Record | str] = []
    for row, one in enumerate(rows.split([1] * rows.count)):
        parse_images(config, one, dataclasses.replace(context, places=context.places[row : row + 1]))
        records.append(one.bad[0] if one.bad else one.record(0))
    parsed = Rows.from_records(records)
    images, coordinates = (config.to, *config.masks, *config.targets), (*config.boxes, *config.keypoints)
    rows.fields |= {name: column for name, column in parsed.fields.items() if name in images}
    rows.fields |= {name: as_objects(column) for name, column in parsed.fields.items() if name in coordinates}
    rows.bad |= parsed.bad
    rows.ragged.update(images)


class _ImageBatch:
    """One batch of images in the making.

    Unless `write_all_at_once` succeeds, the calls are `plan`, `allocate`, `write_jpegs`, and `write` for each row that
    is left. `finish` is last.
    """

    _out: np.ndarray
    """The (N, H, W, C) output."""
    _views: np.ndarray

    def __init__(self, config: ImageConfig, rows: Rows, context: Context) -> None:
        self._config, self._rows, self._context = config, rows, context
        self._draws = context.uniform(_VIEW.start + (DRAWS if config.geometry.crop == "random_resized" else 2))
        self._mirrors = (self._draws[:, _MIRROR] < 0.5) & config.mirror
        if config.policy:
            self._policy_draws = reseeded(context, "policy").uniform(config.policy.draws).tolist()
        self._warps: dict[int, list[np.ndarray]] = {}

    def write_all_at_once(self, column: Any) -> bool:
        """Writes raw images of one shape in one kernel call. Returns False if each needs work of its own."""
        config, geometry, order = self._config, self._config.geometry, self._context.color_order
        if not isinstance(column, np.ndarray) or geometry.crop == "random_resized":
            return False
        if config.jitter or config.policy or config.annotations:
            return False
        try:
            images = as_pixels(column, batched=True)
            count, channels, *stored = images.shape
            views = geometry.views(np.full((count, 2), stored), self._draws[:, _VIEW])
            view = View.from_row(views[0].tolist())
            if list(view.scaled) != stored or config.output_channels(channels) != channels:
                return False
            geometry.check(views[0].tolist(), math.prod(stored))
            if config.color == "bgr" and order:
                images = images[:, ::-1]
            if config.mean.ndim == 3:
                images = images - config.mean_image(images.shape[1:], order)
        except DataError:  # The slow path will name the record at fault.
            return False
        _, _, height, width = view.window
        windows = np.empty((count, 3), np.int64)
        windows[:, :2], windows[:, 2] = views[:, CORNER], self._mirrors
        self._out = self._context.buffers.empty((count, height, width, channels), config.dtype)
        images = np.ascontiguousarray(as_uint8(images) if config.dtype == np.uint8 else images)
        write_batch(images, windows, *config.row_normalisation(channels, width), self._out.reshape(count, height, -1))
        return True

    def plan(self, images: Mapping[int, StoredImage], jpegs: SimpleJpegs | None) -> dict[int, tuple[int, ...]]:
        """Draws each image's view. Returns the (H, W, C) that each good row will have."""
        cv2.setNumThreads(0)  # the workers are the parallelism
        config, bad = self._config, self._rows.bad
        self._images = dict(images)
        # A row that has no image gets a size of 1, so that no view divides by 0.
        sizes = np.ones((self._rows.count, 2), np.int64) if jpegs is None else np.maximum(jpegs.sizes, 1)
        for row, image in images.items():
            sizes[row] = image.size
        self._views, shapes = config.geometry.views(sizes, self._draws[:, _VIEW]), {}
        geometry, of_jpegs = config.geometry, config.output_channels(3)
        for row, view in enumerate(self._views.tolist()):
            if row in bad:
                continue
            try:
                geometry.check(view, config.max_pixels)
                shapes[row] = *view[OUTPUT], images[row].channels(config) if row in images else of_jpegs
            except DataError as error:
                bad[row] = str(error)
        for row, image in images.items():
            if isinstance(image, ImageFile):
                image.announce(config, self._view(row))
        return shapes

    def allocate(self, shapes: Mapping[int, tuple[int, ...]]) -> None:
        """Makes the output, of the most common shape. Rows of any other are bad."""
        config, counts = self._config, Counter(shapes.values())
        usual = max(counts, key=counts.__getitem__, default=(0, 0, 0))
        for row, shape in shapes.items():
            if shape != usual:
                fix = "a size=" if shape[:2] != usual[:2] else "a color="
                self._rows.bad[row] = f"gives (H, W, C) = {shape}, but its neighbours {usual}; give Image {fix}"
        self._out = self._context.buffers.empty((self._rows.count, *usual), config.dtype)
        self._flat = self._out.reshape(self._rows.count, usual[0], usual[1] * usual[2])
        self._channels = usual[2]

    def write_jpegs(self, jpegs: SimpleJpegs) -> None:
        """Writes the simple JPEGs. One that turns out to be unusual is left for `write`."""
        config, bad = self._config, self._rows.bad
        rows = np.array([row for row in range(self._rows.count) if row not in bad and row not in self._images], int)
        views, places = self._views[rows], np.empty((len(rows), 6), np.int64)
        places[:, 0], places[:, 5] = rows, self._mirrors[rows]
        places[:, 1:3], places[:, 3:5] = views[:, SCALED], views[:, CORNER]
        is_plain = not (config.jitter or config.policy or config.antialias or config.mean.ndim == 3)
        is_one_call = is_plain and config.color in (None, "rgb") and resizes_as_opencv()
        for part, regions in jpegs.decode(rows, views):
            if is_one_call:
                offset, gain = config.row_normalisation(3, self._out.shape[2])
                resize_and_write(regions.memory, regions.boxes, places[part], offset, gain, self._flat)
            for number, start in enumerate(regions.boxes[:, 0].tolist()):
                if start < 0 or not is_one_call:
                    self._write_decoded(int(rows[part][number]), regions.pixels(number))
            check_stopped()

    def _write_decoded(self, row: int, pixels: np.ndarray | None) -> None:
        """Writes the box of a simple JPEG. Without `pixels`, it opens the file for `write`."""
        config, view = self._config, self._view(row)
        try:
            if pixels is None:
                image = self._images[row] = ImageFile(config, self._rows.fields[config.field][row])
                image.announce(config, view)
            else:
                self._write_resized(row, view, resample(pixels, view.scaled, config.antialias), is_rgb=True)
        except DataError as error:
            self._rows.bad[row] = str(error)

    def unwritten(self) -> list[int]:
        """Returns the rows that are left for `write`."""
        return sorted(self._images)

    def write(self, row: int) -> None:
        """Decodes, resizes, augments and normalises one image, unless its row is bad."""
        check_stopped()
        config, image = self._config, self._images.pop(row, None)
        if image is None or row in self._rows.bad:
            return
        view, is_rgb = self._view(row), isinstance(image, ImageFile) or self._context.color_order is not None
        try:
            pixels = resample(image.pixels(config, view), view.scaled, config.antialias)
            pixels = decoding.recolored(image.convert(pixels) if image.convert else pixels, self._channels)
            self._write_resized(row, view, pixels, is_rgb)
        except DataError as error:
            self._rows.bad[row] = str(error)

    def _view(self, row: int) -> View:
        return View.from_row(self._views[row].tolist())

    def _write_resized(self, row: int, view: View, pixels: np.ndarray, is_rgb: bool) -> None:
        config, channels = self._config, self._channels
        top, left, _, width = view.window
        if config.jitter:
            pixels = jitter(pixels, config.jitter, self._draws[row, _JITTER].tolist())
        if config.policy:
            pixels = as_uint8(cut_window(pixels, view.window))
            (pixels, self._warps[row]), top, left = config.policy.apply(pixels, self._policy_draws[row]), 0, 0
        if is_rgb and config.color == "bgr":
            pixels = cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR)
        if config.mean.ndim == 3:
            mean = config.mean_image((channels, *pixels.shape[:2]), self._context.color_order)
            pixels = pixels - mean.transpose(1, 2, 0)
        pixels = np.ascontiguousarray(as_uint8(pixels) if config.dtype == np.uint8 else pixels).reshape(len(pixels), -1)
        offset, gain = config.row_normalisation(channels, width)
        write_image(pixels, channels, top, left, bool(self._mirrors[row]), offset, gain, self._flat[row])

    def finish(self) -> None:
        """Moves the annotations, applies cutout and erasing, and stores the images in their field."""
        config, rows, out = self._config, self._rows, self._out
        if config.annotations:
            movements = {
                row: Movement(self._view(row), self._warps.get(row, ()), bool(self._mirrors[row]))
                for row in range(rows.count)
                if row not in rows.bad
            }
            move_annotations(config, rows, movements)
        if config.cutout:
            cut_out(out, self._draws[:, _CUTOUT], config.cutout)
        if config.erase:
            self._erase()
        images = out.transpose(0, 3, 1, 2)
        if config.contiguous:
            images = self._context.buffers.empty(images.shape, images.dtype)
            images[...] = out.transpose(0, 3, 1, 2)
        rows.fields[config.to] = images

    def _erase(self) -> None:
        config, out, context = self._config, self._out, reseeded(self._context, "erase")
        draws = context.uniform(1 + DRAWS)
        for row in np.flatnonzero(draws[:, 0] < config.erase).tolist():
            if (box := erasing_box((out.shape[1], out.shape[2]), config.erase_area, draws[row, 1:].tolist())) is None:
                continue
            part = box.of(out[row])
            if not config.erase_noise:
                part[...] = 0
            elif part.dtype == np.uint8:
                part[...] = context.generator(row).integers(0, 256, part.shape, np.uint8)
            else:
                part[...] = context.generator(row).standard_normal(part.shape, np.float32)
