"""Reads a file that arrives in pieces, and lets a parser work in those pieces without a copy."""

from collections.abc import Generator

_NOTHING = memoryview(b"")


class PieceReader:
    """A stream of bytes that cannot seek. It takes the next piece only when it needs a byte of it."""

    def __init__(self, pieces: Generator[bytes | memoryview]) -> None:
        self._pieces = pieces
        self.unread = _NOTHING
        """What is left of the present piece."""

    def read(self, count: int) -> bytes:
        """Returns the next `count` bytes, or fewer at the end of the file."""
        parts = []
        while count and (self.unread or self.peek(1)):
            parts.append(self.unread[:count])
            self.skip(count)
            count -= len(parts[-1])
        return b"".join(parts)

    def peek(self, count: int) -> bytes:
        """Returns what `read` would, and leaves it to be read."""
        while len(self.unread) < count and (piece := next(self._pieces, b"")):
            self.unread = memoryview(bytes(self.unread) + piece if self.unread else piece).toreadonly()
        return bytes(self.unread[:count])

    def skip(self, count: int) -> None:
        """Passes over up to `count` bytes of `unread`."""
        self.unread = self.unread[count:]

    def close(self) -> None:
        """Abandons the pieces that have not been taken."""
        self._pieces.close()
