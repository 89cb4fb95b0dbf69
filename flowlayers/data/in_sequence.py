"""Reads files one after another, with requests for the next pieces in flight, also across the ends of files.

How far it reads ahead grows with what has been used. So the first records cost few bytes, and a long read hides the
server's latency.
"""

import io
from collections import deque
from collections.abc import Generator, Sequence
from typing import Any, Self

from flowlayers.data.locations import Location
from flowlayers.data.remote import RemoteFile, UnknownSizeError, streamed
from flowlayers.data.storage import File
from flowlayers.stream.background import CALLS_AT_ONCE, Background

_LEAST_AHEAD, _MOST_AHEAD = 1 << 17, 32 << 20
_PIECES_AHEAD = 8
_LEAST_PIECE = 1 << 16
_FILES_AHEAD = 8
_BUFFER = 1 << 16
_LEAST_READ = 512  # so that `peek` shows a file's whole first header, however the network has cut it up

_Piece = Background[Any] | Location | None
"""A request for bytes; a file that must be streamed whole; or None, which ends a file."""


def open_for_ranges(location: Location) -> File | None:
    """Opens a file, or returns None if its server can only send it from start to end."""
    if (server := location.server) is None:
        return location.open()
    if server.has_ranges:
        try:
            if (file := RemoteFile(server, location.path, location.retries, location.cache)).has_ranges:
                return file
        except UnknownSizeError:
            pass
        server.has_ranges = False
    return None


def head_of(location: Location, length: int) -> bytes:
    """Returns the first bytes of a file, and downloads no more."""
    if (file := open_for_ranges(location)) is not None:
        return file.read(0, length)
    with _opened(_whole(location, 0)) as stream:
        return stream.read(length)


class FileSequence:
    """Gives `locations` in turn, the first from `offset`. Each must be read or closed before the next is taken."""

    def __init__(self, locations: Sequence[Location], offset: int) -> None:
        self._offset, self._used, self._ahead = offset, 0, 0
        self._plan = self._requests(locations, offset)
        self._queue: deque[tuple[int, _Piece]] = deque()
        self._is_inside_file = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._plan.close()
        while self._queue:
            self._discard()

    def next_file(self) -> io.BufferedReader:
        """Returns the next file as a stream. What was left unread of the last one is dropped."""
        while self._is_inside_file:
            if not self._queue:
                self._queue.append(next(self._plan))
                self._ahead += self._queue[0][0]
            self._is_inside_file = self._discard() is not None
        offset, self._offset, self._is_inside_file = self._offset, 0, True
        return _opened(self._pieces(offset))

    def _pieces(self, offset: int) -> Generator[bytes]:
        while True:
            self._top_up()
            length, piece = self._queue[0]
            data = piece.result() if isinstance(piece, Background) else b""
            self._discard()
            self._used += length
            if piece is None:
                self._is_inside_file = False
                return
            if isinstance(piece, Location):
                yield from _whole(piece, offset)
            else:
                yield data

    def _allowance(self) -> int:
        return min(max(self._used // 2, _LEAST_AHEAD), _MOST_AHEAD)

    def _top_up(self) -> None:
        while self._ahead < self._allowance() and len(self._queue) < 2 * CALLS_AT_ONCE:
            if (planned := next(self._plan, None)) is None:
                return
            self._queue.append(planned)
            self._ahead += planned[0]

    def _discard(self) -> _Piece:
        length, piece = self._queue.popleft()
        self._ahead -= length
        if isinstance(piece, Background):
            piece.cancel()
        return piece

    def _requests(self, locations: Sequence[Location], offset: int) -> Generator[tuple[int, _Piece]]:
        """Starts a request each time that it is advanced, and yields it after its length."""
        openings: deque[Background[File | None]] = deque()
        try:
            for number, location in enumerate(locations):
                ahead = locations[number + len(openings) : number + 1 + min(2 * number, _FILES_AHEAD)]
                openings.extend(Background(open_for_ranges, each) for each in ahead)
                if not openings[0].wait():
                    yield _MOST_AHEAD, openings.popleft()  # Its error is raised when its turn comes.
                elif (file := openings.popleft().result()) is None:
                    yield 0, location
                else:
                    while offset < file.size:
                        length = min(max(self._allowance() // _PIECES_AHEAD, _LEAST_PIECE), file.size - offset)
                        yield length, Background(file.read, offset, length)
                        offset += length
                offset = 0
                yield 0, None
        finally:
            for opening in openings:
                opening.cancel()


def _whole(location: Location, offset: int) -> Generator[bytes]:
    assert location.server is not None
    return streamed(location.server, location.path, location.name, location.retries, offset)


def _opened(pieces: Generator[bytes]) -> io.BufferedReader:
    return io.BufferedReader(_Joined(pieces), _BUFFER)


class _Joined(io.RawIOBase):
    def __init__(self, pieces: Generator[bytes]) -> None:
        self._pieces, self._rest = pieces, memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while len(self._rest) < _LEAST_READ and (piece := next(self._pieces, b"")):
            self._rest = memoryview(bytes(self._rest) + piece if self._rest else piece)
        count = min(len(buffer), len(self._rest))
        buffer[:count], self._rest = self._rest[:count], self._rest[count:]
        return count

    def close(self) -> None:
        self._pieces.close()
        super().close()
