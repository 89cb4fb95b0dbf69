"""Reads weights from a file of any supported format, under a net's own parameter names."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from flowlayers.errors import ModelFileError, NetError
from flowlayers.files import read_bytes
from flowlayers.interop import hdf5
from flowlayers.interop.caffe.caffemodel import Blobs, from_blobs, read_caffemodel, to_blobs, write_caffemodel
from flowlayers.interop.inference_graph import masked_parameters
from flowlayers.interop.singa.checkpoint import FIRST_BYTE, read_checkpoint
from flowlayers.model import loading, model_file
from flowlayers.model.model import Model
from flowlayers.model.net import Net


def format_of(path: Path) -> str:
    """Detects a file's format by its suffix, or else by its first bytes: Caffe's and SINGA's often have no suffix."""
    if path.is_dir() or path.suffix == ".safetensors":
        return "safetensors"
    if loading.is_onnx(path):
        return "onnx"
    model_file.refuse_other_formats(path)
    head = read_bytes(path, 10)
    if head.startswith(hdf5.SIGNATURE) or path.suffix in (".h5", ".hdf5"):
        return "hdf5"
    if head[5:] == b'\0\0\0{"':
        return "safetensors"
    return "singa" if head.startswith(FIRST_BYTE) else "caffe"


def read_weights(
    net: Net, *paths: str | os.PathLike[str], names: Mapping[str, str] | None = None
) -> dict[str, np.ndarray]:
    """Reads .caffemodel, HDF5, ONNX, SINGA or safetensors files for `Model.load_weights` or `Job(weights=)`.

    Later files win. Caffe's blobs are matched by the name of their layer. SINGA's are matched by the name of their
    parameter; `names` maps our names to SINGA's where they differ.
    """
    values: dict[str, np.ndarray] = {}
    for path in map(Path, paths):
        if path.name.endswith((".solverstate", ".solverstate.h5")):
            raise ModelFileError(f"{path}: holds a solver's history and no weights; give the .caffemodel beside it")
        kind = format_of(path)
        if kind == "safetensors":
            values |= model_file.read(path)[0]
        elif kind == "onnx":
            values |= loading.read_onnx(path).weights
        elif kind == "hdf5":
            arrays, header = hdf5.read_hdf5(path)
            model_file.verify(path, arrays, header)
            blobs = hdf5.caffe_blobs(arrays)
            values |= from_blobs(net, blobs, path) if blobs else hdf5.from_convnet(net, arrays)
        elif kind == "singa" or (names is not None and path.suffix != ".caffemodel"):
            values |= read_checkpoint(net, path, names or {})
        else:
            values |= from_blobs(net, read_caffemodel(path), path)
    return values


def read_matching_weights(
    net: Net, paths: Sequence[Path], names: Mapping[str, str] | None = None
) -> dict[str, np.ndarray]:
    """Reads weights by Caffe's and SINGA's rule: a parameter may be missing, but may not have another shape."""
    values = read_weights(net, *paths, names=names)
    for name, variable in net.variables.items():
        if name in values and values[name].shape != variable.slot.shape:
            files = ", ".join(map(str, paths))
            raise NetError(f"{name}: is {variable.slot.shape} in the net, but {values[name].shape} in {files}")
    return values


def read_caffe_blobs(path: Path) -> Blobs:
    """Returns each layer's blobs. The result is empty if the file is not Caffe's."""
    kind = format_of(path)
    if kind == "hdf5":
        return hdf5.caffe_blobs(hdf5.read_hdf5(path)[0])
    return read_caffemodel(path) if kind == "caffe" else {}


def write_caffe_weights(model: Model, path: Path) -> None:
    blobs = to_blobs(model.net, masked_parameters(model))
    if path.suffix in (".h5", ".hdf5"):
        hdf5.write_hdf5(path, hdf5.in_caffe_layout(blobs))
    else:
        write_caffemodel(path, blobs)
