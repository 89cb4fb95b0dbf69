"""Turns paths and URLs into the locations of files, which are opened only when they are needed."""

import dataclasses
import functools
import os
import posixpath
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

from flowlayers.checks import whole
from flowlayers.data.range_cache import RangeCache
from flowlayers.data.remote import Download, RemoteFile, retry
from flowlayers.data.servers import HttpServer, PerProcess, Server, connect, without_credentials
from flowlayers.data.storage import File, LocalFile, Paths, expand, is_url, without_indexes
from flowlayers.errors import DataError
from flowlayers.stream.background import for_each

_PLAIN_URL = re.compile(r"(?:https?|s3)://[^/]+/[^?#*]*[^?#*/]")
"""A URL whose server can also open its neighbours, since fsspec takes nothing from its last part but a name."""


@dataclass(frozen=True, slots=True)
class Location:
    """Where a file is: on disk at `path`, or on `server`, whose file system calls it `path`."""

    path: str
    server: Server | None = None
    readahead: bool = True
    retries: int = 0
    cache: PerProcess[RangeCache] | None = None

    @property
    def address(self) -> str:
        """Its absolute path or URL."""
        return self.server.system.unstrip_protocol(self.path) if self.server else os.path.realpath(self.path)

    @property
    def name(self) -> str:
        """What to call it in messages."""
        return without_credentials(self.address) if self.server else self.path

    @property
    def file_name(self) -> str:
        """Its name within its folder, the same on disk as behind an HTTP server."""
        name = posixpath.basename(self.path)
        return unquote(name) if isinstance(self.server, HttpServer) else name

    def beside(self, name: str) -> "Location":
        """Returns the location of another file in the same folder."""
        return dataclasses.replace(self, path=posixpath.join(posixpath.dirname(self.path), name), cache=None)

    def open(self) -> File:
        """Opens the file. If its server sends only whole files, that downloads it."""
        if self.server is None:
            return LocalFile(self.path, self.readahead)
        file = RemoteFile(self.server, self.path, self.retries, self.cache)
        return file if file.has_ranges else Download(file)


def locate(
    paths: Paths, readahead: bool, retries: int, options: Mapping[str, Any] | None, cache_bytes: int = 0
) -> list[Location]:
    """Returns the files that `paths` names. No server is asked, unless a URL has a `*`."""
    retries, cache_bytes = whole("retries", retries, 0), whole("cache_bytes", cache_bytes, 0)
    locations: list[Location] = []
    servers: dict[str, Server] = {}
    for path in expand(paths):
        if not is_url(path):
            locations.append(Location(path, readahead=readahead))
            continue
        if _PLAIN_URL.fullmatch(path) and "::" not in path:
            folder, _, name = path.rpartition("/")
            server = servers[folder] = servers.get(folder) or connect(path, options)
            matches = [f"{server.path.rpartition('/')[0]}/{name}"]
        else:
            matches = _matches(server := connect(path, options), path, retries)
        locations += [Location(match, server, retries=retries) for match in matches]
    if cache_bytes:
        cache = PerProcess(RangeCache, cache_bytes, [each.address for each in locations if each.server])
        return [dataclasses.replace(each, cache=cache) for each in locations]
    return locations


def _matches(server: Server, url: str, retries: int) -> list[str]:
    if "*" not in server.path.partition("?")[0]:
        return [server.path]
    name = without_credentials(url)
    if matches := sorted(retry(name, retries, functools.partial(server.system.glob, server.path))):
        return without_indexes(matches)
    raise DataError(f"nothing matches {name}")


def open_files(paths: Paths, readahead: bool, retries: int, options: Mapping[str, Any] | None) -> list[File]:
    """Returns the files that `paths` names, local or remote."""
    return open_all(locate(paths, readahead, retries, options))


def open_all(locations: Sequence[Location]) -> list[File]:
    """Opens files, and those on servers side by side."""
    return for_each(Location.open, locations, any(location.server for location in locations))
