"""Stores a source's index beside its files, with the checksum of every record."""

import bisect
import contextlib
import dataclasses
import fcntl
import os
import posixpath
import tempfile
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np

from flowlayers.data.checksums import checksums
from flowlayers.data.index import FIELD, FILE, LENGTH, OFFSET, Index
from flowlayers.data.index_file import Entry, IndexFile, Part, write_index_file
from flowlayers.data.locations import Location
from flowlayers.data.remote import retry
from flowlayers.data.servers import HttpServer
from flowlayers.data.storage import INDEX_NAME, File
from flowlayers.data.stored_index import Listed, find_entries, open_index, own_index
from flowlayers.errors import DataError, SettingError
from flowlayers.files import replacing

_BYTES_AT_ONCE = 16 << 20


@dataclass(frozen=True)
class Indexing:
    """Asks a source to scan its files, whatever index they have, and to store the result beside them."""

    overwrite: bool = False
    """Whether to accept records that no longer match the checksums of an earlier index."""
    is_folder: bool = False
    """Whether the files are all of a folder, so that the index is the folder's even if there is only one."""
    earlier: np.ndarray | None = None
    """The checksums to keep for the first records, which have been copied from an indexed file."""
    progress: Callable[[int, int], object] = lambda done, total: None
    """Is told how many records have been read, and how many there are."""


def refuse_read_only(locations: Sequence[Location]) -> None:
    """Raises if an index cannot be written beside these files, before any time is spent on reading them."""
    for location in locations:
        if isinstance(location.server, HttpServer) or (location.server and "?" in location.path):
            raise SettingError(f"an index cannot be written beside {location.name}; index the files where they are")
        if location.server is None and not os.access(os.path.dirname(location.path) or ".", os.W_OK):
            raise DataError(f"an index cannot be written beside {location.name}, since its folder is read-only")


def store_index(
    locations: Sequence[Location],
    files: Sequence[File],
    index: Index,
    file_notes: Sequence[Mapping[str, Any]],
    request: Indexing,
) -> None:
    """Writes one index in each folder. The entries of other files that an index there holds are kept."""
    before = [None] * len(files) if request.overwrite else find_entries(locations)
    span_starts = [bisect.bisect_left(index.spans[:, FILE], number) for number in range(len(files) + 1)]
    firsts = [bisect.bisect_left(index.bounds[:, 0], start) for start in span_starts]
    folders: dict[str, list[int]] = {}
    for number, location in enumerate(locations):
        folders.setdefault(posixpath.dirname(location.path), []).append(number)
    for numbers in folders.values():
        with tempfile.TemporaryFile() as parts:
            entries = {}
            for number in numbers:
                part, notes = _part(files[number], index, range(firsts[number], firsts[number + 1]), request)
                notes |= file_notes[number]
                for name in ("damage", "warnings"):
                    notes[name] = [text for file, text in index.notes[name] if file == number]
                entries[locations[number].file_name] = entry = Entry.of(files[number], part, notes, parts)
                _refuse_changed_records(files[number], entry, part, before[number])
            _publish(locations[numbers[0]], entries, parts, request.is_folder)


def _part(file: File, index: Index, records: range, request: Indexing) -> tuple[Part, dict[str, Any]]:
    """Returns the part of the index for the `records` of one file, and the notes that go with it."""
    bounds = index.bounds[records.start : records.stop + 1]
    spans = index.spans[bounds[0, 0] : bounds[-1, 0]].copy()
    sums = np.empty(len(records), np.uint32)
    for start, stop, values in _checksums(file, spans, bounds[:, 0] - bounds[0, 0]):
        sums[start:stop] = values
        request.progress(records.start + stop, len(index))
    if request.earlier is not None:
        sums[: len(request.earlier)] = request.earlier[: len(sums)]
    used, spans[:, FIELD] = np.unique(spans[:, FIELD], return_inverse=True)
    fields = [index.notes["fields"][field] for field in used] if index.notes["fields"] else []
    keys = index.keys[bounds[0, 1] : bounds[-1, 1]].tobytes()
    return Part(np.diff(bounds, axis=0), spans, sums, keys), {"fields": fields}


def _checksums(file: File, spans: np.ndarray, bounds: np.ndarray) -> Iterator[tuple[int, int, np.ndarray]]:
    """Reads a file's records, and yields the checksums of some at a time, after their start and their stop."""
    ends = np.append(0, np.cumsum(spans[:, LENGTH]))[bounds]
    start = 0
    while start < len(bounds) - 1:
        stop = max(int(np.searchsorted(ends, ends[start] + _BYTES_AT_ONCE, side="right")) - 1, start + 1)
        offsets, lengths = spans[bounds[start] : bounds[stop], [OFFSET, LENGTH]].T.copy()
        data = np.empty(lengths.sum(), np.uint8)
        file.read_into(data, np.cumsum(lengths) - lengths, offsets, lengths)
        yield start, stop, checksums(data, np.diff(ends[start : stop + 1]))
        start = stop


def _refuse_changed_records(file: File, entry: Entry, part: Part, before: Listed | None) -> None:
    """Raises if a file that an earlier index describes has decayed since, as a new one would hide that for ever.

    Records are matched by their places, because a damaged header or another `key_ends` changes their numbers.
    """
    if before is None or before.entry.checksums_sum == entry.checksums_sum or not before.entry.describes(file):
        return
    advice = "restore the file, or accept it as it is with --overwrite"
    earlier = before.index.part(before.entry)
    sums = dict(zip(_places(earlier), earlier.checksums.tolist(), strict=True))
    found = enumerate(zip(_places(part), part.checksums.tolist(), strict=True))
    if changed := [record for record, (place, checksum) in found if sums.get(place, checksum) != checksum]:
        start = part.sizes[: changed[0], 1].sum()
        key = part.keys[start : start + part.sizes[changed[0], 1]].decode(errors="backslashreplace")
        raise DataError(
            f"{file.name}: {len(changed)} of its records, such as {key!r}, no longer match their checksums in"
            f" {before.index.name}; {advice}"
        )
    if damage := [text for text in entry.notes["damage"] if text not in before.entry.notes["damage"]]:
        raise DataError(f"{file.name} has new damage since {before.index.name} was made: it {damage[0]}; {advice}")


def _places(part: Part) -> Iterator[bytes]:
    """Yields the offsets and lengths of each record's spans, as a value that can be looked up."""
    places, start = part.spans[:, [OFFSET, LENGTH]], 0
    for count in part.sizes[:, 0].tolist():
        yield places[start : start + count].tobytes()
        start += count


def stored_checksums(path: Path) -> np.ndarray | None:
    """Returns the checksums of a local file's records, if it has an index that describes it."""
    location = Location(str(path))
    (listed,) = find_entries([location])
    if listed is None or not path.exists() or not listed.entry.describes(location.open()):
        return None
    return listed.index.part(listed.entry).checksums


def replace_with_index(new: Path, target: Path) -> None:
    """Moves a file and its own index into place. At no time does an index of the old file describe the new one."""
    location = Location(str(target))
    folder_index, own = location.beside(INDEX_NAME), own_index(location)
    with _locked(folder_index):
        if (old := open_index(folder_index)) and target.name in old.entries:
            with tempfile.TemporaryFile() as parts:
                _write(folder_index, _other_entries(folder_index, old, {target.name}, parts), parts)
        Path(own.path).unlink(missing_ok=True)
        os.replace(new, target)
        os.replace(own_index(Location(str(new))).path, own.path)


def _publish(first: Location, entries: dict[str, Entry], parts: IO[bytes], is_folder: bool) -> None:
    """Writes the folder's index. A single file gets one of its own, unless the folder's index lists it already."""
    target = first.beside(INDEX_NAME)
    with _locked(target):
        old = open_index(target)
        if len(entries) == 1 and not is_folder and not (old and first.file_name in old.entries):
            target = own_index(first)
        if old and target.file_name == INDEX_NAME:
            entries |= _other_entries(target, old, entries, parts)
        _write(target, entries, parts)


def _other_entries(place: Location, old: IndexFile, replaced: Container[str], parts: IO[bytes]) -> dict[str, Entry]:
    """Returns the entries of `old` whose files remain and are not `replaced`, and appends their parts to `parts`."""
    entries = {}
    for name, entry in old.entries.items():
        if name not in replaced and (place.server or os.path.exists(place.beside(name).path)):
            entries[name] = dataclasses.replace(entry, offset=parts.tell())
            parts.write(old.packed_part(entry))
    return entries


def _write(target: Location, entries: Mapping[str, Entry], parts: IO[bytes]) -> None:
    if target.server is None:
        with replacing(Path(target.path), DataError) as partial, open(partial, "wb") as out:
            write_index_file(out, entries, parts)
        return
    with tempfile.NamedTemporaryFile() as out:
        write_index_file(out, entries, parts)
        out.flush()
        retry(target.name, target.retries, target.server.system.put_file, out.name, target.path, verb="write")


@contextlib.contextmanager
def _locked(target: Location) -> Iterator[None]:
    """Makes other processes wait, which would otherwise lose the entries that this one adds to a local index."""
    if target.server is not None:
        yield
        return
    descriptor = os.open(os.path.dirname(target.path) or ".", os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # Some network file systems have no locks.
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)
