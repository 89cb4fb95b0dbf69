"""A net's parameters as Caffe holds them: a list of blobs for each layer's name."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from flowlayers import layers
from flowlayers.errors import ModelFileError, NetError
from flowlayers.interop.wiring import foreign_name
from flowlayers.model.net import Net
from flowlayers.net.node import LayerNode
from flowlayers.tensor.shapes import Shape

Blobs = Mapping[str, Mapping[int, np.ndarray]]
"""By layer and number. Caffe's HDF5 files leave out the blobs that a layer shares with an earlier one."""
_TYPES = (layers.Convolution, layers.Deconvolution, layers.InnerProduct, layers.PReLU, layers.Scale, layers.Bias)


@dataclass(frozen=True)
class Holder:
    """One of Caffe's layers, and the names of the parameters that are its blobs."""

    name: str
    type: str
    parameters: tuple[str | None, ...]
    """None stands for a blob of ones, which the net does without."""
    shapes: tuple[Shape, ...]


def holders(net: Net) -> Iterator[Holder]:
    """A BatchNorm's weight and bias go to a Scale layer named `<name>/scale`."""
    for node in net.nodes:
        name, own = foreign_name(node.name), node.parameters
        shapes = {field: net.variables[parameter].slot.shape for field, parameter in own.items()}
        if isinstance(node.layer, layers.BatchNorm):
            size, statistics = shapes["running_mean"], (own["running_mean"], own["running_var"])
            yield Holder(name, "BatchNorm", (*statistics, own.get("running_count")), (size, size, (1,)))
            if "weight" in own or "bias" in own:
                affine = (own.get("weight"), *([own["bias"]] if "bias" in own else []))
                yield Holder(f"{name}/scale", "Scale", affine, (size,) * len(affine))
        elif own and (kind := _type(node)):
            fields = [field for field in ("weight", "bias") if field in own]
            if getattr(node.layer, "shared", False):
                shapes["weight"] = ()
            if getattr(node.layer, "per_pixel", False):
                shapes["weight"] += (1, 1)
            yield Holder(name, kind, tuple(own[field] for field in fields), tuple(shapes[field] for field in fields))


def to_blobs(net: Net, parameters: Mapping[str, np.ndarray]) -> dict[str, tuple[str, list[np.ndarray]]]:
    """Each layer's type and blobs."""
    if foreign := [f"{n.name} ({type(n.layer).__name__})" for n in net.nodes if n.parameters and not _type(n)]:
        raise ModelFileError(f"Caffe has no layer that could hold the weights of {', '.join(foreign)}")
    found: dict[str, tuple[str, list[np.ndarray]]] = {}
    for holder in holders(net):
        pairs = zip(holder.parameters, holder.shapes, strict=True)
        blobs = [np.ones(shape, "f") if name is None else parameters[name].reshape(shape) for name, shape in pairs]
        if holder.type == "BatchNorm":  # Caffe keeps weighted sums, and the sum of the weights.
            count = blobs[2] if blobs[2].any() or not blobs[1].any() else np.ones(1, "f")
            blobs = [blobs[0] * count, blobs[1] * count, count]
        found.setdefault(holder.name, (holder.type, blobs))
    return found


def from_blobs(net: Net, blobs: Blobs, path: Path) -> dict[str, np.ndarray]:
    """The parameters that the blobs give. Layers that the net lacks are kept under their own names, as unused."""
    values: dict[str, np.ndarray] = {}
    blobs = {name.replace(":", "_"): each for name, each in blobs.items()}  # As in the names of nodes.
    unused = {name: each[min(each)] for name, each in blobs.items()}
    for holder in holders(net):
        if not (own := blobs.get(holder.name)):
            continue
        unused.pop(holder.name, None)
        shared = {number for number, name in enumerate(holder.parameters) if name in values}
        if shared.union(own) != set(range(len(holder.shapes))):
            raise NetError(f"{holder.name}: the net has {len(holder.shapes)} blobs here, but {path} has {len(own)}")
        for number, blob in own.items():
            if _trimmed(blob.shape) != _trimmed(shape := holder.shapes[number]):
                raise NetError(
                    f"{holder.name}: blob {number} is {shape} in the net, but {blob.shape} in {path}; "
                    "to train this layer afresh, rename it"
                )
        if holder.type == "BatchNorm":
            count = own[2].item()
            own = {**own, **{number: own[number] * np.float32(1 / count if count else 0) for number in (0, 1)}}
        for number, blob in own.items():
            if (name := holder.parameters[number]) is not None:
                values[name] = blob.reshape(net.variables[name].slot.shape)
    return unused | values


def _type(node: LayerNode) -> str | None:
    layer = node.layer
    if isinstance(layer, layers.InnerProduct) and layer.per_pixel:
        return None if layer.transposed else "Convolution"
    if isinstance(layer, layers.RBM):
        return "InnerProduct"
    return type(layer).__name__ if type(layer) in (*_TYPES, layers.BatchNorm) else None


def _trimmed(shape: Shape) -> Shape:
    """Old files pad every shape to four axes with 1s on the left."""
    return shape[next((axis for axis, size in enumerate(shape) if size != 1), len(shape)) :]
