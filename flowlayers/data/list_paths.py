"""Finds the files that a list or a table names, however the machine that wrote it spells a path."""

import logging
import os
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from flowlayers.errors import DataError

_ROOTED = re.compile(r"/|[A-Za-z]:/")
_USUAL_SUFFIXES = (".jpg", ".png", ".jpeg", ".tif", ".tiff", ".bmp", ".webp", ".JPG", ".PNG", ".JPEG")


class PathFinder:
    """Converts the paths in the list `place` to those that find their files under `root` on this machine."""

    def __init__(self, place: object, root: Path) -> None:
        self._place, self._root = place, root
        self._prefix = ""

    def learn_prefix(self, paths: Sequence[str]) -> None:
        """Finds the prefix, such as `C:/data/`, to strip from absolute paths written on another machine."""
        rooted = [slashed for path in paths if _ROOTED.match(slashed := path.replace("\\", "/"))]
        starts = [rooted[0][: at + 1] for at, letter in enumerate(rooted[0]) if letter == "/"] if rooted else []
        prefixes = ["", *(start for start in starts if all(path.startswith(start) for path in rooted))]

        def found(prefix: str) -> int:
            return sum(self.is_file(path.removeprefix(prefix)) for path in rooted)

        self._prefix = "" if found("") else max(prefixes, key=found)
        if self._prefix.strip("/"):
            logging.getLogger("flowlayers").warning(
                f"{self._place}: its files are not in {self._prefix}, so they are read from {self._root}, "
                "which has them"
            )

    def local(self, path: str) -> str:
        """Returns the spelling of `path` that finds its file."""
        if "\\" in path and not self.is_file(path):
            path = path.replace("\\", "/")
        path = path.removeprefix(self._prefix)
        if path.isascii():
            return path
        # macOS writes an accent as a character of its own, in a list or in a file's name.
        spellings = (path, unicodedata.normalize("NFC", path), unicodedata.normalize("NFD", path))
        return next(filter(self.is_file, spellings), path) if len(set(spellings)) > 1 else path

    def with_suffix(self, path: str) -> str:
        """Completes `a` to `a.jpg`, or another usual suffix, if that names a file. It raises if several do."""
        found = [path + suffix for suffix in _USUAL_SUFFIXES if self.exists(path + suffix)]
        if len({name.lower() for name in found}) > 1:
            raise DataError(f"it may mean {' or '.join(found)}; write the suffix")
        return found[0] if found else path

    def exists(self, cell: str) -> bool:
        """Returns whether `cell` names a file. For an absolute path, any trailing part of it may match."""
        parts = (path := self.local(cell)).split("/")
        ends = ["/".join(parts[start:]) for start in range(len(parts) if _ROOTED.match(path) else 1)]
        return any(self.is_file(end) for end in ends)

    def is_file(self, path: str) -> bool:
        """Returns whether `path`, as it is written, names a file."""
        return os.path.isfile(os.path.join(os.fsencode(self._root), path.encode()))
