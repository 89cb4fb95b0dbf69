"""Reads files one after another, with requests for the next pieces in flight, also across the ends of files.

It starts with a small share of the data in flight, and that grows with what has been used. So the first records cost
few bytes, and a long read hides the server's latency.
"""

import contextlib
from collections import deque
from collections.abc import Generator, Sequence
from typing import Any, Self

from flowlayers.data.locations import Location
from flowlayers.data.pieces import PieceReader
from flowlayers.data.remote import RemoteFile, UnknownSizeError, streamed
from flowlayers.data.storage import File
from flowlayers.stream.background import CALLS_AT_ONCE, Background

_LEAST_AHEAD, _MOST_AHEAD_AT_FIRST, _MOST_AHEAD = 1 << 17, 8 << 20, 32 << 20
_SHARE_AT_FIRST = 1 / 32
_PIECES_AHEAD = 8
_LEAST_PIECE = 1 << 16
_FILES_AHEAD = 8

_Piece = Background[Any] | Location | None
"""A request for bytes; a file that must be streamed whole; or None, which ends a file."""


class OpenedFiles:
    """Opens a source's files. It remembers those on servers, as opening one takes a request and its latency."""

    def __init__(self) -> None:
        self._remote: dict[Location, RemoteFile] = {}

    def open(self, location: Location) -> File | None:
        """Returns a file, or None if its server can only send it from start to end."""
        if (server := location.server) is None:
            return location.open()
        if location not in self._remote and server.has_ranges:
            with contextlib.suppress(UnknownSizeError):
                if (file := RemoteFile(server, location.path, location.retries, location.cache)).has_ranges:
                    return self._remote.setdefault(location, file)
            server.has_ranges = False
        return self._remote.get(location)

    def head(self, location: Location, length: int) -> bytes:
        """Returns the first bytes of a file, and downloads no more."""
        if (file := self.open(location)) is not None:
            return file.read(0, length)
        with contextlib.closing(PieceReader(_whole(location, 0))) as stream:
            return stream.read(length)


class FileSequence:
    """Gives `locations` in turn, the first from `offset`. Each must be read or closed before the next is taken."""

    def __init__(self, locations: Sequence[Location], offset: int, files: OpenedFiles) -> None:
        self._files, self._offset, self._used, self._ahead = files, offset, 0, 0
        self._ahead_at_first = 0
        self._plan = self._requests(locations, offset)
        self._queue: deque[tuple[int, _Piece]] = deque()
        self._is_inside_file = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._plan.close()
        while self._queue:
            self._discard()

    def next_file(self) -> PieceReader:
        """Returns the next file as a stream. What was left unread of the last one is dropped."""
        while self._is_inside_file:
            if not self._queue:
                self._queue.append(next(self._plan))
                self._ahead += self._queue[0][0]
            self._is_inside_file = self._discard() is not None
        offset, self._offset, self._is_inside_file = self._offset, 0, True
        return PieceReader(self._pieces(offset))

    def _pieces(self, offset: int) -> Generator[bytes | memoryview]:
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
        return min(max(self._ahead_at_first + self._used, _LEAST_AHEAD), _MOST_AHEAD)

    def _top_up(self) -> None:
        while self._ahead < self._allowance() and len(self._queue) < CALLS_AT_ONCE:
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
                openings.extend(Background(self._files.open, each) for each in ahead)
                if not openings[0].wait():
                    yield _MOST_AHEAD, openings.popleft()  # Its error is raised when its turn comes.
                elif (file := openings.popleft().result()) is None:
                    yield 0, location
                else:
                    if number == 0:  # The other files are taken to be about as large.
                        share = int(file.size * len(locations) * _SHARE_AT_FIRST)
                        self._ahead_at_first = min(share, _MOST_AHEAD_AT_FIRST)
                    while offset < file.size:
                        length = min(max(self._allowance() // _PIECES_AHEAD, _LEAST_PIECE), file.size - offset)
                        yield length, Background(file.view, offset, length)
                        offset += length
                offset = 0
                yield 0, None
        finally:
            for opening in openings:
                opening.cancel()


def _whole(location: Location, offset: int) -> Generator[bytes]:
    assert location.server is not None
    return streamed(location.server, location.path, location.name, location.retries, offset)
