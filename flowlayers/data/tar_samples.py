"""Converts between the members of a WebDataset tar and samples with named fields."""

import functools
import io
import itertools
import json
import math
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from flowlayers.data.indexed import METADATA_NAME
from flowlayers.data.names import is_image_name
from flowlayers.errors import DataError
from flowlayers.stream.rows import class_number
from flowlayers.wire.images import SUFFIXES, image_format

METADATA_MEMBER = f"__flowlayers__/{METADATA_NAME}"  # WebDataset passes over names like this one
_LABEL_SUFFIXES = ("cls", "cls2", "class", "label")
_NUMBERED_PICTURE = re.compile(r"(?:i|im|img|image|pic|photo|dsc)[_-]?[0-9]+", re.IGNORECASE)
MANY_MEMBERS = 16
"""A sample with more members than this is probably several samples."""


def is_label_name(name: str) -> bool:
    """Returns whether a member's name, or the ending of one, is that of a label."""
    return name.rpartition(".")[2].lower() in _LABEL_SUFFIXES


def split_names(names: Collection[str], key_ends: str, known: set[str] | None = None) -> dict[str, tuple[str, str]]:
    """Splits each member's name into its sample's key and an ending: `a/1.seg.png` gives ("a/1", "seg.png").

    WebDataset ends the key at the first dot, which would merge `cat.1.jpg` with `cat.2.jpg`; so "auto" looks at the
    other names. `known` holds the endings, such as "left.png", that are fields in other tars. This tar's are added.
    """
    starts = {name: _starts(name) for name in names}
    if key_ends == "auto" and any(len(options) > 1 for options in starts.values()):
        guess = _KeyInference(starts, set() if known is None else known)
        keys = {name: guess.key(options) for name, options in starts.items()}
    else:
        keys = {name: options[0 if key_ends == "first_dot" else -1] for name, options in starts.items()}
    return {name: (key, name[len(key) + 1 :]) for name, key in keys.items()}


class _KeyInference:
    """Infers each name's key from all the names in an archive.

    A "start" is a name up to one of its dots, and so a possible key. An "ending" is the rest after that dot. A "stem"
    is a name without its suffix, and a "fork" is a start that is followed by several different words.
    """

    def __init__(self, starts: Mapping[str, list[str]], known: set[str]) -> None:
        self._suffixes: dict[str, set[str]] = defaultdict(set)  # by stem
        longer: dict[str, list[str]] = defaultdict(list)  # the endings of several words that follow each start
        for name, options in starts.items():
            self._suffixes[options[-1]].add(name[len(options[-1]) + 1 :].lower())
            for start in options[:-1]:
                longer[start].append(name[len(start) + 1 :])
        self._labelled = {
            stem
            for stem, suffixes in self._suffixes.items()
            if any(map(is_label_name, suffixes)) and (len(suffixes) > 1 or stem in longer)
        }
        forks = {start: endings for start, endings in longer.items() if len(set(map(_first_word, endings))) > 1}
        known |= self._recurring(forks)
        self._with_fields = {
            start
            for start, endings in longer.items()
            if self._are_fields(start, endings, known) or (start in forks and self._belong_together(start, endings))
        }

    def key(self, options: list[str]) -> str:
        """Picks the longest start with a label and data, or else the shortest with fields, or else the stem."""
        for start in reversed(options):
            if start in self._labelled and start.rpartition(".")[0] not in self._with_fields:
                return start
        for start, following in itertools.pairwise(options):
            if start in self._with_fields or (start in self._suffixes and not self._is_copy(start, following)):
                return start
        return options[-1]

    def _recurring(self, forks: Mapping[str, list[str]]) -> set[str]:
        """Returns the endings that many samples share, such as "left.jpg" in `1.left.jpg 2.left.jpg ...`."""
        samples = {stem.rpartition(".")[2] for stem in self._labelled}
        counts = Counter(
            ending
            for start, endings in forks.items()
            for ending in endings
            if _is_worded(ending)
            and _first_word(ending) not in samples
            and not (len(endings) > len(forks) and _is_serial(start, _first_word(ending), len(endings)))
        )
        return {ending for ending, count in counts.items() if count > 1 and 4 * count >= len(forks)}

    def _are_fields(self, start: str, endings: list[str], known: set[str]) -> bool:
        """Returns whether most endings are known fields. Half is enough if `start` contains a number."""
        labelled = {_stem(ending) for ending in endings if f"{start}.{_stem(ending)}" in self._labelled}
        if len(labelled) > 1 or any(_first_word(ending).isdecimal() for ending in endings):
            return False
        others = [ending for ending in endings if _stem(ending) not in labelled]
        twice_known = 2 * sum(ending in known for ending in others)
        return twice_known > len(others) or (twice_known == len(others) > 0 and _is_numbered(start))

    def _belong_together(self, start: str, endings: list[str]) -> bool:
        """Returns whether members make sense only as one sample, as `1.input.png` and `1.output.cls` do."""
        if any(_first_word(ending).isdecimal() or f"{start}.{_stem(ending)}" in self._labelled for ending in endings):
            return False
        labels = [ending for ending in endings if is_label_name(ending)]
        kinds = {"image" if is_image_name(ending) else ending.rpartition(".")[2].lower() for ending in endings}
        return len(kinds) == len(endings) or (0 < len(labels) < len(endings) and all(e.count(".") == 1 for e in labels))

    def _is_copy(self, stem: str, longer: str) -> bool:
        """Returns whether `longer` is a sample of its own, as `cat.1.jpg` is beside `cat.jpg`."""
        word = longer[len(stem) + 1 :]
        alike = not self._suffixes[stem].isdisjoint(self._suffixes.get(longer, ()))
        return alike and word.isdecimal() and _counts_samples(stem, word)


def _is_worded(ending: str) -> bool:
    """Returns whether each part before the suffix is a word, and not a number."""
    return all(part[:1].isalpha() or part.isidentifier() for part in _stem(ending).split("."))


def _counts_samples(start: str, word: str) -> bool:
    """Returns whether the only number in a name comes after `start`, as in `cat.img12`."""
    return word[-1:].isdecimal() and not _is_numbered(start)


def _is_serial(start: str, word: str, count: int) -> bool:
    """Returns whether `word`, one of `count` after `start`, numbers a sample: `cat.img1`, but not `hall.cam1`."""
    return _counts_samples(start, word) and (count > MANY_MEMBERS or bool(_NUMBERED_PICTURE.fullmatch(word)))


def _is_numbered(start: str) -> bool:
    return any(map(str.isdecimal, posixpath.basename(start)))


def _first_word(ending: str) -> str:
    return ending.partition(".")[0]


def _stem(name: str) -> str:
    return name.rpartition(".")[0]


def _starts(name: str) -> list[str]:
    """Returns the name up to each dot of its last part, shortest first."""
    base = name.rfind("/") + 1
    return [name[:at] for at in range(base, len(name)) if name[at] == "."] or [name]


def field_names(endings: list[str]) -> list[str]:
    """Returns the field for each member of a sample. The first plain image, with JPEG before others, is "image"."""
    lowered = [ending.lower() for ending in endings]
    names = [ending.rpartition(".")[0] or ending.lower() for ending in endings]
    images = sorted((ending for ending in lowered if ending in SUFFIXES), key=lambda e: (not e.startswith("j"), e))
    if images and "image" not in names:
        names[lowered.index(images[0])] = "image"
    labels = {*_LABEL_SUFFIXES, *(f"{image}.{label}" for image in images for label in _LABEL_SUFFIXES)}  # 7.jpg.cls
    names = ["label" if ending in labels else name for name, ending in zip(names, lowered, strict=True)]
    counts = Counter(names)
    names = [name if counts[name] == 1 else ending for name, ending in zip(names, endings, strict=True)]
    return names if len(set(names)) == len(names) else endings


@functools.lru_cache(maxsize=64)
def member_kinds(endings: tuple[str, ...]) -> list[tuple[str, str]]:
    """Returns the field and the suffix of each member of a sample."""
    return list(zip(field_names(list(endings)), (e.rpartition(".")[2].lower() for e in endings), strict=True))


def decode_member(suffix: str, data: bytes) -> Any:
    """Decodes a member by its suffix to a number, an array, text, JSON or bytes. Nothing is unpickled."""
    try:
        if suffix in _LABEL_SUFFIXES:
            text = data.decode("utf-8-sig").strip()
            if "\0" in text:
                raise ValueError("it holds zero bytes")
            return text if (number := class_number(text)) is None else number
        if suffix == "npy":
            return _load_array(data)
        if suffix == "json":
            return json.loads(data)
        return data.decode("utf-8-sig") if suffix == "txt" else data
    except Exception as error:  # NumPy's header parser raises several kinds
        raise DataError(f"has a .{suffix} member that cannot be read: {error}") from error


def _load_array(data: bytes) -> np.ndarray:
    """Loads a .npy file. Unlike `np.load`, it does not allocate whatever size a damaged header claims."""
    file, formats = io.BytesIO(data), np.lib.format
    read_header = formats.read_array_header_1_0 if formats.read_magic(file) == (1, 0) else formats.read_array_header_2_0
    shape, fortran, dtype = read_header(file)
    return np.frombuffer(data, dtype, math.prod(shape), file.tell()).reshape(shape, order="F" if fortran else "C")


def encode_members(record: Mapping[str, Any]) -> dict[str, bytes]:
    """Encodes a record as {ending: bytes}, such that reading the members gives the record back."""
    members = {}
    for name, value in record.items():
        if "/" in name:
            raise DataError(f"has the field {name!r}, but a slash cannot be part of a member's ending")
        if name == "label" and np.ndim(value) == 0 and (number := class_number(value)) is not None:
            members["cls"] = str(number).encode()
        elif isinstance(value, bytes):
            suffix = image_format(value)
            members[suffix if suffix and name == "image" else f"{name}.{suffix or 'bin'}"] = value
        elif isinstance(value, str):
            members["txt" if name == "txt" else f"{name}.txt"] = value.encode()
        else:
            try:
                if isinstance(value, np.ndarray | np.generic):
                    np.save(file := io.BytesIO(), value, allow_pickle=False)
                    members["npy" if name == "npy" else f"{name}.npy"] = file.getvalue()
                else:
                    members["json" if name == "json" else f"{name}.json"] = json.dumps(value).encode()
            except (TypeError, ValueError) as error:
                raise DataError(f"has a field {name!r} that cannot be stored: {error}") from error
    return members
