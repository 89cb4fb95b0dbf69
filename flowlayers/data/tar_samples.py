"""How the members of a WebDataset tar make up samples and fields, in both directions."""

import io
import json
import math
import posixpath
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from flowlayers.errors import DataError
from flowlayers.wire.images import SUFFIXES, image_format
from flowlayers.wire.labels import class_number

_LABEL_SUFFIXES = ("cls", "cls2", "class", "label")


def split_names(names: Collection[str], key_ends: str) -> dict[str, tuple[str, str]]:
    """Each member's sample key and the rest of its name: `a/1.seg.png` is ("a/1", "seg.png").

    WebDataset ends the key at the first dot, which would merge `cat.1.jpg` with `cat.2.jpg`. So by default a key is the
    longest start of the name that has a label; or else the shortest that is another member's name but for its suffix;
    or else all but the last suffix, unless a word before that recurs in other samples, as in `1.left.jpg`.
    """
    starts = {name: _starts(name) for name in names}
    stems = {each[-1] for each in starts.values()}
    labelled = {each[-1] for name, each in starts.items() if name.rpartition(".")[2].lower() in _LABEL_SUFFIXES}
    endings = Counter(name[len(each[-2]) :] for name, each in starts.items() if len(each) > 1)
    siblings = Counter(stem.rpartition(".")[0] for stem in stems if "." in posixpath.basename(stem))

    def key_of(name: str, options: list[str]) -> str:
        if key_ends != "auto" or len(options) == 1:
            return options[0 if key_ends == "first_dot" else -1]
        own = [option for option in options[::-1] if option in labelled] or [o for o in options[:-1] if o in stems]
        if own:
            return own[0]
        ending = name[len(options[-2]) :]
        recurs = ending[1:2].isalpha() and endings[ending] > 1 and siblings[options[-2]] > 1
        return options[-2 if recurs else -1]

    keys = {name: key_of(name, options) for name, options in starts.items()}
    return {name: (key, name[len(key) + 1 :]) for name, key in keys.items()}


def _starts(name: str) -> list[str]:
    """The name up to each dot of its last part, shortest first."""
    base = name.rfind("/") + 1
    return [name[:at] for at in range(base, len(name)) if name[at] == "."] or [name]


def field_names(endings: list[str]) -> list[str]:
    """The field for each member of a sample. The first plain image, with JPEG before others, is "image"."""
    lowered = [ending.lower() for ending in endings]
    names = [ending.rpartition(".")[0] or ending.lower() for ending in endings]
    images = sorted((ending for ending in lowered if ending in SUFFIXES), key=lambda e: (not e.startswith("j"), e))
    if images and "image" not in names:
        names[lowered.index(images[0])] = "image"
    names = ["label" if ending in _LABEL_SUFFIXES else name for name, ending in zip(names, lowered, strict=True)]
    return [name if names.count(name) == 1 else ending for name, ending in zip(names, endings, strict=True)]


def decode_member(suffix: str, data: bytes) -> Any:
    """A member's value: a number, an array, text or JSON by its suffix, and bytes otherwise. Nothing is unpickled."""
    try:
        if suffix in _LABEL_SUFFIXES:
            text = data.decode("utf-8-sig").strip()
            return text if (number := class_number(text)) is None else number
        if suffix == "npy":
            return _load_array(data)
        if suffix == "json":
            return json.loads(data)
        return data.decode("utf-8-sig") if suffix == "txt" else data
    except Exception as error:  # NumPy's header parser raises several kinds
        raise DataError(f"has a .{suffix} member that cannot be read: {error}") from error


def _load_array(data: bytes) -> np.ndarray:
    """Unlike `np.load`, this allocates nothing on the header's word."""
    file, formats = io.BytesIO(data), np.lib.format
    read_header = formats.read_array_header_1_0 if formats.read_magic(file) == (1, 0) else formats.read_array_header_2_0
    shape, fortran, dtype = read_header(file)
    return np.frombuffer(data, dtype, math.prod(shape), file.tell()).reshape(shape, order="F" if fortran else "C")


def encode_members(record: Mapping[str, Any]) -> dict[str, bytes]:
    """A record's members by the ending of their names, such that reading gives the record back."""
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
