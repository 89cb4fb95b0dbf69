"""Makes single requests for remote files, and reports which version of the file each reply came from."""

import asyncio
import concurrent.futures
import contextlib
import os
import re
import selectors
import threading
from collections.abc import Awaitable, Callable, Coroutine, Generator, Mapping
from dataclasses import dataclass
from typing import IO, Any, Generic, TypeVar
from urllib.parse import urlsplit

import numpy as np

from flowlayers.errors import SettingError
from flowlayers.extras import extra
from flowlayers.stream.worker import check_stopped

T = TypeVar("T")
STALL_SECONDS = 30.0
"""A request fails once the server has been silent for this long. One that makes progress has no time limit."""
_PIECE = 1 << 20
_CONNECTIONS = 100  # as many as aiohttp allows; botocore's own limit is 10
_CONTENT_RANGE = re.compile(r"bytes[ =](\d+)-(\d+)/(\d+|\*)", re.IGNORECASE)
_VERSION_FIELDS = (
    *("ETag", "etag", "generation", "blob_id"),
    *("Last-Modified", "LastModified", "last_modified", "mtime", "modify", "created"),
)


class PerProcess(Generic[T]):
    """Holds `make(*arguments)` for each process, so that a forked or unpickled copy shares no connection or lock."""

    def __init__(self, make: Callable[..., T], *arguments: Any) -> None:
        self._make, self._arguments = make, arguments
        # A child keeps its parent's value too, as freeing it would close connections that the two processes share.
        self._by_process: dict[int, T] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._make, *self._arguments)

    def get(self) -> T:
        """Returns this process's value, and makes it on first use."""
        process = os.getpid()
        if process not in self._by_process:
            self._by_process.setdefault(process, self._make(*self._arguments))
        return self._by_process[process]


@dataclass(frozen=True)
class Reply:
    """A server's reply: the size and version of the whole file if it states them, and the requested bytes.

    If the server sent something other than the requested range, `data` is None and `offered` describes what it sent.
    """

    size: int | None = None
    version: str | None = None
    data: bytes | memoryview | None = None
    offered: str = ""


def _start_loop() -> asyncio.AbstractEventLoop:
    """Starts a loop that uses poll. fsspec's uses epoll, so a forked child's exit would break its connections."""
    loop = asyncio.SelectorEventLoop(selectors.PollSelector())
    threading.Thread(target=loop.run_forever, name="HTTP requests", daemon=True).start()
    return loop


_loop = PerProcess(_start_loop)


def without_credentials(url: str) -> str:
    """Returns the URL without the password or signature that it may carry, for messages."""
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


def connect(url: str, options: Mapping[str, Any] | None) -> "Server":
    """Returns the server of a URL."""
    kinds = {"http": HttpServer, "https": HttpServer, "s3": S3Server}
    return kinds.get(urlsplit(url).scheme, Server)(url, dict(options or {}))


class Server:
    """Wraps an fsspec file system. Each process opens its own, as connections survive neither a fork nor pickling."""

    describes_in_replies = False
    """Whether `read` accepts a range past the file's end, and its reply may state the size and the version."""

    def __init__(self, url: str, options: dict[str, Any]) -> None:
        self.keeps_copies = url.startswith(("simplecache::", "filecache::"))
        """Whether fsspec reads a whole local copy, which does not change with the original."""
        self.has_ranges = True
        """False once a file has been found that it sends only whole."""
        self._opened = PerProcess(self._open, url, options)
        self.path: str = self._opened.get()[1]
        """The URL as the file system names it."""

    @classmethod
    def _open(cls, url: str, options: Mapping[str, Any]) -> tuple[Any, str]:
        fsspec = extra("fsspec", "remote", "a URL")
        try:
            return fsspec.url_to_fs(url, **options)
        except (ImportError, ValueError) as error:  # fsspec names the package that another protocol needs
            raise SettingError(f"cannot open {without_credentials(url)}: {error}") from error

    @property
    def system(self) -> Any:
        """The file system of this process."""
        return self._opened.get()[0]

    def describe(self, path: str) -> Reply:
        """Returns the file's size and version as they are now."""
        self.system.invalidate_cache(path)
        details = self.system.info(path)
        version = next((f"{name} {details[name]}" for name in _VERSION_FIELDS if details.get(name) is not None), None)
        return Reply(details.get("size"), version)

    def read(self, path: str, start: int, stop: int) -> Reply:
        """Returns the bytes from `start` to `stop`, or to the end of the file."""
        data = bytes(self.system.cat_file(path, start=start, end=stop))
        return Reply(data=data) if len(data) <= stop - start else Reply(offered=f"{len(data)} bytes")

    def download(self, path: str, out: IO[bytes]) -> Reply:
        """Writes the whole file to `out`."""
        with self.system.open(path, "rb") as file:
            while piece := file.read(_PIECE):
                check_stopped()
                out.write(piece)
        return Reply()

    def stream(self, path: str) -> Generator[Reply]:
        """Yields the whole file piece by piece, and reads no further than it is asked to."""
        with self.system.open(path, "rb") as file:
            while piece := file.read(_PIECE):
                yield Reply(data=piece)


class S3Server(Server):
    """Reads with S3's own call, whose reply names the range and the version. That spares a request for each read."""

    @classmethod
    def _open(cls, url: str, options: Mapping[str, Any]) -> tuple[Any, str]:
        configured = extra("fsspec.config", "remote", "a URL").conf.get("s3", {})
        config = options.get("config_kwargs") or configured.get("config_kwargs") or {}
        return super()._open(url, {**options, "config_kwargs": {"max_pool_connections": _CONNECTIONS, **config}})

    def read(self, path: str, start: int, stop: int) -> Reply:
        bucket, key, version = self.system.split_path(path)
        request = {"Bucket": bucket, "Key": key, "Range": f"bytes={start}-{stop - 1}", **self.system.req_kw}
        response = self.system.call_s3("get_object", **request, **({"VersionId": version} if version else {}))
        stated = response.get("ContentRange", "")
        size, length = _check_range(stated, start, stop)

        async def receive() -> memoryview | None:
            with contextlib.closing(response["Body"]) as body:
                return await _receive(body, length) if length is not None else None

        tag = response.get("ETag")
        return Reply(size, f"ETag {tag}" if tag else None, _run(receive(), self.system.loop), "" if length else stated)


class HttpServer(Server):
    """Makes its requests on fsspec's session, because fsspec's own calls do not show a reply's headers."""

    describes_in_replies = True

    @classmethod
    def _open(cls, url: str, options: Mapping[str, Any]) -> tuple[Any, str]:
        extra("fsspec.implementations.http", "remote", "a URL")
        aiohttp = extra("aiohttp", "remote", "a URL")
        defaults: dict[str, Any] = {"loop": _loop.get()}
        if "timeout" not in (options.get("client_kwargs") or {}) and "get_client" not in options:
            defaults["timeout"] = aiohttp.ClientTimeout(total=None, sock_connect=STALL_SECONDS, sock_read=STALL_SECONDS)
        return super()._open(url, {**defaults, **options})

    def describe(self, path: str) -> Reply:
        async def receive(response: Any) -> Reply:
            if response.method == "HEAD" and not response.ok:  # a signed URL allows only GET
                return Reply()
            response.raise_for_status()
            return Reply(_whole_size(response), _version(response))

        with contextlib.suppress(extra("aiohttp", "remote").ServerDisconnectedError):
            if (reply := self._request("HEAD", path, {}, receive)).size is not None:
                return reply
        return self._request("GET", path, {}, receive)

    def read(self, path: str, start: int, stop: int) -> Reply:
        async def receive(response: Any) -> Reply:
            stated = response.headers.get("Content-Range", "")
            if response.status == 416:
                total = stated.rpartition("/")[2]
                return Reply(int(total) if total.isdecimal() else None, offered="none, as the file is shorter")
            response.raise_for_status()
            version = _version(response)
            if not stated and response.status != 206:
                return Reply(_whole_size(response), version, offered="the whole file")
            size, length = _check_range(stated, start, stop)
            if length is None:
                return Reply(size, version, offered=stated or "a range that it did not name")
            if _is_encoded(response):
                return Reply(size, version, offered=f"{stated}, compressed")
            if (data := await _receive_all(response.content, length)) is None:
                return Reply(size, version, offered=f"more than the {stated} that it named")
            return Reply(size, version, data)

        # With aiohttp's smaller buffer, the socket would be paused and resumed for each piece.
        return self._request("GET", path, {"Range": f"bytes={start}-{stop - 1}"}, receive, read_bufsize=_PIECE)

    def download(self, path: str, out: IO[bytes]) -> Reply:
        async def receive(response: Any) -> Reply:
            response.raise_for_status()
            async for piece in response.content.iter_chunked(_PIECE):
                out.write(piece)
            return Reply(_whole_size(response), _version(response))

        return self._request("GET", path, {}, receive)

    def stream(self, path: str) -> Generator[Reply]:
        loop = self.system.loop
        response = _run(self._send("GET", path, {}), loop)
        try:
            response.raise_for_status()
            while piece := _run(response.content.read(_PIECE), loop):
                yield Reply(_whole_size(response), _version(response), piece)
        finally:
            loop.call_soon_threadsafe(response.close)

    def _request(
        self, method: str, url: str, headers: dict[str, str], receive: Callable[[Any], Awaitable[T]], **defaults: Any
    ) -> T:
        async def request() -> T:
            async with await self._send(method, url, headers, **defaults) as response:
                return await receive(response)

        return _run(request(), self.system.loop)

    async def _send(self, method: str, url: str, headers: dict[str, str], **defaults: Any) -> Any:
        """Returns the response as soon as its headers have come."""
        options = defaults | self.system.kwargs
        options["headers"] = {**(options.get("headers") or {}), "Accept-Encoding": "identity", **headers}
        session = await self.system.set_session()
        return await session.request(method, self.system.encode_url(url), **options)


async def _receive(body: Any, length: int) -> memoryview:
    """Reads up to `length` bytes into one buffer. Joining the pieces at the end would need twice the memory."""
    data, done = np.empty(length, np.uint8).data, 0
    while done < length and (piece := await body.read(min(length - done, _PIECE))):
        data[done : done + len(piece)] = piece
        done += len(piece)
    return data[:done]


async def _receive_all(content: Any, length: int) -> memoryview | None:
    """Reads an HTTP body in the pieces in which it came, and returns None if it has more than `length` bytes."""
    data, done = np.empty(length, np.uint8), 0
    async for piece, _ in content.iter_chunks():
        if done + len(piece) > length:
            return None
        data[done : done + len(piece)] = np.frombuffer(piece, np.uint8)  # NumPy copies without the GIL.
        done += len(piece)
    return data.data[:done]


def _run(coroutine: Coroutine[Any, Any, T], loop: asyncio.AbstractEventLoop) -> T:
    """Runs a request on the loop's thread. Closing the stream, or Ctrl-C, ends it at once."""
    future = asyncio.run_coroutine_threadsafe(coroutine, loop)
    try:
        while not future.done():
            check_stopped()
            with contextlib.suppress(concurrent.futures.TimeoutError):
                future.exception(timeout=0.1)
        return future.result()
    finally:
        future.cancel()


def _check_range(stated: str, start: int, stop: int) -> tuple[int | None, int | None]:
    """Parses a Content-Range into the file's size and the range's length, which is None for a wrong range."""
    if not (match := _CONTENT_RANGE.fullmatch(stated.strip())):
        return None, None
    first, end, size = int(match[1]), int(match[2]) + 1, None if match[3] == "*" else int(match[3])
    end = min(end, size or end)  # some servers repeat the range that was asked for, past the end of the file
    is_right = first == start and (end == stop or (start < end < stop and size in (end, None)))
    return size, end - first if is_right else None


def _is_encoded(response: Any) -> bool:
    return response.headers.get("Content-Encoding", "identity") not in ("identity", "")


def _whole_size(response: Any) -> int | None:
    return None if _is_encoded(response) else response.content_length


def _version(response: Any) -> str | None:
    """Returns the ETag, or else the date. A proxy may mark the same ETag as weak in one reply and not in the next."""
    name = next((name for name in ("ETag", "Last-Modified") if response.headers.get(name)), None)
    return f"{name} {response.headers[name].removeprefix('W/')}" if name else None
