"""TIFF files. tifffile reads their tags, and the tags say what the stored numbers mean."""

import contextlib
import dataclasses
import io
import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from flowlayers.errors import DataError
from flowlayers.extras import extra
from flowlayers.parsers import image_codecs
from flowlayers.parsers.srgb import COLOR_BANDS, Model, Samples

_WHITE_IS_ZERO, _GREY, _RGB, _PALETTE, _CMYK, _YCBCR, _LAB = 0, 1, 2, 3, 5, 6, 8
_MODELS: dict[int, Model] = {_WHITE_IS_ZERO: "white_is_zero", _GREY: "grey", _PALETTE: "palette", _CMYK: "cmyk"}
_MODELS |= dict.fromkeys((_RGB, _YCBCR, _LAB), "rgb")
_PREMULTIPLIED_ALPHA, _ALPHA = 1, 2
_LZW, _JPEG, _FLOAT_PREDICTOR = 5, 7, 3
_DEFLATE = (8, 32946)
_PYTHON_CODECS = (1, *_DEFLATE, 32773, 34925)
"""The compressions that tifffile decodes without imagecodecs: none, Deflate, PackBits and LZMA."""
_LIBTIFF_CODECS = (2, 3, 4, _LZW, 6, _JPEG)
"""Further ones that Pillow has: three for faxes, LZW, and two kinds of JPEG."""
_LARGEST_TILE = 1 << 26


def describe(data: bytes) -> tuple[int, int, int, bytes, int, bool]:
    """Returns the stored height and width, orientation, ICC profile, channels, and whether pages go unread."""
    with _opened(data) as file:
        page, pages = file.pages.first, _pages_of_bands(file)
        model, alpha = _meaning(page)
        measured = page.samplesperpixel * pages - COLOR_BANDS[model] - (alpha is not None)
        channels = 3 if measured == 0 else measured + min(COLOR_BANDS[model], 3)
        further = (each.keyframe for each in itertools.islice(file.pages, 1, None))
        unread = pages == 1 and not all(each.is_reduced or each.is_mask for each in further)
        profile = page.iccprofile if isinstance(page.iccprofile, bytes) and page.photometric != _LAB else b""
        return int(page.imagelength), int(page.imagewidth), _orientation(page), profile, channels, unread


def read(data: bytes) -> Samples:
    """Decodes the upright samples. Common compressions go to Pillow and OpenCV, so that they need no extra."""
    with _opened(data) as file:
        page, pages = file.pages.first, _pages_of_bands(file)
        segments = zip(page.dataoffsets, page.databytecounts, strict=True)
        if len(page.dataoffsets) < math.prod(page.chunked) or any(start + size > len(data) for start, size in segments):
            raise DataError("is a truncated TIFF file")  # tifffile would fill what is missing with zeros
        if pages == 1 and _suits_pillow(page):
            return _as_stored(image_codecs.read_with_pillow(data, "tiff"), page)
        if page.photometric == _LAB or (page.photometric == _YCBCR and page.compression != _JPEG):
            raise DataError(f"is a {page.photometric.name} TIFF of a kind that cannot be read; save it as RGB")
        if pages == 1 and _suits_opencv(page):
            values = image_codecs.decode_unchanged(data, "tiff")
        else:
            values = _decode(file, pages)
        model, alpha = _meaning(page)
        if model == "grey" and values.shape[2] - (alpha is not None) == 3 and alpha in (None, 3):
            model = "rgb"  # GDAL, for one, marks three bands of 16 bits as grey and two extras
        premultiplied = _PREMULTIPLIED_ALPHA in page.extrasamples
        palette = _palette(page.colormap) if model == "palette" else None
        return Samples(values, model, 2**page.bitspersample - 1, alpha, premultiplied, palette)


@contextlib.contextmanager
def _opened(data: bytes) -> Iterator[Any]:
    import tifffile

    with image_codecs.decoder_errors_as_bad_record("tiff"), tifffile.TiffFile(io.BytesIO(data)) as file:
        page = file.pages.first
        if page.dtype is None or page.dtype.kind not in "buif" or not isinstance(page.bitspersample, int):
            raise DataError(f"is a TIFF with samples of {page.bitspersample} bits, of a type that cannot be read")
        if page.imagedepth != 1:
            raise DataError(f"is a TIFF volume of {page.imagedepth} slices; save each as an image")
        if math.prod(page.chunks) > max(_LARGEST_TILE, page.size):
            raise DataError(f"is a corrupt TIFF file: it says that its tiles are {page.chunks}")
        yield file


def _meaning(page: Any) -> tuple[Model, int | None]:
    """Returns the colour model, and the index of the alpha band."""
    if (model := _MODELS.get(page.photometric)) is None:
        kind = getattr(page.photometric, "name", page.photometric)
        raise DataError(f"is a TIFF whose photometric interpretation is {kind}, which cannot be read; save it as RGB")
    first, extras = page.samplesperpixel - len(page.extrasamples), page.extrasamples
    if first < COLOR_BANDS[model]:
        raise DataError(f"is a corrupt TIFF file: it has {first} colour band(s), too few for {model}")
    if model == "rgb" and first == 4 and not extras:  # OpenCV writes alpha without saying so
        return model, 3
    return model, next((first + n for n, kind in enumerate(extras) if kind in (_PREMULTIPLIED_ALPHA, _ALPHA)), None)


def _pages_of_bands(file: Any) -> int:
    """Returns how many pages make up the image: ImageJ and OME files give each channel a page of its own."""
    if not (file.is_shaped or file.is_imagej or file.is_ome) or not file.pages.is_multipage:
        return 1
    series, page = file.series[0], file.pages.first
    if series.size == page.size or page.photometric != _GREY or set(series.axes) <= set("TZYX"):
        return 1  # any further pages are pictures of their own
    if series.axes != "CYX":
        raise DataError(
            f"is a TIFF stack of shape {series.shape}, whose pages are not marked as channels; save the bands in one "
            "page, as tifffile does with planarconfig='contig' for (H, W, C) or 'separate' for (C, H, W)"
        )
    if series.shape[1:] != page.shape or series.shape[0] > len(file.pages):
        raise DataError(f"is a truncated or corrupt TIFF file: it lacks pages for its shape of {series.shape}")
    return int(series.shape[0])


def _orientation(page: Any) -> int:
    orientation = page.tags.valueof(image_codecs.ORIENTATION_TAG)
    return int(orientation) if isinstance(orientation, int) and 1 <= orientation <= 8 else 1


def _needs_codecs(page: Any) -> bool:
    """Returns whether tifffile can decode it only with imagecodecs."""
    packed = page.bitspersample not in (1, 8, 16, 32, 64)
    return packed or page.compression not in _PYTHON_CODECS or page.predictor not in (1, 2)


def _suits_pillow(page: Any) -> bool:
    """Returns whether to use Pillow, which is exact for up to 8 bits unless alpha is premultiplied."""
    model, alpha = _meaning(page)
    if page.dtype.kind not in "bu" or page.bitspersample > 8 or _PREMULTIPLIED_ALPHA in page.extrasamples:
        return False
    if page.samplesperpixel != COLOR_BANDS[model] + (alpha is not None):
        return False
    has_mode = alpha is None or (page.planarconfig == 1 and page.photometric in (_GREY, _RGB, _PALETTE))
    has_codec = page.compression in _PYTHON_CODECS + _LIBTIFF_CODECS
    return has_mode and has_codec and (_needs_codecs(page) or page.photometric in (_YCBCR, _LAB))


def _suits_opencv(page: Any) -> bool:
    """Returns whether to use OpenCV, which is exact for interleaved 16 bits or more, and premultiplied strips."""
    layout = (page.photometric, page.samplesperpixel) in ((_WHITE_IS_ZERO, 1), (_GREY, 1), (_RGB, 3), (_RGB, 4))
    interleaved = page.planarconfig == 1 or page.samplesperpixel == 1
    if page.dtype == np.uint8:
        exact = _PREMULTIPLIED_ALPHA in page.extrasamples and not page.is_tiled
    else:
        exact = page.dtype in (np.uint16, np.int16, np.int32, np.float32, np.float64)
    compressed = page.compression == _LZW or (page.compression in _DEFLATE and page.predictor == _FLOAT_PREDICTOR)
    return layout and interleaved and exact and page.bitspersample == 8 * page.dtype.itemsize and compressed


def _as_stored(samples: Samples, page: Any) -> Samples:
    """Undoes what Pillow does to grey levels, since a mask needs the stored numbers."""
    if samples.model != "grey" or samples.alpha is not None:
        return samples
    model, largest = _MODELS[page.photometric], 2**page.bitspersample - 1
    values = 255 - samples.values if model == "white_is_zero" else samples.values
    return dataclasses.replace(samples, values=values // (255 // largest), model=model, largest=largest)


def _decode(file: Any, pages: int) -> np.ndarray:
    page = file.pages.first
    if _needs_codecs(page):
        compression = getattr(page.compression, "name", None)
        if compression is None:
            raise DataError(f"is a corrupt TIFF file: there is no compression number {page.compression}")
        kind = f"{page.samplesperpixel} band(s) of {page.bitspersample} bits and the compression {compression}"
        extra("imagecodecs", "images", f"reading a TIFF with {kind}")
    if pages > 1:
        values = np.moveaxis(file.series[0].asarray(maxworkers=1), 0, -1)
    else:
        planes = page.asarray(squeeze=False, maxworkers=1)[:, 0]  # (planes, H, W, samples in each)
        values = np.moveaxis(planes, 0, -1).reshape(page.imagelength, page.imagewidth, -1)
    return image_codecs.upright(values.astype(np.uint8) if values.dtype == bool else values, _orientation(page))


def _palette(colormap: np.ndarray) -> np.ndarray:
    """Converts a palette to uint8. It should have 16 bits, of which the high byte is taken, but some have 8."""
    return (colormap >> 8 if colormap.max() > 255 else colormap).T.astype(np.uint8)
