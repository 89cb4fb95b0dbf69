"""Caffe's data messages."""

from flowlayers.wire.schema import Field, build_messages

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
        "BlobShape": [Field("dim", 1, "int64", repeated=True, packed=True)],
        "BlobProto": [
            Field("num", 1, "int32"),
            Field("channels", 2, "int32"),
            Field("height", 3, "int32"),
            Field("width", 4, "int32"),
            Field("data", 5, "float", repeated=True, packed=True),
            Field("diff", 6, "float", repeated=True, packed=True),
            Field("shape", 7, "BlobShape"),
            Field("double_data", 8, "double", repeated=True, packed=True),
            Field("double_diff", 9, "double", repeated=True, packed=True),
        ],
    },
)
Datum = _MESSAGES["Datum"]
BlobProto = _MESSAGES["BlobProto"]
