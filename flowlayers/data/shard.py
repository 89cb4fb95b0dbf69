"""Reads and writes SINGA's shard.dat: pairs of a key and a value, each after its length as a little-endian uint64.

A shard has no checksums and no markers between its pairs, so one wrong length would hide all that follows it. Each
length is therefore checked against its value's own structure, and after damage the next pair is searched for.
"""

import logging
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple

from flowlayers.data.index import IndexBuilder
from flowlayers.data.indexed import KeyValueSource, Metadata, add_index
from flowlayers.data.indexing import Indexing, stored_checksums
from flowlayers.data.storage import LocalFile, PathLike, first_nonzero, is_url
from flowlayers.data.values import encode_record
from flowlayers.data.writing import Contents, Writable, new_data_file
from flowlayers.errors import DataError, SettingError
from flowlayers.wire.images import image_format

_LENGTH_BYTES = 8
_LONGEST_KEY = 1 << 16
_LONGEST_FOUND_KEY = 1024
_HEAD_BYTES = 32
_SEARCH_BYTES = 1 << 16
_KEY_START = re.compile(rb"\0\0\0\0\0\0[^\0]")  # the high bytes of a key's length, then the key's first byte
_CONTROL = re.compile(rb"[\0-\x08\x0e-\x1f]")
_MESSAGE_START = re.compile(rb"[\x08\x12\x22\x2a](?!\0{7})")  # the tags that a Record or a Datum starts with

_NAME = "shard.dat"
_PIECE = 1 << 20
_log = logging.getLogger("flowlayers")


class Entry(NamedTuple):
    """A key-value pair, which occupies the bytes from `start` to `end`. Its value starts at `offset`."""

    start: int
    key: bytes
    offset: int
    end: int


class Gap(NamedTuple):
    """A range of bytes that is not a valid pair. It is `blank` if it is only zeros, which may end a shard."""

    start: int
    end: int
    blank: bool = False


class _ShardScanner:
    def __init__(self, file: IO[bytes], size: int) -> None:
        self._file, self._size = file, size
        self._key_length = self._value_length = 0  # those of the last valid pair

    def parts(self) -> Iterator[Entry | Gap]:
        """Yields the entries and gaps in file order. Together they cover the whole file."""
        at, entry = 0, self._entry(0)
        while at < self._size:
            if entry is None:
                blank = first_nonzero(self._file, at) is None
                following = None if blank else self._search(at + 1, self._size)
                end = following.start if following else self._size
                yield Gap(at, end, blank)
            else:
                part, following = self._verify(entry)
                yield part
                end = part.end
            at, entry = end, following

    def _verify(self, entry: Entry) -> tuple[Entry | Gap, Entry | None]:
        """Returns the entry, or a gap if its lengths prove to be wrong, and then the next entry or None."""
        if self._may_hide_pairs(entry) and (hidden := self._search(entry.start + 1, entry.end)):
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

    def _may_hide_pairs(self, entry: Entry) -> bool:
        """Returns whether a corrupt length may have made `entry` swallow the pairs after it."""
        if len(entry.key) != self._key_length and bytes(4) in entry.key:
            return True
        if entry.end - entry.offset == self._value_length:
            return False
        head = self._read(entry.offset, _HEAD_BYTES)
        if _MESSAGE_START.match(head):
            return not self._is_message(entry.offset, entry.end)
        return image_format(head) is not None

    def _gap_from(self, entry: Entry) -> Gap | None:
        """Returns a gap that starts at `entry`, if the damage after it may have begun inside it."""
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
        """Returns the first likely pair that starts in a range."""
        for first in range(start, stop, _SEARCH_BYTES):
            piece = self._read(first, min(_SEARCH_BYTES, stop - first) + _LENGTH_BYTES)
            for match in _KEY_START.finditer(piece, 2):
                at = first + match.start() - 2
                key_length = int.from_bytes(piece[match.start() - 2 : match.start()], "little")
                if key_length <= _LONGEST_FOUND_KEY and (entry := self._likely_entry(at)) and self._is_confirmed(entry):
                    return entry
        return None

    def _likely_entry(self, at: int) -> Entry | None:
        """Returns the pair at `at`, unless it looks like a value followed by the next key."""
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
        """Returns the pair at `at`, if its lengths are possible."""
        file = self._file
        file.seek(at)
        key_length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
        if not 0 < key_length <= _LONGEST_KEY:
            return None
        key, length = file.read(key_length), int.from_bytes(file.read(_LENGTH_BYTES), "little")
        offset = at + key_length + 2 * _LENGTH_BYTES
        return Entry(at, key, offset, offset + length) if 0 < length <= self._size - offset else None

    def _is_message(self, start: int, stop: int) -> bool:
        """Returns whether a range parses as protobuf fields in ascending order, as a Record or a Datum does."""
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


class Shard(KeyValueSource):
    """The records of one or several SINGA shards, in file order. A damaged stretch counts as one bad record.

    path: a folder with a shard.dat, the file itself, its URL, a glob or brace pattern, or a list of those.

    The values and the keyword arguments are those of `Lmdb`.
    """

    _kind = "shard"

    def _data_files(self, path: str) -> list[str]:
        is_folder = not path.partition("?")[0].endswith(".dat") if is_url(path) else os.path.isdir(path)
        return [f"{path.rstrip('/')}/{_NAME}" if is_folder else path]

    def _build_index(self, builder: IndexBuilder) -> None:
        for number, file in enumerate(self._files):
            last = None
            with file.open() as opened:
                for part in _ShardScanner(opened, file.size).parts():
                    if isinstance(part, Entry):
                        builder.add(part.key, [(number, part.offset, part.end - part.offset, 0)])
                        last = part
                    elif not part.blank:
                        builder.notes["damage"].append([number, _describe(part, last, file.size)])
                    elif last is not None and part.end - part.start >= last.end - last.start:
                        text = f"ends in {part.end - part.start} bytes of zeros; any records that lay there are lost"
                        builder.notes["warnings"].append([number, text])
            if last is None and len(self._files) > 1:
                builder.notes["warnings"].append([number, "holds no records"])


def _describe(gap: Gap, last: Entry | None, size: int) -> str:
    place = "at its start" if last is None else f"after key {last.key.decode(errors='backslashreplace')!r}"
    if gap.end == size:
        return f"is torn {place}: its last {size - gap.start} bytes are no whole record"
    return f"is damaged {place}: the {gap.end - gap.start} bytes from byte {gap.start} are no whole record"


def write_shard(
    path: PathLike, records: Writable, *, color_order: str | None = None, append: bool = False, overwrite: bool = False
) -> int:
    """Writes a source, or any iterable of records, to `path/shard.dat` as SINGA Records, and returns their number.

    With `append`, the shard's whole records stay and the new ones follow. A damaged stretch gets a file of its own.
    Either way the new shard replaces the old in one step, so appending needs room for a copy.
    """
    if append and overwrite:
        raise SettingError("a shard can be appended to or overwritten, but not both")
    contents, old = Contents.of(records), Path(path, _NAME).expanduser()
    metadata, first, count = contents.metadata(color_order), 0, 0

    def index(file: Path) -> None:
        add_index(Shard, file, Indexing(earlier=stored_checksums(old) if append else None))

    with (
        new_data_file(path, _NAME, lambda: metadata, overwrite or append, contents.is_indexed, index) as new,
        open(new, "wb") as out,
    ):
        if append and old.exists():
            metadata = _merged(Metadata.beside(LocalFile(old)), metadata, old)
            first, gaps = _copy_valid_pairs(old, out)
        for key, value in contents.encoded(encode_record, metadata.color_order, first):
            out.write(len(key).to_bytes(8, "little") + key + len(value).to_bytes(8, "little") + value)
            count += 1
        if append and old.exists():
            _save_gaps(old, gaps)
    return count


def _merged(old: Metadata, new: Metadata, path: Path) -> Metadata:
    if old.classes and new.classes and list(old.classes) != list(new.classes):
        raise DataError(f"cannot append to {path}: its classes are {old.classes}, and the new records' {new.classes}")
    if new.color_order == "bgr" and old.color_order == "rgb":
        raise SettingError(f"cannot append BGR images to {path}, which holds RGB")
    return Metadata(old.classes or new.classes, old.color_order or ("bgr" if new.color_order == "bgr" else None))


def _copy_valid_pairs(old: Path, out: IO[bytes]) -> tuple[int, list[Gap]]:
    """Copies the valid pairs. Returns the next unused key number, and the gaps that were left out."""
    following, gaps, size = 0, [], old.stat().st_size
    with open(old, "rb") as file:
        for part in _ShardScanner(file, size).parts():
            if isinstance(part, Gap):
                gaps.append(part)
                continue
            number = part.key.partition(b"_")[0]
            following = max(following + 1, int(number) + 1 if number.isdigit() and len(number) < 15 else 0)
        for start, end in zip([0, *(gap.end for gap in gaps)], [*(gap.start for gap in gaps), size], strict=True):
            _copy(file, start, end, out)
    return following, [gap for gap in gaps if not gap.blank]


def _save_gaps(old: Path, gaps: list[Gap]) -> None:
    for gap in gaps:
        with (
            open(old, "rb") as file,
            tempfile.NamedTemporaryFile(dir=old.parent, prefix=f"{_NAME}.torn-", delete=False) as saved,
        ):
            _copy(file, gap.start, gap.end, saved)
        _log.warning("%s was torn or damaged from byte %d; those bytes are now in %s", old, gap.start, saved.name)


def _copy(file: IO[bytes], start: int, end: int, out: IO[bytes]) -> None:
    file.seek(start)
    for at in range(start, end, _PIECE):
        out.write(file.read(min(_PIECE, end - at)))
