"""Turns a batch's images, masks and targets into arrays. This is the work that `Image` configures."""

import dataclasses
import functools
import logging
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np

from flowlayers.errors import DataError, SettingError
from flowlayers.parsers import decoding, turbojpeg
from flowlayers.parsers.augmentation import DRAWS, Box, Geometry, View, jitter, resample, resample_nearest
from flowlayers.parsers.headers import Header
from flowlayers.parsers.image_kernels import cut_out, write_batch, write_image
from flowlayers.parsers.srgb import Conversion, ValueRange, to_srgb
from flowlayers.stream.interfaces import Context
from flowlayers.stream.rows import Record, Rows
from flowlayers.stream.worker import check_stopped
from flowlayers.wire.images import as_numbers, as_pixels, as_uint8

# Each use has its own columns of a record's random numbers, so turning one on does not change another.
_MIRROR, _CUTOUT, _JITTER, _VIEW = 0, slice(1, 3), slice(3, 7), slice(7, None)


@dataclass(frozen=True)
class ImageConfig:
    """The settings of `Image`, validated and converted to the form in which they are used."""

    field: str
    to: str
    geometry: Geometry
    antialias: bool
    reduced_decoding: bool
    mirror: bool
    jitter: tuple[float, ...] | None
    cutout: int
    mean: np.ndarray
    mean_is_stored: bool
    """Whether the mean image has the colour order of the stored records, rather than of the output."""
    gain: np.ndarray
    color: str | None
    value_range: ValueRange | None
    dtype: np.dtype
    contiguous: bool
    masks: Sequence[str]
    mask_fill: int
    targets: Sequence[str]
    cache: decoding.DecodedCache
    max_pixels: int
    _normalisations: dict[tuple[int, int], tuple[np.ndarray, np.ndarray]] = dataclasses.field(default_factory=dict)
    _warned: set[str] = dataclasses.field(default_factory=set)

    def warn_once(self, message: str) -> None:
        """Logs `message`, unless this parser has done so before."""
        if message not in self._warned:
            self._warned.add(message)
            logging.getLogger("flowlayers").warning(message)

    def output_channels(self, stored: int) -> int:
        """Returns how many channels the output has for an image with `stored` channels."""
        if self.color is None:
            return stored
        return 1 if self.color == "grey" else 3

    def stored_mean(self, color_order: str | None) -> np.ndarray:
        """Returns the mean in the output's colour order, for a source that stores `color_order`."""
        differs = color_order is not None and color_order != ("bgr" if self.color == "bgr" else "rgb")
        return self.mean[::-1] if self.mean_is_stored and differs else self.mean

    def mean_image(self, shape: tuple[int, ...], color_order: str | None) -> np.ndarray:
        """Returns the mean for images of the (C, H, W) `shape`."""
        if self.mean.shape != shape:
            raise DataError(f"is {shape} before the crop, but the mean image is {self.mean.shape}; give resize=(H, W)")
        return self.stored_mean(color_order)

    def row_normalisation(self, channels: int, width: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns the mean and the gain for each value in an output row."""
        if (channels, width) not in self._normalisations:
            offset = self.mean if self.mean.ndim == 1 else np.zeros(1, np.float32)
            for name, values in (("mean", offset), ("std", self.gain)):
                if len(values) not in (1, channels):
                    raise SettingError(f"Image's {name} has {len(values)} values, but the images {channels} channel(s)")
            length = channels * width
            self._normalisations[channels, width] = np.resize(offset, length), np.resize(self.gain, length)
        return self._normalisations[channels, width]


@dataclass(frozen=True)
class _LazyImage:
    """An image whose size is known, and whose pixels need not have been decoded."""

    view: View
    channels: int
    pixels: Callable[[], np.ndarray]
    """Gives the (H, W, C) pixels of the view's box, at any resolution."""
    reverse: bool
    """Whether its colours must be reversed."""
    convert: Conversion | None = None
    """Converts from a JPEG's profile to sRGB. That costs more than decoding, so it is applied after resizing."""

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.view.window.height, self.view.window.width, self.channels


def parse_images(config: ImageConfig, rows: Rows, context: Context) -> None:
    """Writes the batch of images, and of their masks and targets."""
    column = rows.column(config.field)
    draws = context.uniform(_VIEW.start + (DRAWS if config.geometry.crop == "random_resized" else 2))
    mirrors = (draws[:, _MIRROR] < 0.5) & config.mirror
    out = _parse_uniform_batch(config, column, draws, mirrors, context) if isinstance(column, np.ndarray) else None
    if out is None:
        opened = _open_each(config, column, rows.bad, draws, context)
        if rows.may_be_ragged and len({image.shape for image in opened.values()}) > 1:
            _parse_ragged(config, rows, context)
            return
        out, views = _write_each(config, opened, rows, draws, mirrors, context)
        for name in (*config.masks, *config.targets):
            fill = config.mask_fill if name in config.masks else None
            _transform_targets(rows, name, views, mirrors, fill, config.antialias, config.max_pixels)
    if config.cutout:
        cut_out(out, draws[:, _CUTOUT], config.cutout)
    images = out.transpose(0, 3, 1, 2)
    if config.contiguous:
        images = context.buffers.empty(images.shape, images.dtype)
        images[...] = out.transpose(0, 3, 1, 2)
    rows.fields[config.to] = images


def _parse_uniform_batch(
    config: ImageConfig, images: np.ndarray, draws: np.ndarray, mirrors: np.ndarray, context: Context
) -> np.ndarray | None:
    """Parses raw images of one shape in one kernel call. Returns None if each needs work of its own."""
    geometry = config.geometry
    if config.jitter or config.masks or config.targets or geometry.crop == "random_resized":
        return None
    try:
        images = as_pixels(images, batched=True)
        count, channels, *stored = images.shape
        scaled, (height, width) = geometry.sizes((stored[0], stored[1]))
        if list(scaled) != stored or _channels(config, channels) != channels:
            return None
        if config.color == "bgr" and context.color_order:
            images = images[:, ::-1]
        if config.mean.ndim == 3:
            images = images - config.mean_image(images.shape[1:], context.color_order)
    except DataError:  # The slow path will name the record at fault.
        return None
    windows = np.empty((count, 3), np.int64)
    windows[:, 0] = np.floor(geometry.corner(scaled[0] - height, draws[:, _VIEW.start]))
    windows[:, 1] = np.floor(geometry.corner(scaled[1] - width, draws[:, _VIEW.start + 1]))
    windows[:, 2] = mirrors
    out = context.buffers.empty((count, height, width, channels), config.dtype)
    images = np.ascontiguousarray(as_uint8(images) if config.dtype == np.uint8 else images)
    write_batch(images, windows, *config.row_normalisation(channels, width), out.reshape(count, height, -1))
    return out


def _parse_ragged(config: ImageConfig, rows: Rows, context: Context) -> None:
    """Parses images of several shapes as batches of one. Random draws depend on the place, so do not change."""
    records: list[Record | str] = []
    for row, one in enumerate(rows.split([1] * rows.count)):
        parse_images(config, one, dataclasses.replace(context, places=context.places[row : row + 1]))
        records.append(one.bad[0] if one.bad else one.record(0))
    parsed = Rows.from_records(records)
    written = (config.to, *config.masks, *config.targets)
    rows.fields |= {name: column for name, column in parsed.fields.items() if name in written}
    rows.bad |= parsed.bad
    rows.ragged.update(written)


def _open_each(
    config: ImageConfig, column: Any, bad: dict[int, str], draws: np.ndarray, context: Context
) -> dict[int, _LazyImage]:
    cv2.setNumThreads(0)  # the workers are the parallelism
    images = {}
    for row, (value, own) in enumerate(zip(column, draws[:, _VIEW].tolist(), strict=True)):
        check_stopped()
        try:
            if row not in bad:
                images[row] = _open(config, value, own, context)
        except DataError as error:
            bad[row] = str(error)
    return images


def _write_each(
    config: ImageConfig,
    images: dict[int, _LazyImage],
    rows: Rows,
    draws: np.ndarray,
    mirrors: np.ndarray,
    context: Context,
) -> tuple[np.ndarray, dict[int, View]]:
    shapes = Counter(image.shape for image in images.values())
    shape = shapes.most_common(1)[0][0] if shapes else (0, 0, 0)
    out, views = context.buffers.empty((rows.count, *shape), config.dtype), {}
    for row in list(images):
        check_stopped()
        image = images.pop(row)
        try:
            if image.shape != shape:
                fix = "a size=" if image.shape[:2] != shape[:2] else "a color="
                raise DataError(f"gives (H, W, C) = {image.shape}, but its neighbours {shape}; give Image {fix}")
            _write(config, image, draws[row], bool(mirrors[row]), context, out[row])
            views[row] = image.view
        except DataError as error:
            rows.bad[row] = str(error)
    return out, views


def _write(
    config: ImageConfig, image: _LazyImage, draws: np.ndarray, mirror: bool, context: Context, out: np.ndarray
) -> None:
    view, channels = image.view, image.channels
    if view.scaled[0] * view.scaled[1] > config.max_pixels:
        raise DataError(f"would be resized to {view.scaled}, which is over max_pixels={config.max_pixels}")
    pixels = resample(image.pixels(), view.scaled, config.antialias)
    pixels = decoding.recolored(image.convert(pixels) if image.convert else pixels, channels)
    if config.jitter:
        pixels = jitter(pixels, config.jitter, draws[_JITTER].tolist())
    if image.reverse:
        pixels = cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR)
    if config.mean.ndim == 3:
        pixels = pixels - config.mean_image((channels, *view.scaled), context.color_order).transpose(1, 2, 0)
    pixels = np.ascontiguousarray(as_uint8(pixels) if config.dtype == np.uint8 else pixels).reshape(len(pixels), -1)
    top, left, height, width = view.window
    offset, gain = config.row_normalisation(channels, width)
    write_image(pixels, channels, top, left, mirror, offset, gain, out.reshape(height, -1))


def _channels(config: ImageConfig, stored: int) -> int:
    if config.color is not None and stored not in (1, 3):
        raise DataError(f"has {stored} channels, but color={config.color!r} needs 1 or 3")
    return config.output_channels(stored)


def _open(config: ImageConfig, value: Any, draws: Sequence[float], context: Context) -> _LazyImage:
    bgr = config.color == "bgr"
    if not isinstance(value, bytes | bytearray | memoryview):
        planes = as_pixels(value, batched=False)
        view = config.geometry.view(planes.shape[1:], draws)

        def raw() -> np.ndarray:
            return np.ascontiguousarray(view.box.of(planes.transpose(1, 2, 0)))

        return _LazyImage(view, _channels(config, len(planes)), raw, bgr and context.color_order is not None)

    data = bytes(value)
    header = decoding.checked_header(data, config.max_pixels)
    if header.unread_pages:
        config.warn_once(f"some TIFF files in the field {config.field!r} have several pages; only the first is read")
    view = config.geometry.view(header.size, draws)
    channels = config.output_channels(header.channels)
    if not decoding.is_plain_jpeg(header):
        return _LazyImage(view, channels, lambda: view.box.of(_decode_whole(config, data, header, channels)), bgr)
    convert = to_srgb(header.profile, header.components)
    grey = (header.components if convert else channels) == 1
    return _LazyImage(view, channels, lambda: _jpeg_box(config, data, header, view, grey), bgr, convert)


def _decode_whole(config: ImageConfig, data: bytes, header: Header, channels: int) -> np.ndarray:
    decode = functools.partial(decoding.decode_srgb, data, header, channels, config.value_range)
    cached = config.cache.get(data, 1, decode)
    return decode() if cached is None else cached


def _jpeg_box(config: ImageConfig, data: bytes, header: Header, view: View, grey: bool) -> np.ndarray:
    """Returns the view's box from the cache, or decodes as little of the file as it can. The pixels are the same."""
    reduction, box, size = 1, view.box, view.stored
    if config.reduced_decoding:
        spare = min(box.height // view.scaled[0], box.width // view.scaled[1])
        reduction = next((factor for factor in (8, 4, 2) if factor <= spare), 1)
    if reduction > 1:
        size = math.ceil(size[0] / reduction), math.ceil(size[1] / reduction)
        box = box.scaled(1 / reduction, 1 / reduction, size)
    pixels = config.cache.get(data, reduction, lambda: decoding.decode_jpeg(data, header, grey, reduction))
    if pixels is None:
        if header.components in (1, 3) and header.orientation == 1 and (library := turbojpeg.library()):
            region = library.decode(data, reduction, grey, box, size[1])
            if region is not None:
                return region
        pixels = decoding.decode_top(data, header, grey, reduction, box.top + box.height)
    if pixels.shape[1] != size[1] or len(pixels) < box.top + box.height:
        raise DataError("is a corrupt JPG file: it is not the size that its header says")
    return box.of(pixels)


def _transform_targets(
    rows: Rows, name: str, views: Mapping[int, View], mirrors: np.ndarray, fill: int | None, antialias: bool, limit: int
) -> None:
    """Applies each image's crop and mirror to field `name`: a mask if `fill` is given, or else a target.

    It may have another resolution than its image; it then covers the same scene. `limit` caps its pixels.
    """
    column, out = rows.column(name), None
    for row, view in views.items():
        check_stopped()
        try:
            values = _read_target(column[row], fill is not None, limit)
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


def _read_target(value: Any, is_mask: bool, limit: int) -> np.ndarray:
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


def _paste(pixels: np.ndarray, window: Box, out: np.ndarray) -> None:
    top, left = max(window.top, 0), max(window.left, 0)
    part = pixels[top : max(window.top + window.height, 0), left : max(window.left + window.width, 0)]
    Box(top - window.top, left - window.left, *part.shape[:2]).of(out)[...] = part
