"""The .caffemodel file."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from google.protobuf.message import DecodeError

from flowlayers.errors import ModelFileError
from flowlayers.files import read_bytes, write_bytes
from flowlayers.wire.binary import CaffeModel, packed, shape_of, shaped


def read_caffemodel(path: Path) -> dict[str, dict[int, np.ndarray]]:
    """Each layer's blobs, from a file in any of the three generations of the format."""
    try:
        model = CaffeModel.FromString(read_bytes(path))
    except DecodeError:
        raise ModelFileError(f"{path}: is truncated or damaged, or is not a .caffemodel") from None
    every = [*model.layer, *(old.layer if old.HasField("layer") else old for old in model.layers)]
    if not every:
        raise ModelFileError(f"{path}: holds no layers; it is empty or truncated, or is not a .caffemodel")
    if any(isinstance(layer.name, bytes) for layer in every):
        raise ModelFileError(f"{path}: is damaged: the name of a layer is not UTF-8")
    return {
        layer.name: {
            number: shaped(blob, shape_of(blob), f"{path}: {layer.name}") for number, blob in enumerate(layer.blobs)
        }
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
