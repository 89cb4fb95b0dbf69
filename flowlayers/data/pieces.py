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
        parts = [self.unread[:count]]
        self.skip(len(parts[0]))
        while (count := count - len(parts[-1])) and (piece := next(self._pieces, b"")):
            piece = memoryview(piece).toreadonly()
            parts.append(piece[:count])
            self.unread = piece[count:]
        return b"".join(parts)

    def peek(self, count: int) -> bytes:
        """Returns what `read` would, and leaves it to be read."""
        if len(self.unread) < count:
            head = self.read(count)
            self.unread = memoryview(head + self.unread)
        return bytes(self.unread[:count])

    def skip(self, count: int) -> None:
        """Passes over `count` bytes of `unread`."""
        self.unread = self.unread[count:]

    def close(self) -> None:
        """Abandons the pieces that have not been taken."""
        self._pieces.close()
