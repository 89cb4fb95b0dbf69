"""Caffe-style list files: a path and a label on each line."""

import re
from collections.abc import Iterator
from pathlib import Path

from flowlayers.data.names import is_image_name
from flowlayers.errors import DataError

_LINE = re.compile(r"(?P<path>.*\S)\s+(?P<label>[+-]?[0-9]{1,18})")


def read_list(path: Path) -> Iterator[tuple[str, int | None]]:
    """Each line's path and label. Paths may hold spaces. Either every line has a label, or none has."""
    labelled = None
    try:
        with open(path, encoding="utf-8-sig") as file:
            for number, text in enumerate(file, 1):
                if not (line := text.strip()):
                    continue
                match = _LINE.fullmatch(line)
                if line.startswith("#") and not is_image_name(match["path"] if match else line):
                    continue
                if labelled is None:
                    labelled = bool(match) or not is_image_name(line)
                if "\0" in line or labelled != bool(match):
                    expected = (
                        "a path, a space and a whole number" if labelled else "a path alone, as on the first line"
                    )
                    raise DataError(f"{path}, line {number}: expected {expected}, but found {line[:100]!r}")
                yield (match["path"], int(match["label"])) if match else (line, None)
    except UnicodeDecodeError as error:
        raise DataError(f"{path} is not a list of images in UTF-8 text ({error.reason}); save it as UTF-8") from error
    except OSError as error:
        raise DataError(f"cannot read {path}: {error.strerror}") from error
