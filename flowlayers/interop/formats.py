"""Loads jobs and models from files of any supported format, and saves models in those formats."""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from flowlayers.arguments import spelled
from flowlayers.errors import ModelFileError, SettingError
from flowlayers.files import read_bytes, write_bytes
from flowlayers.interop.caffe.deploy import read_deploy
from flowlayers.interop.caffe.net_writer import prototxt_of
from flowlayers.interop.caffe.solver import read_solver
from flowlayers.interop.data_paths import DataPaths
from flowlayers.interop.documents import read_text
from flowlayers.interop.hdf5 import read_hdf5, write_hdf5
from flowlayers.interop.onnx.writer import write_onnx
from flowlayers.interop.singa.checkpoint import write_checkpoint
from flowlayers.interop.singa.job_reader import read_for_predicting, read_job
from flowlayers.interop.weight_files import format_of, read_matching_weights, write_caffe_weights
from flowlayers.model import loading
from flowlayers.model.model import Model, header_of
from flowlayers.model.net import Net
from flowlayers.model.weights import load_by_name, warn_of_unused
from flowlayers.training.job import Job

PathLike = str | os.PathLike[str]
_WRITTEN_FORMATS = {
    "flowlayers": r".*\.safetensors",
    "onnx": r".*\.onnx",
    "caffe net": r".*\.prototxt",
    "caffe weights": r".*\.caffemodel(\.h5)?",
    "hdf5": r".*\.(h5|hdf5)",
    "singa": r".*\.bin|step\d+-worker\d+",
}
_log = logging.getLogger("flowlayers")


def load_job(
    path: PathLike,
    *,
    data: PathLike | None = None,
    weights: PathLike | Sequence[PathLike] = (),
    settings: Mapping[str, Any] | None = None,
) -> Job:
    """A Caffe solver or a SINGA job.conf as a Job. Its relative paths start from the working folder.

    data: a folder that holds the job's data sets and mean files under their last names, or one data set for them all.
    weights: files to start from, in place of those that the job names.
    settings: values for the file's own fields, such as "base_lr" or "updater.momentum", and for "batch_size".
    """
    path, fields = Path(path), dict(settings or {})
    if data is not None and not Path(data).is_dir():
        raise SettingError(f"{data}: is not a folder")
    paths = DataPaths(None if data is None else Path(data), fields.pop("batch_size", None))
    return (read_job if _is_singa(path) else read_solver)(path, paths, _paths(weights), fields)


def load(
    path: PathLike,
    weights: PathLike | Sequence[PathLike] = (),
    *,
    example: Sequence[int] | None = None,
    device: str = "auto",
    threads: int | None = None,
    precision: str = "float32",
) -> Model:
    """A model from a Caffe net or a SINGA job.conf with its `weights`, an ONNX file, or our safetensors or HDF5.

    A foreign net is built for its test phase, and its outputs have the names of its blobs. `example` is the shape of a
    batch, for a net that does not give its input's shape. The weights must cover every parameter.
    """
    hardware = {"device": device, "threads": threads, "precision": precision}
    return load_with_names(Path(path), _paths(weights), example, **hardware)[0]


def load_with_names(
    path: Path, weights: Sequence[Path], example: Sequence[int] | None, **hardware: Any
) -> tuple[Model, Mapping[str, str] | None]:
    """Does what `load` does, and also returns SINGA's name for each parameter if the net came from a job.conf."""
    kind, names, shape = format_of(path), None, None if example is None else tuple(example)
    model: Model | None = None
    argument = spelled("weights=", "--weights")
    if kind == "safetensors":
        model = loading.load(path, **hardware)
    elif kind == "hdf5" and (found := read_hdf5(path))[1] is not None:
        model = loading.restore(path, *found, **hardware)
    elif kind == "onnx":
        model = loading.load_onnx(path, shape, **hardware)
    elif path.suffix not in (".prototxt", ".conf") and b"\0" in read_bytes(path, 1 << 16):
        raise ModelFileError(f"{path}: holds no net that can be read; give the net's file, and this one as {argument}")
    elif _is_singa(path):
        net, preprocessing, names = read_for_predicting(path, shape)
    else:
        net, preprocessing = read_deploy(path, weights, shape)
    # The weights are checked first, so that a net which does not fit them is never allocated.
    values = _all_weights(model.net if model else net, weights, names) if weights else None
    if model is None:
        model = Model(net, **hardware)
        model.preprocessing = preprocessing
        if net.variables and not weights:
            _log.warning(f"{path}: no weights were given, so the parameters have their starting values; see {argument}")
    if values is not None:
        warn_of_unused(", ".join(map(str, weights)), load_by_name(model.parameters, values).unused)
    return model, names


def _all_weights(net: Net, paths: Sequence[Path], names: Mapping[str, str] | None) -> dict[str, Any]:
    values = read_matching_weights(net, paths, names)
    if missing := [name for name in net.variables if name not in values]:
        files, listed = ", ".join(map(str, paths)), ", ".join(missing[:8]) + (", ..." if len(missing) > 8 else "")
        raise ModelFileError(f"{files}: has no weights for {listed}; it is truncated, or is for another net")
    return values


def _paths(given: PathLike | Sequence[PathLike]) -> list[Path]:
    return [Path(given)] if isinstance(given, str | os.PathLike) else list(map(Path, given))


def _is_singa(path: Path) -> bool:
    return path.suffix == ".conf" or bool(re.search(r"^[ \t]*neuralnet\b", read_text(path), re.MULTILINE))


def _format_to_write(path: Path) -> str:
    for kind, pattern in _WRITTEN_FORMATS.items():
        if re.fullmatch(pattern, path.name):
            return kind
    raise SettingError(
        f"{path}: the name must end in .safetensors, .onnx, .prototxt, .caffemodel, .caffemodel.h5 or .h5, "
        "or for SINGA in .bin or step<N>-worker<N>"
    )


def files_replaced(path: Path) -> list[Path]:
    """Returns the files that `save` writes even if they already exist."""
    return [path, path.with_suffix(".caffemodel")] if _format_to_write(path) == "caffe net" else [path]


def save(
    model: Model, path: str | os.PathLike[str], *, names: Mapping[str, str] | None = None, uint8: bool = False
) -> list[Path]:
    """Writes the model in the format that the name asks for, and returns the files written.

    .safetensors and .h5 hold the whole model. .onnx holds what `predict` runs, for any batch size. .prototxt holds the
    same for Caffe, and gets a .caffemodel beside it. .caffemodel and .caffemodel.h5 hold the weights, and get a
    .prototxt beside them unless one is there. .bin and step<N>-worker<N> are SINGA checkpoints, in which a parameter
    has its own name unless `names` gives another.

    With `uint8`, an ONNX file takes pixels of 0 to 255 at the net's size, and normalises them itself.
    """
    path = Path(path)
    kind = _format_to_write(path)
    if uint8 and kind != "onnx":
        raise SettingError(f"{path}: {spelled('uint8=True', '--uint8')} goes with a name that ends in .onnx")
    if kind == "flowlayers":
        model.save(path)
    elif kind == "onnx":
        write_onnx(model, path, uint8)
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
