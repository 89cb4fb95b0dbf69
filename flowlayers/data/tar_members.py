"""Lists the members of a tar file, and accounts for every byte that belongs to none.

`tarfile` takes the first block that is no header for the end of the archive. This goes on from there, to find the
members behind a damaged stretch, and the later ones of several tars that were joined with `cat`.
"""

import contextlib
import posixpath
import re
import tarfile
from dataclasses import dataclass, field
from typing import IO

from flowlayers.data.names import is_hidden
from flowlayers.data.storage import File, first_nonzero
from flowlayers.data.tar_samples import METADATA_MEMBER
from flowlayers.errors import DataError

Span = tuple[int, int]
"""The offset and the length of a member's data."""
_BLOCK = tarfile.BLOCKSIZE
_END_MARK = 2 * _BLOCK
_RECORD = tarfile.RECORDSIZE  # tar and tarfile pad an archive to a multiple of this
_LONGEST_RECORD = 1 << 21  # `tar -b` may pad to a larger power of two
_MAGIC, _MAGIC_OFFSET = b"ustar", 257
_LONGEST_HEADER = 1 << 20
_LONGEST_NAME = 4096
_PIECE = 1 << 16
_SIGNATURES = re.compile(
    rb"(?P<gzip>\x1f\x8b)|(?P<bzip2>BZh[1-9]1AY&SY)|(?P<xz>\xfd7zXZ)|(?P<zstd>\x28\xb5\x2f\xfd)"
    rb"|(?P<zip>PK\x03\x04|PK\x05\x06)"
)


@dataclass
class Fault:
    """Damage in an archive.

    `corrupt_member` is listed but cannot be trusted. The samples of the members in `neighbours` may be incomplete.
    """

    text: str
    corrupt_member: str | None = None
    neighbours: list[str] = field(default_factory=list)
    is_certain: bool = True
    """False for zeros that may just end an archive. They count as damage only if a sample beside them is incomplete."""


@dataclass
class TarListing:
    """The data members of one archive by name, in their order."""

    members: dict[str, Span] = field(default_factory=dict)
    faults: list[Fault] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def add(self, name: str, span: Span, place: str) -> None:
        """Adds a member of the archive `place`."""
        if self.members.setdefault(name, span) != span and name != METADATA_MEMBER:
            raise DataError(f"{place} has two members named {name!r}, so their samples would merge")


def is_data(name: str) -> bool:
    """Returns whether a member is neither hidden nor, by WebDataset's rule, another program's metadata."""
    if "/" not in name and not name.startswith((".", "__")):
        return not is_hidden(name)
    parts = [part for part in name.split("/") if part != ".."]
    is_metadata = len(parts) > 0 and parts[0].startswith("__") and parts[0].endswith("__")
    return name == METADATA_MEMBER or not (is_metadata or any(map(is_hidden, parts)))


def compression_of(head: bytes) -> str | None:
    """Returns the name of the compressed format that a file starts as, if any."""
    match = _SIGNATURES.match(head)
    return match.lastgroup if match else None


def is_header(block: bytes) -> bool:
    """Returns whether `block` is a tar header with the right checksum."""
    try:
        tarfile.TarInfo.frombuf(block, "utf-8", "surrogateescape")
    except tarfile.HeaderError:
        return False
    return True


def starts_as_tar(head: bytes) -> bool:
    """Returns whether a file's first block is a tar header, or what damage has left of one."""
    return is_header(head) or head[_MAGIC_OFFSET:].startswith(_MAGIC) or head == bytes(_BLOCK)


def list_tar(file: File) -> list[TarListing]:
    """Returns a listing for each archive in `file`. There are several if tars were joined end to end."""
    with file.open() as opened:
        head = opened.read(_BLOCK)
        if not is_header(head) and compression_of(head):
            raise DataError(
                f"{file.name} is compressed, so it cannot be read in any order; unzip it, or use `flowlayers pack`,"
                " or stream it with index=False"
            )
        scan = _TarScanner(file, opened)
        if not starts_as_tar(head) and scan.next_header(0, _RECORD) is None:
            raise DataError(f"{file.name} is not a tar file: it starts with {head[:12]!r}")
        return scan.listings()


class _TarScanner:
    def __init__(self, file: File, opened: IO[bytes]) -> None:
        self._file, self._opened = file, opened
        self._listings = [TarListing()]
        self._start = 0  # where the present archive starts
        self._last: str | None = None
        self._hidden: dict[str, Span] = {}  # a hard link may lead to one of these
        self._open_fault: Fault | None = None  # the next member becomes its neighbour

    def listings(self) -> list[TarListing]:
        at: int | None = 0
        while at is not None:
            at = self._skip_gap(self._read_members(at))
        if self._start:
            self._listings[0].warnings.append(
                f"holds {len(self._listings)} tars joined end to end, and all are read; if it was not made so, members"
                f" before byte {self._start} have been overwritten with zeros"
            )
        return self._listings

    def next_header(self, start: int, stop: int) -> int | None:
        """Finds the first header that starts in a range. After damage, it may not be aligned to a block."""
        for first in range(start, stop, _PIECE):
            piece, found = self._read(first, _PIECE + _BLOCK), _MAGIC_OFFSET - 1
            while (found := piece.find(_MAGIC, found + 1)) >= 0:
                if is_header(piece[found - _MAGIC_OFFSET : found - _MAGIC_OFFSET + _BLOCK]):
                    return first + found - _MAGIC_OFFSET
        return None

    def _read_members(self, at: int) -> int:
        """Lists members from `at` on, and returns where the last one ends, which may be past the end of the file."""
        self._opened.seek(at)
        # tarfile lets these through from a damaged extended header.
        with (
            contextlib.suppress(tarfile.TarError, ValueError, IndexError, OverflowError, RecursionError),
            tarfile.open(fileobj=_Bounded(self._opened), mode="r:") as archive,  # type: ignore[call-overload]
        ):
            while at <= self._file.size and (member := archive.next()) and self._is_valid(member, archive.offset):
                archive.members.clear()  # tarfile would remember every member
                self._add(member)
                at = archive.offset
        return at

    def _is_valid(self, member: tarfile.TarInfo, end: int) -> bool:
        """Checks what the header's checksum does not cover, such as a long name in a block of its own."""
        if member.size < 0 or end < member.offset_data or len(member.name) > _LONGEST_NAME:
            return False
        if member.offset_data - member.offset == _BLOCK or member.pax_headers:
            return True
        return self._read(member.offset + _BLOCK, 1) != b"\0"

    def _add(self, member: tarfile.TarInfo) -> None:
        listing, name = self._listings[-1], posixpath.normpath(member.name)
        self._last = name
        span = (member.offset_data, member.size) if member.isfile() and not member.issparse() else None
        if member.islnk():
            target = posixpath.normpath(member.linkname)
            span = listing.members.get(target) or self._hidden.get(target)
        if member.isdir() or not is_data(name):
            if span:
                self._hidden[name] = span
            return
        if span is None:
            raise DataError(f"{self._file.name}: {name!r} is a link or a special file; pack with --dereference")
        listing.add(name, span, self._file.name)
        if self._open_fault:
            self._open_fault.neighbours.append(name)
            self._open_fault = None

    def _skip_gap(self, end: int) -> int | None:
        """Records any damage between `end` and the next header, and returns that header's offset or None."""
        listing, size = self._listings[-1], self._file.size
        if self._last in listing.members and sum(listing.members[self._last]) > size:
            listing.faults.append(Fault("is truncated", self._last))
            return None
        data = first_nonzero(self._opened, end) if end < size else None
        if data is None:
            self._check_ending(end)
            return None
        if data > end and is_header(self._read(data, _BLOCK)):
            is_joint = self._ends_an_archive(end, data)
            fault = self._add_fault(f"has only zeros from byte {end} to byte {data}", end)
            if is_joint:
                fault.is_certain, fault.corrupt_member = False, None
                self._open_fault = Fault(fault.text, is_certain=False)
                self._listings.append(TarListing(faults=[self._open_fault]))
                self._start, self._last, self._hidden = data, None, {}
            return data
        following = self.next_header(end + 1, size)
        if following is None and data - end >= _END_MARK and size - data < _BLOCK:
            listing.warnings.append(f"has {size - data} bytes behind its end, which are passed over")
        else:
            self._add_fault(f"is truncated or damaged from byte {end} to byte {following or size}", end)
        return following

    def _ends_an_archive(self, end: int, following: int) -> bool:
        """Returns whether the zeros between two members are as many as a writer puts at the end of an archive."""
        if (following - self._start) % _RECORD == 0:
            return _END_MARK <= following - end < _END_MARK + _RECORD
        # Some writers do not pad. In a file that is padded as a whole, two blocks of zeros were a small member.
        is_padded = (self._file.size - self._start) % _RECORD == 0
        return following - end == _END_MARK and not is_padded

    def _check_ending(self, end: int) -> None:
        """Records a fault or a warning if the file ends in too few or too many zeros."""
        zeros, length = self._file.size - end, self._file.size - self._start
        longest_record = max(_RECORD, min(length & -length, _LONGEST_RECORD))
        if zeros < _BLOCK:
            self._add_fault("is truncated or damaged", end)
        elif zeros >= _END_MARK + longest_record:
            text = f"ends in {zeros} bytes of zeros, as an unfinished download does"
            if self._zeroed_member(end):
                self._add_fault(f"{text},", end)
            else:
                self._listings[-1].warnings.append(f"{text}; any members that lay there are lost")

    def _add_fault(self, text: str, end: int) -> Fault:
        listing = self._listings[-1]
        if self._last is not None:
            text += f" after the member {self._last!r}"
        before = next(reversed(listing.members), None)
        self._open_fault = Fault(text, self._zeroed_member(end), [before] if before else [])
        listing.faults.append(self._open_fault)
        return self._open_fault

    def _zeroed_member(self, end: int) -> str | None:
        """Returns the member just before `end`, if the zeros at `end` start within its data."""
        offset, length = self._listings[-1].members.get(self._last or "", (0, 0))
        if length == 0 or not 0 <= end - (offset + length) < _BLOCK:
            return None
        return self._last if self._read(offset + length - 1, 1) == self._read(end, 1) == b"\0" else None

    def _read(self, offset: int, length: int) -> bytes:
        self._opened.seek(min(offset, self._file.size))
        return self._opened.read(length)


class _Bounded:
    """A file that refuses long reads, since tarfile would allocate whatever length a damaged header states."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self.seek, self.tell = file, file.seek, file.tell

    def read(self, length: int) -> bytes:
        if not 0 <= length <= _LONGEST_HEADER:
            raise tarfile.ReadError(f"a header of {length} bytes")
        return self._file.read(length)
