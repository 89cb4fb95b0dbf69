"""Works out how an ONNX file can take uint8 pixels, and normalise them itself."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np

from flowlayers.arguments import spelled
from flowlayers.errors import SettingError
from flowlayers.model.model import Model
from flowlayers.model.preprocessing import field_settings, image_shape, is_channels_last
from flowlayers.parsers.image import decode_mean

Normalisation = tuple[np.ndarray, np.ndarray]
"""The mean to take off an image, and the factor that follows. Both broadcast against a batch."""


def built_in(model: Model) -> tuple[dict[str, Normalisation], Any]:
    """Returns the normalisation of each image input, and what is left of the model's preprocessing without it."""
    found, left = {}, copy.deepcopy(model.preprocessing)
    for name in model.prediction_inputs:
        if len(shape := image_shape(model.net, name)) != 3:
            continue
        if not (settings := field_settings(left, name)) or not {name, "*"}.isdisjoint(left.get("mapped", ())):
            cause = "a Map made its input" if settings else "the model records no preprocessing"
            advice = "" if settings else f"; state it with {spelled('model.preprocessing', '--mean and --scale')}"
            raise SettingError(f"{name}: the file cannot take uint8 pixels, since {cause}{advice}")
        if settings.get("value_range") or shape[0] not in (1, 3):
            raise SettingError(
                f"{name}: the model reads images of more than 8 bits or 3 bands, which uint8 cannot hold"
            )
        mean = np.asarray(decode_mean(settings.get("mean", 0)), np.float32)
        if mean.ndim == 3:  # A mean image is taken off before the crop, which is at its centre.
            top, start = np.subtract(mean.shape[1:], shape[1:]) // 2
            mean = mean[:, top : top + shape[1], start : start + shape[2]]
            settings["stored_size"] = list(decode_mean(settings["mean"]).shape[1:])
        gain = np.divide(settings.get("scale", 1), settings.get("std", 1)).astype(np.float32)
        arrays = (x if x.ndim == 3 else x.reshape(-1, 1, 1) for x in (mean, gain))
        mean, gain = (x.transpose(1, 2, 0) if is_channels_last(model.net, name) else x for x in arrays)
        found[name] = mean, gain
        settings |= {"mean": [0.0], "std": [1.0], "scale": 1.0, "dtype": "uint8"}
    if not found:
        raise SettingError("the model takes no image, so the file cannot take uint8 pixels")
    return found, left
