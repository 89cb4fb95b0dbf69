"""Reads and writes `flowlayers.index`, the index that is stored beside data files. docs/formats.md has its layout.

A short table of contents gives each data file's number of records, which is all that the order of a stream needs. The
keys, places and checksums of a file's records are a part of their own, which is fetched when one of them is read.
"""

import dataclasses
import json
import shutil
import struct
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import IO, Any

import numpy as np

from flowlayers.data.index import FIELD, LENGTH, OFFSET
from flowlayers.data.storage import File
from flowlayers.errors import DataError

VERSION = 1
_MAGIC = b"flowlayers index"
_HEADER = struct.Struct("<16sIIQ")  # the magic, the version, and the CRC-32 and the length of the contents
_LONGEST_HEAD, _TAIL = 1 << 17, 1 << 10
_LONGEST_CONTENTS = 1 << 30
ADVICE = "make the index again with `flowlayers index`"


class LaterVersionError(DataError):
    """An index that a later release wrote."""


@dataclass(frozen=True)
class Part:
    """The index of one data file, as arrays."""

    sizes: np.ndarray
    """(records, 2): how many of `spans`, and how many bytes of `keys`, each record has."""
    spans: np.ndarray
    """(spans, 4), with the columns of `Index.spans`. FILE is 0, and FIELD indexes the file's own list of fields."""
    checksums: np.ndarray
    keys: bytes

    def to_bytes(self) -> bytes:
        """Compresses the part. Offsets are stored as differences, which repeat."""
        offsets = np.diff(self.spans[:, OFFSET], prepend=0)
        columns = [*self.sizes.T, offsets, self.spans[:, LENGTH], self.spans[:, FIELD]]
        numbers = np.concatenate(columns).astype("<i8").tobytes()
        return zlib.compress(numbers + self.checksums.astype("<u4").tobytes() + self.keys)


@dataclass(frozen=True, slots=True)
class Entry:
    """What the table of contents says of one data file."""

    size: int
    probes: list[list[int]]
    """The offset and the length of a few stretches between its records, such as the first header."""
    probes_sum: int
    records: int
    spans: int
    key_bytes: int
    keys_sum: int
    lengths_sum: int
    checksums_sum: int
    offset: int
    """Where its part starts, counted from the first part."""
    length: int
    part_sum: int
    notes: Mapping[str, Any]
    """JSON-ready findings, such as its damage and its fields."""

    @classmethod
    def of(cls, file: File, part: Part, notes: Mapping[str, Any], parts: IO[bytes]) -> "Entry":
        """Describes `file`, and appends its part to `parts`."""
        probes, packed, offset = _choose_probes(file, part.spans), part.to_bytes(), parts.tell()
        parts.write(packed)
        counts = len(part.sizes), len(part.spans), len(part.keys)
        summed = part.keys, part.spans[:, LENGTH].astype("<i8").tobytes(), part.checksums.astype("<u4").tobytes()
        keys_sum, lengths_sum, checksums_sum = map(zlib.crc32, summed)
        place = offset, len(packed), zlib.crc32(packed)
        return cls(file.size, probes, _sum(file, probes), *counts, keys_sum, lengths_sum, checksums_sum, *place, notes)

    def describes(self, file: File) -> bool:
        """Returns whether `file` is the one that was indexed. A change inside a record is left to its checksum."""
        return file.size == self.size and _sum(file, self.probes) == self.probes_sum


def _choose_probes(file: File, spans: np.ndarray) -> list[list[int]]:
    """Chooses what precedes the first record, what follows the last, and where the closing zeros start.

    Those change when an LMDB is written to, and when a tar is added to within its padding.
    """
    first = int(spans[:, OFFSET].min(initial=file.size))
    last = int((spans[:, OFFSET] + spans[:, LENGTH]).max(initial=0))
    tail = max(last, file.size - _LONGEST_HEAD)
    zeros = tail + len(file.read(tail, _LONGEST_HEAD).rstrip(b"\0"))
    wanted = [(0, min(first, _LONGEST_HEAD)), (last, _TAIL), (zeros, _TAIL)]
    return [[start, min(length, file.size - start)] for start, length in wanted]


def _sum(file: File, probes: list[list[int]]) -> int:
    offsets, lengths = np.array(probes, np.int64).T.copy()
    data = np.empty(lengths.sum(), np.uint8)
    file.read_into(data, np.cumsum(lengths) - lengths, offsets, lengths)
    return zlib.crc32(data.data)


class IndexFile:
    """An open index. `entries` has each data file by its name."""

    def __init__(self, file: File) -> None:
        self.name, self._file = file.name, file
        header = file.read(0, _HEADER.size)
        if len(header) < _HEADER.size or not header.startswith(_MAGIC):
            raise DataError(f"{self.name} is not an index: it starts with {header[:16]!r}")
        _, version, checksum, length = _HEADER.unpack(header)
        if version != VERSION:
            raise LaterVersionError(f"{self.name} has version {version}; this flowlayers reads version {VERSION}")
        self._parts_start, packed = _HEADER.size + length, file.read(_HEADER.size, length)
        if zlib.crc32(packed) != checksum:
            raise DataError(f"{self.name} is damaged: its table of contents does not match its checksum")
        try:
            contents = json.loads(zlib.decompressobj().decompress(packed, _LONGEST_CONTENTS))
            notes = contents["notes"]
            self.entries = {name: self._entry(fields, notes) for name, fields in contents["files"].items()}
        except (zlib.error, ValueError, LookupError, TypeError, AttributeError) as error:
            raise DataError(f"{self.name} is damaged: its table of contents cannot be read ({error})") from error

    def packed_part(self, entry: Entry) -> bytes:
        """Returns a part as it is stored."""
        packed = self._file.read(self._parts_start + entry.offset, entry.length)
        if zlib.crc32(packed) != entry.part_sum:
            raise DataError(f"{self.name} is damaged: a part of it does not match its checksum; {ADVICE}")
        return packed

    def part(self, entry: Entry) -> Part:
        """Fetches and unpacks a part. Its numbers are checked, since records are read into memory by them."""
        records, numbers = entry.records, 2 * entry.records + 3 * entry.spans
        try:
            length = 8 * numbers + 4 * records + entry.key_bytes
            data = zlib.decompressobj().decompress(self.packed_part(entry), length + 1)
            columns = np.frombuffer(data, "<i8", numbers)
            sizes, (steps, lengths, fields) = (
                columns[: 2 * records].reshape(2, -1).T,
                columns[2 * records :].reshape(3, -1),
            )
            offsets = np.cumsum(steps)
            is_counted = len(data) == length and sizes.sum(axis=0).tolist() == [entry.spans, entry.key_bytes]
            is_inside = (offsets >= 0) & (lengths >= 0) & (lengths <= entry.size - offsets)
            is_named = (fields >= 0) & (fields < max(len(entry.notes["fields"]), 1))
            if not (is_counted and (sizes >= (1, 0)).all() and is_inside.all() and is_named.all()):
                raise ValueError("its records do not fit their file")
        except (zlib.error, ValueError) as error:
            raise DataError(f"{self.name} is damaged: a part of it cannot be read ({error}); {ADVICE}") from error
        spans = np.stack([np.zeros_like(offsets), offsets, lengths, fields], axis=1)
        return Part(sizes, spans, np.frombuffer(data, "<u4", records, 8 * numbers), data[length - entry.key_bytes :])

    def _entry(self, fields: dict[str, Any], notes: list[Any]) -> Entry:
        own = {name: notes[number] for name, number in fields.pop("notes").items()}
        probes = fields.pop("probes")
        numbers = [*fields.values(), *(number for probe in probes for number in probe)]
        if set(map(type, numbers)) != {int} or min(numbers) < 0 or not own.keys() >= _NOTES:
            raise ValueError("an entry is incomplete")
        entry = Entry(probes=probes, notes=own, **fields)
        if not probes or any(offset + length > entry.size for offset, length in probes):
            raise ValueError("a probe lies outside its file")
        if (
            not entry.records <= entry.spans <= entry.size
            or self._parts_start + entry.offset + entry.length > self._file.size
        ):
            raise ValueError("it is truncated")
        return entry


_NOTES = {"kinds", "fields", "damage", "warnings"}


def write_index_file(out: IO[bytes], entries: Mapping[str, Entry], parts: IO[bytes]) -> None:
    """Writes an index. A note that many files share, such as their classes, is stored once."""
    notes: dict[str, int] = {}
    files = {}
    for name, entry in entries.items():
        numbers = {key: notes.setdefault(json.dumps(note), len(notes)) for key, note in entry.notes.items()}
        files[name] = {field.name: getattr(entry, field.name) for field in dataclasses.fields(entry)}
        files[name]["notes"] = numbers
    packed = zlib.compress(json.dumps({"files": files, "notes": list(map(json.loads, notes))}).encode())
    out.write(_HEADER.pack(_MAGIC, VERSION, zlib.crc32(packed), len(packed)) + packed)
    parts.seek(0)
    shutil.copyfileobj(parts, out)
