"""The binary files of weights: Caffe's .caffemodel and SINGA's checkpoint.

A blob's packed floats are declared as the bytes that they are on the wire, so that NumPy takes them in one piece.
Floats that were written one by one do not match that, and are found by parsing the blob again.
"""

import math
from typing import Any

import numpy as np

from flowlayers.errors import ModelFileError
from flowlayers.wire.caffe import BLOB_SHAPE, DIMENSIONS
from flowlayers.wire.schema import Field, build_messages

_MESSAGES = build_messages(
    "weights",
    {
        "BlobShape": DIMENSIONS,
        "CaffeBlob": [
            *BLOB_SHAPE,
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

CaffeModel = _MESSAGES["CaffeModel"]
Checkpoint = _MESSAGES["Checkpoint"]


def shaped(blob: Any, shape: tuple[int, ...], place: str) -> np.ndarray:
    """The values of a blob of either kind, which came from `place`."""
    try:
        values = floats(blob)
    except ValueError:
        raise ModelFileError(f"{place}: is damaged: its data ends in the middle of a number") from None
    if len(shape) > _MOST_AXES or values.size != math.prod(shape) or not all(0 <= size < 2**31 for size in shape):
        raise ModelFileError(f"{place}: is truncated or damaged: a blob of shape {shape} holds {values.size} values")
    return values.reshape(shape) if values.size else values


def floats(blob: Any) -> np.ndarray:
    """The same, flat and unchecked."""
    if getattr(blob, "double_data", None):
        return np.array(blob.double_data, np.float32)
    if blob.data:
        return np.frombuffer(b"".join(blob.data), "<f4")
    loose = _MESSAGES[blob.DESCRIPTOR.name.replace("Blob", "Floats")]
    return np.array(loose.FromString(blob.SerializeToString()).data, np.float32)


def packed(values: np.ndarray) -> list[bytes]:
    """What a blob's `data` is set to."""
    return [values.astype("<f4").tobytes()]
