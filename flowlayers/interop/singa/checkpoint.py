"""Reads and writes SINGA's checkpoint files, which hold blobs by the name of their param."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from google.protobuf.message import DecodeError

from flowlayers.errors import ModelFileError, NetError
from flowlayers.files import read_bytes, write_bytes
from flowlayers.model.model import Model
from flowlayers.model.net import Net
from flowlayers.tensor.shapes import Shape
from flowlayers.wire.binary import Checkpoint, packed, shaped

FIRST_BYTE = b"\x10"
"""The tag of the first `id`, which no .caffemodel starts with."""


def read_checkpoint(net: Net, path: Path, names: Mapping[str, str]) -> dict[str, np.ndarray]:
    """`names` gives SINGA's name for each parameter, where that is not its own."""
    try:
        checkpoint = Checkpoint.FromString(read_bytes(path))
    except DecodeError:
        raise ModelFileError(f"{path}: is truncated or damaged, or is not a SINGA checkpoint") from None
    if not checkpoint.blob or len(checkpoint.blob) != len(checkpoint.name):
        counts = f"{len(checkpoint.name)} names and {len(checkpoint.blob)} blobs"
        raise ModelFileError(f"{path}: is truncated, or is not a SINGA checkpoint: it has {counts}")
    ours, values = {names.get(name, name): name for name in net.variables}, {}
    for name, blob in zip(checkpoint.name, checkpoint.blob, strict=True):
        array = shaped(blob, tuple(blob.shape), f"{path}: {name}")
        if name in ours:
            shape = net.variables[ours[name]].slot.shape
            if array.shape not in (shape, _flat(shape)):
                raise NetError(
                    f"{ours[name]}: the param {name} is {_flat(shape)} in the net, but {array.shape} in {path}"
                )
            array = array.reshape(shape)
        values[ours.get(name, name)] = array
    return values


def write_checkpoint(model: Model, path: Path, names: Mapping[str, str]) -> None:
    checkpoint = Checkpoint()
    for number, (name, values) in enumerate(model.parameters.items()):
        checkpoint.id.append(number)
        checkpoint.version.append(model.step)
        checkpoint.name.append(names.get(name, name))
        checkpoint.blob.add(shape=_flat(values.shape), data=packed(values))
    write_bytes(path, checkpoint.SerializeToString())


def _flat(shape: Shape) -> Shape:
    """SINGA keeps a convolution's weight as a matrix, with a row for each filter."""
    return (shape[0], int(np.prod(shape[1:]))) if len(shape) > 2 else shape
