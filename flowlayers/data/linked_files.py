"""Reads the image files that a table or an annotation file names: under a folder or a URL, or at URLs of their own."""

import io
import os
import posixpath
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlsplit

from flowlayers.data.list_paths import PathFinder
from flowlayers.data.remote import UnavailableError, retry
from flowlayers.data.servers import connect, without_credentials
from flowlayers.data.storage import File, is_url, read_files, too_long
from flowlayers.errors import DataError
from flowlayers.stream.background import concurrently
from flowlayers.stream.worker import check_stopped

_WEB = ("http", "https")


def folder_of(file: File) -> str:
    """Returns the folder or the URL that a file lies in."""
    if not is_url(file.name):
        return os.path.dirname(file.name)
    return posixpath.dirname(file.address.partition("?")[0] if is_url(file.address) else file.name)


class LinkedFiles:
    """The files that `place` names by paths from `root`. Those over `limit` bytes are not read.

    `options` are for fsspec. They may hold credentials, so they are given only to the server of `root`.
    """

    def __init__(self, place: str, root: str, limit: int, retries: int, options: Mapping[str, Any] | None) -> None:
        self._limit, self._retries, self._options = limit, retries, options
        self._shown_root = root if is_url(root) else os.path.expanduser(root)
        self._root = root.rstrip("/") + "/" if is_url(root) else os.path.abspath(self._shown_root)
        self._finder = None if is_url(root) else PathFinder(place, Path(self._root))
        self._lacks_suffixes = False
        self.is_remote = is_url(root)

    def finds_any(self, paths: Sequence[str]) -> bool:
        """Learns from some paths how all of them are written. Returns False if they are local, and none exists."""
        self.is_remote |= any(map(is_url, paths))
        paths = [path for path in paths if _is_usable(path) and not is_url(path)]
        if self._finder is None or not paths:
            return True
        finder = self._finder
        finder.learn_prefix(paths)
        if any(finder.is_file(finder.local(path)) for path in paths):
            return True
        self._lacks_suffixes = True
        return any(finder.is_file(self.key(path)) for path in paths)

    def key(self, path: str) -> str:
        """Returns the path as it is written here, from the root."""
        if is_url(path):
            return without_credentials(path)
        try:
            return self._spelt(path)
        except DataError:
            return path

    def describe(self, path: str) -> str:
        """Returns where the file is looked for, for messages."""
        root = without_credentials(self._shown_root) if is_url(self._shown_root) else self._shown_root
        return self.key(path) if is_url(path) else os.path.join(root, self.key(path))

    def read(self, paths: Sequence[str]) -> list[bytes | str]:
        """Returns each file's bytes, or a string that says why the record is bad."""
        found: list[bytes | str] = [""] * len(paths)
        local: dict[int, bytes] = {}
        urls: dict[int, str] = {}
        for row, path in enumerate(paths):
            check_stopped()
            try:
                spelt = self._spelt(path)
            except DataError as error:
                found[row] = str(error)
                continue
            if is_url(spelt):
                urls[row] = spelt
            elif self._finder is None:
                is_web = urlsplit(self._root).scheme in _WEB
                urls[row] = self._root + (quote(spelt) if is_web else spelt)
            else:
                local[row] = os.path.join(os.fsencode(self._root), spelt.encode())
        for (row, whole_path), data in zip(local.items(), read_files(list(local.values()), self._limit), strict=True):
            found[row] = data or read_file(whole_path, self._limit)
        for row, downloaded in zip(urls, concurrently(self._download, list(urls.values())), strict=True):
            found[row] = downloaded
        return found

    def checksums(self, paths: Sequence[str]) -> list[int | None]:
        """Hashes files for a fingerprint, except those at URLs of their own, which may come and go."""
        files = self.read([path for path in paths if not is_url(path)])
        return [zlib.crc32(data) if isinstance(data, bytes) else None for data in files]

    def _spelt(self, path: str) -> str:
        if not _is_usable(path):
            raise DataError("has a path that no file can have")
        if is_url(path):
            return path
        if self._finder is None:
            return posixpath.normpath(path.replace("\\", "/")).lstrip("/")
        return self._finder.local(self._finder.with_suffix(path) if self._lacks_suffixes else path)

    def _download(self, url: str) -> bytes | str:
        own, root = urlsplit(url), urlsplit(self._root)
        if own.scheme not in (*_WEB, root.scheme) or "::" in url.partition("://")[0]:
            return (
                f"has a URL whose protocol is neither HTTP nor the root's; give root='{own.scheme}://...' to allow it"
            )
        server = connect(url, self._options if own[:2] == root[:2] else None)

        def fetch() -> bytes:
            server.download(server.path, out := _BoundedBuffer(self._limit))
            return out.getvalue()

        try:
            return retry(without_credentials(url), self._retries, fetch) or "is an empty file"
        except UnavailableError:
            return "cannot be read: it does not exist, or access is denied"
        except _TooLongError:
            return f"is over max_record_bytes={self._limit}"


def read_file(path: bytes, limit: int) -> bytes | str:
    """Returns a local file's bytes, or a string that says why it cannot be read."""
    try:
        with open(path, "rb", buffering=0) as file:
            if (size := os.fstat(file.fileno()).st_size) > limit:
                return too_long(size, limit)
            return file.read(size) or "is an empty file"
    except OSError as error:
        return f"cannot be read: {error.strerror}"


def _is_usable(path: str) -> bool:
    try:
        return b"\0" not in path.encode() and (not is_url(path) or bool(urlsplit(path).scheme))
    except ValueError:  # half a surrogate pair, or a URL that cannot be parsed
        return False


class _TooLongError(DataError):
    """A download that has passed its limit."""


class _BoundedBuffer(io.BytesIO):
    def __init__(self, limit: int) -> None:
        self._limit = limit

    def write(self, data: Any) -> int:
        if self.tell() + len(data) > self._limit:
            raise _TooLongError
        return super().write(data)
