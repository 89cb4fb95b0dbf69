"""SINGA's shard.dat: tuples of a key and a value, each after its length as a little-endian uint64."""

import logging
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from flowlayers.data.about import About
from flowlayers.data.contents import Contents, Writable
from flowlayers.data.files import LocalFile, PathLike, is_url
from flowlayers.data.index import IndexBuilder
from flowlayers.data.indexed import KeyValueSource
from flowlayers.data.values import encode_record
from flowlayers.data.writing import new_data_file
from flowlayers.errors import DataError, SettingError

_NAME = "shard.dat"
_LONGEST_KEY = 1 << 16
_log = logging.getLogger("flowlayers")


class Shard(KeyValueSource):
    """The records of one or several SINGA shards, in file order. A torn tail counts as one bad record.

    path: a folder with a shard.dat, the file itself, its URL, a glob or brace pattern, or a list of those.

    The values and the keyword arguments are those of `Lmdb`.
    """

    _kind = "shard"

    def _data_files(self, path: str) -> list[str]:
        is_folder = not path.partition("?")[0].endswith(".dat") if is_url(path) else os.path.isdir(path)
        return [f"{path.rstrip('/')}/{_NAME}" if is_folder else path]

    def _build_index(self, builder: IndexBuilder) -> None:
        for number, file in enumerate(self._files):
            end, place = 0, "at its start"
            with file.open() as opened:
                for key, offset, length in _whole_tuples(opened, file.size):
                    builder.add(key, [(number, offset, length, 0)])
                    end, place = offset + length, f"after key {key.decode(errors='backslashreplace')!r}"
                if _has_data_after(opened, end):
                    text = f"is torn {place}: its last {file.size - end} bytes are no whole record"
                    builder.notes["damage"].append([number, text])


def _whole_tuples(file: IO[bytes], size: int) -> Iterator[tuple[bytes, int, int]]:
    """Each key, with its value's offset and length, up to the first tuple that is empty or incomplete."""
    while 0 < (key_length := int.from_bytes(file.read(8), "little")) <= _LONGEST_KEY:
        key, counted = file.read(key_length), file.read(8)
        offset, length = file.tell(), int.from_bytes(counted, "little")
        if len(counted) < 8 or not 0 < length <= size - offset:
            return
        yield key, offset, length
        file.seek(offset + length)


def _has_data_after(file: IO[bytes], offset: int) -> bool:
    """Zeros are not data: a zero length is how a shard may end."""
    file.seek(offset)
    return any(piece.strip(b"\0") for piece in iter(lambda: file.read(1 << 20), b""))


def write_shard(
    path: PathLike, records: Writable, *, color_order: str | None = None, append: bool = False, overwrite: bool = False
) -> int:
    """Writes a source, or any iterable of records, to `path/shard.dat` as SINGA Records, and returns their number.

    With `append`, the shard's whole records stay and the new ones follow. A torn tail is moved to a file of its own.
    Either way the new shard replaces the old in one step, so appending needs room for a copy.
    """
    if append and overwrite:
        raise SettingError("a shard can be appended to or overwritten, but not both")
    contents, old = Contents.of(records), Path(path, _NAME).expanduser()
    note, first, count = contents.about(color_order), 0, 0
    with new_data_file(path, _NAME, lambda: note, overwrite or append) as new, open(new, "wb") as out:
        if append and old.exists():
            note = _merged(About.beside(LocalFile(old)), note, old)
            first, end = _copy_whole_tuples(old, out)
        for key, value in contents.encoded(encode_record, note.color_order, first):
            out.write(len(key).to_bytes(8, "little") + key + len(value).to_bytes(8, "little") + value)
            count += 1
        if append and old.exists():
            _save_tail(old, end)
    return count


def _merged(old: About, new: About, path: Path) -> About:
    if old.classes and new.classes and list(old.classes) != list(new.classes):
        raise DataError(f"cannot append to {path}: its classes are {old.classes}, and the new records' {new.classes}")
    if new.color_order == "bgr" and old.color_order == "rgb":
        raise SettingError(f"cannot append BGR images to {path}, which holds RGB")
    return About(old.classes or new.classes, old.color_order or ("bgr" if new.color_order == "bgr" else None))


def _copy_whole_tuples(old: Path, out: IO[bytes]) -> tuple[int, int]:
    """Returns a number that no key starts with yet, and where the whole tuples end."""
    following = end = 0
    with open(old, "rb") as file:
        for key, offset, length in _whole_tuples(file, old.stat().st_size):
            number = key.partition(b"_")[0]
            following = max(following + 1, int(number) + 1 if number.isdigit() and len(number) < 15 else 0)
            end = offset + length
        file.seek(0)
        shutil.copyfileobj(file, out)
    out.seek(end)
    out.truncate()
    return following, end


def _save_tail(old: Path, end: int) -> None:
    with open(old, "rb") as file:
        if _has_data_after(file, end):
            file.seek(end)
            with tempfile.NamedTemporaryFile(dir=old.parent, prefix=f"{_NAME}.torn-", delete=False) as tail:
                shutil.copyfileobj(file, tail)
            _log.warning("%s had a torn tail, which is now in %s", old, tail.name)
