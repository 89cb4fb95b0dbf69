"""The settings of a fine-tuning, their checks, and the defaults that follow from the task and the backbone."""

from __future__ import annotations

import math
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

from flowlayers.backbones.builder import STAGES
from flowlayers.backbones.config import sides
from flowlayers.checks import finite, is_whole, one_of, whole
from flowlayers.errors import SettingError
from flowlayers.model.task import Kind
from flowlayers.tools.tasks.masks import AUTO

AUGMENTATIONS = (None, "crop", "trivial", "rand")
HEAD_RATE = 10
"""The new layers learn this many times as fast as the backbone's last stage."""

_FIRST_RELEASE = {
    **{"epochs": 8, "batch_size": 16, "rate": 5e-4, "weight_decay": 0.05, "frozen_stages": 4, "size": 224},
    **{"layer_decay": None, "warm_up": 10, "ema": None, "patience": None, "validation": 0.0, "class_weights": 0.0},
    **{"augment": "crop", "mirror": True, "tta": False, "smoothing": 0.1},
}
"""The defaults for classes with no `backbone`. They never change, so that a run of any release can be resumed."""

_ONLY_FOR = {
    "smoothing": ("classification", "segmentation"),
    "class_weights": ("classification", "multilabel", "segmentation"),
}
_FEWEST_STEPS, _FEWEST_HEAD_STEPS = 100, 600
_FEWEST_FOR_VALIDATION = 1000


@dataclass(frozen=True)
class Recipe:
    """docs/finetuning.md explains each setting. "auto" stands for its default."""

    epochs: Any = AUTO
    batch_size: Any = AUTO
    rate: Any = AUTO
    weight_decay: Any = AUTO
    warm_up: Any = AUTO
    frozen_stages: Any = AUTO
    layer_decay: Any = AUTO
    size: Any = AUTO
    ema: Any = AUTO
    patience: Any = AUTO
    validation: Any = AUTO
    class_weights: Any = AUTO
    smoothing: Any = AUTO
    augment: Any = AUTO
    mirror: Any = AUTO
    tta: Any = AUTO
    erase: float = 0.0
    mixup: float = 0.0
    cutmix: float = 0.0
    cache: bool = True
    audit: bool = True

    def __post_init__(self) -> None:
        given = {each.name: value for each in fields(self) if not _is_auto(value := getattr(self, each.name))}
        for name, value in given.items():
            if name in ("epochs", "batch_size") or (name == "patience" and value not in (None, False)):
                whole(name, value)
            elif name in ("mirror", "tta", "cache", "audit"):
                one_of(name, value, (True, False))
            elif name in ("weight_decay", "mixup", "cutmix"):
                _within(name, value, math.inf)
            elif name in ("erase", "smoothing", "validation") or (name in ("ema", "layer_decay") and value):
                _within(name, value or 0, 1)
        if "warm_up" in given:
            whole("warm_up", self.warm_up, 0)
        if "rate" in given and not finite("rate", self.rate) > 0:
            raise SettingError(f"rate must be above 0, but is {self.rate!r}")
        if "frozen_stages" in given and self.frozen_stages not in range(STAGES + 1):
            raise SettingError(f"frozen_stages must be from 0 to {STAGES}, but is {self.frozen_stages!r}")
        if "size" in given:
            sides("size", self.size)
        one_of("augment", self.augment, (*AUGMENTATIONS, "none", False, AUTO))

    @property
    def mixes(self) -> bool:
        return bool(self.mixup or self.cutmix)

    @property
    def keeps_features(self) -> bool:
        """Whether the backbone gives the same features in every epoch, but for the mirror, and they are to be kept."""
        return self.cache and self.frozen_stages == STAGES and not (self.augment or self.erase or self.mixes)

    def stage_rates(self) -> list[float] | None:
        """Returns each stage's factor on the rate, from the stem on."""
        return [self.layer_decay ** (STAGES - 1 - stage) for stage in range(STAGES)] if self.layer_decay else None

    def as_first_released(self) -> Recipe:
        return self.filled(**_FIRST_RELEASE)

    def for_task(self, kind: Kind, frozen_stages: int, rate: float, size: Any, records: int) -> Recipe:
        """Fills in the defaults that do not depend on the length of the run.

        `frozen_stages`, `rate` and `size` are the backbone's defaults. Its `rate` applies only if it is trained.
        """
        if self.mixes and kind not in ("classification", "multilabel"):
            raise SettingError(f"mixup and cutmix go with classes, and not with {kind}")
        for name, kinds in _ONLY_FOR.items():
            if kind not in kinds and getattr(self, name) and not _is_auto(getattr(self, name)):
                raise SettingError(f"{name} goes with the tasks {', '.join(kinds)}, and not with {kind}")
        # A crop or a mirror changes a number such as an angle, and a crop may lose one of several labels.
        recipe = self.filled(frozen_stages=frozen_stages, mirror=kind != "regression")
        crops = recipe.frozen_stages < STAGES and kind in ("classification", "segmentation")
        recipe = recipe.filled(augment="crop" if crops else None, tta=recipe.mirror, size=size)
        is_probe = recipe.keeps_features and kind != "segmentation"
        if is_probe:
            rate = 1e-4 if kind == "classification" else 3e-4
        elif recipe.frozen_stages == STAGES:
            rate = 1.5e-3 if kind == "segmentation" else 5e-4
        return recipe.filled(
            batch_size=32 if is_probe else 16,
            rate=rate,
            weight_decay=0.05,
            layer_decay=0.7,
            patience=3,
            validation=0.1 if records >= _FEWEST_FOR_VALIDATION and recipe.patience else 0.0,
            class_weights=0.5 if kind == "classification" else 0.0,
            smoothing=0.1 if kind == "classification" else 0.0,
        )

    def for_length(self, kind: Kind, steps_per_epoch: int) -> Recipe:
        """Fills in the other defaults."""
        fewest = _FEWEST_HEAD_STEPS if self.keeps_features and kind != "segmentation" else _FEWEST_STEPS
        recipe = self.filled(epochs=max(8, math.ceil(fewest / steps_per_epoch)))
        steps = recipe.epochs * steps_per_epoch
        recipe = recipe.filled(warm_up=max(min(10, steps // 4), steps // 20), ema=True)
        # The average then spans about the last tenth of the run.
        return replace(recipe, ema=max(0.0, 1 - 10 / steps)) if recipe.ema is True else recipe

    def filled(self, **defaults: Any) -> Recipe:
        """Returns the recipe with `defaults` for those of its settings that are still "auto"."""
        recipe = replace(self, **{name: value for name, value in defaults.items() if _is_auto(getattr(self, name))})
        return replace(recipe, augment=None) if recipe.augment in ("none", False) else recipe


def class_weights(setting: Any, counts: np.ndarray) -> tuple[float, ...] | None:
    """Returns a weight for each class. A number p as the `setting` gives (the mean count / the class's count)^p."""
    if isinstance(setting, list | tuple):
        if len(setting) != len(counts):
            raise SettingError(f"class_weights must have one weight for each of {len(counts)} classes, not {setting}")
        return tuple(setting)
    if not (power := weighting_power(setting)):
        return None
    counts = np.where(counts > 0, counts, counts.max())  # A class with no records has no claim to a high weight.
    weights = (counts.mean() / counts) ** power
    return None if (weights == 1).all() else tuple(weights.tolist())


def weighting_power(setting: Any) -> float:
    return _within("class_weights", 1 if setting == "balanced" else setting or 0, 1)


def _within(name: str, value: Any, most: float) -> float:
    if not 0 <= finite(name, value) <= most:
        raise SettingError(f"{name} must be {f'from 0 to {most}' if is_whole(most) else '0 or more'}, but is {value!r}")
    return float(value)


def _is_auto(value: Any) -> bool:
    return isinstance(value, str) and value == AUTO
