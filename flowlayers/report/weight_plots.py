"""The sections on a model's weights: the first layer's filters, and a histogram of each parameter."""

from __future__ import annotations

import numpy as np

from flowlayers.layers import RBM, Convolution, InnerProduct
from flowlayers.model.preprocessing import field_settings
from flowlayers.model.previews import is_image_shape, shrink_to_fit
from flowlayers.net.node import Variable
from flowlayers.report.markup import Content, Markup, NothingToShow, drawing, format_shape, note, png, table, tag
from flowlayers.report.run import Run

_MOST_TILES, _LONGEST_SIDE = 128, 64
_BINS, _BIN_WIDTH, _HEIGHT = 40, 4, 22
_FAINTEST = 0.1
"""A filter's scale is at least this share of the layer's largest weight, so that a dead filter looks dead."""


def filters(run: Run) -> Content:
    model = run.model
    net, shapes = model.net, model.net.shapes()
    node = next((node for node in net.nodes if isinstance(node.layer, Convolution | InnerProduct | RBM)), None)
    if node is None:
        raise NothingToShow("The net has no Convolution, InnerProduct or RBM layer.")
    producers, field = {output: each for each in net.nodes for output in each.outputs}, node.inputs[0]
    while field in producers:
        field = producers[field].inputs[0]
    weight = np.nan_to_num(model.parameters[node.parameters["weight"]], posinf=0, neginf=0)
    if weight.ndim == 2:
        weight, seen = weight.T if getattr(node.layer, "transposed", False) else weight, shapes[node.inputs[0]][1:]
        seen = seen if is_image_shape(seen) else shapes[field][1:]
        if not is_image_shape(seen) or weight[0].size != np.prod(seen):
            raise NothingToShow(f"The first layer, {node.name}, does not read whole images.")
        weight = weight.reshape(-1, *seen)
    if weight[0, 0].size == 1:
        raise NothingToShow(f"The filters of the first layer, {node.name}, are single pixels.")

    peaks = np.abs(weight).max((1, 2, 3), keepdims=True)
    tiles = weight / np.maximum(peaks, _FAINTEST * peaks.max() or 1)
    text = f"The {len(weight):,} filters of {node.name}, each {format_shape(weight.shape[1:])}. "
    if weight.shape[1] != 3:
        tiles = tiles.reshape(-1, 1, *weight.shape[2:]).repeat(3, 1)
        if weight.shape[1] > 1:
            text += "Each channel has its own tile. "
    elif (field_settings(model.preprocessing, field) or {}).get("color") == "bgr":
        tiles = tiles[:, ::-1]
    if len(tiles) > _MOST_TILES:
        text += f"The first {_MOST_TILES} tiles are shown. "
    text += "Mid-grey is 0. Each filter is scaled to its own largest weight, unless that is very small."
    pixels = np.rint(127.5 + 127.5 * tiles[:_MOST_TILES].transpose(0, 2, 3, 1)).astype(np.uint8)
    names = (f"filter {k * len(weight) // len(tiles)}" for k in range(len(pixels)))
    images = (
        png(shrink_to_fit(tile, _LONGEST_SIDE), name, title=name) for tile, name in zip(pixels, names, strict=True)
    )
    return note(text), tag("div", images, class_="tiles")


def weights(run: Run) -> Content:
    model = run.model
    if not model.net.variables:
        raise NothingToShow("The net has no parameters.")
    rows = [_row(name, variable, model.parameters[name]) for name, variable in model.net.variables.items()]
    head = ("parameter", "shape", "mean", "std", "zeros", "least", "histogram", "greatest")
    return note(f"At step {model.step:,}, in the order of the net."), table(head, "<<>>>>>>", rows)


def _row(name: str, variable: Variable, values: np.ndarray) -> tuple[Content, ...]:
    finite = values[np.isfinite(values)].astype(np.float64)
    title: list[Content] = [name]
    if not variable.trainable:
        title.append(tag("small", " frozen" if variable.slot.learned else " not learned"))
    if finite.size < values.size:
        title.append(tag("b", f" {values.size - finite.size:,} not finite", class_="wrong"))
    if not finite.size:
        return (title, format_shape(values.shape), *["-"] * 6)
    mean, std, least, most = (f"{figure(finite):.3g}" for figure in (np.mean, np.std, np.min, np.max))
    return title, format_shape(values.shape), mean, std, f"{np.mean(finite == 0):.0%}", least, _histogram(finite), most


def _histogram(values: np.ndarray) -> Markup:
    low, high = values.min(), values.max()
    places = (values - low) / (high - low) if high > low else np.full(1, 0.5)
    counts = np.histogram(places, _BINS, (0, 1))[0]
    outline = "".join(f"V{_HEIGHT - height:.0f}h{_BIN_WIDTH}" for height in np.ceil(_HEIGHT * counts / counts.max()))
    path = tag("path", d=f"M0,{_HEIGHT}{outline}V{_HEIGHT}z", class_="histogram")
    return drawing("histogram", _BINS * _BIN_WIDTH, _HEIGHT, path)
