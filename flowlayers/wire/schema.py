"""Turns tables of fields into proto2 message classes."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

_Descriptor = descriptor_pb2.FieldDescriptorProto


class Field(NamedTuple):
    """One field. `type` is a protobuf scalar type, such as "int32", or a message or an enum of the same schema."""

    name: str
    number: int
    type: str
    repeated: bool = False
    packed: bool = False
    default: str | None = None


def build_messages(
    package: str, tables: Mapping[str, Sequence[Field]], enums: Mapping[str, Mapping[str, int]] | None = None
) -> dict[str, Any]:
    """Builds message classes by name, in a pool of their own so that they never clash with a user's `caffe_pb2`."""
    file = descriptor_pb2.FileDescriptorProto(name=f"{package}.proto", package=package, syntax="proto2")
    for name, values in (enums or {}).items():
        # Each enum is wrapped in a message, because enums in one scope may not share the name of a value.
        enum = file.message_type.add(name=name).enum_type.add(name="Value")
        for value, number in values.items():
            enum.value.add(name=value, number=number)
    for name, fields in tables.items():
        message = file.message_type.add(name=name)
        message.extension_range.add(start=1000, end=2000)  # Without one, text with an [extension] cannot be skipped.
        for field in fields:
            label = _Descriptor.LABEL_REPEATED if field.repeated else _Descriptor.LABEL_OPTIONAL
            entry = message.field.add(name=field.name, number=field.number, label=label)
            if field.type in tables:
                entry.type, entry.type_name = _Descriptor.TYPE_MESSAGE, f".{package}.{field.type}"
            elif field.type in (enums or {}):
                entry.type, entry.type_name = _Descriptor.TYPE_ENUM, f".{package}.{field.type}.Value"
            else:
                entry.type = _Descriptor.Type.Value(f"TYPE_{field.type.upper()}")
            if field.default is not None:
                entry.default_value = field.default
            if field.packed:
                entry.options.packed = True
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return {name: message_factory.GetMessageClass(pool.FindMessageTypeByName(f"{package}.{name}")) for name in tables}
