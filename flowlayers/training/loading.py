"""Makes a model from its file."""

from __future__ import annotations

import os
from pathlib import Path

from flowlayers.errors import Error, ModelFileError
from flowlayers.kernels.device import open_device
from flowlayers.net.description import rebuild
from flowlayers.training import model_file
from flowlayers.training.model import Fields, Model


def load(path: str | os.PathLike[str], *, device: str = "auto", threads: int | None = None) -> Model:
    """The model in a model file, a checkpoint or a run's folder. No code is run or imported from it."""
    return restore(path, *model_file.read(Path(path)), device=device, threads=threads)


def restore(
    path: object, tensors: Fields, header: Fields | None, *, device: str = "auto", threads: int | None = None
) -> Model:
    """The model whose tensors and header were read from `path`."""
    if header is None:
        raise ModelFileError(f"{path}: holds weights but no net; build the net, and call load_weights")
    opened = open_device(device, threads)
    try:
        model = Model(rebuild(header["net"]), device=opened)
        model.load_weights(tensors)
        model.step, model.preprocessing, model.classes = header["step"], header["preprocessing"], header["classes"]
    except Error as error:
        raise ModelFileError(f"{path}: {error}") from error
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise ModelFileError(f"{path}: its description of the net is damaged ({error!r})") from error
    return model
