"""Packs any source as an LMDB, a shard or tar files, checking, resizing and averaging its images on the way."""

import dataclasses
import logging
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from flowlayers.checks import one_of
from flowlayers.data import Source, Tar, write_lmdb, write_shard, write_tar
from flowlayers.data.source import PLAIN_ORDER, evenly_spaced
from flowlayers.data.storage import PathLike
from flowlayers.data.tar import in_packing_order
from flowlayers.data.writing import Contents
from flowlayers.errors import DataError, SettingError
from flowlayers.files import refuse_existing, replacing
from flowlayers.parsers import Image, Map
from flowlayers.parsers.decoding import check_file
from flowlayers.stream.interfaces import first_record, reader_of
from flowlayers.wire.binary import mean_bytes
from flowlayers.wire.images import image_format

FORMATS = ("lmdb", "shard", "tar")
ENCODINGS = ("keep", "raw", "jpg", "png")
_JPEG_QUALITY = 95
_SAMPLED = 16
_log = logging.getLogger("flowlayers")


@dataclass(frozen=True)
class Packed:
    """How many records were written, and what was wrong with each one that was left out."""

    records: int
    skipped: list[str]


def pack(
    source: Source,
    out: PathLike,
    *,
    format: str | None = None,
    resize: int | tuple[int, int] | None = None,
    encoding: str = "keep",
    color: str | None = None,
    mean_file: PathLike | None = None,
    shard_size: int | None = None,
    append: bool = False,
    overwrite: bool = False,
    progress: Callable[[int], object] = lambda records: None,
) -> Packed:
    """Writes each record of `source` once, in its `shuffle` order and within its `max_bad_records`, and an index.

    format: by default "tar" for a path that ends in .tar or with a `shard_size`, "shard" to append, or else "lmdb".
    resize: the shorter side, or (height, width). Shrinking is antialiased.
    encoding: "keep" leaves files as files, untouched unless they must change, and raw images raw.
    color: "grey"; or "bgr", to store raw images in Caffe's order.
    mean_file: where to write the mean image, in the stored colour order, as a .binaryproto or a .npy.
    """
    if not format and (shard_size is not None or os.fspath(out).endswith(".tar")):
        format = "tar"
    format = format or ("shard" if append else "lmdb")
    one_of("format", format, FORMATS)
    one_of("encoding", encoding, ENCODINGS)
    one_of("color", color, (None, "grey", "bgr"))
    if (append and format != "shard") or (shard_size is not None and format != "tar"):
        raise SettingError("only a shard can be appended to, and only tar files have a shard size")
    if mean_file is not None:
        refuse_existing(Path(mean_file), overwrite)
        if append:
            raise SettingError("a mean file would cover only the appended records; pack the whole shard to get one")

    needs_label = format != "tar" and _has_labels(source)
    if isinstance(source, Tar):
        if format != "tar" and not needs_label:
            _log.warning(f"{source!r} has neither label members nor class folders, so every record gets label 0")
        source = in_packing_order(source)
    parser = Image(resize=resize, antialias=True, color="grey" if color == "grey" else None)
    to_bytes = dataclasses.replace(parser, dtype="uint8")
    convert = _Converter(parser, to_bytes, encoding, mean_file is not None, needs_label)
    settings = PLAIN_ORDER | {"shuffle": source.settings.shuffle, "batch_size": 16, "rank": 0, "world_size": 1}
    mean = _Mean()
    with (source.with_settings(**settings) | Map(convert)).run() as batches:

        def named_records() -> Iterator[tuple[str, Mapping[str, Any]]]:
            for batch in batches:
                for row, (record, pixels) in enumerate(batch["packed"]):
                    if mean_file is not None:
                        mean.add(pixels, batch.describe(row))
                    yield source.key(int(batch.records[row])), record
                progress(len(batch.records))

        first = first_record(source).get("image")
        is_rgb = source.color_order is not None or isinstance(first, bytes)
        contents = Contents(named_records(), source.classes, is_rgb, is_indexed=True)
        order = "bgr" if color == "bgr" else None
        if order and not contents.rgb:
            raise SettingError(f"{source!r}: BGR was asked for, but its own colour order is not known; state that")
        if format == "tar":
            count = write_tar(out, contents, shard_size=shard_size, color_order=order, overwrite=overwrite)
        elif format == "shard":
            count = write_shard(out, contents, color_order=order, append=append, overwrite=overwrite)
        else:
            count = write_lmdb(out, contents, color_order=order, overwrite=overwrite)
    if mean_file is not None:
        mean.write(Path(mean_file), reverse=order == "bgr")
    return Packed(count, batches.bad_records)


def _has_labels(source: Source) -> bool:
    """Whether any of some evenly spaced records has a label."""
    rows = reader_of(source).read(np.array(evenly_spaced(len(source), _SAMPLED)))
    return any("label" in rows.record(row) for row in range(rows.count) if row not in rows.bad)


@dataclass(frozen=True)
class _Converter:
    """Gives the record to store, and its pixels if wanted. Every file is decoded, so that no bad one gets in."""

    to_floats: Image
    to_bytes: Image
    encoding: str
    wants_pixels: bool
    needs_label: bool

    def __call__(self, record: dict[str, Any]) -> dict[str, Any]:
        if self.needs_label and "label" not in record:
            raise DataError("has no label, though other records have, and this format would give it label 0")
        image: Any = record.get("image")
        pixels, encoding = image, self.encoding
        changes = self.to_bytes.resize is not None or self.to_bytes.color is not None
        if isinstance(image, bytes) and encoding == "keep" and not (changes or self.wants_pixels):
            check_file(image, Image.max_pixels)  # it is stored untouched, so the range of its values does not matter
        elif isinstance(image, bytes) or changes or encoding in ("jpg", "png"):
            is_bytes = isinstance(image, bytes) or np.asarray(image).dtype == np.uint8
            pixels = (self.to_bytes if is_bytes else self.to_floats).apply(image)
            if encoding == "keep" and changes:
                encoding = "raw"
                if isinstance(image, bytes):
                    encoding = "jpg" if image_format(image) == "jpg" else "png"
            if encoding != "keep":
                record = record | {"image": pixels if encoding == "raw" else _encode(pixels, encoding)}
        return {"packed": (record, pixels if self.wants_pixels else None)}


def _encode(pixels: np.ndarray, suffix: str) -> bytes:
    if pixels.dtype != np.uint8 or len(pixels) not in (1, 3):
        raise DataError(f"is {pixels.dtype} with {len(pixels)} channels, but a {suffix} takes uint8 with 1 or 3")
    options = [cv2.IMWRITE_JPEG_QUALITY, _JPEG_QUALITY] if suffix == "jpg" else []
    done, data = cv2.imencode(f".{suffix}", np.ascontiguousarray(pixels[::-1].transpose(1, 2, 0)), options)
    if not done:
        raise DataError(f"is {pixels.shape}, which a {suffix} cannot hold")
    return data.tobytes()


class _Mean:
    def __init__(self) -> None:
        self._sum, self._count = np.zeros(0), 0

    def add(self, pixels: np.ndarray | None, place: str) -> None:
        if np.ndim(pixels) not in (2, 3):  # type: ignore[arg-type]
            raise DataError(f"{place} has no image to take the mean of")
        values = np.array(pixels, np.float64, ndmin=3)
        if self._count and values.shape != self._sum.shape:
            raise DataError(
                f"{place} is {values.shape}, not {self._sum.shape}; a mean needs one size, so resize to HxW"
            )
        self._sum, self._count = (self._sum + values if self._count else values), self._count + 1

    def write(self, path: Path, reverse: bool) -> None:
        mean = (self._sum / self._count).astype(np.float32)[:: -1 if reverse else 1]
        with replacing(path, DataError) as draft, open(draft, "wb") as file:
            if path.suffix == ".npy":
                np.save(file, mean)
            else:
                file.write(mean_bytes(mean))
