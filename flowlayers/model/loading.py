"""Makes a model from its file."""

from __future__ import annotations

import json
import logging
import os
from pathlib import Path
from typing import Any

from flowlayers.checks import whole
from flowlayers.errors import Error, ModelFileError
from flowlayers.files import read_bytes
from flowlayers.model import model_file
from flowlayers.model.description import rebuild
from flowlayers.model.model import Fields, Model
from flowlayers.model.net import Net
from flowlayers.model.onnx_model import model_for, net_for
from flowlayers.model.preprocessing import check_preprocessing
from flowlayers.model.task import TASK_KEY
from flowlayers.model.weights import load_by_name, warn_of_unused
from flowlayers.onnx_import import reader
from flowlayers.tensor.shapes import Shape


def load(
    path: str | os.PathLike[str], *, device: str = "auto", threads: int | None = None, precision: str = "float32"
) -> Model:
    """Loads the model in a model file, a checkpoint, a run's folder or an .onnx file. No code is run from it."""
    hardware: dict[str, Any] = {"device": device, "threads": threads, "precision": precision}
    if is_onnx(Path(path)):
        return load_onnx(Path(path), None, **hardware)
    return restore(path, *model_file.read_unverified(Path(path)), **hardware)


def is_onnx(path: Path) -> bool:
    return path.suffix.lower() == ".onnx" and not path.is_dir()


def read_onnx(path: Path) -> reader.Contents:
    model_file.refuse_other_formats(path)
    data = read_bytes(path)
    try:
        return reader.read(path, data)
    except Error as error:
        raise ModelFileError(f"{path}: {error}") from error


def load_onnx(path: Path, example: Shape | None, **hardware: Any) -> Model:
    """Builds the model of an ONNX file. The whole graph is recorded once, before anything is allocated for it."""
    contents = read_onnx(path)
    try:
        net = net_for(contents.graph, example, contents.metadata.get(TASK_KEY))
    except Error as error:
        raise ModelFileError(f"{path}: {error}") from error
    notes = _notes(path, contents.metadata, net)
    model = model_for(net, **hardware)
    for name, values in contents.weights.items():
        model.parameters[name] = values
    model.preprocessing, model.classes = notes.get("preprocessing"), notes.get("classes")
    return model


def _notes(path: Path, metadata: dict[str, str], net: Net) -> dict[str, Any]:
    """Returns the preprocessing and the classes that our exporter wrote. Other programs may use these keys too."""
    notes: dict[str, Any] = {}
    for key in metadata.keys() & {"preprocessing", "classes"}:
        try:
            note = json.loads(metadata[key])
        except (ValueError, RecursionError):
            note = None
        if key == "classes" and isinstance(note, list) and all(isinstance(name, str | int) for name in note):
            notes[key] = note
        elif key == "preprocessing" and isinstance(note, dict) and {"version", "fields"} <= note.keys():
            try:
                check_preprocessing(net, note)
            except Error as error:
                raise ModelFileError(f"{path}: {error}") from error
            notes[key] = note
        else:
            logging.getLogger("flowlayers").warning(f"{path}: its metadata {key!r} is not in our form, and is not used")
    return notes


def restore(path: object, tensors: Fields, header: Fields | None, **hardware: Any) -> Model:
    """Builds a model from the tensors and header read from `path`. Both are checked before anything is allocated."""
    if header is None:
        raise ModelFileError(f"{path}: holds weights but no net; build the net, and call load_weights")
    try:
        net = rebuild(header["net"])
        _check_tensors(net, tensors)
        whole("step", header["step"], 0)
        check_preprocessing(net, header["preprocessing"])
        if isinstance(header["classes"], int | float):
            raise ModelFileError(f"classes must be a list of names, but is {header['classes']!r}")
    except Error as error:
        raise ModelFileError(f"{path}: {error}") from error
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise ModelFileError(f"{path}: its description of the net is damaged ({error!r})") from error
    model_file.verify(path, tensors, header)  # This comes last, since the checks above can say what is wrong.
    model = model_for(net, **hardware)
    warn_of_unused(path, load_by_name(model.parameters, tensors).unused)
    model.step, model.preprocessing, model.classes = header["step"], header["preprocessing"], header["classes"]
    return model


def _check_tensors(net: Net, tensors: Fields) -> None:
    """Checks that the file has a tensor of the right shape for each parameter that its description declares."""
    for name, variable in net.variables.items():
        if name not in tensors:
            raise ModelFileError(f"{name}: the net has this parameter, but the file has no tensor for it")
        if tensors[name].shape != variable.slot.shape:
            raise ModelFileError(f"{name}: the net has {variable.slot.shape}, the weights {tensors[name].shape}")
