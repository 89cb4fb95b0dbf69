"""SINGA's data and parser layers."""

from __future__ import annotations

from typing import Any

from flowlayers.data import Lmdb, Shard, Source
from flowlayers.errors import DataError, NetError
from flowlayers.interop.data_paths import DataPaths
from flowlayers.interop.documents import Notices, error_prefix
from flowlayers.interop.feeds import Feed, checked_stand_in
from flowlayers.interop.singa.conf import PARSERS, SOURCES, Conf, type_of, warn_of_other_blocks
from flowlayers.parsers import Image, Label, Mnist
from flowlayers.tensor.shapes import Shape
from flowlayers.wire.binary import read_mean


def feeds_of(conf: Conf, phase: str, paths: DataPaths, notices: Notices) -> list[Feed]:
    feeds = []
    for layer, parsers in _data_layers(conf, phase, paths, notices):
        block = getattr(layer, SOURCES[type_of(layer)])
        with error_prefix(layer.name):
            kind = Shard if type_of(layer) == "kShardData" else Lmdb
            source: Source = kind(paths.find_source(block.path), **paths.settings(block.batchsize, block.random_skip))
        feeds.append(Feed(layer.name, source, parsers))
    return feeds


def feeds_for_predicting(conf: Conf, example: Shape | None, notices: Notices) -> list[Feed]:
    """Returns the test feeds. If the data is missing, shapes come from the mean, `example`, or else MNIST or CIFAR."""
    try:
        return feeds_of(conf, "test", DataPaths(), notices)
    except DataError:
        layers = _data_layers(conf, "test", DataPaths(), notices)
        return [
            Feed(layer.name, checked_stand_in(layer.name, _record_shape(parsers, example)), parsers)
            for layer, parsers in layers
        ]


def _record_shape(parsers: list[Any], example: Shape | None) -> Shape:
    images = [parser for parser in parsers if isinstance(parser, Image)]
    if images and images[0].mean_file:
        return read_mean(images[0].mean_file).shape
    if example and len(example) == 4:
        return example[1:]
    if not images:
        return 1, 28, 28
    side = max(32, int(images[0].size or 0))  # type: ignore[arg-type]
    return 3, side, side


def _data_layers(conf: Conf, phase: str, paths: DataPaths, notices: Notices) -> list[tuple[Any, list[Any]]]:
    """Returns each data layer with its parsers."""
    found: dict[str, tuple[Any, list[Any]]] = {}
    for layer, sources in conf.layers(phase):
        kind = "" if layer.user_type else type_of(layer)
        if kind in SOURCES:
            warn_of_other_blocks(layer, [SOURCES[kind]], notices)
            found[layer.name] = layer, []
        elif kind in PARSERS:
            if len(sources) != 1 or sources[0] not in found:
                raise NetError(f"{layer.name}: a {kind} layer needs one source, a data layer")
            with error_prefix(layer.name):
                found[sources[0]][1].append(_parser(layer, phase == "train", paths, notices))
        elif read := found.keys() & sources:
            raise NetError(f"{layer.name}: reads the data layer {read.pop()}; put a parser such as kMnist between them")
    return list(found.values())


def _parser(layer: Any, training: bool, paths: DataPaths, notices: Notices) -> Image | Mnist | Label:
    kind = type_of(layer)
    warn_of_other_blocks(layer, {"kMnist": ["mnist_conf"], "kRGBImage": ["rgbimage_conf"]}.get(kind, []), notices)
    if kind == "kLabel":
        return Label(to=layer.name)
    if kind == "kRGBImage":
        block = layer.rgbimage_conf
        return Image(
            block.cropsize or None,
            crop=("random" if training else "center") if block.cropsize else None,
            mirror=block.mirror and training,
            mean_file=paths.find_file(block.meanfile) if block.meanfile else None,
            scale=block.scale,
            to=layer.name,
        )
    block = layer.mnist_conf
    notices.warn_if_set(layer.name, block, ["elastic_freq"], "has no effect here: each image gets a field of its own")
    distortions = {"scaling": block.gamma, "rotation": block.beta, "elastic": block.alpha}
    if any(distortions.values()) or block.resize:
        notices.warn(f"{layer.name}: its distortions and resize are honoured, though SINGA 0.1 ignored them")
    smoothing = {name: getattr(block, name) for name in ("sigma", "kernel") if getattr(block, name)}
    more = distortions | smoothing if training else {}
    return Mnist(norm_a=block.norm_a, norm_b=block.norm_b, size=block.resize or None, to=layer.name, **more)
