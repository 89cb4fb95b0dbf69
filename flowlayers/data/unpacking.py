"""Compressed tars and zip files, unpacked into temporary files so that commands can read them as they read tars."""

import bz2
import contextlib
import gzip
import lzma
import posixpath
import shutil
import stat
import struct
import tarfile
import tempfile
import weakref
import zipfile
import zlib
from collections.abc import Callable, Iterator
from typing import IO, Any

from flowlayers.data.storage import File, LocalFile, Paths
from flowlayers.data.tar import Tar
from flowlayers.data.tar_classes import Levels
from flowlayers.data.tar_members import Fault, TarListing, compression_of, is_data, list_tar, starts_as_tar
from flowlayers.errors import DataError

_OPENERS: dict[str, Callable[[IO[bytes]], Any]] = {"gzip": gzip.open, "bzip2": bz2.open, "xz": lzma.open}
_DAMAGE = (EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile)
_PIECE = 1 << 20
_ENCRYPTED, _CHECKSUM_FOLLOWS, _UTF8_NAME = 0x1, 0x8, 0x800
_LOCAL_HEADER = struct.Struct("<6xH6xI8xHH")  # flags, checksum, and the lengths of the name and of the extra field
_LOCAL_MAGIC = b"PK\x03\x04"
_LONGEST_DESCRIPTOR = 24


class Archive(Tar):
    """A `Tar` whose files may also be compressed tars or zip files. It is valid only in this process's lifetime."""

    _unpacks = True
    _caches = False

    def __init__(self, path: Paths, **options: Any) -> None:
        self._scratch = _Scratch()
        self._zip_listings: dict[str, TarListing] = {}
        super().__init__(path, **options)

    def _use_stored_index(self) -> bool:
        return False

    def _readable(self, file: File) -> File:
        kind = compression_of(file.read(0, tarfile.BLOCKSIZE))
        if kind is None:
            return file
        if kind not in (*_OPENERS, "zip"):
            raise DataError(f"{file.name} is compressed with {kind}, which is not supported; decompress it first")
        with _unpacking_errors(file.name), file.open() as packed, self._scratch.new_file() as plain:
            if kind == "zip":
                self._zip_listings[plain.name] = _unzip(packed, plain, file.name, self._limit)
            else:
                _decompress(_OPENERS[kind](packed), plain, file.name)
        return _Unpacked(plain.name, file.name)

    def _list(self, file: File) -> list[TarListing]:
        listing = self._zip_listings.pop(file.path, None) if isinstance(file, _Unpacked) else None
        return list_tar(file) if listing is None else [listing]

    def _is_tree_of_images(self, levels: Levels) -> bool:
        return True


class _Scratch:
    """A temporary folder, which is deleted with the last copy of its source."""

    def __init__(self) -> None:
        self._folder = tempfile.mkdtemp(prefix="flowlayers-")
        weakref.finalize(self, shutil.rmtree, self._folder, ignore_errors=True)

    def new_file(self) -> IO[bytes]:
        return tempfile.NamedTemporaryFile(dir=self._folder, delete=False)


class _Unpacked(LocalFile):
    """An archive's contents, under the archive's own name."""

    def __init__(self, path: str, name: str) -> None:
        super().__init__(path)
        self.path, self.name = path, name


@contextlib.contextmanager
def _unpacking_errors(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, *_DAMAGE) as error:
        if getattr(error, "errno", None):  # gzip and bz2 report damage as an OSError with no number
            place = tempfile.gettempdir()
            raise DataError(f"cannot unpack {name} in {place}: {error}; TMPDIR chooses another folder") from error
        raise DataError(f"{name} is truncated or damaged ({error}); fetch it again") from error


def _decompress(stream: IO[bytes], plain: IO[bytes], name: str) -> None:
    with stream:
        head = stream.read(tarfile.BLOCKSIZE)
        if not starts_as_tar(head):
            raise DataError(
                f"{name} is compressed, but what it holds is not a tar file: that starts with {head[:12]!r}"
            )
        plain.write(head)
        shutil.copyfileobj(stream, plain, _PIECE)


def _unzip(packed: IO[bytes], plain: IO[bytes], place: str, limit: int) -> TarListing:
    """Concatenates the data members into `plain`. No name is used as a path, so none can escape the folder."""
    listing = TarListing()
    try:
        archive = zipfile.ZipFile(packed)
    except (ValueError, NotImplementedError) as error:
        raise zipfile.BadZipFile(error) from error
    with archive:
        _check_directory(packed, archive.infolist(), place)
        for member in archive.infolist():
            name = _name_of(member)
            if member.filename.endswith(("/", "\\")) or not is_data(name):
                continue
            if member.flag_bits & _ENCRYPTED:
                raise DataError(f"{place}: {name!r} is encrypted; unzip it first")
            if stat.S_ISLNK(member.external_attr >> 16):
                raise DataError(f"{place}: {name!r} is a link; zip the file that it leads to")
            start = plain.tell()
            if member.file_size > limit:  # it is a bad record by its length alone, so it is never read
                listing.add(name, (start, min(member.file_size, 1 << 48)), place)
                continue
            try:
                with archive.open(member) as contents:
                    shutil.copyfileobj(contents, plain, _PIECE)
                if plain.tell() - start != member.file_size:
                    raise zipfile.BadZipFile(f"{name!r} is not as long as it says")
            except NotImplementedError as error:
                raise DataError(f"{place}: {name!r} cannot be unpacked ({error}); unzip it first") from error
            except (ValueError, *_DAMAGE) as error:
                listing.faults.append(Fault(f"is damaged ({error})", name))
            listing.add(name, (start, plain.tell() - start), place)
    return listing


def _name_of(member: zipfile.ZipInfo) -> str:
    """Windows may write backslashes, and macOS and Linux write UTF-8 without always saying so."""
    name = member.filename
    if not member.flag_bits & _UTF8_NAME:
        with contextlib.suppress(UnicodeError):
            name = name.encode("cp437").decode()
    return posixpath.normpath(name.replace("\\", "/"))


def _check_directory(packed: IO[bytes], members: list[zipfile.ZipInfo], place: str) -> None:
    """Compares the directory with the members' own headers. zipfile trusts it, and reads only a file's last one."""
    starts, ends = {member.header_offset for member in members}, [0]
    size = packed.seek(0, 2)
    for member in members:
        if not 0 <= member.header_offset <= size - _LOCAL_HEADER.size:
            raise zipfile.BadZipFile(f"{member.filename!r} lies outside the file")
        packed.seek(member.header_offset)
        flags, checksum, name_length, extra_length = _LOCAL_HEADER.unpack(packed.read(_LOCAL_HEADER.size))
        name = packed.read(name_length).decode("utf-8" if flags & _UTF8_NAME else "cp437", "replace")
        if name != member.orig_filename or (checksum != member.CRC and not flags & _CHECKSUM_FOLLOWS):
            raise zipfile.BadZipFile(f"the directory and the header of {member.filename!r} disagree")
        ends.append(min(packed.tell() + extra_length + member.compress_size, size))
    for end in ends:
        packed.seek(end)
        found = packed.read(_LONGEST_DESCRIPTOR + len(_LOCAL_MAGIC)).find(_LOCAL_MAGIC)
        if found >= 0 and end + found not in starts:
            raise DataError(
                f"{place} has members that its directory does not list, at byte {end + found}; it is damaged, or"
                " several zip files were joined"
            )
