"""Fine-tunes an ImageNet ResNet-18, with a new head, on a folder of photos."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from flowlayers import data, layers, parsers
from flowlayers.backbones.builder import Builder
from flowlayers.backbones.config import Config
from flowlayers.backbones.repository import WEIGHTS, download
from flowlayers.backbones.resnet import resnet
from flowlayers.checks import whole
from flowlayers.data.detect import open_images
from flowlayers.data.source import NO_LABEL
from flowlayers.data.train_test import held_out_part, image_parts, is_labelled
from flowlayers.errors import DataError, ModelFileError, SettingError
from flowlayers.layers.parameter import Constant, Parameter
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
    """Returns the 512 pooled features of a ResNet-18 with no weights yet. Stage 0 is the stem, and 1 to 4 follow."""
    units = {("conv1", "bn1"): (64, 3, 7, 7)}
    for stage, (inputs, width) in enumerate(itertools.pairwise((64, 64, 128, 256, 512)), 1):
        for block, number in itertools.product((0, 1), (1, 2)):
            name, is_first = f"layer{stage}.{block}", (block, number) == (0, 1)
            units[f"{name}.conv{number}", f"{name}.bn{number}"] = (width, inputs if is_first else width, 3, 3)
        if stage > 1:
            units[f"layer{stage}.0.downsample.0", f"layer{stage}.0.downsample.1"] = (width, inputs, 1, 1)
    shapes: dict[str, Any] = {f"{convolution}.weight": shape for (convolution, _), shape in units.items()}
    shapes |= {f"{norm}.{field}": shape[:1] for (_, norm), shape in units.items() for field in ("weight", "bias")}
    net = Builder(Config("timm", "resnet18"), shapes, None, frozen_stages=frozen_stages, running=running)
    resnet(net, image)
    return layers.Pooling("average", "global", name="features")(net.stages[-1])


def pretrained_weights() -> str:
    """Returns the path of the ImageNet weights, which are downloaded once (47 MB)."""
    try:
        if path := download(PRETRAINED, WEIGHTS):
            return str(path)
        raise ModelFileError(f"{PRETRAINED}: has no {WEIGHTS}")
    except ModelFileError as error:
        raise ModelFileError(f"{error}; pass its {WEIGHTS} as --weights") from error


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
    photos = open_images(parts.get("train", folder), **settings)
    if photos.classes is None or len(photos.classes) < 2 or photos.labels()[0] == NO_LABEL:
        raise DataError(
            f"{photos!r} needs one subfolder of photos for each of two or more classes, or to be a list or a table "
            "with one class name for each photo"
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
    return photos.with_settings(shuffle=True), open_images(test, classes=photos.classes, **settings)


def _held_out(photos: data.Source, folds: int, fold: int | None) -> tuple[data.Source, data.Source | None]:
    if fold is None:
        return photos.with_settings(shuffle=True), None
    if not whole("fold", fold, 0) < whole("folds", folds, 2) <= len(photos):
        raise SettingError(f"folds must be from 2 to the {len(photos)} photos, and fold under it, not {folds}, {fold}")
    by_class = np.lexsort((np.random.default_rng(0).random(len(photos)), photos.labels()))
    tested = np.isin(np.arange(len(photos)), by_class[fold::folds])
    return photos.subset(~tested, shuffle=True), photos.subset(tested)
