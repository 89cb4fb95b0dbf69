"""Fine-tunes an ImageNet ResNet-18, with a new head, on a folder of photos."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from flowlayers import data, layers, parsers
from flowlayers.checks import whole
from flowlayers.data.source import NO_LABEL
from flowlayers.data.train_test import held_out_part, image_parts, is_labelled
from flowlayers.errors import DataError, ModelFileError, SettingError
from flowlayers.layers.parameter import Constant, Msra, Parameter
from flowlayers.layers.wiring import Input
from flowlayers.model import model_file
from flowlayers.model.model import Model
from flowlayers.model.net import Net
from flowlayers.optim.optimizers import AdamW
from flowlayers.optim.schedules import Cosine, WarmUp
from flowlayers.stream import Prefetch, Stream
from flowlayers.training.job import Job

PRETRAINED = "timm/resnet18.a1_in1k"
IMAGENET: dict[str, Any] = {"mean": (123.675, 116.28, 103.53), "std": (58.395, 57.12, 57.375), "antialias": True}
_log = logging.getLogger("flowlayers")


def resnet18(image: Any, frozen_stages: int = 0, running: bool | None = None) -> Any:
    """Returns the 512 pooled features. Layers have PyTorch's names. Stage 0 is the stem, and 1 to 4 are the blocks."""

    def unit(x: Any, names: tuple[str, str], stage: int, filters: int, kernel: int, stride: int = 1) -> Any:
        frozen, weight = stage < frozen_stages, Parameter(Msra("out"))
        x = layers.Convolution(
            filters, kernel, stride, kernel // 2, weight=weight, bias=False, name=names[0], frozen=frozen
        )(x)
        return layers.BatchNorm(running=running, name=names[1], frozen=frozen)(x)

    x = layers.Pooling("max", 3, stride=2, pad=1)(layers.ReLU()(unit(image, ("conv1", "bn1"), 0, 64, 7, 2)))
    for stage, filters in enumerate((64, 128, 256, 512), 1):
        for block in (0, 1):
            name, stride = f"layer{stage}.{block}", 2 if stage > 1 and block == 0 else 1
            y = layers.ReLU()(unit(x, (f"{name}.conv1", f"{name}.bn1"), stage, filters, 3, stride))
            y = unit(y, (f"{name}.conv2", f"{name}.bn2"), stage, filters, 3)
            if stride == 2:
                x = unit(x, (f"{name}.downsample.0", f"{name}.downsample.1"), stage, filters, 1, stride)
            x = layers.ReLU()(layers.Add()(y, x))
    return layers.Pooling("average", "global", name="features")(x)


def pretrained_weights() -> str:
    """Returns the path of the ImageNet weights, which are downloaded once (47 MB)."""
    from huggingface_hub import hf_hub_download

    try:
        return hf_hub_download(PRETRAINED, "model.safetensors")
    except OSError as error:
        raise ModelFileError(f"cannot fetch {PRETRAINED}: {error}; pass its model.safetensors as --weights") from error


def build(
    folder: str,
    folds: int = 5,
    fold: int | None = 0,
    epochs: int = 8,
    batch_size: int = 16,
    rate: float = 5e-4,
    frozen_stages: int = 4,
    size: int = 224,
    max_bad_records: int = 0,
    weights: str | None = None,
    value_range: tuple[float, float] | None = None,
) -> Job:
    """Trains a new head and, more gently, the stages from `frozen_stages` on; 5 leaves only the head.

    Each class is dealt into `folds` parts, and part `fold` is the test set. With None, all photos are trained on.
    A folder that is already split, into `train` and `val` or `test`, is trained and tested on those.
    `value_range` gives the stored values of black and white, for files of more than 8 bits.
    """
    train, test = _sources(folder, folds, fold, batch_size=batch_size, max_bad_records=max_bad_records)
    if frozen_stages not in range(6):
        raise SettingError(f"frozen_stages must be from 0 to 5, but is {frozen_stages!r}")
    # Batches are small, so BatchNorm keeps ImageNet's statistics.
    features = resnet18(Input("image", (3, size, size)), frozen_stages, running=True)
    head = layers.InnerProduct(len(train.classes or ()), weight=Parameter(Constant(0), rate=10), name="scores")
    backbone = Model(Net(features), device="cpu")
    tensors = weights if isinstance(weights, Mapping) else model_file.read(Path(weights or pretrained_weights()))[0]
    # Only the new head may go without weights, and only the old head, fc, may go unused without a warning.
    backbone.load_weights({name: values for name, values in tensors.items() if not name.startswith("fc.")})
    pixels: dict[str, Any] = {"color": "rgb", "value_range": value_range, **IMAGENET}
    augment = parsers.Image(size, crop="random_resized", area=(0.5, 1), mirror=True, **pixels)
    centre = parsers.Image(size, resize=size, crop="center", **pixels)
    return Job(
        Net(layers.SoftmaxLoss(smoothing=0.1)(head(features), Input("label"))),
        train=_TrainingStream(train, (augment, parsers.Label()), Prefetch(), evaluation=centre),
        test=None if test is None else test | centre | parsers.Label() | Prefetch(),
        optimizer=AdamW(rate, weight_decay=0.05, schedule=WarmUp(10, Cosine())),
        epochs=epochs,
        log_every=20,
        weights=dict(backbone.parameters),
        partial=True,
    )


@dataclass(frozen=True, eq=False)
class _TrainingStream(Stream):
    """Reports the preprocessing of its `evaluation` parser, so that the model predicts the same with no test set."""

    evaluation: parsers.Image = field(kw_only=True)

    def preprocessing(self) -> dict[str, Any]:
        return Stream(self.source, (self.evaluation,)).preprocessing()


def _sources(folder: str, folds: int, fold: int | None, **settings: Any) -> tuple[data.Source, data.Source | None]:
    parts = image_parts(Path(folder).expanduser())
    photos = data.Folder(parts.get("train", folder), **settings)
    if photos.classes is None or len(photos.classes) < 2 or photos.labels()[0] == NO_LABEL:
        raise DataError(
            f"{photos!r} needs one subfolder of photos for each of two or more classes, or to be a list with one class "
            "name for each photo"
        )
    if "train" not in parts:
        return _held_out(photos, folds, fold)
    test = held_out_part(parts, ("val", "test"))
    if fold is None or not is_labelled(test):
        _log.warning(f"training on {photos!r}; {test} is not used{'' if fold is None else ', as it has no labels'}")
        return _held_out(photos, folds, fold)
    if (folds, fold) != (5, 0):
        raise SettingError(f"{folder} has its own test set, {test.name}; for folds of the rest, give {parts['train']}")
    _log.info(f"training on {photos!r}, and testing on {test}")
    return photos.with_settings(shuffle=True), data.Folder(test, classes=photos.classes, **settings)


def _held_out(photos: data.Source, folds: int, fold: int | None) -> tuple[data.Source, data.Source | None]:
    if fold is None:
        return photos.with_settings(shuffle=True), None
    if not whole("fold", fold, 0) < whole("folds", folds, 2) <= len(photos):
        raise SettingError(f"folds must be from 2 to the {len(photos)} photos, and fold under it, not {folds}, {fold}")
    by_class = np.lexsort((np.random.default_rng(0).random(len(photos)), photos.labels()))
    tested = np.isin(np.arange(len(photos)), by_class[fold::folds])
    return photos.subset(~tested, shuffle=True), photos.subset(tested)
