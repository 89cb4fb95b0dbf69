"""Reads and writes .caffemodel files, and maps their lists of blobs to and from a net's parameters."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from google.protobuf.message import DecodeError

from flowlayers import layers
from flowlayers.errors import ModelFileError, NetError
from flowlayers.files import read_bytes, write_bytes
from flowlayers.interop.net_builder import foreign_name
from flowlayers.layers.from_caffe import Normalize
from flowlayers.model.net import Net
from flowlayers.net.node import LayerNode
from flowlayers.tensor.shapes import Shape
from flowlayers.wire.binary import CaffeModel, packed, shape_of, shaped

Blobs = Mapping[str, Mapping[int, np.ndarray]]
"""Arrays by layer name and blob number. Caffe's HDF5 files omit blobs that a layer shares with an earlier one."""
_TYPES = (layers.Convolution, layers.Deconvolution, layers.InnerProduct, layers.PReLU, layers.Scale, layers.Bias)


@dataclass(frozen=True)
class BlobLayer:
    """One of Caffe's layers, and the names of the parameters that are its blobs."""

    name: str
    type: str
    parameters: tuple[str | None, ...]
    """None stands for a blob of ones that has no parameter in our net."""
    shapes: tuple[Shape, ...]


def blob_layers(net: Net) -> Iterator[BlobLayer]:
    """Yields the Caffe layers that hold the net's parameters. A BatchNorm's weight and bias go to `<name>/scale`."""
    for node in net.nodes:
        name, own = foreign_name(node.name), node.parameters
        shapes = {field: net.variables[parameter].slot.shape for field, parameter in own.items()}
        if isinstance(node.layer, layers.BatchNorm):
            size, statistics = shapes["running_mean"], (own["running_mean"], own["running_var"])
            yield BlobLayer(name, "BatchNorm", (*statistics, own.get("running_count")), (size, size, (1,)))
            if "weight" in own or "bias" in own:
                affine = (own.get("weight"), *([own["bias"]] if "bias" in own else []))
                yield BlobLayer(f"{name}/scale", "Scale", affine, (size,) * len(affine))
        elif own and (kind := _type(node)):
            fields = [field for field in ("weight", "bias") if field in own]
            if getattr(node.layer, "shared", False):
                shapes["weight"] = ()
            if getattr(node.layer, "per_pixel", False):
                shapes["weight"] += (1, 1)
            yield BlobLayer(name, kind, tuple(own[field] for field in fields), tuple(shapes[field] for field in fields))


def to_blobs(net: Net, parameters: Mapping[str, np.ndarray]) -> dict[str, tuple[str, list[np.ndarray]]]:
    """Returns the Caffe type and the blobs of each layer, by name."""
    if foreign := [f"{n.name} ({type(n.layer).__name__})" for n in net.nodes if n.parameters and not _type(n)]:
        raise ModelFileError(f"Caffe has no layer that could hold the weights of {', '.join(foreign)}")
    found: dict[str, tuple[str, list[np.ndarray]]] = {}
    for owner in blob_layers(net):
        pairs = zip(owner.parameters, owner.shapes, strict=True)
        blobs = [np.ones(shape, "f") if name is None else parameters[name].reshape(shape) for name, shape in pairs]
        if owner.type == "BatchNorm":  # Caffe keeps weighted sums, and the sum of the weights.
            count = blobs[2] if blobs[2].any() or not blobs[1].any() else np.ones(1, "f")
            blobs = [blobs[0] * count, blobs[1] * count, count]
        found.setdefault(owner.name, (owner.type, blobs))
    return found


def from_blobs(net: Net, blobs: Blobs, path: Path) -> dict[str, np.ndarray]:
    """Returns the parameters that the blobs hold. A layer that the net lacks keeps its name, to be reported unused."""
    values: dict[str, np.ndarray] = {}
    blobs = {name.replace(":", "_"): each for name, each in blobs.items()}  # As in the names of nodes.
    unused = {name: each[min(each)] for name, each in blobs.items()}
    for owner in blob_layers(net):
        if not (own := blobs.get(owner.name)):
            continue
        unused.pop(owner.name, None)
        shared = {number for number, name in enumerate(owner.parameters) if name in values}
        if shared.union(own) != set(range(len(owner.shapes))):
            raise NetError(f"{owner.name}: the net has {len(owner.shapes)} blobs here, but {path} has {len(own)}")
        for number, blob in own.items():
            if _without_leading_ones(blob.shape) != _without_leading_ones(shape := owner.shapes[number]):
                raise NetError(
                    f"{owner.name}: blob {number} is {shape} in the net, but {blob.shape} in {path}; "
                    "to train this layer afresh, rename it"
                )
        if owner.type == "BatchNorm":
            count = own[2].item()
            own = {**own, **{number: own[number] * np.float32(1 / count if count else 0) for number in (0, 1)}}
        for number, blob in own.items():
            if (name := owner.parameters[number]) is not None:
                values[name] = blob.reshape(net.variables[name].slot.shape)
    return unused | values


def _type(node: LayerNode) -> str | None:
    layer = node.layer
    if isinstance(layer, layers.InnerProduct) and layer.per_pixel:
        return None if layer.transposed else "Convolution"
    if isinstance(layer, layers.RBM):
        return "InnerProduct"
    return type(layer).__name__ if type(layer) in (*_TYPES, layers.BatchNorm, Normalize) else None


def _without_leading_ones(shape: Shape) -> Shape:
    """Strips the 1s with which old files pad every shape to four axes."""
    return shape[next((axis for axis, size in enumerate(shape) if size != 1), len(shape)) :]


def read_caffemodel(path: Path) -> dict[str, dict[int, np.ndarray]]:
    """Returns each layer's blobs, from a file in any of the three generations of the format."""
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
