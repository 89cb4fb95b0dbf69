"""Finds the tuples of a shard, and the stretches between them that damage has made unreadable.

A shard has no checksums and no marks between its tuples, so one wrong length would hide all that follows it. A length
is therefore checked against its value's own structure, and after damage the next tuple is searched for.
"""

import re
from collections.abc import Iterator
from typing import IO, NamedTuple

from flowlayers.data.files import first_nonzero
from flowlayers.wire.images import image_format

_LENGTH_BYTES = 8
_LONGEST_KEY = 1 << 16
_LONGEST_FOUND_KEY = 1024
_HEAD_BYTES = 32
_PIECE = 1 << 16
_KEY_START = re.compile(rb"\0\0\0\0\0\0[^\0]")  # the high bytes of a key's length, then the key's first byte
_CONTROL = re.compile(rb"[\0-\x08\x0e-\x1f]")
_MESSAGE_START = re.compile(rb"[\x08\x12\x22\x2a](?!\0{7})")  # the tags that a Record or a Datum starts with


class Entry(NamedTuple):
    """A tuple, which lies from `start` to `end`. Its value lies from `offset` to `end`."""

    start: int
    key: bytes
    offset: int
    end: int


class Gap(NamedTuple):
    """Bytes that are no whole tuple. Zeros at the end of the file are `blank`: a zero length may end a shard."""

    start: int
    end: int
    blank: bool = False


def read_tuples(file: IO[bytes], size: int) -> Iterator[Entry | Gap]:
    """Entries and gaps in file order, which together cover the file's `size` bytes."""
    return _Scan(file, size).parts()


class _Scan:
    def __init__(self, file: IO[bytes], size: int) -> None:
        self._file, self._size = file, size
        self._key_length = self._value_length = 0  # those of the last sound tuple

    def parts(self) -> Iterator[Entry | Gap]:
        at, entry = 0, self._entry(0)
        while at < self._size:
            if entry is None:
                blank = first_nonzero(self._file, at) is None
                following = None if blank else self._search(at + 1, self._size)
                end = following.start if following else self._size
                yield Gap(at, end, blank)
            else:
                part, following = self._judge(entry)
                yield part
                end = part.end
            at, entry = end, following

    def _judge(self, entry: Entry) -> tuple[Entry | Gap, Entry | None]:
        """The entry, or the gap that it turns out to be; and the entry that follows, if one does."""
        if self._may_hide_tuples(entry) and (hidden := self._search(entry.start + 1, entry.end)):
            return Gap(entry.start, hidden.start), hidden
        following = self._entry(entry.end)
        is_usual = following is not None and (len(following.key) == len(entry.key) or _is_text(following.key))
        if not is_usual and first_nonzero(self._file, entry.end) is not None:
            if hidden := self._search(entry.start + 1, entry.end):
                return Gap(entry.start, hidden.start), hidden
            if following is None and (gap := self._gap_from(entry)):
                return gap, self._entry(gap.end)
        self._key_length, self._value_length = len(entry.key), entry.end - entry.offset
        return entry, following

    def _may_hide_tuples(self, entry: Entry) -> bool:
        """Whether a length may be too long, and yet end just where a later tuple starts."""
        if len(entry.key) != self._key_length and bytes(4) in entry.key:
            return True
        if entry.end - entry.offset == self._value_length:
            return False
        head = self._read(entry.offset, _HEAD_BYTES)
        if _MESSAGE_START.match(head):
            return not self._is_message(entry.offset, entry.end)
        return image_format(head) is not None

    def _gap_from(self, entry: Entry) -> Gap | None:
        """The gap that starts with `entry`, if the damage behind it may have begun within it."""
        self._key_length = self._key_length or len(entry.key)
        following = self._search(entry.end, self._size)
        gap = Gap(entry.start, following.start if following else self._size)
        behind = self._read(entry.end, 2 * _LENGTH_BYTES)
        if self._is_message(entry.offset, gap.end):  # its length is too short
            return gap
        if behind == bytes(2 * _LENGTH_BYTES) and self._read(entry.end - 1, 1) == b"\0":
            return gap
        starts_a_tuple = 0 < int.from_bytes(behind[:_LENGTH_BYTES], "little") <= _LONGEST_KEY
        has_room = following is None or gap.end - entry.end > 2 * _LENGTH_BYTES
        return None if self._is_message(entry.offset, entry.end) or (starts_a_tuple and has_room) else gap

    def _search(self, start: int, stop: int) -> Entry | None:
        """The first likely tuple that starts in a range."""
        for first in range(start, stop, _PIECE):
            piece = self._read(first, min(_PIECE, stop - first) + _LENGTH_BYTES)
            for match in _KEY_START.finditer(piece, 2):
                at = first + match.start() - 2
                key_length = int.from_bytes(piece[match.start() - 2 : match.start()], "little")
                if key_length <= _LONGEST_FOUND_KEY and (entry := self._likely_entry(at)) and self._is_confirmed(entry):
                    return entry
        return None

    def _likely_entry(self, at: int) -> Entry | None:
        """Keys and values are stored alike, so a value and the next key would also pass for a tuple."""
        entry = self._entry(at)
        if entry is None:
            return None
        length = entry.end - entry.offset
        if not _is_text(entry.key):
            return entry if len(entry.key) == self._key_length else None
        is_value_text = _is_text(self._read(entry.offset, min(length, _HEAD_BYTES)))
        return entry if len(entry.key) == self._key_length or not is_value_text or len(entry.key) < length else None

    def _is_confirmed(self, entry: Entry) -> bool:
        is_last = entry.end == self._size
        return is_last or self._is_message(entry.offset, entry.end) or self._likely_entry(entry.end) is not None

    def _entry(self, at: int) -> Entry | None:
        """The tuple at `at`, if its lengths are possible."""
        file = self._file
        file.seek(at)
        key_length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
        if not 0 < key_length <= _LONGEST_KEY:
            return None
        key, length = file.read(key_length), int.from_bytes(file.read(_LENGTH_BYTES), "little")
        offset = at + key_length + 2 * _LENGTH_BYTES
        return Entry(at, key, offset, offset + length) if 0 < length <= self._size - offset else None

    def _is_message(self, start: int, stop: int) -> bool:
        """Whether a range is exactly some protobuf numbers and strings in ascending order, as a Record or Datum is."""
        last = 0
        while start < stop:
            head = self._read(start, 11)
            if head[0] <= last or head[0] not in range(8, 128) or head[0] & 7 not in (0, 2):
                return False
            value = 0
            for count, byte in enumerate(head[1:]):
                value |= (byte & 127) << 7 * count
                if byte < 128:
                    break
            else:
                return False
            last, start = head[0], start + count + 2 + (value if head[0] & 7 else 0)
        return start == stop

    def _read(self, offset: int, length: int) -> bytes:
        self._file.seek(offset)
        return self._file.read(length)


def _is_text(data: bytes) -> bool:
    return _CONTROL.search(data) is None
