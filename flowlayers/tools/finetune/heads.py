"""The new layers on a backbone, a linear head or a decoder, and the loss that trains them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from flowlayers import layers
from flowlayers.errors import SettingError
from flowlayers.layers.for_tasks import Mirror, StandardisedLoss
from flowlayers.layers.parameter import Constant, Gaussian, Initializer, Msra, Parameter
from flowlayers.layers.wiring import Input, Output
from flowlayers.model.net import Net
from flowlayers.net.stored import Stored
from flowlayers.parsers.mask_labels import IGNORED
from flowlayers.tensor.shapes import Shape
from flowlayers.tools.finetune.recipe import HEAD_RATE, Recipe, class_weights, weighting_power
from flowlayers.tools.finetune.splits import Splits
from flowlayers.tools.finetune.trunks import Values
from flowlayers.tools.tasks.targets import UNKNOWN

STANDARDISE = "standardise"
"""The layer that centres and scales kept features. It gets its values when they have been computed."""
_WIDTH, _FINE_WIDTH = 64, 32


class Head:
    """Takes a backbone's values, of the `shapes` for one image, to "scores", and those to the loss.

    `reads` lists the values that it needs. "image" may be among them.
    """

    def __init__(self, splits: Splits, recipe: Recipe, shapes: Mapping[str, Shape], as_first_released: bool) -> None:
        self._as_first_released = as_first_released
        self._splits, self._recipe, self._size = splits, recipe, shapes["image"][1:]
        self._kind, self._count = splits.targets.kind, len(splits.targets.names)
        self._scores: Callable[[Values, str | None], Output]
        if self._kind == "segmentation":
            self._scores = decoder = Decoder(self._count, shapes)
            self.reads = decoder.reads
        else:
            self._scores, self.reads = self._linear(), ["features"]

    def net(self, plain: Values, mirrored: Values | None) -> Net:
        """In the test phase, the scores are the mean of those of an image and of its `mirrored` copy."""
        if mirrored is None:
            return Net(*self._losses(self._scores(plain, "scores")))
        first, second = self._scores(plain, None), self._scores(mirrored, None)
        second = Mirror()(second) if self._kind == "segmentation" else second
        return Net(*self._losses(layers.Add((0.5, 0.5), phases=("test",), name="scores")(first, second)))

    def _linear(self) -> Callable[[Values, str | None], Output]:
        steps: list[layers.Layer] = []
        if self._recipe.keeps_features:
            steps.append(layers.Scale(bias=True, frozen=True, name=STANDARDISE))
        bias = Parameter(name="scores.bias") if self._as_first_released else _new("scores.bias", self._first_bias(), 0)
        steps.append(layers.InnerProduct(self._count, weight=_new("scores.weight", Constant(0)), bias=bias))
        if self._kind == "regression":  # The dense layer learns standardised numbers, and this gives them their units.
            units = dict(zip(("units.bias", "units.weight"), self._moments(), strict=True))
            bias, weight = (Parameter(Stored(units, name), name=name) for name in units)
            steps.append(layers.Scale(weight=weight, bias=bias, frozen=True))

        def scores(values: Values, name: str | None) -> Output:
            x = values["features"]
            for step in steps[:-1]:
                x = step(x)
            return steps[-1](x, name=name)

        return scores

    def _first_bias(self) -> Initializer:
        """Each of several labels starts at its frequency, so that the first steps are not spent on learning that."""
        if self._kind != "multilabel":
            return Constant(0)
        present, absent = self._label_counts()
        return Stored({"": np.log((present + 1) / (absent + 1))}, "")

    def _label_counts(self) -> tuple[np.ndarray, np.ndarray]:
        return (self._splits.labels == 1).sum(0), (self._splits.labels == 0).sum(0)

    def _moments(self) -> tuple[np.ndarray, np.ndarray]:
        mean, deviation = (f(self._splits.labels, 0).astype(np.float32) for f in (np.nanmean, np.nanstd))
        return mean, np.where(deviation > 0, deviation, 1)

    def _losses(self, scores: Output) -> list[Output]:
        recipe, rows = self._recipe, Input("label", (self._count,))
        if self._kind == "regression":
            return [StandardisedLoss(tuple(self._moments()[1].tolist()))(scores, rows)]
        if self._kind == "multilabel":
            ignore = UNKNOWN if self._splits.targets.has_unknowns else None
            if ignore and recipe.mixes:
                raise SettingError("mixup and cutmix cannot mix labels that are unknown, as those of -1 are")
            loss = layers.SigmoidCrossEntropyLoss(ignore, "valid", positive_weight=self._positive_weights())
            return [loss(scores, rows)]
        settings: dict[str, Any] = {
            "smoothing": recipe.smoothing,
            "class_weights": class_weights(recipe.class_weights, self._splits.class_counts()),
        }
        if self._kind == "classification":
            return [layers.SoftmaxLoss(**settings)(scores, rows if recipe.mixes else Input("label"))]
        mask = Input("mask", self._size)
        return [
            layers.SoftmaxLoss(ignore_label=IGNORED, name="cross_entropy", **settings)(scores, mask),
            layers.DiceLoss(ignore_label=IGNORED, name="dice")(scores, mask),
        ]

    def _positive_weights(self) -> float | tuple[float, ...]:
        setting, (present, absent) = self._recipe.class_weights, self._label_counts()
        if isinstance(setting, list | tuple):
            return class_weights(setting, present) or 1.0
        power = weighting_power(setting)
        return tuple((((absent + 1) / (present + 1)) ** power).tolist()) if power else 1.0


class Decoder:
    """A feature pyramid, from the pooled features and the coarsest stage up to half the image's size.

    At each size, it adds a projection of each stage of that size to what it has so far, and convolves the sum. Where
    no stage is as fine as half the image, as in a transformer, a strided convolution of the image supplies the edges.

    Every size adds its own scores to those of the coarser ones. Without that short path from the deep stages, training
    stalls for long on telling objects from the background.
    """

    def __init__(self, classes: int, shapes: Mapping[str, Shape]) -> None:
        self._classes, self._size, self._layers = classes, shapes["image"][1:], dict[str, layers.Layer]()
        stages = sorted((name for name in shapes if name.startswith("stage")), reverse=True)
        if not stages:
            raise SettingError("a segmenter needs feature maps of several sizes, but the backbone's graph shows none")
        self._levels = [(size, list(names)) for size, names in itertools.groupby(stages, lambda name: shapes[name][1:])]
        if 3 * self._levels[-1][0][0] < self._size[0]:
            self._levels.append((tuple(-(-side // 2) for side in self._size), ["image"]))
        self.reads = ["features", *(name for _, names in self._levels for name in names)]

    def __call__(self, values: Values, name: str | None) -> Output:
        x: Any = None
        scores: Any = None
        for number, (size, names) in enumerate(self._levels):
            # Each level's output has the width of the next one's sum. The finest level is narrow, as it costs most.
            width, following = (_FINE_WIDTH if number + k >= len(self._levels) - 1 else _WIDTH for k in (0, 1))
            terms = [self._projected(values[each], each, width) for each in names]
            terms.append(self._context(values["features"], width) if x is None else _resized(x, size))
            x = layers.ReLU()(self._convolved(layers.ReLU()(layers.Add()(*terms)), f"level{number}", following, 3))
            own = self._scored(x, f"level{number}.scores")
            scores = own if scores is None else layers.Add()(own, _resized(scores, size))
        return _resized(scores, self._size, name)

    def _scored(self, x: Output, name: str) -> Output:
        learned = {"weight": _new(None, Gaussian(0, 0.1)), "bias": _new(None, None, decay=0)}
        return self._layer(layers.Convolution, name, self._classes, 1, **learned)(x)

    def _layer(self, kind: type[layers.Layer], name: str, *settings: Any, **named: Any) -> layers.Layer:
        return self._layers.setdefault(name, kind(*settings, name=f"decoder.{name}", **named))

    def _context(self, features: Input | Output, width: int) -> Output:
        dense = self._layer(layers.InnerProduct, "context", width, weight=Parameter(Constant(0)), bias=False)
        return layers.Reshape((0, 0, 1, 1))(dense(features))

    def _projected(self, x: Input | Output, name: str, width: int) -> Output:
        return self._convolved(x, name, width, 3, 2) if name == "image" else self._convolved(x, name, width, 1)

    def _convolved(self, x: Input | Output, name: str, width: int, kernel: int, stride: int = 1) -> Output:
        weight = _new(None, Msra())
        x = self._layer(layers.Convolution, name, width, kernel, stride, kernel // 2, weight=weight, bias=False)(x)
        learned = {"weight": _new(None, None, decay=0), "bias": _new(None, None, decay=0)}
        return self._layer(layers.BatchNorm, f"{name}.norm", debiased=True, **learned)(x)


def _resized(x: Output, size: Shape, name: str | None = None) -> Output:
    return layers.Resize((size[0], size[1]))(x, name=name)


def _new(name: str | None, initializer: Initializer | None, decay: float = 1) -> Parameter:
    return Parameter(initializer, rate=HEAD_RATE, decay=decay, name=name)
