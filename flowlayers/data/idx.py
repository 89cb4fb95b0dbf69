"""IDX files, the format of MNIST."""

import gzip
import math
import os
import struct
import tempfile
import zlib
from collections.abc import Sequence
from typing import IO, Any

import numpy as np

from flowlayers.data.in_memory import Arrays
from flowlayers.data.storage import PathLike
from flowlayers.errors import DataError

_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_PIECE = 1 << 20


class Idx(Arrays):
    """Reads the fields "image" and, if `labels` is given, "label" from IDX files, which may be gzipped.

    The files are mapped, not loaded; a gzipped one is first unpacked into a temporary file.
    """

    def __init__(
        self,
        images: PathLike,
        labels: PathLike | None = None,
        *,
        classes: Sequence[str] | None = None,
        **settings: Any,
    ) -> None:
        self._name = os.fspath(images)
        fields = {"image": read_idx(images)}
        if fields["image"].ndim == 1:
            raise DataError(f"{images} holds single numbers, not images; Idx takes the images first, then the labels")
        if labels is not None:
            fields["label"] = read_idx(labels)
            if len(fields["label"]) != len(fields["image"]):
                counts = len(fields["image"]), len(fields["label"])
                raise DataError(f"{images} holds {counts[0]} images, but {labels} holds {counts[1]} labels")
        super().__init__(fields, classes=classes, **settings)


def read_idx(path: PathLike) -> np.ndarray:
    """Returns the array in an IDX file, read-only."""
    try:
        with open(path, "rb") as file:
            if file.peek(2)[:2] != b"\x1f\x8b":
                return _map(path, file, *_read_header(path, file))
            with gzip.open(file) as packed, tempfile.TemporaryFile() as plain:
                dtype, shape = _read_header(path, packed)
                size = math.prod(shape) * dtype.itemsize
                while plain.tell() <= size and (piece := packed.read(_PIECE)):
                    plain.write(piece)
                plain.seek(0)
                return _map(path, plain, dtype, shape)
    except (OSError, EOFError, zlib.error) as error:
        raise DataError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from error


def _read_header(path: PathLike, file: IO[bytes] | gzip.GzipFile) -> tuple[np.dtype, tuple[int, ...]]:
    magic = file.read(4)
    if len(magic) < 4 or magic[:2] != b"\0\0" or magic[2] not in _TYPES or not 1 <= magic[3] <= 32:
        raise DataError(f"{path} is not an IDX file: it starts with {magic!r}")
    sizes = file.read(4 * magic[3])
    if len(sizes) < 4 * magic[3]:
        raise DataError(f"{path} is truncated inside its header")
    return np.dtype(_TYPES[magic[2]]), struct.unpack(f">{magic[3]}I", sizes)


def _map(path: PathLike, file: IO[bytes], dtype: np.dtype, shape: tuple[int, ...]) -> np.ndarray:
    expected, start = math.prod(shape) * dtype.itemsize, file.tell()
    found = file.seek(0, os.SEEK_END) - start
    if expected == 0:
        raise DataError(f"{path} holds no records")
    if found != expected:
        fault = f"is truncated at {found} bytes" if found < expected else "goes on after them"
        raise DataError(f"{path}: the header promises {shape}, which is {expected} bytes, but the data {fault}")
    return np.memmap(file, dtype, "r", start, shape)
