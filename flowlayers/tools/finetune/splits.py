"""Chooses the records to train on, to stop early by, and to test on. No record serves twice."""

from __future__ import annotations

import copy
import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from tqdm import tqdm

from flowlayers.arguments import spelled
from flowlayers.checks import is_whole, whole
from flowlayers.data.names import some_of
from flowlayers.data.relabelling import relabelled
from flowlayers.data.source import NO_LABEL, Source
from flowlayers.errors import DataError, SettingError
from flowlayers.model.task import Kind
from flowlayers.tools.tasks.layout import Layout
from flowlayers.tools.tasks.masks import AUTO, mask_field, scan_masks
from flowlayers.tools.tasks.parts import find_parts, is_labelled, label_field
from flowlayers.tools.tasks.targets import Targets, read_targets

_log = logging.getLogger("flowlayers")


@dataclass(frozen=True)
class Splits:
    """`labels` has the targets of the records of `train`, or for a segmenter each class's number of pixels."""

    targets: Targets
    labels: np.ndarray
    train: Source
    validation: Source | None = None
    test: Source | None = None

    def __str__(self) -> str:
        parts = {"train": self.train, "validate": self.validation, "test": self.test}
        return ", ".join(f"{len(part):,} to {verb} on" for verb, part in parts.items() if part is not None)

    def with_validation(self, share: float) -> Splits:
        """Holds out a share of the training records, unless the data has a validation set of its own."""
        if not share or self.validation is not None:
            return self
        if not 0 < round(share * len(self.train)) < len(self.train):
            raise SettingError(f"validation={share} of {len(self.train)} training records leaves one side empty")
        places = np.arange(len(self.train)) + 0.5
        rest, held_out = self._divided(self._by_class()[np.floor((places + 1) * share) > np.floor(places * share)])
        return replace(rest, validation=held_out)

    def with_fold(self, folds: int, fold: int) -> Splits:
        """Deals each class into `folds` parts, and holds out the part `fold` as the test set."""
        if not whole("fold", fold, 0) < whole("folds", folds, 2) <= len(self.train):
            raise SettingError(
                f"folds must be from 2 to the {len(self.train)} photos, and fold under it, not {folds}, {fold}"
            )
        rest, held_out = self._divided(self._by_class()[fold::folds])
        return replace(rest, test=held_out)

    def _by_class(self) -> np.ndarray:
        """Returns the training records in a fixed random order, but sorted by class if each has one."""
        keys = self.labels if self.targets.kind == "classification" else np.zeros(len(self.train))
        return np.lexsort((np.random.default_rng(0).random(len(self.train)), keys))

    def _divided(self, chosen: np.ndarray) -> tuple[Splits, Source]:
        kept = ~np.isin(np.arange(len(self.train)), chosen)
        labels = self.labels if self.targets.masks else self.labels[kept]
        return replace(self, train=self.train.subset(kept), labels=labels), self.train.subset(~kept)

    def class_counts(self) -> np.ndarray:
        if self.targets.masks:
            return self.labels
        return np.bincount(self.labels[self.labels != NO_LABEL], minlength=len(self.targets.names))


def open_splits(
    path: str, layout: Layout, kind: Kind | None, folds: int, fold: int | None, ignore: Any, **settings: Any
) -> Splits:
    """Uses the data's own parts if it has a labelled one besides `train`, and otherwise a fold of it."""
    parts = find_parts(path, layout)
    if not parts.keys() & {"train", "all"}:
        raise DataError(f"{path} holds no train set, only {' and '.join(parts)}")
    train = (parts.get("train") or parts["all"])(**settings)
    held_out = {name: parts[name](**settings) for name in ("val", "test") if name in parts and fold is not None}
    for name, part in list(held_out.items()):
        if not is_labelled(part, layout):
            _log.warning(f"{held_out.pop(name)!r} is not used, as it has no labels")
    if fold is None and len(parts) > 1:
        _log.warning(f"with fold=none nothing is tested, so of {path} only the training part is used")
    if held_out and (folds, fold) != (5, 0):
        raise SettingError(
            f"{path} has its own test set, {' and '.join(held_out)}; for folds of the rest, give {train!r}"
        )
    field = None if layout.has_masks is False or (layout.label and not kind) else mask_field(train, layout.masks)
    if field:
        targets, labels = _mask_targets([train, *held_out.values()], field, ignore, layout)
    elif layout.has_masks or layout.masks:
        raise DataError(
            f"{path}: found no masks{f' in {layout.masks}' if layout.masks else ''}; put them in a folder `masks` "
            f"beside a folder `images`, or name their folder or column with {spelled('masks=', '--set masks')}"
        )
    else:
        targets, labels = read_targets(train, label_field(train, layout), kind)
    held_out = {name: _numbered_as(targets, part) for name, part in held_out.items()}
    test = held_out.pop("test", None) or held_out.pop("val", None)
    splits = Splits(targets, labels, train, held_out.get("val"), test)
    return splits if test or fold is None else splits.with_fold(folds, fold)


def without_classes(source: Source) -> Source:
    """Returns the source with no class names, by which a Job would renumber its labels."""
    source = copy.copy(source)
    source.classes = None
    return source


def _numbered_as(targets: Targets, source: Source) -> Source:
    if targets.kind in ("regression", "segmentation"):
        return source
    if unknown := [name for name in source.classes or () if name not in set(targets.names)]:
        raise DataError(f"{source!r} has classes that the training set lacks: {some_of(unknown)}")
    return relabelled(source, targets.names)


def _mask_targets(sources: list[Source], field: str, ignore: Any, layout: Layout) -> tuple[Targets, np.ndarray]:
    if not (ignore in (AUTO, None) or is_whole(ignore)):
        raise SettingError(f"ignore must be a value of the masks, or none, but is {ignore!r}")
    with tqdm(total=sum(map(len, sources)), desc="reading the masks", disable=None, leave=False) as bar:
        values, pixels = scan_masks(sources, field, ignore, bar.update)
    names = list(map(str, values.values))
    if layout.classes is not None:
        by_value: Mapping[int, str] = dict(enumerate(layout.classes))
        if len(layout.classes) != len(names) and not by_value.keys() >= set(values.values):
            raise SettingError(
                f"classes has {len(layout.classes)} names, but the masks hold the values {some_of(names)}"
            )
        names = (
            list(layout.classes) if len(layout.classes) == len(names) else [by_value[each] for each in values.values]
        )
    return Targets("segmentation", names, field, masks=values), pixels
