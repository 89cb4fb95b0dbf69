"""Sources over data that the program already has: arrays, memory maps, lists and PyTorch datasets."""

import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from flowlayers.data.source import BulkSource, Source, class_names, evenly_spaced
from flowlayers.errors import DataError, SettingError
from flowlayers.stream.position import digest
from flowlayers.stream.rows import Record, Rows, as_objects

_FINGERPRINT_BYTES = 16 << 20


class Arrays(BulkSource):
    """A source whose record i holds row i of each array in `fields`. Images are (N, C, H, W) or (N, H, W).

    Arrays are never copied whole or written to, so a memory map stays on disk.
    """

    _local = True

    def __init__(
        self, fields: Mapping[str, ArrayLike], *, classes: Sequence[str] | None = None, **settings: Any
    ) -> None:
        super().__init__(**settings)
        if not isinstance(fields, Mapping) or not fields:
            raise SettingError("Arrays takes a dict of one or more arrays, such as {'image': images, 'label': labels}")
        self._arrays = {name: _as_array(name, value) for name, value in fields.items()}
        lengths = {name: len(array) for name, array in self._arrays.items()}
        if len(set(lengths.values())) > 1:
            raise DataError(f"{self!r}: every field needs one row a record, but their lengths are {lengths}")
        if len(self) == 0:
            raise DataError(f"{self!r} holds no records")
        self.classes = class_names(classes)

    def __len__(self) -> int:
        return len(next(iter(self._arrays.values())))

    def fingerprint(self) -> str:
        """Hashes all of each array of up to 16 MiB, and evenly spaced rows of a larger one."""
        parts = []
        for name, array in sorted(self._arrays.items()):
            sample = array
            if array.dtype.hasobject:
                texts = (value for value in array.flat[evenly_spaced(array.size)] if isinstance(value, bytes | str))
                sample = np.array([zlib.crc32(ascii(text).encode()) for text in texts])
            elif array.nbytes > _FINGERPRINT_BYTES:
                sample = array[evenly_spaced(len(array), 256)]
            parts.append((name, array.shape, array.dtype.str, zlib.crc32(sample.tobytes())))
        return digest(parts)

    def labels(self) -> np.ndarray:
        labels = self._arrays.get("label")
        if labels is not None and labels.dtype.kind in "iub" and labels.size == len(self):
            return labels.reshape(-1).astype(np.int64)
        return super().labels()

    def _read(self, indices: np.ndarray) -> Rows:
        return Rows(len(indices), {name: array[indices] for name, array in self._arrays.items()})


def _as_array(name: str, value: ArrayLike) -> np.ndarray:
    if isinstance(value, list | tuple) and value:
        # NumPy would cut the trailing zeros off bytes, and refuse images of several sizes.
        ragged = isinstance(value[0], np.ndarray) and len({np.shape(each) for each in value}) > 1
        if ragged or isinstance(value[0], bytes):
            return as_objects(list(value))
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise SettingError(f"Arrays: the field {name!r} is no array; give rows of different sizes as arrays") from error
    if array.ndim == 0:
        raise SettingError(f"Arrays: the field {name!r} needs one row a record, but it is {value!r}")
    return array


class Records(Source):
    """Wraps anything with `len()` and `[i]`: a list, or a PyTorch Dataset.

    Its items are dicts of fields, or (image, label) pairs. Its `classes`, if it has any, become the source's.
    """

    def __init__(self, records: Any, *, classes: Sequence[str] | None = None, **settings: Any) -> None:
        super().__init__(**settings)
        if not (hasattr(records, "__len__") and hasattr(records, "__getitem__")):
            raise SettingError(f"Records needs len() and [i] to shuffle and resume, and {records!r} lacks them")
        self._records, self._name = records, type(records).__name__
        self._local = type(records) in (list, tuple)  # reading them runs none of the user's code
        self.classes = class_names(getattr(records, "classes", None) if classes is None else classes)

    def __len__(self) -> int:
        return len(self._records)

    def __getitem__(self, index: int) -> Record:
        record = self._records[index]
        return {"image": record[0], "label": record[1]} if isinstance(record, tuple) and len(record) == 2 else record
