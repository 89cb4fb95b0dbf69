"""The values in an LMDB or a shard: Caffe Datums, SINGA Records or image files, told apart one by one."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from flowlayers.data.raw_values import unpack_raw
from flowlayers.errors import DataError
from flowlayers.stream.rows import Record, Rows
from flowlayers.stream.worker import check_stopped
from flowlayers.wire import caffe, singa
from flowlayers.wire.images import image_format
from flowlayers.wire.labels import class_number

Decoder = Callable[[bytes], Mapping[str, Any]]


@dataclass(frozen=True)
class Values:
    """Byte strings end to end: number i is `data[starts[i]:ends[i]]`."""

    data: np.ndarray
    starts: np.ndarray
    ends: np.ndarray

    def __iter__(self) -> Iterator[bytes]:
        memory = self.data.data
        return (bytes(memory[start:end]) for start, end in zip(self.starts.tolist(), self.ends.tolist(), strict=True))


def decode_values(values: Values, decoder: Decoder | None) -> Rows:
    """Rows from `values`. Raw images of one shape take one kernel call; anything else goes through protobuf."""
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
    """The fields of one value. "image" is an array in the stored shape, or the bytes of an image file."""
    if image_format(value):
        return {"image": value}
    try:
        datum = caffe.Datum.FromString(value)
        if datum.encoded and datum.data:
            return {"image": datum.data, "label": datum.label}
        if datum.data or datum.float_data:
            return _with_pixels(datum.data, datum.float_data, (datum.channels, datum.height, datum.width), datum.label)
        image = singa.Record.FromString(value).image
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
    """A record as a Caffe Datum: encoded if its image is a file's bytes, raw if uint8, and float otherwise."""
    image, label = _image_and_label(record)
    datum = caffe.Datum(label=label)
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
    """A record as a SINGA Record. An image file goes in as it is, with no shape, which SINGA itself cannot read."""
    image, label = _image_and_label(record)
    message = singa.SingleLabelImageRecord(label=label)
    if isinstance(image, bytes):
        message.pixel = image
    elif image.dtype == np.uint8:
        message.shape[:], message.pixel = image.shape, image.tobytes()
    else:
        message.shape[:], message.data[:] = image.shape, image.ravel().tolist()
    return bytes(singa.Record(type=0, image=message).SerializeToString())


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
