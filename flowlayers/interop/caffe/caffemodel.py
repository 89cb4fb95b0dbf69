"""The .caffemodel file."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from flowlayers.errors import ModelFileError
from flowlayers.files import read_bytes, write_bytes
from flowlayers.wire.weights import CaffeModel, floats, packed

_OLD_AXES = ("num", "channels", "height", "width")


def read_caffemodel(path: Path) -> dict[str, dict[int, np.ndarray]]:
    """Each layer's blobs, from a file in any of the three generations of the format."""
    try:
        model = CaffeModel.FromString(read_bytes(path))
    except DecodeError:
        raise ModelFileError(f"{path}: is truncated or damaged, or is not a .caffemodel") from None
    every = [*model.layer, *(old.layer if old.HasField("layer") else old for old in model.layers)]
    if not every:
        raise ModelFileError(f"{path}: holds no layers; it is empty or truncated, or is not a .caffemodel")
    return {
        layer.name: {number: _array(blob, f"{path}: {layer.name}") for number, blob in enumerate(layer.blobs)}
        for layer in every
        if layer.blobs
    }


def write_caffemodel(path: Path, layers: Mapping[str, tuple[str, Sequence[np.ndarray]]]) -> None:
    model = CaffeModel(name=path.stem)
    for name, (kind, blobs) in layers.items():
        layer = model.layer.add(name=name, type=kind)
        for blob in blobs:
            layer.blobs.add(shape={"dim": blob.shape}, data=packed(blob))
    write_bytes(path, model.SerializeToString())


def _array(blob: Any, place: str) -> np.ndarray:
    is_old = any(map(blob.HasField, _OLD_AXES))
    return shaped(blob, tuple(getattr(blob, axis) for axis in _OLD_AXES) if is_old else tuple(blob.shape.dim), place)


def shaped(blob: Any, shape: tuple[int, ...], place: str) -> np.ndarray:
    try:
        values = floats(blob)
    except ValueError:
        raise ModelFileError(f"{place}: is damaged: its data ends in the middle of a number") from None
    if values.size != math.prod(shape) or min(shape, default=0) < 0:
        raise ModelFileError(f"{place}: is truncated or damaged: a blob of shape {shape} holds {values.size} values")
    return values.reshape(shape)
