"""The records that a writer is given, and the keys that they get."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from flowlayers.data.about import About
from flowlayers.data.source import Source
from flowlayers.errors import DataError
from flowlayers.wire.images import from_pillow, in_plain_colors, reversed_colors

T = TypeVar("T")
_KEY_BYTES = 511  # LMDB's limit


@dataclass
class Contents:
    """Records to write, each with its name in the data that it came from, and what is known about them."""

    named_records: Iterable[tuple[str, Mapping[str, Any]]]
    classes: Sequence[str] | None = None
    rgb: bool = False
    """Whether raw colour images are known to be RGB."""

    @classmethod
    def of(cls, records: "Writable") -> "Contents":
        """The contents of a source, or of any iterable of records."""
        if isinstance(records, Contents):
            return records
        if not isinstance(records, Source):
            return cls(("", record) for record in records)
        if records.damage:
            raise DataError(records.damage[0])
        names = map(records.key, range(len(records)))
        return cls(zip(names, records, strict=True), records.classes, records.color_order is not None)

    def about(self, color_order: str | None) -> About:
        """The note to store, if raw images are stored in `color_order`."""
        return About(self.classes, color_order or ("rgb" if self.rgb else None))

    def encoded(
        self, encode: Callable[[Mapping[str, Any]], T], color_order: str | None, first: int = 0
    ) -> Iterator[tuple[bytes, T]]:
        """Keys in Caffe's style, which sort in this order, and what `encode` makes of each record."""
        number = first
        for name, record in self.named_records:
            key = f"{number:08d}" if number < 10**8 else f"x{number:015d}"
            key += f"_{name}" if name and not name.isdecimal() else ""
            try:
                if not isinstance(record, Mapping) or not record:
                    raise DataError(f"must be a dict of one or more fields, but is {record!r:.60}")
                if "image" in record:
                    record = {**record, "image": in_plain_colors(record["image"])}
                record = {field: from_pillow(value) for field, value in record.items()}
                if color_order == "bgr" and "image" in record:
                    record["image"] = reversed_colors(record["image"])
                value = encode(record)
            except DataError as error:
                raise DataError(f"record {name or number - first} {error}") from error
            yield key.encode(errors="replace")[:_KEY_BYTES], value
            number += 1
        if number == first:
            raise DataError("there are no records to write")


Writable = Source | Contents | Iterable[Mapping[str, Any]]
