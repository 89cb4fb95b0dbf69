"""Makes a model from its file."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from flowlayers.checks import whole
from flowlayers.errors import Error, ModelFileError
from flowlayers.model import model_file
from flowlayers.model.description import rebuild
from flowlayers.model.model import Fields, Model
from flowlayers.model.net import Net
from flowlayers.model.preprocessing import check_preprocessing
from flowlayers.model.weights import load_by_name, warn_of_unused


def load(
    path: str | os.PathLike[str], *, device: str = "auto", threads: int | None = None, precision: str = "float32"
) -> Model:
    """Loads the model in a model file, a checkpoint or a run's folder. No code is run or imported from it."""
    return restore(path, *model_file.read_unverified(Path(path)), device=device, threads=threads, precision=precision)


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
    model = Model(net, **hardware)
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
