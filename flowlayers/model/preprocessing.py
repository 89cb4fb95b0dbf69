"""Applies the preprocessing that a model records to images, for `Model.predict` and `flowlayers predict`."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from flowlayers.errors import DataError, Error, ModelFileError, NetError
from flowlayers.model.net import Net
from flowlayers.net.recording import nodes_for
from flowlayers.onnx_import.layer import onnx_layer
from flowlayers.parsers.image import decode_mean
from flowlayers.parsers.prepare import preparer, stacked
from flowlayers.stream import Batch
from flowlayers.stream.stream import PREPROCESSING_VERSION
from flowlayers.tensor.shapes import MOST_VALUES, Shape


def is_channels_last(net: Net, field: str) -> bool:
    """Returns whether an input takes images as (H, W, C), as those of ONNX files from Keras do."""
    shape = net.inputs[field].shape
    return len(shape) == 3 and shape[2] <= 4 < min(shape[:2]) and onnx_layer(net) is not None


def image_shape(net: Net, field: str) -> Shape:
    """Returns the shape of one record of an input, with an image's channels first."""
    shape = net.inputs[field].shape
    return (shape[2], *shape[:2]) if is_channels_last(net, field) else shape


def prepare_images(
    net: Net, preprocessing: Any, field: str, images: Any, size: tuple[int, ...] | None = None, first: int = 0
) -> np.ndarray:
    """Converts image files or raw pixels to a float32 batch for the input `field`, at `size` or the input's own.

    In messages, the images that have no path are numbered from `first`.
    """
    shape = image_shape(net, field)
    if len(shape) != 3:
        raise DataError(f"{field} has the shape {shape}, which is no image's; give a .npy file")
    description = preprocessing or {"version": PREPROCESSING_VERSION, "fields": {}}
    shape = shape if size is None else (shape[0], *size)
    batch = stacked(preparer(description, field, shape), images, shape, first)
    return batch.transpose(0, 2, 3, 1) if is_channels_last(net, field) else batch


def prepare_pixels(net: Net, preprocessing: Any, field: str, pixels: np.ndarray) -> np.ndarray:
    """Does what `prepare_images` does for raw pixels, but keeps their size if the model allows it.

    It does if the training stream did not resize and the net accepts that size. A Caffe deploy file records no stream,
    so there the net must be fully convolutional.
    """
    if pixels.ndim == 4 and is_channels_last(net, field):
        pixels = pixels.transpose(0, 3, 1, 2)
    settings, size = field_settings(preprocessing, field), pixels.shape[-2:]
    is_resized = settings is None or any(map(settings.get, ("size", "crop", "resize"))) or preprocessing.get("mapped")
    keeps_size = False
    if not is_resized and size != image_shape(net, field)[1:]:
        keeps_size = (
            _shapes_at(net, field, size) is not None if "size" in settings else _is_fully_convolutional(net, field)
        )
    return prepare_images(net, preprocessing, field, pixels, size if keeps_size else None)


def needs_preparing(net: Net, preprocessing: Any, field: str, batch: Mapping[str, Any], array: np.ndarray) -> bool:
    """Returns whether `array`, the `field` of `batch`, holds raw pixels that the preprocessing would change."""
    shape = net.inputs[field].shape
    if array.dtype != np.uint8 or len(shape) != 3 or (settings := field_settings(preprocessing, field)) is None:
        return False
    if _normalises(settings):
        return True
    # A parser that does not normalise can give uint8 itself, and its output must not be cropped a second time.
    if isinstance(batch, Batch):
        return False
    changes_pixels = settings.get("crop") or settings.get("raw_order") not in (None, settings.get("color"))
    # Models of the first release record no dtype, so their parser may have given uint8.
    return array.shape[1:] != shape or (bool(changes_pixels) and settings.get("dtype", "uint8") != "uint8")


def takes_any_size(net: Net, preprocessing: Any, field: str) -> bool:
    """Returns whether image files keep their size: the model records no size or crop, and is fully convolutional."""
    settings = field_settings(preprocessing, field)
    if settings is None and onnx_layer(net):  # An ONNX file says itself whether its sizes are free.
        settings = {}
    return settings is not None and settings.keys().isdisjoint({"size", "crop"}) and _is_fully_convolutional(net, field)


def _is_fully_convolutional(net: Net, field: str) -> bool:
    """Returns whether the net accepts a larger image and then gives larger outputs."""
    if len(shape := image_shape(net, field)) != 3:
        return False
    usual, larger = (_shapes_at(net, field, (k * shape[1], k * shape[2])) for k in (1, 4))
    return usual is not None and larger is not None and any(usual.get(n) != larger.get(n) for n in net.predictions)


def _shapes_at(net: Net, field: str, size: tuple[int, ...]) -> dict[str, Shape] | None:
    """Returns the shapes of all values for one image of `size`, or None if the net cannot take that size."""
    channels = image_shape(net, field)[0]
    try:
        shapes = net.shapes({field: (1, *size, channels) if is_channels_last(net, field) else (1, channels, *size)})
    except NetError:
        return None
    reached = (node for node in nodes_for(net, "test", net.predictions) if all(name in shapes for name in node.inputs))
    slots = ((slot, node.parameters[key]) for node in reached for key, slot in node.slots(shapes).items())
    return shapes if all(slot.shape == net.variables[name].slot.shape for slot, name in slots) else None


def check_preprocessing(net: Net, preprocessing: Any) -> None:
    """Refuses a description from a file if it is malformed, or would scale images to more than an array can hold."""
    try:
        for field, source in net.inputs.items():
            if len(source.shape) == 3 and (settings := field_settings(preprocessing, field)) is not None:
                for sides in filter(None, (settings.get("resize"), settings.get("stored_size"))):
                    if source.shape[0] * np.broadcast_to(sides, 2).prod(dtype=float) > MOST_VALUES:
                        raise ValueError(f"it scales {field} to {sides}, which is too large")
                # An Error here may only mean that the stream also had a Map, which is not recorded. Float inputs
                # still work then.
                with contextlib.suppress(Error):
                    preparer(preprocessing, field, image_shape(net, field))
                _normalises(settings)
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise ModelFileError(f"its description of the preprocessing is damaged ({error!r})") from error


def _normalises(settings: Mapping[str, Any]) -> bool:
    std, scale = np.asarray(settings.get("std", 1), float), float(settings.get("scale", 1))
    return bool(np.any(decode_mean(settings.get("mean", 0))) or np.any(std != scale))


def field_settings(preprocessing: Any, field: str) -> Any:
    """Returns the settings that a model's `preprocessing` records for one input, or None."""
    return (preprocessing or {}).get("fields", {}).get(field)
