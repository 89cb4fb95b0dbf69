"""Reads a .solverstate: the iteration that Caffe reached, its solver's history, and the name of its weights."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from flowlayers.errors import ModelFileError
from flowlayers.extras import extra
from flowlayers.files import read_bytes
from flowlayers.interop import hdf5
from flowlayers.interop.caffe.caffemodel import Blobs, blob_layers
from flowlayers.interop.imported_job import OptimizerState
from flowlayers.interop.weight_files import read_caffe_blobs
from flowlayers.model.net import Net
from flowlayers.optim.optimizers import Optimizer
from flowlayers.wire.binary import CaffeSolverState, shape_of, shaped


def is_solverstate(path: Path) -> bool:
    return path.name.endswith((".solverstate", ".solverstate.h5"))


@dataclass(frozen=True)
class SolverState:
    """`history` has an array for each of the training net's blobs. For Adam and AdaDelta a second set follows."""

    path: Path
    iteration: int
    learned_net: str
    history: Sequence[np.ndarray]

    @staticmethod
    def read(path: Path) -> SolverState:
        state = _from_hdf5(path) if path.suffix == ".h5" else _from_protobuf(path)
        if state.iteration < 0 or not all(np.isfinite(values).all() for values in state.history):
            raise ModelFileError(f"{path}: is damaged: its iteration is negative, or its history is not finite")
        return state

    def weights_file(self) -> Path:
        """The file that the state names, or else the one of that name beside it."""
        for path in (Path(self.learned_net), self.path.parent / Path(self.learned_net).name):
            if os.path.isfile(path):
                return path
        raise ModelFileError(
            f"{self.path}: its weights are in {self.learned_net!r}, which does not exist; put that file beside it"
        )

    def for_optimizer(self, optimizer: Optimizer, net: Net, layers: Sequence[Any], weights: Path) -> OptimizerState:
        """Gives the history our names. `layers` are the training net's, and `weights` tells what blobs each has."""
        blobs, kinds = list(_learnable(layers, read_caffe_blobs(weights))), list(optimizer.state())
        wanted = len(blobs) * max(len(kinds), 1)  # Caffe's SGD has a history even with no momentum.
        if len(self.history) != wanted:
            raise ModelFileError(
                f"{self.path}: has {len(self.history)} history blobs, but {type(optimizer).__name__} needs {wanted} "
                "for this net; it is truncated, or is for another net or type of solver"
            )
        names = {(each.name, number): name for each in blob_layers(net) for number, name in enumerate(each.parameters)}
        arrays = {}
        for (kind, (layer, number, blob)), values in zip(itertools.product(kinds, blobs), self.history, strict=False):
            if values.squeeze().shape != blob.squeeze().shape:
                raise ModelFileError(
                    f"{self.path}: is for another net: blob {number} of {layer} is {blob.shape}, "
                    f"but its history is {values.shape}"
                )
            if kind not in ("velocity", "first moment") and (values < 0).any():
                raise ModelFileError(f"{self.path}: is for another type of solver: a {kind} of {layer} is negative")
            name = names.get((layer.replace(":", "_"), number))
            if name and net.variables[name].trainable:
                arrays[kind, name] = values.reshape(net.variables[name].slot.shape)
        return OptimizerState(self.path, self.iteration, arrays)


def _learnable(layers: Sequence[Any], blobs: Blobs) -> Iterator[tuple[str, int, np.ndarray]]:
    """Each blob that has a history, with its layer and number, in Caffe's order. A shared blob comes only once."""
    shared = set()
    for layer in layers:
        for number, blob in sorted(blobs.get(layer.name, {}).items()):
            name = layer.param[number].name if number < len(layer.param) else ""
            if not name or name not in shared:
                shared.add(name)
                yield layer.name, number, blob


def _from_protobuf(path: Path) -> SolverState:
    try:
        state = CaffeSolverState.FromString(read_bytes(path))
    except DecodeError:
        state = CaffeSolverState()
    if not state.HasField("iter"):
        raise ModelFileError(f"{path}: is truncated or damaged, or is not a .solverstate")
    history = [shaped(blob, shape_of(blob), str(path)) for blob in state.history]
    return SolverState(path, state.iter, os.fsdecode(state.learned_net), history)


def _from_hdf5(path: Path) -> SolverState:
    arrays = hdf5.read_hdf5(path)[0]
    try:
        history = [arrays[f"history/{number}"] for number in range(sum(key.startswith("history/") for key in arrays))]
        with extra("h5py", "hdf5", "reading HDF5").File(path, "r", locking=False) as file:
            return SolverState(path, int(file["iter"][()].item()), os.fsdecode(file["learned_net"][()]), history)
    except (OSError, KeyError, TypeError, ValueError, AttributeError):
        raise ModelFileError(f"{path}: is damaged, or is not a .solverstate.h5") from None
