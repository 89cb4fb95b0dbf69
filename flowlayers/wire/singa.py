"""SINGA's data messages."""

from flowlayers.wire.schema import Field, build_messages

_MESSAGES = build_messages(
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
Record = _MESSAGES["Record"]
SingleLabelImageRecord = _MESSAGES["SingleLabelImageRecord"]
