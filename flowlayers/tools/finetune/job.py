"""Builds the Job of a fine-tuning from its data and its settings."""

from __future__ import annotations

import difflib
import inspect
import logging
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np

from flowlayers.arguments import spelled
from flowlayers.backbones.builder import STAGES
from flowlayers.backbones.config import sides
from flowlayers.checks import one_of
from flowlayers.errors import SettingError
from flowlayers.layers.for_tasks import Mirror
from flowlayers.layers.wiring import Input, Output
from flowlayers.model.loading import is_onnx
from flowlayers.model.net import Net
from flowlayers.model.task import KINDS, Kind
from flowlayers.optim.optimizers import AdamW
from flowlayers.optim.policies import EMA, EarlyStopping
from flowlayers.optim.schedules import Cosine, WarmUp
from flowlayers.tools.finetune.heads import Head
from flowlayers.tools.finetune.hooks import FinetuneHooks, Setup
from flowlayers.tools.finetune.onnx_trunk import onnx_trunk
from flowlayers.tools.finetune.recipe import Recipe
from flowlayers.tools.finetune.splits import Splits, open_splits
from flowlayers.tools.finetune.streams import Streams
from flowlayers.tools.finetune.trunks import Trunk, Weights, default_trunk, published_trunk
from flowlayers.tools.tasks.layout import Layout
from flowlayers.tools.tasks.masks import AUTO
from flowlayers.training.hooks import Hooks
from flowlayers.training.job import Job

_MOST_VALIDATIONS = 10
_log = logging.getLogger("flowlayers")


@dataclass(frozen=True, kw_only=True)
class FinetuneJob(Job):
    setup: Setup

    def _hooks(self) -> Hooks:
        return FinetuneHooks(self.setup)


def build(
    folder: str,
    folds: int = 5,
    fold: int | None = 0,
    epochs: Any = AUTO,
    batch_size: Any = AUTO,
    rate: Any = AUTO,
    frozen_stages: Any = AUTO,
    size: Any = AUTO,
    max_bad_records: int = 0,
    weights: Weights = None,
    value_range: tuple[float, float] | None = None,
    *,
    backbone: str | None = None,
    features: str | None = None,
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
    task: Kind | None = None,
    image: str | None = None,
    label: str | Sequence[str] | None = None,
    root: str | None = None,
    masks: str | None = None,
    ignore: int | str | None = AUTO,
    classes: Sequence[str] | None = None,
    **recipe_settings: Any,
) -> Job:
    """Gives a pretrained `backbone` a new head, for the task that the labels in `folder` imply.

    Data that is not split already is dealt into `folds` parts, and part `fold` is the test set. With None, all of it is
    trained on. `weights` replaces the backbone's own. docs/finetuning.md explains every setting.
    """
    _refuse_unknown(recipe_settings)
    one_of("task", task, (None, *KINDS))
    recipe = Recipe(epochs, batch_size, rate, frozen_stages=frozen_stages, size=size, **recipe_settings)
    layout = Layout(image, label, root, masks, classes, None if task is None else task == "segmentation")
    splits = open_splits(str(folder), layout, task, folds, fold, ignore, max_bad_records=max_bad_records)
    kind = splits.targets.kind
    _log.info(f"task: {splits.targets}{_other_reading(splits) if task is None else ''}")

    as_first_released = backbone is None and kind == "classification"
    trunk = _trunk(backbone, features, weights, as_first_released)
    recipe = recipe.as_first_released() if as_first_released else recipe
    recipe = recipe.for_task(kind, trunk.frozen_stages, trunk.rate, trunk.size_for(splits.train), len(splits.train))
    splits = splits.with_validation(recipe.validation)
    recipe = recipe.for_length(kind, steps_per_epoch := -(-len(splits.train) // recipe.batch_size))
    _log.info(f"records: {splits}")

    given = {name: value for name, value in {"mean": mean, "std": std}.items() if value is not None}
    streams = Streams(splits.targets, recipe, trunk.pixels | given | {"value_range": value_range}, splits.train)
    net, head = _net(trunk, splits, recipe, as_first_released)
    _log.info(
        f"backbone: {_described(trunk, recipe)}; a new {'decoder' if splits.targets.masks else 'head'} is trained"
    )
    validates = splits.validation is not None
    return FinetuneJob(
        net,
        train=streams.training(splits.train),
        validation=streams.evaluation(splits.validation) if splits.validation else None,
        test=streams.evaluation(splits.test) if splits.test else None,
        optimizer=AdamW(recipe.rate, weight_decay=recipe.weight_decay, schedule=_schedule(recipe.warm_up)),
        epochs=recipe.epochs,
        log_every=20 if as_first_released else max(20, recipe.epochs * steps_per_epoch // 20),
        test_every=steps_per_epoch * -(-recipe.epochs // _MOST_VALIDATIONS) if validates else None,
        # The test set is looked at once, at the end, so that nothing is chosen by it.
        evaluate_at={"test": ()} if validates and splits.test else None,
        early_stopping=EarlyStopping(recipe.patience) if validates and recipe.patience else None,
        average=EMA(recipe.ema) if recipe.ema else None,
        setup=Setup(splits, recipe, streams, head),
    )


def _refuse_unknown(settings: dict[str, Any]) -> None:
    known = sorted(
        {*(each.name for each in fields(Recipe)), *inspect.signature(build).parameters} - {"folder", "recipe_settings"}
    )
    for name in settings.keys() - set(known):
        near = difflib.get_close_matches(name, known, n=1)
        advice = f"did you mean {near[0]!r}?" if near else f"it has {', '.join(known)}"
        raise SettingError(f"finetune has no setting {name!r}; {advice}")


def _other_reading(splits: Splits) -> str:
    """Whole numbers may be classes or quantities, so the message says how to choose the other."""
    targets = splits.targets
    if targets.kind == "classification" and all(name.isdecimal() for name in targets.names):
        other = "regression"
    elif targets.kind == "regression" and len(targets.names) == 1 and not np.nansum(splits.labels % 1):
        other = "classification"
    else:
        return ""
    return f" ({spelled(f'task={other!r}', f'--set task={other}')} reads these whole numbers the other way)"


def _trunk(backbone: str | None, features: str | None, weights: Weights, as_first_released: bool) -> Trunk:
    if backbone is not None and is_onnx(path := Path(str(backbone)).expanduser()):
        return onnx_trunk(path, None if features is None else str(features), weights)
    if features is not None:
        raise SettingError("features names a value in an ONNX file, but the backbone is not one")
    return default_trunk(weights, as_first_released) if backbone is None else published_trunk(str(backbone), weights)


def _net(trunk: Trunk, splits: Splits, recipe: Recipe, as_first_released: bool) -> tuple[Net, Head]:
    size = sides("size", recipe.size)
    backbone = trunk.wiring(size, recipe.frozen_stages, recipe.stage_rates())
    image = Input("image", (trunk.channels, *size))
    plain = {"image": image} | backbone(image)
    shapes = Net(*(value for value in plain.values() if isinstance(value, Output))).shapes()
    head = Head(splits, recipe, {name: shapes[name][1:] for name in plain}, as_first_released)
    mirrored = Mirror(name="mirrored")(image)
    return head.net(plain, {"image": mirrored} | backbone(mirrored) if recipe.tta else None), head


def _schedule(warm_up: int) -> Any:
    return WarmUp(warm_up, Cosine()) if warm_up else Cosine()


def _described(trunk: Trunk, recipe: Recipe) -> str:
    state = "frozen" if recipe.frozen_stages == STAGES else f"trained from stage {recipe.frozen_stages} of 0 to 4 on"
    return f"{trunk.name} at {'x'.join(map(str, sides('size', recipe.size)[::-1]))} pixels, {state}"
