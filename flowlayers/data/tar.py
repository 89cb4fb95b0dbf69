"""WebDataset shards: plain tar files, in which members with the same key are one sample."""

import io
import itertools
import os
import posixpath
import tarfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np

from flowlayers.checks import one_of, whole
from flowlayers.data import about
from flowlayers.data.about import About
from flowlayers.data.contents import Contents, Writable
from flowlayers.data.files import File, PathLike, Paths
from flowlayers.data.index import FIELD, IndexBuilder
from flowlayers.data.indexed import IndexedSource
from flowlayers.data.names import is_litter
from flowlayers.data.tar_samples import decode_member, encode_members, field_names, split_names
from flowlayers.data.values import Values
from flowlayers.data.writing import staging
from flowlayers.errors import DataError, SettingError
from flowlayers.files import flush, refuse_existing
from flowlayers.stream.rows import Rows

_NOTE = f"__flowlayers__/{about.NAME}"  # WebDataset passes over names like this one
_COMPRESSED = (b"\x1f\x8b", b"BZh9", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")
_LONGEST_HEADER = 1 << 20


class Tar(IndexedSource):
    """The samples of one or several tar files, each in the order of its first member.

    `7.jpg`, `7.cls`, `7.seg.png` and `7.json` give the fields "image", "label", "seg" and "json". Labels, .npy, .json
    and .txt are decoded; other members stay bytes. A truncated archive counts as one bad record.

    path: a file, a folder of .tar files, a URL, a glob or brace pattern such as `train-{000..146}.tar`, or a list.
    key_ends: where a member's key ends if its name has several dots: "first_dot", "last_dot", or "auto" to tell by
        the other names.

    The other keyword arguments are those of `IndexedSource` and `Settings`; docs/data.md lists them.
    """

    def __init__(self, path: Paths, *, key_ends: str = "auto", **options: Any) -> None:
        one_of("key_ends", key_ends, ("auto", "first_dot", "last_dot"))
        self._key_ends, self._kind = key_ends, f"tar {key_ends}"
        super().__init__(path, **options)

    def _data_files(self, path: str) -> list[str]:
        if not os.path.isdir(path):
            return [path]
        names = sorted(name for name in os.listdir(path) if name.lower().endswith(".tar") and not is_litter(name))
        if not names:
            raise DataError(f"{path} holds no .tar files")
        return [os.path.join(path, name) for name in names]

    def _packed_notes(self) -> list[About]:
        return [About.from_bytes(text, self._files[number].name) for number, text in self._index.notes.get("about", [])]

    def _build_index(self, builder: IndexBuilder) -> None:
        fields: dict[tuple[str, str], int] = {}
        for number, file in enumerate(self._files):
            members, fault = _list_members(file)
            if note := members.pop(_NOTE, None):
                text = file.read(note[0], min(note[1], self._limit)).decode(errors="replace")
                if text not in (known for _, known in builder.notes.setdefault("about", [])):
                    builder.notes["about"].append([number, text])
            samples: dict[str, dict[str, tuple[int, int]]] = {}
            key_ends = "first_dot" if note and self._key_ends == "auto" else self._key_ends  # our own keys have no dots
            for name, (key, ending) in split_names(members, key_ends).items():
                samples.setdefault(key, {})[ending] = members[name]
            for key, sample in samples.items():
                if any(offset + length > file.size for offset, length in sample.values()):
                    fault = f"is truncated inside the sample with key {key!r}"
                    continue
                kinds = zip(field_names(list(sample)), (e.rpartition(".")[2].lower() for e in sample), strict=True)
                ids = [fields.setdefault(kind, len(fields)) for kind in kinds]
                spans = [(number, *span, field) for span, field in zip(sample.values(), ids, strict=True)]
                builder.add(os.fsencode(key), spans)
            if fault:
                builder.notes["damage"].append([number, fault])
        builder.notes["fields"] = list(fields)

    def _decode(self, values: Values, spans: np.ndarray, counts: np.ndarray) -> Rows:
        kinds = self._index.notes["fields"]
        members = zip((kinds[field] for field in spans[:, FIELD].tolist()), values, strict=True)
        records: list[Mapping[str, Any] | str] = []
        for count in counts.tolist():
            sample = list(itertools.islice(members, count))
            try:
                records.append({name: decode_member(suffix, data) for (name, suffix), data in sample})
            except DataError as error:
                records.append(str(error))
        return Rows.from_records(records)


class _Bounded:
    """A file that refuses long reads, since tarfile would allocate whatever length a damaged header states."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self.seek, self.tell = file, file.seek, file.tell

    def read(self, length: int) -> bytes:
        if not 0 <= length <= _LONGEST_HEADER:
            raise tarfile.ReadError(f"a header of {length} bytes")
        return self._file.read(length)


def _list_members(file: File) -> tuple[dict[str, tuple[int, int]], str | None]:
    """The offset and length of each data member by name, and what is wrong with the archive's end, if anything."""
    members: dict[str, tuple[int, int]] = {}
    last, end = None, 0
    with file.open() as opened:
        try:
            with tarfile.open(fileobj=_Bounded(opened), mode="r:") as archive:  # type: ignore[call-overload]
                for member in archive:
                    last, end = posixpath.normpath(member.name), archive.offset
                    if not _is_data(last) or member.isdir():
                        continue
                    if member.isfile() and not member.issparse():
                        if last in members and last != _NOTE:
                            raise DataError(f"{file.name} has two members named {last!r}, so their samples would merge")
                        members[last] = member.offset_data, member.size
                    elif member.islnk() and (target := posixpath.normpath(member.linkname)) in members:
                        members[last] = members[target]
                    else:
                        raise DataError(f"{file.name}: {last!r} is a link or a special file; pack with --dereference")
        except tarfile.TarError as error:
            if last is None and file.read(0, 8).startswith(_COMPRESSED):
                raise DataError(f"{file.name} is compressed, so it cannot be read in any order; unzip it") from error
            if last is None:
                raise DataError(f"{file.name} is not a tar file ({error})") from error
    if file.read(end, tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
        return members, f"is truncated or damaged after the member {last!r}"
    return members, None


def _is_data(name: str) -> bool:
    parts = [part for part in name.split("/") if part != ".."]
    is_metadata = len(parts) > 0 and parts[0].startswith("__") and parts[0].endswith("__")
    return name == _NOTE or not (is_metadata or any(map(is_litter, parts)))


def write_tar(
    path: PathLike,
    records: Writable,
    *,
    shard_size: int | None = None,
    color_order: str | None = None,
    overwrite: bool = False,
) -> int:
    """Writes a source, or any iterable of records with any fields, as WebDataset samples, and returns their number.

    `path` is one tar file; or, with `shard_size`, a new folder of tar files of that many records each. It appears
    whole or not at all.
    """
    target, contents = Path(path).expanduser(), Contents.of(records)
    if shard_size is not None and target.exists():
        raise SettingError(f"{target} exists already; several tar files need a new folder, so that none is stale")
    if target.is_dir():
        raise SettingError(f"{target} is a folder; give the path of a .tar file")
    refuse_existing(target, overwrite)
    limit = None if shard_size is None else whole("shard_size", shard_size, 1) - 1
    note, samples = contents.about(color_order), contents.encoded(encode_members, color_order)
    with staging(target) as scratch:
        counts = [
            _write_archive(scratch / f"{number}", note, itertools.chain([first], itertools.islice(samples, limit)))
            for number, first in enumerate(samples)
        ]
        ready = scratch / "0"
        if shard_size is not None:
            (ready := scratch / "ready").mkdir()
            for number in range(len(counts)):
                os.rename(scratch / f"{number}", ready / f"{number:06d}.tar")
        refuse_existing(target, overwrite)
        os.replace(ready, target)
        flush(target.absolute().parent)
    return sum(counts)


def _write_archive(path: Path, note: About, samples: Iterator[tuple[bytes, dict[str, bytes]]]) -> int:
    count = 0
    with tarfile.open(path, "w") as archive:

        def add(name: str, data: bytes) -> None:
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
            archive.members.clear()  # type: ignore[attr-defined]  # tarfile would remember every member

        for key, members in samples:
            plain = key.decode(errors="ignore").replace(".", "_").replace("/", "_")[:200]
            for ending, data in members.items():
                add(f"{plain}.{ending}", data)
            count += 1
        add(_NOTE, note.to_bytes())
    flush(path)
    return count
