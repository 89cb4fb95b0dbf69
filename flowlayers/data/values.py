"""Decodes and encodes the values in an LMDB or a shard: Caffe Datums, SINGA Records or image files."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from numba import njit, types

from flowlayers.errors import DataError
from flowlayers.stream.rows import Record, Rows, class_number
from flowlayers.stream.worker import check_stopped
from flowlayers.wire.binary import Datum, SingaRecord, SingleLabelImageRecord
from flowlayers.wire.images import image_format

Decoder = Callable[[bytes], Mapping[str, Any]]

_memmove = types.ExternalFunction("memmove", types.uintp(types.uintp, types.uintp, types.uintp))

# A tag is the field's number times 8, plus 0 for a varint or 2 for bytes.
_CHANNELS, _HEIGHT, _WIDTH, _DATA, _LABEL, _ENCODED = 1 * 8, 2 * 8, 3 * 8, 4 * 8 + 2, 5 * 8, 7 * 8
_IMAGE = 5 * 8 + 2
_SHAPE, _IMAGE_LABEL, _PIXEL = 1 * 8, 2 * 8, 3 * 8 + 2


@dataclass(frozen=True)
class PackedBytes:
    """Byte strings in one buffer: string i is `data[starts[i]:ends[i]]`."""

    data: np.ndarray
    starts: np.ndarray
    ends: np.ndarray

    def __iter__(self) -> Iterator[bytes]:
        memory = self.data.data
        return (bytes(memory[start:end]) for start, end in zip(self.starts.tolist(), self.ends.tolist(), strict=True))


def decode_values(values: PackedBytes, decoder: Decoder | None) -> Rows:
    """Decodes `values` into rows. Raw images of one shape take one kernel call, and the rest use protobuf."""
    if decoder is None and (raw := unpack_raw(values.data, values.starts, values.ends)):
        return Rows(len(values.starts), {"image": raw[0], "label": raw[1]})
    records: list[Mapping[str, Any] | str] = []
    for value in values:
        check_stopped()
        try:
            record = (decoder or decode_value)(value) if value else "is empty"
        except DataError as error:
            record = str(error)
        except Exception as error:  # the user's decoder met bytes that it cannot read
            record = f"made the decoder raise {error!r}"
        if not isinstance(record, Mapping | str):
            record = f"became a {type(record).__name__} in the decoder, which must return a dict of fields"
        records.append(record)
    return Rows.from_records(records)


def decode_value(value: bytes) -> Record:
    """Returns the fields of one value. "image" is an array in the stored shape, or the bytes of an image file."""
    if image_format(value):
        return {"image": value}
    try:
        datum = Datum.FromString(value)
        if datum.encoded and datum.data:
            return {"image": datum.data, "label": datum.label}
        if datum.data or datum.float_data:
            return _with_pixels(datum.data, datum.float_data, (datum.channels, datum.height, datum.width), datum.label)
        image = SingaRecord.FromString(value).image
        if image.pixel or image.data:
            return _with_pixels(image.pixel, image.data, tuple(image.shape), image.label)
    except DecodeError:
        pass
    raise DataError(
        f"is not a Caffe Datum, a SINGA Record or an image file: its {len(value)} bytes start with {value[:12]!r};"
        " for another format give decoder=, and to leave such keys out give key_filter="
    )


def _with_pixels(data: bytes, floats: Any, shape: tuple[int, ...], label: int) -> Record:
    pixels = np.frombuffer(data, np.uint8) if data else np.array(floats, np.float32)
    if shape and min(shape) > 0 and math.prod(shape) == pixels.size:
        return {"image": pixels.reshape(shape), "label": label}
    if image_format(data):
        return {"image": data, "label": label}
    raise DataError(f"says that its shape is {shape}, but holds {pixels.size} values")


def encode_datum(record: Mapping[str, Any]) -> bytes:
    """Returns a record as a Caffe Datum: encoded if its image is a file's bytes, raw if uint8, and float otherwise."""
    image, label = _image_and_label(record)
    datum = Datum(label=label)
    if isinstance(image, bytes):
        datum.data, datum.encoded = image, True
        return bytes(datum.SerializeToString())
    shape = (len(image), 1, 1) if image.ndim == 1 else (1, *image.shape)[-3:]
    datum.channels, datum.height, datum.width = shape
    if image.dtype == np.uint8:
        datum.data = image.tobytes()
    else:
        datum.float_data.extend(image.ravel().tolist())
    return bytes(datum.SerializeToString())


def encode_record(record: Mapping[str, Any]) -> bytes:
    """Encodes a SINGA Record. An image file is stored as it is, with no shape, which SINGA itself cannot read."""
    image, label = _image_and_label(record)
    message = SingleLabelImageRecord(label=label)
    if isinstance(image, bytes):
        message.pixel = image
    elif image.dtype == np.uint8:
        message.shape[:], message.pixel = image.shape, image.tobytes()
    else:
        message.shape[:], message.data[:] = image.shape, image.ravel().tolist()
    return bytes(SingaRecord(type=0, image=message).SerializeToString())


def _image_and_label(record: Mapping[str, Any]) -> tuple[bytes | np.ndarray, int | None]:
    if "image" not in record or record.keys() - {"image", "label"}:
        raise DataError(f"has the fields {list(record)}, but this format holds an image and a label; write a tar")
    label = class_number(record.get("label"))
    if "label" in record and (label is None or not -(2**31) <= label < 2**31):
        raise DataError(f"has the label {record['label']!r}, but this format holds a 32-bit whole number; write a tar")
    image = record["image"]
    if isinstance(image, bytes):
        if not image_format(image):
            raise DataError(f"is not an image file: its {len(image)} bytes start with {image[:12]!r}")
        return image, label
    image = np.asarray(image)
    if not 1 <= image.ndim <= 3 or image.size == 0 or image.dtype.kind not in "buif":
        raise DataError(f"needs an image of numbers, (C, H, W) or (H, W), but has {image.dtype} {image.shape}")
    return image, label


def unpack_raw(data: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    """Returns (images, labels) in one kernel call if all values are raw uint8 images of one shape, or else None.

    The images are moved within `data`, which they then use as their memory. This fast path accepts only what Caffe's
    and SINGA's tools write, and leaves anything unusual to protobuf.
    """
    shape, labels = np.zeros(3, np.int64), np.empty(len(starts), np.int64)
    size = _unpack(data, starts, ends, shape, labels)
    if size == 0:
        return None
    return data[: size * len(starts)].reshape(len(starts), *(side for side in shape.tolist() if side)), labels


@njit(cache=True, inline="always")
def _varint(data: np.ndarray, at: int, end: int) -> tuple[int, int]:
    """Reads a varint below 2**28, and returns it with the next position. For any other, that is past `end`."""
    value = 0
    for step in range(min(4, end - at)):
        value |= np.int64(data[at + step] & 127) << (7 * step)  # type: ignore[assignment]
        if data[at + step] < 128:
            return value, at + step + 1
    return 0, end + 1


@njit(cache=True)
def _scan(data: np.ndarray, at: int, end: int, shape: np.ndarray) -> tuple[int, int]:
    """Fills `shape`, with 0 for a missing third side. Returns where the pixels start, or -1, and the label."""
    shape[:] = 0
    start, size, label, sides, is_record = -1, 0, 0, 0, False
    while at < end:
        tag = data[at]
        value, at = _varint(data, at + 1, end)
        if tag == (_PIXEL if is_record else _DATA):
            start, size, at = at, value, at + value
        elif tag == (_IMAGE_LABEL if is_record else _LABEL):
            label = value
        elif is_record and tag == _SHAPE and sides < 3 and value > 0:
            shape[sides], sides = value, sides + 1
        elif not is_record and tag in (_CHANNELS, _HEIGHT, _WIDTH):
            shape[tag // 8 - 1] = value
        elif not is_record and tag == _IMAGE and at + value == end and start < 0 and label == 0 and not shape.any():
            is_record = True  # the Record's own type field, which is 0, was read as a Datum's channels
        elif is_record or tag != _ENCODED or value != 0:
            return -1, 0
    depth = 1 if is_record and sides == 2 else shape[2]
    whole = at == end and size > 0 and float(shape[0]) * shape[1] * depth == size
    return (start if whole else -1), label


@njit(cache=True, nogil=True)
def _unpack(data: np.ndarray, starts: np.ndarray, ends: np.ndarray, shape: np.ndarray, labels: np.ndarray) -> int:
    """Moves the images to the front of `data` and returns the bytes in one; or returns 0, with `data` untouched."""
    own, firsts = np.zeros(3, np.int64), np.empty(len(starts), np.int64)
    for row in range(len(starts)):
        firsts[row], labels[row] = _scan(data, starts[row], ends[row], own)
        for side in range(3):
            if row == 0:
                shape[side] = own[side]
            if firsts[row] < 0 or own[side] != shape[side]:
                return 0
    size, address = shape[0] * shape[1] * max(shape[2], 1), np.uintp(data.ctypes.data)
    for row in range(len(starts)):
        _memmove(address + np.uintp(row * size), address + np.uintp(firsts[row]), np.uintp(size))
    return size
