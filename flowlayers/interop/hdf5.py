"""Weights in HDF5. Three layouts are read, and the first two written.

- Ours: a dataset for each parameter, under its name, and the net in the attribute "flowlayers".
- Caffe's: `data/<layer>/<number of the blob>`.
- ConvNet's: `<source>:<destination>:weight`, stored (inputs, outputs), and `:bias`.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from flowlayers.errors import ModelFileError
from flowlayers.extras import extra
from flowlayers.files import replacing
from flowlayers.model.model_file import KEY, decode_header, encode_header
from flowlayers.model.net import Net

SIGNATURE = b"\x89HDF\r\n\x1a\n"
_MOST_COMPRESSION = 1100
"""Deflate cannot shrink data by more than about 1,030 times."""

_TRUE_NAME = f"{KEY} name"
"""The attribute that holds a parameter's name if that cannot be a dataset's path, as ONNX's "/fc/weight" cannot."""

_CAFFE_BLOB = re.compile(r"data/(?P<layer>.+)/(?P<number>\d+)")
_CONVNET_EDGE = re.compile(r"(?P<source>[^:]+):(?P<destination>[^:]+):(?P<field>weight|bias)")


def read_hdf5(path: Path) -> tuple[dict[str, np.ndarray], dict[str, Any] | None]:
    """Returns every numeric dataset by path, and our header if there is one. The caller must verify the checksum."""
    h5py, arrays = extra("h5py", "hdf5", "reading HDF5"), {}

    def take(name: str, item: Any) -> None:
        if isinstance(item, h5py.Dataset) and item.dtype.kind in "fiu":
            if item.external or item.is_virtual:
                raise ModelFileError(f"{path}: keeps {name} in another file, which is not followed")
            # A dataset can declare any shape without storing a value.
            if item.shape is None or item.nbytes > _MOST_COMPRESSION * max(item.id.get_storage_size(), 64):
                raise ModelFileError(f"{path}: {name} declares the shape {item.shape}, but the file lacks its values")
            arrays[str(item.attrs.get(_TRUE_NAME, name))] = np.asarray(item[()], np.float32)

    try:
        with h5py.File(path, "r", locking=False) as file:
            file.visititems(take)
            header = decode_header(path, file.attrs[KEY]) if KEY in file.attrs else None
    except (OSError, RuntimeError, KeyError, TypeError, ValueError) as error:
        raise ModelFileError(f"{path}: is truncated or damaged, or is not an HDF5 file: {error}") from None
    return arrays, header


def write_hdf5(path: Path, arrays: Mapping[str, np.ndarray], header: Mapping[str, Any] | None = None) -> None:
    with replacing(path) as draft, extra("h5py", "hdf5", "writing HDF5").File(draft, "w") as file:
        groups = {name[: slash.start()] for name in arrays for slash in re.finditer("/", name)}
        for number, (name, values) in enumerate(arrays.items()):
            if header is None or (name not in groups and {"", "."}.isdisjoint(name.split("/"))):
                file[name] = values
            else:
                file.create_dataset(f"{KEY} array {number}", data=values).attrs[_TRUE_NAME] = name
        if header is not None:
            file.attrs[KEY] = encode_header(arrays, header)


def in_caffe_layout(blobs: Mapping[str, tuple[str, Sequence[np.ndarray]]]) -> dict[str, np.ndarray]:
    return {f"data/{name}/{number}": blob for name, (_, own) in blobs.items() for number, blob in enumerate(own)}


def caffe_blobs(arrays: Mapping[str, np.ndarray]) -> dict[str, dict[int, np.ndarray]]:
    """Returns each layer's blobs. The result is empty unless the file has Caffe's layout."""
    blobs: dict[str, dict[int, np.ndarray]] = {}
    for match in filter(None, map(_CAFFE_BLOB.fullmatch, arrays)):
        blobs.setdefault(match["layer"], {})[int(match["number"])] = arrays[match[0]]
    return blobs


def from_convnet(net: Net, arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Renames each edge's arrays for the layer `<source>_<destination>`, or else `<destination>`. Others are kept."""
    nodes, values = {node.name: node for node in net.nodes}, {}
    for name, array in arrays.items():
        edge = _CONVNET_EDGE.fullmatch(name)
        node = edge and (nodes.get(f"{edge['source']}_{edge['destination']}") or nodes.get(edge["destination"]))
        if edge and node and edge["field"] in node.parameters:
            name = node.parameters[edge["field"]]
            if name in values:
                raise ModelFileError(
                    f"{node.name}: several edges lead here; name a layer <source>_<destination> for each"
                )
            if edge["field"] == "bias":
                array = array.ravel()
            elif not getattr(node.layer, "transposed", False):
                array = array.T
        values[name] = array
    return values
