"""Reads the members of a tar in one pass, from a stream that cannot seek.

`tarfile` would stop silently at a damaged header, and takes several times as long for each member. This reads ustar,
GNU and POSIX headers, and after damage goes on from the next block that is a header.
"""

import posixpath
import tarfile
import zlib
from collections.abc import Generator, Iterator
from typing import IO, NamedTuple

from flowlayers.data.pieces import PieceReader
from flowlayers.data.tar_headers import plain_headers

_BLOCK, _RECORD = tarfile.BLOCKSIZE, tarfile.RECORDSIZE
_ZEROS = bytes(_BLOCK)
_FILES = (tarfile.REGTYPE, tarfile.AREGTYPE, tarfile.CONTTYPE)
_WITHOUT_DATA = (tarfile.LNKTYPE, tarfile.SYMTYPE, tarfile.CHRTYPE, tarfile.BLKTYPE, tarfile.DIRTYPE, tarfile.FIFOTYPE)
_PAX = (tarfile.XHDTYPE, tarfile.SOLARIS_XHDTYPE)
_EXTENSIONS = (*_PAX, tarfile.XGLTYPE, tarfile.GNUTYPE_LONGNAME, tarfile.GNUTYPE_LONGLINK)
_LONGEST_EXTENSION = 1 << 20
_LONGEST_NAME = 4096
_LEAST_VIEW = 4096


class Member(NamedTuple):
    """A member whose first header is at `offset`. `data` is None if it is no plain file, or is over the limit.

    `data` may be a view, which keeps the whole piece that it lies in from being freed.
    """

    name: str
    offset: int
    size: int
    is_file: bool
    data: bytes | memoryview | None


class Damage(NamedTuple):
    """A stretch in which members may have been lost. `member` is the one that it lies in, if that is known."""

    text: str
    member: str | None = None


class Joint(NamedTuple):
    """The end of one archive, where another follows at `offset`."""

    offset: int


def members(stream: IO[bytes] | PieceReader, offset: int, limit: int) -> Iterator[Member | Damage | Joint]:
    """Yields what a tar holds from `offset`, where `stream` stands, without its folders."""
    start, extended = offset, dict[bytes, bytes]()
    while True:
        if start == offset and isinstance(stream, PieceReader):
            start = offset = yield from _plain_members(stream, offset, limit)
        block = stream.read(_BLOCK)
        if (header := _parse(block, extended)) is None:
            end, has_only_zeros = offset, not extended
            while block and header is None:
                has_only_zeros &= _ZEROS.startswith(block)
                offset += len(block)
                header = _parse(block := stream.read(_BLOCK), {})
            if header is None:
                if not has_only_zeros or offset - end < _BLOCK:
                    yield Damage(f"is truncated or damaged from byte {end}")
                return
            is_joint = has_only_zeros and _ends_an_archive(end, offset)
            yield Joint(offset) if is_joint else Damage(f"is damaged from byte {end} to byte {offset}")
            start, extended = offset, {}
        name, kind, size = header
        is_file = kind in _FILES and not any(key.startswith(b"GNU.sparse") for key in extended)
        padded, is_kept = size + -size % _BLOCK, kind in _EXTENSIONS or (is_file and size <= limit)
        data = stream.read(size) if is_kept else None
        if len(data or b"") + _skip(stream, padded - size if is_kept else padded) < padded:
            yield Damage("is truncated", None if kind in _EXTENSIONS else name)
            return
        offset += _BLOCK + padded
        if kind == tarfile.GNUTYPE_LONGNAME:
            extended[b"path"] = (data or b"").partition(b"\0")[0]
        elif kind in _PAX:
            extended |= _pax_records(data or b"")
        elif kind not in _EXTENSIONS:
            if kind != tarfile.DIRTYPE:
                yield Member(name, start, size, is_file, data)
            start, extended = offset, {}


def _plain_members(stream: PieceReader, offset: int, limit: int) -> Generator[Member, None, int]:
    """Yields the usual members that come next in the present piece, and returns the offset after them."""
    while headers := plain_headers(piece := stream.unread, limit):
        for at, name_length, size, _ in headers:
            name = posixpath.normpath(str(piece[at : at + name_length], "utf-8", "surrogateescape"))
            data = piece[at + _BLOCK : at + _BLOCK + size]
            yield Member(name, offset + at, size, True, data if size >= _LEAST_VIEW else data.tobytes())
        stream.skip(end := headers[-1][-1])
        offset += end
    return offset


def _parse(block: bytes, extended: dict[bytes, bytes]) -> tuple[str, bytes, int] | None:
    """Returns the name, the type and the data's length that a header states, or None if the block is no header."""
    try:
        if len(block) < _BLOCK or not _has_checksum(block, _number(block[148:156])):
            return None
        kind, name = block[156:157], block[:100].partition(b"\0")[0]
        if block[345] and block[257:263] == b"ustar\0":
            name = block[345:500].partition(b"\0")[0] + b"/" + name
        size = _number(block[124:136])
        if kind not in _EXTENSIONS:
            name, size = extended.get(b"path", name), int(extended.get(b"size", size))
    except ValueError:
        return None
    if size < 0 or not 0 < len(name) <= _LONGEST_NAME or (kind in _EXTENSIONS and size > _LONGEST_EXTENSION):
        return None
    if kind == tarfile.AREGTYPE and name.endswith(b"/"):
        kind = tarfile.DIRTYPE
    return posixpath.normpath(name.decode(errors="surrogateescape")), kind, 0 if kind in _WITHOUT_DATA else size


def _has_checksum(block: bytes, stated: int) -> bool:
    """The checksum is the sum of the bytes with its own as spaces. Adler-32 sums up to 256 bytes without wrapping."""
    total = (zlib.adler32(block[:256], 0) & 0xFFFF) + (zlib.adler32(block[256:], 0) & 0xFFFF)
    return total - sum(block[148:156]) + 8 * ord(" ") == stated


def _number(field: bytes) -> int:
    if field[0] == 0x80:  # GNU's form for numbers too large for octal
        return int.from_bytes(field[1:], "big")
    return int(field.partition(b"\0")[0].strip() or b"0", 8)


def _pax_records(data: bytes) -> dict[bytes, bytes]:
    """Parses lines of `LENGTH KEY=VALUE`. If they are damaged, the result has a size that no header accepts."""
    records, at = {}, 0
    while at < len(data):
        digits = data[at : at + 8].partition(b" ")[0]
        line = data[at + len(digits) + 1 : at + int(digits)] if digits.isdigit() else b""
        key, equals, value = line.partition(b"=")
        if not equals or not value.endswith(b"\n"):
            return {b"size": b"-1"}
        records[key], at = value[:-1], at + int(digits)
    return records


def _ends_an_archive(end: int, following: int) -> bool:
    """Returns whether the zeros between two members are as many as a writer puts at the end of an archive."""
    zeros = following - end
    return zeros == 2 * _BLOCK or (following % _RECORD == 0 and 2 * _BLOCK <= zeros < 2 * _BLOCK + _RECORD)


def _skip(stream: IO[bytes] | PieceReader, count: int) -> int:
    done = 0
    while done < count and (piece := stream.read(min(count - done, _LONGEST_EXTENSION))):
        done += len(piece)
    return done
