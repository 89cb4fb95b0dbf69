"""Streams the samples of WebDataset shards from start to end, for `Tar(index=False)`."""

import bz2
import contextlib
import gzip
import io
import logging
import lzma
import os
import tarfile
import zlib
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from typing import Any

from flowlayers.data.in_sequence import FileSequence, OpenedFiles
from flowlayers.data.indexed import Metadata, reverse_colors
from flowlayers.data.locations import Location
from flowlayers.data.pieces import PieceReader
from flowlayers.data.source import evenly_spaced
from flowlayers.data.storage import File, too_long
from flowlayers.data.tar_members import compression_of, is_data, is_header, starts_as_tar
from flowlayers.data.tar_samples import MANY_MEMBERS, METADATA_MEMBER, decode_member, member_kinds
from flowlayers.data.tar_sequence import Damage, Joint, Member, members
from flowlayers.errors import DataError
from flowlayers.stream.background import concurrently
from flowlayers.stream.interfaces import Mark, Sample
from flowlayers.stream.position import digest
from flowlayers.stream.rows import Record, Rows
from flowlayers.stream.worker import check_stopped

_OPENERS: dict[str, Callable[[Any], Any]] = {"gzip": gzip.open, "bzip2": bz2.open, "xz": lzma.open}
_SAMPLED_FILES, _SAMPLED_BYTES = 8, 4096
_TAILS = (1 << 14, 1 << 22)
_log = logging.getLogger("flowlayers")
_Contents = Mapping[str, bytes | memoryview] | str
"""The members of a sample by their endings, or what is wrong with it."""


class TarStream:
    """The samples of tar files, whose members are adjacent. `metadata` is what was stated, or else what is stored."""

    def __init__(
        self,
        locations: Sequence[Location],
        key_ends: str,
        key_filter: Callable[[bytes], bool] | None,
        limit: int,
        stated: Metadata,
    ) -> None:
        self._locations, self._key_ends, self._key_filter, self._limit = locations, key_ends, key_filter, limit
        self._files = OpenedFiles()
        self._stated, stored = stated, _metadata_at_end(self._files.open(locations[0]))
        self.metadata = Metadata(stated.classes or stored.classes, stated.color_order or stored.color_order)

    def describe(self, number: int) -> str:
        """Names the sample that has this number in `batch.records`."""
        return f"{self._locations[number >> 32].name}, sample {number & 0xFFFFFFFF}"

    def fingerprint(self) -> str:
        """Hashes the number of files, and the start of a few."""
        sampled = [self._locations[number] for number in evenly_spaced(len(self._locations), _SAMPLED_FILES)]
        heads = concurrently(lambda location: zlib.crc32(self._files.head(location, _SAMPLED_BYTES)), sampled)
        return digest(len(self._locations), heads, self._key_ends)

    def records(self) -> Iterator[Record]:
        """Yields every record in the stored order, and raises at a bad one."""
        with contextlib.closing(self.scan(range(len(self._locations)), None)) as found:
            for each in found:
                if isinstance(each, str):
                    raise DataError(each)
                if (rows := self.decode([each])).bad:
                    raise DataError(f"{each.name}: {rows.bad[0]}")
                yield rows.record(0)

    def scan(self, files: Sequence[int], start: Mark | None) -> Generator[Sample | str]:
        """Implements `Sequential.scan`. A mark's offset is 0 in a compressed file, which is read from its start."""
        offset, first = (start.offset, start.ordinal) if start else (0, 0)
        classes = list(self.metadata.classes or ())
        with FileSequence([self._locations[number] for number in files], offset, self._files) as sequence:
            for number in files:
                with contextlib.closing(sequence.next_file()) as stream:
                    for each in self._samples(number, stream, offset, first if offset else 0, classes):
                        if first == 0 or (isinstance(each, Sample) and each.mark.ordinal >= first):
                            first = 0
                            yield each
                offset = first = 0

    def decode(self, samples: Sequence[Sample]) -> Rows:
        """Implements `Sequential.decode`."""
        rows = Rows.from_records([_decoded(sample.contents) for sample in samples])
        if self.metadata.color_order == "bgr" and "image" in rows.fields:
            rows.fields["image"] = reverse_colors(rows.fields["image"])
        return rows

    def _samples(
        self, number: int, stream: PieceReader, offset: int, ordinal: int, classes: list[str]
    ) -> Iterator[Sample | str]:
        name = self._locations[number].name
        is_compressed, found = _members_of(stream, name, offset, self._limit)
        kept = 0
        for group in self._groups(found, name, classes):
            if isinstance(group, str):
                yield f"{name}: {group}"
                continue
            key, sample = group
            encoded = os.fsencode(key)
            if self._key_filter is None or self._key_filter(encoded):
                mark = Mark(number, ordinal, 0 if is_compressed else sample[0].offset, zlib.crc32(encoded))
                # Where much is passed over, views would hold far more memory than the samples' size.
                copies = self._key_filter is not None or sample[0].offset - offset > 2 * kept
                size, contents = self._contents(key, sample, copies)
                kept += size
                yield Sample(mark, f"{name}, key {key!r}", size, contents)
            ordinal += 1

    def _groups(
        self, found: Iterator[Member | Damage | Joint], place: str, classes: list[str]
    ) -> Iterator[tuple[str, list[Member]] | str]:
        """Yields each key with its members, and a text for each damage. The samples that it may touch are left out."""
        key, sample, damage = "", list[Member](), ""
        for each in found:
            check_stopped()
            name = each.name if isinstance(each, Member) else each.member if isinstance(each, Damage) else None
            is_sample = name is not None and name != METADATA_MEMBER and is_data(name)
            own = self._key(name) if name and is_sample else None
            if isinstance(each, Member) and not is_sample:
                if name == METADATA_MEMBER and each.data is not None:
                    self._check_metadata(Metadata.from_bytes(bytes(each.data), place), place, classes)
                continue
            if own != key and sample and (name is not None or isinstance(each, Joint)):
                yield f"{damage}; the sample {key!r} after it is left out" if damage else (key, sample)
                sample, damage = [], ""
            if isinstance(each, Joint):
                _log.warning("%s holds tars joined end to end, or else has zeros before byte %d", place, each.offset)
            elif isinstance(each, Damage):
                lost = own or (key if sample else None)
                text = each.text + (f", so the sample {lost!r} is left out" if lost else "")
                sample, damage = [], f"{damage}; it {text}" if damage else text
            elif not each.is_file:
                raise DataError(f"{place}: {name!r} is a link or a special file; pack with --dereference")
            else:
                key = own or ""
                sample.append(each)
                if len(sample) > MANY_MEMBERS and self._key_ends == "auto":
                    raise DataError(
                        f"{place} has over {MANY_MEMBERS} members whose names start with {key + '.'!r}; if each is a"
                        ' sample, give key_ends="last_dot", and if they are one, "first_dot"'
                    )
        if damage:
            yield f"{damage}; the sample {key!r} after it is left out" if sample else damage
        elif sample:
            yield key, sample

    def _key(self, name: str) -> str:
        base = name.rfind("/") + 1
        dot = name.rfind(".", base) if self._key_ends == "last_dot" else name.find(".", base)
        return name if dot < 0 else name[:dot]

    def _contents(self, key: str, sample: list[Member], copies: bool) -> tuple[int, _Contents]:
        """Returns how many bytes of a sample were read, and its contents."""
        contents, read, size = {}, 0, 0
        for member in sample:
            data = member.data or b""
            contents[member.name[len(key) + 1 :]] = bytes(data) if copies else data
            read, size = read + len(data), size + member.size
        if size > self._limit:
            return read, too_long(size, self._limit)
        return read, contents if len(contents) == len(sample) else "has two members of one name"

    def _check_metadata(self, found: Metadata, place: str, classes: list[str]) -> None:
        """Raises if a file proves to have been packed otherwise than its samples have been read.

        `classes` are those of this scan so far. If it is empty, as it is for compressed files, it gets this file's.
        """
        if self._stated.color_order is None and (found.color_order == "bgr") != (self.metadata.color_order == "bgr"):
            raise DataError(
                f"{place} says at its end that its colour order is {found.color_order}, and was not read so; say which"
                " with color_order="
            )
        if self._stated.classes is None and found.classes:
            classes[:] = classes or found.classes
            if list(found.classes) != classes:
                raise DataError(f"{place} was packed with other classes than the first file; say which with classes=")


def _decoded(contents: _Contents) -> Record | str:
    if isinstance(contents, str):
        return contents
    try:
        kinds = member_kinds(tuple(contents))
        return {
            name: decode_member(suffix, bytes(data))
            for (name, suffix), data in zip(kinds, contents.values(), strict=True)
        }
    except DataError as error:
        return str(error)


def _members_of(
    stream: PieceReader, name: str, offset: int, limit: int
) -> tuple[bool, Iterator[Member | Damage | Joint]]:
    """Returns whether a file is compressed, and what it holds."""
    if offset:
        return False, members(stream, offset, limit)
    head = stream.peek(tarfile.BLOCKSIZE)
    if is_header(head) or (kind := compression_of(head)) is None:
        _require_tar(head, name)
        return False, members(stream, 0, limit)
    if kind not in _OPENERS:
        raise DataError(f"{name} is compressed with {kind}, which cannot be streamed; only {', '.join(_OPENERS)} can")
    return True, _decompressed_members(_OPENERS[kind](stream), name, limit)


def _decompressed_members(stream: Any, name: str, limit: int) -> Iterator[Member | Damage | Joint]:
    try:
        with stream:
            _require_tar(stream.peek(tarfile.BLOCKSIZE)[: tarfile.BLOCKSIZE], name)
            yield from members(stream, 0, limit)
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        yield Damage(f"is truncated or damaged ({error})")


def _require_tar(head: bytes, name: str) -> None:
    """A shorter head may be a truncated tar's, and is left to be found as damage."""
    if len(head) == tarfile.BLOCKSIZE and not starts_as_tar(head):
        raise DataError(f"{name} is not a tar file: it starts with {head[:12]!r}")


def _metadata_at_end(file: File | None) -> Metadata:
    """Reads the last member of a tar that flowlayers wrote. It is out of reach if the file is not read in ranges."""
    if file is None:
        return Metadata()
    for length in _TAILS:
        tail = file.read(max(file.size - length, 0), length)
        if (at := tail.rfind(METADATA_MEMBER.encode() + b"\0")) >= 0:
            member = next(members(io.BytesIO(tail[at:]), 0, length), None)
            if isinstance(member, Member) and member.data is not None:
                return Metadata.from_bytes(bytes(member.data), file.name)
        if b'"color_order": ' not in tail:
            break
    return Metadata()
