"""What the writers of LMDBs, shards and tars share: the records with their keys, and atomic output."""

import contextlib
import fcntl
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from flowlayers.data.indexed import METADATA_NAME, Metadata
from flowlayers.data.source import Source
from flowlayers.data.storage import INDEX_NAME, PathLike
from flowlayers.errors import DataError, SettingError
from flowlayers.files import flush, refuse_existing
from flowlayers.stream.interfaces import reader_of
from flowlayers.wire.images import from_pillow, in_plain_colors, reversed_colors

T = TypeVar("T")
_KEY_BYTES = 511  # LMDB's limit


@dataclass
class Contents:
    """The records to write, each with its name in the original data, and their classes and colour order."""

    named_records: Iterable[tuple[str, Mapping[str, Any]]]
    classes: Sequence[str] | None = None
    rgb: bool = False
    """Whether raw colour images are known to be RGB."""
    is_indexed: bool = False
    """Whether to store an index beside the data. Data that replaces indexed data gets one in any case."""

    @classmethod
    def of(cls, records: "Writable") -> "Contents":
        """Returns the contents of a source, or of any iterable of records."""
        if isinstance(records, Contents):
            return records
        if not isinstance(records, Source):
            return cls(("", record) for record in records)
        if records.damage:
            raise DataError(records.damage[0])
        if reader_of(records).sequential:  # It has no record numbers by which to ask for keys.
            named: Iterable[tuple[str, Mapping[str, Any]]] = (("", record) for record in records)
        else:
            named = zip(map(records.key, range(len(records))), records, strict=True)
        return cls(named, records.classes, records.color_order is not None)

    def metadata(self, color_order: str | None) -> Metadata:
        """Returns the metadata to store, given that raw images are written in `color_order`."""
        return Metadata(self.classes, color_order or ("rgb" if self.rgb else None))

    def encoded(
        self, encode: Callable[[Mapping[str, Any]], T], color_order: str | None, first: int = 0
    ) -> Iterator[tuple[bytes, T]]:
        """Yields (key, encode(record)). The keys are in Caffe's style, and sort in the order of the records."""
        number = first
        for name, record in self.named_records:
            key = f"{number:08d}" if number < 10**8 else f"x{number:015d}"
            if name and not name.isdecimal():
                key += f"_{name}"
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


@contextlib.contextmanager
def staging(target: Path) -> Iterator[Path]:
    """Yields a hidden folder beside `target` to write in. It is removed afterwards, unless the process is killed."""
    try:
        target.absolute().parent.mkdir(parents=True, exist_ok=True)
        prefix = f".{target.absolute().name}.partial-"
        with tempfile.TemporaryDirectory(dir=target.absolute().parent, prefix=prefix) as folder:
            yield Path(folder)
    except OSError as error:
        raise DataError(f"cannot write {target}: {error.strerror or error}; what was there is unchanged") from error


@contextlib.contextmanager
def new_data_file(
    path: PathLike,
    name: str,
    metadata: Callable[[], Metadata],
    overwrite: bool,
    is_indexed: bool,
    index: Callable[[Path], object],
) -> Iterator[Path]:
    """Yields a path to write to. If the block succeeds, that file becomes `path/name` in one step.

    Until then it has another name, so what a killed writer leaves behind cannot be opened as data. Two writers cannot
    work on one existing folder at once. `index` stores a file's index, and is called if the file `is_indexed` or
    replaces one that was.
    """
    folder = Path(path).expanduser().resolve()
    if folder.exists() and not folder.is_dir():
        raise SettingError(f"{path} is a file, but this format is a folder; choose another path")
    refuse_existing(folder / name, overwrite)
    with staging(folder / name if folder.exists() else folder) as scratch, _locked(folder):
        yield scratch / "unfinished"
        ready = scratch / "ready"
        ready.mkdir()
        (ready / METADATA_NAME).write_bytes(metadata().to_bytes())
        flush(ready / METADATA_NAME)
        flush(scratch / "unfinished")
        os.rename(scratch / "unfinished", ready / name)
        if is_indexed := is_indexed or (folder / INDEX_NAME).exists():
            index(ready / name)
        if folder.exists():
            refuse_existing(folder / name, overwrite)
            (folder / INDEX_NAME).unlink(missing_ok=True)
            os.replace(ready / name, folder / name)
            if is_indexed:
                os.replace(ready / INDEX_NAME, folder / INDEX_NAME)
            os.replace(ready / METADATA_NAME, folder / METADATA_NAME)
        else:
            os.rename(ready, folder)
            flush(folder.parent)
        flush(folder)


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    if not folder.exists():
        yield
        return
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise DataError(f"{folder} is being written by another process; try again when that has ended") from None
        yield
    finally:
        os.close(descriptor)
