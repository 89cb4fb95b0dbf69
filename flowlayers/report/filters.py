"""The weights of a net's first layer, as pictures."""

from __future__ import annotations

import numpy as np

from flowlayers.layers import RBM, Convolution, InnerProduct
from flowlayers.model.previews import is_image_shape, shrink_to_fit
from flowlayers.report.markup import Content, Omitted, note, png, sides_of, tag
from flowlayers.report.run import Run

_MOST_TILES, _LONGEST_SIDE = 128, 64
_FAINTEST = 0.1
"""No filter is scaled up further than from this share of the layer's largest weight, so that a dead one looks dead."""


def filters(run: Run) -> Content:
    model = run.model
    net, shapes = model.net, model.net.shapes()
    node = next((node for node in net.nodes if isinstance(node.layer, Convolution | InnerProduct | RBM)), None)
    if node is None:
        raise Omitted("The net has no Convolution, InnerProduct or RBM layer.")
    makers, field = {output: each for each in net.nodes for output in each.outputs}, node.inputs[0]
    while field in makers:
        field = makers[field].inputs[0]
    weight = np.nan_to_num(model.parameters[node.parameters["weight"]], posinf=0, neginf=0)
    if weight.ndim == 2:
        weight, seen = weight.T if getattr(node.layer, "transposed", False) else weight, shapes[node.inputs[0]][1:]
        seen = seen if is_image_shape(seen) else shapes[field][1:]
        if not is_image_shape(seen) or weight[0].size != np.prod(seen):
            raise Omitted(f"The first layer, {node.name}, does not read whole images.")
        weight = weight.reshape(-1, *seen)
    if weight[0, 0].size == 1:
        raise Omitted(f"The filters of the first layer, {node.name}, are single pixels.")

    peaks = np.abs(weight).max((1, 2, 3), keepdims=True)
    tiles = weight / np.maximum(peaks, _FAINTEST * peaks.max() or 1)
    text = f"The {len(weight):,} filters of {node.name}, each {sides_of(weight.shape[1:])}. "
    if weight.shape[1] != 3:
        tiles = tiles.reshape(-1, 1, *weight.shape[2:]).repeat(3, 1)
        text += "Each channel has its own tile. " * (weight.shape[1] > 1)
    elif (model.preprocessing or {}).get("fields", {}).get(field, {}).get("color") == "bgr":
        tiles = tiles[:, ::-1]
    text += f"The first {_MOST_TILES} tiles are shown. " * (len(tiles) > _MOST_TILES)
    text += "Mid-grey is 0. Each filter is scaled to its own largest weight, unless that is very small."
    pixels = np.rint(127.5 + 127.5 * tiles[:_MOST_TILES].transpose(0, 2, 3, 1)).astype(np.uint8)
    names = (f"filter {k * len(weight) // len(tiles)}" for k in range(len(pixels)))
    images = (
        png(shrink_to_fit(tile, _LONGEST_SIDE), name, title=name) for tile, name in zip(pixels, names, strict=True)
    )
    return note(text), tag("div", images, class_="tiles")
