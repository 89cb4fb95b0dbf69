"""Reads a Caffe net for predicting: a deploy file, or the TEST phase of a net with data layers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from flowlayers.arguments import spelled
from flowlayers.errors import DataError, NetError
from flowlayers.interop.caffe.data_layers import BLOCKS, crop_size, feed_of, image_parser
from flowlayers.interop.caffe.forks import honour_fork_fields, may_change_result
from flowlayers.interop.caffe.net_reader import build_net, unsupported
from flowlayers.interop.caffe.prototxt import active, layers_of, read_net, state_of, warn_of_other_blocks
from flowlayers.interop.data_paths import DataPaths
from flowlayers.interop.documents import Notices, error_prefix, raise_if_unsupported
from flowlayers.interop.feeds import Feed, batch_shapes, checked_stand_in, preprocessing_of
from flowlayers.interop.weight_files import read_caffe_blobs
from flowlayers.model.net import Net
from flowlayers.parsers import Label
from flowlayers.tensor.shapes import Shape
from flowlayers.wire.binary import read_mean


def read_deploy(path: Path, weights: Sequence[Path], example: Shape | None) -> tuple[Net, dict[str, Any]]:
    """Returns the net and its preprocessing. `example` is a batch's shape, for an input that declares none."""
    document, notices = read_net(path), Notices()
    written = layers_of(document.message, path)
    state = state_of(document.message, "TEST")
    state.phase = "TEST"  # As in Caffe, the phase that a net is opened in overrides the one in its own state.
    layers = active(written, state)
    sources, borrowed = [layer for layer in written if layer.type in BLOCKS], None
    if sources and not any(layer.type in (*BLOCKS, "Input") for layer in layers):
        notices.warn(f"{path}: the TEST phase has no data layer without a stage, so the last one describes the input")
        layers.insert(0, borrowed := sources[-1])
    raise_if_unsupported(path, unsupported(layers))
    document.check_unknown(notices, lambda stray: may_change_result(stray, [state], training=False, borrowed=borrowed))
    notices.warn_if_set(path, document.message, ("debug_info", "force_backward"))
    declared: dict[str, Shape] = {}
    feeds = []
    with error_prefix(path):
        for layer in layers:
            honour_fork_fields(layer, notices)
            if layer.type == "Input":
                warn_of_other_blocks(layer, ["input_param"], notices)
                declared |= _declared(layer, example)
            elif layer.type in BLOCKS:
                try:
                    feeds.append(feed_of(layer, False, DataPaths(), notices))
                except DataError:  # Predicting needs no data set, only its shape and its transform.
                    channels = _channels(layer.top[0], layers, weights)
                    feeds.append(_placeholder_feed(path, layer, channels, example, notices))
        net = build_net({"test": layers}, {"test": declared | batch_shapes(feeds)}, notices)
    preprocessing = preprocessing_of(feeds)
    for name, shape in declared.items():
        if len(shape) == 4:
            preprocessing["fields"][name] = {"color": "bgr", "channels": shape[1], "reduced_decoding": False}
    return net, preprocessing


def _declared(layer: Any, example: Shape | None) -> Mapping[str, Shape]:
    shapes = [tuple(shape.dim) for shape in layer.input_param.shape] or ([example] if example else [])
    if len(shapes) not in (1, len(layer.top)) or not all(shapes):
        raise NetError(f"{layer.name}: needs a shape for {', '.join(layer.top)}")
    return dict(zip(layer.top, shapes * len(layer.top), strict=False))


def _channels(top: str, layers: Sequence[Any], weights: Sequence[Path]) -> int | None:
    """Returns the number of channels in `top`, judging by the weights of the convolution that reads it."""
    for layer in layers:
        if layer.type == "Convolution" and top in layer.bottom:
            for blobs in map(read_caffe_blobs, weights):
                if layer.name in blobs and blobs[layer.name][0].ndim == 4:
                    return int(blobs[layer.name][0].shape[1] * layer.convolution_param.group)
    return None


def _placeholder_feed(path: Path, layer: Any, channels: int | None, example: Shape | None, notices: Notices) -> Feed:
    transform, block = layer.transform_param, layer.image_data_param
    mean_file = _mean_file(path, layer, notices)
    with error_prefix(layer.name):
        mean, crop = read_mean(mean_file).shape if mean_file else (), crop_size(transform)
    cropped = crop if isinstance(crop, tuple) else (crop, crop)
    sizes = [mean[1:], (block.new_height, block.new_width), cropped, (example or ())[2:]]
    size = next((size for size in sizes if len(size) == 2 and all(size)), None)
    if size is None:
        raise DataError(f"{layer.name}: its source is missing, and nothing else gives its shape; use a deploy file")
    if not channels:
        if mean:
            channels = mean[0]
        elif example and layer.type == "Data":
            channels = example[1]
        else:
            channels = 3 if block.is_color and not transform.force_gray else 1
    image = image_parser(layer, False, {1: "grey", 3: "bgr"}.get(channels), mean_file)
    return Feed(
        layer.name, checked_stand_in(layer.name, (channels, *size)), [image, *(Label(to=top) for top in layer.top[1:])]
    )


def _mean_file(path: Path, layer: Any, notices: Notices) -> str | None:
    written = layer.transform_param.mean_file
    if not written or Path(written).is_file():
        return written or None
    beside = path.with_name(Path(written).name)
    if beside.is_file():
        notices.warn(f"{layer.name}: {written} does not exist, so the mean is read from {beside}")
        return str(beside)
    advice = spelled("take it off before predict", "give one with --mean")
    notices.warn(f"{layer.name}: {written} does not exist, so no mean is taken off images; {advice}")
    return None
