"""Saves a model in any supported format."""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Mapping
from pathlib import Path

from flowlayers.errors import ModelFileError, SettingError
from flowlayers.files import write_bytes
from flowlayers.interop.caffe.net_writer import prototxt_of
from flowlayers.interop.hdf5 import write_hdf5
from flowlayers.interop.onnx.writer import write_onnx
from flowlayers.interop.singa.checkpoint import write_checkpoint
from flowlayers.interop.weight_files import write_caffe_weights
from flowlayers.model.model import Model, header_of

_FORMATS = {
    "flowlayers": r".*\.safetensors",
    "onnx": r".*\.onnx",
    "caffe net": r".*\.prototxt",
    "caffe weights": r".*\.caffemodel(\.h5)?",
    "hdf5": r".*\.(h5|hdf5)",
    "singa": r".*\.bin|step\d+-worker\d+",
}
_log = logging.getLogger("flowlayers")


def _format_for(path: Path) -> str:
    for kind, pattern in _FORMATS.items():
        if re.fullmatch(pattern, path.name):
            return kind
    raise SettingError(
        f"{path}: the name must end in .safetensors, .onnx, .prototxt, .caffemodel, .caffemodel.h5 or .h5, "
        "or for SINGA in .bin or step<N>-worker<N>"
    )


def files_replaced(path: Path) -> list[Path]:
    """Returns the files that `save` writes even if they already exist."""
    return [path, path.with_suffix(".caffemodel")] if _format_for(path) == "caffe net" else [path]


def save(model: Model, path: str | os.PathLike[str], *, names: Mapping[str, str] | None = None) -> list[Path]:
    """Writes the model in the format that the name asks for, and returns the files written.

    .safetensors and .h5 hold the whole model. .onnx holds what `predict` runs, for any batch size. .prototxt holds the
    same for Caffe, and gets a .caffemodel beside it. .caffemodel and .caffemodel.h5 hold the weights, and get a
    .prototxt beside them unless one is there. .bin and step<N>-worker<N> are SINGA checkpoints, in which a parameter
    has its own name unless `names` gives another.
    """
    path = Path(path)
    kind = _format_for(path)
    if kind == "flowlayers":
        model.save(path)
    elif kind == "onnx":
        write_onnx(model, path)
    elif kind == "hdf5":
        write_hdf5(path, dict(model.parameters), header_of(model))
    elif kind == "singa":
        write_checkpoint(model, path, names or {})
    elif kind == "caffe net":
        text = prototxt_of(model.net, path.stem)
        write_caffe_weights(model, files_replaced(path)[1])
        write_bytes(path, text.encode())
    else:
        write_caffe_weights(model, path)
        return [path, *_net_beside(model, path.with_name(path.name.rpartition(".caffemodel")[0] + ".prototxt"))]
    return files_replaced(path)


def _net_beside(model: Model, path: Path) -> list[Path]:
    if path.exists():
        _log.info(f"{path} is left as it is")
        return []
    try:
        write_bytes(path, prototxt_of(model.net, path.stem).encode())
    except ModelFileError as error:
        _log.warning(f"only the weights are written, since {error}")
        return []
    return [path]
