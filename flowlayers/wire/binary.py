"""Caffe's and SINGA's binary protobuf files: data records, weights and mean images."""

import io
import math
import os
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from flowlayers.errors import DataError, ModelFileError
from flowlayers.wire.schema import Field, build_messages

_OLD_AXES = ("num", "channels", "height", "width")
_DIMENSIONS = [Field("dim", 1, "int64", repeated=True, packed=True)]
_BLOB_SHAPE = [
    *(Field(axis, number, "int32") for number, axis in enumerate(_OLD_AXES, 1)),
    Field("shape", 7, "BlobShape"),
]

_CAFFE = build_messages(
    "caffe",
    {
        "Datum": [
            Field("channels", 1, "int32"),
            Field("height", 2, "int32"),
            Field("width", 3, "int32"),
            Field("data", 4, "bytes"),
            Field("label", 5, "int32"),
            Field("float_data", 6, "float", repeated=True),
            Field("encoded", 7, "bool"),
        ],
        "BlobShape": _DIMENSIONS,
        "BlobProto": [
            *_BLOB_SHAPE,
            Field("data", 5, "float", repeated=True, packed=True),
            Field("diff", 6, "float", repeated=True, packed=True),
            Field("double_data", 8, "double", repeated=True, packed=True),
            Field("double_diff", 9, "double", repeated=True, packed=True),
        ],
    },
)
Datum = _CAFFE["Datum"]
BlobProto = _CAFFE["BlobProto"]

_SINGA = build_messages(
    "singa",
    {
        "SingleLabelImageRecord": [
            Field("shape", 1, "int32", repeated=True),
            Field("label", 2, "int32"),
            Field("pixel", 3, "bytes"),
            Field("data", 4, "float", repeated=True, packed=True),
        ],
        "Record": [
            Field("type", 1, "int32"),
            Field("user_type", 2, "string"),
            Field("image", 5, "SingleLabelImageRecord"),
        ],
    },
)
SingaRecord = _SINGA["Record"]
SingleLabelImageRecord = _SINGA["SingleLabelImageRecord"]

# A blob's packed floats are declared as the bytes that they are on the wire, so that NumPy takes them in one piece.
# Floats that were written one by one do not match that declaration, and are found by parsing the blob again.
_WEIGHTS = build_messages(
    "weights",
    {
        "BlobShape": _DIMENSIONS,
        "CaffeBlob": [
            *_BLOB_SHAPE,
            Field("data", 5, "bytes", repeated=True),
            Field("double_data", 8, "double", repeated=True, packed=True),
        ],
        "Layer": [Field("name", 1, "string"), Field("type", 2, "string"), Field("blobs", 7, "CaffeBlob", True)],
        "V0Layer": [Field("name", 1, "string"), Field("blobs", 50, "CaffeBlob", True)],
        "V1Layer": [Field("layer", 1, "V0Layer"), Field("name", 4, "string"), Field("blobs", 6, "CaffeBlob", True)],
        "CaffeModel": [
            Field("name", 1, "string"),
            Field("layers", 2, "V1Layer", True),
            Field("layer", 100, "Layer", True),
        ],
        "SolverState": [
            Field("iter", 1, "int32"),
            Field("learned_net", 2, "bytes"),
            Field("history", 3, "CaffeBlob", True),
        ],
        "SingaBlob": [Field("shape", 1, "int32", repeated=True), Field("data", 2, "bytes", repeated=True)],
        "Checkpoint": [
            Field("id", 2, "int32", repeated=True),
            Field("version", 3, "int32", repeated=True),
            Field("name", 4, "string", repeated=True),
            Field("blob", 5, "SingaBlob", repeated=True),
        ],
        "CaffeFloats": [Field("data", 5, "float", repeated=True)],
        "SingaFloats": [Field("data", 2, "float", repeated=True)],
    },
)
_MOST_AXES = 32

CaffeModel = _WEIGHTS["CaffeModel"]
CaffeSolverState = _WEIGHTS["SolverState"]
Checkpoint = _WEIGHTS["Checkpoint"]


def shape_of(blob: Any) -> tuple[int, ...]:
    """Returns a blob's shape, which old files give as four named axes."""
    is_old = any(map(blob.HasField, _OLD_AXES))
    return tuple(getattr(blob, axis) for axis in _OLD_AXES) if is_old else tuple(blob.shape.dim)


def shaped(blob: Any, shape: tuple[int, ...], place: str) -> np.ndarray:
    """Returns the values of a Caffe or SINGA blob in `shape`. Errors name the file `place`."""
    try:
        values = floats(blob)
    except ValueError:
        raise ModelFileError(f"{place}: is damaged: its data ends in the middle of a number") from None
    if len(shape) > _MOST_AXES or values.size != math.prod(shape) or not all(0 <= size < 2**31 for size in shape):
        raise ModelFileError(f"{place}: is truncated or damaged: a blob of shape {shape} holds {values.size} values")
    return values.reshape(shape) if values.size else values


def floats(blob: Any) -> np.ndarray:
    """Returns the values of a Caffe or SINGA blob, flat and unchecked."""
    if getattr(blob, "double_data", None):
        return np.array(blob.double_data, np.float32)
    if blob.data:
        return np.frombuffer(b"".join(blob.data), "<f4")
    loose = _WEIGHTS[blob.DESCRIPTOR.name.replace("Blob", "Floats")]
    return np.array(loose.FromString(blob.SerializeToString()).data, np.float32)


def packed(values: np.ndarray) -> list[bytes]:
    """Returns `values` in the form that a blob's `data` field takes."""
    return [values.astype("<f4").tobytes()]


def read_mean(path: str | os.PathLike[str]) -> np.ndarray:
    """Returns the float32 (C, H, W) mean in a file."""
    try:
        return _parse_mean(Path(path).read_bytes())
    except (OSError, ValueError, MemoryError) as error:
        raise DataError(f"cannot read the mean file {path}: {getattr(error, 'strerror', error)}") from error


def _parse_mean(data: bytes) -> np.ndarray:
    if data.startswith(b"\x93NUMPY"):
        mean = np.load(io.BytesIO(data))
        values, shape = mean.ravel(), mean.shape
    else:
        try:
            blob = BlobProto.FromString(data)
            values = blob.double_data or blob.data
            shape = shape_of(blob)
            if not values:
                image = SingleLabelImageRecord.FromString(data)
                values, shape = image.data, tuple(image.shape)
        except DecodeError:
            raise ValueError("it is not a Caffe blob, a SINGA image record or a .npy file") from None
    if len(shape) < 2 or min(shape) < 1 or math.prod(shape[-3:]) != len(values):
        raise ValueError(f"it holds {len(values)} values of shape {shape}, not one image")
    mean = np.array(values, np.float32).reshape(-1, *shape[-2:])
    if not np.isfinite(mean).all():
        raise ValueError("it holds NaN or infinity")
    return mean


def mean_bytes(mean: np.ndarray) -> bytes:
    """Returns a (C, H, W) mean as Caffe's .binaryproto."""
    channels, height, width = mean.shape
    blob = BlobProto(num=1, channels=channels, height=height, width=width, data=mean.ravel().tolist())
    return bytes(blob.SerializeToString())
