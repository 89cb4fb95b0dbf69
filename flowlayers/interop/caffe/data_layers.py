"""Caffe's Data and ImageData layers, and their transform_param."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import cv2
import numpy as np

from flowlayers.data import Folder, Lmdb, Source
from flowlayers.errors import DataError, SettingError
from flowlayers.interop.caffe.prototxt import warn_of_other_blocks
from flowlayers.interop.data_paths import DataPaths
from flowlayers.interop.documents import Notices, error_prefix
from flowlayers.interop.feeds import Feed
from flowlayers.parsers import Image, Label
from flowlayers.wire.text import word

BLOCKS = {"Data": "data_param", "ImageData": "image_data_param"}


def is_leveldb(layer: Any, paths: DataPaths) -> bool:
    """Returns whether the source is a LevelDB, Caffe's default. One that has been rewritten as an LMDB is not."""
    if layer.type != "Data":
        return False
    try:
        folder = Path(paths.find_source(layer.data_param.source))
    except DataError:
        return word(layer.data_param, "backend") == "LEVELDB"
    named = word(layer.data_param, "backend") == "LEVELDB"
    return not (folder / "data.mdb").exists() and (named or (folder / "CURRENT").exists())


def feed_of(layer: Any, training: bool, paths: DataPaths, notices: Notices) -> Feed:
    warn_of_other_blocks(layer, (BLOCKS[layer.type], "transform_param"), notices)
    notices.warn_if_set(layer.name, layer, ("loss_weight", "param", "propagate_down"), "has no effect on a data layer")
    block = getattr(layer, BLOCKS[layer.type])
    with error_prefix(layer.name):
        if len(layer.top) not in (1, 2) or layer.bottom:
            raise SettingError("a data layer takes no bottom, and gives one top or two")
        order, path = paths.settings(block.batch_size, block.rand_skip), paths.find_source(block.source)
        if layer.type == "Data":
            if word(block, "backend") == "LEVELDB":
                notices.warn(f"{layer.name}: the backend is LEVELDB, but {path} is an LMDB, and is read as one")
            source: Source = Lmdb(path, shuffle=block.shuffle, **order)
            color = _color(layer, source, notices)
        else:
            source = Folder(path, root=block.root_folder or ".", shuffle=block.shuffle, **order)
            color = "bgr" if block.is_color else "grey"
        mean_file = layer.transform_param.mean_file
        image = image_parser(layer, training, color, mean_file and paths.find_file(mean_file))
        depth = max(block.prefetch, 1) if layer.type == "Data" else 4
    return Feed(layer.name, source, [image, *(Label(to=top) for top in layer.top[1:])], depth)


def image_parser(layer: Any, training: bool, color: Any, mean_file: str | None) -> Image:
    transform, block = layer.transform_param, layer.image_data_param
    if transform.mean_file and transform.mean_value:
        raise SettingError("takes mean_file or mean_value, not both")
    if bool(block.new_height) != bool(block.new_width):
        raise SettingError("takes new_height and new_width together")
    resize = (block.new_height, block.new_width) if block.new_height else None
    geometry: dict[str, Any] = {"size": resize}
    if size := crop_size(transform):
        geometry = {"size": size, "crop": "random" if training else "center", "resize": resize}
    return Image(
        **geometry,
        mirror=transform.mirror,
        mean=list(transform.mean_value) or 0,
        mean_file=mean_file or None,
        scale=transform.scale,
        color=color,
        reduced_decoding=False,
        to=layer.top[0],
    )


def crop_size(transform: Any) -> int | tuple[int, int]:
    """Returns the side of the crop, or a fork's (height, width), or 0 for no crop."""
    if not (transform.crop_h or transform.crop_w):
        return int(transform.crop_size)
    if transform.crop_size or not (transform.crop_h and transform.crop_w):
        raise SettingError("takes either crop_size, or both crop_h and crop_w")
    return transform.crop_h, transform.crop_w


def _color(layer: Any, source: Source, notices: Notices) -> str | None:
    """Returns the `color` for `Image` under which raw records stay as stored, and files decode as in Caffe."""
    transform, first = layer.transform_param, source[0].get("image", ())
    if transform.force_color and transform.force_gray:
        raise SettingError("takes force_color or force_gray, not both")
    if isinstance(first, bytes):
        if transform.force_color or layer.data_param.force_encoded_color:
            return "bgr"
        decoded: Any = cv2.imdecode(np.frombuffer(first, np.uint8), cv2.IMREAD_UNCHANGED)
        return "grey" if transform.force_gray or np.ndim(decoded) == 2 else "bgr"
    notices.warn_if_set(
        layer.name, transform, ("force_color", "force_gray"), "has no effect on raw records, as in Caffe"
    )
    return "bgr" if np.shape(first)[:-2] == (3,) and source.color_order != "rgb" else None
