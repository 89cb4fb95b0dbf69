"""Chooses the review for a net, and hands it each batch's scores."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from flowlayers.model.model import Fields, Model
from flowlayers.model.preprocessing import field_settings, is_channels_last
from flowlayers.model.previews import is_image_shape
from flowlayers.model.reviews.classification import ClassFindings
from flowlayers.model.reviews.findings import Findings
from flowlayers.model.reviews.multilabel import LabelFindings
from flowlayers.model.reviews.records import Records
from flowlayers.model.reviews.regression import NumberFindings
from flowlayers.model.reviews.segmentation import MaskFindings
from flowlayers.model.task import Kind, Task, task_of
from flowlayers.net.recording import nodes_for

_FINDINGS: dict[Kind, type[Findings]] = {
    "classification": ClassFindings,
    "multilabel": LabelFindings,
    "regression": NumberFindings,
    "segmentation": MaskFindings,
}


@dataclass(frozen=True)
class Review:
    findings: Findings
    records: Records

    @property
    def outputs(self) -> tuple[str, ...]:
        """The values of the net that `add` needs."""
        return (self.findings.task.scores,)

    def add(self, batch: Fields, outputs: Mapping[str, np.ndarray]) -> None:
        task = self.findings.task
        if len(targets := np.asarray(batch[task.target])):  # A rank's share of a batch may be empty.
            self.findings.add(np.nan_to_num(outputs[task.scores]), targets, batch, self.records)


def review_for(model: Model, phase: str, records: Records | None = None) -> Review | None:
    """Returns an empty review of the net's task in `phase`, or None if its losses show none."""
    if (task := task_of(model.net, phase)) is None:
        return None
    # A model's class names belong to its field "label", if it has one.
    names = dict(enumerate(model.classes or ())) if task.target == "label" or "label" not in model.net.inputs else {}
    if task.kind != "classification" and len(names) != task.count:
        names = {}
    classes = [str(names.get(number, number)) for number in range(task.count)]
    return Review(_FINDINGS[task.kind](task, classes), records or _records_in_batches(model, task, phase))


def _records_in_batches(model: Model, task: Task, phase: str) -> Records:
    net = model.net
    read = {name for node in nodes_for(net, phase, [task.scores]) for name in node.inputs}
    read -= {name for name in net.inputs if is_channels_last(net, name)}  # Pictures are drawn from (C, H, W).
    image = next((name for name, source in net.inputs.items() if name in read and is_image_shape(source.shape)), None)
    return Records(image, field_settings(model.preprocessing, image) if image else None)
