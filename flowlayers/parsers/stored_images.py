"""A record's image, once its size is known and before it is decoded. Each kind gives the pixels of a view's box."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from flowlayers.errors import DataError
from flowlayers.parsers import decoding, libjpeg, turbojpeg
from flowlayers.parsers.augmentation import BOX, SCALED, Box, Size, View
from flowlayers.parsers.headers import addresses_of, simple_jpeg_sizes
from flowlayers.parsers.image_config import ImageConfig
from flowlayers.parsers.srgb import Conversion, to_srgb
from flowlayers.wire.images import as_pixels

_PIXELS_AT_ONCE = 1 << 23  # Python is several times slower just after a decoding, which empties the CPU's caches.


class RawImage:
    """An image that the record holds as numbers."""

    convert: Conversion | None = None

    def __init__(self, value: Any) -> None:
        self._planes = as_pixels(value, batched=False)
        self.size: Size = self._planes.shape[1], self._planes.shape[2]

    def channels(self, config: ImageConfig) -> int:
        """Returns the number of channels in the output."""
        if config.color is not None and len(self._planes) not in (1, 3):
            raise DataError(f"has {len(self._planes)} channels, but color={config.color!r} needs 1 or 3")
        return config.output_channels(len(self._planes))

    def pixels(self, config: ImageConfig, view: View) -> np.ndarray:
        """Returns the (H, W, C) pixels of the view's box."""
        return np.ascontiguousarray(view.box.of(self._planes.transpose(1, 2, 0)))


class ImageFile:
    """An image file. It is decoded once for all the views that were announced, as far as they need it."""

    def __init__(self, config: ImageConfig, data: bytes) -> None:
        self._data, self._header = data, decoding.checked_header(data, config.max_pixels)
        if self._header.unread_pages:
            field = config.field
            config.warn_once(f"some TIFF files in the field {field!r} have several pages; only the first is read")
        self.size = self._header.size
        self._is_jpeg = decoding.is_plain_jpeg(self._header)
        self.convert = to_srgb(self._header.profile, self._header.components) if self._is_jpeg else None
        """Converts from a JPEG's profile to sRGB. That costs more than decoding, so it is applied after resizing."""
        self._boxes: list[Box] = []
        self._reduction = 8
        self._decoded: dict[int, np.ndarray] = {}

    def channels(self, config: ImageConfig) -> int:
        """Returns the number of channels in the output."""
        return config.output_channels(self._header.channels)

    def announce(self, config: ImageConfig, view: View) -> None:
        """Notes that `pixels` will be called with this view."""
        self._boxes.append(view.box)
        allowed = _reduction_for(view) if config.reduced_decoding else 1
        self._reduction = min(self._reduction, allowed)

    def pixels(self, config: ImageConfig, view: View) -> np.ndarray:
        """Returns the (H, W, C) pixels of the view's box, at any resolution."""
        channels = self._header.components if self.convert else self.channels(config)
        if not self._is_jpeg:
            if channels not in self._decoded:
                self._decoded[channels] = self._decode_whole(config, channels)
            return view.box.of(self._decoded[channels])
        region = functools.reduce(Box.union, (_reduced(box, self.size, self._reduction) for box in self._boxes))
        if channels not in self._decoded:
            self._decoded[channels] = self._decode_jpeg(config, channels, region)
        top, left, height, width = _reduced(view.box, self.size, self._reduction)
        return Box(top - region.top, left - region.left, height, width).of(self._decoded[channels])

    def _decode_whole(self, config: ImageConfig, channels: int) -> np.ndarray:
        decode = functools.partial(decoding.decode_srgb, self._data, self._header, channels, config.value_range)
        cached = config.cache.get(self._data, 1, decode)
        return decode() if cached is None else cached

    def _decode_jpeg(self, config: ImageConfig, channels: int, box: Box) -> np.ndarray:
        """Returns `box` from the cache, or decodes as little of the file as it can. The pixels are the same."""
        data, header, reduction, grey = self._data, self._header, self._reduction, channels == 1
        width = math.ceil(self.size[1] / reduction)
        pixels = config.cache.get(data, reduction, lambda: decoding.decode_jpeg(data, header, grey, reduction))
        if pixels is None:
            if header.components in (1, 3) and header.orientation == 1:
                region = None
                if decoder := libjpeg.decoder():
                    job = int(addresses_of([data])[0]), len(data), reduction, *box
                    region = decoder.decode(np.array([job]), channels).pixels(0)
                if region is None and (library := turbojpeg.library()):
                    region = library.decode(data, reduction, grey, box, width)
                if region is not None:
                    return region
            pixels = decoding.decode_top(data, header, grey, reduction, box.top + box.height)
        if pixels.shape[1] != width or len(pixels) < box.top + box.height:
            raise DataError("is a corrupt JPG file: it is not the size that its header says")
        return box.of(pixels)


StoredImage = RawImage | ImageFile


def open_image(config: ImageConfig, value: Any) -> StoredImage:
    """Returns the image that a record's `value` holds, or raises `DataError`."""
    return ImageFile(config, bytes(value)) if isinstance(value, bytes | bytearray | memoryview) else RawImage(value)


class SimpleJpegs:
    """The JPEGs of a batch that need nothing but decoding. They get no object each, as that would hold the GIL.

    `sizes` has each row's height and width, or zeros if it is another kind of image.
    """

    def __init__(self, config: ImageConfig, files: Sequence[bytes], decoder: libjpeg.Decoder) -> None:
        self._files, self._decoder, self._may_reduce = files, decoder, config.reduced_decoding
        self._addresses, self._lengths = addresses_of(files), np.fromiter(map(len, files), np.int64)
        self.sizes = simple_jpeg_sizes(files, self._addresses, self._lengths, config.max_pixels)
        self._channels = config.output_channels(3)

    @classmethod
    def find(cls, config: ImageConfig, column: Any) -> "SimpleJpegs | None":
        """Returns None if the column's values must all be opened one by one."""
        files = [value if type(value) is bytes else b"" for value in column]
        if config.cache.capacity or not any(file[:2] == b"\xff\xd8" for file in files):
            return None
        turbojpeg.library()  # It is needed only for unusual files, but a wrong setting should not wait for one.
        decoder = libjpeg.decoder()
        return None if decoder is None else cls(config, files, decoder)

    def decode(self, rows: np.ndarray, views: np.ndarray) -> Iterator[tuple[slice, libjpeg.Regions]]:
        """Decodes the boxes of `rows`, whose views are `views`. Yields some at a time, with their slice of `rows`."""
        jobs = np.ones((len(rows), 7), np.int64)
        jobs[:, 0], jobs[:, 1], jobs[:, 3:] = self._addresses[rows], self._lengths[rows], views[:, BOX]
        if self._may_reduce:
            for number in np.flatnonzero((jobs[:, 5:] >= 2 * views[:, SCALED]).all(1)).tolist():
                view = View.from_row(views[number].tolist())
                jobs[number, 2:] = _reduction_for(view), *_reduced(view.box, view.stored, _reduction_for(view))
        count = max(_PIXELS_AT_ONCE // int((views[:, 0] * views[:, 1]).max(initial=1)), 1)
        for first in range(0, len(rows), count):
            part = slice(first, first + count)
            yield part, self._decoder.decode(jobs[part], self._channels)


def _reduction_for(view: View) -> int:
    """Returns the largest of 1, 2, 4 and 8 by which the view's box can shrink and still have the pixels needed."""
    spare = min(view.box.height // view.scaled[0], view.box.width // view.scaled[1])
    return next((factor for factor in (8, 4, 2) if factor <= spare), 1)


def _reduced(box: Box, size: Size, reduction: int) -> Box:
    """Returns where `box` lies in an image of `size` that is decoded at 1/`reduction`."""
    if reduction == 1:
        return box
    return box.scaled(1 / reduction, 1 / reduction, (math.ceil(size[0] / reduction), math.ceil(size[1] / reduction)))
