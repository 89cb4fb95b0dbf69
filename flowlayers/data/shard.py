"""SINGA's shard.dat: tuples of a key and a value, each after its length as a little-endian uint64."""

import logging
import os
import tempfile
from pathlib import Path
from typing import IO

from flowlayers.data.about import About
from flowlayers.data.contents import Contents, Writable
from flowlayers.data.files import LocalFile, PathLike, is_url
from flowlayers.data.index import IndexBuilder
from flowlayers.data.indexed import KeyValueSource
from flowlayers.data.shard_tuples import Entry, Gap, read_tuples
from flowlayers.data.values import encode_record
from flowlayers.data.writing import new_data_file
from flowlayers.errors import DataError, SettingError

_NAME = "shard.dat"
_PIECE = 1 << 20
_log = logging.getLogger("flowlayers")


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
                for part in read_tuples(opened, file.size):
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
    note, first, count = contents.about(color_order), 0, 0
    with new_data_file(path, _NAME, lambda: note, overwrite or append) as new, open(new, "wb") as out:
        if append and old.exists():
            note = _merged(About.beside(LocalFile(old)), note, old)
            first, gaps = _copy_whole_tuples(old, out)
        for key, value in contents.encoded(encode_record, note.color_order, first):
            out.write(len(key).to_bytes(8, "little") + key + len(value).to_bytes(8, "little") + value)
            count += 1
        if append and old.exists():
            _save_gaps(old, gaps)
    return count


def _merged(old: About, new: About, path: Path) -> About:
    if old.classes and new.classes and list(old.classes) != list(new.classes):
        raise DataError(f"cannot append to {path}: its classes are {old.classes}, and the new records' {new.classes}")
    if new.color_order == "bgr" and old.color_order == "rgb":
        raise SettingError(f"cannot append BGR images to {path}, which holds RGB")
    return About(old.classes or new.classes, old.color_order or ("bgr" if new.color_order == "bgr" else None))


def _copy_whole_tuples(old: Path, out: IO[bytes]) -> tuple[int, list[Gap]]:
    """Returns a number that no key starts with yet, and the damaged stretches that were not copied."""
    following, gaps = 0, []
    with open(old, "rb") as file:
        for part in read_tuples(file, size := old.stat().st_size):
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
