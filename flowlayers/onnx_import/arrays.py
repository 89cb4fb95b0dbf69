"""Reads the arrays of an ONNX file, from the file itself or from the files of external data beside it."""

from __future__ import annotations

import math
import os
from pathlib import Path
from typing import Any

import numpy as np

from flowlayers.errors import ModelFileError
from flowlayers.layers import validation
from flowlayers.onnx_import.graph import TYPES
from flowlayers.tensor.shapes import MOST_VALUES

_FLOAT16, _FLOAT64, _BFLOAT16, _BOOL = 10, 11, 16, 9
_STORED_TYPES: dict[int, Any] = {number: dtype.newbyteorder("<") for number, dtype in TYPES.items()} | {
    _FLOAT16: np.dtype("<u2"),
    _BFLOAT16: np.dtype("<u2"),
    _FLOAT64: np.dtype("<f8"),
    _BOOL: np.dtype("u1"),
}
_LIST_FIELDS = {1: "float_data", 7: "int64_data", _FLOAT64: "double_data", 12: "uint64_data", 13: "uint64_data"}
"""Where values lie that are not raw bytes. Those of any other type are in `int32_data`."""
_EXTERNAL = 1
_MOST_REUSE = 4
"""Tied weights may share their bytes, but a small file may not ask for much memory by naming the same bytes again."""


class ArrayReader:
    def __init__(self, path: Path) -> None:
        self._path, self._folder = path, Path(os.path.realpath(path.parent))
        self._bytes_read: dict[tuple[int, int], int] = {}

    def __call__(self, tensor: Any) -> np.ndarray:
        """Returns the values of a TensorProto whose type is one of TYPES. Sizes are checked before values are read."""
        shape, stored = tuple(tensor.dims), _STORED_TYPES[tensor.data_type]
        label = f"the array {tensor.name!r}" if tensor.name else "a constant"
        if len(shape) > validation.MOST_AXES or min(shape, default=0) < 0:
            raise ModelFileError(f"is damaged: {label} has the shape {shape[: validation.MOST_AXES]}")
        if math.prod(filter(None, shape)) > MOST_VALUES:
            raise ModelFileError(f"{label} is too large: {shape} holds more than {MOST_VALUES:,} values")
        size = math.prod(shape) * stored.itemsize
        if tensor.data_location == _EXTERNAL:
            data = self._external(label, {entry.key: entry.value for entry in tensor.external_data}, size)
        elif tensor.HasField("raw_data"):
            data = tensor.raw_data
        else:
            listed = getattr(tensor, _LIST_FIELDS.get(tensor.data_type, "int32_data"))
            data = np.array(listed).astype(stored).tobytes()
        if len(data) != size:
            raise ModelFileError(f"is truncated or damaged: {label} of {shape} needs {size} bytes, but has {len(data)}")
        values: np.ndarray = np.frombuffer(data, stored)
        if tensor.data_type == _FLOAT16:
            values = values.view("<f2")
        elif tensor.data_type == _BFLOAT16:  # It is the upper half of a float32.
            values = (values.astype("<u4") << 16).view("<f4")
        with np.errstate(all="ignore"):
            return values.astype(TYPES[tensor.data_type], copy=False).reshape(shape)

    def _external(self, label: str, entries: dict[str, str], size: int) -> bytes:
        location = entries.get("location", "")
        try:
            offset, length = int(entries.get("offset", 0)), int(entries.get("length", size))
            file = self._inside_folder(label, location)
            if not file.is_file():  # Opening a pipe would wait for ever.
                raise ModelFileError(f"keeps {label} in {location!r}, but there is no such file beside it")
            status = file.stat()
            if length != size or not 0 <= offset <= status.st_size - size:
                raise ModelFileError(
                    f"is truncated or damaged: {label} needs {size} bytes, but is given {length} from byte {offset} "
                    f"of {location!r}, which has {status.st_size}"
                )
            identity = status.st_dev, status.st_ino
            self._bytes_read[identity] = self._bytes_read.get(identity, 0) + size
            if self._bytes_read[identity] > _MOST_REUSE * status.st_size:
                raise ModelFileError(f"is damaged: its arrays take over {_MOST_REUSE} times what {location!r} holds")
            with file.open("rb") as opened:
                opened.seek(offset)
                return opened.read(size)
        except (OSError, ValueError, TypeError) as error:
            raise ModelFileError(f"cannot read {label} from {location!r}: {error}") from None

    def _inside_folder(self, label: str, location: str) -> Path:
        file = Path(os.path.realpath(self._folder / location))
        if os.path.isabs(location) or not file.is_relative_to(self._folder):
            raise ModelFileError(
                f"keeps {label} in {location!r}, which leads outside the model's folder and is not followed; "
                f"put the data itself beside {self._path.name}, under a relative name"
            )
        return file
