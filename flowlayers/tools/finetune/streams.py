"""The streams of a fine-tuning: how each task crops and augments its images, and reads its targets."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from flowlayers import parsers
from flowlayers.backbones.config import sides
from flowlayers.data.source import PLAIN_ORDER, Source
from flowlayers.parsers.mask_labels import IGNORED, MaskLabels
from flowlayers.stream import Prefetch, Stream
from flowlayers.stream.interfaces import Parser
from flowlayers.tools.finetune.recipe import Recipe
from flowlayers.tools.finetune.splits import without_classes
from flowlayers.tools.tasks.targets import Targets, label_parsers

_POLICIES: dict[str, dict[str, Any]] = {"trivial": {"trivial_augment": True}, "rand": {"rand_augment": (2, 9)}}


@dataclass(frozen=True, eq=False)
class DescribedStream(Stream):
    """Reports the names of the targets, and the preprocessing that evaluation uses, for a Job to put in its model."""

    names: Sequence[str] = field(kw_only=True)
    described: dict[str, Any] = field(kw_only=True)

    @property
    def classes(self) -> Sequence[str]:
        return self.names

    def preprocessing(self) -> dict[str, Any]:
        return self.described


class Streams:
    """`pixels` has the Image parser's settings for colours, and `example` shows how the images are stored."""

    def __init__(self, targets: Targets, recipe: Recipe, pixels: dict[str, Any], example: Source) -> None:
        self._targets, self._recipe, self._pixels = targets, recipe, {"antialias": True, **pixels}
        # One class is most often in the middle of its photo. Any other task needs all of the image.
        is_square = len(set(sides("size", recipe.size))) == 1
        crop: dict[str, Any] = {"resize": sides("size", recipe.size)[0], "crop": "center"}
        crop = crop if targets.kind == "classification" and is_square else {}
        self._plain = parsers.Image(recipe.size, **crop, **self._pixels)
        self.preprocessing = Stream(example, (self._plain,)).preprocessing()
        if targets.masks:
            self.preprocessing["masks"] = targets.masks.to_json()

    def training(self, source: Source) -> Stream:
        recipe, settings = self._recipe, dict(self._pixels)
        if recipe.augment:
            settings |= {"crop": "random_resized", "area": (0.5, 1), **_POLICIES.get(recipe.augment, {})}
        else:
            settings |= {"crop": self._plain.crop, "resize": self._plain.resize}
        if self._targets.masks:
            settings |= {"masks": self._targets.field, "mask_fill": IGNORED}
        image = parsers.Image(recipe.size, mirror=recipe.mirror, erase=recipe.erase, **settings)
        mixing = [parsers.MixUp(recipe.mixup, cutmix_alpha=recipe.cutmix)] if recipe.mixes else []
        return self._stream(source.with_settings(shuffle=True), image, *mixing)

    def evaluation(self, source: Source) -> Stream:
        return self._stream(source.with_settings(**PLAIN_ORDER | {"refill": None}), self._plain)

    def described(self, source: Source, *layers: Parser) -> Stream:
        """Returns a stream of `source`, whose labels are numbered as the targets are."""
        return DescribedStream(
            without_classes(source), layers, Prefetch(), names=self._targets.names, described=self.preprocessing
        )

    def _stream(self, source: Source, image: Parser, *last: Parser) -> Stream:
        targets, recipe = self._targets, self._recipe
        source = source.with_settings(batch_size=recipe.batch_size)
        if targets.masks:
            labels: list[Parser] = [MaskLabels(targets.masks, sides("size", recipe.size), targets.field, "mask")]
        else:
            labels = label_parsers(targets, source, one_hot=recipe.mixes)
        return self.described(source, image, *labels, *last)
