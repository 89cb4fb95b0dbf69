"""Caffe's data messages."""

from typing import Any

from flowlayers.wire.schema import Field, build_messages

_OLD_AXES = ("num", "channels", "height", "width")
DIMENSIONS = [Field("dim", 1, "int64", repeated=True, packed=True)]
BLOB_SHAPE = [
    *(Field(axis, number, "int32") for number, axis in enumerate(_OLD_AXES, 1)),
    Field("shape", 7, "BlobShape"),
]

_MESSAGES = build_messages(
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
        "BlobShape": DIMENSIONS,
        "BlobProto": [
            *BLOB_SHAPE,
            Field("data", 5, "float", repeated=True, packed=True),
            Field("diff", 6, "float", repeated=True, packed=True),
            Field("double_data", 8, "double", repeated=True, packed=True),
            Field("double_diff", 9, "double", repeated=True, packed=True),
        ],
    },
)
Datum = _MESSAGES["Datum"]
BlobProto = _MESSAGES["BlobProto"]


def shape_of(blob: Any) -> tuple[int, ...]:
    """A blob's shape, which old files give as four named axes."""
    is_old = any(map(blob.HasField, _OLD_AXES))
    return tuple(getattr(blob, axis) for axis in _OLD_AXES) if is_old else tuple(blob.shape.dim)
