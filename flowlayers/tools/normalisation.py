"""The mean and the scale of a model's images, which a Caffe deploy file does not record."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

from flowlayers.errors import SettingError
from flowlayers.interop.feeds import stand_in
from flowlayers.model.model import Model
from flowlayers.model.preprocessing import image_shape
from flowlayers.parsers import Image
from flowlayers.stream.interfaces import transform_of
from flowlayers.stream.stream import PREPROCESSING_VERSION


def set_normalisation(model: Model, mean: str | None, scale: float | None) -> None:
    """`mean` is a file, or numbers with commas between them, in the order of the net's channels."""
    if mean is None and scale is None:
        return
    if scale is not None and not math.isfinite(scale):
        raise SettingError(f"the scale must be a finite number, not {scale}")
    model.preprocessing = model.preprocessing or {"version": PREPROCESSING_VERSION, "fields": {}}
    for name, source in model.net.inputs.items():
        if len(source.shape) == 3:
            field = model.preprocessing["fields"].setdefault(name, {})
            field |= {} if scale is None else {"scale": scale}
            field |= {} if mean is None else _with_mean(mean, image_shape(model.net, name))


def _with_mean(mean: str, shape: tuple[int, ...]) -> dict[str, Any]:
    """A mean image may be larger than the input, which is then cut from its centre."""
    if Path(mean).is_file():
        parser = Image(mean_file=mean)
    else:
        try:
            parser = Image(mean=[float(part) for part in mean.split(",")])
        except ValueError:
            raise SettingError(f"the mean must be a file, or numbers such as 104,117,123, not {mean!r}") from None
    described = transform_of(parser).preprocessing(stand_in(shape))["image"]["mean"]
    if not isinstance(described, dict):
        return {"mean": described}
    if described["shape"][0] != shape[0] or described["shape"][1] < shape[1] or described["shape"][2] < shape[2]:
        raise SettingError(f"{mean} holds a mean of {tuple(described['shape'])}, but the net takes {shape}")
    return {"mean": described, "crop": "center"}
